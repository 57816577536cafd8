"""The legal schedules of a layer, and the cost model's choice among them. Nothing is timed, so it never varies."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache, partial
from itertools import chain, product
from typing import Any

import numpy as np

from voxelith.backends.cpu.kernels.conv.depthwise import Depthwise, depthwise_tiles
from voxelith.backends.cpu.kernels.conv.depthwise_channels import DepthwiseChannels, depthwise_channel_tiles
from voxelith.backends.cpu.kernels.conv.direct_channels import MOST_VOXELS, DirectChannels
from voxelith.backends.cpu.kernels.conv.direct_rows import DirectRows
from voxelith.backends.cpu.kernels.conv.heads import MOST_CLASSES
from voxelith.backends.cpu.kernels.conv.layer import CHANNEL_AXIS, WIDTH_AXIS, ConvSchedule, Extent, Layer
from voxelith.backends.cpu.kernels.conv.product import channel_tiles, row_tiles
from voxelith.backends.cpu.kernels.conv.transforms import (
    COARSE_TRANSFORMS,
    STRIDED_TRANSFORMS,
    TRANSFORMS,
    Transform,
    transposed_transforms,
)
from voxelith.backends.cpu.kernels.conv.transposing_direct import RowsFromChannels, RowsToChannels
from voxelith.backends.cpu.kernels.conv.winograd import LARGEST_WEIGHT, WinogradSchedule
from voxelith.backends.cpu.kernels.conv.winograd_channels import MOST_TILES, WinogradChannels
from voxelith.backends.cpu.kernels.conv.winograd_lanes import MOST_BUNDLES, WinogradLanes, suits_lanes
from voxelith.backends.cpu.kernels.conv.winograd_rows import LONGEST_HALO, WinogradRows
from voxelith.backends.cpu.targets import Target
from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import ceil_div

# Filters on so few channels are usually exact by design: masks, counts, derivatives. Winograd would blur them.
_MOST_EXACT_CHANNELS = 4

# The price of each packed weight, in cycles, in a network whose weights are so many that their transforms would rival
# its activations in memory, and delay its first run.
_SCARCE_PRICE = 14
# What it costs to pack one weight, in cycles. Tiles of filters for vectors along the width fill only part of a vector.
_PACKING_CYCLES = {CHANNEL_AXIS: 2.5, WIDTH_AXIS: 4.0}
_MOST_WINOGRAD_BYTES = 256 << 20  # of one layer's weights, which the transforms make up to eight times larger
_LEAST_STRIDED_TASKS = 64  # At a stride, Winograd saves too little to be worth leaving a large machine's threads idle.


class Weights(Enum):
    """What packed weights cost a layer, beyond reading them."""

    KEPT = "They are packed once."
    SCARCE = "They are packed once, but the network has so many that their memory counts."
    VARYING = "They are packed on every run."


@dataclass(frozen=True)
class Choice:
    best: ConvSchedule
    direct: ConvSchedule  # the best direct schedule for the same layouts
    cycles: float
    direct_cycles: float

    def for_layer(self, layer: Layer) -> "Choice":
        """Return the same schedules for a layer that differs in nothing that they were chosen by."""
        return replace(self, best=replace(self.best, layer=layer), direct=replace(self.direct, layer=layer))


@lru_cache(maxsize=1024)
def choose(
    target: Target,
    dtype: np.dtype[Any],
    layer: Layer,
    extent: Extent,
    may_use_winograd: bool,
    weights: Weights,
    is_half: bool = False,
) -> tuple[Choice, ...]:
    """Return the best schedule for each pair of layouts that some kernel reads and writes.

    A plan that `is_half` rounds its tensors so coarsely that it can also afford larger Winograd tiles.
    """
    schedules = legal_schedules(target, dtype, layer, extent, may_use_winograd, is_half)
    cycles = {schedule: _total_cycles(schedule, extent, weights) for schedule in schedules}
    choices = []
    for axes in dict.fromkeys((s.source_axis, s.result_axis) for s in schedules):
        ranked = sorted((s for s in schedules if (s.source_axis, s.result_axis) == axes), key=cycles.__getitem__)
        direct = next(s for s in ranked if not isinstance(s, WinogradSchedule))
        choices.append(Choice(ranked[0], direct, cycles[ranked[0]], cycles[direct]))
    return tuple(choices)


def legal_schedules(
    target: Target, dtype: np.dtype[Any], layer: Layer, extent: Extent, may_use_winograd: bool, is_half: bool = False
) -> list[ConvSchedule]:
    winograds = winograd_schedules(target, dtype, layer, extent, is_half) if may_use_winograd else ()
    return [*direct_schedules(target, dtype, layer), *(s for s in winograds if _is_practical(s, extent))]


def _is_practical(schedule: ConvSchedule, extent: Extent) -> bool:
    if isinstance(schedule, WinogradChannels) and schedule.layer.stride != (1, 1, 1):
        tasks = schedule.layer.groups * schedule.panels * ceil_div(schedule.tile_count(extent), schedule.tile.scalars)
        if tasks < _LEAST_STRIDED_TASKS:
            return False
    return schedule.packed_weights * schedule.dtype.itemsize <= _MOST_WINOGRAD_BYTES


def direct_schedules(target: Target, dtype: np.dtype[Any], layer: Layer) -> Iterator[ConvSchedule]:
    for tile in row_tiles(target, layer.filters):
        yield DirectRows(target, dtype, layer, tile)
        if 2 * layer.channels >= target.lanes(dtype):
            yield RowsFromChannels(target, dtype, layer, tile)
        if target.lanes(dtype) <= 2 * layer.filters <= 2 * MOST_CLASSES:
            yield RowsToChannels(target, dtype, layer, tile)
    for tile in depthwise_tiles(target, layer):
        yield Depthwise(target, dtype, layer, tile)
    for tile in depthwise_channel_tiles(target, layer):
        yield DepthwiseChannels(target, dtype, layer, tile)
    for tile in channel_tiles(target, ceil_div(layer.filters, target.lanes(dtype)), MOST_VOXELS):
        yield DirectChannels(target, dtype, layer, tile)


def winograd_schedules(
    target: Target, dtype: np.dtype[Any], layer: Layer, extent: Extent, is_half: bool = False
) -> Iterator[ConvSchedule]:
    if dtype != np.float32 or 0 in extent.input:
        return
    halo = max((layer.kernel[2] - 1) * layer.dilation[2], extent.pad_before[2])
    if layer.stride == layer.phases == (1, 1, 1) and halo <= LONGEST_HALO:
        for transforms, tile in product(_transforms(layer, 2, is_half), row_tiles(target, layer.filters)):
            yield WinogradRows(target, dtype, layer, tile, transforms, extent.pad_before[2])
            if suits_lanes(layer, target.lanes(dtype)) and tile.vectors <= MOST_BUNDLES:
                yield WinogradLanes(target, dtype, layer, tile, transforms, extent.pad_before[2])
    tiles = channel_tiles(target, ceil_div(layer.filters, target.lanes(dtype)), MOST_TILES)
    for transforms, tile in product(_transforms(layer, 3, is_half), tiles):
        yield WinogradChannels(target, dtype, layer, tile, transforms)


def _transforms(layer: Layer, axes: int, is_half: bool) -> list[tuple[Transform, ...]]:
    """Return each way to transform so many leading axes."""

    def along(
        table: Mapping[int, tuple[Transform, ...]], taps: int, stride: int, dilation: int
    ) -> tuple[Transform, ...]:
        if stride == 1:
            return table.get(taps, ())
        return STRIDED_TRANSFORMS if (taps, stride, dilation) == (3, 2, 1) else ()

    if math.prod(layer.kernel[:axes]) == 1:
        return []
    if layer.transposed:
        return list(product(*map(transposed_transforms, layer.transposed)))
    tables = [TRANSFORMS, COARSE_TRANSFORMS] if is_half else [TRANSFORMS]
    by_table = (
        product(*map(partial(along, table), layer.kernel[:axes], layer.stride, layer.dilation)) for table in tables
    )
    return list(dict.fromkeys(chain(*by_table)))


def suits_winograd(layer: Layer) -> bool:
    return layer.channels > _MOST_EXACT_CHANNELS


def weights_suit_winograd(weights: Array) -> bool:
    """Tell whether Winograd's rounding is acceptable. The packing kernel asks the same of weights that vary."""
    # Whole numbers promise exact results. The first filter is nearly always enough to find a fraction.
    has_fraction = any((each != np.rint(each)).any() for each in (weights[:1], weights))
    return bool(has_fraction and weights.min() > -LARGEST_WEIGHT and weights.max() < LARGEST_WEIGHT)


def packing_cycles(schedule: ConvSchedule) -> float:
    return _PACKING_CYCLES[schedule.vector_axis] * schedule.packed_weights


def _total_cycles(schedule: ConvSchedule, extent: Extent, weights: Weights) -> float:
    layer, itemsize = schedule.layer, schedule.dtype.itemsize
    per_window = layer.channels * math.prod(layer.stride) + layer.filters * math.prod(layer.phases)
    traffic = (schedule.packed_weights + extent.voxels * layer.groups * per_window) * itemsize
    prices = {Weights.SCARCE: _SCARCE_PRICE * schedule.packed_weights, Weights.VARYING: packing_cycles(schedule)}
    return schedule.cycles(extent) + traffic / schedule.target.memory_bytes_per_cycle + prices.get(weights, 0)

"""The ways to compute a weight gradient, and the cheapest for each pair of layouts of x and dy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from voxelith.backends.cpu.kernels.conv.layer import Extent, Layer, is_pointwise
from voxelith.backends.cpu.kernels.conv.product import channel_tiles
from voxelith.backends.cpu.kernels.conv.transforms import IDENTITY, TRANSFORMS
from voxelith.backends.cpu.kernels.gradients.channels import ChannelGradient
from voxelith.backends.cpu.kernels.gradients.depthwise import DepthwiseGradient, suits_depthwise
from voxelith.backends.cpu.kernels.gradients.unpacked import UnpackedGradient, unpacked_tiles
from voxelith.backends.cpu.kernels.gradients.unpacked_rows import UnpackedRows, row_gradients
from voxelith.backends.cpu.targets import Target
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, DType
from voxelith.shapes.rounding import ceil_div, even_share, round_up

Gradient = ChannelGradient | DepthwiseGradient | UnpackedGradient

CHANNELS, WIDTH = 1, -1  # the axes along which an operand may have to be contiguous

_MOST_TAPS, _MOST_SCALARS, _TASK_WIDTHS = 512, 12, (32, 64)
_ENOUGH_TASKS = 64
_LEAST_SHARE_CYCLES, _SHARE_CYCLES_PER_WEIGHT = 2e6, 100  # A share also has sums to write and to add.
_LEAST_MULTIPLY_ADDS = 1 << 20  # With fewer, reusing the contraction's kernel saves more time in compiling.


@dataclass(frozen=True)
class GradientChoice:
    """A schedule, or None for the contraction. The voxels are cut into `shares`, whatever the number of threads.

    If it `swaps`, x and dy change roles, which a pointwise layer allows, and the schedule gives the transpose.
    """

    schedule: Gradient | None
    cycles: float
    shares: int = 1
    swaps: bool = False

    @property
    def axes(self) -> tuple[int | None, int | None]:
        """The axes along which x and dy must be contiguous. None accepts any layout."""
        if isinstance(self.schedule, DepthwiseGradient | UnpackedRows | None):
            return WIDTH, WIDTH
        if isinstance(self.schedule, UnpackedGradient) and not self.schedule.is_depthwise:
            return (CHANNELS, None) if self.swaps else (None, CHANNELS)
        return CHANNELS, CHANNELS


@lru_cache(maxsize=1024)
def gradient_choices(
    target: Target, dtype: DType, layer: Layer, extent: Extent, may_use_winograd: bool
) -> tuple[GradientChoice, ...]:
    work = layer.groups * layer.channels * layer.filters * layer.taps * extent.voxels
    # A contraction packs each input once for each tap, and few filters do not repay that.
    choices = [GradientChoice(None, (1.2 + 6 * layer.stride[2] / min(layer.filters, 64)) * work / target.lanes(dtype))]
    if 0 not in extent.input and work >= _LEAST_MULTIPLY_ADDS and layer.taps <= _MOST_TAPS:
        choices += (_priced(each, layer, extent) for each in gradient_schedules(target, dtype, layer, may_use_winograd))
        if is_pointwise(layer, extent) and layer.groups == 1:
            other = swapped(layer)
            schedules = (s for s in gradient_schedules(target, dtype, other, False) if isinstance(s, UnpackedGradient))
            choices += (replace(_priced(each, other, extent), swaps=True) for each in schedules)
    return tuple({choice.axes: choice for choice in sorted(choices, key=lambda choice: -choice.cycles)}.values())


def swapped(layer: Layer) -> Layer:
    return replace(layer, channels=layer.filters, filters=layer.channels, source=layer.result, result=layer.source)


def gradient_schedules(target: Target, dtype: DType, layer: Layer, may_use_winograd: bool) -> Iterator[Gradient]:
    if suits_depthwise(target, layer):
        yield DepthwiseGradient(target, dtype, layer, FLOAT64)
    yield from row_gradients(target, dtype, layer)
    if is_depthwise := layer.groups > 1 and layer.channels == layer.filters == 1:
        layer = replace(layer, filters=layer.groups)
    lanes, may_use_winograd = target.lanes(dtype), may_use_winograd and dtype == FLOAT32
    axes = (
        (TRANSFORMS.get(taps, ()) if may_use_winograd and stride == 1 else ()) or (IDENTITY,)
        for taps, stride in zip(layer.kernel, layer.stride, strict=True)
    )
    forms = () if is_depthwise else dict.fromkeys([(IDENTITY,) * 3, *product(*axes)])
    widths = (
        [min(round_up(even_share(n, most), lanes), n) for most in _TASK_WIDTHS] for n in (layer.channels, layer.filters)
    )
    for channels, filters in dict.fromkeys(product(*widths)):
        own = replace(layer, groups=1, channels=channels, filters=filters)
        is_ragged = bool(layer.channels % channels or layer.filters % filters)
        for tile, transforms in product(channel_tiles(target, ceil_div(filters, lanes), _MOST_SCALARS), forms):
            yield ChannelGradient(target, dtype, own, tile, transforms, FLOAT64, is_ragged)
        for tile, taps in unpacked_tiles(target, dtype, own):
            yield UnpackedGradient(target, dtype, own, tile, taps, FLOAT64, is_ragged, is_depthwise)


def _priced(schedule: Gradient, layer: Layer, extent: Extent) -> GradientChoice:
    own = schedule.layer
    blocks = layer.groups * ceil_div(layer.channels, own.channels) * ceil_div(layer.filters, own.filters)
    if isinstance(schedule, UnpackedGradient) and schedule.is_depthwise:
        blocks = ceil_div(layer.groups, own.filters)
    cycles = schedule.cycles(extent)
    least = max(_LEAST_SHARE_CYCLES, _SHARE_CYCLES_PER_WEIGHT * own.channels * own.filters * own.taps)
    # A power of two divides evenly among the usual numbers of threads.
    shares = 1 << max(min(ceil_div(_ENOUGH_TASKS, blocks), int(cycles / least)), 1).bit_length() - 1
    return GradientChoice(schedule, blocks * cycles, shares)

"""Convolution of each channel with one filter of its own, with vectors along the channels.

A tile is a run of outputs along the width. For each row of taps, the weights wait in registers while the run's inputs
pass through, and each is added to every output that reads it. Strides, dilations and transposed layers only change
which outputs those are. Nothing is packed but the weights.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from voxelith.backends.cpu.builder import Builder, Condition, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.conv.layer import (
    CHANNEL_AXIS,
    ConvSchedule,
    Extent,
    Layer,
    Operands,
    PackedLayout,
    RegisterTile,
    each_run,
)
from voxelith.backends.cpu.kernels.conv.output import OutputStage, output_stage
from voxelith.backends.cpu.kernels.conv.product import LONGEST_CHAIN
from voxelith.backends.cpu.schedule import KernelCall
from voxelith.backends.cpu.targets import Target
from voxelith.plan.tensor import Tensor
from voxelith.shapes.rounding import ceil_div, even_share, round_up

_BLOCK_PLANES, _BLOCK_TILES = 8, 16
_SLOWDOWN = 2  # Each input comes from the second-level cache, and meets too few weights to hide that.
_ROW_CYCLES, _OUTPUT_CYCLES = 2, 1.5  # to start on a row of taps, and to store a vector


def depthwise_channel_tiles(target: Target, layer: Layer) -> list[RegisterTile]:
    """Return the legal register tiles, if the layer is depthwise. A tile's `scalars` counts its windows."""
    if not (layer.groups > layer.channels == layer.filters == 1 and layer.products <= LONGEST_CHAIN):
        return []
    width = layer.transposed[2].taps if layer.transposed else layer.kernel[2]
    runs = {outputs // layer.phases[2] for outputs in (4, 8, 12) if outputs + width + 2 <= target.registers}
    return [RegisterTile(windows, 1) for windows in sorted(runs)]


@dataclass(frozen=True)
class DepthwiseChannels(ConvSchedule):
    vector_axis = CHANNEL_AXIS

    def describe(self) -> str:
        return "depthwise" + ", transposed" * bool(self.layer.transposed) + ", channels last"

    @property
    def output_layer(self) -> Layer:
        return replace(self.layer, groups=1, filters=self.layer.groups)

    @property
    def _pitch(self) -> int:
        return round_up(self.layer.groups, self.lanes)

    def packed_layout(self) -> PackedLayout:
        """Return the layout [tap][channel]."""
        starts = [(tap * self._pitch, 0) for tap in range(self.layer.products)]
        return PackedLayout(self.packed_weights, 1, False, 1, 0, 0, starts)

    @property
    def packed_weights(self) -> int:
        return self.layer.products * self._pitch

    @property
    def _taps(self) -> Sequence[int]:
        return [axis.taps for axis in self.layer.transposed] or self.layer.kernel

    @cached_property
    def _readers(self) -> dict[int, list[tuple[int, int]]]:
        """For each input column of a tile, the outputs that read it, each with its tap."""
        layer, readers = self.layer, defaultdict(list)
        for window, tap in product(range(self.tile.scalars), range(self._taps[2])):
            phase, place = layer.transposed[2].tap_place(tap) if layer.transposed else (0, tap)
            readers[window * layer.stride[2] + place * layer.dilation[2]].append(
                (window * layer.phases[2] + phase, tap)
            )
        return dict(sorted(readers.items()))

    def _block(self, extent: Extent) -> tuple[int, int, int]:
        """Return a block's windows along each axis. The input rows of one plane's windows stay cached for the next."""
        layer, (depth, height, width) = self.layer, extent.output
        columns = even_share(ceil_div(width, self.tile.scalars), _BLOCK_TILES) * self.tile.scalars
        row_bytes = (layer.kernel[0] + 1) * math.prod(layer.stride[1:]) * columns * layer.groups * self.dtype.itemsize
        rows = max(self.target.cache_bytes * 3 // 4 // row_bytes - layer.kernel[1], 2 * layer.kernel[1])
        return even_share(depth, _BLOCK_PLANES), even_share(height, rows), columns

    def _tap_rows(self, extent: Extent) -> float:
        """Count how often a vector's tile meets a row of taps."""
        tiles = extent.batch * math.prod(extent.output[:2]) * ceil_div(extent.output[2], self.tile.scalars)
        return tiles * self._pitch / self.lanes * math.prod(self._taps[:2])

    def input_loads(self, extent: Extent) -> float:
        return self._tap_rows(extent) * len(self._readers)

    def cycles(self, extent: Extent) -> float:
        arithmetic = self.tile.scalars * self._taps[2] / self.target.fmas_per_cycle
        outputs = extent.voxels * math.prod(self.layer.phases) * self._pitch / self.lanes
        per_row = _SLOWDOWN * max(arithmetic, len(self._readers)) + self._taps[2] + _ROW_CYCLES
        return self._tap_rows(extent) * per_row + outputs * _OUTPUT_CYCLES

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> KernelCall:
        block = self._block(extent)
        grid = [extent.batch, *map(ceil_div, extent.output, block)]
        return self.launch_blocks(grid, threads, {**self.arguments(extent, x, y), "block": block}, {})

    def generate(self, k: Builder) -> None:
        o, phases, most = Operands(k, self.layer), self.layer.phases, k.argument_list("block", 3)
        with (
            each_run(k) as (task, group, *blocks),
            output_stage(k, self, o, task, group, o.y.strides[3]) as stage,
            k.loop(*blocks) as index,
        ):
            n, *numbers = index.digits(*k.argument_list("grid", 4)[1:])
            planes, rows, columns = (
                (numbers[a] * most[a] * phases[a], ((numbers[a] + 1) * most[a] * phases[a]).min(o.result[a]))
                for a in range(3)
            )
            with k.loop(*planes) as z, k.loop(*rows) as y, k.loop(*columns, self.tile.scalars * phases[2]) as x:
                self._tile(k, o, stage, n, (z, y, x))

    def _tile(self, k: Builder, o: Operands, stage: OutputStage, n: Int, corner: tuple[Int, Int, Int]) -> None:
        """Compute all the channels of the run of outputs that begins at this corner."""
        layer, outputs, channels = self.layer, range(self.tile.scalars * self.layer.phases[2]), self.layer.groups
        first = corner[2] // layer.phases[2] * layer.stride[2] - o.pad_before[2]
        columns, target = o.result[2] - corner[2], o.y.offset(n, 0, *corner)
        is_whole = first.within(o.input[2]) & (first + max(self._readers)).within(o.input[2]) & (columns > outputs[-1])
        for is_inside in k.cases(is_whole):
            with k.loop(0, channels, k.lanes) as c:
                sums = [Variable(k.vector(0)) for _ in outputs]
                self._fetch_next(k, o, o.x.at(n, 0, 0, 0, first) + c, corner)
                for z, y, tap_row in self._tap_rows_inside(k, o, corner):
                    weights = o.weights + (tap_row * (self._taps[2] * self._pitch) + c)
                    held = [(weights + tap * self._pitch).load() for tap in range(self._taps[2])]
                    for column, value in self._inputs(k, o, (n, c, z, y, first), is_inside):
                        for output, tap in self._readers[column]:
                            sums[output].value = value.fma(held[tap], sums[output].value)
                        k.keep_order()
                totals = [total.value + (o.bias + c).load() for total in sums]
                offsets = [target + c + o.y.strides[4] * (i if is_inside else (columns - 1).min(i)) for i in outputs]
                exist: list[Condition] = [] if is_inside else [columns > i for i in outputs]
                stage.store(n, [c] * len(sums), offsets, totals, channels - c if channels % k.lanes else k.lanes, exist)

    def _fetch_next(self, k: Builder, o: Operands, columns: Pointer, corner: Sequence[Int]) -> None:
        """Prefetch the input that the tile in the next row will be the first to read."""
        layer = self.layer
        z, y = (
            corner[a] // layer.phases[a] * layer.stride[a] + (layer.kernel[a] - 1) * layer.dilation[a] - o.pad_before[a]
            for a in range(2)
        )
        with k.loops(*map(min, layer.stride[:2], layer.kernel[:2])) as (plane, row):
            first = columns + o.x.offset(0, 0, z - plane, y + layer.stride[1] - row)
            for column in list(self._readers)[: self.tile.scalars * layer.stride[2]]:
                (first + o.x.strides[4] * column).prefetch(2)

    def _tap_rows_inside(self, k: Builder, o: Operands, corner: Sequence[Int]) -> Iterator[tuple[Int, Int, Int]]:
        """Emit loops over the rows of taps that meet the input. Yield each one's plane, row and number."""
        for z, depth_tap in self._taps_inside(k, o, 0, corner[0]):
            for y, height_tap in self._taps_inside(k, o, 1, corner[1]):
                yield z, y, depth_tap * self._taps[1] + height_tap

    def _taps_inside(self, k: Builder, o: Operands, axis: int, output: Int) -> Iterator[tuple[Int, Int]]:
        """Emit a loop over an output's taps along one axis that meet the input. Yield its position and number."""
        layer, step, (window, phase) = self.layer, self.layer.dilation[axis], output.digits(self.layer.phases[axis])
        origin = window * layer.stride[axis] - o.pad_before[axis]
        start, stop = ((bound - origin).max(0).ceil_div(step) for bound in (0, o.input[axis]))
        if not layer.transposed:
            with k.loop(start, stop.min(layer.kernel[axis])) as place:
                yield origin + place * step, place
            return
        stride, first_tap = layer.phases[axis], phase + layer.transposed[axis].lead
        start = start.max((first_tap - (self._taps[axis] - 1)).max(0).ceil_div(stride))
        with k.loop(start, stop.min(first_tap // stride + 1)) as place:
            yield origin + place, first_tap - place * stride

    def _inputs(self, k: Builder, o: Operands, corner: Sequence[Int], is_inside: bool) -> Iterator[tuple[int, Vector]]:
        """Yield each of a tile's columns in one row, with its vector. The caller's body is skipped for padding."""
        n, c, z, y, first = corner
        row, prepare = o.x.at(n, 0, z, y) + c, o.input_stage(n, c, lanes_are_channels=True)
        mask = k.mask(0, self.layer.groups - c) if self.layer.groups % k.lanes else None
        for column in self._readers:
            with nullcontext() if is_inside else k.when((first + column).within(o.input[2])):
                yield column, prepare((row + o.x.strides[4] * (first + column)).load(mask), None)

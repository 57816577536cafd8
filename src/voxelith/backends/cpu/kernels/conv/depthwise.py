"""Convolution of each channel with one filter of its own, with vectors along the width.

With no other filter to share a load with, a tile is a column of output rows, which share their input rows. A block
walks along the depth, and keeps the padded planes under its window in a ring.
"""

import math
from dataclasses import dataclass

from voxelith.backends.cpu.builder import Builder, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.conv.layer import (
    WIDTH_AXIS,
    ConvSchedule,
    Extent,
    Layer,
    Operands,
    RegisterTile,
    each_run,
)
from voxelith.backends.cpu.kernels.conv.output import output_stage
from voxelith.backends.cpu.kernels.conv.product import LONGEST_CHAIN
from voxelith.backends.cpu.schedule import KernelCall, section
from voxelith.backends.cpu.targets import Target
from voxelith.plan.tensor import Tensor
from voxelith.shapes.rounding import ceil_div, even_share, round_up

_RING_BYTES = 32 << 10  # The ring should stay in the first-level cache.
_BLOCK_PLANES, _BLOCK_COLUMNS = 32, 128


def depthwise_tiles(target: Target, layer: Layer) -> list[RegisterTile]:
    """Return the legal register tiles, if the layer is depthwise. A tile's `scalars` counts its output rows."""
    is_plain = layer.stride == layer.dilation == (1, 1, 1) and not layer.transposed
    if not (is_plain and layer.channels == layer.filters == 1 and layer.kernel[1] > 1 and layer.taps <= LONGEST_CHAIN):
        return []
    return [RegisterTile(rows, 1) for rows in (4, 8, 12, 16) if rows + layer.kernel[1] + 2 <= target.registers]


@dataclass(frozen=True)
class Depthwise(ConvSchedule):
    vector_axis = WIDTH_AXIS

    def describe(self) -> str:
        return "depthwise"

    def packed_layout(self) -> None:
        return None

    @property
    def packed_weights(self) -> int:
        return self.layer.groups * self.layer.taps

    def _block(self, extent: Extent) -> tuple[int, int, int]:
        depth, height, width = extent.output
        columns, rows = round_up(even_share(width, _BLOCK_COLUMNS), self.lanes), self.tile.scalars
        fitting = _RING_BYTES // (self.layer.kernel[0] * self._pitch(columns) * self.dtype.itemsize)
        tiles = even_share(ceil_div(height, rows), max(fitting, 2 * self.layer.kernel[1] + rows) // rows)
        return even_share(depth, _BLOCK_PLANES), tiles * rows, columns

    def _pitch(self, columns: int) -> int:
        return columns + round_up(self.layer.kernel[2] - 1, self.lanes)

    def _grid(self, extent: Extent) -> list[int]:
        return [extent.batch, *map(ceil_div, extent.output, self._block(extent))]

    def input_loads(self, extent: Extent) -> float:
        (planes, rows, columns), (depth, height, _) = self._block(extent), self.layer.kernel
        packed = (planes + depth - 1) * (rows + height - 1) * self._pitch(columns) / self.lanes
        return self.layer.groups * math.prod(self._grid(extent)) * packed

    def cycles(self, extent: Extent) -> float:
        (depth, height, width), rows = self.layer.kernel, self.tile.scalars
        step = max(rows * height / self.target.fmas_per_cycle, rows + 1.5 * height, 4 * height)
        vectors = math.prod(self._grid(extent)) * math.prod(self._block(extent)) / self.lanes
        return 3 * self.input_loads(extent) + self.layer.groups * vectors * (
            1.3 * depth * width * step / rows + self.target.costs.depthwise_store
        )

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> KernelCall:
        _, rows, _ = block = self._block(extent)
        arguments = {**self.arguments(extent, x, y), "block": block}
        ring = self.layer.kernel[0] * (rows + self.layer.kernel[1] - 1) * self._pitch(_BLOCK_COLUMNS)
        return self.launch_blocks(self._grid(extent), threads, arguments, {"ring": ring})

    def generate(self, k: Builder) -> None:
        o, (depth, height, _), tile = Operands(k, self.layer), self.layer.kernel, self.tile.scalars
        most, pitch = k.argument_list("block", 3), self._pitch(_BLOCK_COLUMNS)
        plane_size = (most[1] + (height - 1)) * pitch
        with (
            each_run(k) as (task, channel, *blocks),
            output_stage(k, self, o, task, channel, o.y.strides[2]) as stage,
            k.loop(*blocks) as index,
        ):
            n, *numbers = index.digits(*k.argument_list("grid", 4)[1:])
            corner = [number * size for number, size in zip(numbers, most, strict=True)]
            planes, rows, columns = ((o.output[a] - corner[a]).min(most[a]) for a in range(3))
            z, y, x = (at - pad for at, pad in zip(corner, o.pad_before, strict=True))
            with k.loop(planes + (depth - 1)) as newest:
                place = section(k, "ring") + newest % depth * plane_size
                self._pack_plane(k, o, place, (n, channel, z + newest, y, x), rows + (height - 1), columns)
                oldest = newest - (depth - 1)
                with k.when(oldest > -1), k.loop(0, rows, tile) as row, k.loop(0, columns, k.lanes) as column:
                    sums = self._multiply(
                        k, o, channel, section(k, "ring") + (row * pitch + column), oldest, plane_size
                    )
                    first = o.y.offset(n, channel, corner[0] + oldest, corner[1] + row) + (corner[2] + column)
                    offsets = [first + o.y.strides[3] * (rows - row - 1).min(i) for i in range(tile)]
                    stage.store(n, [0] * tile, offsets, sums, columns - column, [row + i < rows for i in range(tile)])

    def _pack_plane(
        self, k: Builder, o: Operands, place: Pointer, corner: tuple[Int, ...], rows: Int, columns: Int
    ) -> None:
        n, channel, z, y, x = corner
        prepare, reach = o.input_stage(n, channel, lanes_are_channels=False), columns + (self.layer.kernel[2] - 1)
        with k.loop(0, reach, k.lanes) as column:
            first, stop = 0 - x - column, o.input[2] - x - column
            is_inside = z.within(o.input[0]) & (stop > 0) & (first < k.lanes)
            for mask in k.masks(first, stop):
                with k.loop(rows) as row:
                    target = place + (row * self._pitch(_BLOCK_COLUMNS) + column)
                    source = o.x.at(n, channel, z, y + row) + (x + column)
                    (source + o.x.strides[2]).prefetch(2)
                    for exists in k.cases(is_inside & (y + row).within(o.input[1])):
                        target.store(prepare(source.load(mask), mask) if exists else k.vector(0))

    def _multiply(
        self, k: Builder, o: Operands, channel: Int, ring: Pointer, oldest: Int, plane_size: Int
    ) -> list[Vector]:
        (depth, height, width), bias = self.layer.kernel, (o.bias + channel).splat()
        sums = [Variable(k.vector(0)) for _ in range(self.tile.scalars)]
        with k.loops(depth, width) as (z, x):
            source, weights = ring + ((oldest + z) % depth * plane_size + x), o.weights + channel * self.layer.taps
            column = [(weights + ((z * height + y) * width + x)).splat() for y in range(height)]
            for row in range(len(sums) + height - 1):
                value = (source + row * self._pitch(_BLOCK_COLUMNS)).load()
                for y, weight in enumerate(column):
                    if 0 <= row - y < len(sums):
                        sums[row - y].value = value.fma(weight, sums[row - y].value)
                k.keep_order()
        return [total.value + bias for total in sums]

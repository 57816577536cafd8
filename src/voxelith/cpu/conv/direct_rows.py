"""Direct convolution with vectors along the width. With a 1×1×1 kernel it is the matrix product y = w x.

A task copies the input rows under a block of output rows into scratch memory, padded and with the stride taken out,
so that every tap is one unaligned load. The block's rows are those that share input rows.
"""

import math
from dataclasses import dataclass

from voxelith.cpu.builder import Builder, Index, Int, Pointer
from voxelith.cpu.conv.costs import row_step_cycles
from voxelith.cpu.conv.layer import WIDTH_AXIS, ConvSchedule, Extent, Operands, Tile
from voxelith.cpu.conv.output import OutputStage
from voxelith.cpu.conv.product import LONGEST_CHAIN, blocked_sum, filter_runs, pack_for_rows, taps
from voxelith.cpu.kernel import Launch, section
from voxelith.cpu.tensor import Tensor, ceil_div, even_share, round_up
from voxelith.ir import Array

_BLOCK_VECTORS = 64
_LONGEST_SHARED_STEP = 128  # Taps further apart than this read too little in common to share a run.


@dataclass(frozen=True)
class _Block:
    """A task's outputs, inside the kernel: `rows` rows of `columns` voxels from (n, group, z, y, x)."""

    n: Int
    group: Int
    z: Int
    y: Int
    x: Int
    rows: Int
    columns: Int


@dataclass(frozen=True)
class DirectRows(ConvSchedule):
    vector_axis = WIDTH_AXIS

    def describe(self) -> str:
        return "matrix product" if self.layer.taps == 1 else "direct"

    def pack(self, weights: Array) -> Array:
        return pack_for_rows(weights.reshape(self.layer.groups, self.layer.filters, -1), self.tile)

    @property
    def packed_weights(self) -> int:
        return self.layer.groups * self.layer.filters * self.layer.channels * self.layer.taps

    # With stride s and dilation d, outputs d / gcd apart read inputs s / gcd dilations apart.

    @property
    def _row_spacing(self) -> int:
        return self.layer.dilation[1] // math.gcd(self.layer.stride[1], self.layer.dilation[1])

    @property
    def _row_advance(self) -> int:
        return self.layer.stride[1] // math.gcd(self.layer.stride[1], self.layer.dilation[1])

    @property
    def _packed_advance(self) -> int:
        """Rows that no window reads are not packed."""
        return min(self._row_advance, self.layer.kernel[1])

    @property
    def _runs(self) -> tuple[int, int]:
        """A packed row is some runs of every s-th column. Tap t reads run t % runs, (t // runs) * step places in."""
        kernel, stride, dilation = self.layer.kernel[2], self.layer.stride[2], self.layer.dilation[2]
        common = math.gcd(stride, dilation)
        if stride // common >= kernel or dilation // common > _LONGEST_SHARED_STEP:
            return kernel, 0
        return stride // common, dilation // common

    @property
    def _halo(self) -> int:
        runs, step = self._runs
        return (self.layer.kernel[2] - 1) // runs * step

    def _packed_shape(self, rows: int, span: int) -> tuple[int, int, int, int]:
        """Channels times depth taps, rows, runs, columns."""
        layer = self.layer
        packed_rows = (rows - 1) * self._packed_advance + layer.kernel[1]
        return (
            layer.channels * layer.kernel[0],
            packed_rows,
            self._runs[0],
            span * self.lanes + round_up(self._halo, self.lanes),
        )

    def _block(self, extent: Extent) -> tuple[int, int]:
        """Rows, and vectors in each: the most whose packed input leaves room in the cache."""

        def fits(rows: int, span: int) -> bool:
            return math.prod(self._packed_shape(rows, span)) * self.dtype.itemsize <= self.target.cache_bytes // 3

        height, width = ceil_div(extent.output[1], self._row_spacing), ceil_div(extent.output[2], self.lanes)
        span = even_share(width, _BLOCK_VECTORS)
        while span > 2 * self.tile.vectors and not fits(1, span):
            span = even_share(width, span // 2)
        rows = _BLOCK_VECTORS // span
        while (rows - 1) * span >= self.tile.vectors and not fits(rows, span):
            rows -= 1
        return even_share(height, rows), span

    def _grid(self, extent: Extent, rows: int, span: int) -> tuple[int, ...]:
        depth, height, width = extent.output
        row_blocks = ceil_div(ceil_div(height, self._row_spacing), rows)
        phases = min(self._row_spacing, height)
        return extent.batch, self.layer.groups, depth, phases, row_blocks, ceil_div(width, span * self.lanes)

    def cycles(self, extent: Extent) -> float:
        layer, (rows, span) = self.layer, self._block(extent)
        packing = math.prod(self._packed_shape(rows, span)) / self.lanes * (3 if layer.stride[2] == 1 else self.lanes)
        step = row_step_cycles(self.target, self.tile, layer.filters, layer.kernel[2])
        per_vector = layer.channels * layer.taps * step + 3 * layer.filters
        return math.prod(self._grid(extent, rows, span)) * (
            packing + round_up(rows * span, self.tile.vectors) * per_vector
        )

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> Launch:
        rows, span = self._block(extent)
        grid, packed = self._grid(extent, rows, span), self._packed_shape(rows, span)
        arguments = {
            **extent.arguments(x, y),
            "grid": grid,
            "block": (rows, span * self.lanes),
            "packed strides": Tensor.dense(packed, self.dtype).strides[:3],
            "stream": int(y.can_stream(WIDTH_AXIS, self.lanes)),
        }
        sections = {
            "packed": math.prod(packed),
            "sums": self.tile.scalars * self.tile.vectors * self.lanes,
            "places": 3 * rows * span * 8 // self.dtype.itemsize,
        }
        return Launch(self, math.prod(grid), arguments, sections)

    def generate(self, k: Builder) -> None:
        o = Operands(k, self.layer)
        most_rows, most_columns = k.argument_list("block", 2)
        with k.denormals_flushed(), k.tasks() as task:
            n, group, z, phase, row_block, column_block = task.digits(*k.argument_list("grid", 6)[1:])
            y, x = phase + row_block * most_rows * self._row_spacing, column_block * most_columns
            rows = (o.output[1] - y).max(0).ceil_div(self._row_spacing).min(most_rows)
            block = _Block(n, group, z, y, x, rows, (o.output[2] - x).min(most_columns))
            places, count = self._list_vectors(k, o, block)
            output = o.y.at(n, group * self.layer.filters, z, y) + x

            stage = OutputStage(k, self.layer.activation, self.tile.vectors * k.lanes)
            with k.when(k.argument("repair") > 0), k.loops(self.layer.filters, count) as (f, i):
                stage.note((output + o.y.offset(0, f) + places[3 * i + 1]).load(k.mask(0, places[3 * i + 2])))
            with k.when(stage.must_compute() & (count > 0)):
                self._pack_input(k, o, block)
                with k.loop(0, count, self.tile.vectors) as first:
                    self._multiply(k, o, block, stage, first, count, output)

    def _list_vectors(self, k: Builder, o: Operands, block: _Block) -> tuple[Pointer, Int]:
        """For each output vector: its offset in the packed input, its offset in y, and the columns left in its row."""
        places, span = section(k, "places"), block.columns.ceil_div(k.lanes)
        row_stride = k.argument_list("packed strides", 3)[1]
        with k.loops(block.rows, span) as (row, vector):
            i, column = row * span + vector, vector * k.lanes
            places[3 * i] = row * self._packed_advance * row_stride + column
            places[3 * i + 1] = o.y.offset(0, 0, 0, row * self._row_spacing) + column
            places[3 * i + 2] = block.columns - column
        return places, block.rows * span

    def _pack_input(self, k: Builder, o: Operands, block: _Block) -> None:
        layer, packed = self.layer, section(k, "packed")
        plane_stride, row_stride, run_stride = k.argument_list("packed strides", 3)
        corner = (block.z, block.y, block.x)
        z0, y0, x0 = (at * s - pad for at, s, pad in zip(corner, layer.stride, o.before, strict=True))
        packed_rows = (block.rows - 1) * self._packed_advance + layer.kernel[1]
        columns = block.columns.ceil_div(k.lanes) * k.lanes + round_up(self._halo, k.lanes)
        step = layer.stride[2]
        with k.loops(self._runs[0], layer.kernel[0], packed_rows) as (run, depth_tap, row):
            z = z0 + depth_tap * layer.dilation[0]
            y = y0 + (row // self._packed_advance * self._row_advance + row % self._packed_advance) * layer.dilation[1]
            x = x0 + run * layer.dilation[2]
            first, stop = (0 - x).max(0).ceil_div(step), (o.input[2] - x).max(0).ceil_div(step)
            stop = (z.within(o.input[0]) & y.within(o.input[1])).select(stop, k.index(0))
            # The columns of the vectors that lie wholly inside the input.
            inner_start = (first.ceil_div(k.lanes) * k.lanes).min(columns)
            inner_stop = (stop // k.lanes * k.lanes).min(columns).max(inner_start)
            with k.loop(layer.channels) as c:
                source = o.x.at(block.n, block.group * layer.channels + c, z, y) + x
                plane = c * layer.kernel[0] + depth_tap
                place = packed + (plane * plane_stride + row * row_stride + run * run_stride)
                with k.loop(inner_start, inner_stop, k.lanes) as column:
                    (place + column).store((source + column * step).load(None, step))
                for start, end in ((0, inner_start), (inner_stop, columns)):
                    with k.loop(start, end, k.lanes) as column:
                        (place + column).store(k.vector(0))
                        # A masked load from an address that is not mapped is safe, but very slow.
                        with k.when((stop > column) & (first < column + k.lanes)):
                            mask = k.mask(first - column, stop - column)
                            (place + column).store((source + column * step).load(mask, step))

    def _multiply(
        self, k: Builder, o: Operands, block: _Block, stage: OutputStage, first: Int, count: Int, output: Pointer
    ) -> None:
        """All the filters of one tile of vectors. A last tile that is not full repeats a vector."""
        layer, vectors, sums, places = self.layer, self.tile.vectors, section(k, "sums"), section(k, "places")
        plane_stride, row_stride, run_stride = k.argument_list("packed strides", 3)
        sources = [section(k, "packed") + places[3 * (first + j).min(count - 1)] for j in range(vectors)]
        (runs, step), (_, height, width) = self._runs, layer.kernel
        planes = layer.channels * layer.kernel[0]
        chain = even_share(planes, LONGEST_CHAIN // (height * width))

        for start, stop, size in filter_runs(layer.filters, self.tile):
            with k.loop(start, stop, size) as f:
                filter_index = block.group * layer.filters + f
                weights = o.weights + filter_index * (layer.channels * layer.taps)
                with (
                    blocked_sum(k, sums, Tile(size, vectors), ceil_div(planes, chain)) as (part, accumulators),
                    k.loop(part * chain, ((part + 1) * chain).min(planes)) as plane,
                    k.loop(height) as row,
                ):
                    for tap in taps(k, width):
                        offset: Index = plane * plane_stride + row * row_stride + run_stride * (tap % runs)
                        scalars = weights + ((plane * height + row) * width + tap) * size
                        accumulators.add(
                            [scalars + i for i in range(size)], [x + offset + tap // runs * step for x in sources]
                        )
                with k.loop((count - first).min(vectors)) as j:
                    biases = [(o.bias + (filter_index + i)).splat() for i in range(size)]
                    totals = [(sums + (i * vectors + j) * k.lanes).load() + biases[i] for i in range(size)]
                    place = output + places[3 * (first + j) + 1]
                    stage.store(
                        [place + o.y.offset(0, f + i) for i in range(size)], totals, places[3 * (first + j) + 2]
                    )

"""Direct convolution with vectors along the width. With a 1×1×1 kernel it is the matrix product y = w x.

A task copies the input rows under a block of output rows into scratch memory, padded and with the stride taken out,
so that every tap is one unaligned load. The block's rows are those that share input rows. A transposed layer computes
all its phases from one such copy, and interleaves those of the width in registers.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from voxelith.backends.cpu.builder import Builder, Index, Int, Pointer, Vector
from voxelith.backends.cpu.kernels.conv.costs import row_step_cycles
from voxelith.backends.cpu.kernels.conv.heads import classify
from voxelith.backends.cpu.kernels.conv.layer import (
    WIDTH_AXIS,
    ConvSchedule,
    Extent,
    Operands,
    PackedLayout,
    RegisterTile,
    each_run,
)
from voxelith.backends.cpu.kernels.conv.output import OutputStage, is_repairing, output_stage
from voxelith.backends.cpu.kernels.conv.product import (
    LONGEST_CHAIN,
    LONGEST_PRODUCT_CHAIN,
    blocked_sum,
    filter_runs,
    taps,
)
from voxelith.backends.cpu.schedule import KernelCall, section
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import INT64
from voxelith.shapes.rounding import ceil_div, even_share, round_up

_BLOCK_VECTORS, _ENOUGH_BLOCKS = 64, 128
_FIELDS = 4  # in the record of one vector: see `_list_vectors`
_LONGEST_SHARED_STEP = 128  # Taps further apart than this read too little in common to share a run.


@dataclass(frozen=True)
class RowBlock:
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
        return "transposed" if self.layer.transposed else "matrix product" if self.layer.taps == 1 else "direct"

    def packed_layout(self) -> PackedLayout:
        """Return the layout [group][phase][tile][channel][place][filter]."""
        layer, per_filter = self.layer, self.layer.channels * self.layer.taps
        by_phase = layer.filters * per_filter
        by_group, starts = math.prod(layer.phases) * by_phase, [(p * by_phase, i) for p, i in layer.tap_places()]
        return PackedLayout(layer.groups * by_group, self.tile.scalars, False, by_group, per_filter, layer.taps, starts)

    @property
    def packed_weights(self) -> int:
        return self.layer.groups * self.layer.filters * self.layer.channels * self.layer.products

    # With stride s and dilation d, outputs d / gcd apart read inputs s / gcd dilations apart.

    @property
    def _row_spacing(self) -> int:
        return self.layer.dilation[1] // math.gcd(self.layer.stride[1], self.layer.dilation[1])

    @property
    def _row_advance(self) -> int:
        return self.layer.stride[1] // math.gcd(self.layer.stride[1], self.layer.dilation[1])

    @property
    def _packed_advance(self) -> int:
        """The packed rows from one output row's window to the next. Rows that no window reads are not packed."""
        return min(self._row_advance, self.layer.kernel[1])

    @property
    def _runs(self) -> tuple[int, int]:
        """The number of runs in a packed row, and the step from tap to tap within one.

        With stride s, a run holds every s-th column. Tap t reads run t % runs, from place (t // runs) * step on.
        """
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
        """Return the shape of a block's packed input: (channels times depth taps, rows, runs, columns)."""
        layer = self.layer
        packed_rows = (rows - 1) * self._packed_advance + layer.kernel[1]
        return (
            layer.channels * layer.kernel[0],
            packed_rows,
            self._runs[0],
            span * self.lanes + round_up(self._halo, self.lanes),
        )

    def _block(self, extent: Extent) -> tuple[int, int]:
        """Return a block's rows and the vectors in each: the most whose packed input leaves room in the cache."""

        def fits(rows: int, span: int) -> bool:
            return math.prod(self._packed_shape(rows, span)) * self.dtype.itemsize <= self.target.cache_bytes // 3

        height, width = ceil_div(extent.output[1], self._row_spacing), ceil_div(extent.output[2], self.lanes)
        most = _BLOCK_VECTORS
        if self.layer.taps == 1:  # With no halo to share, a small layer may as well have blocks for many threads.
            vectors = self.layer.groups * extent.batch * extent.output[0] * height * width
            most = min(round_up(ceil_div(vectors, _ENOUGH_BLOCKS), self.tile.vectors), most)
        span = even_share(width, most)
        while span > 2 * self.tile.vectors and not fits(1, span):
            span = even_share(width, span // 2)
        rows = most // span
        while (rows - 1) * span >= self.tile.vectors and not fits(rows, span):
            rows -= 1
        return even_share(height, rows), span

    def _grid(self, extent: Extent, rows: int, span: int) -> tuple[int, ...]:
        depth, height, width = extent.output
        row_blocks = ceil_div(ceil_div(height, self._row_spacing), rows)
        phases = min(self._row_spacing, height)
        return extent.batch, depth, phases, row_blocks, ceil_div(width, span * self.lanes)

    @property
    def _packing_cycles(self) -> float:
        """The cycles that it takes to pack one vector."""
        stride = min(self.layer.stride[2], self.lanes // 2)
        return self.target.costs.row_pack + (2 * stride - 1 if stride > 1 else 0)

    def input_loads(self, extent: Extent) -> float:
        rows, span = self._block(extent)
        blocks = self.layer.groups * math.prod(self._grid(extent, rows, span))
        return blocks * math.prod(self._packed_shape(rows, span)) / self.lanes

    def cycles(self, extent: Extent) -> float:
        layer, (rows, span) = self.layer, self._block(extent)
        step = row_step_cycles(self.target, self.tile, layer.filters, layer.kernel[2])
        per_vector = layer.channels * layer.products * step + self.target.costs.row_store * layer.filters * math.prod(
            layer.phases
        )
        vectors = layer.groups * math.prod(self._grid(extent, rows, span)) * round_up(rows * span, self.tile.vectors)
        return self.input_loads(extent) * self._packing_cycles + vectors * per_vector

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> KernelCall:
        layer, (rows, span) = self.layer, self._block(extent)
        packed, tile = self._packed_shape(rows, span), layer.phases[2] * self.tile.vectors * self.lanes
        arguments = {
            **self.arguments(extent, x, y),
            "block": (rows, span * self.lanes),
            "packed strides": Tensor.dense(packed, self.dtype).strides[:3],
        }
        sections = {
            "packed": math.prod(packed),
            "sums": self.tile.scalars * tile,
            "scores": layer.filters * tile if self._gathers_filters else 0,
            "places": _FIELDS * rows * span * 8 // self.dtype.itemsize,
        }
        return self.launch_blocks(self._grid(extent, rows, span), threads, arguments, sections)

    @property
    def _gathers_filters(self) -> bool:
        """Whether a tile's results wait in scratch memory until all filters are done, for `_write_gathered`."""
        return self.layer.head is not None

    def _write_gathered(
        self, k: Builder, o: Operands, stage: OutputStage, scores: Pointer, offset: Int, columns: Int
    ) -> None:
        for channel, value in classify(k, str(self.layer.head), scores, self.layer.filters):
            for is_whole in k.cases(columns > k.lanes - 1):
                stage.write([offset + o.y.offset(0, channel)], [value], None if is_whole else k.mask(0, columns))

    def generate(self, k: Builder) -> None:
        o, layer = Operands(k, self.layer), self.layer
        most_rows, most_columns = k.argument_list("block", 2)
        with (
            each_run(k) as (task, group, *blocks),
            output_stage(k, self, o, task, group, self.tile.vectors * k.lanes * layer.phases[2]) as stage,
            k.loop(*blocks) as index,
        ):
            n, z, row_set, row_block, column_block = index.digits(*k.argument_list("grid", 5)[1:])
            y, x = row_set + row_block * most_rows * self._row_spacing, column_block * most_columns
            rows = (o.output[1] - y).max(0).ceil_div(self._row_spacing).min(most_rows)
            block = RowBlock(n, group, z, y, x, rows, (o.output[2] - x).min(most_columns))
            places, count = self._list_vectors(k, o, block)
            stage.forget()
            with k.when(is_repairing(k)), k.loops(layer.filters, count) as (f, i):
                place = o.y.pointer + (o.y.offset(0, f) + places[_FIELDS * i + 1])
                stage.note(place.load(k.mask(0, places[_FIELDS * i + 2])).astype(k.dtype))
            with k.when(stage.must_compute() & (count > 0)):
                self._pack_input(k, o, block)
                with (
                    k.loops((o.result[0] - z * layer.phases[0]).min(layer.phases[0]), layer.phases[1]) as phase,
                    k.loop(0, count, self.tile.vectors) as first,
                ):
                    self._tile(k, o, block, stage, phase, places + first * _FIELDS, count - first)

    def _list_vectors(self, k: Builder, o: Operands, block: RowBlock) -> tuple[Pointer, Int]:
        """Write a record for each vector of a block's windows, and return the records and their number.

        A record holds the vector's offsets in the packed input and in y, the columns of y that are left, and its row.
        """
        places, span, phases = section(k, "places", INT64), block.columns.ceil_div(k.lanes), self.layer.phases
        row_stride = k.argument_list("packed strides", 3)[1]
        plane = o.y.offset(block.n, block.group * self.layer.filters, block.z * phases[0])
        with k.loops(block.rows, span) as (row, vector):
            y, x = (block.y + row * self._row_spacing) * phases[1], (block.x + vector * k.lanes) * phases[2]
            packed = row * self._packed_advance * row_stride + vector * k.lanes
            for field, value in enumerate([packed, plane + o.y.offset(0, 0, 0, y, x), o.result[2] - x, y]):
                places[_FIELDS * (row * span + vector) + field] = value
        return places, block.rows * span

    def _packed_rows(self, k: Builder, o: Operands, block: RowBlock) -> Iterator[tuple[Pointer, Int, Int, Int, Int]]:
        """Loop over the packed runs. Yield each one's address for channel 0, its first z, y and x, and its length."""
        layer, (plane_stride, row_stride, run_stride) = self.layer, k.argument_list("packed strides", 3)
        corner = (block.z, block.y, block.x)
        z0, y0, x0 = (at * s - pad for at, s, pad in zip(corner, layer.stride, o.pad_before, strict=True))
        packed_rows = (block.rows - 1) * self._packed_advance + layer.kernel[1]
        columns = block.columns.ceil_div(k.lanes) * k.lanes + round_up(self._halo, k.lanes)
        with k.loops(layer.kernel[0], packed_rows, self._runs[0]) as (depth_tap, row, run):
            y = y0 + (row // self._packed_advance * self._row_advance + row % self._packed_advance) * layer.dilation[1]
            place = section(k, "packed") + (depth_tap * plane_stride + row * row_stride + run * run_stride)
            yield place, z0 + depth_tap * layer.dilation[0], y, x0 + run * layer.dilation[2], columns

    def _pack_input(self, k: Builder, o: Operands, block: RowBlock) -> None:
        layer, step = self.layer, self.layer.stride[2]
        channel_stride = k.argument_list("packed strides", 3)[0] * layer.kernel[0]
        for row, z, y, x, columns in self._packed_rows(k, o, block):
            first, stop = (0 - x).max(0).ceil_div(step), (o.input[2] - x).max(0).ceil_div(step)
            stop = (z.within(o.input[0]) & y.within(o.input[1])).select(stop, k.index(0))
            # The columns of the vectors that lie wholly inside the input.
            inner_start = (first.ceil_div(k.lanes) * k.lanes).min(columns)
            inner_stop = (stop // k.lanes * k.lanes).min(columns).max(inner_start)
            with k.loop(layer.channels) as c:
                channel, place = block.group * layer.channels + c, row + c * channel_stride
                source = o.x.at(block.n, channel, z, y) + x
                prepare = o.input_stage(block.n, channel, lanes_are_channels=False)
                with k.loop(inner_start, inner_stop, k.lanes) as column:
                    (source + (column * step + self._ahead(o, block))).prefetch(2)
                    (place + column).store(prepare((source + column * step).load(None, step), None))
                for start, end in ((0, inner_start), (inner_stop, columns)):
                    with k.loop(start, end, k.lanes) as column:
                        (place + column).store(k.vector(0))
                        # A masked load from an address that is not mapped is safe, but very slow.
                        with k.when((stop > column) & (first < column + k.lanes)):
                            mask = k.mask(first - column, stop - column)
                            values = (source + column * step).load_lanes(first - column, stop - column, step)
                            (place + column).store(prepare(values, mask))

    def _ahead(self, o: Operands, block: RowBlock) -> Int:
        """Return the usual offset from this block's input to the next block's, for prefetching."""
        along_row = o.x.strides[4] * (block.columns * self.layer.stride[2])
        down = o.x.strides[3] * (block.rows * (self._row_spacing * self.layer.stride[1]))
        return (block.columns < o.output[2]).select(along_row, down)

    def _tile(
        self,
        k: Builder,
        o: Operands,
        block: RowBlock,
        stage: OutputStage,
        phase: Sequence[Int],
        places: Pointer,
        left: Int,
    ) -> None:
        """Compute all the filters for one tile of vectors. A last tile that is not full repeats a vector."""
        layer, vectors, width_phases = self.layer, self.tile.vectors, self.layer.phases[2]
        sources = [section(k, "packed") + places[(left - 1).min(j) * _FIELDS] for j in range(vectors)]

        def outputs() -> Iterator[tuple[Int, int, Pointer, Int, Int]]:
            """Loop over the tile's vectors of y, of which a transposed layer makes several per vector of windows.

            Yield the number of the vector of windows, which part of it this is, the address of its scores, its offset
            in y, and the columns that are left.
            """
            with k.loop(left.min(vectors)) as j:
                offset, columns, y = (places[j * _FIELDS + field] for field in (1, 2, 3))
                for part in range(width_phases):
                    with (
                        k.when((y + phase[1] < o.result[1]) & (columns > part * k.lanes))
                        if layer.transposed
                        else nullcontext()
                    ):
                        scores = section(k, "scores") + (j * width_phases + part) * (layer.filters * k.lanes)
                        yield (
                            j,
                            part,
                            scores,
                            offset + o.y.offset(0, 0, *phase, part * k.lanes),
                            columns - part * k.lanes,
                        )

        for start, stop, size in filter_runs(layer.filters, self.tile):
            with k.loop(start, stop, size) as f:
                sums = [section(k, "sums") + column * size * vectors * k.lanes for column in range(width_phases)]
                for column, place in enumerate(sums):
                    self._multiply(k, o, block.group, [*phase, column], f, size, sources, place)
                filters = [f + i for i in range(size)]
                biases = [(o.bias + (block.group * layer.filters + index)).splat() for index in filters]
                for j, part, scores, offset, columns in outputs():
                    totals = [
                        _interleaved([(place + (i * vectors + j) * k.lanes).load() for place in sums], part) + bias
                        for i, bias in enumerate(biases)
                    ]
                    if self._gathers_filters:
                        for index, total in zip(filters, totals, strict=True):
                            (scores + index * k.lanes).store(value := stage.finish(block.n, index, total))
                            if layer.moments:
                                stage.count([index], [value.where(k.mask(0, columns), 0)])
                    else:
                        stage.store(block.n, filters, [offset + o.y.offset(0, i) for i in filters], totals, columns)
        for _, _, scores, offset, columns in outputs() if self._gathers_filters else ():
            self._write_gathered(k, o, stage, scores, offset, columns)

    def _multiply(
        self,
        k: Builder,
        o: Operands,
        group: Int,
        phase: Sequence[Any],
        f: Int,
        size: int,
        sources: Sequence[Pointer],
        sums: Pointer,
    ) -> None:
        layer, (plane_stride, row_stride, run_stride) = self.layer, k.argument_list("packed strides", 3)
        (runs, step), (depth, height, width), phases = self._runs, layer.kernel, layer.phases
        planes = layer.channels * depth
        chain = even_share(planes, LONGEST_CHAIN // (height * width) if layer.taps > 1 else LONGEST_PRODUCT_CHAIN)
        matrix = ((group * phases[0] + phase[0]) * phases[1] + phase[1]) * phases[2] + phase[2]
        weights = o.weights + (matrix * layer.filters + f) * (layer.channels * layer.taps)

        def used(axis: int, place: Int) -> AbstractContextManager[None]:
            is_shared = layer.transposed and layer.kernel[axis] > 1
            return k.when(layer.transposed[axis].uses(phase[axis], place)) if is_shared else nullcontext()

        with (
            blocked_sum(k, sums, RegisterTile(size, len(sources)), ceil_div(planes, chain)) as (part, accumulators),
            k.loop(part * chain, ((part + 1) * chain).min(planes)) as plane,
            used(0, plane % depth),
            k.loop(height) as row,
            used(1, row),
        ):
            for tap in layer.transposed[2].places(phase[2]) if layer.transposed else taps(k, width):
                offset: Index = plane * plane_stride + row * row_stride + run_stride * (tap % runs)
                scalars = weights + ((plane * height + row) * width + tap) * size
                accumulators.add([scalars + i for i in range(size)], [x + offset + tap // runs * step for x in sources])


def _interleaved(phases: Sequence[Vector], part: int) -> Vector:
    """Return vector number `part` of the sequence that takes a lane of each phase in turn."""
    result, lanes = phases[0], phases[0].k.lanes
    sources = [divmod(part * lanes + lane, len(phases)) for lane in range(lanes)]
    for index, vector in enumerate(phases[1:], 1):
        picks = [
            lanes + at if phase == index else lane if index > 1 else at for lane, (at, phase) in enumerate(sources)
        ]
        result = result.shuffle(vector, picks)
    return result

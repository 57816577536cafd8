"""Winograd on depth and height, with vectors along the width: the scheme for few channels.

The width's taps stay direct, as unaligned loads, so no channel is padded and no lane is shuffled. A tile here is a
line: 4 × 4 output rows, over a span of the width. A slot is indexed [channel][line][column], with each line between
its halos, and keeps the alignment that the columns have in the input.

A block of tiles is kept in scratch memory, with a slot for each point of the transform and for the baseline:

    slots[point + 1] = Bᵀ (x - baseline), along each transformed axis; and last, the baseline
    slots[point]     = that point's weights times slots[point + 1]
    y                = Aᵀ slots, along each transformed axis; plus the last slot

Each product overwrites the slot that the one before has finished with. And a block's tiles leave the slots as those
of the next block take their places, so that each cache line is fetched once for both.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import ClassVar, NamedTuple

from voxelith.backends.cpu.builder import Builder, Index, Int, Pointer, Variable
from voxelith.backends.cpu.kernels.conv.costs import row_step_cycles, spill_cycles
from voxelith.backends.cpu.kernels.conv.layer import WIDTH_AXIS, Extent, Operands, PackedLayout
from voxelith.backends.cpu.kernels.conv.output import OutputStage, output_stage
from voxelith.backends.cpu.kernels.conv.product import Accumulators, filter_runs, taps
from voxelith.backends.cpu.kernels.conv.winograd import TileCursor, WinogradSchedule
from voxelith.backends.cpu.kernels.conv.winograd_planes import Plane
from voxelith.backends.cpu.schedule import KernelCall, section
from voxelith.plan.tensor import CACHE_LINE, Tensor, odd_lines
from voxelith.shapes.rounding import ceil_div, even_share, round_up

LONGEST_HALO = 128

_CACHE_SHARE = 0.31  # the slots' share of the cache; the rest is for the input on its way in
_MOST_BLOCK_VECTORS = 48


@dataclass(frozen=True)
class Blocking:
    span: int  # vectors of output in a line
    pitch: int  # vectors from one line to the next in a slot
    lines: int  # in a block


class _Row(NamedTuple):
    """All that a blocking depends on of a layer's size. Many sizes share one, as the tiles of a volume do."""

    vectors: int  # of the output
    holds_input: bool  # whether the input is no wider than those
    most_lines: int
    sample_lines: int  # A sample's lines, if a block must keep to one sample, and otherwise 0.


@dataclass(frozen=True)
class _Task:
    """One task's operands, and its span of the width, inside the kernel."""

    o: Operands
    stage: OutputStage
    group: Int
    x: Int  # the first output column
    span: Int
    pitch: Int  # in elements


class LineBlock(NamedTuple):
    """The lines that are in the slots, inside the kernel."""

    task: _Task
    lines: Int
    following: TileCursor  # the first tile of the next block


@dataclass(frozen=True)
class WinogradRows(WinogradSchedule):
    padding: int  # the padding before the start of the width

    vector_axis = WIDTH_AXIS
    mixes_lines: ClassVar[bool] = False  # Whether a line's rounding depends on its neighbours in a block.

    def packed_layout(self) -> PackedLayout:
        """Return the layout [group][product][tile][channel][tap of the width][filter]."""
        layer, columns = self.layer, self.layer.kernel[2]
        per_filter = layer.channels * columns
        starts = [(slot * layer.filters * per_filter, 0) for slot in range(self.products)]
        by_group = self.packed_weights // layer.groups
        return PackedLayout(self.packed_weights, self.tile.scalars, False, by_group, per_filter, columns, starts)

    @property
    def packed_weights(self) -> int:
        return self.layer.groups * self.products * self.layer.filters * self.layer.channels * self.layer.kernel[2]

    @property
    def _lead(self) -> int:
        """The number of vectors of halo before a line's span."""
        return ceil_div(self.padding, self.lanes)

    @property
    def _trail(self) -> int:
        return ceil_div(max((self.layer.kernel[2] - 1) * self.layer.dilation[2] - self.padding, 0), self.lanes)

    @property
    def _rows(self) -> int:
        """The number of rows in a slot, which holds the channels before its product and the filters after it."""
        return max(self.layer.channels, self.layer.filters)

    @property
    def _block_limits(self) -> tuple[float, int]:
        """The most that a block may take: the slots' share of the cache, and the vectors in one of their rows."""
        return _CACHE_SHARE, _MOST_BLOCK_VECTORS

    @property
    def _capacity(self) -> int:
        """The most vectors that a block's lines and their halos take in one row of a slot."""
        halo, column_bytes = self._lead + self._trail, (self.products + 1) * self._rows * self.target.vector_bytes
        share, most = self._block_limits
        fitting = int(self.target.cache_bytes * share) // column_bytes
        return max(min(fitting, most + halo), 2 * self.tile.vectors + 2 * halo) | 1

    @property
    def _pitch(self) -> int:
        """The number of vectors from one row of a slot to the next."""
        return self._capacity

    @property
    def _slot(self) -> int:
        return odd_lines(self._rows * self._pitch * self.lanes, self.dtype)

    def blockings(self, extent: Extent) -> list[Blocking]:
        return self._blockings(self._row(extent))

    def _row(self, extent: Extent) -> _Row:
        width = ceil_div(extent.output[2], self.lanes)
        lines = self.tile_count(extent)
        sample_lines = lines // extent.batch if extent.batch > 1 and self.mixes_lines else 0
        return _Row(width, extent.input[2] <= width * self.lanes, min(lines, self._capacity), sample_lines)

    def _blockings(self, row: _Row) -> list[Blocking]:
        halo, width, options = self._lead + self._trail, row.vectors, []
        for span in sorted({even_share(width, most) for most in range(1, self._capacity - halo + 1)}):
            # Where both halos are padding, one line's trail is the next one's lead.
            shares = span == width and row.holds_input
            pitch = span + (max(self._lead, self._trail) if shares else halo)
            most_lines = min((self._capacity - span - halo) // pitch + 1, row.most_lines)
            options += [
                Blocking(span, pitch, lines) for lines in range(1, most_lines + 1) if row.sample_lines % lines == 0
            ]
        return options

    def _blocking(self, extent: Extent) -> Blocking:
        return self._best_blocking(self._row(extent))

    @lru_cache(maxsize=4096)  # noqa: B019 - Schedules are small values.
    def _best_blocking(self, row: _Row) -> Blocking:
        return min(self._blockings(row), key=partial(self._line_cycles, row.vectors))

    def cycles(self, extent: Extent) -> float:
        row = self._row(extent)
        return self.layer.groups * self.tile_count(extent) * self._line_cycles(row.vectors, self._best_blocking(row))

    @cached_property
    def _transform_cycles(self) -> tuple[float, float]:
        """The cycles of arithmetic in one tile's forward and backward transforms, for one vector."""
        forward, backward = self.points, 0  # The baseline is subtracted from each point.
        values = self.points
        for t in self.transforms:
            forward += t.forward_operations * self.points // t.points
            backward += t.backward_operations * values // t.points
            values = values // t.points * t.outputs
        return forward / self.target.fmas_per_cycle, backward / self.target.fmas_per_cycle

    def _line_cycles(self, width: int, blocking: Blocking) -> float:
        layer, spans = self.layer, ceil_div(width, blocking.span)
        forward, backward = (
            arithmetic + self.target.costs.row_point * self.points for arithmetic in self._transform_cycles
        )
        written = width + spans * self.target.costs.span_start
        read = written + (spans - 1) * (self._lead + self._trail)
        transforms = layer.channels * read * forward + layer.filters * written * backward

        slot_bytes = self.products * self._rows * blocking.lines * blocking.pitch * self.target.vector_bytes
        spills = spill_cycles(self.target, slot_bytes, self.packed_weights // layer.groups * self.dtype.itemsize)
        return (
            transforms
            + spans * (self._product_cycles(blocking) + self.target.costs.row_spill * spills) / blocking.lines
        )

    def _product_cycles(self, blocking: Blocking) -> float:
        layer = self.layer
        step = row_step_cycles(self.target, self.tile, layer.filters, layer.kernel[2])
        per_vector = self.products * (layer.channels * layer.kernel[2] * step + 2 * layer.filters)
        return round_up(blocking.lines * blocking.span, self.tile.vectors) * per_vector

    def input_loads(self, extent: Extent) -> float:
        vectors = ceil_div(extent.output[2], self.lanes) + self._lead + self._trail
        return self.layer.groups * self.layer.channels * self.tile_count(extent) * self.points * vectors

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> KernelCall:
        blocking, groups = self._blocking(extent), self.layer.groups
        spans = ceil_div(extent.output[2], blocking.span * self.lanes)
        shares, tiles = self.share_tiles(extent, blocking.lines, groups * spans, threads)
        grid = (groups, shares, spans)
        arguments = {**self.arguments(extent, x, y), **tiles, "grid": grid, "line": (blocking.span, blocking.pitch)}
        return self.new_launch(math.prod(grid), arguments, self._sections(blocking))

    def _sections(self, blocking: Blocking) -> dict[str, int]:
        return {
            "slots": (self.products + 1) * self._slot,
            "places": 2 * blocking.lines * blocking.span * 8 // self.dtype.itemsize,
        }

    def generate(self, k: Builder) -> None:
        o = Operands(k, self.layer)
        most_span, pitch = k.argument_list("line", 2)
        with k.denormals_flushed(), k.tasks() as index:
            group, share, column_block = index.digits(*k.argument_list("grid", 3)[1:])
            x = column_block * most_span * k.lanes
            span = (o.output[2] - x).ceil_div(k.lanes).min(most_span)
            with output_stage(k, self, o, index, group, o.y.strides[1]) as stage:
                task = _Task(o, stage, group, x, span, pitch * k.lanes)
                self._pipeline(k, task, share)
                stage.raise_flag()

    def _pipeline(self, k: Builder, task: _Task, share: Int) -> None:
        """Emit the loop that takes a share of the tiles through the slots."""
        start, stop, block = self.share_range(k, share)
        with k.loop(start, stop + block, block) as first:
            with k.loop(block) as place:
                old, new = (self.cursor(k, tile, start, stop) for tile in (first + place - block, first + place))
                self._exchange(k, task, old, new, place)
            with k.when(first < stop):
                lines = (stop - first).min(block)
                self._list_vectors(k, task, first, lines)
                following = self.cursor(k, first + lines, 0, k.argument("tiles"))
                self._multiply(k, LineBlock(task, lines, following))

    def _exchange(self, k: Builder, task: _Task, old: TileCursor, new: TileCursor, place: Int) -> None:
        layer, o = self.layer, task.o
        outputs = Plane(*(self.output_side(o, old, axis) for axis in range(2)))
        inputs = Plane(*(self.input_side(o, new, axis) for axis in range(2)))

        # Halo vectors that are all padding are written by a task's first block only: direct products keep off them.
        columns, (start, stop) = task.span * k.lanes, self._filled_columns(task)
        start = old.exists.select(start, k.index(-self._lead * k.lanes))
        stop = old.exists.select(stop, columns + self._trail * k.lanes)

        slots = self._slot_row(k, 0) + place * task.pitch
        with k.loop(self._rows) as c, k.loop(start, stop, k.lanes) as column:
            x, points = task.x + column, slots + (c * (self._pitch * k.lanes) + column)
            with k.when(old.exists & (c < layer.filters) & column.within(columns)):
                f = task.group * layer.filters + c
                y, bias = o.y.offset(old.batch, f) + x, (o.bias + f).splat()
                bias += (points + self.points * self._slot).load()
                outputs.backward(points, self._slot, old, c, y, bias, o.output[2] - x, task.stage)
            with k.when(new.exists & (c < layer.channels)):
                source = o.x.at(new.batch, task.group * layer.channels + c) + x
                prepare = o.input_stage(new.batch, task.group * layer.channels + c, lanes_are_channels=False)
                for mask in k.masks(0 - x, o.input[2] - x):
                    baseline = inputs.baseline(source, mask, new.exists, prepare)
                    (points + self.products * self._slot).store(baseline)
                    for point, value in inputs.forward(source, mask, new.exists, prepare, baseline):
                        (points + (point + 1) * self._slot).store(value)

    def _filled_columns(self, task: _Task) -> tuple[Int, Int]:
        """Return the start and the stop of the columns of a line whose vectors hold some input, or some output."""
        columns = task.span * self.lanes
        stop = (columns + self._trail * self.lanes).min((task.o.input[2] - task.x).max(columns))
        return (0 - task.x).max(-self._lead * self.lanes), stop

    def _list_vectors(self, k: Builder, task: _Task, first_line: Int, lines: Int) -> None:
        """List each vector of the block: its offset in a slot, and the offset in x of its twin in the next block."""
        o, places = task.o, section(k, "places")
        with k.loop(lines) as line:
            later = self.cursor(k, first_line + lines + line, 0, k.argument("tiles"))
            z, y = (axis.corner - pad for axis, pad in zip(later.axes, o.pad_before, strict=False))
            twin = o.x.offset(later.batch, task.group * self.layer.channels, z, y) + task.x
            with k.loop(task.span) as vector:
                places[2 * (line * task.span + vector)] = line * task.pitch + vector * k.lanes
                places[2 * (line * task.span + vector) + 1] = twin + vector * k.lanes

    def _slot_row(self, k: Builder, point: Index) -> Pointer:
        """Return where the first line's span begins, in the first row of a slot."""
        return section(k, "slots") + (point * self._slot + self._lead * k.lanes)

    def _upcoming(self, block: LineBlock, point: Int) -> Pointer:
        """Return x, moved to the row of the next block's tiles that is prefetched during this point's product."""
        row = point.min(self.points - 1).digits(self.transforms[1].points)
        return block.task.o.x.at(0, 0, *self.input_steps(block.following, *row))

    def _twins(self, upcoming: Pointer, turn: Variable[Int], count: int, last: Int) -> list[Pointer]:
        """Return the next few cache lines to prefetch for channel 0. `turn` counts the listed vectors, up to `last`."""
        places, per_line = section(upcoming.k, "places"), CACHE_LINE // self.target.vector_bytes
        twins = [upcoming + places[2 * (turn.value + i * per_line).min(last) + 1] for i in range(count)]
        turn.value += count * per_line
        return twins

    def _tap_weights(self, block: LineBlock, point: Int, f: Int, size: int, channel: Int, tap: Index) -> Pointer:
        """Return the weights of one tap of the width, for a tile of `size` filters from `f` on."""
        layer, width = self.layer, self.layer.kernel[2]
        filter_row = (block.task.group * self.products + point) * layer.filters + f
        return block.task.o.weights + filter_row * (layer.channels * width) + (channel * width + tap) * size

    def _multiply(self, k: Builder, block: LineBlock) -> None:
        with k.loop(self.products) as point:
            self._multiply_directly(k, block, point)

    def _multiply_directly(self, k: Builder, block: LineBlock, point: Int) -> None:
        """Multiply a slot by its weights, and prefetch one vector of the next block's input for each one read."""
        layer, o, vectors, places = self.layer, block.task.o, self.tile.vectors, section(k, "places")
        count, row, upcoming = block.lines * block.task.span, self._pitch * k.lanes, self._upcoming(block, point)
        # The passes over a tile's vectors, one for each tile of filters, share the cache lines to fetch.
        passes, per_line = ceil_div(layer.filters, self.tile.scalars), CACHE_LINE // self.target.vector_bytes
        fetches = ceil_div(ceil_div(vectors, per_line), passes)
        with k.loop(0, count, vectors) as first:
            last = (first + vectors).min(count) - 1  # A tile that is not full repeats this last vector.
            targets = [self._slot_row(k, point) + places[2 * (first + j).min(last)] for j in range(vectors)]
            turn = Variable(first)
            for start, stop, size in filter_runs(layer.filters, self.tile):
                with k.loop(start, stop, size) as f:
                    twins, accumulators = self._twins(upcoming, turn, fetches, last), Accumulators(k, size, vectors)
                    with k.loop(layer.channels) as c:
                        for twin in twins:
                            (twin + o.x.offset(0, c)).prefetch(2)
                        for tap in taps(k, layer.kernel[2]):
                            scalars = self._tap_weights(block, point, f, size, c, tap)
                            offset = c * row + (tap * layer.dilation[2] + (self._slot - self.padding))
                            accumulators.add([scalars + i for i in range(size)], [x + offset for x in targets])
                    for i, j, total in accumulators:
                        (targets[j] + (f + i) * row).store(total)

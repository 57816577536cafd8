"""The kernel of `WinogradChannels`, in which the transform along the width is nested inside those of the other axes.

A column is a tile's voxels at one place along the width. Tiles that follow each other in a row make a strip, and share
columns. A block of tiles goes through three steps:

1. Each column is transformed along the height and the depth, once for all the tiles that share it. Its points go to the
   slots, one slot for each point.
2. Each slot is then a convolution along the width alone. Its tiles are transformed into a small stack of matrices,
   multiplied by their weights, and transformed back into the slot. The stack stays in the first-level cache.
3. Each column of outputs is transformed back along the depth and the height, and stored.

So the slots are smaller than the fully transformed tiles, and each is read and written from start to end.

A shared column cannot lose two tiles' baselines, so in step 1 it loses its own, c. Step 2 makes up the difference to
the tile's baseline b. Let the gain g be the slot's point for a column of ones, and B the width's transform:

    Bᵀ (slot + g (c - b)) = Bᵀ slot + g Bᵀ (c - b)

The last factor, the correction, is the same for every slot.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from itertools import cycle
from operator import add, and_
from typing import NamedTuple

from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.conv.axis_passes import ScratchRows, along
from voxelith.backends.cpu.kernels.conv.layer import Operands
from voxelith.backends.cpu.kernels.conv.output import OutputStage
from voxelith.backends.cpu.kernels.conv.product import Accumulators
from voxelith.backends.cpu.kernels.conv.winograd import TileCursor, WinogradSchedule
from voxelith.backends.cpu.schedule import section
from voxelith.plan.tensor import CACHE_LINE, odd_lines
from voxelith.shapes.dtypes import INT64
from voxelith.shapes.rounding import ceil_div, round_up

_CHUNK_VECTORS = 8  # Of each slot, so many go through the height and the depth at once, and stay cached between them.


@dataclass(frozen=True)
class ColumnLayout:
    """The sizes of the kernel's scratch memory, in elements."""

    schedule: WinogradSchedule

    @property
    def plane_points(self) -> int:
        """The number of points of a column."""
        return self.schedule.transforms[0].points * self.schedule.transforms[1].points

    @property
    def advance(self) -> int:
        """The input columns from one tile of a strip to the next."""
        return self.schedule.transforms[2].advance

    @property
    def overlap(self) -> int:
        """The input columns that a tile shares with the next."""
        return self.schedule.transforms[2].inputs - self.advance

    @property
    def input_pitch(self) -> int:
        return round_up(self.schedule.layer.channels, self.schedule.lanes)

    @property
    def output_pitch(self) -> int:
        return self.schedule.panels * self.schedule.panel_width

    @property
    def matrix_pitch(self) -> int:
        """The distance between the rows that one tile has in two matrices of the stack."""
        return max(self.input_pitch, self.output_pitch)

    @property
    def tile_pitch(self) -> int:
        """The distance between two tiles' rows in one matrix. Each product overwrites the matrix before its own."""
        matrices = max(self.schedule.transforms[2].points, math.prod(self.schedule.layer.phases))
        return odd_lines((matrices + 1) * self.matrix_pitch, self.schedule.dtype)

    @property
    def chunk(self) -> int:
        """The elements of each slot that are transformed along the height and the depth at once."""
        return _CHUNK_VECTORS * self.schedule.lanes

    def slot_elements(self, tiles: int, strips: int) -> int:
        inputs, outputs = tiles * self.advance + strips * self.overlap, tiles * self.schedule.transforms[2].outputs
        return max(inputs * self.input_pitch, outputs * self.output_pitch)

    def slot_stride(self, tiles: int) -> int:
        return odd_lines(self.slot_elements(tiles, tiles), self.schedule.dtype)

    def sections(self, tiles: int) -> dict[str, int]:
        points, per_integer = self.schedule.transforms[2].points, INT64.itemsize // self.schedule.dtype.itemsize
        return {
            "slots": (self.plane_points + 1) * self.slot_stride(tiles),  # The last one has the columns' baselines.
            "halfway": self.plane_points * self.chunk,
            "stack": tiles * self.tile_pitch,
            "corrections": tiles * points * self.input_pitch,
            "starts": tiles * per_integer,
            "upcoming": tiles * points * per_integer,
        }


class _Strip(NamedTuple):
    """A run of a block's tiles that follow each other along the width, and so share columns."""

    start: TileCursor
    tiles: Int
    place: Int  # The index of its first tile in the block.
    column: Int  # The index of its first input column in a slot.


class _Chunk(NamedTuple):
    """Some whole columns of a strip, or some of one column's channels. Either way they are contiguous in a slot."""

    first_column: Int
    stop_column: Int
    first_channel: Int
    stop_channel: Int
    pitch: int

    def place(self, column: Index, channel: Index) -> Int:
        return (column - self.first_column) * self.pitch + (channel - self.first_channel)

    @property
    def offset(self) -> Int:
        return self.first_column * self.pitch + self.first_channel

    @property
    def length(self) -> Int:
        return self.place(self.stop_column - 1, self.stop_channel)


class ColumnKernel:
    """Emits the work of one task, which has one group and some panels of its filters."""

    def __init__(
        self, k: Builder, schedule: WinogradSchedule, o: Operands, stage: OutputStage, group: Int, *panels: Int
    ) -> None:
        self._k, self._schedule, self._o, self._stage, self._group, self._panels = k, schedule, o, stage, group, panels
        self._layer, self._layout = schedule.layer, ColumnLayout(schedule)
        self._depth, self._height, self._width = schedule.transforms
        self._line, self._phases = CACHE_LINE // k.dtype.itemsize, math.prod(schedule.layer.phases)
        self._first_filter = panels[0] * schedule.panel_width
        self._filters = (panels[1] * schedule.panel_width).min(self._layer.filters) - self._first_filter

    def compute(self, first: Int, tiles: Int) -> None:
        """Compute a block of so many tiles, from `first` on."""
        k, points = self._k, self._layout.plane_points
        with self._strips(first, tiles) as strip:
            self._read(strip)
        self._prepare_corrections(tiles)
        upcoming = self._list_upcoming(first + tiles, tiles)
        following = self._schedule.cursor(k, first + tiles, 0, k.argument("tiles"))
        with k.loop(points + 1) as point:
            for is_baseline in k.cases(point.equals(points)):
                if is_baseline:
                    self._stack_baselines(tiles)
                else:
                    self._forward_along_width(point, tiles)
            self._multiply(point, tiles, following, upcoming)
            with k.when(point < points):
                self._backward_along_width(point, tiles)
        with self._strips(first, tiles) as strip:
            self._write(strip)

    @contextmanager
    def _strips(self, first: Int, tiles: Int) -> Iterator[_Strip]:
        k = self._k
        place, column = Variable(k.index(0)), Variable(k.index(0))
        with k.loop_while(lambda: place.value < tiles):
            start = self._schedule.cursor(k, first + place.value, 0, k.argument("tiles"))
            in_row = start.axes[2].reach(self._width, self._o.result[2])
            strip = _Strip(start, in_row.min(tiles - place.value), place.value, column.value)
            yield strip
            place.value += strip.tiles
            column.value += self._input_columns(strip)

    def _input_columns(self, strip: _Strip) -> Int:
        return strip.tiles * self._layout.advance + self._layout.overlap

    @contextmanager
    def _chunks(self, columns: Int, channels: Index, pitch: int) -> Iterator[_Chunk]:
        k, size = self._k, self._layout.chunk
        together = max(size // pitch, 1)
        with k.loop(0, columns, together) as column, k.loop(0, channels, size) as channel:
            yield _Chunk(column, (column + together).min(columns), channel, (channel + size).min(channels), pitch)

    def _slot(self, point: Index) -> Pointer:
        return section(self._k, "slots") + self._k.argument("slot") * point

    def _slots(self, offset: Int) -> ScratchRows:
        slot = self._k.argument("slot")
        return ScratchRows(self._slot(0) + offset, [slot * self._height.points, slot])

    def _halfway(self, slots: ScratchRows) -> ScratchRows:
        """Return where a chunk is between its transforms of the height and the depth, if the depth has one."""
        shape = self._depth.points, self._height.points
        return ScratchRows.dense(section(self._k, "halfway"), shape, self._layout.chunk) if shape[0] > 1 else slots

    def _matrix(self, tile: Index, number: Index) -> Pointer:
        """Return a tile's row in one matrix of the stack."""
        return section(self._k, "stack") + (tile * self._layout.tile_pitch + number * self._layout.matrix_pitch)

    # Step 1

    def _read(self, strip: _Strip) -> None:
        k, layout, pitch = self._k, self._layout, self._layout.input_pitch
        with k.loop(strip.tiles) as tile:
            section(k, "starts")[strip.place + tile] = (strip.column + tile * layout.advance) * pitch
        rows, middle = self._schedule.input_side(self._o, strip.start, 1), self._height.middle_tap
        with self._chunks(self._input_columns(strip), self._layer.channels, pitch) as chunk:
            offset = strip.column * pitch + chunk.offset
            slots, baselines = self._slots(offset), self._slot(layout.plane_points) + offset
            halfway = self._halfway(slots)
            under = [(rows.offsets[middle], rows.exist[middle])]
            for place, (value,) in self._inputs(strip, chunk, self._depth.middle_tap, under):
                (baselines + place).store(value)
            with k.loop(self._depth.inputs) as z:
                for place, values in self._inputs(strip, chunk, z, list(zip(rows.offsets, rows.exist, strict=True))):
                    baseline = (baselines + place).load()
                    for y, value in enumerate(self._height.forward([value - baseline for value in values])):
                        (halfway.at(z, y) + place).store(value)
            if halfway is not slots:
                along(0, self._depth.forward, halfway, slots, (self._depth.inputs, self._height.points), chunk.length)

    def _inputs(
        self, strip: _Strip, chunk: _Chunk, plane: Index, rows: list[tuple[Int, Condition]]
    ) -> Iterator[tuple[Int, list[Vector]]]:
        """Emit loops over a chunk in one plane. Yield each vector's place, and its input in each of some rows.

        A row is its offset, and whether it exists. Masks are used only at the padding and for a last partial vector.
        """
        k, o, channels, tile = self._k, self._o, self._layer.channels, strip.start
        z, together = self._schedule.input_position(o, tile, 0, plane), self._layout.chunk // chunk.pitch
        to_next_chunk = o.x.strides[4] * (together * self._layer.dilation[2]) if together else self._layout.chunk
        with k.loop(chunk.first_column, chunk.stop_column) as column:
            x = self._schedule.input_position(o, tile, 2, column)
            exists, first_channel = z.within(o.input[0]) & x.within(o.input[2]), self._group * channels
            source = o.x.at(tile.batch) + (first_channel + exists.select(o.x.offset(0, 0, z, 0, x), k.index(0)))
            whole = chunk.stop_channel.min(channels - channels % k.lanes)
            whole = reduce(and_, (row_exists for _, row_exists in rows), exists).select(whole, chunk.first_channel)
            for is_masked, start, stop in ((False, chunk.first_channel, whole), (True, whole, chunk.stop_channel)):
                with k.loop(start, stop, k.lanes) as c:
                    prepare = o.input_stage(tile.batch, first_channel + c, lanes_are_channels=True)
                    lanes = k.mask(0, exists.select(channels - c, k.index(0)))
                    masks = [lanes & row_exists.lanes() if is_masked else None for _, row_exists in rows]
                    places = [source + offset + c for offset, _ in rows]
                    for place in () if is_masked else places:
                        (place + to_next_chunk).prefetch(1)
                    yield chunk.place(column, c), [prepare(p.load(m), m) for p, m in zip(places, masks, strict=True)]

    # Step 2

    @contextmanager
    def _tile_columns(self, point: Index, tiles: Int) -> Iterator[tuple[Int, Int, list[Vector]]]:
        """Emit loops over the tiles and their vectors of channels. Yield both, and the tile's columns in one slot."""
        k, pitch = self._k, self._layout.input_pitch
        with k.loop(tiles) as tile:
            first = self._slot(point) + section(k, "starts")[tile]
            with k.loop(0, pitch, k.lanes) as c:
                yield tile, c, [(first + c + x * pitch).load() for x in range(self._width.inputs)]

    def _correction(self, tile: Int, number: int) -> Pointer:
        return section(self._k, "corrections") + (tile * self._width.points + number) * self._layout.input_pitch

    def _prepare_corrections(self, tiles: Int) -> None:
        with self._tile_columns(self._layout.plane_points, tiles) as (tile, c, columns):
            differences = [column - columns[self._width.middle_tap] for column in columns]
            for number, value in enumerate(self._width.forward(differences)):
                (self._correction(tile, number) + c).store(value)

    def _stack_baselines(self, tiles: Int) -> None:
        """Put the tiles' baselines in the stack. Their products are the last, and stay there for step 3."""
        with self._tile_columns(self._layout.plane_points, tiles) as (tile, c, columns):
            for number in range(self._phases):
                (self._matrix(tile, number + 1) + c).store(columns[self._width.middle_tap])

    def _forward_along_width(self, point: Int, tiles: Int) -> None:
        gain = (self._k.pointer("gains") + point).splat()
        with self._tile_columns(point, tiles) as (tile, c, columns):
            for number, value in enumerate(self._width.forward(columns)):
                if self._width.points > 1:
                    value = (self._correction(tile, number) + c).load().fma(gain, value)
                (self._matrix(tile, number + 1) + c).store(value)

    def _backward_along_width(self, point: Int, tiles: Int) -> None:
        k, width = self._k, self._width
        with k.loop(tiles) as tile, k.loop(0, self._filters, k.lanes) as f:
            values = [(self._matrix(tile, number) + f).load() for number in range(width.points)]
            for x, value in enumerate(width.backward(values)):
                (self._slot(point) + ((tile * width.outputs + x) * self._layout.output_pitch + f)).store(value)

    def _list_upcoming(self, first: Int, tiles: Int) -> Int:
        """List where the next block's columns begin in x, for prefetching, and return their number."""
        k, o, count = self._k, self._o, Variable(self._k.index(0))
        with self._strips(first, tiles) as strip, k.loop(self._input_columns(strip)) as column:
            at = map(partial(self._schedule.input_position, o, strip.start), range(3), (0, 0, column))
            section(k, "upcoming")[count.value] = o.x.offset(strip.start.batch, 0, *at)
            count.value += 1
        return count.value

    def _weights(self, point: Int, number: Int) -> Pointer:
        """Return the group's weights for one matrix of one slot."""
        schedule, layer = self._schedule, self._layer
        z, y = point.digits(self._height.points)
        index = self._depth.weight_of(z) * self._height.weights + self._height.weight_of(y)
        index = index * self._width.weights + self._width.weight_of(number)
        index = (point < self._layout.plane_points).select(
            index, number.min(self._phases - 1) + (schedule.weight_sets - self._phases)
        )
        return self._o.weights + (index * layer.groups + self._group) * (self._layout.output_pitch * layer.channels)

    def _multiply(self, point: Int, tiles: Int, following: TileCursor, upcoming: Int) -> None:
        """Multiply each matrix of the stack by its weights.

        Between the micro-kernels it prefetches the next slot, and one row of the next block's `upcoming` columns.
        """
        k, layer, rows, (first_panel, stop_panel) = self._k, self._layer, self._schedule.tile.scalars, self._panels
        matrices = (point < self._layout.plane_points).select(k.index(self._width.points), k.index(self._phases))
        panel_size, lines = layer.channels * self._schedule.panel_width, ceil_div(layer.channels, self._line)
        calls = (stop_panel - first_panel) * tiles.ceil_div(rows) * self._width.points
        per_call, fetched = (upcoming * lines).ceil_div(calls), Variable(k.index(0))
        z, y = point.digits(self._height.points)
        steps = self._schedule.input_steps(following, z.min(self._depth.inputs - 1), y.min(self._height.inputs - 1))
        x = self._o.x.at(0, self._group * layer.channels, *steps)
        with k.loop(matrices) as number:
            is_last = (number + 1).equals(matrices)
            own = self._weights(point, number)
            later = self._weights(point + is_last.as_int(), is_last.select(k.index(0), number + 1))
            with k.loop(first_panel, stop_panel) as panel, k.loop(0, tiles, rows) as first:
                with k.loop(fetched.value, (fetched.value + per_call).min(upcoming * lines)) as line:
                    column, part = line.digits(lines)
                    (x + (section(k, "upcoming")[column] + part * self._line)).prefetch(2)
                    (self._slot(point + 1) + line * self._line).prefetch(2)
                fetched.value += per_call
                weights = own + panel * panel_size
                next_panel = (panel + 1 < stop_panel).select(weights + panel_size, later + first_panel * panel_size)
                self._micro_kernel(first, number, panel - first_panel, weights, next_panel)

    def _micro_kernel(self, first: Int, number: Int, panel: Int, weights: Pointer, next_panel: Pointer) -> None:
        """Multiply some rows of a matrix by one panel of weights, and prefetch their share of the next panel.

        Rows past the last tile may hold anything: no other row depends on them, and they are never read back.
        """
        k, channels, tile, width = self._k, self._layer.channels, self._schedule.tile, self._schedule.panel_width
        rows = [self._matrix(first, number) + i * self._layout.tile_pitch for i in range(tile.scalars)]
        next_panel += (first // tile.scalars * self._line).min(max(width - self._line, 0)) * channels
        accumulators = Accumulators(k, tile.scalars, tile.vectors)
        with k.loop(channels) as c:
            (next_panel + c * self._line).prefetch(2)
            accumulators.add(
                [row + self._layout.matrix_pitch + c for row in rows],
                [weights + c * width + j * k.lanes for j in range(tile.vectors)],
            )
        for i, j, total in accumulators:
            (rows[i] + (panel * width + j * k.lanes)).store(total)

    # Step 3

    def _baseline_products(self, tile: Int, z: Int, x: Int) -> list[Pointer]:
        """Return the baseline's products for a column of a tile's outputs. Its rows take them in turn."""
        depth, height, width = self._schedule.transforms
        planes = (depth.baseline_of(z) * height.phases + height.baseline_of(y) for y in range(height.phases))
        return [self._matrix(tile, plane * width.phases + width.baseline_of(x)) for plane in planes]

    def _write(self, strip: _Strip) -> None:
        k, o, layer, tile, pitch = self._k, self._o, self._layer, strip.start, self._layout.output_pitch
        depth, width, rows = self._depth, self._width, self._schedule.output_side(o, tile, 1)
        first_filter = self._group * layer.filters + self._first_filter
        with self._chunks(strip.tiles * width.outputs, self._filters, pitch) as chunk:
            slots = self._slots(strip.place * (width.outputs * pitch) + chunk.offset)
            if (halfway := self._halfway(slots)) is not slots:
                along(0, depth.backward, slots, halfway, (depth.points, self._height.points), chunk.length)
            with k.loop(depth.outputs) as z, k.loop(chunk.first_column, chunk.stop_column) as x:
                at = tile.axes[0].position(z), 0, tile.axes[2].position(x)
                target = o.y.offset(tile.batch, 0, *at) + first_filter
                baseline_products = self._baseline_products(strip.place + x // width.outputs, z, x)
                exists = (o.result[0] > at[0]) & (o.result[2] > at[2])
                with k.when(exists), k.loop(chunk.first_channel, chunk.stop_channel, k.lanes) as f:
                    points = [(halfway.at(z, y) + chunk.place(x, f)).load() for y in range(self._height.points)]
                    biases = [(o.bias + (first_filter + f)).load() + (each + f).load() for each in baseline_products]
                    sums = self._stage.mark(list(map(add, self._height.backward(points), cycle(biases))))
                    lanes = self._filters - f if layer.filters % k.lanes else k.lanes
                    offsets = [target + row + f for row in rows.offsets]
                    self._stage.store(
                        tile.batch, [self._first_filter + f] * len(sums), offsets, sums, lanes, rows.exist
                    )

"""The window kernel, which computes pooling and resizing. Every map is separable, so an output row takes two passes.

First the input rows under it are reduced into one row in scratch memory, with plain loads. Then that row is reduced
along its own length, with the padding in place and nothing out of bounds. So a 3×3×3 window costs 9 + 3 loads, not 27.
With the channels last, a row is its voxels' channels end to end.

A few rows go through each pass together. They share the second pass's tables, and its loads do not wait for the first
pass's stores.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from operator import add
from typing import Literal, TypeAlias

from voxelith.backends.common.interpolation import exact_on_constants
from voxelith.backends.common.reducers import Reducer, choose
from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.blocks import Block, each_block
from voxelith.backends.cpu.kernels.reducers import State, Totals, reduce_terms
from voxelith.backends.cpu.kernels.resample.taps import SlidingTaps, Taps
from voxelith.backends.cpu.schedule import Schedule, TensorArgument, dot, section
from voxelith.shapes.dtypes import INT32, INT64, DType

# How the second pass gets a tap's vector. "slide" loads it at a fixed stride. The others follow a table, whose entry
# has a base and, for each lane, an offset or -1. The offsets are the lanes' own numbers for "shift", lie within one
# vector for "permute", and may be anything for "gather".
Fetch: TypeAlias = Literal["slide", "shift", "permute", "gather"]


@dataclass(frozen=True)
class Columns:
    fetch: Fetch
    channels: int
    windows: SlidingTaps | None  # If the windows slide, all tasks share one table.
    weighted: bool = False
    unrolled: int = 0  # the number of taps, if a sliding window has few enough to unroll


@dataclass(frozen=True)
class Resampling(Schedule):
    reducer: Reducer
    rows: tuple[Taps, ...]
    columns: Columns
    batch: int  # output rows at a time
    sources: tuple[bool, ...]  # for each input row that is reduced at once, whether the cache is unlikely to hold it
    has_more: bool  # An output row may need more input rows than `sources` has.
    divides: bool
    interpolates_rows: bool
    source: DType
    strided: bool  # neighbours in an input row are not adjacent
    results: tuple[DType | None, ...]  # the dtypes of the value and of its position, or None if not wanted

    def generate(self, k: Builder) -> None:
        with each_block(k, len(self.rows) + 1) as block:
            task, (*outer, height, _) = _Task(k, self, block), block.counts
            with k.loops(*outer) as indices, k.loop(0, height, self.batch) as first:
                corner = [start + index for start, index in zip(block.starts, [*indices, first], strict=False)]
                count = (height - first).min(self.batch)
                with k.loop(count) as slot:
                    task.reduce_rows([*corner[:-1], corner[-1] + slot], slot)
                task.reduce_columns(corner, count)


class _Task:
    """One task of the window kernel.

    Each scratch row holds the input's columns from `origin` on. Those from `low` on exist, for `length` elements.
    """

    def __init__(self, k: Builder, s: Resampling, block: Block) -> None:
        self.k, self.s, self.rank, self.number = k, s, len(s.rows) + 1, block.numbers[-1]
        self.first, self.count, windows = block.starts[-1], block.counts[-1], s.columns.windows
        self.x = TensorArgument.argument(k, "x", self.rank, s.source)
        self.position_strides = k.argument_list("position strides", self.rank)
        if windows:
            self.origin = windows.start(k, self.first)
            end = windows.start(k, self.first + self.count - 1) + k.argument("span")
        else:
            self.origin, end = (k.pointer("reach")[2 * self.number + side] for side in range(2))
        self.low = self.origin.max(0)
        self.length = (end.min(k.argument("width")) - self.low).max(0) * s.columns.channels
        if windows:
            with k.when((self.origin < 0) | (end > k.argument("width"))), k.loop(s.batch) as slot:
                self._clear(self._scratch(slot), (end - self.origin) * s.columns.channels)
        if windows and windows.divisors_differ:
            with k.loop(self.count) as column, k.loop(0, s.columns.channels, k.lanes) as channel:
                divisor = k.vector(windows.divisor(k, self.first + column), s.reducer.dtype)
                (section(k, "divisors", s.reducer.dtype) + (column * s.columns.channels + channel)).store(divisor)

    def _scratch(self, slot: Int) -> list[Pointer]:
        k, dtypes = self.k, [part.dtype for part in self.s.reducer.start(self.k)]
        lines = (section(k, name, dtype) for name, dtype in zip(("values", "positions"), dtypes, strict=False))
        return [line + (slot * k.argument("pitch") + k.lanes) for line in lines]

    def _clear(self, lines: Sequence[Pointer], length: Int) -> None:
        with self.k.loop(0, length, self.k.lanes) as column:
            for line, value in zip(lines, self.s.reducer.start(self.k), strict=True):
                (line + column).store(value)

    def reduce_rows(self, row: Sequence[Int], slot: Int) -> None:
        k, s, listed = self.k, self.s, Variable(self.k.index(0))
        lines = [line + (self.low - self.origin) * s.columns.channels for line in self._scratch(slot)]
        if s.has_more:
            self._clear(lines, self.length)
        with ExitStack() as loops:
            taps = [loops.enter_context(along.loop(k, output)) for along, output in zip(s.rows, row, strict=True)]
            sources, weights = [source for source, _ in taps], [weight for _, weight in taps if weight]
            section(k, "listed")[2 * listed.value] = self.x.offset(*sources, self.low)
            if s.reducer.positions:
                section(k, "listed")[2 * listed.value + 1] = dot(self.position_strides, sources)
            if weights:
                (section(k, "weights", s.reducer.dtype) + listed.value).store(
                    math.prod(weights[1:], start=weights[0]), step=0
                )
            listed.value += 1
            if s.has_more:
                with k.when(listed.value.equals(len(s.sources))):
                    self._reduce_listed(lines, k.index(len(s.sources)), bool(weights))
                    listed.value = k.index(0)
        self._reduce_listed(lines, listed.value, bool(weights))

    def _reduce_listed(self, lines: Sequence[Pointer], count: Int, weighted: bool) -> None:
        """Reduce the listed input rows into a scratch row. A short list is filled with a row that changes nothing."""
        k, s, listed, rows, weights = self.k, self.s, section(self.k, "listed"), [], []
        for index in range(len(s.sources)):
            exists = count > index
            pointer = exists.select(self.x.pointer + listed[2 * index], k.pointer("neutral", s.source))
            step = exists.select(self.x.strides[-1], k.index(0)) if s.strided else 1
            position = [k.vector(listed[2 * index + 1], p.dtype).where(exists, p) for p in s.reducer.start(k)[1:]]
            rows.append((pointer, step, position))
            weights += [(section(k, "weights", s.reducer.dtype) + index).splat().where(exists, 0)] * weighted
        for column, mask in k.vectors(self.length):
            terms, columns = [], [self._column_positions(column, like.dtype) for like in s.reducer.start(k)[1:]]
            for (pointer, step, position), is_new in zip(rows, s.sources, strict=True):
                place = pointer + column * step
                if is_new:
                    (place + k.argument("ahead")).prefetch(2)
                terms.append([s.reducer.as_term(place.load(mask, step)), *map(add, position, columns)])
            total = reduce_terms(s.reducer, terms, weights)
            if s.interpolates_rows:
                listed_terms = [value.where(count > index, terms[0][0]) for index, (value,) in enumerate(terms)]
                total = [exact_on_constants(total[0], listed_terms)]
            total = s.reducer.combine([(line + column).load() for line in lines], total) if s.has_more else total
            for line, value in zip(lines, choose(mask, total, s.reducer.start(k)), strict=True):
                (line + column).store(value)

    def _column_positions(self, first: Int, dtype: DType) -> Vector:
        columns = (self.k.lane_numbers(INT32) + first) // self.s.columns.channels
        return (columns.astype(dtype) + self.low) * self.position_strides[-1]

    def reduce_columns(self, corner: Sequence[Int], count: Int) -> None:
        """Reduce a batch of scratch rows along their length, and store them. A short batch repeats its last row."""
        k, s, windows = self.k, self.s, self.s.columns.windows
        slots = [(count - 1).min(index) for index in range(s.batch)]
        rows, scratch = [[*corner[:-1], corner[-1] + slot] for slot in slots], list(map(self._scratch, slots))
        divisors = list(map(self._divisor, rows))
        for column, mask in k.vectors(self.count * s.columns.channels):
            totals_at = self._slide if s.columns.fetch == "slide" else self._look_up
            for total, row, divisor in zip(totals_at(scratch, column, mask), rows, divisors, strict=True):
                if windows and windows.divisors_differ:
                    divisor *= (section(k, "divisors", s.reducer.dtype) + column).load()
                self._store(row, column, mask, [total[0] / divisor] if s.divides else total)

    def _slide(self, scratch: Sequence[Sequence[Pointer]], column: Int, mask: Condition | None) -> list[State]:
        k, reducer, columns, windows = self.k, self.s.reducer, self.s.columns, self.s.columns.windows
        assert windows
        mask = mask if windows.stride > k.lanes // 2 else None  # At small strides, whole vectors fit in the row.

        def fetch(lines: Sequence[Pointer], tap: Index) -> State:
            at = column * windows.stride + tap * (windows.dilation * columns.channels)
            return [(line + at).load(mask, windows.stride) for line in lines]

        if columns.unrolled:
            return [reduce_terms(reducer, [fetch(lines, tap) for tap in range(columns.unrolled)]) for lines in scratch]
        totals = [Totals(k, reducer) for _ in scratch]
        with k.loop(k.argument("columns kernel")) as tap:
            for total, lines in zip(totals, scratch, strict=True):
                total.add(fetch(lines, tap))
        return [total.state for total in totals]

    def _look_up(self, scratch: Sequence[Sequence[Pointer]], column: Int, mask: Condition | None) -> list[State]:
        k, reducer, columns = self.k, self.s.reducer, self.s.columns
        starts = k.pointer("starts", INT64) + (self.number * k.argument("block vectors") + column // k.lanes)
        totals = [Totals(k, reducer) for _ in scratch]
        with k.loop(starts[0], starts[1]) as entry:
            base, offsets = k.pointer("bases")[entry], (k.pointer("offsets", INT32) + entry * k.lanes).load()
            weight = (k.pointer("factors", reducer.dtype) + entry * k.lanes).load() if columns.weighted else None
            for total, lines in zip(totals, scratch, strict=True):
                total.add([_fetch(columns.fetch, line + base, offsets) for line in lines], weight, offsets >= 0)
        return [total.state for total in totals]

    def _divisor(self, row: Sequence[Int]) -> Vector:
        k, dtype = self.k, self.s.reducer.dtype
        divisor = k.number("divisor", dtype)
        for taps, output in zip(self.s.rows, row, strict=True):
            divisor *= k.vector(taps.divisor(k, output), dtype)
        return divisor

    def _store(self, row: Sequence[Int], column: Int, mask: Condition | None, state: State) -> None:
        for name, dtype, value in zip(("y", "found"), self.s.results, self.s.reducer.finish(state), strict=False):
            if dtype is not None:
                place = TensorArgument.argument(self.k, name, self.rank, dtype).at(*row, self.first) + column
                (place + self.k.argument(f"{name} ahead")).prefetch(2)
                place.store(value, mask)


def _fetch(kind: Fetch, base: Pointer, offsets: Vector) -> Vector:
    if kind == "gather":
        return base.gather(offsets.at_least(0))
    return base.load().permute(offsets) if kind == "permute" else base.load()

"""Every map is separable, so an output row takes two steps.

The input rows under it are folded into one row in scratch memory, with plain loads. Then that row is folded along its
own length, with the padding in place and nothing out of bounds. A 3×3×3 window so costs 9 + 3 loads, not 27.

With the channels last, a row is its voxels' channels end to end, and the second step has vectors along the channels.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, NamedTuple

from voxelith.cpu.blocks import Block, each_block
from voxelith.cpu.builder import Builder, Condition, Index, Int, Pointer, Vector
from voxelith.cpu.folds import Fold, State, Totals, choose
from voxelith.cpu.kernel import Schedule, View, dot, section
from voxelith.cpu.resample.taps import SlidingTaps, TableTaps, Taps
from voxelith.shapes.dtypes import INT32, INT64, DType

LONGEST_SHUFFLED_STRIDE = 4
UNROLLED = 4  # vectors that share one loop over the taps

_Vectors = Sequence[tuple[Int, Condition | None]]


class Operand(NamedTuple):
    name: str
    dtype: DType
    strided: bool  # from lane to lane


@dataclass(frozen=True)
class Resampling(Schedule):
    fold: Fold
    rows: tuple[Taps, ...]
    columns: SlidingTaps | TableTaps
    # What the second step does: vectors along the channels; or along the row, with windows at a fixed stride, or with
    # a table whose inputs for each vector lie within one vector, or anywhere.
    method: Literal["channels", "slide", "permute", "gather"]
    divides: bool
    x: Operand
    results: tuple[Operand | None, ...]  # the fold, and its position

    def generate(self, k: Builder) -> None:
        with each_block(k, len(self.rows) + 1) as block:
            task = _Task(k, self, block)
            with k.loops(*block.counts[:-1]) as indices:
                row = [start + index for start, index in zip(block.starts, indices, strict=False)]
                task.fold_rows(row)
                task.fold_channels(row) if self.method == "channels" else task.fold_columns(row)


class _Task:
    """The scratch row holds the input's columns from `origin` on."""

    def __init__(self, k: Builder, s: Resampling, block: Block) -> None:
        self.k, self.s, self.rank = k, s, len(s.rows) + 1
        self.first, self.count = block.starts[-1], block.counts[-1]
        self.channels: Index = k.argument("channels") if s.method == "channels" else 1
        self.scratch = [section(k, "values", s.fold.dtype), section(k, "positions", INT64)][: 1 + s.fold.locates]
        self.position_strides = k.argument_list("position strides", self.rank)
        if isinstance(s.columns, SlidingTaps):
            self.origin = s.columns.start(k, self.first)
            self.end = s.columns.start(k, self.first + self.count - 1) + k.argument("span")
        else:
            self.origin, self.end = (k.pointer("reach")[2 * block.numbers[-1] + side] for side in range(2))
        if s.method == "slide":
            with k.loop(0, self.end - self.origin, k.lanes) as column:
                self._keep(column, s.fold.start(k))
        if s.method == "slide" and isinstance(s.columns, SlidingTaps) and s.columns.divisors_differ:
            with k.loop(self.count) as column:
                divisor = k.vector(s.columns.divisor(k, self.first + column), s.fold.dtype)
                (section(k, "divisors", s.fold.dtype) + column).store(divisor, step=0)

    def fold_rows(self, row: Sequence[Int]) -> None:
        k, s, x = self.k, self.s, View.argument(self.k, "x", self.rank, self.s.x.dtype)
        low = self.origin.max(0)
        length = (self.end.min(k.argument("width")) - low).max(0) * self.channels
        step = x.strides[-1] if s.x.strided else 1
        for vectors in self._groups(length):
            totals = [Totals(k, s.fold) for _ in vectors]
            with ExitStack() as loops:
                sources, weight = [], None
                for taps, output in zip(s.rows, row, strict=True):
                    source, factor = loops.enter_context(taps.loop(k, output))
                    sources.append(source)
                    weight = factor if weight is None else weight if factor is None else weight * factor
                position = [k.vector(dot(self.position_strides, sources), INT64)] * s.fold.locates
                for total, (column, mask) in zip(totals, vectors, strict=True):
                    place = x.at(*sources, low) + column * step
                    (place + k.argument("ahead")).prefetch(1)
                    total.add([s.fold.lift(place.load(mask, step)), *position], weight)
            for total, (column, mask) in zip(totals, vectors, strict=True):
                self._keep((low - self.origin) * self.channels + column, choose(mask, total.state, s.fold.start(k)))

    def fold_channels(self, row: Sequence[Int]) -> None:
        k, s = self.k, self.s
        with k.loop(self.first, self.first + self.count) as column:
            divisor = self._divisor(row) * k.vector(s.columns.divisor(k, column), s.fold.dtype)
            for vectors in self._groups(self.channels):
                totals = [Totals(k, s.fold) for _ in vectors]
                with s.columns.loop(k, column) as (source, weight):
                    for total, (channel, _) in zip(totals, vectors, strict=True):
                        kept = [
                            (line + ((source - self.origin) * self.channels + channel)).load() for line in self.scratch
                        ]
                        total.add(self._located(kept, k.vector(source, INT64)), weight)
                for total, (channel, mask) in zip(totals, vectors, strict=True):
                    self._store([*row, column], channel, mask, total.state, divisor)

    def fold_columns(self, row: Sequence[Int]) -> None:
        k, s = self.k, self.s
        for vectors in self._groups(self.count):
            totals = [Totals(k, s.fold) for _ in vectors]
            with k.loop(k.argument("taps")) as tap:
                for total, (column, mask) in zip(totals, vectors, strict=True):
                    if isinstance(s.columns, SlidingTaps):
                        self._slide(total, s.columns, column, mask, tap)
                    else:
                        self._look_up(total, s.columns, column, tap)
            for total, (column, mask) in zip(totals, vectors, strict=True):
                divisor = self._divisor(row)
                if isinstance(s.columns, SlidingTaps) and s.columns.divisors_differ:
                    divisor *= (section(k, "divisors", s.fold.dtype) + column).load()
                self._store([*row, self.first], column, mask, total.state, divisor)

    def _slide(self, total: Totals, taps: SlidingTaps, column: Int, mask: Condition | None, tap: Int) -> None:
        at, stride = column * taps.stride + tap * taps.dilation, taps.stride
        places = [line + at for line in self.scratch]
        kept = [p.load_every(stride) if stride <= LONGEST_SHUFFLED_STRIDE else p.load(mask, stride) for p in places]
        total.add(self._located(kept, self.k.lane_numbers() * stride + (self.origin + at)))

    def _look_up(self, total: Totals, taps: TableTaps, column: Int, tap: Int) -> None:
        """For each vector and tap the table has a base, and for each lane an offset from it, or -1, and a weight."""
        k = self.k
        entry = (self.first + column) // k.lanes * k.argument("taps") + tap
        base, offsets = k.pointer("bases")[entry], (k.pointer("offsets", INT32) + entry * k.lanes).load()
        weight = None if taps.weights is None else (k.pointer("weights", taps.weights) + entry * k.lanes).load()
        places: list[Pointer] = [line + (base - self.origin) for line in self.scratch]
        kept = [
            p.load().permute(offsets) if self.s.method == "permute" else p.gather(offsets.at_least(0)) for p in places
        ]
        total.add(self._located(kept, offsets.astype(INT64) + base), weight, offsets >= 0)

    def _located(self, kept: State, columns: Vector) -> State:
        return [kept[0], *(position + columns * self.position_strides[-1] for position in kept[1:])]

    def _divisor(self, row: Sequence[Int]) -> Vector:
        k, dtype = self.k, self.s.fold.dtype
        divisor = k.number("divisor", dtype)
        for taps, output in zip(self.s.rows, row, strict=True):
            divisor *= k.vector(taps.divisor(k, output), dtype)
        return divisor

    def _keep(self, index: Int, state: State) -> None:
        for line, value in zip(self.scratch, state, strict=True):
            (line + index).store(value)

    def _store(self, at: Sequence[Int], lane: Int, mask: Condition | None, state: State, divisor: Vector) -> None:
        k, s = self.k, self.s
        for result, value in zip(s.results, s.fold.finish([state[0] / divisor] if s.divides else state), strict=False):
            if result:
                y = View.argument(k, result.name, self.rank, result.dtype)
                step = k.argument(f"{result.name} step") if result.strided else 1
                place = y.at(*at) + lane * step
                (place + k.argument(f"{result.name} ahead")).prefetch(1)
                place.store(value, mask, step)

    def _groups(self, count: Index) -> Iterator[_Vectors]:
        k = self.k
        unrolled = 1 if self.s.fold.locates or self.s.fold.power not in (None, 1, 2) else UNROLLED
        whole = k.index(count) & -unrolled * k.lanes if unrolled > 1 else 0
        if unrolled > 1:
            with k.loop(0, whole, unrolled * k.lanes) as first:
                yield [(first + j * k.lanes, None) for j in range(unrolled)]
        for vector in k.vectors(count, whole):
            yield [vector]

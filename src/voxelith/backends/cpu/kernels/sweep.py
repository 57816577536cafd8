"""The generator of maps and reductions: passes over tensors of one shape, with any strides and dtypes.

Some axes are reduced and the others kept. A line is all the elements that share their kept indices, and a kernel's
body says what happens to each: it can reduce a line, compute from the totals, and go over the elements again while they
are still in the cache. With no reduced axes, a line is one element and the body is a map.

If the vector's axis is reduced, a line's totals are in registers. If it is kept, each lane has a line of its own, and
the totals of a row of vectors are in scratch memory, so that the tensors are still walked in memory order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from voxelith.backends.common.reducers import Reducer, choose
from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.blocks import Block, cut, each_block, fill_block
from voxelith.backends.cpu.kernels.reducers import State, across_lanes
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import KernelCall, Schedule, dot, lane_dtype, section
from voxelith.plan.tensor import CACHE_LINE, Tensor, merge_axes, odd_lines
from voxelith.shapes.dtypes import FLOAT64, DType
from voxelith.shapes.rounding import ceil_div

# A tensor of this name has no memory: loading it gives each element's offset.
POSITION = "position"

_TASK_ELEMENTS = 1 << 16
_COLUMNS = 512, 2048  # the fewest and the most in a block whose totals are in scratch memory
_MOST_CELLS = 8
_ENOUGH_TASKS = 64
_LONGEST_WHOLE_TASK = 1 << 19
_SHARE_ELEMENTS = 1 << 17
_PREFETCH_BYTES = 2048
_LONGEST_KNOWN_STEP = 8
LEAST_PAIRED = 256  # the shortest axis that gets vectors of two registers

# A body says what a kernel does with its lines. It must be hashable, because kernels are cached by it.
Body: TypeAlias = Callable[["Lines"], None]
Cell: TypeAlias = Variable[Vector] | Pointer


class Sweep:
    """A walk over some tensors, to which `add` gives a body.

    The first tensor has the full shape, and sets the order of the walk. The others broadcast to it. With `may_split`,
    lines that are few and long are cut into shares, and the body sees each as a line of its own. A body that `is_deep`
    has a long run of dependent arithmetic, so it gets vectors of two registers, whose instructions overlap.
    """

    def __init__(
        self,
        builder: PlanBuilder,
        tensors: Mapping[str, Tensor],
        reduced: Collection[int] | None = None,
        *,
        dtype: DType,
        may_split: bool = False,
        is_deep: bool = False,
    ) -> None:
        self._builder, self._dtype, lead = builder, lane_dtype(dtype), next(iter(tensors.values()))
        merged, flags = merge_axes([x.broadcast(lead.shape) for x in tensors.values()], reduced)
        last = _vector_axis(merged[0].shape, flags, builder.target.lanes(self._dtype))
        self._order = [*(axis for axis in range(len(flags)) if axis != last), last]
        self.tensors = dict(zip(tensors, merged, strict=True))
        self.shape, self.reduced = merged[0].shape, [axis for axis, flag in enumerate(flags) if flag]
        pairs = is_deep and self.shape[last] >= LEAST_PAIRED and all(x.strides[last] in (0, 1) for x in merged)
        self._target = replace(builder.target, vector_bytes=builder.target.vector_bytes * (2 if pairs else 1))
        self._cycles = builder.traffic(lead, lead)

        self._block = self._cut(may_split=False)
        tasks, _ = cut(self.shape, self._block)
        self.is_split = may_split and tasks < _ENOUGH_TASKS and math.prod(self._block) > _LONGEST_WHOLE_TASK
        if self.is_split:
            self._block = self._cut(may_split=True)

    def _cut(self, may_split: bool) -> list[int]:
        last, block = self._order[-1], [max(size, 1) for size in self.shape]
        kept = [axis for axis in range(len(block)) if axis not in self.reduced]
        if self.reduced and last in kept:
            fewest, most = _COLUMNS
            line = math.prod(block[axis] for axis in self.reduced)
            (block[last],) = fill_block([block[last]], min(max(_TASK_ELEMENTS // line, fewest), most))
            kept.remove(last)

        def share(axes: list[int], elements: int) -> None:
            fixed = math.prod(size for axis, size in enumerate(block) if axis not in axes)
            for axis, size in zip(axes, fill_block([block[a] for a in axes], elements // fixed), strict=True):
                block[axis] = size

        if may_split:
            share(kept + self.reduced if last in self.reduced else sorted(kept + self.reduced), _SHARE_ELEMENTS)
        else:
            share(kept, _TASK_ELEMENTS)
        return block

    def per_share(self, dtype: DType) -> Tensor:
        """Return a new tensor with an element for each share of each line. Its axes are those of `tensors`."""
        shape = [ceil_div(size, self._block[a]) if a in self.reduced else size for a, size in enumerate(self.shape)]
        return Tensor.dense(shape, dtype)

    def add(
        self, description: str, body: Body, numbers: Mapping[str, float] = {}, shares: Mapping[str, Tensor] = {}
    ) -> None:
        """Add a launch that runs the body. `shares` holds further tensors, which come from `per_share`."""
        order, arguments = self._order, dict[str, Any](numbers)
        operands = []
        for name, x in (self.tensors | dict(shares)).items():
            strides = [0 if name in shares and a in self.reduced else x.strides[a] for a in order]
            jumps = [x.strides[a] * (1 if name in shares and a in self.reduced else self._block[a]) for a in order]
            arguments |= {f"{name}.steps": strides, f"{name}.jumps": jumps} | ({} if name == POSITION else {name: x})
            step = strides[-1] if self.shape[order[-1]] > 1 else 0
            arguments[f"{name}.ahead"] = self._ahead(x, strides)
            operands.append(_Operand(name, x.dtype, step if 0 <= step <= _LONGEST_KNOWN_STEP else None))
        flags = tuple(axis in self.reduced for axis in order)
        tasks, blocks = cut([self.shape[a] for a in order], [self._block[a] for a in order])
        pitch = odd_lines(self._block[order[-1]], FLOAT64) + CACHE_LINE if self.reduced and not flags[-1] else 0
        schedule = _Sweeping(self._target, self._dtype, body, flags, tuple(operands))
        sections = {"cells": _MOST_CELLS * pitch * 8 // self._dtype.itemsize}
        launch = KernelCall(schedule, tasks, {**arguments, **blocks, "cell pitch": pitch}, sections)
        self._builder.add(description, launch, self._cycles)

    def _ahead(self, x: Tensor, strides: Sequence[int]) -> int:
        """Return the offset to prefetch at, which is in a later row of the block if rows are short and lie apart."""
        near, (*outer, last) = _PREFETCH_BYTES // x.dtype.itemsize, self._order
        row = self._block[last] * strides[-1]
        rows = [(a in self.reduced, i) for i, a in enumerate(outer) if self._block[a] > 1]
        stride = strides[max(rows)[1]] if rows else 0
        return ceil_div(near, row) * stride if 0 < row <= 2 * near and abs(stride) > row else near


def _vector_axis(shape: Sequence[int], reduced: Sequence[bool], lanes: int) -> int:
    """Return the axis for the vectors: the fastest, unless it is so short that a gather along another does better."""
    last = len(shape) - 1
    if shape[last] >= (lanes if reduced[last] else lanes // 2):
        return last
    return max(range(len(shape)), key=lambda axis: (min(shape[axis], 2 * lanes), axis))


class _Operand(NamedTuple):
    name: str
    dtype: DType
    step: int | None  # the stride from lane to lane, or None unless it is small


@dataclass(frozen=True)
class _Sweeping(Schedule):
    body: Body
    reduced: tuple[bool, ...]  # for each axis; the last is the vector's
    operands: tuple[_Operand, ...]

    def generate(self, k: Builder) -> None:
        outer = [axis for axis, reduced in enumerate(self.reduced[:-1]) if not reduced]
        with each_block(k, len(self.reduced)) as block, k.loops(*(block.counts[axis] for axis in outer)) as indices:
            self.body(Lines(k, self, block, dict(zip(outer, indices, strict=True))))


class Lines:
    """What a body works on: one line, or a row of them. A body's `for` over its iterators emits a kernel's loop."""

    def __init__(self, k: Builder, schedule: _Sweeping, block: Block, outer: Mapping[int, Int]) -> None:
        self.k, self._block, self._outer, self._reduced = k, block, outer, schedule.reduced
        self.operands = {operand.name: operand for operand in schedule.operands}
        pitch, first = k.argument("cell pitch"), section(k, "cells", FLOAT64)
        self._free = [first + pitch * index for index in range(_MOST_CELLS)]

    def __contains__(self, name: str) -> bool:
        return name in self.operands

    def once(self) -> Iterator[Place]:
        """Visit each line once, at its first element."""
        if self._reduced[-1]:
            yield self._place({}, self.k.index(0), None, is_single=True)
        else:
            yield from (self._place({}, *vector) for vector in self.k.vectors(self._block.counts[-1]))

    def elements(self) -> Iterator[Place]:
        axes = [axis for axis, reduced in enumerate(self._reduced[:-1]) if reduced]
        with self.k.loops(*(self._block.counts[axis] for axis in axes)) as indices:
            for vector in self.k.vectors(self._block.counts[-1]):
                yield self._place(dict(zip(axes, indices, strict=True)), *vector)

    def remember(self, compute: Callable[[Place], State]) -> list[Cell]:
        """Compute some values once for each line, and return their cells. A place reads a cell by `at[cell]`."""
        cells: list[Cell] = []
        for at in self.once():
            values = compute(at)
            cells = cells or [self._cell(value) for value in values]
            at.update(cells, values)
        return cells

    def reduce(self, reducer: Reducer, terms: Callable[[Place], State], count: int = 1) -> list[Cell]:
        """Reduce the terms of each line, and return the cells of the state. A sum can take `count` values at once."""
        cells = self.remember(lambda _: [*reducer.start(self.k)] * count)
        for at in self.elements():
            old = [at[cell] for cell in cells]
            at.update(cells, choose(at.mask if self._reduced[-1] else None, reducer.combine(old, terms(at)), old))
        if self._reduced[-1]:
            for at in self.once():
                at.update(cells, across_lanes(reducer, [at[cell] for cell in cells]))
        return cells

    def _cell(self, like: Vector) -> Cell:
        return Variable(like) if self._reduced[-1] else self._free.pop(0).to(like.dtype)

    def _place(self, inner: Mapping[int, Int], column: Int, mask: Condition | None, is_single: bool = False) -> Place:
        indices = [{**self._outer, **inner}.get(axis, 0) for axis in range(len(self._reduced) - 1)]
        return Place(self, self._block.numbers, indices, column, mask, is_single)


@dataclass(frozen=True)
class Place:
    """One vector of elements, at which a body can load and store each tensor."""

    _lines: Lines
    _block: Sequence[Int]
    _indices: Sequence[Index]
    _column: Int
    mask: Condition | None
    _is_single: bool  # every lane stands for the same element

    def load(self, name: str) -> Vector:
        offset, step = self._locate(name)
        k = self._lines.k
        if name == POSITION:
            return k.lane_numbers() * step + offset
        pointer = self._pointer(name) + offset
        self._prefetch(name, pointer, step)
        return pointer.load(self.mask, step)

    def store(self, name: str, value: Vector) -> None:
        offset, step = self._locate(name)
        pointer = self._pointer(name) + offset
        self._prefetch(name, pointer, step)
        pointer.store(value, self.mask, step)

    def __getitem__(self, cell: Cell) -> Vector:
        return cell.value if isinstance(cell, Variable) else (cell + self._column).load()

    def update(self, cells: Sequence[Cell], values: State) -> None:
        for cell, value in zip(cells, values, strict=True):
            if isinstance(cell, Variable):
                cell.value = value
            else:
                (cell + self._column).store(value)

    def _pointer(self, name: str) -> Pointer:
        return self._lines.k.pointer(name, self._lines.operands[name].dtype)

    def _prefetch(self, name: str, pointer: Pointer, step: Index) -> None:
        """Prefetch along a tensor, since the CPU's own prefetcher stops at the end of each page."""
        if isinstance(step, int) and step and self.mask is None:
            k = self._lines.k
            for line in range(0, step * k.lanes, CACHE_LINE // pointer.stored.itemsize):
                (pointer + (k.argument(f"{name}.ahead") + line)).prefetch(1)

    def _locate(self, name: str) -> tuple[Int, Index]:
        k, known = self._lines.k, self._lines.operands[name].step
        steps, jumps = (k.argument_list(f"{name}.{kind}", len(self._block)) for kind in ("steps", "jumps"))
        step = 0 if self._is_single else steps[-1] if known is None else known
        return dot(jumps, self._block) + dot(steps, self._indices) + self._column * step, step

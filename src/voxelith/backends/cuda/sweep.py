"""Kernels that pass once or a few times over tensors of one shape: maps, and reductions along some axes.

A program takes a box of lines, and walks along the reduced axes. No two add to one place, so the order of every sum
is fixed by the shapes alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Self

from voxelith.backends.common.reducers import Reducer, choose
from voxelith.backends.cuda.boxes import Boxes, Place
from voxelith.backends.cuda.kernel import KernelBuilder, Variables
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.tiles import GpuTile, Index
from voxelith.plan.tensor import Tensor, merge_axes
from voxelith.shapes.dtypes import INT32, DType
from voxelith.shapes.rounding import ceil_div

BOX_ELEMENTS = 2048
ENOUGH_PROGRAMS = 1024  # to fill the largest GPU
_LEAST_STEPS = 8  # the fewest boxes in a share
_SMALL_BYTES, _SECTOR_BYTES = 4 << 20, 32


class Sweep:
    """A walk over some tensors, whose kernel is written within a `with` and is added to the plan at its end.

    The first tensor has the full shape and sets the order, and the others broadcast to it. With `may_split`, lines that
    are few and long are cut into `shares`, which a second sweep must combine.
    """

    def __init__(
        self,
        builder: PlanBuilder,
        name: str,
        tensors: Mapping[str, Tensor],
        reduced: Collection[int] | None = None,
        may_split: bool = False,
    ) -> None:
        shape = next(iter(tensors.values())).shape
        (first, *others), flags = merge_axes([x.broadcast(shape) for x in tensors.values()], reduced)
        self.tensors = dict(zip(tensors, (first, *others), strict=True))
        self._builder, self.k = builder, KernelBuilder(name, self.tensors.values())
        self._reduced = [axis for axis, flag in enumerate(flags) if flag]
        kept = [axis for axis, flag in enumerate(flags) if not flag]

        # Reductions over a small tensor wait for each iteration's loads, so narrow boxes that take few iterations are
        # quicker.
        is_small = self._reduced and first.nbytes < _SMALL_BYTES and math.prod(first.shape[a] for a in kept) <= 1024
        most = dict.fromkeys(kept, _SECTOR_BYTES // first.dtype.itemsize) if is_small else {}
        elements = BOX_ELEMENTS // (1 + (max(x.dtype.itemsize for x in tensors.values() if x.shape == shape) > 2))
        self._boxes = Boxes.over(first, max(elements, 16), [] if self._reduced else others, most)
        self._lines, self._steps = self._boxes.count(kept), self._boxes.count(self._reduced)
        wanted = min(ENOUGH_PROGRAMS // max(self._lines, 1), self._steps // _LEAST_STEPS) if may_split else 1
        self._share_steps = ceil_div(self._steps, max(wanted, 1))
        self.shares = ceil_div(self._steps, self._share_steps) if self._steps else 1
        number = self.k.program()
        self._share, line = self.k.divmod(number, max(self._lines, 1)) if self.shares > 1 else (0, number)
        self._corners = self._boxes.corners(self.k, line, kept)
        self.line = self._boxes.place(self.k, self._corners)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._builder.add(self.k, self._lines * self.shares, self._boxes.warps(per_thread=4))

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def loads(self, at: Place, *names: str) -> dict[str, GpuTile]:
        """Load those of the named tensors that the sweep has."""
        return {name: at.load(self[name]) for name in names if name in self.tensors}

    def stores(self, values: Mapping[str, GpuTile]) -> None:
        """Store one value for each line into those of the named tensors that the sweep has."""
        for name in (name for name in values if name in self.tensors):
            self.line.store(self[name], values[name])

    def elements(self) -> Iterator[Place]:
        k = self.k

        def at(step: Index) -> Place:
            return self._boxes.place(k, self._corners | self._boxes.corners(k, step, self._reduced))

        if self.shares == 1:
            yield from map(at, k.each(self._steps) if self._steps else ())
        else:
            first = self._share * (count := k.number(self._share_steps))
            with k.loop(first, (first + count).at_most(k.number(self._steps))) as step:
                yield at(step)

    def reduce(
        self, reducer: Reducer, terms: Callable[[Place], Sequence[GpuTile]], count: int = 1
    ) -> Sequence[GpuTile]:
        """Reduce the terms of each line, and return the state. A sum can take `count` values at once."""
        totals = Variables([*reducer.start(self.k)] * count, self._boxes.tile)
        for at in self.elements():
            old = totals.values
            totals.values = choose(at.inside(None, self._reduced), reducer.combine(old, terms(at)), old)
        axes = [index for index, axis in enumerate(self._boxes.sides) if axis in self._reduced]
        return _across_lanes(self.k, reducer, totals.values, axes) if axes else totals.values

    def per_line(self, name: str) -> Tensor:
        """Return a view of a tensor with an element for each line, and a first axis for a second sweep's shares."""
        return self[name].firsts(self._reduced).with_unit_axes(0)

    def line_tensor(self, dtype: DType, shares: int = 1) -> Tensor:
        return Tensor.dense([shares, *self.per_line(next(iter(self.tensors))).shape[1:]], dtype)

    def store_share(self, value: GpuTile) -> Tensor:
        """Store this program's value for its share of each line, and return the new tensor of all the shares."""
        y = self.line_tensor(value.dtype, self.shares)
        offset = self.k.offset(y, [(0, self._share), *((axis + 1, at) for axis, at in self.line.indices.items())])
        self.k.store(y, offset, value, self.line.inside())
        return y


def _across_lanes(k: KernelBuilder, reducer: Reducer, state: Sequence[GpuTile], axes: list[int]) -> Sequence[GpuTile]:
    if reducer.kind not in ("max", "min"):
        return [total.reduced(reducer.kind, axes) for total in state]
    value, *position = state
    best = value.reduced(reducer.kind, axes)
    if value.is_float:
        has_nan = k.vector(1, INT32).where(value.is_nan(), 0).reduced("max", axes) > 0
        best = best.where(~has_nan, math.nan)
    wins = value.equals(best) | value.is_nan()
    return [best, *(found.where(wins, reducer.start(k)[1]).reduced("min", axes) for found in position)]

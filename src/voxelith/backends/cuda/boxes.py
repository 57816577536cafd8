"""Cuts an index space into boxes, one for each Triton program (thread block), and loads and stores a box's elements."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from voxelith.backends.common.placement import fastest_axis
from voxelith.backends.cuda.kernel import KernelBuilder
from voxelith.backends.cuda.layouts import VECTOR_BYTES, extent, padded_axis, strides_alignment
from voxelith.backends.cuda.tiles import GpuTile, Index, Mask, along, every
from voxelith.plan.tensor import Tensor
from voxelith.shapes.rounding import ceil_div

_ACROSS = 32  # elements of a box along the fastest axis of a tensor in another layout
WARP = 32


def power_above(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@dataclass(frozen=True)
class Place:
    """The indices of a box's elements, along some axes of a shape. Along the `open` axes they may pass its end."""

    k: KernelBuilder
    shape: Sequence[int]
    indices: Mapping[int, Index]
    open: Collection[int]

    def moved(self, indices: Mapping[int, Index]) -> Place:
        return replace(self, indices={**self.indices, **indices})

    def inside(self, x: Tensor | None = None, axes: Collection[int] | None = None) -> Mask | None:
        """Return the mask of the indices that lie within the shape or, given x, within x and its padding."""
        masks = []
        for axis in (a for a in self.indices if a in self.open and (axes is None or a in axes)):
            size, multiple = self.shape[axis], 1
            if x and x.strides[axis] == 1 and x.shape[axis] > 1:
                size, multiple = extent(x, axis), strides_alignment(x)
            masks.append(self.k.index(self.indices[axis]) < self._limit(axis, size - self.shape[axis], multiple))
        return every(*masks)

    def _limit(self, axis: int, padding: int, multiple: int) -> GpuTile:
        size = self.shape[axis] + padding
        return self.k.once((axis, tuple(self.shape), padding, multiple), lambda: self.k.number(size, multiple))

    def offset(self, x: Tensor) -> Index:
        return self.k.offset(x, self.indices.items())

    def load(self, x: Tensor, keeps_halves: bool = False) -> GpuTile:
        """Load the elements of x at these indices. x broadcasts to the shape."""
        moving = [axis for axis, size in enumerate(x.shape) if size > 1 and x.strides[axis]]
        return self.k.load(x, self.offset(x), self.inside(x, moving), keeps_halves)

    def store(self, y: Tensor, value: GpuTile, mask: Mask | None = None) -> None:
        if (axis := padded_axis(y)) is not None:
            value = value.where(self.inside(None, [axis]), 0)
        self.k.store(y, self.offset(y), value, every(self.inside(y), mask))


class Boxes:
    """A shape cut into boxes, whose `sides` are powers of two. `order` lists the axes from slowest to fastest."""

    def __init__(self, shape: Sequence[int], sides: Mapping[int, int], order: Sequence[int]) -> None:
        self.shape, self.order = shape, order
        self.sides = {axis: sides[axis] for axis in order if sides.get(axis, 1) > 1}
        self.tile = tuple(self.sides.values())

    @staticmethod
    def over(
        y: Tensor, elements: int, others: Sequence[Tensor] = (), most: Mapping[int, int] = {}, shape: Sequence[int] = ()
    ) -> Boxes:
        """Return boxes of up to so many elements, shaped to suit the layouts of y and of the largest of `others`.

        `most` limits the sides along some axes. A `shape` stands in for y's.
        """
        shape = shape or y.shape
        wishes = [min(power_above(size), most.get(axis, elements)) for axis, size in enumerate(shape)]
        for axis, x in ((padded_axis(x), x) for x in (y, *others)):
            if axis is not None:  # A box has whole vectors.
                wishes[axis] = max(wishes[axis], VECTOR_BYTES // x.dtype.itemsize)
        largest = max(others, key=lambda x: x.nbytes, default=y)
        across, order = fastest_axis(largest) if 4 * largest.nbytes >= y.size else None, y.order
        sides = {} if across is None or across == order[-1] else {across: min(wishes[across], _ACROSS, elements // 16)}
        for axis in reversed(order):
            sides[axis] = min(wishes[axis], elements * sides.get(axis, 1) // math.prod(sides.values()))
        return Boxes(shape, sides, order)

    def counts(self, axes: Collection[int] | None = None) -> dict[int, int]:
        chosen = (axis for axis in self.order if axes is None or axis in axes)
        return {axis: ceil_div(self.shape[axis], self.sides.get(axis, 1)) for axis in chosen}

    def count(self, axes: Collection[int] | None = None) -> int:
        return math.prod(self.counts(axes).values())

    def warps(self, per_thread: int = 1) -> int:
        return min(max(math.prod(self.tile) // (WARP * per_thread), 1), 4)

    def corners(self, k: KernelBuilder, number: Index, axes: Collection[int] | None = None) -> dict[int, Index]:
        """Return the first indices of the box with this number."""
        counts = self.counts(axes)
        several = {axis: count for axis, count in counts.items() if count > 1}
        found = dict(zip(several, k.unravel(number, list(several.values())), strict=True))
        return {axis: found.get(axis, 0) * self.sides.get(axis, 1) for axis in counts}

    def place(self, k: KernelBuilder, corners: Mapping[int, Index]) -> Place:
        indices = dict(corners)
        for index, (axis, side) in enumerate(self.sides.items()):
            if axis in corners:
                indices[axis] = along(k.lanes(side), index, len(self.tile)) + corners[axis]
        return Place(k, self.shape, indices, self.sides)

    def own(self, k: KernelBuilder) -> Place:
        """Return the indices of the current program's box, where each program has one box."""
        return self.place(k, self.corners(k, k.program()))

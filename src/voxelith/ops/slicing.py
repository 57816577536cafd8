"""Slices, which are views, and the op that undoes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Reach, Value, Values, pointwise_except, register
from voxelith.ops.views import Rearrangement, full
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import Array, promote


@dataclass(frozen=True)
class Cut:
    """A Python slice along one axis."""

    axis: int
    start: int | None = None
    stop: int | None = None
    step: int = 1

    def of(self, size: int) -> range:
        return range(size)[self.start : self.stop : self.step]

    def length(self, s: Solver, size: Dim) -> Dim | None:
        """Return the slice's length along an axis of this size, or None if it is not known yet.

        Bounds are clamped, so even a fixed range has no known length until the axis is known to be long enough.
        """
        low, high = (Dim(0), size) if self.step > 0 else (Dim(-1), size - 1)

        def place(bound: Dim | int | None, default: Dim) -> Dim | None:
            if bound is None or (counts_up := s.holds(bound)) is None:
                return default if bound is None else None
            at, limit = (Dim.of(bound), high) if counts_up else (size + bound, low)
            inside = s.holds(limit - at if counts_up else at - limit)
            return None if inside is None else at if inside else limit

        first, end = (low, high) if self.step > 0 else (high, low)
        start, stop = place(self.start, first), place(self.stop, end)
        if start is None or stop is None:
            return None
        distance = stop - start if self.step > 0 else start - stop
        has_some = s.known(distance - size) == 0 or s.holds(distance)
        return None if has_some is None else (distance + (abs(self.step) - 1)) // abs(self.step) * has_some

    def __repr__(self) -> str:
        bounds = ":".join("" if bound is None else str(bound) for bound in (self.start, self.stop))
        return f"axis {self.axis} [{bounds}{f':{self.step}' * (self.step != 1)}]"


def ranges(cuts: Sequence[Cut], shape: Sequence[int]) -> list[range]:
    by_axis = {cut.axis % len(shape): cut for cut in cuts}
    return [by_axis.get(axis, Cut(axis)).of(size) for axis, size in enumerate(shape)]


def _index(cuts: Sequence[Cut], rank: int) -> tuple[slice, ...]:
    by_axis = {cut.axis % rank: slice(cut.start, cut.stop, cut.step) for cut in cuts}
    return tuple(by_axis.get(axis, slice(None)) for axis in range(rank))


@register
class Slice(Rearrangement):
    name = "slice"

    cuts: tuple[Cut, ...]

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        if s.same_rank(x, y) is None:
            return
        sizes: list[Dim | int | None] = list(x.shape)
        for axis, cut in zip(s.axes(x, (cut.axis for cut in self.cuts)), self.cuts, strict=True):
            sizes[axis] = cut.length(s, x[axis])
        s.gives_shape(y, sizes)

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.asarray(inputs[0][_index(self.cuts, inputs[0].ndim)]),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (Assemble((self.cuts,))(full(node.inputs[0].shape, 0, dy.dtype), dy),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        taken = enumerate(ranges(self.cuts, node.inputs[0].shape))
        return [{axis: Reach(axis, cells.start, cells.start, cells.step) for axis, cells in taken if cells.step > 0}]


def take(x: Value, *cuts: Cut) -> Value:
    return x if ranges(cuts, x.shape) == ranges((), x.shape) else Slice(cuts)(x)


@register
class Assemble(Op):
    """The first input, with each later input written over it at its place. The places do not overlap."""

    name = "assemble"

    places: tuple[tuple[Cut, ...], ...]

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.gives_dtype(outputs[0], inputs, promote)
        s.same_shape(inputs[0], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        y = inputs[0].astype(promote(x.dtype for x in inputs))
        for place, piece in zip(self.places, inputs[1:], strict=True):
            y[_index(place, y.ndim)] = piece
        return (y,)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        holes = [full(piece.shape, 0, dy.dtype) for piece in node.inputs[1:]]
        return self(dy, *holes) if self.shows_background(node) else None, *(take(dy, *at) for at in self.places)

    @staticmethod
    def shows_background(node: Node) -> bool:
        background, *pieces = (math.prod(x.shape) for x in node.inputs)
        return sum(pieces) < background


@register
class SliceLike(Op):
    """The beginning of the first input, as large as the second along the given axes, or along all."""

    name = "slice_like"

    axes: tuple[int, ...] | None = None

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x, like), (y,) = inputs, outputs
        s.same_dtype(x, y)
        if self.axes is None:
            s.same_rank(x, like)
        if (rank := s.same_rank(x, y)) is None:
            return
        axes = s.axes(x, range(rank) if self.axes is None else self.axes)
        s.gives_shape(y, [None if axis in axes else x[axis] for axis in range(rank)])
        for axis in s.axes(like, axes) if s.rank(like) is not None else ():
            s.gives(y, axis, like[axis])
            s.at_least(x[axis], like[axis], partial(_too_short, x, like, axis))

    def reference(self, *inputs: Array) -> tuple[Array]:
        x, like = inputs
        axes = range(x.ndim) if self.axes is None else self.axes
        return Slice(tuple(Cut(axis, 0, like.shape[axis % x.ndim]) for axis in axes)).reference(x)

    def expand(self, node: Node) -> Values:
        return (take(node.inputs[0], *(Cut(axis, 0, size) for axis, size in enumerate(node.outputs[0].shape))),)

    def footprints(self, node: Node) -> Sequence[Footprint | None]:
        return pointwise_except(node), None


def _too_short(x: Operand, like: Operand, axis: int, has: Dim, needs: Dim) -> str:
    return f"can only shorten axis {axis}, but {x} has {has} and {like} has {needs}"

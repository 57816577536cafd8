"""Ops that only change how elements are indexed, and so need no kernel; and the op that undoes slicing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from voxelith.ir import Array, Gradients, Node, Op, Operands, Value, Values, register
from voxelith.ops.elementwise import Scalar
from voxelith.shapes import Dim, Operand, Solver, format_shape
from voxelith.shapes.dtypes import DType, Number, promote


class Rearrangement(Op):
    """The one output has the first input's elements."""

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(inputs[0], outputs[0])
        self.relate_shapes(s, inputs[0], outputs[0])

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        raise NotImplementedError


@register
class Reshape(Rearrangement):
    """In row-major order. None keeps the size of the same axis, and one -1 takes what is left."""

    name = "reshape"

    shape: tuple[int | Dim | None, ...]

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        s.gives_shape(y, [None if size == -1 else size for size in self.shape])
        if (rank := s.rank(x)) is None:
            return
        kept = [axis for axis, size in enumerate(self.shape) if size is None]
        for axis in s.axes(x, kept):
            s.gives(y, axis, x[axis])
        # Kept axes stand on both sides, so even an empty or unknown batch leaves the rest determined.
        before = s.product(x[axis] for axis in range(rank) if axis not in kept)
        after = s.product(size for axis, size in enumerate(y.shape) if axis not in kept)
        if before is None or after is None:
            return
        complaint = f"cannot give {x}, shape {format_shape(s.type_of(x).shape)}, the shape {self.shape}"
        if -1 in self.shape:
            given = s.product(y[axis] for axis, size in enumerate(self.shape) if size not in (None, -1))
            if given is not None and (divisor := s.known(given)) is not None:
                if not divisor or (s.known(before) or 0) % divisor:
                    s.fail(complaint)
                s.gives(y, self.shape.index(-1), before // divisor)
        s.equal(before, after, lambda a, b: f"{complaint}: that is {b} elements, not {a}")

    def reference(self, *inputs: Array) -> tuple[Array]:
        (x,) = inputs
        rest = np.empty([1 if self.shape[a : a + 1] == (None,) else n for a, n in enumerate(x.shape)], [])
        sizes = rest.reshape([size if isinstance(size, int) else 1 for size in self.shape]).shape
        return (x.reshape([x.shape[a] if size is None else sizes[a] for a, size in enumerate(self.shape)]),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (reshape(dy, node.inputs[0].shape),)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


@register
class Transpose(Rearrangement):
    """Axis i of the result is axis `axes[i]`; None reverses them. With `swap`, the two given axes change places."""

    name = "transpose"

    axes: tuple[int, ...] | None = None
    swap: bool = False

    def order(self, rank: int) -> list[int]:
        given = [axis % rank for axis in (range(rank)[::-1] if self.axes is None else self.axes)]
        if self.swap:
            return [sum(given) - axis if axis in given else axis for axis in range(rank)]
        return given

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        if self.axes is not None and not self.swap:
            s.has_rank(x, len(self.axes))
        if (rank := s.same_rank(x, y)) is not None:
            for axes in [[axis] for axis in self.axes or ()] if self.swap else [list(self.axes or ())]:
                s.axes(x, axes)
            s.gives_shape(y, [x[axis] for axis in self.order(rank)])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (inputs[0].transpose(self.order(inputs[0].ndim)),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (transpose(dy, inverse(self.order(len(dy.shape)))),)


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else Transpose(tuple(order))(x)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@register
class Broadcast(Rearrangement):
    name = "broadcast_to"

    shape: tuple[int, ...]

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        s.gives_shape(y, self.shape)
        if (rank := s.rank(x)) is not None:
            pairs = zip(x.shape[::-1], self.shape[::-1], strict=False)
            if rank > len(self.shape) or any(s.known(size) not in (None, 1, wanted) for size, wanted in pairs):
                s.fail(f"cannot stretch {x}, shape {format_shape(s.type_of(x).shape)}, to the shape {self.shape}")

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.broadcast_to(inputs[0], self.shape),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (dy,)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else Broadcast(tuple(shape))(x)


@register
class Constant(Op):
    name = "constant"

    value: Scalar
    dtype: DType

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.has_dtype(outputs[0], self.dtype)
        s.has_rank(outputs[0], 0)

    def reference(self, *inputs: Array) -> tuple[Array]:
        with np.errstate(over="ignore"):
            return (np.array(self.value.value, self.dtype),)


def full(shape: Sequence[int], value: Number, dtype: DType) -> Value:
    return broadcast(Constant(Scalar(value), dtype)(), shape)


@dataclass(frozen=True)
class Cut:
    """A Python slice along one axis."""

    axis: int
    start: int | None = None
    stop: int | None = None
    step: int = 1

    def of(self, size: int) -> range:
        return range(size)[self.start : self.stop : self.step]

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
            if cut.stop is None and cut.start in (None, 0 if cut.step > 0 else -1):
                sizes[axis] = (x[axis] + (abs(cut.step) - 1)) // abs(cut.step)
            else:  # Bounds are clamped, so even a fixed range says nothing until the size is known.
                sizes[axis] = None if (size := s.known(x[axis])) is None else len(cut.of(size))
        s.gives_shape(y, sizes)

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.asarray(inputs[0][_index(self.cuts, inputs[0].ndim)]),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (Assemble((self.cuts,))(full(node.inputs[0].shape, 0, dy.dtype), dy),)


def take(x: Value, *cuts: Cut) -> Value:
    return x if ranges(cuts, x.shape) == ranges((), x.shape) else Slice(cuts)(x)


@register
class Assemble(Op):
    """The first input, with each later one in its place. The places do not overlap."""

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


class _Reshaping(Rearrangement):
    def expand(self, node: Node) -> Values:
        return (reshape(node.inputs[0], node.outputs[0].shape),)


@register
class ExpandDims(_Reshaping):
    """The axes are the result's."""

    name = "expand_dims"

    axes: tuple[int, ...]

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        relate_unit_axes(s, x, y, self.axes)

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.expand_dims(inputs[0], self.axes),)


@register
class Squeeze(_Reshaping):
    """None removes every axis of size 1."""

    name = "squeeze"

    axes: tuple[int, ...] | None = None

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        if self.axes is not None:
            relate_unit_axes(s, y, x, self.axes)
        elif s.rank(x) is not None and None not in (sizes := [s.known(size) for size in x.shape]):
            s.gives_shape(y, [size for size in sizes if size != 1])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (inputs[0].squeeze(self.axes),)


def relate_unit_axes(s: Solver, short: Operand, long: Operand, axes: Sequence[int], unit: bool = True) -> None:
    """`long` is `short` with more axes, which are of size 1 if `unit`."""
    if (rank := s.rank(short)) is not None:
        s.has_rank(long, rank + len(axes))
    if (rank := s.rank(long)) is not None:
        added = s.axes(long, axes)
        for axis in added if unit else ():
            s.equal(long[axis], 1, partial(_not_one, long, axis))
        s.gives_shape(short, [long[axis] for axis in range(rank) if axis not in added])


def _not_one(x: Operand, axis: int, size: Dim, _: Dim) -> str:
    return f"needs a size of 1 on axis {axis}, but {x} has {size}"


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


def _too_short(x: Operand, like: Operand, axis: int, has: Dim, needs: Dim) -> str:
    return f"can only shorten axis {axis}, but {x} has {has} and {like} has {needs}"

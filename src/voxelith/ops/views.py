"""Ops that only change how elements are indexed, and so need no kernel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Reach, Value, Values, pointwise_except, register
from voxelith.ops.elementwise import Scalar, broadcast_footprints
from voxelith.shapes import Dim, Operand, Solver, format_shape
from voxelith.shapes.dtypes import Array, DType, Number, is_float


class Rearrangement(Op):
    """The base of ops whose one output consists of the first input's elements."""

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(inputs[0], outputs[0])
        self.relate_shapes(s, inputs[0], outputs[0])

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        raise NotImplementedError


@register
class Reshape(Rearrangement):
    """Reshapes in row-major order. In `shape`, None keeps the size of the same axis, and one -1 takes what is left."""

    name = "reshape"

    shape: tuple[int | Dim | None, ...]

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        if self.shape.count(-1) > 1:
            s.fail(f"can have only one -1, not the shape {self.shape}")
        s.gives_shape(y, [None if size == -1 else size for size in self.shape])
        if (rank := s.rank(x)) is None:
            return
        kept = [axis for axis, size in enumerate(self.shape) if size is None]
        for axis in s.axes(x, kept):
            s.gives(y, axis, x[axis])
        # Kept axes stand on both sides and cancel, so even an empty or unknown batch leaves the rest determined.
        rest = self.shape.index(-1) if -1 in self.shape else None
        old, new = _without_common(
            s,
            [x[axis] for axis in range(rank) if axis not in kept],
            [size for axis, size in enumerate(y.shape) if axis not in kept and axis != rest],
        )
        before, given = s.product(old), s.product(new)
        after = given if rest is None else s.product([*new, y[rest]])
        if before is None or given is None or after is None:
            return
        complaint = f"cannot give {x}, shape {format_shape(s.type_of(x).shape)}, the shape {self.shape}"
        if rest is not None and (divisor := s.known(given)) is not None:
            if not divisor or (s.known(before) or 0) % divisor:
                s.fail(complaint)
            s.gives(y, rest, before // divisor)
        s.equal(before, after, lambda a, b: f"{complaint}: that is {b} elements, not {a}")

    def reference(self, *inputs: Array) -> tuple[Array]:
        (x,) = inputs
        rest = np.empty([1 if self.shape[a : a + 1] == (None,) else n for a, n in enumerate(x.shape)], [])
        sizes = rest.reshape([size if isinstance(size, int) else 1 for size in self.shape]).shape
        return (x.reshape([x.shape[a] if size is None else sizes[a] for a, size in enumerate(self.shape)]),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (reshape(dy, node.inputs[0].shape),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return _reshaped_footprints(node)


def reshape_reaches(x: Sequence[int], y: Sequence[int]) -> dict[int, Reach]:
    """Return a reshape's reach along the axes that are longer than 1, from the shape x to the shape y.

    Two axes go together if as many elements lie before both, and one's size is a multiple of the other's.
    """
    old, new = ({math.prod(s[:axis]): axis for axis, size in enumerate(s) if size > 1} for s in (x, y))
    reaches = {}
    for axis, to in ((old[before], new[before]) for before in old if before in new and 0 not in x):
        if x[axis] % y[to] == 0:
            reaches[axis] = Reach(to, 0, x[axis] // y[to] - 1, x[axis] // y[to])
        elif y[to] % x[axis] == 0:
            reaches[axis] = Reach(to, divisor=y[to] // x[axis])
    return reaches


def _reshaped_footprints(node: Node) -> list[Footprint]:
    """Return a reshape's footprint. An axis of 1 carries over too, if as many elements lie before one in the result."""
    shapes = node.inputs[0].shape, node.outputs[0].shape
    old, new = ({(math.prod(s[:axis]), size): axis for axis, size in reversed(list(enumerate(s)))} for s in shapes)
    return [reshape_reaches(*shapes) | {axis: Reach(new[place]) for place, axis in old.items() if place in new}]


def _without_common(s: Solver, old: Sequence[Dim], new: Sequence[Dim]) -> tuple[list[Dim], list[Dim]]:
    """Cancel the unknown factors that two products of sizes share, if either has several unknown factors."""
    left, right = ([factor for size in side for factor in s.resolve(size).factors()] for side in (old, new))
    if all(sum(s.known(size) is None for size in side) < 2 for side in (left, right)):
        return list(old), list(new)
    common = Counter(size for size in left if size.terms) & Counter(right)
    return list((Counter(left) - common).elements()), list((Counter(right) - common).elements())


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

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return [{old: Reach(new) for new, old in enumerate(self.order(len(node.inputs[0].shape)))}]


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else Transpose(tuple(order))(x)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@register
class Broadcast(Rearrangement):
    """Stretches the input to `shape`. With `both_ways`, sizes of 1 in `shape` stretch to the input's too."""

    name = "broadcast_to"

    shape: tuple[int | Dim, ...]
    both_ways: bool = False

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        target = Operand("shape", tuple(map(Dim.of, self.shape)))
        if not self.both_ways:
            s.gives_shape(y, self.shape)
        if (rank := s.rank(x)) is None:
            return
        if self.both_ways:
            return s.gives_shape(y, s.broadcast([(x, x.shape), (target, target.shape)]))
        complaint = f"cannot stretch {x}, shape {format_shape(s.type_of(x).shape)}, to the shape {self.shape}"
        if rank > len(self.shape):
            s.fail(complaint)
        for size, wanted in zip(x.shape[::-1], target.shape[::-1], strict=False):
            if s.known(size - wanted) != 0 and (s.known(wanted) == 1 or s.is_equal(size, 1) is False):
                s.equal(size, wanted, lambda *_: complaint)

    def reference(self, *inputs: Array) -> tuple[Array]:
        shape: Any = self.shape
        return (np.broadcast_to(inputs[0], np.broadcast_shapes(inputs[0].shape, shape)),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return broadcast_footprints(node)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (dy,)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else Broadcast(tuple(shape))(x)


@register
class Constant(Op):
    name = "constant"

    values: tuple[Scalar, ...]
    dtype: DType
    shape: tuple[int, ...] = ()

    @staticmethod
    def of(array: Array) -> Constant:
        numbers = array.astype(float) if is_float(array.dtype) else array
        return Constant(tuple(map(Scalar, numbers.ravel().tolist())), array.dtype, array.shape)

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.has_dtype(outputs[0], self.dtype)
        s.gives_shape(outputs[0], self.shape)

    def reference(self, *inputs: Array) -> tuple[Array]:
        with np.errstate(over="ignore"):
            return (np.array([scalar.value for scalar in self.values], self.dtype).reshape(self.shape),)

    def arguments(self, inputs: Sequence[str]) -> list[str]:
        return list(map(repr, self.values))


def full(shape: Sequence[int], value: Number, dtype: DType) -> Value:
    return broadcast(Constant((Scalar(value),), dtype)(), shape)


class _Reshaping(Rearrangement):
    def expand(self, node: Node) -> Values:
        return (reshape(node.inputs[0], node.outputs[0].shape),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return _reshaped_footprints(node)


@register
class ExpandDims(_Reshaping):
    """Inserts axes of size 1. `axes` are their positions in the result."""

    name = "expand_dims"

    axes: tuple[int, ...]

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        relate_unit_axes(s, x, y, self.axes)

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.expand_dims(inputs[0], self.axes),)


@register
class Squeeze(_Reshaping):
    """Removes axes of size 1: the given ones or, with `axes` None, all of them."""

    name = "squeeze"

    axes: tuple[int, ...] | None = None

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        if self.axes is not None:
            relate_unit_axes(s, y, x, self.axes)
        elif s.rank(x) is not None and None not in (ones := [s.is_equal(size, 1) for size in x.shape]):
            s.gives_shape(y, [size for size, is_one in zip(x.shape, ones, strict=True) if not is_one])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (inputs[0].squeeze(self.axes),)


def relate_unit_axes(s: Solver, short: Operand, long: Operand, axes: Sequence[int], unit: bool = True) -> None:
    """State that `long` has the shape of `short` with these axes added, which are of size 1 if `unit`."""
    if (rank := s.rank(short)) is not None:
        s.has_rank(long, rank + len(axes))
    if (rank := s.rank(long)) is not None:
        added = s.axes(long, axes)
        for axis in added if unit else ():
            s.equal(long[axis], 1, partial(_unexpected, long, axis))
        s.gives_shape(short, [long[axis] for axis in range(rank) if axis not in added])


@register
class Expect(Op):
    """Asserts shapes, and passes its first input on unchanged.

    That input must match `shape`. Later inputs must have the first one's shape, less its `leading` axes.
    """

    name = "expect"

    shape: tuple[int | Dim | None, ...] | None = None
    leading: int = 0

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x, *others), (y,) = inputs, outputs
        s.same_dtype(x, y)
        s.same_shape(x, y)
        if self.shape is not None:
            s.has_rank(x, len(self.shape))
            for axis, size in enumerate(self.shape):
                s.equal(x[axis], x[axis] if size is None else size, partial(_unexpected, x, axis))
        for other in others:
            if (rank := s.rank(other)) is not None:
                s.has_rank(x, rank + self.leading)
            if s.rank(x) is not None:
                s.gives_shape(other, x.shape[self.leading :])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (inputs[0],)

    def expand(self, node: Node) -> Values:
        return node.inputs[:1]

    def footprints(self, node: Node) -> Sequence[Footprint | None]:
        return pointwise_except(node), *[None] * len(node.inputs[1:])


def _unexpected(x: Operand, axis: int, size: Dim, wanted: Dim) -> str:
    return f"needs a size of {wanted} on axis {axis}, but {x} has {size}"

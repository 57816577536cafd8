"""Reductions along any axes."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Reach, Value, pointwise_except, register
from voxelith.ops.arithmetic import Equal, NotEqual, where
from voxelith.ops.elementwise import widen
from voxelith.ops.views import broadcast, relate_unit_axes, reshape
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import INT64, UINT64, Array, DType, is_float


def collapsed(shape: Sequence[int], axes: Collection[int]) -> list[int]:
    """Return the shape with these axes at size 1."""
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


@dataclass(frozen=True)
class Reduction(Op):
    """The base of reductions. If `axes` is None, all axes are reduced."""

    axes: tuple[int, ...] | None = None
    keep_axes: bool = False

    def reduced(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank) if self.axes is None else sorted(axis % rank for axis in self.axes))

    def relate_shapes(self, s: Solver, x: Operand, y: Operand, needs_elements: bool = False) -> None:
        if self.keep_axes:
            if (rank := s.same_rank(x, y)) is not None:
                s.axes(x, self.axes or ())
                s.gives_shape(y, [1 if axis in self.reduced(rank) else x[axis] for axis in range(rank)])
        elif self.axes is None:
            s.has_rank(y, 0)
        else:
            relate_unit_axes(s, y, x, self.axes, unit=False)
        if needs_elements and (rank := s.rank(x)) is not None:
            for axis in self.reduced(rank):
                s.at_least(x[axis], 1, partial(_nothing_to_choose, x, axis))

    def footprints(self, node: Node) -> Sequence[Footprint]:
        kept = pointwise_except(node, self.reduced(len(node.inputs[0].shape)))
        return [kept if self.keep_axes else {axis: Reach(new) for new, axis in enumerate(sorted(kept))}]

    def restore(self, y: Value, x: Value) -> Value:
        """Reshape y, a reduction of x, so that it has the reduced axes again, at size 1."""
        return reshape(y, collapsed(x.shape, self.reduced(len(x.shape))))

    def count(self, x: Value) -> int:
        return math.prod(x.shape[axis] for axis in self.reduced(len(x.shape)))


def _nothing_to_choose(x: Operand, axis: int, size: Dim, _: Dim) -> str:
    return f"needs an element to choose, but {x} has {size} on axis {axis}"


def relate_total(s: Solver, x: Operand, y: Operand) -> None:
    """State the dtype of a sum or product of x: floats keep theirs, and integers become 64 bits wide."""
    s.gives_dtype(y, [x], lambda dtypes: dtypes[0] if is_float(dtypes[0]) or dtypes[0] == UINT64 else INT64)


@register
class Sum(Reduction):
    """The sum along some axes. Floats are summed in float64."""

    name = "sum"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        relate_total(s, inputs[0], outputs[0])
        self.relate_shapes(s, inputs[0], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.asarray(inputs[0].sum(self.axes, keepdims=self.keep_axes)),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (broadcast(self.restore(dy, *node.inputs), node.inputs[0].shape),)


def sum_to(x: Value, shape: tuple[int, ...]) -> Value:
    """Sum x down to a shape that broadcasts to its own. This is the adjoint of broadcasting."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return reshape(Sum(axes, keep_axes=True)(x) if axes else x, shape)


@register
class Mean(Reduction):
    name = "mean"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.gives_floats(outputs[0], *inputs)
        self.relate_shapes(s, inputs[0], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        total = inputs[0].sum(self.axes, float, keepdims=self.keep_axes)
        return (np.asarray(total / (inputs[0].size // max(total.size, 1))),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        (x,) = node.inputs
        return (broadcast(self.restore(dy, x) / self.count(x), x.shape),)


@register
class Product(Reduction):
    name = "prod"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        relate_total(s, inputs[0], outputs[0])
        self.relate_shapes(s, inputs[0], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.asarray(inputs[0].prod(self.axes, keepdims=self.keep_axes)),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        # The derivative by an element is the product of all the others: zero if one of them is zero, and else the
        # product of the non-zeros without this element.
        x = widen(node.inputs[0])
        is_zero = Equal()(x, 0)
        factors = where(is_zero, 1, x)
        others = Product(self.axes, keep_axes=True)(factors) / factors
        return (where(Sum(self.axes, keep_axes=True)(is_zero) > is_zero, 0, self.restore(dy, x) * others),)


class Extreme(Reduction):
    """The largest or smallest element, or NaN if there is one. Ties share the gradient."""

    largest: ClassVar[bool]

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(*inputs, *outputs)
        self.relate_shapes(s, inputs[0], outputs[0], needs_elements=True)

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.asarray((np.max if self.largest else np.min)(inputs[0], self.axes, keepdims=self.keep_axes)),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        (x,) = node.inputs
        wins = Equal()(x, self.restore(node.outputs[0], x)) + NotEqual()(x, x)
        return (where(wins, self.restore(dy, x) / Sum(self.axes, keep_axes=True)(wins), 0),)


@register
class Max(Extreme):
    name, largest = "amax", True


@register
class Min(Extreme):
    name, largest = "amin", False


@dataclass(frozen=True)
class ArgExtreme(Reduction):
    """The index of the largest or smallest element, in row-major order over the reduced axes.

    NaN beats any number, and the first wins a tie.
    """

    largest: ClassVar[bool]

    dtype: DType = INT64

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.has_dtype(outputs[0], self.dtype)
        self.relate_shapes(s, inputs[0], outputs[0], needs_elements=True)

    def reference(self, *inputs: Array) -> tuple[Array]:
        (x,), axes = inputs, self.reduced(inputs[0].ndim)
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        lines = np.moveaxis(x, axes, range(len(kept), x.ndim)).reshape(*kept, math.prod(x.shape[a] for a in axes))
        found = np.asarray(lines.argmax(-1) if self.largest else lines.argmin(-1))
        return (np.expand_dims(found, axes) if self.keep_axes else found,)


@register
class ArgMax(ArgExtreme):
    name, largest = "argmax", True


@register
class ArgMin(ArgExtreme):
    name, largest = "argmin", False

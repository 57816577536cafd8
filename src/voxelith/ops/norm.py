"""Batch, group, instance and layer norm: one normalisation over different axes.

A norm's result has the dtype of its data, whatever its scale, shift and running statistics are stored in.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from voxelith.ir import (
    Footprint,
    Gradients,
    Node,
    Op,
    Operands,
    Value,
    Values,
    apply,
    in_place,
    pointwise_except,
    register,
)
from voxelith.ops.arithmetic import Clip, Equal, Maximum, Sqrt, where
from voxelith.ops.elementwise import cast, widen
from voxelith.ops.layout import Spatial
from voxelith.ops.reduce import Max, Mean, Min, Reduction, Sum, collapsed
from voxelith.ops.rescaling import rescaling_factor
from voxelith.ops.views import full, reshape
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import FLOAT64, Array

# Where 1 / deviation is above this scale or below its inverse, float32 data is first rescaled by the factor.
EXTREME_SCALE, RANGE_FACTOR = 2.0**100, 2.0**64

_Item = TypeVar("_Item")

_HUGE = 2.0**60  # Where the deviation is within this factor of the largest float, elements are halved to subtract them.


@dataclass(frozen=True)
class Norm(Op):
    """The base of norms, whose inputs are x, then a weight if `scales`, then a bias if `shifts`."""

    eps: float = field(default=1e-5, kw_only=True)
    scales: bool = field(default=False, kw_only=True, repr=False)
    shifts: bool = field(default=False, kw_only=True, repr=False)

    def affine(self, inputs: Sequence[_Item]) -> tuple[_Item | None, _Item | None]:
        return inputs[1] if self.scales else None, inputs[1 + self.scales] if self.shifts else None

    def relate_data(self, s: Solver, inputs: Operands, y: Operand) -> int | None:
        if inputs[0].dtype is not None:
            s.suggest_dtype(*inputs)
        s.gives_floats(y, inputs[0])
        s.same_shape(inputs[0], y)
        return s.rank(y)

    def normalize(self, x: Value, axes: Sequence[int], affine: Values) -> Values:
        op = Normalize(tuple(axes), eps=self.eps, scales=self.scales, shifts=self.shifts)
        return _normalized(op, x, affine)

    def scale(self, x: Array, mean: Array, variance: Array, inputs: Sequence[Array], shape: Sequence[int]) -> Array:
        """Normalise x by these moments and apply the weight and the bias, in NumPy, for the references."""
        weight, bias = self.affine(inputs)
        y = (x - mean) / np.sqrt(variance + self.eps)
        y = y if weight is None else y * weight.reshape(shape)
        return np.asarray(y if bias is None else y + bias.reshape(shape))


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    mean = x.sum(tuple(axes), float, keepdims=True) / count
    return mean, np.square(x - mean).sum(tuple(axes), keepdims=True) / count


def _normalized(op: "Normalize", x: Value, affine: Values) -> Values:
    """Return the op's outputs. float64 data is rescaled before and after it, so that the squares stay in range."""
    if x.dtype != FLOAT64 or 0 in x.shape:
        return apply(op, x, *affine).outputs
    highest, lowest = Max(op.axes, keep_axes=True)(x), Min(op.axes, keep_axes=True)(x)
    # In a constant line, eps matters however large the elements are. So such a line is moved to zero, and not rescaled.
    origin = where(Equal()(highest, lowest), highest, 0)
    factor = rescaling_factor(Maximum()(highest - origin, origin - lowest), op.eps)
    y, mean, variance = apply(op, (x - origin) * factor, *affine).outputs
    return y, mean / factor + origin, variance / factor / factor


def _one_for_each(s: Solver, what: str, x: Operand, size: Dim, operands: Operands) -> None:
    for operand in operands:
        s.has_rank(operand, 1)
        s.equal(size, operand[0], partial(_wrong_count, what, x, operand))


def _wrong_count(what: str, x: Operand, operand: Operand, needs: Dim, has: Dim) -> str:
    return f"needs a value for each of the {needs} {what} of {x}, but {operand} has {has}"


@register
class Normalize(Norm):
    """(x - mean) / sqrt(variance + eps) * weight + bias, where the last two broadcast.

    The mean and biased variance along `axes` are outputs too, in float64. Those of no elements are 0.
    """

    name = "normalize"

    axes: tuple[int, ...]

    @property
    def output_count(self) -> int:
        return 3

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        self.relate_data(s, inputs, outputs[0])
        for statistic in outputs[1:]:
            s.has_dtype(statistic, FLOAT64)
            Mean(self.axes, keep_axes=True).relate_shapes(s, inputs[0], statistic)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        moments = _moments(inputs[0], self.axes)
        return self.scale(inputs[0], *moments, inputs, inputs[-1].shape), *moments

    def gradient(self, node: Node, dy: Value, *later: Value | None) -> Gradients:
        # Moving x moves the mean and the variance too, which takes out the gradient's parts along 1 and along x.
        x, (weight, _), (_, mean, variance) = node.inputs[0], self.affine(node.inputs), node.outputs
        dy, count, (by_mean, by_variance) = widen(dy), max(Mean(self.axes).count(x), 1), later
        # Along the axes where weight and bias do not vary, the formulas below need only two sums of the data.
        varying = {axis for each in node.inputs[1:] for axis in range(-len(each.shape), 0) if each.shape[axis] != 1}
        inner = tuple(axis for axis in self.axes if axis - len(x.shape) not in varying)

        def summed(value: Value, axes: Sequence[int]) -> Value:
            return Sum(tuple(axes), keep_axes=True)(value) if axes else value

        def averaged(value: Value) -> Value:
            return summed(value if weight is None else value * weight, [a for a in self.axes if a not in inner]) / count

        # The centre is the mean as dy's dtype holds it. Distances from it are multiplied by about `scale`, so that
        # neither their products with dy nor their slope leaves that dtype's range.
        scale, centre, limits = 1 / Sqrt()(variance + self.eps), cast(mean, dy.dtype), np.finfo(dy.dtype)
        halving = where(scale < _HUGE / float(limits.max), 0.5, full((), 1.0, dy.dtype))
        stretch = cast(Clip()(scale, float(limits.tiny), 1 / float(limits.tiny)), dy.dtype)
        halved_centre, per_unit = centre * halving, cast(stretch, FLOAT64) * halving

        def distance() -> Value:
            """Build the scaled distance from the centre anew, which is cheaper than storing it."""
            return (x * halving - halved_centre) * stretch

        excess, along_one = mean - centre, cast(summed(dy, inner), FLOAT64)
        along_unit = summed(dy * distance(), inner) * (scale / per_unit) - along_one * (excess * scale)
        slope, shift = -averaged(along_unit) * scale * (scale / per_unit), -averaged(along_one) * scale
        slope = slope if by_variance is None else slope + by_variance * (2 / count) / per_unit
        shift = (shift if by_mean is None else shift + by_mean / count) - slope * (excess * per_unit)
        gain, slope, shift = (cast(v, dy.dtype) for v in (scale if weight is None else scale * weight, slope, shift))
        return dy * gain + (distance() * slope + shift), *[along_unit] * self.scales, *[along_one] * self.shifts


@register
class BatchNorm(Norm):
    """Normalises over all axes but `axis`. If it `tracks` running statistics, its last inputs are those.

    The running mean and variance normalise x unless it is `training`. In training they move towards the batch's by
    `rate`, and their new values are further outputs. With `training` None, `passes.set_mode` decides the mode and
    passes the new values on.
    """

    name = "batch_norm"

    axis: int = 1
    training: bool | None = False
    tracks: bool = True
    rate: float = 0.1
    unbiased: bool = True

    @property
    def output_count(self) -> int:
        return 3 if self.training and self.tracks else 1

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        x = inputs[0]
        for operand in inputs[1:]:
            s.has_rank(operand, 1)
        for old, new in zip(inputs[-2:], outputs[1:], strict=False):
            s.gives_floats(new, old)
            s.same_shape(old, new)
        if self.relate_data(s, inputs, outputs[0]) is not None:
            (axis,) = s.axes(x, [self.axis])
            _one_for_each(s, "channels", x, x[axis], inputs[1:])
            if len(outputs) > 1 and self.unbiased and s.product(x.shape[:axis] + x.shape[axis + 1 :]) == Dim(1):
                s.fail(f"needs 2 or more values a channel for an unbiased running variance, but {x} has 1")

    def footprints(self, node: Node) -> Sequence[Footprint]:
        is_fixed = self.tracks and not self.training
        return [pointwise_except(node) if is_fixed else in_place([self.axis % len(node.inputs[0].shape)])]

    def _geometry(self, shape: Sequence[int]) -> tuple[list[int], list[int], int]:
        """Return the reduced axes, the shape of a statistic, and how many elements each of its values covers."""
        axes = [axis for axis in range(len(shape)) if axis != self.axis % len(shape)]
        return axes, collapsed(shape, axes), math.prod(shape[a] for a in axes)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        x = inputs[0]
        axes, shape, count = self._geometry(x.shape)
        if self.tracks and not self.training:
            return (self.scale(x, inputs[-2].reshape(shape), inputs[-1].reshape(shape), inputs, shape),)
        mean, variance = _moments(x, axes)
        y = self.scale(x, mean, variance, inputs, shape)
        if not self.tracks:
            return (y,)
        batch = mean, variance * count / (count - self.unbiased or 1)
        rate = self.rate if count else 0
        return y, *(old * (1 - rate) + new.ravel() * rate for old, new in zip(inputs[-2:], batch, strict=True))

    def expand(self, node: Node) -> Values:
        x = node.inputs[0]
        axes, shape, count = self._geometry(x.shape)
        inputs = [x, *(reshape(operand, shape) for operand in node.inputs[1:])]
        if self.tracks and not self.training:
            (weight, bias), (mean, variance) = self.affine(inputs), inputs[-2:]
            centred = widen(x) - mean
            scale = (1 if weight is None else weight) / Sqrt()(cast(variance, FLOAT64) + self.eps)
            y = centred * cast(scale, centred.dtype)
            return (cast(y if bias is None else y + bias, node.outputs[0].dtype),)
        y, mean, variance = self.normalize(x, axes, inputs[1 : 1 + self.scales + self.shifts])
        if not self.tracks:
            return (y,)
        batch = mean, variance * (count / (count - 1)) if self.unbiased else variance
        moved = (
            cast(cast(old, FLOAT64) * (1 - self.rate) + reshape(new, old.shape) * self.rate if count else old, to.dtype)
            for old, new, to in zip(node.inputs[-2:], batch, node.outputs[1:], strict=True)
        )
        return y, *moved


@register
class GroupNorm(Spatial, Norm):
    """Normalises each group of channels of each sample or, with `groups` None, each channel.

    The weight and the bias have a value for each channel or, if `per_group`, for each group.
    """

    name = "group_norm"

    groups: int | None = None
    per_group: bool = False

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        x = inputs[0]
        for operand in inputs[1:]:
            s.has_rank(operand, 1)
        if (rank := self.relate_data(s, inputs, outputs[0])) is None:
            return
        if rank < (least := 2 if self.groups else 3):
            s.fail(f"takes {least} or more axes, with a batch and channels, but {x} has {rank}")
        channels = self.sizes(x)[1]
        s.divides(channels, self.groups or 1, f"channels of {x}")
        what, size = ("groups", Dim(self.groups)) if self.groups and self.per_group else ("channels", channels)
        _one_for_each(s, what, x, size, inputs[1:])

    def _shapes(self, shape: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the shapes of x and of a weight, with the groups on an axis of their own."""
        channels = [self.groups, shape[1] // self.groups] if self.groups else [shape[1]]
        weight = [*channels[:1], *([1] if self.per_group else channels[1:])]
        return [shape[0], *channels, *shape[2:]], weight + [1] * len(shape[2:])

    def compute(self, *inputs: Array) -> tuple[Array]:
        grouped, shape = self._shapes(inputs[0].shape)
        x = inputs[0].reshape(grouped)
        return (self.scale(x, *_moments(x, range(2, x.ndim)), inputs, shape).reshape(inputs[0].shape),)

    def simplify(self, node: Node) -> list[Value]:
        x, *affine = node.inputs
        grouped, shape = self._shapes(x.shape)
        y, *_ = self.normalize(reshape(x, grouped), range(2, len(grouped)), [reshape(a, shape) for a in affine])
        return [reshape(y, x.shape)]


@register
class InstanceNorm(GroupNorm):
    name = "instance_norm"


@register
class LayerNorm(Norm):
    """Normalises over the given axes. The weight, the bias and `shape`, if it is given, have those axes' sizes."""

    name = "layer_norm"

    axes: tuple[int, ...] = (-1,)
    shape: tuple[int, ...] | None = None

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        x = inputs[0]
        for operand in inputs[1:]:
            s.has_rank(operand, len(self.axes))
        if self.relate_data(s, inputs, outputs[0]) is not None:
            for index, axis in enumerate(sorted(s.axes(x, self.axes))):
                for operand in inputs[1:]:
                    s.equal(x[axis], operand[index], partial(_wrong_count, f"places on axis {axis}", x, operand))
                if self.shape:
                    s.agree(
                        f"sizes on axis {axis}", (x, x[axis]), (Operand("normalized_shape"), Dim(self.shape[index]))
                    )

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return [pointwise_except(node, self.axes)]

    def _geometry(self, shape: Sequence[int]) -> tuple[list[int], list[int]]:
        axes = sorted(axis % len(shape) for axis in self.axes)
        return axes, [size if axis in axes else 1 for axis, size in enumerate(shape)]

    def reference(self, *inputs: Array) -> tuple[Array]:
        axes, shape = self._geometry(inputs[0].shape)
        return (self.scale(inputs[0], *_moments(inputs[0], axes), inputs, shape),)

    def expand(self, node: Node) -> Values:
        x, *affine = node.inputs
        axes, shape = self._geometry(x.shape)
        return self.normalize(x, axes, [reshape(operand, shape) for operand in affine])[:1]


@register
class Variance(Reduction):
    """The sum of squared distances from the mean, over the count less `correction`."""

    name = "var"

    correction: int = 1

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.gives_floats(outputs[0], *inputs)
        self.relate_shapes(s, inputs[0], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.asarray(inputs[0].var(self.axes, float, ddof=self.correction, keepdims=self.keep_axes)),)

    def expand(self, node: Node) -> Values:
        (x,), (y,) = node.inputs, node.outputs
        count, degrees = self.count(x), self.count(x) - self.correction
        *_, biased = _normalized(Normalize(self.reduced(len(x.shape))), x, ())
        return (cast(reshape(biased, y.shape) * (count / degrees if degrees > 0 else math.inf), y.dtype),)

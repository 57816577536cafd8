"""Activations: functions of one element, which a kernel can apply before it stores. Each passes NaN through."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Value, Values, pointwise_except, register
from voxelith.ops.arithmetic import Exp, Maximum, Minimum, where
from voxelith.ops.elementwise import Domain, Elementwise, cast
from voxelith.ops.reduce import sum_to
from voxelith.ops.views import reshape
from voxelith.shapes import Dim, Solver
from voxelith.shapes.dtypes import Array, arithmetic

# GELU's approximation is x sigmoid(a x + b x³).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
_SATURATED = 750  # Beyond this |x|, every gate such as the sigmoid is exactly 0 or 1, even in float64.


class Activation(Elementwise):
    domain: ClassVar[Domain] = "floats"


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _normal_distribution(x: Array) -> Any:
    return np.vectorize(math.erfc, otypes=[float])(x / -math.sqrt(2)) / 2


def _gated(x: Array, gate: Array) -> Any:
    """Return x times a gate that tends to 0 faster than x falls, so that the limit at minus infinity is 0."""
    return np.where(np.isneginf(x), 0, x) * gate


def _bounded(x: Value) -> Value:
    """Clip x to where gates saturate, so that a gate's derivative of 0 is never multiplied by infinity."""
    return Minimum()(Maximum()(x, -_SATURATED), _SATURATED)


@register
class Relu(Activation):
    name = "relu"
    domain = "all"

    def function(self, x: Array) -> Any:
        return np.where(x < 0, 0, x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (where(y <= 0, 0, dy),)


@register
class LeakyRelu(Activation):
    name = "leaky_relu"

    negative_slope: float = 0.01

    def function(self, x: Array) -> Any:
        return np.where(x < 0, self.negative_slope * x, x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (where((y if self.negative_slope >= 0 else x) > 0, dy, dy * self.negative_slope),)


@register
class Elu(Activation):
    name = "elu"

    alpha: float = 1.0

    def function(self, x: Array) -> Any:
        return np.where(x < 0, self.alpha * np.expm1(np.minimum(x, 0)), x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (where(x > 0, dy, dy * self.alpha * Exp()(x)),)


@register
class Sigmoid(Activation):
    name = "sigmoid"

    def function(self, x: Array) -> Any:
        return _sigmoid(x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (dy * y * (1 - y),)


@register
class Tanh(Activation):
    name = "tanh"

    def function(self, x: Array) -> Any:
        return np.tanh(x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (dy * (1 - y * y),)


@register
class Softplus(Activation):
    name = "softplus"

    def function(self, x: Array) -> Any:
        return np.logaddexp(x, 0)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (dy * Sigmoid()(x),)


@register
class Silu(Activation):
    name = "silu"

    def function(self, x: Array) -> Any:
        return _gated(x, _sigmoid(x))

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        gate = Sigmoid()(x := _bounded(x))
        return (dy * gate * (1 + x * (1 - gate)),)


@register
class Mish(Activation):
    name = "mish"

    def function(self, x: Array) -> Any:
        return _gated(x, np.tanh(np.logaddexp(x, 0)))

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        gate = Tanh()(Softplus()(x := _bounded(x)))
        return (dy * (gate + x * (1 - gate * gate) * Sigmoid()(x)),)


@register
class Gelu(Activation):
    name = "gelu"

    approximate: bool = False

    def function(self, x: Array) -> Any:
        if self.approximate:
            return _gated(x, _sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3))
        return _gated(x, _normal_distribution(x))

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        if not self.approximate:
            return (dy * GeluSlope()(x),)
        gate = Sigmoid()((x := _bounded(x)) * (GELU_LINEAR + GELU_CUBIC * x * x))
        return (dy * (gate + gate * (1 - gate) * x * (GELU_LINEAR + 3 * GELU_CUBIC * x * x)),)


@register
class GeluSlope(Elementwise):
    """The derivative of the exact GELU, Φ(x) + x φ(x), whose two terms share one exponential in a kernel."""

    name = "gelu_slope"
    domain = "floats"

    def function(self, x: Array) -> Any:
        x = np.clip(x, -_SATURATED, _SATURATED)
        return _normal_distribution(x) + x * np.exp(x * x / -2) / math.sqrt(2 * math.pi)


@register
class Prelu(Op):
    """Leaky ReLU whose slope is an input: one value, or one for each channel."""

    name = "prelu"

    channels_last: bool = False

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x, slope), (y,) = inputs, outputs
        s.gives_floats(y, x, slope)
        s.same_shape(x, y)
        if None in (s.rank(x), s.rank(slope)) or not slope.shape:
            return
        s.has_rank(slope, 1)
        if s.is_equal(slope[0], 1) is False:
            channels = x[-1 if self.channels_last else 1] if len(x.shape) > 1 else Dim(1)
            s.agree("numbers of channels", (x, channels), (slope, slope[0]))

    def _slope_shape(self, x: tuple[int, ...], slope: tuple[int, ...]) -> tuple[int, ...]:
        return () if math.prod(slope) == 1 else slope + (1,) * (0 if self.channels_last else len(x) - 2)

    def reference(self, *inputs: Array) -> tuple[Array]:
        x, slope = inputs
        return (np.where(x < 0, x * slope.reshape(self._slope_shape(x.shape, slope.shape)), x),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return [pointwise_except(node)]

    def expand(self, node: Node) -> Values:
        x, slope = (cast(operand, node.outputs[0].dtype) for operand in node.inputs)
        return (where(x > 0, x, x * reshape(slope, self._slope_shape(x.shape, slope.shape))),)

    @property
    def differentiated_whole(self) -> bool:
        return True

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        # Each result is one chain from dy and x, where the expansion's gradient would store both branches.
        x, dy, slope = (cast(operand, arithmetic(dy.dtype)) for operand in (node.inputs[0], dy, node.inputs[1]))
        shape = self._slope_shape(x.shape, slope.shape)
        by_slope = sum_to(where(x > 0, 0, dy * x), shape)
        return where(x > 0, dy, dy * reshape(slope, shape)), reshape(by_slope, slope.shape)

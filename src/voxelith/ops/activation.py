"""Activations: functions of one element. Each passes NaN through."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from voxelith.ir import Array, Op, register
from voxelith.ops.arguments import FLOATS
from voxelith.shapes import Operand, Solver


class Activation(Op):
    def relate(self, s: Solver, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
        s.same_dtype(*inputs, *outputs, allowed=FLOATS)
        s.same_shape(*inputs, *outputs)

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (self.function(*inputs),)

    @abstractmethod
    def function(self, x: Array) -> Array: ...


@register
class Relu(Activation):
    name = "relu"

    def function(self, x: Array) -> Array:
        return np.where(x < 0, 0, x)


@register
class LeakyRelu(Activation):
    name = "leaky_relu"

    negative_slope: float = 0.01

    def function(self, x: Array) -> Array:
        return np.where(x < 0, self.negative_slope * x, x)


@register
class Elu(Activation):
    name = "elu"

    alpha: float = 1.0

    def function(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * np.expm1(np.minimum(x, 0)), x)


@register
class Sigmoid(Activation):
    name = "sigmoid"

    def function(self, x: Array) -> Array:
        small = np.exp(-np.abs(x))
        return np.asarray(np.where(x < 0, small, 1) / (1 + small))

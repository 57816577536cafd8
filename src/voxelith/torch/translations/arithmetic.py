"""Translations of elementwise functions, reductions and matrix products."""

from functools import partial
from typing import Any

from voxelith.formats.einsum import einsum
from voxelith.functional import convolution, elementwise, reductions
from voxelith.functional.values import Value
from voxelith.torch.translations.registry import (
    CallContext,
    listed,
    require,
    translates,
)


def _unary(function: Any, _: CallContext, input: Any, inplace: bool = False) -> Value:
    return function(input)


for _name in ("relu", "sigmoid", "tanh", "silu", "mish", "exp", "log", "sqrt", "abs", "erf"):
    translates(f"{_name} {_name}_")(partial(_unary, getattr(elementwise, _name)))
translates("neg")(partial(_unary, elementwise.negative))
translates("clone")(lambda _, input: input * 1)
translates("leaky_relu leaky_relu_")(
    lambda _, input, negative_slope=0.01, inplace=False: elementwise.leaky_relu(input, negative_slope)
)
translates("elu")(lambda _, input, alpha=1.0, inplace=False: elementwise.elu(input, alpha))
translates("gelu")(lambda _, input, approximate="none": elementwise.gelu(input, approximate))
translates("prelu")(lambda call, input, weight: elementwise.prelu(call.cast(input), call.cast(weight)))
translates("add add_ iadd")(lambda _, input, other: elementwise.add(input, other))
translates("sub sub_ isub")(lambda _, input, other: elementwise.subtract(input, other))
translates("rsub")(lambda _, input, other: elementwise.subtract(other, input))
translates("mul mul_ imul")(lambda _, input, other: elementwise.multiply(input, other))
translates("div div_ truediv itruediv")(lambda _, input, other: elementwise.divide(input, other))
translates("pow")(lambda _, input, exponent: elementwise.power(input, exponent))


def _softmax(
    function: Any, _: CallContext, input: Any, dim: int, _stacklevel: int = 3, *, dtype: object = None
) -> Value:
    require(dtype is None and isinstance(_stacklevel, int), "a softmax in another dtype")
    return function(input, dim)


def _reduce(function: Any, _: CallContext, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    return function(input, None if dim in ((), []) else dim, keepdim)


for _name in ("softmax", "log_softmax"):
    translates(_name)(partial(_softmax, getattr(reductions, _name)))
for _name in ("sum", "mean"):
    translates(_name)(partial(_reduce, getattr(reductions, _name)))


translates("linear")(lambda call, input, weight, bias=None: convolution.linear(*map(call.cast, (input, weight, bias))))
translates("matmul mm bmm")(lambda call, input, other: convolution.matmul(call.cast(input), call.cast(other)))


@translates("einsum", is_view=True)  # It is one if it only reorders axes.
def _einsum(call: CallContext, equation: Any, *operands: Any) -> Value:
    require(isinstance(equation, str), "an einsum with lists of numbers for its axes")
    return einsum(equation, list(map(call.cast, listed(operands))))

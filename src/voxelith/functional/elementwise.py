"""Operators that work element by element. Their operands broadcast, and all but one may be Python numbers."""

from typing import Any

from numpy.typing import DTypeLike

from voxelith.arguments import finite_number, is_channels_last, one_of
from voxelith.errors import ArgumentError
from voxelith.functional.calling import Operand, Out, operator
from voxelith.functional.values import build, elementwise
from voxelith.ops import activation, arithmetic
from voxelith.ops.elementwise import Cast
from voxelith.shapes.dtypes import parse_dtype


@operator
def add(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a + b. For bools, that is the logical or."""
    return elementwise(arithmetic.Add(), a=a, b=b)


@operator
def subtract(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a - b."""
    return elementwise(arithmetic.Subtract(), a=a, b=b)


@operator
def multiply(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a × b. For bools, that is the logical and."""
    return elementwise(arithmetic.Multiply(), a=a, b=b)


@operator
def divide(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a / b, which is a float even for integers."""
    return elementwise(arithmetic.Divide(), a=a, b=b)


@operator
def power(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a to the power b."""
    return elementwise(arithmetic.Power(), a=a, b=b)


@operator
def maximum(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return the larger of a and b, or NaN where either is NaN."""
    return elementwise(arithmetic.Maximum(), a=a, b=b)


@operator
def minimum(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return the smaller of a and b, or NaN where either is NaN."""
    return elementwise(arithmetic.Minimum(), a=a, b=b)


@operator
def equal(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a == b."""
    return elementwise(arithmetic.Equal(), a=a, b=b)


@operator
def not_equal(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a != b."""
    return elementwise(arithmetic.NotEqual(), a=a, b=b)


@operator
def less(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a < b."""
    return elementwise(arithmetic.Less(), a=a, b=b)


@operator
def less_equal(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a <= b."""
    return elementwise(arithmetic.LessEqual(), a=a, b=b)


@operator
def greater(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a > b."""
    return elementwise(arithmetic.Greater(), a=a, b=b)


@operator
def greater_equal(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a >= b."""
    return elementwise(arithmetic.GreaterEqual(), a=a, b=b)


@operator
def where(condition: Operand, a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return a where the condition holds, and b elsewhere."""
    return elementwise(arithmetic.Where(), condition=condition, a=a, b=b)


@operator
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None, *, out: Out = None) -> Any:
    """Limit x to at least `min`, and then to at most `max`. Either bound may be left out."""
    if min is None and max is None:
        raise ArgumentError("clip needs min, max or both.")
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not None}
    return elementwise(arithmetic.Clip(min is not None, max is not None), x=x, **bounds)


@operator
def cast(x: Operand, dtype: DTypeLike, *, out: Out = None) -> Any:
    """Convert x to another dtype.

    A float that becomes an integer loses its fraction and saturates, and NaN becomes 0.
    """
    return elementwise(Cast(parse_dtype("cast", dtype)), x=x)


@operator
def negative(x: Operand, *, out: Out = None) -> Any:
    """Return -x."""
    return elementwise(arithmetic.Negative(), x=x)


@operator
def abs(x: Operand, *, out: Out = None) -> Any:
    """Return the absolute value of x."""
    return elementwise(arithmetic.Abs(), x=x)


@operator
def sign(x: Operand, *, out: Out = None) -> Any:
    """Return the sign of x as -1, 0 or 1. NaN stays NaN."""
    return elementwise(arithmetic.Sign(), x=x)


@operator
def round(x: Operand, *, out: Out = None) -> Any:
    """Round x to the nearest whole number, or on a tie to the even one."""
    return elementwise(arithmetic.Round(), x=x)


@operator
def floor(x: Operand, *, out: Out = None) -> Any:
    """Round x down to a whole number."""
    return elementwise(arithmetic.Round("floor"), x=x)


@operator
def ceil(x: Operand, *, out: Out = None) -> Any:
    """Round x up to a whole number."""
    return elementwise(arithmetic.Round("ceil"), x=x)


@operator
def sqrt(x: Operand, *, out: Out = None) -> Any:
    """Return the square root of x."""
    return elementwise(arithmetic.Sqrt(), x=x)


@operator
def exp(x: Operand, *, out: Out = None) -> Any:
    """Return e to the power x."""
    return elementwise(arithmetic.Exp(), x=x)


@operator
def log(x: Operand, *, out: Out = None) -> Any:
    """Return the natural logarithm of x."""
    return elementwise(arithmetic.Log(), x=x)


@operator
def erf(x: Operand, *, out: Out = None) -> Any:
    """Return the error function of x."""
    return elementwise(arithmetic.Erf(), x=x)


@operator
def relu(x: Operand, *, out: Out = None) -> Any:
    """Return max(x, 0)."""
    return elementwise(activation.Relu(), x=x)


@operator
def sigmoid(x: Operand, *, out: Out = None) -> Any:
    """Return 1 / (1 + exp(-x))."""
    return elementwise(activation.Sigmoid(), x=x)


@operator
def tanh(x: Operand, *, out: Out = None) -> Any:
    """Return the hyperbolic tangent of x."""
    return elementwise(activation.Tanh(), x=x)


@operator
def softplus(x: Operand, *, out: Out = None) -> Any:
    """Return log(1 + exp(x))."""
    return elementwise(activation.Softplus(), x=x)


@operator
def silu(x: Operand, *, out: Out = None) -> Any:
    """Return x × sigmoid(x), which is also called swish."""
    return elementwise(activation.Silu(), x=x)


@operator
def mish(x: Operand, *, out: Out = None) -> Any:
    """Return x × tanh(softplus(x))."""
    return elementwise(activation.Mish(), x=x)


@operator
def leaky_relu(x: Operand, negative_slope: float = 0.01, *, out: Out = None) -> Any:
    """Return x, or negative_slope × x where x is negative."""
    return elementwise(activation.LeakyRelu(finite_number("leaky_relu", "negative_slope", negative_slope)), x=x)


@operator
def prelu(x: Operand, weight: Operand, *, layout: str = "channels_first", out: Out = None) -> Any:
    """Return x, or weight × x where x is negative. weight is one value, or one for each channel."""
    return build(activation.Prelu(is_channels_last("prelu", layout)), x=x, weight=weight)


@operator
def elu(x: Operand, alpha: float = 1.0, *, out: Out = None) -> Any:
    """Return x, or alpha × (exp(x) - 1) where x is negative."""
    return elementwise(activation.Elu(finite_number("elu", "alpha", alpha)), x=x)


@operator
def gelu(x: Operand, approximate: str = "none", *, out: Out = None) -> Any:
    """Return x × Φ(x), where Φ is the standard normal cumulative distribution function.

    `approximate="tanh"` gives the usual approximation instead.
    """
    return elementwise(activation.Gelu(one_of("gelu", "approximate", approximate, ("none", "tanh")) == "tanh"), x=x)

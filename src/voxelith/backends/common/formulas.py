"""What each elementwise op does to vectors."""

from typing import Any

import numpy as np

from voxelith.backends.common import functions as f
from voxelith.backends.common.expressions import X
from voxelith.ops import activation, arithmetic
from voxelith.ops.activation import Activation
from voxelith.ops.elementwise import Cast, Elementwise
from voxelith.ops.fused import MultiplyAdd
from voxelith.shapes.dtypes import BOOL


def evaluate(op: Elementwise, *operands: X) -> X:
    """Apply an elementwise op to operands that have its `operand_dtypes`."""
    x, y = (*operands, *operands)[:2]
    match op:
        case Activation():
            return activate(op, x)
        case activation.GeluSlope():
            return f.gelu_slope(x)
        case Cast():
            return x.astype(op.dtype)
        case arithmetic.Add():
            return x + y
        case arithmetic.Subtract():
            return x - y
        case arithmetic.Multiply():
            return x * y
        case MultiplyAdd():
            return x.fma(y, operands[2])
        case arithmetic.Divide():
            return x / y
        case arithmetic.Quotient():
            return _quotient(x, y, op.floors)
        case arithmetic.Power():
            return f.power(x, y) if x.is_float else _integer_power(x, y)
        case arithmetic.Maximum():
            return maximum(x, y)
        case arithmetic.Minimum():
            return minimum(x, y)
        case arithmetic.Clip():
            x = maximum(x, y) if op.has_min else x
            return minimum(x, operands[-1]) if op.has_max else x
        case arithmetic.Where():
            return operands[2].where(x.equals(0), y)
        case arithmetic.Negative():
            return -x
        case arithmetic.Abs():
            return x.abs()
        case arithmetic.Sign():
            return x.full(1).where(x > 0, x.full(-1).where(x < 0, x))
        case arithmetic.Round() if x.is_float:
            return f.rint(x) if op.to == "nearest" else f.floor(x) if op.to == "floor" else -f.floor(-x)
        case arithmetic.Round():
            return x
        case arithmetic.Sqrt():
            return x.sqrt()
        case arithmetic.Exp():
            return f.exp(x)
        case arithmetic.Log():
            return f.log(x)
        case arithmetic.Erf():
            return f.erf(x)
        case arithmetic.Equal():
            return as_bool(x.equals(y))
        case arithmetic.NotEqual():
            return as_bool(~x.equals(y))
        case arithmetic.Less():
            return as_bool(x < y)
        case arithmetic.LessEqual():
            return as_bool(x <= y)
        case arithmetic.Greater():
            return as_bool(x > y)
        case arithmetic.GreaterEqual():
            return as_bool(x >= y)
    raise NotImplementedError(f"there is no formula for {op.name}")


def activate(op: Activation | None, x: X) -> X:
    match op:
        case None:
            return x
        case activation.Relu():
            return x.at_least(0)
        case activation.LeakyRelu(negative_slope) if 2**-126 < negative_slope < 1:
            # This maximum is one instruction. A slope that is flushed to zero would make it wrong at minus infinity.
            scaled = x * negative_slope
            return scaled.where(scaled > x, x)
        case activation.LeakyRelu(negative_slope):
            return (x * negative_slope).where(x < 0, x)
        case activation.Elu(alpha):
            return (f.expm1_of_negative(x) * alpha).where(x < 0, x)
        case activation.Sigmoid():
            return _sigmoid(x)
        case activation.Tanh():
            rest = f.expm1_of_negative(x.abs() * -2)
            return (rest / (rest + 2)).with_sign_of(x)
        case activation.Softplus():
            return x.at_least(0) + f.log1p_of_fraction(f.exp_of_negative(-x.abs()))
        case activation.Silu():
            return _gated(x, _sigmoid(x))
        case activation.Mish():
            # tanh(ln(1 + e^x)) = (e^2x + 2 e^x) / (e^2x + 2 e^x + 2), written in whichever of e^x and e^-x is small.
            small = f.exp_of_negative(-x.abs())
            top = (small * (small + 2)).where(x < 0, small.fma(2, 1))
            return _gated(x, top / (top + x.full(2).where(x < 0, small * small * 2)))
        case activation.Gelu(approximate=True):
            return _gated(x, _sigmoid((x * x).fma(activation.GELU_CUBIC, activation.GELU_LINEAR) * x))
        case activation.Gelu():
            return f.gelu(x)
    raise NotImplementedError(f"there is no formula for {op.name}")


def maximum(a: X, b: X) -> X:
    return b.where(b.is_nan(), a.at_least(b))


def minimum(a: X, b: X) -> X:
    return b.where(b.is_nan(), a.at_most(b))


def as_bool(condition: Any) -> Any:
    return condition.k.vector(1, BOOL).where(condition, 0)


def _sigmoid(x: X) -> X:
    small = f.exp_of_negative(-x.abs())
    return small.where(x < 0, 1) / (small + 1)


def _gated(x: X, gate: X) -> X:
    return x.at_least(float(np.finfo(x.dtype).min)) * gate  # Minus infinity times a gate of 0 must give 0.


def _quotient(a: X, b: X, floors: bool) -> X:
    """Return the integer quotient, or 0 where b is 0. The magnitudes are divided, which cannot overflow."""
    magnitude = a.abs() // b.full(1).where(b.equals(0), b.abs())
    is_negative = (a ^ b) < 0
    quotient = (-magnitude).where(is_negative, magnitude)
    if floors:
        quotient = (quotient - 1).where(is_negative & ~(quotient * b).equals(a), quotient)
    return quotient.where(~b.equals(0), 0)


def _integer_power(base: X, exponent: X) -> X:
    result = f.whole_power(base, (exponent & 1).where(exponent < 0, exponent), 8 * base.dtype.itemsize)
    return result.where((exponent >= 0) | base.abs().equals(1), 0)

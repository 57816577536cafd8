"""Functions of each lane of a vector. All pass NaN through."""

import math

import numpy as np

from voxelith.cpu.builder import Vector
from voxelith.ops import Activation, Elu, LeakyRelu, Relu, Sigmoid

# ln 2 in two parts, the first so short that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440054690582767e-4


def activate(activation: Activation | None, x: Vector) -> Vector:
    match activation:
        case None:
            return x
        case Relu():
            return (x < 0).select(x.k.vector(0), x)
        case LeakyRelu(negative_slope):
            return (x < 0).select(x * negative_slope, x)
        case Elu(alpha):
            power, rest = _exp_parts(x)
            return (x < 0).select(power.fma(rest, power - 1) * alpha, x)
        case Sigmoid():
            small = exp_of_negative((x < 0).select(x, x * -1))
            return (x < 0).select(small, x.k.vector(1)) / (small + 1)
    raise NotImplementedError(activation)


def exp_of_negative(x: Vector) -> Vector:
    power, rest = _exp_parts(x)
    return power.fma(rest, power)


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """2^n and e^r - 1, where x = n ln 2 + r is not positive and |r| <= ln(2) / 2. Below the normal floats, 2^n is 0."""
    k, info = x.k, np.finfo(x.k.dtype)
    bias = info.maxexp - 1
    lowest = -bias * math.log(2)
    x = (x < lowest).select(k.vector(lowest), x)
    # Adding 2^mantissa rounds to a whole number and leaves it in the low bits, from where a shift makes it an exponent.
    rounder = 2.0**info.nmant + bias
    biased = x.fma(1 / math.log(2), rounder)
    n = biased - rounder
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    degree = 7 if k.dtype == np.float32 else 13  # The first term left out is below half a unit in the last place.
    series = k.vector(1 / math.factorial(degree))
    for order in range(degree - 1, 1, -1):
        series = series.fma(r, 1 / math.factorial(order))
    return biased.shift_bits_left(info.nmant), series.fma(r * r, r)

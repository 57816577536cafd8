"""Elementary functions, to within a few units in the last place, and conversions."""

import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal, localcontext
from functools import cache

import numpy as np

from voxelith.backends.common.expressions import X
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, INT32, DType, extremes

# ln 2 in two parts, the first so short that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440054690582767e-4
_MULTIPLIED_POWERS = 64

# Minimax fits for float32, each within 0.8 units in the last place. The first is 2^r for |r| <= 1/2. The others are the
# top and the bottom of e^(a²/2) Φ(-a) from 0 to `_LAST_TAIL`, whose error may grow like 1 + a²/4, as that of a² does.
_EXP2 = 1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151292, 0.00132647274
_TAIL_TOP = 0.5, 0.343761086, 0.10914867, 0.0146092985
_TAIL_BOTTOM = 1, 1.48540336, 0.903516993, 0.2732226, 0.0366311964
_LAST_TAIL = 13.27  # Here e^(-a²/2) is 2^-127, which comes out as 0.
_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)  # φ(0)


def polynomial(x: X, coefficients: Sequence[float]) -> X:
    """Evaluate a polynomial whose constant term comes first, by Horner's rule.

    A long one is split into its even and odd terms, which the processor can evaluate side by side.
    """
    if len(coefficients) > 5:
        return polynomial(x * x, coefficients[1::2]).fma(x, polynomial(x * x, coefficients[::2]))
    total = x.full(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def rint(x: X) -> X:
    """Round to the nearest whole number, by adding 2^mantissa, which leaves no room for a fraction."""
    whole = 2.0 ** np.finfo(x.dtype).nmant
    return (x.abs() + whole - whole).with_sign_of(x).where(x.abs() < whole, x)


def floor(x: X) -> X:
    nearest = rint(x)
    return (nearest - 1).where(nearest > x, nearest)


def saturated(x: X, dtype: DType, truncate: Callable[[X, DType], X]) -> X:
    """Convert floats to integers with saturation, and NaN to 0. `truncate` sees only values that fit."""
    lowest, highest = extremes(dtype)
    fits = x < float(highest + 1)
    return truncate(x.where(fits, 0).at_least(lowest), dtype).where(fits | x.is_nan(), highest)


def narrowed_for_half(x: X) -> X:
    """Convert to float32 by rounding to odd: towards zero, with the last bit set if anything was lost.

    Rounding the result to a 16-bit float then gives the same as rounding x to it directly.
    """
    if np.can_cast(x.dtype, FLOAT32):
        return x.astype(FLOAT32)
    x = x.astype(FLOAT64)
    nearest = x.astype(FLOAT32)
    back, bits = nearest.astype(FLOAT64), nearest.bits()
    truncated = (bits - 1).where(back.abs() > x.abs(), bits)
    return truncated.where(back.equals(x), truncated | 1).bits(FLOAT32)


def _reduce(x: X) -> tuple[X, X]:
    """Return n and e^r - 1, where x = n ln 2 + r and |r| <= ln(2) / 2. n is in the low bits of an integer."""
    rounder = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted = x.fma(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    degree = 7 if x.dtype == FLOAT32 else 13  # The first term left out is below half a unit in the last place.
    return shifted.bits(), polynomial(r, [1 / math.factorial(order) for order in range(2, degree + 1)]).fma(r * r, r)


def _power_of_two(n: X, like: X) -> X:
    info = np.finfo(like.dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).bits(like.dtype)


def _negative_parts(x: X) -> tuple[X, X]:
    """Return 2^n and e^r - 1, where x = n ln 2 + r is not positive. Below the normal floats, 2^n is 0."""
    n, rest = _reduce(x.at_least((1 - np.finfo(x.dtype).maxexp) * math.log(2)))
    return _power_of_two(n, x), rest


def exp_of_negative(x: X) -> X:
    power, rest = _negative_parts(x)
    return power.fma(rest, power)


def expm1_of_negative(x: X) -> X:
    power, rest = _negative_parts(x)
    return power.fma(rest, power - 1)


def _exp2_of_product(x: X, factor: float, shift: int = 0) -> X:
    """Return 2^(factor x + shift) = 2^n 2^r in float32. The exponent must be from -127 to 0, and n = -127 gives 0."""
    rounder = 1.5 * 2.0**23 + 127 + shift  # Adding it leaves n, with an exponent's bias, in the low bits.
    shifted = x.fma(factor, rounder)
    r = x.fma(factor, rounder - shifted)
    return polynomial(r, _EXP2[1:]).fma(r, _EXP2[0]) * (shifted.bits() << 23).bits(FLOAT32)


def quick_exp_of_negative(x: X, shift: int = 0) -> X:
    """Return 2^shift e^x in float32, in few operations. Each 9 of x adds a unit in the last place to its error."""
    return _exp2_of_product(x.at_least((-127 - shift) * math.log(2)), 1 / math.log(2), shift)


def exp(x: X) -> X:
    """Return e^x = 2^n e^r. 2^n is applied as two factors, so the result overflows and underflows where it should."""
    limit = 1.25 * np.finfo(x.dtype).maxexp * math.log(2)
    n, rest = _reduce(x.at_least(-limit).at_most(limit))
    half = _power_of_two(n >> 1, x)
    return half.fma(rest, half) * _power_of_two(n - (n >> 1), x)


def _log_ratio(s: X, largest: float) -> X:
    """Return ln((1 + s) / (1 - s)) = 2 (s + s³/3 + s⁵/5 + ...), for |s| up to `largest`."""
    terms = math.ceil(math.log(np.finfo(s.dtype).eps) / math.log(largest**2))
    return (polynomial(s * s, [2 / (2 * i + 3) for i in range(terms - 1)]) * (s * s)).fma(s, s + s)


def log(x: X) -> X:
    """Return ln x = n ln 2 + ln m, where x = 2^n m and m is within a factor √2 of 1."""
    info = np.finfo(x.dtype)
    is_normal = x >= float(info.tiny)
    bits = x.where(is_normal, x * 2.0**info.nmant).bits()
    n = (bits - x.full(math.sqrt(0.5)).bits()) >> info.nmant
    m = (bits - (n << info.nmant)).bits(x.dtype)
    exponent = n.where(is_normal, n - info.nmant).astype(INT32).astype(x.dtype)
    result = exponent.fma(_LN2_HIGH, exponent.fma(_LN2_LOW, _log_ratio((m - 1) / (m + 1), 3 - 2 * math.sqrt(2))))
    return result.where(x < math.inf, x).where(x > 0, x.full(-math.inf).where(x.equals(0), math.nan))


def log1p_of_fraction(x: X) -> X:
    """Return ln(1 + x) for x from 0 to 1."""
    return _log_ratio(x / (x + 2), 1 / 3)


def whole_power(base: X, exponent: X, bits: int) -> X:
    """Return a power by repeated squaring. The exponent must not be negative, and must fit in so many bits."""

    def step(result: X, square: X, left: X) -> list[X]:
        return [(result * square).where((left & 1).equals(1), result), square * square, left >> 1]

    return base.k.repeat(bits, step, base.full(1), base, exponent)[0]


def power(base: X, exponent: X) -> X:
    """Return what C's pow does. It works in float64, because the exponent multiplies the logarithm's error."""
    a, b = base.astype(FLOAT64), exponent.astype(FLOAT64)
    is_whole = rint(b).equals(b)
    size = exp(b * log(a.abs()))
    if base.dtype == FLOAT64:  # Small whole powers should be exact where they can be.
        product = whole_power(a.abs(), b.abs().astype(INT32), _MULTIPLIED_POWERS.bit_length() - 1)
        exact = is_whole & (b.abs() < _MULTIPLIED_POWERS) & (product < math.inf) & (product > 1e-300)
        size = product.where(b > 0, 1 / product).where(exact, size)
    size = size.where(~(a.abs().equals(1) & ~b.is_nan() | a.equals(1) | b.equals(0)), 1)
    signed = size.with_sign_of(a).where(is_whole & ~rint(b * 0.5).equals(b * 0.5), size)
    return signed.where(is_whole | ~((a < 0) & (a > -math.inf)), math.nan).astype(base.dtype)


def fixed_power(x: X, exponent: float) -> X:
    if exponent == 0.5:
        return x.sqrt()
    if exponent in (1, 2, 3, 4):
        return x if exponent == 1 else fixed_power(x, exponent - 1) * x
    if 4 < exponent <= _MULTIPLIED_POWERS and exponent % 1 == 0:
        half = fixed_power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half
    return power(x.astype(FLOAT64), x.k.vector(exponent, FLOAT64)).astype(x.dtype)


def norm_of_two(a: X, b: X, p: float, signed: bool) -> X:
    """Return (a^p + b^p)^(1/p) of float64 operands, for p above 1, with no overflow or underflow on the way.

    The operands may be negative only if `signed`, and p is then odd.
    """
    is_first = a.abs() > b.abs() if signed else a > b
    large, small = a.where(is_first, b), b.where(is_first, a)
    if p == 2:  # Powers of two rescale exactly, and spare a division.
        is_huge, is_tiny = large > 2.0**500, large < 2.0**-500
        down, up = large.full(2.0**-600), large.full(2.0**600)
        factor, inverse = down.where(is_huge, up.where(is_tiny, 1)), up.where(is_huge, down.where(is_tiny, 1))
        return (a * factor).fma(a * factor, (b * factor) * (b * factor)).sqrt() * inverse
    is_tie = small.abs().equals(large.abs())  # Two zeros or two infinities have no ratio.
    ratio = large.full(1).where(small.equals(large), -1).where(is_tie, small / large)
    if p % 1 == 0 and p <= _MULTIPLIED_POWERS:
        term = fixed_power(ratio, p)
    else:
        term = exp_of_negative(log(ratio.abs()) * p).with_sign_of(ratio)
    return large * exp(log(term + 1) / p)


def gelu(x: X) -> X:
    """Return x Φ(x) = max(x, 0) - |x| Φ(-|x|)."""
    if x.dtype != FLOAT32:
        a = x.abs().at_most(float(np.finfo(x.dtype).max))
        return x.at_least(0) - a * (erfc_of_positive(a * math.sqrt(0.5)) * 0.5)
    a = x.abs().at_most(_LAST_TAIL)
    ratio = polynomial(a, _TAIL_TOP) * a / polynomial(a, _TAIL_BOTTOM)
    return (-ratio).fma(_exp2_of_product(a * a, -0.5 / math.log(2)), x.at_least(0))


def gelu_slope(x: X) -> X:
    """Return Φ(x) + x φ(x). Its values at x and -x add up to 1."""
    if x.dtype != FLOAT32:
        a = x.abs().at_most(math.sqrt(np.finfo(x.dtype).max) / 2)
        tail = erfc_of_positive(a * math.sqrt(0.5)) * 0.5 - a * exp_of_negative(a * a * -0.5) * _PEAK_DENSITY
    else:
        a = x.abs().at_most(_LAST_TAIL)
        ratio = polynomial(a, _TAIL_TOP) / polynomial(a, _TAIL_BOTTOM)
        tail = a.fma(-_PEAK_DENSITY, ratio) * _exp2_of_product(a * a, -0.5 / math.log(2))
    return tail.where(x < 0, 1 - tail)


def coarse_gelu(x: X) -> X:
    """Return `gelu` to within 4e-5, in half the operations. Φ(-a) is the sixteenth power of a fitted quartic."""
    a = x.abs().at_most(6)
    tail = polynomial(a, (0.95759964, -0.047656533, -0.018228251, -0.00081876591, 0.00041164577))
    for _ in range(4):
        tail = tail * tail
    return (-a).fma(tail, x.at_least(0))


def erfc_of_positive(x: X) -> X:
    """Return erfc(x) for x ≥ 0, as e^(-x²) times a factor that falls like 1 / x and is smooth in t = 3 / (3 + x)."""
    t = 3 / (x + 3)
    return exp_of_negative(-(x * x)) * t * polynomial(t.fma(2, -1), _erfc_factor(9 if x.dtype == FLOAT32 else 22))


@cache
def _erfc_factor(degree: int) -> list[float]:
    """Return the polynomial in u = 2 t - 1 that interpolates e^(x²) erfc(x) / t at Chebyshev's nodes.

    It is found by Newton's divided differences, and its constant term comes first.
    """
    with localcontext(Context(prec=50)):
        nodes = [Decimal(round(math.cos(math.pi * (i + 0.5) / (degree + 1)), 6)) for i in range(degree + 1)]
        table = [_scaled_erfc(6 / (u + 1) - 3) * 2 / (u + 1) for u in nodes]
        for order in range(1, degree + 1):
            table[order:] = [
                (table[i] - table[i - 1]) / (nodes[i] - nodes[i - order]) for i in range(order, degree + 1)
            ]
        powers: list[Decimal] = []
        for node, difference in zip(nodes[::-1], table[::-1], strict=True):
            powers = [a - node * b for a, b in zip([difference, *powers], [*powers, Decimal(0)], strict=True)]
    return list(map(float, powers))


def _scaled_erfc(x: Decimal) -> Decimal:
    """Return e^(x²) erfc(x), by its series or by Laplace's continued fraction."""
    root_pi = (Decimal(math.pi) + Decimal(math.sin(math.pi))).sqrt()  # The sine is what math.pi lacks of π.
    tail = x
    for n in range(300, 0, -1):
        tail = x + tail * 2 * x * x / (2 * n + 1) if x < 3 else x + n / (2 * tail)
    return (x * x).exp() - 2 * tail / root_pi if x < 3 else 1 / (tail * root_pi)


def erf(x: X) -> X:
    """Return erf(x), from its series near 0, where 1 - erfc(x) cancels."""
    orders = range(7 if x.dtype == FLOAT32 else 14)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in orders]
    return (polynomial(x * x, series) * x).where(x.abs() < 0.6, (1 - erfc_of_positive(x.abs())).with_sign_of(x))

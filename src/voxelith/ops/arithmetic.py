"""Arithmetic, comparisons and choices, element by element. Integers wrap round; NaN passes through."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from voxelith.errors import DTypeError
from voxelith.ir import Gradients, Value, register
from voxelith.ops.elementwise import Elementwise
from voxelith.shapes import Dim, Solver
from voxelith.shapes.dtypes import BOOL, FLOAT64, INT64, Array, DType, Number, arithmetic, is_float, promote

_Choice = TypeVar("_Choice")


def _choose(condition: bool | None, a: _Choice, b: _Choice) -> _Choice | None:
    return None if condition is None else a if condition else b


@register
class Add(Elementwise):
    name = "add"

    def function(self, a: Array, b: Array) -> Any:
        return a + b

    def partials(self, dy: Value, y: Value, a: Any, b: Any) -> Gradients:
        return dy, dy

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> Dim:
        return a + b


@register
class Subtract(Elementwise):
    name = "subtract"
    domain = "numbers"

    def function(self, a: Array, b: Array) -> Any:
        return a - b

    def partials(self, dy: Value, y: Value, a: Any, b: Any) -> Gradients:
        return dy, -dy

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> Dim:
        return a - b


@register
class Multiply(Elementwise):
    name = "multiply"

    def function(self, a: Array, b: Array) -> Any:
        return a * b

    def partials(self, dy: Value, y: Value, a: Any, b: Any) -> Gradients:
        return dy * b, dy * a

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> Dim | None:
        return s.product([a, b])


@register
class Divide(Elementwise):
    name = "divide"
    domain = "floats"

    def function(self, a: Array, b: Array) -> Any:
        return a / b

    def partials(self, dy: Value, y: Value, a: Any, b: Any) -> Gradients:
        return dy / b, -dy * (a / b) / b


@register
class Quotient(Elementwise):
    """Integer division, rounded towards zero or, if it `floors`, down. Dividing by zero gives zero."""

    name = "quotient"
    domain = "numbers"

    floors: bool = False

    def function(self, a: Array, b: Array) -> Any:
        with np.errstate(all="ignore"):
            return a // b if self.floors else (a - np.fmod(a, b)) // b

    def operand_dtypes(self, given: Sequence[DType | Number]) -> list[DType]:
        if is_float(promote(given)):
            raise DTypeError("it takes integers, not floats.")
        return super().operand_dtypes(given)

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> Dim | None:
        if (divisor := s.known(b) or 0) <= 0:
            return None
        return a // divisor if self.floors else _choose(s.holds(a), a // divisor, -(-a // divisor))


@register
class Power(Elementwise):
    """a to the power b. A negative power of an integer loses its fraction."""

    name = "power"
    domain = "numbers"

    def function(self, a: Array, b: Array) -> Any:
        if is_float(a.dtype):
            return a**b
        return np.where(b < 0, np.where(np.abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))

    def partials(self, dy: Value, y: Value, a: Any, b: Any) -> Gradients:
        by_a = by_b = None
        if isinstance(a, Value):
            slope = dy * b * Power()(a, b - 1.0)
            by_a = where(Equal()(b, 0), 0, slope) if isinstance(b, Value) else slope if b else None
        if isinstance(b, Value):
            if isinstance(a, Value):
                by_b = where(Equal()(a, 0) * (b >= 0), 0, dy * y * Log()(a))
            elif a:
                by_b = dy * y * (math.log(a) if a > 0 else math.nan)
        return by_a, by_b


@register
class Maximum(Elementwise):
    """The larger of a and b. In a tie they share the gradient equally."""

    name = "maximum"

    def function(self, a: Array, b: Array) -> Any:
        return np.maximum(a, b)

    def partials(self, dy: Value, y: Value, a: Any, b: Any) -> Gradients:
        share = where(Equal()(a, b), dy / 2, dy)
        return where(a < b, 0, share), where(a > b, 0, share)

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> Dim | None:
        return _choose(s.holds(a - b), a, b)


@register
class Minimum(Elementwise):
    name = "minimum"

    def function(self, a: Array, b: Array) -> Any:
        return np.minimum(a, b)

    def partials(self, dy: Value, y: Value, a: Any, b: Any) -> Gradients:
        share = where(Equal()(a, b), dy / 2, dy)
        return where(a > b, 0, share), where(a < b, 0, share)

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> Dim | None:
        return _choose(s.holds(b - a), a, b)


@register
class Negative(Elementwise):
    name = "negative"
    domain = "numbers"

    def function(self, x: Array) -> Any:
        return -x

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (-dy,)

    def on_dims(self, s: Solver, x: Dim) -> Dim:
        return -x


@register
class Abs(Elementwise):
    name = "abs"

    def function(self, x: Array) -> Any:
        return np.abs(x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (dy * Sign()(x),)

    def on_dims(self, s: Solver, x: Dim) -> Dim | None:
        return _choose(s.holds(x), x, -x)


@register
class Sign(Elementwise):
    name = "sign"
    domain = "numbers"

    def function(self, x: Array) -> Any:
        return np.sign(x)

    def on_dims(self, s: Solver, x: Dim) -> Any:
        return _choose(s.holds(x - 1), 1, _choose(s.holds(x), 0, -1))


@register
class Round(Elementwise):
    """Rounds to the nearest whole number (the even one on a tie), or down, or up."""

    name = "round"

    to: str = "nearest"

    def function(self, x: Array) -> Any:
        return {"nearest": np.rint, "floor": np.floor, "ceil": np.ceil}[self.to](x) if is_float(x.dtype) else x

    def on_dims(self, s: Solver, x: Dim) -> Dim:
        return x


@register
class Sqrt(Elementwise):
    name = "sqrt"
    domain = "floats"

    def function(self, x: Array) -> Any:
        return np.sqrt(x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (dy / (2 * y),)


@register
class Exp(Elementwise):
    name = "exp"
    domain = "floats"

    def function(self, x: Array) -> Any:
        return np.exp(x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (dy * y,)


@register
class Log(Elementwise):
    name = "log"
    domain = "floats"

    def function(self, x: Array) -> Any:
        return np.log(x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (dy / x,)


@register
class Erf(Elementwise):
    name = "erf"
    domain = "floats"

    def function(self, x: Array) -> Any:
        return np.vectorize(math.erf, otypes=[float])(x)

    def partials(self, dy: Value, y: Value, x: Value) -> Gradients:
        return (dy * (2 / math.sqrt(math.pi)) * Exp()(-x * x),)


@register
class Clip(Elementwise):
    """Limits x to a range. The operands are x and the bounds that it has.

    The upper bound wins if the bounds cross. Where x equals a bound, x gets the gradient.
    """

    name = "clip"

    has_min: bool = True
    has_max: bool = True

    def function(self, x: Array, *bounds: Array) -> Any:
        return np.clip(x, bounds[0] if self.has_min else None, bounds[-1] if self.has_max else None)

    def partials(self, dy: Value, y: Value, x: Any, *bounds: Any) -> Gradients:
        shares: list[Value] = []
        if self.has_max:
            above = Less()(bounds[-1], x) if not self.has_min else Less()(bounds[-1], Maximum()(x, bounds[0]))
            dy, shares = where(above, 0, dy), [where(above, dy, 0)]
        if self.has_min:
            below = Less()(x, bounds[0])
            dy, shares = where(below, 0, dy), [where(below, dy, 0), *shares]
        return dy, *shares


@register
class Where(Elementwise):
    name = "where"

    def function(self, condition: Array, a: Array, b: Array) -> Any:
        return np.where(condition, a, b)

    def partials(self, dy: Value, y: Value, condition: Any, a: Any, b: Any) -> Gradients:
        return None, where(condition, dy, 0), where(condition, 0, dy)

    def on_sizes(self, s: Solver, *operands: Any) -> Any:
        return _choose(*operands)

    def operand_dtypes(self, given: Sequence[DType | Number]) -> list[DType]:
        if promote(given[:1]) != BOOL:
            raise DTypeError(f"the condition must be bool, not {given[0]}.")
        return [BOOL, *super().operand_dtypes(given[1:])]


where = Where()


class Comparison(Elementwise):
    """The base of comparisons, which are exact for an integer array and any number or float array, up to 2^53.

    But beside bools, or integers of up to 16 bits, a Python float is first rounded to float32, as in PyTorch.
    """

    def operand_dtypes(self, given: Sequence[DType | Number]) -> list[DType]:
        dtype, arrays = promote(given), [x for x in given if isinstance(x, np.dtype)]
        if is_float(dtype):
            if not all(is_float(x) or x.itemsize < 4 for x in arrays):
                return [FLOAT64] * 2
            # A number is rounded as the array's elements were, so that it equals those made from it.
            return [dtype if len(arrays) == 1 else arithmetic(dtype)] * 2
        return [INT64 if len(arrays) == 1 and dtype.itemsize < 8 else dtype] * 2

    def result_dtype(self, given: Sequence[DType | Number]) -> DType:
        return BOOL


@register
class Equal(Comparison):
    name = "equal"

    def function(self, a: Array, b: Array) -> Any:
        return a == b

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> bool | None:
        return s.is_equal(a, b)


@register
class NotEqual(Comparison):
    name = "not_equal"

    def function(self, a: Array, b: Array) -> Any:
        return a != b

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> Any:
        return _choose(s.is_equal(a, b), False, True)


@register
class Less(Comparison):
    name = "less"

    def function(self, a: Array, b: Array) -> Any:
        return a < b

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> bool | None:
        return s.holds(b - a - 1)


@register
class LessEqual(Comparison):
    name = "less_equal"

    def function(self, a: Array, b: Array) -> Any:
        return a <= b

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> bool | None:
        return s.holds(b - a)


@register
class Greater(Comparison):
    name = "greater"

    def function(self, a: Array, b: Array) -> Any:
        return a > b

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> bool | None:
        return s.holds(a - b - 1)


@register
class GreaterEqual(Comparison):
    name = "greater_equal"

    def function(self, a: Array, b: Array) -> Any:
        return a >= b

    def on_dims(self, s: Solver, a: Dim, b: Dim) -> bool | None:
        return s.holds(a - b)

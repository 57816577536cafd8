"""Ways to combine many elements into one, shared by reductions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from voxelith.backends.common.expressions import Builder, X
from voxelith.backends.common.formulas import maximum, minimum
from voxelith.backends.common.functions import fixed_power, norm_of_two
from voxelith.ir import Node
from voxelith.ops import reduce
from voxelith.ops.axis_maps import Sliding
from voxelith.ops.lp_norm import LpNorm, holds_powers
from voxelith.ops.resample import Maps, MaxResample, Resample, by_axis
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, INT32, INT64, DType, arithmetic, extremes, is_float

_LONGEST_NARROW_SUM = 2304


def position_dtype(elements: int) -> DType:
    return INT32 if elements <= _nowhere(INT32) else INT64


def _nowhere(dtype: DType) -> int:
    """Return the position that stands for no element. A real position can be added to it without overflow."""
    return 1 << 8 * dtype.itemsize - 2


@dataclass(frozen=True)
class Reducer:
    """A way to combine terms one by one. Their order changes only the rounding.

    A reducer's state is a value and, with `positions`, that value's position. Among equal values it takes the least
    position. "copy" is for a single term. A sum with a `power` is the root of a sum of powers, as in `ops.Resample`.
    Where no dtype holds those powers, a "norm" of that `order` gives the same more slowly: its state is the norm of the
    terms so far.
    """

    kind: Literal["sum", "product", "max", "min", "copy", "norm"]
    dtype: DType
    positions: DType | None = None
    power: float | None = None
    signed: bool = False
    order: float = 0

    def start(self, k: Builder[X]) -> Sequence[X]:
        lowest, highest = extremes(self.dtype)
        value = k.vector({"product": 1, "max": lowest, "min": highest}.get(self.kind, 0), self.dtype)
        return [value, k.vector(_nowhere(self.positions), self.positions)] if self.positions else [value]

    def as_term(self, x: X) -> X:
        x = x.astype(self.dtype)
        if self.kind == "norm":
            if not self.signed or self.order % 2 == 0:
                return x.abs()
            return x.full(math.nan).where(x < 0, x) if self.order % 1 else x  # Fractional powers of x < 0 are not real.
        return fixed_power(x if self.signed else x.abs(), self.power) if self.power else x

    def combine(self, old: Sequence[X], new: Sequence[X], weight: X | None = None) -> Sequence[X]:
        if self.positions:
            (a, here), (b, there) = old, new
            ahead, level = (b > a, b >= a) if self.kind == "max" else (b < a, b <= a)
            return choose((level | b.is_nan()) & ((there < here) | ahead | b.is_nan() & ~a.is_nan()), new, old)
        match self.kind:
            case "sum":
                return [a + b if weight is None else b.fma(weight, a) for a, b in zip(old, new, strict=True)]
            case "product":
                return [old[0] * new[0]]
            case "norm":
                return [norm_of_two(old[0], new[0], self.order, self.signed and self.order % 2 == 1)]
            case "copy":
                return new
        return [(maximum if self.kind == "max" else minimum)(old[0], new[0])]

    def finish(self, state: Sequence[X]) -> Sequence[X]:
        if self.positions:
            return [state[0], state[1].where(state[1] < _nowhere(self.positions), -1)]
        if not self.power:
            return state
        (total,) = state
        if self.signed and self.power % 2 == 1:
            return [fixed_power(total.abs(), 1 / self.power).with_sign_of(total)]
        return [fixed_power(total, 1 / self.power)]


SUM = Reducer("sum", FLOAT64)


class AxisReduction(NamedTuple):
    """A reduction along whole axes, and what its result is divided by."""

    reducer: Reducer
    axes: Sequence[int]
    divisor: int


def choose(mask: Any, new: Sequence[X], old: Sequence[X]) -> Sequence[X]:
    return [b.where(mask, a) for a, b in zip(old, new, strict=True)]


def total_dtype(result: DType) -> DType:
    return FLOAT64 if is_float(result) else result


def _lp_reducer(elements: DType, total: DType, p: float, signed: bool) -> Reducer:
    """Return the quickest reducer for Lp pooling that cannot overflow or underflow, in `total` or else in float64."""
    is_plain_sum = p == 1 and not signed  # No partial sum exceeds the result.
    if is_plain_sum or (p in (1, 2, 3) and holds_powers(total, elements, p)):
        return Reducer("sum", total, power=p, signed=signed)
    if holds_powers(FLOAT64, elements, p):
        return Reducer("sum", FLOAT64, power=p, signed=signed)
    return Reducer("norm", FLOAT64, order=p, signed=signed)


def axis_reduction(op: reduce.Reduction, node: Node) -> AxisReduction:
    (x,), (y,) = node.inputs, node.outputs
    axes = op.reduced(len(x.shape))
    if isinstance(op, reduce.Extreme | reduce.ArgExtreme):
        positions = position_dtype(op.count(x)) if isinstance(op, reduce.ArgExtreme) else None
        return AxisReduction(Reducer("max" if op.largest else "min", arithmetic(x.dtype), positions), axes, 1)
    if isinstance(op, LpNorm):
        return AxisReduction(replace(SUM, power=op.p, signed=op.signed), axes, 1)
    reducer = Reducer("product" if isinstance(op, reduce.Product) else "sum", total_dtype(y.dtype))
    return AxisReduction(reducer, axes, op.count(x) if isinstance(op, reduce.Mean) else 1)


def window_reducer(op: Resample | MaxResample, x: Tensor, locates: bool) -> Reducer:
    if isinstance(op, MaxResample):
        return Reducer("max", arithmetic(x.dtype), position_dtype(math.prod(x.shape[2:])) if locates else None)
    if all(along.selects for along in op.maps if along) and not op.power:
        return Reducer("copy", arithmetic(op.dtype))
    is_long = math.prod(along.most_terms for along in op.maps if along) > _LONGEST_NARROW_SUM
    total = total_dtype(op.dtype) if is_long else arithmetic(op.dtype)
    return _lp_reducer(x.dtype, total, op.power, op.signed) if op.power else Reducer("sum", total)


def as_reduction(reducer: Reducer, maps: Maps) -> AxisReduction | None:
    """Return the reduction that resampling amounts to if one window takes all of each mapped axis, or else None.

    A "norm" never becomes a reduction, because a GPU cannot combine it across lanes.
    """
    mapped = by_axis(maps)
    if reducer.kind == "norm" or not mapped:
        return None
    if not all(isinstance(along, Sliding) and along.takes_all for along in mapped.values()):
        return None
    divisor = math.prod(m.inputs for m in mapped.values() if isinstance(m, Sliding) and m.counted)
    return AxisReduction(
        replace(reducer, dtype=total_dtype(reducer.dtype)) if reducer.kind == "sum" else reducer, list(mapped), divisor
    )

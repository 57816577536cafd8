"""Ways to combine many elements into one, shared by reductions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import starmap
from operator import and_
from typing import Literal, TypeAlias

from voxelith.cpu.builder import Builder, Condition, Variable, Vector
from voxelith.cpu.formulas import maximum, minimum
from voxelith.cpu.functions import fixed_power
from voxelith.shapes.dtypes import INT32, INT64, DType, extremes

# A value, and then, in a fold with `positions`, its position.
State: TypeAlias = Sequence[Vector]


def position_dtype(elements: int) -> DType:
    return INT32 if elements <= _nowhere(INT32) else INT64


def _nowhere(dtype: DType) -> int:
    """The position of no element. A real one can be added to it without overflow."""
    return 1 << 8 * dtype.itemsize - 2


@dataclass(frozen=True)
class Fold:
    """The order of its terms changes only the rounding: among equals, a fold with `positions` takes the least position.

    "copy" is for a single term. A sum with a `power` is the root of a sum of powers, as in `ops.Resample`.
    """

    kind: Literal["sum", "product", "max", "min", "copy"]
    dtype: DType
    positions: DType | None = None
    power: float | None = None
    signed: bool = False

    def start(self, k: Builder) -> State:
        lowest, highest = extremes(self.dtype)
        value = k.vector({"product": 1, "max": lowest, "min": highest}.get(self.kind, 0), self.dtype)
        return [value, k.vector(_nowhere(self.positions), self.positions)] if self.positions else [value]

    def lift(self, x: Vector) -> Vector:
        x = x.astype(self.dtype)
        return fixed_power(x if self.signed else abs(x), self.power) if self.power else x

    def combine(self, old: State, new: State, weight: Vector | None = None) -> State:
        if self.positions:
            (a, here), (b, there) = old, new
            ahead, level = (b > a, b >= a) if self.kind == "max" else (b < a, b <= a)
            return choose((level | b.is_nan()) & ((there < here) | ahead | b.is_nan() & ~a.is_nan()), new, old)
        match self.kind:
            case "sum":
                return [a + b if weight is None else b.fma(weight, a) for a, b in zip(old, new, strict=True)]
            case "product":
                return [old[0] * new[0]]
            case "copy":
                return new
        return [(maximum if self.kind == "max" else minimum)(old[0], new[0])]

    def of(self, terms: Sequence[State], weights: Sequence[Vector] = ()) -> State:
        """Of several terms at once, which takes fewer instructions than one by one."""
        if weights:
            first: State = [terms[0][0] * weights[0]]
            return reduce(
                lambda total, pair: self.combine(total, *pair), zip(terms[1:], weights[1:], strict=True), first
            )
        values = [term[0] for term in terms]
        if self.kind != "max" or self.positions or not values[0].is_float or len(terms) == 1:
            return reduce(self.combine, terms)
        pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
        return [reduce(Vector.at_least, values).where(reduce(and_, starmap(Vector.is_ordered_with, pairs)), math.nan)]

    def finish(self, state: State) -> State:
        if self.positions:
            return [state[0], state[1].where(state[1] < _nowhere(self.positions), -1)]
        if not self.power:
            return state
        (total,) = state
        if self.signed and self.power % 2 == 1:
            return [fixed_power(abs(total), 1 / self.power).with_sign_of(total)]
        return [fixed_power(total, 1 / self.power)]

    def across_lanes(self, state: State) -> State:
        """The fold of all lanes, in every lane."""
        lanes = state[0].k.lanes
        for bit in range(lanes.bit_length() - 1):
            partners = [lane ^ (lanes >> bit + 1) for lane in range(lanes)]
            state = self.combine(state, [x.shuffle(x, partners) for x in state])
        return state


def choose(mask: Condition | None, new: State, old: State) -> State:
    return [b.where(mask, a) for a, b in zip(old, new, strict=True)]


class Totals:
    """A fold in progress, in registers."""

    def __init__(self, k: Builder, fold: Fold) -> None:
        self._fold, self._variables = fold, list(map(Variable, fold.start(k)))

    @property
    def state(self) -> State:
        return [variable.value for variable in self._variables]

    def add(self, terms: State, weight: Vector | None = None, mask: Condition | None = None) -> None:
        new = choose(mask, self._fold.combine(self.state, terms, weight), self.state)
        for variable, value in zip(self._variables, new, strict=True):
            variable.value = value

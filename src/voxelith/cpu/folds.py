"""Ways to combine many elements into one, shared by reductions and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from voxelith.cpu.builder import Builder, Condition, Variable, Vector
from voxelith.cpu.formulas import maximum, minimum
from voxelith.cpu.functions import fixed_power
from voxelith.shapes.dtypes import INT64, DType, extremes

# A value, and then, in a fold that locates, its position.
State: TypeAlias = Sequence[Vector]

# The position of no element. It is so far from overflowing that a real one can be added to it.
NOWHERE = 2**61


@dataclass(frozen=True)
class Fold:
    """The order of its terms changes only the rounding: among equals, a fold that locates takes the least position.

    "copy" is for a single term. A sum with a `power` is the root of a sum of powers, as in `ops.Resample`.
    """

    kind: Literal["sum", "product", "max", "min", "copy"]
    dtype: DType
    locates: bool = False
    power: float | None = None
    signed: bool = False

    def start(self, k: Builder) -> State:
        lowest, highest = extremes(self.dtype)
        value = k.vector({"product": 1, "max": lowest, "min": highest}.get(self.kind, 0), self.dtype)
        return [value, k.vector(NOWHERE, INT64)] if self.locates else [value]

    def lift(self, x: Vector) -> Vector:
        x = x.astype(self.dtype)
        return fixed_power(x if self.signed else abs(x), self.power) if self.power else x

    def combine(self, old: State, new: State, weight: Vector | None = None) -> State:
        if self.locates:
            (a, here), (b, there) = old, new
            beats = (b > a if self.kind == "max" else b < a) | b.is_nan() & ~a.is_nan()
            wins = beats | (b.equals(a) | b.is_nan()) & (there < here)
            return choose(wins, new, old)
        match self.kind:
            case "sum":
                return [a + b if weight is None else b.fma(weight, a) for a, b in zip(old, new, strict=True)]
            case "product":
                return [old[0] * new[0]]
            case "copy":
                return new
        return [(maximum if self.kind == "max" else minimum)(old[0], new[0])]

    def finish(self, state: State) -> State:
        if self.locates:
            return [state[0], state[1].where(state[1] < NOWHERE, -1)]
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

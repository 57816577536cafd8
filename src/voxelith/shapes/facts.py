"""What is known of the symbols: their values or bounds, and where each value came from."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxelith.shapes.dims import Dim, Symbol

_MOST_CHOICES = 1024
_LONGEST_TRAIL = 8  # the most changes of a size that a message lists


class Origin(NamedTuple):
    """The rule that determined a symbol, and the expression that it said the symbol equals."""

    rule: str
    source: Dim | None


class Facts:
    def __init__(self) -> None:
        self._values: dict[Symbol, Dim] = {}  # each expressed in unsolved symbols only
        self._dependants: dict[Symbol, set[Symbol]] = defaultdict(set)
        self._least: dict[Symbol, float] = {}  # lower bounds, which are 0 by default
        self._choices: dict[Symbol, NDArray[Any]] = {}  # the possible values, where only a few are left
        self._origins: dict[Symbol, Origin] = {}

    def resolve(self, size: Dim) -> Dim:
        return size.substitute(self._values)

    def number(self, resolved: Dim) -> int | None:
        """Return the expression's value if that is the same for every value that its symbols can have, or None."""
        if (
            resolved.terms
            and self._choices
            and len(symbols := resolved.symbols()) == 1
            and symbols <= self._choices.keys()
        ):
            results = set(resolved.evaluate(self._choices.__getitem__))
            return results.pop() if len(results) == 1 else None
        return resolved.value

    def narrow(self, symbol: Symbol, difference: Dim) -> list[int] | None:
        """Narrow `symbol`, the only one in `difference`, to the values that make that zero, and return those values.

        Return None if they are many, or if they were known already.
        """
        slopes, low, high = difference.envelope
        if (old := self._choices.get(symbol)) is not None:
            choices = old
        elif slopes[symbol] and high - low <= _MOST_CHOICES * abs(slopes[symbol]):
            first, last = sorted([-low / slopes[symbol], -high / slopes[symbol]])
            choices = np.array(
                range(int(max(math.ceil(first), self._least.get(symbol, 0))), math.floor(last) + 1), object
            )
        else:
            return None
        self._choices[symbol] = new = choices[difference.evaluate(lambda _: choices) == 0]
        return None if old is not None and len(new) == len(old) else list(new)

    def dependants(self, symbol: Symbol) -> int:
        return len(self._dependants.get(symbol, ()))

    def learn(self, symbol: Symbol, value: Dim, origin: Origin) -> bool:
        """Record the symbol's value. Return False, and record nothing, if that would make some size negative."""
        new = {other: self._values[other].substitute({symbol: value}) for other in self._dependants.get(symbol, ())}
        new[symbol] = value
        if any(not size.terms and size.constant < 0 <= self._least.get(other, 0) for other, size in new.items()):
            return False
        self._values |= new
        self._origins[symbol] = origin
        self._dependants.pop(symbol, None)
        for unknown in value.symbols():
            self._dependants[unknown].update(new)
        return True

    def allow_negative(self, symbol: Symbol) -> None:
        self._least[symbol] = -math.inf

    def require(self, surplus: Dim) -> None:
        """Record the lower bound that follows from `surplus` ≥ 0, if `surplus` grows with a single symbol."""
        slopes, _, high = surplus.envelope
        if len(slopes) == 1:
            ((symbol, slope),) = slopes.items()
            if slope > 0:
                self._least[symbol] = max(self._least.get(symbol, 0), math.ceil(-high / slope))

    def proves(self, surplus: Dim) -> bool:
        """Tell whether the symbols' lower bounds prove that `surplus` ≥ 0."""
        slopes, low, _ = surplus.envelope
        rising = {symbol: slope for symbol, slope in slopes.items() if slope}
        if any(slope < 0 or self._least.get(symbol, 0) < 0 for symbol, slope in rising.items()):
            return False
        return low + sum(slope * self._least.get(symbol, 0) for symbol, slope in rising.items()) > -1

    def explain(self, size: Dim) -> list[tuple[int, str]]:
        """Return (number, where it came from) for the number that `size` was computed from, and for its own."""
        trail = list(self._trail(size))[::-1]
        if not trail or (first := trail[0][0]) is None:
            return []
        steps = [
            f"{value} ({origin.rule}{_how(origin.source, before, value)})"
            for (before, _), (value, origin) in pairwise(trail)
            if value != before and before is not None and value is not None
        ]
        stories = [(first, trail[0][1].rule)]
        if len(steps) > _LONGEST_TRAIL:
            steps[_LONGEST_TRAIL // 2 : -_LONGEST_TRAIL // 2] = ["..."]
        if steps and (last := trail[-1][0]) is not None:
            stories.append((last, " -> ".join([str(first), *steps])))
        return stories

    def _trail(self, size: Dim) -> Iterator[tuple[int | None, Origin]]:
        """Yield values and origins backwards from a size that equals one symbol, while each came from one other."""
        seen: set[Symbol] = set()
        source: Dim | None = size
        while source is not None and len(symbols := source.symbols()) == 1 and not symbols <= seen:
            (symbol,) = symbols
            if symbol not in self._origins or (not seen and self.resolve(size) != self._values[symbol]):
                return
            seen.add(symbol)
            yield self._values[symbol].value, self._origins[symbol]
            source = self._origins[symbol].source


def _how(source: Dim | None, before: int, after: int) -> str:
    (slope,) = source.envelope.slopes.values() if source else (1,)
    if slope == 1:
        return f", {'adds' if after > before else 'removes'} {abs(after - before)}"
    if slope <= 0 or slope.numerator > 1:
        return f", scale {slope}"
    rounding = f", rounds {'down' if after < before * slope else 'up'}" if before % slope.denominator else ""
    return f", stride {slope.denominator}{rounding}"

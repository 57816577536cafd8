"""Sets of sizes that consist of a few exceptions and, from some size on, a pattern that repeats."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxelith.shapes.equations import SizeCondition

_MOST_RUNS = 6  # the most sizes or ranges of sizes that a description lists


@dataclass(frozen=True)
class SizeSet:
    """The sizes from `least` on that leave one of the `remainders` when divided by `period`, and the `others`."""

    least: int = 1
    period: int = 1
    remainders: tuple[int, ...] = (0,)
    others: tuple[int, ...] = ()

    @staticmethod
    def only(size: int) -> SizeSet:
        return SizeSet(size + 1, 1, (), (size,))

    @staticmethod
    def of(members: NDArray[np.bool_], period: int) -> SizeSet:
        """Return the set of the sizes n for which `members[n]` is true. The last `period` entries repeat for ever."""
        tail, sizes = members[-period:], np.arange(len(members))
        divisors = (n for n in range(1, period + 1) if period % n == 0)
        period = next(n for n in divisors if np.array_equal(tail, np.roll(tail, n)))
        remainders = sorted((sizes[-period:] % period)[members[-period:]].tolist())
        pattern = np.isin(sizes % period, remainders)
        start = int(sizes[pattern != members].max(initial=0)) + 1
        least = int(sizes[start:][pattern[start:]].min(initial=len(members))) if remainders else start
        return SizeSet(least, period, tuple(remainders), tuple(sizes[:start][members[:start]].tolist()))

    def __contains__(self, size: int) -> bool:
        return size in self.others or (size >= self.least and size % self.period in self.remainders)

    def below(self, size: int) -> int | None:
        """Return the greatest member that is at most `size`, or None."""
        regular = (size - (size - remainder) % self.period for remainder in self.remainders)
        return max([*(n for n in regular if n >= self.least), *(n for n in self.others if n <= size)], default=None)

    def above(self, size: int) -> int | None:
        """Return the least member that is at least `size`, or None."""
        start = max(size, self.least)
        regular = (start + (remainder - start) % self.period for remainder in self.remainders)
        return min([*regular, *(n for n in self.others if n >= size)], default=None)

    @property
    def pattern(self) -> str:
        if self.period == 1:
            return ""
        multiple, spare = f"a multiple of {self.period}", len(self.remainders) - 1
        if not spare and 0 in self.remainders:
            return multiple
        for side, sign in (("more", 1), ("less", -1)):
            if set(self.remainders) == {sign * step % self.period for step in range(spare + 1)}:
                return f"{multiple} or {'up to ' * (spare > 1)}{spare} {side}"
        return f"{_listing(self.remainders)} more than {multiple}"

    def __str__(self) -> str:
        if not self.remainders:
            return _listing(self.others) or "none"
        bound = f"at least {self.least}" if self.least != replace(self, least=1, others=()).above(1) else ""
        also = f" (also {_listing(self.others)})" if self.others else ""
        return (", ".join(filter(None, [self.pattern, bound])) or "any size") + also


def horizon(conditions: Iterable[SizeCondition]) -> tuple[int, int]:
    """Return a size from which on the truth of these conditions on one symbol repeats, and its period."""
    start, period = 1, 1
    for surplus, _ in conditions:
        slopes, low, high = surplus.envelope
        if slope := sum(slopes.values()):  # Far enough out, the surplus has the sign of its slope.
            start = max(start, math.floor(max(-low / slope, -high / slope)) + 1)
        else:
            period = math.lcm(period, surplus.period)
    return start, period


def satisfying(conditions: Iterable[SizeCondition], count: int) -> NDArray[np.bool_]:
    """Return a mask of the positive sizes below `count` that meet all of these conditions on one symbol."""
    members = np.arange(count) > 0
    for surplus, exact in conditions:
        slopes, low, high = surplus.envelope
        is_huge = any(abs(number) > 2**20 for number in (Fraction(surplus.period), low, high, *slopes.values()))
        sizes: Any = np.arange(count).astype(object if is_huge else np.int64)
        values = surplus.evaluate(lambda _, sizes=sizes: sizes)  # type: ignore[misc]
        members &= values == 0 if exact else values >= 0
    return members


def _listing(sizes: Sequence[int]) -> str:
    runs = list(_runs(sizes))
    if len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS - 2 : -1] = ["..."]
    return " or ".join(filter(None, [", ".join(runs[:-1]), *runs[-1:]]))


def _runs(sizes: Sequence[int]) -> Iterator[str]:
    for _, group in groupby(enumerate(sizes), lambda pair: pair[1] - pair[0]):
        run = [size for _, size in group]
        yield from map(str, run) if len(run) < 3 else [f"{run[0]} to {run[-1]}"]

"""Solves equations between sizes to a fixed point.

A rule states relations and never assigns, so knowledge flows through it in any direction. A relation that cannot be
decided yet puts its rule to sleep, and the rule runs again when one of the unknowns that it waits for is learned.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, NoReturn, TypeAlias

from voxelith.errors import ShapeError
from voxelith.shapes.dims import Dim, Symbol
from voxelith.shapes.facts import Facts, Origin

# A function that describes a conflict of two sizes, after the rule's name: "needs 3 channels, but 'image' has 2".
Complaint: TypeAlias = Callable[[Dim, Dim], str]

_LONGEST_EXPRESSION = 24  # in atoms. A longer expression stays undetermined, which bounds the work for each node.


class SizeCondition(NamedTuple):
    """The condition that `surplus` is at least zero or, if `exact`, that it is zero."""

    surplus: Dim
    exact: bool = False


@dataclass(eq=False)
class _Rule:
    name: str
    state: Callable[[], None]
    is_queued: bool = False
    # What the rule's latest run left undecided: conditions, and whether there is more that no condition can express.
    conditions: list[SizeCondition] = field(default_factory=list)
    is_open: bool = False


class _EarlierRulesFirst(Exception):
    pass


class Equations:
    """A system of rules, which is solved as they are added.

    `samples` gives values to named sizes that are never solved for. A rule that branches on one follows its value.
    """

    def __init__(self, samples: Mapping[Symbol, int] = {}) -> None:
        self.assumptions: list[SizeCondition] = []  # the conditions under which the branches on samples go as they did
        self._samples, self._facts, self._numbers = samples, Facts(), count()
        self._rules: list[_Rule] = []
        self._queue: list[int] = []
        self._current = 0
        self._sleepers: dict[Hashable, set[int]] = defaultdict(set)
        self._names: dict[str, int] = {}  # in the order of their first mention
        self._stand_ins: dict[Hashable, Dim] = {}

    def add(self, name: str, rule: Callable[[], None]) -> None:
        """Add a rule and solve again. `name` opens its error messages and is the origin of what it determines."""
        self._rules.append(_Rule(name, rule))
        self._enqueue(len(self._rules) - 1)
        while self._queue:
            self._current = heapq.heappop(self._queue)
            self._rule.is_queued, self._rule.conditions, self._rule.is_open = False, [], False
            with suppress(_EarlierRulesFirst):
                self._rule.state()

    @property
    def conditions(self) -> list[SizeCondition]:
        """The conditions that the unknowns must still satisfy. There may be more, unless `is_complete`."""
        return list(dict.fromkeys(condition for rule in self._rules for condition in rule.conditions))

    @property
    def is_complete(self) -> bool:
        return not any(rule.is_open for rule in self._rules)

    def resolve(self, size: Dim) -> Dim:
        return self._facts.resolve(size)

    # What rules say

    def equal(self, left: Dim | int, right: Dim | int, complaint: Complaint) -> None:
        left, right = Dim.of(left), Dim.of(right)
        resolved = self.resolve(left), self.resolve(right)
        if resolved[0] == resolved[1]:
            return
        if (difference := resolved[0] - resolved[1]).is_never_zero:
            self._conflict(left, right, complaint)
        unknowns = difference.symbols()
        if difference.length <= _LONGEST_EXPRESSION:
            # A named size is never replaced by a nameless one, in which no answer could be written.
            candidates = {symbol for symbol in unknowns if not isinstance(symbol, str)} or unknowns
            for symbol in sorted(sorted(candidates - self._samples.keys(), key=str), key=self._worth_keeping):
                if (value := difference.solve_for(symbol)) is not None:
                    source = next((a for a, b in zip((left, right), resolved, strict=True) if b == value), None)
                    if not self._facts.learn(symbol, value, Origin(self._rule.name, source)):
                        self._conflict(left, right, complaint)
                    return self._wake(symbol)
        # With floor division, a few values may solve the equation. What they all agree on is known, and two such
        # equations may leave a single value.
        symbol, *others = unknowns
        if (
            not others
            and symbol not in self._samples
            and (choices := self._facts.narrow(symbol, difference)) is not None
        ):
            if not choices:
                self._conflict(left, right, complaint)
            if len(choices) == 1:
                return self.equal(Dim.symbol(symbol), choices[0], lambda *_: complaint(*resolved))
            self._wake(symbol)
        self._rule.conditions.append(SizeCondition(difference, exact=True))
        self._sleep(unknowns)

    def at_least(self, size: Dim, least: Dim | int, complaint: Complaint) -> None:
        surplus = self.resolve(size - least)
        if surplus.terms:
            self._facts.require(surplus)
            self._rule.conditions.append(SizeCondition(surplus))
            self._sleep(surplus.symbols())
        elif surplus.constant < 0:
            self._conflict(size, Dim.of(least), complaint)

    def fail(self, complaint: str) -> NoReturn:
        raise ShapeError(f"{self._rule.name} {complaint}.")

    # What rules ask

    def known(self, size: Dim) -> int | None:
        """Return the number that `size` stands for, or None if it is not known yet."""
        resolved = self.resolve(size)
        self._sleep(resolved.symbols())
        return self._facts.number(resolved)

    def holds(self, surplus: Dim | int) -> bool | None:
        """Tell whether `surplus` ≥ 0, or return None if that is not known yet."""
        resolved = self.resolve(Dim.of(surplus))
        if not resolved.terms:
            return resolved.constant >= 0
        self._sleep(resolved.symbols())
        cases = {True: resolved, False: -1 - resolved}
        for answer, claim in cases.items():
            if self._facts.proves(claim):
                return answer
        if not resolved.symbols() <= self._samples.keys():
            return self.leave_open()
        answer = bool(resolved.evaluate(self._samples.__getitem__) >= 0)
        self.assumptions.append(SizeCondition(cases[answer]))
        return answer

    def is_equal(self, left: Dim | int, right: Dim | int) -> bool | None:
        if (difference := self.resolve(Dim.of(left) - right)).is_never_zero:
            return False
        answers = self.holds(difference), self.holds(-difference)
        return False if False in answers else None if None in answers else True

    def leave_open(self) -> Any:
        """Note that the current rule has more to state once more is known. Return None, which means "not known yet"."""
        self._rule.is_open = True

    def stand_in(self, key: Hashable) -> Dim:
        """Return a symbol for a number, perhaps a negative one, that the current rule cannot work out yet.

        The same key gives the same symbol in each run of the rule.
        """
        self.leave_open()
        if (self._current, key) not in self._stand_ins:
            self._facts.allow_negative(symbol := next(self._numbers))
            self._stand_ins[self._current, key] = Dim.symbol(symbol)
        return self._stand_ins[self._current, key]

    # Bookkeeping

    @property
    def _rule(self) -> _Rule:
        return self._rules[self._current]

    def _worth_keeping(self, symbol: Symbol) -> tuple[bool, int, int]:
        """Return a sort key that puts first the symbol to eliminate.

        The user's names are kept, so that answers are written in them. Otherwise, as in union-find, the symbol that
        less depends on is eliminated.
        """
        if isinstance(symbol, str):
            return True, 0, -self._names.setdefault(symbol, len(self._names))
        return False, self._facts.dependants(symbol) + len(self._sleepers.get(symbol, ())), -symbol

    def _conflict(self, left: Dim, right: Dim, complaint: Complaint) -> NoReturn:
        stories = (story for side in (left, right) for story in self._facts.explain(side))
        lines = [f"  {number} comes from {story}" for number, story in dict.fromkeys(stories)]
        first = f"{self._rule.name} {complaint(self.resolve(left), self.resolve(right))}."
        raise ShapeError("\n".join([first, *lines]))

    def _sleep(self, unknowns: Iterable[Hashable]) -> None:
        for unknown in unknowns:
            self._sleepers[unknown].add(self._current)

    def _wake(self, unknown: Hashable) -> None:
        for index in self._sleepers.pop(unknown, ()):
            self._enqueue(index)

    def _enqueue(self, index: int) -> None:
        if not self._rules[index].is_queued:
            self._rules[index].is_queued = True
            heapq.heappush(self._queue, index)

    def _defer_to_earlier_rules(self) -> None:
        """Put the current rule back in the queue, and interrupt it, if an earlier rule is waiting.

        When rules run in the graph's order, each size is solved once. Otherwise each solution rewrites all later sizes.
        """
        if self._queue and self._queue[0] < self._current:
            self._enqueue(self._current)
            raise _EarlierRulesFirst

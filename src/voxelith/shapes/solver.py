"""Solves relations between ranks, sizes and dtypes to a fixed point.

A rule states relations and never assigns, so knowledge flows through it in any direction. A relation that cannot be
decided yet puts its rule to sleep, and the rule runs again when one of the unknowns that it waits for is learned.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn, TypeAlias

import numpy as np

from voxelith.errors import DTypeError, ShapeError
from voxelith.shapes.dims import Dim, Symbol
from voxelith.shapes.types import Size, TensorType

# Words a conflict between two numbers, following the rule's name: "needs 3 channels, but 'image' has 2".
Complaint: TypeAlias = Callable[[Dim, Dim], str]


@dataclass(eq=False)
class Operand:
    """A tensor's unknowns: its rank (while `dims` is None), a symbol for each size, and its dtype."""

    name: str
    dims: tuple[Dim, ...] | None = None
    dtype: np.dtype[Any] | None = None

    def __getitem__(self, axis: int) -> Dim:
        assert self.dims is not None, "a rule settles the rank before it relates sizes"
        return self.dims[axis]

    def __str__(self) -> str:
        return repr(self.name)


@dataclass(eq=False)
class _Rule:
    name: str
    state: Callable[[], None]


class Solver:
    def __init__(self) -> None:
        self._numbers = count()
        self._values: dict[Symbol, Dim] = {}  # in unsolved symbols only
        self._dependants: dict[Symbol, set[Symbol]] = defaultdict(set)
        self._origins: dict[Symbol, str] = {}
        self._sleepers: dict[Hashable, dict[_Rule, None]] = defaultdict(dict)
        self._queue: deque[_Rule] = deque()
        self._rule: _Rule

    def add(self, name: str, rule: Callable[[], None]) -> None:
        """Solve with one more rule. `name` opens its error messages and is the origin of what it determines."""
        self._queue.append(_Rule(name, rule))
        while self._queue:
            self._rule = self._queue.popleft()
            self._rule.state()

    def type_of(self, x: Operand) -> TensorType:
        return TensorType(None if x.dims is None else tuple(map(self._size, x.dims)), x.dtype)

    # What rules say

    def has_type(self, x: Operand, given: TensorType) -> None:
        if given.dtype is not None:
            self.has_dtype(x, given.dtype)
        if given.shape is not None:
            self.has_rank(x, len(given.shape))
            for axis, size in enumerate(given.shape):
                if size is not None:
                    self._has_size(x, axis, size)

    def has_dtype(self, x: Operand, dtype: np.dtype[Any]) -> None:
        if x.dtype is None:
            x.dtype = dtype
            self._wake(x)
        elif x.dtype != dtype:
            raise DTypeError(f"{self._rule.name} makes {x} {dtype}, but it must be {x.dtype}.")

    def same_dtype(self, *operands: Operand, allowed: Iterable[str]) -> None:
        first = next((x for x in operands if x.dtype is not None), None)
        if first is None or first.dtype is None:
            return self._sleep(operands)
        if first.dtype.name not in allowed:
            raise DTypeError(f"{self._rule.name} takes {' or '.join(allowed)}, but {first} is {first.dtype}.")
        for x in operands:
            if x.dtype is not None and x.dtype != first.dtype:
                raise DTypeError(
                    f"{self._rule.name} needs one dtype, but {first} is {first.dtype} and {x} is {x.dtype}."
                )
            self.has_dtype(x, first.dtype)

    def has_rank(self, x: Operand, rank: int) -> None:
        if x.dims is None:
            x.dims = tuple(Dim.symbol(next(self._numbers)) for _ in range(rank))
            self._wake(x)
        elif len(x.dims) != rank:
            self.fail(f"needs {x} to have rank {rank}, but it must have rank {len(x.dims)}")

    def same_rank(self, *operands: Operand) -> int | None:
        """The operands' common rank, or None for now."""
        ranks = [(x, len(x.dims)) for x in operands if x.dims is not None]
        if not ranks:
            self._sleep(operands)
            return None
        first, rank = ranks[0]
        for x, other in ranks:
            if other != rank:
                self.fail(f"needs equal ranks, but {first} has {rank} axes and {x} has {other}")
        for x in operands:
            self.has_rank(x, rank)
        return rank

    def same_shape(self, x: Operand, y: Operand) -> None:
        for axis in range(self.same_rank(x, y) or 0):
            self.gives(y, axis, x[axis])

    def gives(self, y: Operand, axis: int, size: Dim) -> None:
        """The relation between a size of an output and an expression in the inputs' sizes."""
        self.equal(size, y[axis], lambda a, b: f"gives {y} a size of {a} on axis {axis}, but that must be {b}")

    def equal(self, left: Dim | int, right: Dim | int, complaint: Complaint) -> None:
        left, right = Dim.of(left), Dim.of(right)
        difference = self._resolve(left - right)
        if difference.value is not None:
            if difference.value:
                self._conflict(left, right, complaint)
            return
        # Eliminate the newest unnamed symbol first, so that answers come out in the user's names.
        unknowns = sorted(difference.symbols(), key=lambda symbol: (isinstance(symbol, int), symbol), reverse=True)
        for symbol in unknowns:
            if (value := difference.solve_for(symbol)) is not None:
                if value.value is not None and value.value < 0:
                    self._conflict(left, right, complaint)
                known = right if symbol in self._resolve(left).symbols() else left
                copied = self._origin(known) if self._resolve(known) == value else None
                return self._learn(symbol, value, copied or self._rule.name)
        self._sleep(unknowns)

    def at_least(self, size: Dim, least: Dim | int, complaint: Complaint) -> None:
        surplus = self.known(size - least)
        if surplus is not None and surplus < 0:
            self._conflict(size, Dim.of(least), complaint)

    def known(self, size: Dim) -> int | None:
        """The number that `size` stands for, or None for now."""
        resolved = self._resolve(size)
        self._sleep(resolved.symbols())
        return resolved.value

    def fail(self, complaint: str) -> NoReturn:
        raise ShapeError(f"{self._rule.name} {complaint}.")

    # Bookkeeping

    def _has_size(self, x: Operand, axis: int, size: Dim | int) -> None:
        self.equal(size, x[axis], lambda a, b: f"has {a} on axis {axis}, but that must be {b}")

    def _resolve(self, size: Dim) -> Dim:
        return size.substitute(self._values)

    def _size(self, size: Dim) -> Size:
        resolved = self._resolve(size)
        if resolved.value is not None:
            return resolved.value
        return resolved if all(isinstance(symbol, str) for symbol in resolved.symbols()) else None

    def _learn(self, symbol: Symbol, value: Dim, origin: str) -> None:
        self._values[symbol] = Dim.symbol(symbol)
        for dependant in {symbol, *self._dependants.pop(symbol, ())}:
            old = self._values[dependant]
            new = self._values[dependant] = old.substitute({symbol: value})
            if old == Dim.symbol(symbol):
                self._origins[dependant] = origin
            for unknown in new.symbols():
                self._dependants[unknown].add(dependant)
        self._wake(symbol)

    def _origin(self, size: Dim) -> str | None:
        """Where the value of `size` came from, if it is one symbol's own."""
        for symbol in size.symbols():
            if self._resolve(size) == self._values.get(symbol):
                return self._origins[symbol]
        return None

    def _conflict(self, left: Dim, right: Dim, complaint: Complaint) -> NoReturn:
        lines = [f"{self._rule.name} {complaint(self._resolve(left), self._resolve(right))}."]
        for side in (left, right):
            if (origin := self._origin(side)) and self._resolve(side).value is not None:
                lines.append(f"  {self._resolve(side)} comes from {origin}")
        raise ShapeError("\n".join(dict.fromkeys(lines)))

    def _sleep(self, unknowns: Iterable[Hashable]) -> None:
        for unknown in unknowns:
            self._sleepers[unknown][self._rule] = None

    def _wake(self, unknown: Hashable) -> None:
        self._queue.extend(self._sleepers.pop(unknown, ()))

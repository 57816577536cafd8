"""Solves relations between ranks, sizes and dtypes to a fixed point.

A rule states relations and never assigns, so knowledge flows through it in any direction. A relation that cannot be
decided yet puts its rule to sleep, and the rule runs again when one of the unknowns that it waits for is learned.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NoReturn, TypeAlias

from voxelith.errors import DTypeError, ShapeError
from voxelith.shapes.dims import Dim, Symbol
from voxelith.shapes.dtypes import DType, is_float, promote
from voxelith.shapes.types import Size, TensorType

# Words a conflict between two numbers, following the rule's name: "needs 3 channels, but 'image' has 2".
Complaint: TypeAlias = Callable[[Dim, Dim], str]


@dataclass(eq=False)
class Operand:
    """A tensor's unknowns: its rank (while `dims` is None), a symbol for each size, and its dtype."""

    name: str
    dims: tuple[Dim, ...] | None = None
    dtype: DType | None = None

    @property
    def shape(self) -> tuple[Dim, ...]:
        assert self.dims is not None, "a rule settles the rank before it relates sizes"
        return self.dims

    def __getitem__(self, axis: int) -> Dim:
        return self.shape[axis]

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

    def has_dtype(self, x: Operand, dtype: DType) -> None:
        if x.dtype is None:
            x.dtype = dtype
            self._wake(x)
        elif x.dtype != dtype:
            raise DTypeError(f"{self._rule.name} makes {x} {dtype}, but it must be {x.dtype}.")

    def same_dtype(self, *operands: Operand) -> None:
        known = [x.dtype for x in operands if x.dtype is not None]
        if not known:
            return self._sleep(operands)
        for x in operands:
            self.has_dtype(x, known[0])

    def dtypes(self, *operands: Operand) -> list[DType] | None:
        """The operands' dtypes, or None for now."""
        self._sleep(x for x in operands if x.dtype is None)
        known = [x.dtype for x in operands if x.dtype is not None]
        return known if len(known) == len(operands) else None

    def gives_dtype(self, y: Operand, inputs: Sequence[Operand], rule: Callable[[list[DType]], DType]) -> None:
        """The rule may raise a DTypeError, whose message follows this one's name."""
        if (known := self.dtypes(*inputs)) is not None:
            try:
                dtype = rule(known)
            except DTypeError as error:
                raise DTypeError(f"{self._rule.name}: {error}") from None
            self.has_dtype(y, dtype)

    def gives_floats(self, y: Operand, *inputs: Operand) -> None:
        """For an op that makes fractions of whole numbers. Weights and data suggest each other's dtype."""
        self.gives_dtype(y, inputs, partial(promote, fractional=True))
        if any(x.dtype is None for x in inputs):
            self.suggest_dtype(*inputs, y)

    def suggest_dtype(self, *operands: Operand) -> None:
        """Promotion would allow several dtypes, but one that nothing has stated takes that of the first float."""
        floats = [x.dtype for x in operands if x.dtype is not None and is_float(x.dtype)]
        for x in operands:
            if x.dtype is None and floats:
                self.has_dtype(x, floats[0])
        self._sleep(x for x in operands if x.dtype is None)

    def rank(self, x: Operand) -> int | None:
        """None for now."""
        return self.same_rank(x)

    def axes(self, x: Operand, axes: Iterable[int], added: int = 0) -> list[int]:
        """Counted from the first of x's axes, and of `added` more. They must exist, and differ."""
        rank, given = len(x.shape) + added, list(axes)
        for axis in given:
            if not -rank <= axis < rank:
                self.fail(f"is given axis {axis}, but {x} has {len(x.shape)} axes")
        if len({axis % rank for axis in given}) < len(given):
            self.fail(f"is given an axis twice, in {tuple(given)}")
        return [axis % rank for axis in given]

    def product(self, sizes: Iterable[Dim]) -> Dim | None:
        """None for now, while two factors are unknown."""
        factors = [(size, self.known(size)) for size in sizes]
        constant = math.prod(number for _, number in factors if number is not None)
        unknown = [size for size, number in factors if number is None]
        if not unknown or not constant:
            return Dim(constant)
        return unknown[0] * constant if len(unknown) == 1 else None

    def gives_shape(self, y: Operand, sizes: Sequence[Dim | int | None]) -> None:
        self.has_rank(y, len(sizes))
        for axis, size in enumerate(sizes):
            if size is not None:
                self.gives(y, axis, Dim.of(size))

    def broadcast(self, shapes: Sequence[tuple[Operand, Sequence[Dim]]]) -> list[Dim | None]:
        """Shapes are aligned at their ends, and a size of 1 stretches to any other."""
        result: list[Dim | None] = []
        for axis in range(-max(len(shape) for _, shape in shapes), 0):
            sizes = [(x, shape[axis]) for x, shape in shapes if len(shape) >= -axis and self.known(shape[axis]) != 1]
            fixed = [(x, size) for x, size in sizes if self.known(size) is not None]
            for x, size in fixed[1:]:
                self.agree(f"sizes on axis {axis}, or 1", fixed[0], (x, size))
            if fixed or all(self.known(size - sizes[0][1]) == 0 for _, size in sizes):
                result.append((fixed or sizes)[0][1] if sizes else Dim(1))
            else:
                result.append(None)
        return result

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

    def agree(self, what: str, first: tuple[Operand, Dim], second: tuple[Operand, Dim]) -> None:
        (x, left), (y, right) = first, second
        self.equal(left, right, lambda a, b: f"needs equal {what}, but {x} has {a} and {y} has {b}")

    def divides(self, size: Dim, parts: int, what: str) -> Dim:
        """size / parts, which must be whole."""
        self.equal(size, size // parts * parts, lambda a, _: f"cannot split the {a} {what} into {parts} equal parts")
        return size // parts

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

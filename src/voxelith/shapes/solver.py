"""The relations between tensors that ops state: of their dtypes, their ranks and their sizes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from voxelith.errors import DTypeError
from voxelith.shapes.dims import Dim, Symbol
from voxelith.shapes.dtypes import DType, is_float, promote
from voxelith.shapes.equations import Equations
from voxelith.shapes.limits import MOST_AXES
from voxelith.shapes.types import Size, TensorType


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


class Solver(Equations):
    def __init__(self, samples: Mapping[Symbol, int] = {}) -> None:
        super().__init__(samples)
        self.labels: dict[Symbol, str] = {}

    def type_of(self, x: Operand) -> TensorType:
        return TensorType(None if x.dims is None else tuple(map(self._size, x.dims)), x.dtype)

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
        """Return the operands' dtypes, or None if they are not all known yet."""
        self._sleep(x for x in operands if x.dtype is None)
        known = [x.dtype for x in operands if x.dtype is not None]
        return known if len(known) == len(operands) else None

    def gives_dtype(self, y: Operand, inputs: Sequence[Operand], rule: Callable[[list[DType]], DType]) -> None:
        """State that y's dtype is `rule` of the inputs' dtypes. A DTypeError from `rule` gets the node's name."""
        if (known := self.dtypes(*inputs)) is not None:
            try:
                dtype = rule(known)
            except DTypeError as error:
                raise DTypeError(f"{self._rule.name}: {error}") from None
            self.has_dtype(y, dtype)

    def gives_floats(self, y: Operand, *inputs: Operand) -> None:
        """State that y has the float dtype that the inputs promote to. Weights and data suggest each other's dtype."""
        self.gives_dtype(y, inputs, partial(promote, fractional=True))
        if any(x.dtype is None for x in inputs):
            self.suggest_dtype(*inputs, y)

    def suggest_dtype(self, *operands: Operand) -> None:
        """Give each operand whose dtype is unknown that of the first float, although promotion would allow others."""
        floats = [x.dtype for x in operands if x.dtype is not None and is_float(x.dtype)]
        for x in operands:
            if x.dtype is None and floats:
                self.has_dtype(x, floats[0])
        self._sleep(x for x in operands if x.dtype is None)

    def rank(self, x: Operand) -> int | None:
        """Return the rank of x, or None if it is not known yet."""
        return self.same_rank(x)

    def axes(self, x: Operand, axes: Iterable[int], added: int = 0) -> list[int]:
        """Return the axes as numbers from 0, for a tensor with `added` more axes than x. They must exist and differ."""
        rank, given = len(x.shape) + added, list(axes)
        for axis in given:
            if not -rank <= axis < rank:
                self.fail(f"is given axis {axis}, but {x} has {len(x.shape)} axes")
        if len({axis % rank for axis in given}) < len(given):
            self.fail(f"is given an axis twice, in {tuple(given)}")
        return [axis % rank for axis in given]

    def product(self, sizes: Iterable[Dim]) -> Dim | None:
        """Return the product of the sizes, or None while two or more of them are unknown."""
        factors = [(size, self.known(size)) for size in sizes]
        constant = math.prod(number for _, number in factors if number is not None)
        unknown = [size for size, number in factors if number is None]
        if not unknown or not constant:
            return Dim(constant)
        return unknown[0] * constant if len(unknown) == 1 else self.leave_open()

    def fixed(self, size: Dim) -> Dim:
        """Return the size as a plain number if it is known.

        An error message then traces a size that is computed from this one and another through the other alone.
        """
        return size if (number := self.known(size)) is None else Dim(number)

    def label(self, size: Dim, name: str) -> None:
        """Say what advice should call the named size that `size` comes from. The first label counts."""
        if len(symbols := self.resolve(size).symbols()) == 1:
            self.labels.setdefault(symbols.pop(), name)

    def gives_shape(self, y: Operand, sizes: Sequence[Dim | int | None]) -> None:
        self.has_rank(y, len(sizes))
        for axis, size in enumerate(sizes):
            if size is not None:
                self.gives(y, axis, Dim.of(size))

    def broadcast(self, shapes: Sequence[tuple[Operand, Sequence[Dim]]], later_axes: int = 0) -> list[Dim | None]:
        """Return the shape that these broadcast to: they are aligned at their ends, and a size of 1 stretches.

        The operands have `later_axes` more axes after these, which matters only to error messages.
        """
        return [
            self._stretch(axis - later_axes, [(x, shape[axis]) for x, shape in shapes if len(shape) >= -axis])
            for axis in range(-max(len(shape) for _, shape in shapes), 0)
        ]

    def _stretch(self, axis: int, operands: Sequence[tuple[Operand, Dim]]) -> Dim | None:
        distinct = {self.resolve(size): (x, size) for x, size in operands if self.known(size) != 1}
        if len(distinct) < 2:
            return next((size for _, size in distinct.values()), Dim(1))
        ones = [(pair, self.is_equal(pair[1], 1)) for pair in distinct.values()]
        fixed, maybe = ([pair for pair, is_one in ones if is_one is answer] for answer in (False, None))
        for other in fixed[1:]:
            self.agree(f"sizes on axis {axis}, or 1", fixed[0], other)
        if fixed or len(maybe) == 1:
            return (fixed or maybe)[0][1]
        return None if maybe else Dim(1)

    def has_rank(self, x: Operand, rank: int) -> None:
        if x.dims is None:
            self._give_ranks([x], rank)
        elif len(x.dims) != rank:
            self.fail(f"needs {x} to have rank {rank}, not {len(x.dims)}")

    def _give_ranks(self, operands: Iterable[Operand], rank: int) -> None:
        if rank > MOST_AXES:
            self.fail(f"would need {rank:,} axes, and the limit is {MOST_AXES}")
        for x in operands:
            x.dims = tuple(Dim.symbol(next(self._numbers)) for _ in range(rank))
            self._wake(x)
        self._defer_to_earlier_rules()

    def same_rank(self, *operands: Operand) -> int | None:
        """State that the operands have one rank. Return it, or None if it is not known yet."""
        ranks = [(x, len(x.dims)) for x in operands if x.dims is not None]
        if not ranks:
            self._sleep(operands)
            return self.leave_open()
        first, rank = ranks[0]
        for x, other in ranks:
            if other != rank:
                self.fail(f"needs equal ranks, but {first} has {rank} axes and {x} has {other}")
        if unknown := [x for x in dict.fromkeys(operands) if x.dims is None]:
            self._give_ranks(unknown, rank)
        return rank

    def same_shape(self, x: Operand, y: Operand) -> None:
        for axis in range(self.same_rank(x, y) or 0):
            self.gives(y, axis, x[axis])

    def gives(self, y: Operand, axis: int, size: Dim) -> None:
        """State that the output y has this size, an expression in the inputs' sizes, on an axis."""
        self.equal(size, y[axis], lambda a, b: f"gives {y} a size of {a} on axis {axis}, but that must be {b}")

    def agree(self, what: str, first: tuple[Operand, Dim], second: tuple[Operand, Dim]) -> None:
        (x, left), (y, right) = first, second
        self.equal(left, right, lambda a, b: f"needs equal {what}, but {x} has {a} and {y} has {b}")

    def divides(self, size: Dim, parts: int, what: str) -> Dim:
        """State that `parts` divides `size`, and return the quotient."""
        if parts > 1:
            self.equal(
                size, size // parts * parts, lambda a, _: f"cannot split the {a} {what} into {parts} equal parts"
            )
        return size // parts

    def _has_size(self, x: Operand, axis: int, size: Dim | int) -> None:
        self.equal(size, x[axis], lambda a, b: f"has {a} on axis {axis}, but that must be {b}")

    def _size(self, size: Dim) -> Size:
        resolved = self.resolve(size)
        if (number := self._facts.number(resolved)) is not None:
            return number
        return resolved if all(isinstance(symbol, str) for symbol in resolved.symbols()) else None

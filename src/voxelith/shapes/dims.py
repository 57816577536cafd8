"""Dimension expressions: affine in their symbols, with floor division by constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

# A user's name for a size, or the solver's number for an unnamed one.
Symbol: TypeAlias = str | int


@dataclass(frozen=True)
class Floor:
    numerator: Dim
    divisor: int

    def __str__(self) -> str:
        numerator = str(self.numerator)
        return f"({numerator}) // {self.divisor}" if " " in numerator else f"{numerator} // {self.divisor}"


Atom: TypeAlias = Symbol | Floor


class Envelope(NamedTuple):
    """Linear bounds: an expression lies from `low` to `high` above the sum of each symbol times its slope."""

    slopes: Mapping[Symbol, Fraction]
    low: Fraction
    high: Fraction


@dataclass(frozen=True, repr=False)
class Dim:
    """A size as constant + the sum of coefficient * atom, in one normal form, so that `==` compares expressions."""

    constant: int = 0
    terms: frozenset[tuple[Atom, int]] = frozenset()

    @staticmethod
    def of(size: Dim | int) -> Dim:
        return size if isinstance(size, Dim) else Dim(size)

    @staticmethod
    def symbol(atom: Atom) -> Dim:
        return Dim(0, frozenset([(atom, 1)]))

    @staticmethod
    def total(sizes: Iterable[Dim]) -> Dim:
        listed = list(sizes)
        return _collect(sum(size.constant for size in listed), (term for size in listed for term in size.terms))

    @property
    def value(self) -> int | None:
        return None if self.terms else self.constant

    def symbols(self) -> set[Symbol]:
        found: set[Symbol] = set()
        for atom, _ in self.terms:
            found |= atom.numerator.symbols() if isinstance(atom, Floor) else {atom}
        return found

    @property
    def length(self) -> int:
        """The number of atoms in the expression, counting those inside others."""
        return sum(1 + (atom.numerator.length if isinstance(atom, Floor) else 0) for atom, _ in self.terms)

    @property
    def period(self) -> int:
        """A period of the floor divisions: along steps of this size in a symbol, the expression is linear."""
        return math.lcm(*(a.divisor * a.numerator.period for a, _ in self.terms if isinstance(a, Floor)))

    @cached_property
    def envelope(self) -> Envelope:
        slopes: dict[Symbol, Fraction] = {}
        low = high = Fraction(self.constant)
        for atom, coefficient in self.terms:
            if isinstance(atom, Floor):  # e // c lies from (e - c + 1) / c to e / c.
                inner, scale = atom.numerator.envelope, Fraction(coefficient, atom.divisor)
                ends = sorted([(inner.low - atom.divisor + 1) * scale, inner.high * scale])
                parts, low, high = {s: k * scale for s, k in inner.slopes.items()}, low + ends[0], high + ends[1]
            else:
                parts = {atom: Fraction(coefficient)}
            slopes |= {symbol: slopes.get(symbol, 0) + slope for symbol, slope in parts.items()}
        return Envelope(slopes, low, high)

    def evaluate(self, value_of: Callable[[Symbol], Any]) -> Any:
        """Evaluate the expression. A symbol's value may be anything with integer arithmetic, such as an array."""
        total = self.constant
        for atom, coefficient in self.terms:
            part = atom.numerator.evaluate(value_of) // atom.divisor if isinstance(atom, Floor) else value_of(atom)
            total = total + part * coefficient
        return total

    def substitute(self, values: Mapping[Symbol, Dim]) -> Dim:
        if not self.terms:
            return self
        parts = [Dim(self.constant)] if self.constant else []
        for atom, coefficient in self.terms:
            if isinstance(atom, Floor):
                parts.append(atom.numerator.substitute(values) // atom.divisor * coefficient)
            else:
                parts.append((values.get(atom) or Dim.symbol(atom)) * coefficient)
        return parts[0] if len(parts) == 1 else Dim.total(parts)

    def solve_for(self, symbol: Symbol) -> Dim | None:
        """Return the expression for `symbol` that makes this expression zero, or None if it cannot be isolated."""
        if not (coefficient := dict(self.terms).get(symbol, 0)):
            return None
        rest = Dim(self.constant, self.terms - {(symbol, coefficient)})
        if symbol in rest.symbols() or rest.constant % coefficient or any(c % coefficient for _, c in rest.terms):
            return None
        return _collect(-rest.constant // coefficient, ((atom, -c // coefficient) for atom, c in rest.terms))

    def factors(self) -> tuple[Dim, Dim]:
        """Return the greatest common divisor of the constant and the coefficients, and the expression divided by it."""
        common = math.gcd(self.constant, *(coefficient for _, coefficient in self.terms)) or 1
        return Dim(common), self // common

    @property
    def is_never_zero(self) -> bool:
        """Whether divisibility alone shows that the expression is never zero, as for 2 d + 1."""
        step = math.gcd(*(coefficient for _, coefficient in self.terms))
        return bool(self.constant % step if step else self.constant)

    def __add__(self, other: Dim | int) -> Dim:
        if not isinstance(other, Dim):
            return Dim(self.constant + other, self.terms)
        if not (self.terms and other.terms):
            return Dim(self.constant + other.constant, self.terms or other.terms)
        return _collect(self.constant + other.constant, [*self.terms, *other.terms])

    def __sub__(self, other: Dim | int) -> Dim:
        return self + other * -1

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __neg__(self) -> Dim:
        return self * -1

    def __mul__(self, factor: int) -> Dim:
        if isinstance(factor, Dim):
            return NotImplemented
        if factor == 1:
            return self
        return Dim(self.constant * factor, frozenset((atom, c * factor) for atom, c in self.terms if factor))

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, divisor: int) -> Dim:
        if divisor == 1 or not self.terms:
            return Dim(self.constant // divisor, self.terms)
        whole = _collect(self.constant // divisor, ((a, c // divisor) for a, c in self.terms if c % divisor == 0))
        rest = self - whole * divisor
        if not rest.terms:
            return whole
        if (common := math.gcd(divisor, *(c for _, c in rest.terms))) > 1:
            return whole + rest // common // (divisor // common)
        (atom, coefficient), *others = rest.terms
        if isinstance(atom, Floor) and coefficient == 1 and not others:
            # (e // a + b) // c = (e + a b) // (a c)
            return whole + (atom.numerator + atom.divisor * rest.constant) // (atom.divisor * divisor)
        return whole + Dim.symbol(Floor(rest, divisor))

    def __repr__(self) -> str:
        parts = []
        for atom, coefficient in sorted(self.terms, key=lambda term: (term[1] < 0, str(term[0]))):
            text = "?" if isinstance(atom, int) else str(atom)
            if isinstance(atom, Floor) and coefficient != 1:
                text = f"({text})"
            parts.append((coefficient, text if abs(coefficient) == 1 else f"{abs(coefficient)} * {text}"))
        if self.constant or not parts:
            parts.append((self.constant, str(abs(self.constant))))
        signed = "".join(f" {'-' if sign < 0 else '+'} {text}" for sign, text in parts)
        return signed[3:] if signed[1] == "+" else f"-{signed[3:]}"


def _collect(constant: int, terms: Iterable[tuple[Atom, int]]) -> Dim:
    coefficients: dict[Atom, int] = {}
    for atom, coefficient in terms:
        coefficients[atom] = coefficients.get(atom, 0) + coefficient
    return Dim(constant, frozenset(term for term in coefficients.items() if term[1]))

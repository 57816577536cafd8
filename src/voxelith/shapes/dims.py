"""Dimension expressions: affine in their symbols, with floor division by constants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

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


@dataclass(frozen=True, repr=False)
class Dim:
    """constant + the sum of coefficient * atom, in one normal form, so that `==` compares expressions."""

    constant: int = 0
    terms: frozenset[tuple[Atom, int]] = frozenset()

    @staticmethod
    def of(size: Dim | int) -> Dim:
        return size if isinstance(size, Dim) else Dim(size)

    @staticmethod
    def symbol(atom: Atom) -> Dim:
        return _collect(0, [(atom, 1)])

    @property
    def value(self) -> int | None:
        return None if self.terms else self.constant

    def symbols(self) -> set[Symbol]:
        found: set[Symbol] = set()
        for atom, _ in self.terms:
            found |= atom.numerator.symbols() if isinstance(atom, Floor) else {atom}
        return found

    def substitute(self, values: Mapping[Symbol, Dim]) -> Dim:
        if not self.terms:
            return self
        total = Dim(self.constant)
        for atom, coefficient in self.terms:
            if isinstance(atom, Floor):
                total += atom.numerator.substitute(values) // atom.divisor * coefficient
            else:
                total += (values[atom] if atom in values else Dim.symbol(atom)) * coefficient
        return total

    def solve_for(self, symbol: Symbol) -> Dim | None:
        """The expression for `symbol` that makes this one zero, where a single one does."""
        coefficient = dict(self.terms).get(symbol, 0)
        rest = self - Dim.symbol(symbol) * coefficient
        if not coefficient or symbol in rest.symbols() or any(c % coefficient for _, c in rest.terms):
            return None
        if rest.constant % coefficient:
            return None
        return _collect(-rest.constant // coefficient, ((atom, -c // coefficient) for atom, c in rest.terms))

    def __add__(self, other: Dim | int) -> Dim:
        other = Dim.of(other)
        return _collect(self.constant + other.constant, [*self.terms, *other.terms])

    def __sub__(self, other: Dim | int) -> Dim:
        return self + other * -1

    def __mul__(self, factor: int) -> Dim:
        return _collect(self.constant * factor, ((atom, c * factor) for atom, c in self.terms))

    def __floordiv__(self, divisor: int) -> Dim:
        whole = _collect(self.constant // divisor, ((a, c // divisor) for a, c in self.terms if c % divisor == 0))
        rest = self - whole * divisor
        if not rest.terms:
            return whole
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

"""Values in a kernel: their base, conditions, integers and variables."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, Self, TypeAlias, TypeVar

if TYPE_CHECKING:
    from voxelith.backends.cpu.builder.function import Builder


@dataclass(frozen=True, eq=False)
class Register:
    k: Builder
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, instruction: str) -> Self:
        """The result of an instruction that gives another value of this type."""
        return replace(self, name=self.k.assign(instruction))


_V = TypeVar("_V", bound=Register)


class Condition(Register):
    """One truth value, or one for each lane: a mask."""

    def __and__(self, other: Condition) -> Condition:
        return self.k.emit(Condition, self.type, f"and {self}, {other.name}")

    def __or__(self, other: Condition) -> Condition:
        return self.k.emit(Condition, self.type, f"or {self}, {other.name}")

    def __invert__(self) -> Condition:
        return self.k.emit(Condition, self.type, f"icmp eq {self}, zeroinitializer")

    def select(self, then: _V, otherwise: _V) -> _V:
        return then.like(f"select {self}, {then}, {otherwise}, !unpredictable !{{}}")

    def as_int(self) -> Int:
        return self.select(self.k.index(1), self.k.index(0))

    def any(self) -> Condition:
        name = f"vector.reduce.or.v{self.k.lanes}i1"
        return self.k.intrinsic(Condition, "i1", name, self)

    def lanes(self) -> Condition:
        """One truth value, in every lane."""
        return Condition(self.k, self.k.of("i1"), self.k.broadcast(self).name)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's condition is not known while it is generated: use Builder.when")


class Int(Register):
    def _binary(self, instruction: str, other: Index) -> Int:
        return self.k.emit(Int, "i64", f"{instruction} {self}, {self.k.index(other).name}")

    def _compare(self, predicate: str, other: Index) -> Condition:
        return self.k.emit(Condition, "i1", f"icmp {predicate} {self}, {self.k.index(other).name}")

    def __add__(self, other: Index) -> Int:
        return self._binary("add", other)

    def __sub__(self, other: Index) -> Int:
        return self._binary("sub", other)

    def __rsub__(self, other: int) -> Int:
        return self.k.index(other) - self

    def __mul__(self, other: Index) -> Int:
        return self._binary("mul", other)

    def __and__(self, other: Index) -> Int:
        return self._binary("and", other)

    def __floordiv__(self, other: Index) -> Int:
        """Of numbers that are not negative, as is `%`."""
        return self._binary("udiv", other)

    def __mod__(self, other: Index) -> Int:
        return self._binary("urem", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Index) -> Condition:
        return self._compare("slt", other)

    def __gt__(self, other: Index) -> Condition:
        return self._compare("sgt", other)

    def __le__(self, other: Index) -> Condition:
        return self._compare("sle", other)

    def equals(self, other: Index) -> Condition:
        return self._compare("eq", other)

    def within(self, size: Index) -> Condition:
        """0 <= self < size"""
        return self._compare("ult", size)

    def min(self, other: Index) -> Int:
        return self.k.intrinsic(Int, "i64", "smin.i64", self, self.k.index(other))

    def max(self, other: Index) -> Int:
        return self.k.intrinsic(Int, "i64", "smax.i64", self, self.k.index(other))

    def ceil_div(self, divisor: Index) -> Int:
        return (self + divisor - 1) // divisor

    def digits(self, *sizes: Index) -> list[Int]:
        """The indices, slowest first, of this position in an array of shape (anything, *sizes)."""
        rest, found = self, []
        for size in reversed(sizes):
            found.append(rest % size)
            rest //= size
        return [rest, *reversed(found)]


Index: TypeAlias = Int | int


class Variable(Generic[_V]):
    """A value that changes across iterations and branches. It lives in a register."""

    def __init__(self, initial: _V) -> None:
        self._like = initial
        self._slot = initial.k.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> _V:
        like = self._like
        return like.like(f"load {like.type}, {self._slot}")

    @value.setter
    def value(self, value: _V) -> None:
        value.k.write(f"store {value}, {self._slot}")

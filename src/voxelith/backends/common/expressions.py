"""The arithmetic in which formulas are written. Each back end's values in a kernel provide it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from voxelith.shapes.dtypes import BOOL, DType, Number, arithmetic

BYTE = np.dtype(np.uint8)


def register_dtype(dtype: DType) -> DType:
    """What a kernel holds it as: halves as float32, and bools as bytes."""
    return BYTE if dtype == BOOL else arithmetic(dtype)


class Expression(ABC):
    """Many numbers at once. A Python number beside one takes its dtype. Comparisons give conditions, with &, | and ~.

    Its dtype is a `register_dtype`.
    """

    k: Any  # the `Builder` of its kernel
    dtype: DType

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @abstractmethod
    def full(self, value: Any) -> Self:
        """A number with its dtype. An expression stays as it is."""

    @abstractmethod
    def binary(self, operator: str, other: Any) -> Self:
        """By Python's symbol. "//" is of integers that are taken as unsigned, and its divisor must not be zero."""

    @abstractmethod
    def compare(self, operator: str, other: Any) -> Any:
        """False beside a NaN."""

    @abstractmethod
    def where(self, condition: Any, otherwise: Any) -> Self:
        """Itself where the condition holds. None holds everywhere."""

    @abstractmethod
    def fma(self, factor: Any, addend: Any) -> Self:
        """self * factor + addend"""

    @abstractmethod
    def __neg__(self) -> Self: ...

    @abstractmethod
    def abs(self) -> Self: ...

    @abstractmethod
    def sqrt(self) -> Self: ...

    @abstractmethod
    def with_sign_of(self, other: Self) -> Self: ...

    @abstractmethod
    def astype(self, dtype: DType) -> Self:
        """As `ops.Cast`. Halves are rounded and come back as float32."""

    @abstractmethod
    def bits(self, dtype: DType | None = None) -> Self:
        """The same bits as another dtype, by default as signed integers."""

    def __add__(self, other: Any) -> Self:
        return self.binary("+", other)

    def __sub__(self, other: Any) -> Self:
        return self.binary("-", other)

    def __rsub__(self, other: float) -> Self:
        return self.full(other) - self

    def __mul__(self, other: Any) -> Self:
        return self.binary("*", other)

    def __truediv__(self, other: Any) -> Self:
        return self.binary("/", other)

    def __rtruediv__(self, other: float) -> Self:
        return self.full(other) / self

    def __floordiv__(self, divisor: Any) -> Self:
        return self.binary("//", divisor)

    def __and__(self, other: Any) -> Self:
        return self.binary("&", other)

    def __or__(self, other: Any) -> Self:
        return self.binary("|", other)

    def __xor__(self, other: Any) -> Self:
        return self.binary("^", other)

    def __lshift__(self, places: Any) -> Self:
        return self.binary("<<", places)

    def __rshift__(self, places: Any) -> Self:
        return self.binary(">>", places)

    def __lt__(self, other: Any) -> Any:
        return self.compare("<", other)

    def __gt__(self, other: Any) -> Any:
        return self.compare(">", other)

    def __le__(self, other: Any) -> Any:
        return self.compare("<=", other)

    def __ge__(self, other: Any) -> Any:
        return self.compare(">=", other)

    def equals(self, other: Any) -> Any:
        return self.compare("==", other)

    def is_nan(self) -> Any:
        return ~self.equals(self)

    def at_least(self, bound: Any) -> Self:
        """A NaN stays, and a bound of NaN has no effect. So it is one instruction."""
        return self.full(bound).where(self < bound, self)

    def at_most(self, bound: Any) -> Self:
        return self.full(bound).where(self > bound, self)


X = TypeVar("X", bound=Expression)


class Builder(Protocol[X]):
    def vector(self, value: Number, dtype: DType) -> X: ...

    def repeat(self, count: int, step: Callable[..., Sequence[X]], *state: X) -> Sequence[X]:
        """Takes the state through `step` so many times, in a loop of the kernel's."""

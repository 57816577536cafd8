"""The arithmetic in which formulas are written. Each back end's values in a kernel provide it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from voxelith.shapes.dtypes import BOOL, DType, Number, arithmetic

BYTE = np.dtype(np.uint8)


def register_dtype(dtype: DType) -> DType:
    """Return the dtype in which a kernel holds values of this one: float32 for 16-bit floats, and bytes for bools."""
    return BYTE if dtype == BOOL else arithmetic(dtype)


class Expression(ABC):
    """A value inside a kernel, which holds many numbers at once. Its dtype is a `register_dtype`.

    A Python number that is combined with an expression takes its dtype. Comparisons give conditions, which support &, |
    and ~.
    """

    k: Any  # the `Builder` of its kernel
    dtype: DType

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @abstractmethod
    def full(self, value: Any) -> Self:
        """Return a number as an expression of this dtype. An expression is returned as it is."""

    @abstractmethod
    def binary(self, operator: str, other: Any) -> Self:
        """Apply the operator with this Python symbol. "//" takes integers as unsigned, and must not divide by zero."""

    @abstractmethod
    def compare(self, operator: str, other: Any) -> Any:
        """Return the condition that the comparison holds. It is false if either side is NaN."""

    @abstractmethod
    def where(self, condition: Any, otherwise: Any) -> Self:
        """Return this expression where the condition holds, and `otherwise` elsewhere. None holds everywhere."""

    @abstractmethod
    def fma(self, factor: Any, addend: Any) -> Self:
        """Return self * factor + addend."""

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
        """Convert as `ops.Cast` does. For a 16-bit float, the values are rounded to it but held as float32."""

    @abstractmethod
    def bits(self, dtype: DType | None = None) -> Self:
        """Reinterpret the bits as another dtype, by default as signed integers."""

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
        """Return the maximum with a bound, in one instruction: a NaN stays, and a bound of NaN has no effect."""
        return self.full(bound).where(self < bound, self)

    def at_most(self, bound: Any) -> Self:
        return self.full(bound).where(self > bound, self)


X = TypeVar("X", bound=Expression)


class Builder(Protocol[X]):
    def vector(self, value: Number, dtype: DType) -> X: ...

    def repeat(self, count: int, step: Callable[..., Sequence[X]], *state: X) -> Sequence[X]:
        """Emit a loop that takes the state through `step` so many times, and return the final state."""

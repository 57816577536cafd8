"""Vectors of floats or integers. A number beside one takes its dtype; two vectors must have the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from voxelith.cpu.builder import conversions
from voxelith.cpu.builder.scalars import Condition, Int, Register
from voxelith.shapes.dtypes import DType


@dataclass(frozen=True, eq=False)
class Vector(Register):
    dtype: DType

    @property
    def suffix(self) -> str:
        """Of the intrinsics that take it."""
        return f"v{self.k.lanes}{'f' if self.is_float else 'i'}{8 * self.dtype.itemsize}"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def full(self, value: Lanes) -> Vector:
        vector = self.k.vector(value, self.dtype)
        assert vector.dtype == self.dtype, f"{vector.dtype} meets {self.dtype}"
        return vector

    def _pick(self, floats: str, signed: str, unsigned: str | None = None) -> str:
        return {"f": floats, "i": signed, "u": unsigned or signed}[self.dtype.kind]

    def _binary(self, instruction: str, other: Lanes) -> Vector:
        return self.like(f"{instruction} {self}, {self.full(other).name}")

    def _compare(self, predicate: str, other: Lanes) -> Condition:
        instruction = f"{self._pick('fcmp', 'icmp')} {predicate} {self}, {self.full(other).name}"
        return self.k.emit(Condition, self.k.of("i1"), instruction)

    def _intrinsic(self, name: str, *others: Lanes) -> Vector:
        result = self.k.intrinsic(Register, self.type, f"{name}.{self.suffix}", self, *map(self.full, others))
        return self.k.typed(result, self.dtype)

    def __add__(self, other: Lanes) -> Vector:
        return self._binary(self._pick("fadd", "add"), other)

    def __sub__(self, other: Lanes) -> Vector:
        return self._binary(self._pick("fsub", "sub"), other)

    def __rsub__(self, other: float) -> Vector:
        return self.full(other) - self

    def __mul__(self, other: Lanes) -> Vector:
        return self._binary(self._pick("fmul", "mul"), other)

    def __truediv__(self, other: Lanes) -> Vector:
        return self._binary("fdiv", other)

    def __floordiv__(self, divisor: Lanes) -> Vector:
        """Of integers that are taken as unsigned. The divisor must not be zero."""
        return self._binary("udiv", divisor)

    def __rtruediv__(self, other: float) -> Vector:
        return self.full(other) / self

    def __neg__(self) -> Vector:
        return self.like(f"fneg {self}") if self.is_float else 0 - self

    def __and__(self, other: Lanes) -> Vector:
        return self._binary("and", other)

    def __or__(self, other: Lanes) -> Vector:
        return self._binary("or", other)

    def __xor__(self, other: Lanes) -> Vector:
        return self._binary("xor", other)

    def __lshift__(self, places: int) -> Vector:
        return self._binary("shl", places)

    def __rshift__(self, places: int) -> Vector:
        return self._binary(self._pick("", "ashr", "lshr"), places)

    def __lt__(self, other: Lanes) -> Condition:
        return self._compare(self._pick("olt", "slt", "ult"), other)

    def __gt__(self, other: Lanes) -> Condition:
        return self._compare(self._pick("ogt", "sgt", "ugt"), other)

    def __le__(self, other: Lanes) -> Condition:
        return self._compare(self._pick("ole", "sle", "ule"), other)

    def __ge__(self, other: Lanes) -> Condition:
        return self._compare(self._pick("oge", "sge", "uge"), other)

    def equals(self, other: Lanes) -> Condition:
        return self._compare(self._pick("oeq", "eq"), other)

    def is_nan(self) -> Condition:
        return self._compare(self._pick("uno", "ne"), self)

    def is_ordered_with(self, other: Vector) -> Condition:
        """Neither is NaN."""
        return self._compare("ord", other)

    def where(self, condition: Condition | None, otherwise: Lanes) -> Vector:
        """Itself where the condition holds. None holds everywhere."""
        return self if condition is None else condition.select(self, self.full(otherwise))

    def at_least(self, bound: Lanes) -> Vector:
        """A NaN stays, and a bound of NaN has no effect. So it is one instruction."""
        return self.full(bound).where(self < bound, self)

    def at_most(self, bound: Lanes) -> Vector:
        return self.full(bound).where(self > bound, self)

    def fma(self, factor: Lanes, addend: Lanes) -> Vector:
        """self * factor + addend"""
        return self._intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def __abs__(self) -> Vector:
        return self._intrinsic("fabs") if self.is_float else (-self).where(self < 0, self)

    def sqrt(self) -> Vector:
        return self._intrinsic("sqrt")

    def with_sign_of(self, other: Vector) -> Vector:
        return self._intrinsic("copysign", other)

    def astype(self, dtype: DType) -> Vector:
        """As `ops.Cast`. Halves are rounded and come back as float32; bools come as bytes."""
        return conversions.convert(self, dtype)

    def bits(self, dtype: DType | None = None) -> Vector:
        """The same bits as another dtype, by default as signed integers."""
        return self.k.convert("bitcast", self, np.dtype(f"i{self.dtype.itemsize}") if dtype is None else dtype)

    def shuffle(self, other: Vector, lanes: Sequence[int]) -> Vector:
        """The given lanes of this vector followed by `other`."""
        return self.like(f"shufflevector {self}, {other}, {self.k.literal('i32', lanes)}")

    def permute(self, lanes: Vector) -> Vector:
        """As `shuffle`, by lanes that are known only when it runs. LLVM finds the instruction, where there is one."""
        lanes, result = lanes & (self.k.lanes - 1), self
        for lane in range(self.k.lanes):
            result = self.like(f"insertelement {result}, {self.lane(lanes.lane(lane))}, i32 {lane}")
        return result

    def lane(self, index: Register | int) -> Register:
        position = f"i32 {index}" if isinstance(index, int) else index
        return self.k.emit(Register, conversions.element_type(self.dtype), f"extractelement {self}, {position}")


Lanes: TypeAlias = Vector | Int | float

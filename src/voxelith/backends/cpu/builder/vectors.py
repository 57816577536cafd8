"""Vectors of floats or integers. A number beside one takes its dtype; two vectors must have the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from voxelith.backends.common.expressions import Expression
from voxelith.backends.cpu.builder import conversions
from voxelith.backends.cpu.builder.scalars import Condition, Int, Register
from voxelith.shapes.dtypes import DType

# For floats, signed integers and unsigned ones.
_INSTRUCTIONS = {
    "+": ("fadd", "add"),
    "-": ("fsub", "sub"),
    "*": ("fmul", "mul"),
    "/": ("fdiv", ""),
    "//": ("", "udiv"),
    "&": ("", "and"),
    "|": ("", "or"),
    "^": ("", "xor"),
    "<<": ("", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_PREDICATES = {
    "<": ("olt", "slt", "ult"),
    ">": ("ogt", "sgt", "ugt"),
    "<=": ("ole", "sle", "ule"),
    ">=": ("oge", "sge", "uge"),
    "==": ("oeq", "eq"),
}


@dataclass(frozen=True, eq=False)
class Vector(Register, Expression):
    dtype: DType

    @property
    def suffix(self) -> str:
        """Of the intrinsics that take it."""
        return f"v{self.k.lanes}{'f' if self.is_float else 'i'}{8 * self.dtype.itemsize}"

    def full(self, value: Lanes) -> Vector:
        vector = self.k.vector(value, self.dtype)
        assert vector.dtype == self.dtype, f"{vector.dtype} meets {self.dtype}"
        return vector

    def _pick(self, floats: str, signed: str, unsigned: str | None = None) -> str:
        return {"f": floats, "i": signed, "u": unsigned or signed}[self.dtype.kind]

    def binary(self, operator: str, other: Lanes) -> Vector:
        return self.like(f"{self._pick(*_INSTRUCTIONS[operator])} {self}, {self.full(other).name}")

    def compare(self, operator: str, other: Lanes) -> Condition:
        return self._compare(self._pick(*_PREDICATES[operator]), other)

    def _compare(self, predicate: str, other: Lanes) -> Condition:
        instruction = f"{self._pick('fcmp', 'icmp')} {predicate} {self}, {self.full(other).name}"
        return self.k.emit(Condition, self.k.of("i1"), instruction)

    def _intrinsic(self, name: str, *others: Lanes) -> Vector:
        result = self.k.intrinsic(Register, self.type, f"{name}.{self.suffix}", self, *map(self.full, others))
        return self.k.typed(result, self.dtype)

    def __neg__(self) -> Vector:
        return self.like(f"fneg {self}") if self.is_float else 0 - self

    def is_nan(self) -> Condition:
        return self._compare(self._pick("uno", "ne"), self)

    def is_ordered_with(self, other: Vector) -> Condition:
        """Neither is NaN."""
        return self._compare("ord", other)

    def where(self, condition: Condition | None, otherwise: Lanes) -> Vector:
        return self if condition is None else condition.select(self, self.full(otherwise))

    def fma(self, factor: Lanes, addend: Lanes) -> Vector:
        return self._intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def abs(self) -> Vector:
        return self._intrinsic("fabs") if self.is_float else (-self).where(self < 0, self)

    def sqrt(self) -> Vector:
        return self._intrinsic("sqrt")

    def with_sign_of(self, other: Vector) -> Vector:
        return self._intrinsic("copysign", other)

    def astype(self, dtype: DType) -> Vector:
        return conversions.convert(self, dtype)

    def bits(self, dtype: DType | None = None) -> Vector:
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

"""The third layer of the builder: vectors of floats or integers, lane masks, and conversions between dtypes.

A Python number beside a vector takes its dtype, and two vectors must have the same one. float16 and bfloat16 exist
only in memory, as 16-bit integers. A bool is a byte that is 0 or 1.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from voxelith.backends.common.expressions import BYTE, Expression, register_dtype
from voxelith.backends.common.functions import narrowed_for_half, saturated
from voxelith.backends.cpu.builder.emitter import Register
from voxelith.backends.cpu.builder.half_floats import HALF_BITS, from_bfloat16, from_float16, to_bfloat16, to_float16
from voxelith.backends.cpu.builder.scalars import Condition, Index, Int, ScalarBuilder, Variable
from voxelith.shapes.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, Number, as_numpy, is_half

# Each operator's instruction for floats, for signed integers and, if it differs, for unsigned ones.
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
    k: VectorBuilder
    dtype: DType

    @property
    def suffix(self) -> str:
        """The suffix that names this vector's type in LLVM's intrinsics, such as "v8f32"."""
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
        """Return the mask of the lanes in which neither vector is NaN."""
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
        return _convert(self, dtype)

    def bits(self, dtype: DType | None = None) -> Vector:
        return self.k.convert("bitcast", self, np.dtype(f"i{self.dtype.itemsize}") if dtype is None else dtype)

    def shuffle(self, other: Vector, lanes: Sequence[int]) -> Vector:
        """Return a vector of the given lanes, which are numbered through this vector and then through `other`."""
        return self.like(f"shufflevector {self}, {other}, {self.k.literal('i32', lanes)}")

    def permute(self, lanes: Vector) -> Vector:
        """Reorder the lanes by numbers that are known only at run time. LLVM finds the instruction, if there is one."""
        lanes, result = lanes & (self.k.lanes - 1), self
        for lane in range(self.k.lanes):
            result = self.like(f"insertelement {result}, {self.lane(lanes.lane(lane))}, i32 {lane}")
        return result

    def lane(self, index: Register | int) -> Register:
        position = f"i32 {index}" if isinstance(index, int) else index
        return self.k.emit(Register, element_type(self.dtype), f"extractelement {self}, {position}")


Lanes: TypeAlias = Vector | Int | float


class VectorBuilder(ScalarBuilder):
    """Adds vectors, masks and loops over vectors. `dtype` is the default for new vectors."""

    def number(self, name: str, dtype: DType) -> Vector:
        """Return an argument that was passed as a float, in every lane."""
        return self.vector(self.argument(name), INT64).bits(FLOAT64).astype(dtype)

    def vector(self, value: Vector | Int | Number, dtype: DType | None = None) -> Vector:
        """Return a vector with a number in every lane. A vector is returned as it is."""
        dtype = register_dtype(self.dtype if dtype is None else dtype)
        if isinstance(value, Vector):
            return value
        if isinstance(value, Int):
            return self.typed(self.broadcast(value), INT64).astype(dtype)
        text = "0x" + struct.pack(">d", dtype.type(value)).hex() if dtype.kind == "f" else int(value)
        return self.typed(self.literal(element_type(dtype), [text] * self.lanes), dtype)

    def lane_numbers(self, dtype: DType = INT64) -> Vector:
        return self.typed(self.iota(element_type(dtype)), dtype)

    def repeat(self, count: int, step: Callable[..., Sequence[Vector]], *state: Vector) -> list[Vector]:
        variables = list(map(Variable, state))
        with self.loop(count):
            for variable, value in zip(variables, step(*(v.value for v in variables)), strict=True):
                variable.value = value
        return [variable.value for variable in variables]

    def mask(self, first: Index, stop: Index) -> Condition:
        """Return the mask of the lanes from `first` up to `stop`, either of which may lie outside the vector."""

        def below(bound: Index) -> Condition:
            lane = self.emit(Register, "i32", f"trunc {self.index(bound).max(0).min(self.lanes)} to i32")
            return self.emit(Condition, self.of("i1"), f"icmp slt {self.iota('i32')}, {self.broadcast(lane).name}")

        return below(stop) & ~below(first)

    def masks(self, first: Index, stop: Index) -> Iterator[Condition | None]:
        """Yield `mask(first, stop)`. Where masks are slow, emit the caller's body for full vectors too, with None."""
        if self.target.cheap_masks:
            yield self.mask(first, stop)
            return
        for full in self.cases((self.index(first) < 1) & (self.index(stop) > self.lanes - 1)):
            yield None if full else self.mask(first, stop)

    def vectors(self, count: Index, start: Index = 0) -> Iterator[tuple[Int, Condition | None]]:
        """Emit a loop over the whole vectors from `start` up to `count`, and its body once more for a partial one."""
        rest = (self.index(count) - start) & (self.lanes - 1)
        with self.loop(start, count - rest, self.lanes) as index:
            yield index, None
        with self.when(rest > 0):
            yield count - rest, self.mask(0, rest)

    def typed(self, value: Register, dtype: DType) -> Vector:
        return Vector(self, value.type, value.name, dtype)

    def convert(self, instruction: str, value: Register, dtype: DType) -> Vector:
        vector = self.of(element_type(dtype))
        return self.typed(self.emit(Register, vector, f"{instruction} {value} to {vector}"), dtype)


def memory_dtype(dtype: DType) -> DType:
    return HALF_BITS if is_half(dtype) else register_dtype(dtype)


def element_type(dtype: DType) -> str:
    return {"f": "float", "d": "double"}.get(dtype.char, f"i{8 * dtype.itemsize}")


def _convert(x: Vector, dtype: DType) -> Vector:
    k = x.k
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return k.convert("zext", ~x.equals(0), BYTE)
    if is_half(dtype):
        return from_memory(to_memory(x, dtype), dtype)
    wider = dtype.itemsize > x.dtype.itemsize
    if dtype.kind == "f":
        return k.convert({"f": "fpext" if wider else "fptrunc", "i": "sitofp", "u": "uitofp"}[x.dtype.kind], x, dtype)
    if x.is_float:
        return saturated(x, dtype, partial(k.convert, "fptosi" if dtype.kind == "i" else "fptoui"))
    if dtype.itemsize == x.dtype.itemsize:
        return x.bits(dtype)
    return k.convert(("sext" if x.dtype.kind == "i" else "zext") if wider else "trunc", x, dtype)


def from_memory(stored: Vector, dtype: DType) -> Vector:
    k = stored.k
    if not is_half(dtype):
        return stored
    if as_numpy(dtype) != np.float16:
        return from_bfloat16(stored)
    if k.target.converts_float16:
        return k.convert("fpext", k.emit(Register, k.of("half"), f"bitcast {stored} to {k.of('half')}"), FLOAT32)
    return from_float16(stored)


def to_memory(x: Vector, dtype: DType) -> Vector:
    k = x.k
    if not is_half(dtype):
        return _convert(x, dtype)
    x = narrowed_for_half(x)
    bits = x.bits()
    if as_numpy(dtype) != np.float16:
        return to_bfloat16(x, bits)
    if k.target.converts_float16:
        return k.convert("bitcast", k.emit(Register, k.of("half"), f"fptrunc {x} to {k.of('half')}"), HALF_BITS)
    return to_float16(x, bits)

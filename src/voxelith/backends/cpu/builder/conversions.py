"""Between dtypes. Halves exist only in memory, as 16-bit integers; a bool is a byte that is 0 or 1.

Where a CPU lacks an instruction, LLVM would call a library that a kernel cannot reach. Those cases are spelt out.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from voxelith.backends.common.expressions import BYTE, register_dtype
from voxelith.backends.common.functions import narrowed_for_half, saturated
from voxelith.backends.cpu.builder.scalars import Register
from voxelith.shapes.dtypes import BOOL, FLOAT32, INT32, DType, is_half

if TYPE_CHECKING:
    from voxelith.backends.cpu.builder.vectors import Vector

_HALF_BITS = np.dtype(np.uint16)


def memory_dtype(dtype: DType) -> DType:
    return _HALF_BITS if is_half(dtype) else register_dtype(dtype)


def element_type(dtype: DType) -> str:
    return {"f": "float", "d": "double"}.get(dtype.char, f"i{8 * dtype.itemsize}")


def convert(x: Vector, dtype: DType) -> Vector:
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
    if dtype != np.float16:
        return (stored.astype(INT32) << 16).bits(FLOAT32)
    if k.target.converts_float16:
        return k.convert("fpext", k.emit(Register, k.of("half"), f"bitcast {stored} to {k.of('half')}"), FLOAT32)
    bits = stored.astype(INT32)
    size = bits & 0x7FFF
    normal = ((size << 13) + (112 << 23)).where(size < 0x7C00, (size << 13) | 0x7F800000).bits(FLOAT32)
    return normal.where(size >= 0x400, size.astype(FLOAT32) * 2.0**-24).with_sign_of((bits << 16).bits(FLOAT32))


def to_memory(x: Vector, dtype: DType) -> Vector:
    k = x.k
    if not is_half(dtype):
        return convert(x, dtype)
    x = narrowed_for_half(x)
    bits = x.bits()
    if dtype != np.float16:
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return nearest.where(~x.is_nan(), 0x7FC0).astype(_HALF_BITS)
    if k.target.converts_float16:
        return k.convert("bitcast", k.emit(Register, k.of("half"), f"fptrunc {x} to {k.of('half')}"), _HALF_BITS)
    size = bits & 0x7FFFFFFF
    normal = ((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13).at_most(0x7C00)
    # Beside a half, a float32's last place is worth 2^-24, which is that of the smallest float16s.
    small = (x.abs() + 0.5).bits() - (126 << 23)
    magnitude = normal.where(size >= 113 << 23, small).where(~x.is_nan(), 0x7E00)
    return (magnitude | ((bits >> 16) & 0x8000)).astype(_HALF_BITS)

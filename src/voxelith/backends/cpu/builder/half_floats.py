"""Conversions between float32 and the bits of a 16-bit float, in integer arithmetic.

Where a CPU has no instruction for one of these, LLVM would call a library that a kernel cannot reach.
"""

import numpy as np

from voxelith.backends.common.expressions import X
from voxelith.shapes.dtypes import FLOAT32, INT32

HALF_BITS = np.dtype(np.uint16)


def from_bfloat16(stored: X) -> X:
    return (stored.astype(INT32) << 16).bits(FLOAT32)


def from_float16(stored: X) -> X:
    bits = stored.astype(INT32)
    size = bits & 0x7FFF
    normal = ((size << 13) + (112 << 23)).where(size < 0x7C00, (size << 13) | 0x7F800000).bits(FLOAT32)
    return normal.where(size >= 0x400, size.astype(FLOAT32) * 2.0**-24).with_sign_of((bits << 16).bits(FLOAT32))


def to_bfloat16(x: X, bits: X) -> X:
    """Round to the nearest, with ties to even. `bits` holds the bits of x."""
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return nearest.where(~x.is_nan(), 0x7FC0).astype(HALF_BITS)


def to_float16(x: X, bits: X) -> X:
    """Round to the nearest, with ties to even. `bits` holds the bits of x."""
    size = bits & 0x7FFFFFFF
    normal = ((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13).at_most(0x7C00)
    # Once 0.5 is added, a float32's last place is worth 2^-24, as is that of the subnormal float16s.
    small = (x.abs() + 0.5).bits() - (126 << 23)
    magnitude = normal.where(size >= 113 << 23, small).where(~x.is_nan(), 0x7E00)
    return (magnitude | ((bits >> 16) & 0x8000)).astype(HALF_BITS)

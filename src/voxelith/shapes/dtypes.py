"""Element types, and the one rule by which they combine.

Kinds rank as bool < integer < float. The result is of the highest kind among the operands, and is the narrowest type
that holds every array of that kind. A Python number counts for its kind only. Where no array is of the result's kind,
it is int64 or float32.
"""

from collections.abc import Iterable
from functools import reduce
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from voxelith.errors import DTypeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = bool | int | float

BOOL, INT32, INT64, UINT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "i4", "i8", "u8", "f4", "f8"))
# How a plan in half precision stores a float32 tensor. It has the bits of a float16, and no caller ever sees it. It is
# a dtype of its own because kernels record the range of what they store in it, and may read a little past its ends.
STORED_HALF = np.dtype([("half", np.float16)])


def parse_dtype(where: str, given: Any) -> DType:
    name = str(given).removeprefix("torch.")
    if name == "bfloat16":
        import_module("ml_dtypes")  # It teaches NumPy the name, and is slow to import.
    try:
        dtype = np.dtype(name if name == "bfloat16" or type(given).__module__ == "torch" else given)
    except (TypeError, ValueError) as error:
        raise DTypeError(f"{where}: {given!r} is not a dtype.") from error
    if given is None or not is_supported(dtype):
        raise DTypeError(f"{where}: the dtype must be bool, an integer or a float of up to 64 bits, not {given}.")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_supported(dtype: DType) -> bool:
    return dtype.kind in "bui" or is_float(dtype)


def is_float(dtype: DType) -> bool:
    return dtype.char in "efd" or dtype.type.__name__ == "bfloat16" or (dtype.char == "V" and dtype == STORED_HALF)


def as_numpy(dtype: DType) -> DType:
    """Return the dtype in which NumPy can write numbers that a kernel reads as this one."""
    return np.dtype(np.float16) if dtype == STORED_HALF else dtype


def dtype_name(dtype: DType) -> str:
    return "stored half" if dtype == STORED_HALF else dtype.name


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def arithmetic(dtype: DType) -> DType:
    """Return the dtype that arithmetic on this one is done in. float16 and bfloat16 are only storage formats."""
    return FLOAT32 if is_half(dtype) else dtype


def promote(operands: Iterable[DType | Number], fractional: bool = False) -> DType:
    """Return the dtype that the operands combine to.

    `fractional` is for an op that makes fractions of whole numbers. It acts as if a Python float took part.
    """
    listed: list[DType | Number] = [*operands, 0.5 if fractional else False]
    kind = max(map(_kind, listed))
    arrays = {x for x in listed if isinstance(x, np.dtype) and _kind(x) == kind}
    if len(arrays) < 2:
        return arrays.pop() if arrays else (BOOL, INT64, FLOAT32)[kind]
    result = reduce(np.promote_types, map(arithmetic, arrays))
    if _kind(result) != kind:
        raise DTypeError(f"no integer type holds both {' and '.join(sorted(map(str, arrays)))}: cast one of them.")
    return result


def extremes(dtype: DType) -> tuple[Number, Number]:
    """Return the dtype's lowest and highest values, which for floats are the infinities."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def lowest_finite(dtype: DType) -> Number:
    if not is_float(dtype):
        return extremes(dtype)[0]
    # As an integer, the lowest finite float's bit pattern is one less than that of minus infinity.
    return float((np.array([-np.inf], dtype).view(f"u{dtype.itemsize}") - 1).view(dtype)[0])


def _kind(operand: DType | Number) -> int:
    if isinstance(operand, np.dtype):
        return 2 if is_float(operand) else int(operand != BOOL)
    return 2 if isinstance(operand, float) else int(not isinstance(operand, bool))

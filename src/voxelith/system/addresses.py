"""Between arrays and the addresses that generated code takes."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_pointer_at, _DATA_FIELD = ctypes.c_int64.from_address, object.__basicsize__


def address(array: NDArray[Any]) -> int:
    """Return the address of an array's first element.

    NumPy's C interface puts it right after the object's header. `.ctypes.data` takes longer than a small kernel.
    """
    return _pointer_at(id(array) + _DATA_FIELD).value


def array_at(first: int, shape: tuple[int, ...], byte_strides: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an array over memory that something else keeps alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {"shape": shape, "strides": tuple(byte_strides), "typestr": f"V{dtype.itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (first, False)})).view(dtype)

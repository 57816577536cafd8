"""From what a caller passes to what a kernel can read, and back to the caller's type of array."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from voxelith.errors import DTypeError
from voxelith.ir import Array
from voxelith.shapes.dtypes import is_supported, parse_dtype

# From dlpack.h: two type codes, and where the code lies in each kind of capsule.
_UNSIGNED, _BFLOAT = 1, 4
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_array(value: Any, name: str) -> Array:
    """Any strides will do. Only data in foreign byte order, or off its natural alignment, is copied."""
    array = view_of(value, name)
    if not (array.dtype.isnative and array.flags.aligned):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def view_of(value: Any, name: str) -> Array:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise DTypeError(f"{name} is a masked array, whose mask would be ignored: pass its .filled() instead.")
    if getattr(value, "is_neg", bool)():  # DLPack would drop the sign.
        raise DTypeError(f"{name} is negated lazily: pass its .resolve_neg() instead.")
    try:
        if not _is_foreign(value):
            array = np.asarray(value)
        elif "bfloat16" in str(getattr(value, "dtype", "")):
            array = np.from_dlpack(_Retyped(value, _UNSIGNED)).view(parse_dtype(name, "bfloat16"))
        else:
            array = np.from_dlpack(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise DTypeError(f"{name} cannot be read as an array in main memory: {error}") from error
    if not is_supported(array.dtype):
        raise DTypeError(f"{name} must be an array of real numbers, not {type(value).__name__} ({array.dtype}).")
    return array


def result_converter(inputs: Iterable[Any]) -> Callable[[Array], Any]:
    """Gives a result the type of the first input from another library that can take it by DLPack, without a copy."""
    for value in filter(_is_foreign, inputs):
        if hasattr(value, "__array_namespace__"):
            libraries = [value.__array_namespace__()]
        else:
            libraries = [sys.modules.get(kind.__module__.split(".")[0]) for kind in type(value).__mro__]
        for library in libraries:
            if take := getattr(library, "from_dlpack", None):
                return lambda y: take(_Retyped(y.view(np.uint16), _BFLOAT) if y.dtype.kind == "V" else y)
    return lambda y: y


def _is_foreign(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


class _Retyped:
    """An array's memory under another DLPack type code. NumPy's DLPack has no bfloat16."""

    def __init__(self, array: Any, code: int) -> None:
        self._array, self._code = array, code

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _capsule_name(capsule)
        ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name]).value = self._code
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

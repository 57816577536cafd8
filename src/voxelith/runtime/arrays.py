"""From what a caller passes to what a kernel can read, and back to the caller's type of array."""

import ctypes
import sys
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from voxelith.backends.cuda import DeviceArray, as_device_array, is_on_gpu, open_gpu
from voxelith.backends.cuda.arrays import capsule_pointer
from voxelith.errors import DeviceError, DTypeError
from voxelith.shapes.dtypes import Array, is_supported, parse_dtype

# From dlpack.h: two type codes, and where the code lies in each kind of capsule.
_UNSIGNED, _BFLOAT = 1, 4
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))

AnyArray: TypeAlias = Array | DeviceArray


def as_operand(value: Any, name: str) -> AnyArray:
    """Convert a value as `as_array` does, but leave an array that is on a GPU there."""
    if not is_on_gpu(value):
        return as_array(value, name)
    open_gpu()
    return as_device_array(value, name, lambda device: open_gpu(device).stream())


def as_array(value: Any, name: str) -> Array:
    """Any strides will do. Only data in foreign byte order, or off its natural alignment, is copied."""
    array = view_of(value, name)
    if not (array.dtype.isnative and array.flags.aligned):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def view_of(value: Any, name: str) -> Array:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise DTypeError(f"{name} is a masked array, whose mask would be ignored: pass its .filled() instead.")
    if is_on_gpu(value):
        raise DeviceError(f"{name} is on a GPU, and must be in main memory. Only a call's arguments can be on a GPU.")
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


def in_main_memory(result: AnyArray) -> Array:
    """Return a plan's result as an array of its own, once any GPU has finished it."""
    if not isinstance(result, DeviceArray):
        return result.copy()
    gpu = open_gpu(result.device)
    with gpu.working([result.stream]):
        return gpu.download(result, np.empty(result.shape, result.dtype), gpu.mark())


def result_converter(inputs: Collection[Any]) -> Callable[[Any], Any]:
    """Gives a result, without a copy, the type of the first input on a GPU, or else of the first from another library
    that can take it by DLPack.
    """
    for value in filter(is_on_gpu, inputs):
        return (lambda y: y) if isinstance(value, DeviceArray) else partial(_like_on_gpu, value)
    for take in filter(None, map(_importer, filter(_is_foreign, inputs))):
        return lambda y: take(_Retyped(y.view(np.uint16), _BFLOAT) if y.dtype.kind == "V" else y)
    return lambda y: y


def _like_on_gpu(value: Any, y: AnyArray) -> Any:
    if not isinstance(y, DeviceArray):
        y = open_gpu(int(value.__dlpack_device__()[1])).upload(np.asarray(y, order="C"))
    gpu, is_torch = open_gpu(y.device), isinstance(value, sys.modules["torch"].Tensor)
    return take(gpu.export(y)) if not is_torch and (take := _importer(value)) else gpu.as_torch(y)


def _importer(value: Any) -> Callable[[Any], Any] | None:
    libraries = [sys.modules.get(kind.__module__.split(".")[0]) for kind in type(value).__mro__]
    if hasattr(value, "__array_namespace__"):
        libraries = [value.__array_namespace__()]
    return next(filter(None, (getattr(library, "from_dlpack", None) for library in libraries)), None)


def _is_foreign(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


class _Retyped:
    """An array's memory under another DLPack type code. NumPy's DLPack has no bfloat16."""

    def __init__(self, array: Any, code: int) -> None:
        self._array, self._code = array, code

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _capsule_name(capsule)
        ctypes.c_uint8.from_address(capsule_pointer(capsule, name) + _CODE_OFFSETS[name]).value = self._code
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


def gpu_of(arrays: Iterable[object]) -> int | None:
    """Return the number of the GPU that any of these arrays are on, or None if all are in main memory."""
    found = {x.device for x in arrays if isinstance(x, DeviceArray)}
    if len(found) > 1:
        raise DeviceError(f"The arrays of one call must be on one GPU, but these are on {sorted(found)}.")
    return next(iter(found), None)

"""Arrays in a GPU's memory, taken from any library without a copy."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from voxelith.backends.cuda.layouts import VECTOR_BYTES
from voxelith.errors import DTypeError
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import DType, parse_dtype

# From dlpack.h.
_CUDA_DEVICES = (2, 13)  # plain and managed memory
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
DEFAULT_STREAM, PER_THREAD_STREAM = 1, 2  # CUDA's handles for these streams

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Description(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


@dataclass(eq=False, slots=True)
class DeviceArray:
    """An array in a GPU's memory, which lasts as long as `owner`.

    The memory of an array that `is_lent` could be reused as soon as its owner is gone, whatever work is still queued.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    device: int
    owner: Any
    stream: int | None = None  # its library's current stream, or None for PyTorch's or an unknown one
    is_lent: bool = False

    @property
    def is_aligned(self) -> bool:
        return self.address % VECTOR_BYTES == 0

    def tensor(self) -> Tensor:
        return Tensor(self.shape, self.strides, self.dtype, aligned=self.is_aligned)

    def may_share_memory(self, other: object) -> bool:
        if not isinstance(other, DeviceArray):
            return False
        first, second = self._span(), other._span()
        return max(first.start, second.start) < min(first.stop, second.stop)

    def _span(self) -> range:
        start = self.address - self.tensor().bytes_before
        return range(start, start + self.tensor().nbytes)


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray | DeviceArray) or not hasattr(value, "__dlpack_device__"):
        return isinstance(value, DeviceArray)
    try:
        return getattr(value, "is_cuda", None) or value.__dlpack_device__()[0] in _CUDA_DEVICES
    except (TypeError, ValueError, RuntimeError, BufferError):  # Reading the array will raise the error again.
        return False


def as_device_array(value: Any, name: str, streams: Any) -> DeviceArray:
    """Describe any library's GPU array, without a copy.

    `streams` gives PyTorch's current stream on a device. That stream is made to wait for the array's library, unless
    the library's own stream is known.
    """
    if isinstance(value, DeviceArray):
        return value
    if isinstance(value, sys.modules["torch"].Tensor):
        if value.requires_grad:
            raise DTypeError(f"{name} requires a gradient, which PyTorch could not follow: pass its .detach() instead.")
        if value.is_neg() or str(value.layout) != "torch.strided":
            raise DTypeError(f"{name} is sparse or negated lazily: pass its .to_dense() or .resolve_neg() instead.")
        dtype = _dtype(name, str(value.dtype).removeprefix("torch."))
        return DeviceArray(value.data_ptr(), tuple(value.shape), value.stride(), dtype, value.get_device(), value)
    cupy, device = sys.modules.get("cupy"), int(value.__dlpack_device__()[1])
    own = cupy.cuda.get_current_stream(device).ptr if cupy and isinstance(value, cupy.ndarray) else None
    try:
        capsule = value.__dlpack__(stream=(streams(device) if own is None else own) or DEFAULT_STREAM)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise DTypeError(f"{name} cannot be read as an array on one GPU: {error}") from error
    found = _Description.from_address(capsule_pointer(capsule, b"dltensor"))
    dtype = _dtype(name, _TYPE_NAMES.get(found.code, str(value.dtype)).format(found.bits))
    shape = tuple(found.shape[: found.rank])
    strides = found.strides[: found.rank] if found.strides else Tensor.dense(shape, dtype).strides
    # Older versions of CuPy divide a negative stride in bytes as if it had no sign.
    strides = tuple(ctypes.c_int64(stride * dtype.itemsize).value // dtype.itemsize for stride in strides)
    # A library whose stream is known reuses memory in that stream's order, and so only after the work is done.
    return DeviceArray(found.data + found.offset, shape, strides, dtype, device, capsule, own, is_lent=own is None)


_dtype = cache(parse_dtype)

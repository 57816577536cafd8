"""Loads binaries on a GPU and launches them, by calling NVIDIA's driver.

Triton's own launcher is a C extension that it builds on first use, which takes a C compiler and Python's headers. Our
kernels take only 64-bit integers, so `ctypes` can pass their arguments.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any, NamedTuple, TypeAlias

from voxelith.errors import DeviceError

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_MOST_ARGUMENTS = 4095

# A launcher takes the number of programs, a stream and the kernel's arguments, and queues the launch.
Launcher: TypeAlias = Callable[[int, int, Sequence[int]], None]


class Binary(NamedTuple):
    """A compiled kernel, and the threads and shared memory that each of its programs needs."""

    name: str
    image: bytes
    threads: int
    shared_bytes: int


class _Arguments(threading.local):
    """One thread's buffer of kernel arguments. The driver takes them as an array of pointers, one to each."""

    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * _MOST_ARGUMENTS)()
        first = ctypes.addressof(self.words)
        self.addresses = (c_void_p * _MOST_ARGUMENTS)(*range(first, first + ctypes.sizeof(self.words), 8))


def open_library() -> Any:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, *[c_void_p] * 3]
    return library


class Driver:
    """One GPU's primary context, which is the one that PyTorch, CuPy and JAX use too."""

    def __init__(self, library: Any, index: int) -> None:
        self._library, self._context, self._arguments, device = library, c_void_p(), _Arguments(), c_int()
        self._check(library.cuInit(0), "start")
        self._check(library.cuDeviceGet(byref(device), index), "start")
        self._check(library.cuDevicePrimaryCtxRetain(byref(self._context), device), "start")

    def bind_thread(self) -> None:
        """Make the GPU's context current on this thread. PyTorch does so only when it first calls CUDA there."""
        self._check(self._library.cuCtxSetCurrent(self._context), "start")

    def load(self, binary: Binary) -> Launcher:
        """Load a kernel for as long as the process lives. The calling thread must be bound."""
        library, own, (name, image, threads, shared_bytes) = self._library, self._arguments, binary
        module, function, task = c_void_p(), c_void_p(), f"load the kernel {name}"
        self._check(library.cuModuleLoadData(byref(module), image), task)
        self._check(library.cuModuleGetFunction(byref(function), module, name.encode()), task)
        self._check(library.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes), task)

        def launch(programs: int, stream: int, arguments: Sequence[int]) -> None:
            # Triton gives every kernel two more arguments, for scratch memory that ours do not use.
            struct.pack_into(f"{len(arguments) + 2}q", own.words, 0, *arguments, 0, 0)
            sizes = programs, 1, 1, threads, 1, 1, shared_bytes
            if status := library.cuLaunchKernel(function, *sizes, stream, own.addresses, None):
                self._check(status, f"launch the kernel {name}")

        return launch

    def _check(self, status: int, task: str) -> None:
        if status:
            self._library.cuGetErrorString(status, byref(cause := c_char_p()))
            raise DeviceError(f"The GPU's driver failed to {task}: {(cause.value or b'').decode()} (error {status}).")

"""One GPU: its memory and streams, which are PyTorch's, and the kernels that are loaded on it."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from voxelith.backends.cuda.arrays import DEFAULT_STREAM, PER_THREAD_STREAM, DeviceArray
from voxelith.backends.cuda.compiling import binary, function, is_interpreted
from voxelith.backends.cuda.driver import Driver, Launcher, open_library
from voxelith.backends.cuda.layouts import VECTOR_BYTES
from voxelith.backends.cuda.plan_builder import Code
from voxelith.errors import DeviceError, OutOfMemoryError
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import Array

_LEAST_CAPABILITY = 80
_NO_STREAM = -1  # In DLPack, this asks the exporter not to order any streams.
_BYTE = np.dtype(np.uint8)
_LOADING, _INTERPRETING = Lock(), Lock()
_WAITING = ThreadPoolExecutor(1, "voxelith-lent")


def find_gpu(index: int | None) -> "Gpu":
    if is_interpreted():
        return _gpu(None)
    if index is None and not torch.cuda.is_available():
        cause = "finds no NVIDIA GPU with a working driver" if torch.version.cuda else "was built without CUDA"
        raise DeviceError(f"The device 'cuda' is not available: PyTorch {torch.__version__} {cause}.")
    return _gpu(torch.cuda.current_device() if index is None else index)


@cache
def _gpu(index: int | None) -> "Gpu":
    return Interpreter() if index is None else Gpu(index)


class Gpu:
    """One GPU. Copies from and to main memory have a stream of their own, so they wait for no unrelated kernel."""

    def __init__(self, index: int) -> None:
        found: Any = torch.cuda.get_device_properties(index)
        if (capability := 10 * found.major + found.minor) < _LEAST_CAPABILITY or torch.version.hip:
            raise DeviceError(
                f"The device 'cuda' must be NVIDIA's, of compute capability 8.0 or more: {found.name} is not."
            )
        self._set_up(index, torch.device("cuda", index), found.shared_memory_per_block_optin)
        self._capability, self._copies = capability, torch.cuda.Stream(index)  # type: ignore[no-untyped-call]
        self._driver = Driver(open_library(), index)

    def _set_up(self, index: int, device: torch.device, shared_bytes: int) -> None:
        self.index, self._device, self.shared_bytes = index, device, shared_bytes
        self.kernels: dict[Code, Launcher] = {}
        self._constants: WeakKeyDictionary[Tensor, DeviceArray] = WeakKeyDictionary()

    # Kernels

    def load(self, codes: Collection[Code], threads: int) -> None:
        """Compile the new kernels on so many threads, and put them into `kernels`. The GPU must be `working`."""
        with _LOADING, ThreadPoolExecutor(threads) as pool:
            new = [code for code in codes if code not in self.kernels and function(code)]
            for code, kernel in zip(new, pool.map(lambda code: binary(code, self._capability), new), strict=True):
                self.kernels[code] = self._driver.load(kernel)

    # Streams

    def stream(self) -> int:
        return torch.cuda.current_stream(self.index).cuda_stream

    @contextmanager
    def working(self, streams: Collection[int | None]) -> Iterator[int]:
        """Make this GPU the current one, and yield the stream to work on.

        That is the stream of the arguments' library if they all have the same, and otherwise PyTorch's, which None
        stands for. PyTorch's stream waits for the others, and afterwards they wait for it, since their libraries may
        read an `out` or overwrite an argument next.
        """
        with ExitStack() as stack:
            if torch.cuda.current_device() != self.index:
                stack.enter_context(torch.cuda.device(self.index))
            self._driver.bind_thread()
            for stream in (stream for stream in streams if stream is not None):
                own = _stream_of(stream)
                # PyTorch reuses memory within a stream, and would take all threads' own streams for one.
                if len(streams) == 1 and stream != PER_THREAD_STREAM:
                    stack.enter_context(torch.cuda.stream(own))
                else:
                    torch.cuda.current_stream().wait_stream(own)
                    stack.callback(own.wait_stream, torch.cuda.current_stream())
            yield self.stream()

    def mark(self) -> Any:
        """Return an event that marks the end of all that is queued on the current stream."""
        return torch.cuda.current_stream(self.index).record_event()

    def keep_until_done(self, uploaded: Sequence[DeviceArray], lent: Sequence[DeviceArray] = ()) -> None:
        """Keep the arrays' memory from being reused before the current stream's work is done."""
        for array in uploaded:
            array.owner.record_stream(torch.cuda.current_stream(self.index))
        # During a CUDA graph capture, the graph's owner must keep the arrays, and waiting for an event would end the
        # capture.
        if lent and not torch.cuda.is_current_stream_capturing():
            _WAITING.submit(lambda mark, _: mark.synchronize(), self.mark(), lent)

    def _copying(self, after: Any = None) -> AbstractContextManager[Any]:
        if after is not None:
            self._copies.wait_event(after)
        return torch.cuda.stream(self._copies)

    # Memory

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)
        return torch.cuda.mem_get_info(self.index)[0] + cached

    def allocate(self, size: int) -> torch.Tensor:
        try:
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError:
            raise OutOfMemoryError(
                f"The GPU refused {size / 1e9:,.1f} GB of memory, with {self.free_bytes() / 1e9:,.1f} GB free. "
                "vx.predict cuts a volume into tiles that fit."
            ) from None

    def array(self, memory: torch.Tensor, like: Tensor, offset: int = 0) -> DeviceArray:
        return DeviceArray(memory.data_ptr() + offset, like.shape, like.strides, like.dtype, self.index, memory)

    def upload(self, array: Array) -> DeviceArray:
        """Copy an array to the GPU, with the same strides and its first element aligned. This waits for the copy."""
        like = Tensor.like(array)
        skipped = -like.bytes_before % VECTOR_BYTES
        with self._copying():
            memory = self.allocate(skipped + like.nbytes)
            memory[skipped:].copy_(_bytes_of(array))
        return self.array(memory, like, skipped + like.bytes_before)

    def constant(self, x: Tensor) -> DeviceArray:
        with _LOADING:
            if x not in self._constants:
                self._constants[x] = self.upload(x.within())
            return self._constants[x]

    def download(self, result: DeviceArray, into: Array, after: Any) -> Array:
        """Copy a plan's result into an array with the same strides, once the mark `after` has been reached."""
        with self._copying(after):
            _bytes_of(into).copy_(result.owner[: into.nbytes])
        return into

    def as_torch(self, result: DeviceArray) -> torch.Tensor:
        typed = result.owner.view(getattr(torch, result.dtype.name))
        return typed.as_strided(result.shape, result.strides)

    def export(self, result: DeviceArray) -> "Exported":
        return Exported(self.as_torch(result), result.stream)


class Exported:
    """A result on its way to another library, by DLPack.

    PyTorch's own export fails unless the tensor is on the current device, refuses a thread's own stream, and makes the
    reader wait for PyTorch's stream even if the result comes from another.
    """

    def __init__(self, tensor: torch.Tensor, stream: int | None) -> None:
        """Wrap a result whose work was queued on `stream` or, with None, on PyTorch's current stream."""
        self._tensor, self._stream = tensor, stream

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        with torch.cuda.device(self._tensor.device):
            if stream != _NO_STREAM:
                reader = _stream_of(stream or 0)
                writer = torch.cuda.current_stream() if self._stream is None else _stream_of(self._stream)
                if reader.cuda_stream != writer.cuda_stream:
                    reader.wait_stream(writer)
            return self._tensor.__dlpack__(stream=_NO_STREAM, **options)

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()


def _stream_of(handle: int) -> Any:
    """Return PyTorch's object for a stream of the current device."""
    is_default = handle in (0, DEFAULT_STREAM)
    return torch.cuda.default_stream() if is_default else torch.cuda.ExternalStream(handle)  # type: ignore[no-untyped-call]


class Interpreter(Gpu):
    """A stand-in GPU for tests. Under TRITON_INTERPRET=1, Triton runs kernels with NumPy, in main memory."""

    def __init__(self) -> None:
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = replace(builder.options, sanitize_overflow=False)  # Nothing reads the overflow checks.
        self._set_up(-1, torch.device("cpu"), 99 << 10)

    def load(self, codes: Collection[Code], threads: int) -> None:
        if any("bfloat16" in code.source for code in codes):
            raise DeviceError("Triton's interpreter gives wrong numbers in bfloat16.")
        self.kernels |= {code: _interpreter(function(code)) for code in codes if code not in self.kernels}

    def stream(self) -> int:
        return 0

    @contextmanager
    def working(self, streams: Collection[int | None]) -> Iterator[int]:
        with _INTERPRETING, np.errstate(all="ignore"):
            yield 0

    def mark(self) -> None:
        return None

    def keep_until_done(self, uploaded: Sequence[DeviceArray], lent: Sequence[DeviceArray] = ()) -> None:
        return None

    def _copying(self, after: Any = None) -> AbstractContextManager[Any]:
        return nullcontext()

    def free_bytes(self) -> int:
        return 1 << 62


def _interpreter(kernel: Any) -> Launcher:
    return lambda programs, _, arguments: kernel[(programs,)](*arguments)


class _Memory:
    """An array's memory, marked as writable. PyTorch warns of read-only arrays, even if it only reads them."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _bytes_of(array: Array) -> torch.Tensor:
    """Return a view of an array's bytes, from its lowest address to its highest."""
    if not array.size:
        return torch.empty(0, dtype=torch.uint8)
    lowest = array[(*(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides), None)]
    span = as_strided(lowest.reshape(1).view(_BYTE), (Tensor.like(array).nbytes,), (1,))
    return torch.from_numpy(np.asarray(_Memory(span)))

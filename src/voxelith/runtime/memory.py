"""Blocks of memory that outlive a run. The first touch of fresh memory can cost more than the layer that fills it."""

import ctypes
import gc
import math
import mmap
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from voxelith.errors import OutOfMemoryError
from voxelith.plan.tensor import Tensor, aligned_zeros
from voxelith.shapes.dtypes import Array, DType
from voxelith.shapes.rounding import round_up

LARGE_MODEL_BYTES = 16 << 20  # Loading so many weights leaves enough behind to repay `release_heap`.
_HUGE_PAGE = 2 << 20
_DOUBTFUL_BYTES = 1 << 30
_MAPPED_BYTES = 1 << 18  # Smaller blocks come from the heap, which reuses them by itself.


class MemoryBlock:
    def __init__(self, size: int) -> None:
        self._mapping: mmap.mmap | None = None
        try:
            if size < _MAPPED_BYTES:
                self.bytes = aligned_zeros([size], np.dtype(np.uint8))
            else:
                self._mapping = mmap.mmap(-1, round_up(size, _HUGE_PAGE), access=mmap.ACCESS_COPY)
                self.bytes = np.frombuffer(self._mapping, np.uint8, size)
        except (OSError, OverflowError, MemoryError) as error:
            raise OutOfMemoryError(f"The system refused {size / 1e9:,.1f} GB of memory.") from error
        self._advise("MADV_HUGEPAGE", 0)

    def release_after(self, size: int) -> None:
        """Give the later pages back to the system. They return when they are next touched."""
        self._advise("MADV_DONTNEED", round_up(size, mmap.PAGESIZE))

    def _advise(self, advice: str, start: int) -> None:
        if self._mapping is not None and hasattr(mmap, advice) and start < len(self._mapping):
            with suppress(OSError):
                self._mapping.madvise(getattr(mmap, advice), start)


class MemoryPool:
    """Keeps one spare block for each region, of up to `largest` bytes. It needs no lock: a block leaves in one step."""

    def __init__(self, largest: float = math.inf) -> None:
        self.largest = largest
        self._spares: dict[int, MemoryBlock] = {}
        self._loans: dict[int, _Loan] = {}

    def take(self, region: int, size: int) -> MemoryBlock:
        self._loans.pop(region, None)
        block = self._spares.pop(region, None)
        # One that is much too large is dropped, or a result would hold on to the memory of an earlier, larger scan.
        if block is None or not size <= block.bytes.size <= 2 * size:
            del block
            return MemoryBlock(size)
        return block

    @contextmanager
    def arguments(self, tensors: Sequence[Tensor]) -> Iterator[list[Array]]:
        """Arrays for a caller to fill, in regions that no plan uses."""
        blocks = {-2 - index: self.take(-2 - index, tensor.nbytes) for index, tensor in enumerate(tensors)}
        yield [view(block.bytes, tensor) for block, tensor in zip(blocks.values(), tensors, strict=True)]
        for region, block in blocks.items():
            self.give_back(region, block)

    def give_back(self, region: int, block: MemoryBlock) -> None:
        if block.bytes.size <= self.largest:
            self._spares[region] = block

    def lend(self, region: int, block: MemoryBlock, size: int) -> Array:
        """The first `size` bytes, for a caller to keep. The block returns once the last view of them is gone."""
        owner = np.asarray(block.bytes[:size].data)  # Through a memoryview, later views refer to this array.
        weakref.finalize(owner, _give_back, weakref.ref(self), region, block).atexit = False
        self._loans[region] = _Loan(owner, block)
        return owner


class _Loan:
    """While this lives, the unlent rest of a block stays resident, in the hope that it returns before the next run."""

    def __init__(self, owner: Array, block: MemoryBlock) -> None:
        weakref.finalize(self, _trim, weakref.ref(owner), block).atexit = False


def _give_back(pool: weakref.ref[MemoryPool], region: int, block: MemoryBlock) -> None:
    if alive := pool():
        alive.give_back(region, block)


def _trim(owner: weakref.ref[Array], block: MemoryBlock) -> None:
    if (alive := owner()) is not None:
        block.release_after(alive.size)


def view(memory: Array, tensor: Tensor) -> Array:
    return np.ndarray(tensor.shape, tensor.dtype, memory, strides=tensor.byte_strides if tensor.size else None)


def fresh_array(shape: Sequence[int], dtype: DType) -> Array:
    """A large one goes back to the system when it is dropped."""
    tensor = Tensor.dense(shape, dtype)
    return view(MemoryBlock(tensor.nbytes).bytes, tensor)


def release_heap(collects: bool = True) -> None:
    """A graph that was loaded only to be compiled is a cycle, with all its weights. And glibc keeps what is freed."""
    if collects:
        gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def check_available(size: int, what: str) -> None:
    """Before any work is spent on a result. Memory that is never touched costs nothing to ask for."""
    if size >= _DOUBTFUL_BYTES:
        try:
            MemoryBlock(size)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{what}. {error} For a result that must go to disk, pass a memory map as out."
            ) from None

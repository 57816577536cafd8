"""Taking memory from the system, and giving it back."""

import ctypes
import gc
import mmap
import sys
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from voxelith.errors import OutOfMemoryError
from voxelith.system.addresses import address

_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20
_MAPPED_BYTES = 1 << 18  # Smaller blocks come from the heap, which reuses them by itself.


class MemoryBlock:
    """Zeroed `bytes` that begin on a cache line. A large block is a mapping of its own, in huge pages if it can be."""

    def __init__(self, size: int) -> None:
        self._mapping: mmap.mmap | None = None
        try:
            if size < _MAPPED_BYTES:
                spare = np.zeros(size + _CACHE_LINE, np.uint8)
                self.bytes = spare[-address(spare) % _CACHE_LINE :][:size]
            else:
                self._mapping = mmap.mmap(-1, size + -size % _HUGE_PAGE, access=mmap.ACCESS_COPY)
                self.bytes = np.frombuffer(self._mapping, np.uint8, size)
        except (OSError, OverflowError, MemoryError) as error:
            raise OutOfMemoryError(f"The system refused {size / 1e9:,.1f} GB of memory.") from error
        self._advise("MADV_HUGEPAGE", 0)

    def release_after(self, size: int) -> None:
        """Give the later pages back to the system. They return when they are next touched."""
        self._advise("MADV_DONTNEED", size + -size % mmap.PAGESIZE)

    def _advise(self, advice: str, start: int) -> None:
        if self._mapping is not None and hasattr(mmap, advice) and start < len(self._mapping):
            with suppress(OSError):
                self._mapping.madvise(getattr(mmap, advice), start)


def fresh_bytes(size: int) -> NDArray[np.uint8]:
    """Return zeroed bytes. If they are many, they go back to the system as soon as they are dropped."""
    return MemoryBlock(size).bytes


def release_heap(collects: bool = True) -> None:
    """Give the heap's free memory back to the system, which glibc would keep.

    Collecting garbage first matters after a model is loaded: a graph is a cycle, and holds all its weights.
    """
    if collects:
        gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

"""Taking memory from the system, and giving it back."""

import ctypes
import gc
import mmap
import sys
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray

from voxelith.errors import OutOfMemoryError
from voxelith.system import macos, windows
from voxelith.system.addresses import address
from voxelith.system.caches import LONGEST_LINE

_HUGE_PAGE = 2 << 20
_MAPPED_BYTES = 1 << 18  # Smaller blocks come from the heap, which reuses them by itself.


class MemoryBlock:
    """Zeroed `bytes` that begin on a cache line. A large block has pages of its own, and huge ones if it can."""

    def __init__(self, size: int) -> None:
        self._pages: NDArray[np.uint8] | None = None
        try:
            if size < _MAPPED_BYTES:
                self.bytes = _aligned_zeros(size, LONGEST_LINE)
            else:
                self._pages = _own_pages(size)
                self.bytes = self._pages[:size]
        except (OSError, OverflowError, MemoryError, ValueError) as error:
            raise OutOfMemoryError(f"The system refused {size / 1e9:,.1f} GB of memory.") from error

    def release_after(self, size: int) -> None:
        """Give the later pages back to the system. They return, with any contents, when they are next touched."""
        if self._pages is not None and (start := size + -size % mmap.PAGESIZE) < self._pages.size:
            _discard(self._pages, start)


def _aligned_zeros(size: int, alignment: int) -> NDArray[np.uint8]:
    spare = np.zeros(size + alignment, np.uint8)
    return spare[-address(spare) % alignment :][:size]


def _own_pages(size: int) -> NDArray[np.uint8]:
    """Return at least so many zeros, in whole pages that are not resident until they are touched."""
    if sys.platform == "win32":
        # Its heap takes large blocks straight from the system. A private map would be charged twice, and copied.
        return _aligned_zeros(size + -size % mmap.PAGESIZE, mmap.PAGESIZE)
    mapping = mmap.mmap(-1, size + -size % _HUGE_PAGE, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _discard(pages: NDArray[np.uint8], start: int) -> None:
    first, size = address(pages) + start, pages.size - start
    if sys.platform == "win32":
        windows.discard_pages(first, size)
    elif sys.platform == "darwin":
        macos.discard_pages(first, size)
    else:
        _c_library().madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def fresh_bytes(size: int) -> NDArray[np.uint8]:
    """Return zeroed bytes. If they are many, they go back to the system as soon as they are dropped."""
    return MemoryBlock(size).bytes


def release_heap(collects: bool = True) -> None:
    """Give the heap's free memory back to the system, which glibc would keep.

    Collecting garbage first matters after a model is loaded: a graph is a cycle, and holds all its weights.
    """
    if collects:
        gc.collect()
    if sys.platform == "linux" and (trim := getattr(_c_library(), "malloc_trim", None)):
        trim(0)

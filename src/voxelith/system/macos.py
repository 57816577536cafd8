"""The calls of macOS that Python has no function for. Any system can import this module, but not call it."""

import ctypes
import mmap
import os
import sys
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

_RUSAGE_INFO_V4, _RUSAGE_WORDS = 4, 37
_FOOTPRINT_WORD, _PEAK_WORD = 9, 30  # ri_phys_footprint and ri_lifetime_max_phys_footprint
_MAP_FIXED = 0x10


class Footprint(NamedTuple):
    """The bytes that macOS charges to a process, as Activity Monitor shows them."""

    now: int
    peak: int


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def number(name: str) -> int:
    """Return a number that `sysctl` knows, or 0 if this Mac does not have it."""
    value = c_int64()  # A number of 32 bits fills the lower half.
    failed = _library().sysctlbyname(name.encode(), byref(value), byref(c_size_t(8)), None, c_size_t(0))
    return 0 if failed else value.value


def footprint() -> Footprint | None:
    usage = (c_uint64 * _RUSAGE_WORDS)()
    if _library().proc_pid_rusage(os.getpid(), _RUSAGE_INFO_V4, usage):
        return None
    return Footprint(usage[_FOOTPRINT_WORD], usage[_PEAK_WORD])


def discard_pages(start: int, size: int) -> None:
    """Map fresh pages in the place of these. MADV_DONTNEED would only mark them as the first to be swapped out."""
    if sys.platform != "win32":
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
        _library().mmap(c_void_p(start), c_size_t(size), access, flags, -1, c_int64(0))

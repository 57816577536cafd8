"""What the tests do differently on each operating system, and the marks for what one of them lacks."""

import ctypes
import mmap
import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
WINE_BYTES = 150_000_000 * IS_WINE  # Wine reads each library whole, so a process starts so much larger.

_SCRIPT = shutil.which("voxelith", path=sysconfig.get_path("scripts"))
COMMAND = [_SCRIPT] if _SCRIPT else [sys.executable, "-m", "voxelith"]

needs_fork = pytest.mark.skipif(IS_WINDOWS, reason="Windows cannot fork")
needs_signals = pytest.mark.skipif(IS_WINDOWS, reason="Windows cannot send this signal")
needs_rlimits = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no setrlimit")
needs_modes = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no permission bits")
needs_peak = pytest.mark.skipif(
    sys.platform == "linux" and "VmHWM" not in Path("/proc/self/status").read_text(),
    reason="this sandbox keeps no peak of the resident size",
)
on_windows = pytest.mark.skipif(not IS_WINDOWS, reason="it tests a call of Windows")


def make_link(path, target):
    """Windows lets only some users make symbolic links, and Wine only pretends to. There the test is skipped."""
    with suppress(*[OSError] * IS_WINDOWS):
        Path(path).symlink_to(target)
    if not Path(path).is_symlink():
        pytest.skip("symbolic links cannot be made here")


def make_pipe(path):
    if IS_WINDOWS:
        pytest.skip("Windows has no pipes in folders")
    os.mkfifo(path)


def quoted(path):
    """A path as a message shows it."""
    return repr(str(Path(path)))


def open_files():
    """How many descriptors or handles this process has."""
    return psutil.Process().num_handles() if IS_WINDOWS else psutil.Process().num_fds()


def forbid_page(address):
    """Make a page kill the process when it is touched."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if IS_WINDOWS:
        no_access = 1
        assert _library("kernel32").VirtualProtect(*page, no_access, ctypes.byref(ctypes.c_uint32()))
    else:
        assert _library(None).mprotect(*page, 0) == 0


_library = cache(ctypes.CDLL)


def sparse_memory(size):
    """Reading it takes no memory, and writing takes only the pages that are written."""
    if not IS_WINDOWS:
        no_reserve = 0x4000 if sys.platform == "linux" else 0
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    try:
        return mmap.mmap(-1, size)
    except OSError:
        pytest.skip("Windows sets room aside for pages that are never touched, and this machine has too little")

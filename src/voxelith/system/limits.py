"""How much memory this process has, and how much more the machine, its container and its own limits allow."""

import math
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from voxelith.system import macos, windows
from voxelith.system.control_groups import control_groups
from voxelith.system.cores import default_threads

_STACK_BYTES, _ARENA_BYTES = 8 << 20, 64 << 20  # The addresses that glibc reserves for each thread.
# Control groups of versions 2 and 1 keep the limit, the use, and the page cache (which gives way) under these names.
# Above memory.high a process is not killed, but it is throttled until it all but stops.
_GROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def resident_bytes() -> int:
    """Return the resident size on Linux, the working set on Windows, and the footprint on macOS.

    The resident size on macOS would count the pages of mapped files, which a process has no way to give back.
    """
    if sys.platform == "darwin" and (footprint := macos.footprint()):
        return footprint.now
    return int(psutil.Process().memory_info().rss)


def highest_resident_bytes() -> int:
    """Return the peak resident size, or the present one where the system keeps no peak, as under gVisor.

    `getrusage` would not do: on Linux it counts the parent's peak too.
    """
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "darwin" and (footprint := macos.footprint()):
        return max(footprint)
    with suppress(OSError):
        if peak := re.search(r"^VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"), re.MULTILINE):
            return 1024 * int(peak[1])
    return resident_bytes()


def free_bytes(root: Path = Path("/")) -> int:
    """Return the least of what the machine and this process's control groups have left. Other processes share it."""
    free = [int(psutil.virtual_memory().available)]
    for folder in control_groups(root, "memory"):
        for limit, usage, cached in _GROUP_FILES:
            with suppress(OSError, ValueError):  # No limit reads "max", or has no file.
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                free.append(left + _page_cache_bytes(folder, cached))
    return max(min(free), 0)


def _page_cache_bytes(folder: Path, entries: tuple[str, ...]) -> int:
    with suppress(OSError):  # gVisor has limits, but no statistics.
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(statistics.get(name, 0)) for name in entries)
    return 0


def mappable_bytes() -> float:
    """Return how much more this process may allocate under `ulimit -v` and `ulimit -d`, or Windows' commit limit.

    Those count addresses, resident or not, so on Linux some are set aside for the threads that the work will start.
    That is at most half, because a thread that finds no room for an arena shares another's.
    """
    free = [math.inf]
    if sys.platform == "win32":
        free.append(windows.committable_bytes() or math.inf)
    elif sys.platform == "linux":  # macOS does not enforce these limits.
        import resource

        used, threads = psutil.Process().memory_info(), default_threads()
        for kind, size, per_thread in (
            (resource.RLIMIT_AS, used.vms, _STACK_BYTES + _ARENA_BYTES),
            (resource.RLIMIT_DATA, used.data, _STACK_BYTES),
        ):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                left = max(limit - size, 0)
                free.append(left - min(threads * per_thread, left // 2))
    return min(free)

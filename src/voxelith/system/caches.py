"""The size of the CPU's caches."""

import sys
from contextlib import suppress
from pathlib import Path

from voxelith.system import macos, windows

# What two threads write must lie so far apart, or their cores take the memory from each other in turn. Apple's cache
# lines are this long, and Intel's cores fetch theirs in pairs.
LONGEST_LINE = 128


def second_level_bytes() -> int | None:
    """Return one core's share of its second-level cache, or None if the system does not say.

    It is always the same core's, even where cores differ, so that every process on a machine makes the same plans.
    """
    return {"win32": _share_on_windows, "darwin": _share_on_macos}.get(sys.platform, _share_on_linux)()


def _share_on_windows() -> int | None:
    for cache in windows.caches():
        if cache.level == 2 and 0 in cache.cpus:
            return cache.size // max(sum(core.cpus <= cache.cpus for core in windows.cores()), 1)
    return None


def _share_on_macos() -> int | None:
    """Return a performance core's share. macOS counts the sharers in logical CPUs."""
    names = "l2cachesize", "cpusperl2", "logicalcpu", "physicalcpu"
    size, sharers, cpus, cores = (macos.number(f"hw.perflevel0.{name}") for name in names)
    return size * cpus // (sharers * cores) if size and sharers and cores else None


def _share_on_linux(root: Path = Path("/")) -> int | None:
    core = root / "sys/devices/system/cpu/cpu0"
    with suppress(OSError, ValueError, ZeroDivisionError):
        for cache in core.glob("cache/index*"):
            if int((cache / "level").read_text()) == 2:
                cores = _count(cache / "shared_cpu_map") // _count(core / "topology/thread_siblings")
                return (int((cache / "size").read_text().strip().removesuffix("K")) << 10) // max(cores, 1)
    return None


def _count(mask: Path) -> int:
    """Count the CPUs in one of Linux's hexadecimal masks."""
    return int(mask.read_text().replace(",", ""), 16).bit_count()

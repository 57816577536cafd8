"""How much memory a process may use, and how much of that is left for the work."""

from __future__ import annotations

import math
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import cast

import psutil

from voxelith.errors import ArgumentError, OutOfMemoryError
from voxelith.system.control_groups import control_groups
from voxelith.system.cores import default_threads

_DEFAULT_SHARE = 0.8  # of the free memory
RESERVED_BYTES = 96 << 20  # for LLVM's work, the kernels, the plans and the allocator's waste
_JITTER_BYTES = 8 << 20  # Two starts of one program differ by less.
_SMALL_BYTES = 32 << 20
_STACK_BYTES, _ARENA_BYTES = 8 << 20, 64 << 20  # The addresses that glibc reserves for each thread.

_UNITS = {"": 1} | {p + i: base**n for n, p in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))}
# In versions 2 and 1: the limit, the use, and the entries of memory.stat for the page cache, which gives way.
# Above memory.high a process is not killed, but it is throttled until it all but stops.
_GROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def parse_bytes(size: object) -> int:
    number = size
    if isinstance(size, str) and (found := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt]i?|)b?", size.strip().lower())):
        number = float(found[1]) * _UNITS[found[2]]
    if isinstance(number, bool) or not isinstance(number, Real) or not 1 <= cast(float, number) < 2**80:
        raise ArgumentError(f"memory must be a size such as '2GB' or '512MiB', or a number of bytes, not {size!r}.")
    return round(float(number))


def format_bytes(size: float) -> str:
    """To three digits, rounded up, and as `parse_bytes` reads it."""
    power = min(max(int(math.log10(max(size, 1))) // 3, 0), 4)
    step = 10 ** max(len(str(int(size))) - 3, 0)
    return f"{math.ceil(size / step) * step / 1000**power:g}{('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def highest_resident_bytes() -> int:
    """Return the peak resident size, or the present one where the system keeps no peak, as under gVisor.

    `getrusage` would not do: on Linux it counts the parent's peak too.
    """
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
    """Return how much more this process may allocate under its own limits, `ulimit -v` and `ulimit -d`.

    Those count addresses, resident or not, so some are set aside for the threads that the work will start. That is
    at most half, because a thread that finds no room for an arena shares another's.
    """
    free = [math.inf]
    if sys.platform == "linux":  # macOS does not enforce these limits, and Windows has none.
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


@dataclass(frozen=True)
class Budget:
    """Of a process's resident size. `taken` is resident already, or set aside. The work has `reached` a size."""

    total: int
    taken: int
    is_given: bool
    reached: int = 0
    resident: int | None = None  # when it was made, if that was in this process

    @staticmethod
    def now(total: int | None, sharers: int = 1) -> Budget:
        resident = resident_bytes()
        default = resident + int(_DEFAULT_SHARE * min(free_bytes() / sharers, mappable_bytes()))
        return Budget(total or default, resident + RESERVED_BYTES, total is not None, resident=resident)

    @staticmethod
    def of_gpu(total: int | None, free: int, most: int) -> Budget:
        """Of the tensors on a GPU."""
        return Budget(total or min(int(_DEFAULT_SHARE * free), most), 0, total is not None)

    @property
    def working(self) -> int:
        return self.total - self.taken

    def less(self, size: int) -> Budget:
        return replace(self, taken=self.taken + size)

    def holds(self, size: int) -> bool:
        """Whether a file's array should be kept in memory. The least budget must not depend on the given one."""
        return size <= (_SMALL_BYTES if self.is_given else max(self.working // 4, _SMALL_BYTES))

    def is_about(self, working: int) -> bool:
        return working <= self.working + _JITTER_BYTES

    def refusal(self, working: int, advice: str = "") -> OutOfMemoryError:
        grown = 0 if self.resident is None else max(resident_bytes() - self.resident, 0)  # A retry starts from there.
        least = max(self.taken + grown + working, self.reached) + _JITTER_BYTES
        given = "A memory budget of {}" if self.is_given else "The default budget of {}, most of the free memory,"
        return OutOfMemoryError(
            f"{given.format(format_bytes(self.total))} is too small for this network and volume. "
            f"The smallest that would do is {format_bytes(least)}. {advice}".strip()
        )

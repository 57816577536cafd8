"""How many threads to use."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from voxelith.system import macos, windows
from voxelith.system.control_groups import control_groups

MOST_THREADS = 1024
_LEAST_FAST_CAPACITY = 0.75  # Linux rates Arm's cores. One below this share of the best is an efficiency core.


class Cores(NamedTuple):
    """How many physical cores there are of each kind. If they are all alike, they are performance cores."""

    performance: int
    efficiency: int = 0

    @property
    def useful(self) -> int:
        """The cores that are worth a thread.

        An efficiency core has at most half the arithmetic of the others, and every layer waits for its last task. So
        such cores count only where, together, they have as much arithmetic as the performance cores.
        """
        return self.performance + (self.efficiency if self.efficiency >= 2 * self.performance else 0)


def default_threads() -> int:
    """Return one thread for each useful core, or OMP_NUM_THREADS, but never more than there are usable CPUs.

    A second thread on a core shares its FMA units and halves its cache, so it gains nothing.
    """
    return min(usable_cpus(), _count_in("OMP_NUM_THREADS") or physical_cores(allowed_cpus()).useful)


def usable_cpus() -> int:
    """Return the least of the CPUs that this process may run on, its container's quota, and Slurm's allocation."""
    allocation = _count_in("SLURM_CPUS_PER_TASK") or _count_in("SLURM_CPUS_ON_NODE") or MOST_THREADS
    return min(len(allowed_cpus()), allocation, *container_quotas())


def allowed_cpus() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return (sys.platform == "win32" and windows.allowed_cpus()) or frozenset(range(os.cpu_count() or 1))


def _count_in(variable: str) -> int:
    """Return the number in an environment variable, or 0. In a list, the first is for OpenMP's outermost level."""
    first = os.environ.get(variable, "").split(",")[0].strip()
    return int(first) if first.isdecimal() else 0


@cache
def physical_cores(cpus: frozenset[int]) -> Cores:
    """Return the cores that these logical CPUs lie on."""
    cores = {"win32": _cores_on_windows, "darwin": _cores_on_macos}.get(sys.platform, _cores_on_linux)(cpus)
    if sum(cores):
        return cores
    import psutil  # This import is slow.

    return Cores(min(psutil.cpu_count(logical=False) or len(cpus), len(cpus)))


def _cores_on_windows(cpus: frozenset[int]) -> Cores:
    classes = [core.speed_class for core in windows.cores() if core.cpus & cpus]
    fastest = classes.count(max(classes, default=0))
    return Cores(fastest, len(classes) - fastest)


def _cores_on_macos(_: frozenset[int]) -> Cores:
    """macOS lets a process run on all cores, and lists their kinds from the fastest down."""
    fastest = macos.number("hw.perflevel0.physicalcpu")
    return Cores(fastest, macos.number("hw.physicalcpu") - fastest)


def _cores_on_linux(cpus: frozenset[int], root: Path = Path("/")) -> Cores:
    folder = root / "sys/devices/system/cpu"
    try:
        cores = {cpu: (folder / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus}
    except OSError:
        return Cores(0)
    slow = {cores[cpu] for cpu in cpus & _efficiency_cpus(cpus, root)}
    return Cores(len({*cores.values()} - slow), len(slow))


def _efficiency_cpus(cpus: frozenset[int], root: Path) -> set[int]:
    with suppress(OSError, ValueError):  # Intel's are listed as in "12-15,20".
        spans = [span.split("-") for span in (root / "sys/devices/cpu_atom/cpus").read_text().split(",")]
        return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    with suppress(OSError, ValueError):
        rated = {cpu: int((root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity").read_text()) for cpu in cpus}
        least = _LEAST_FAST_CAPACITY * max(rated.values())
        return {cpu for cpu, capacity in rated.items() if capacity < least}
    return set()


@cache
def container_quotas(root: Path = Path("/")) -> tuple[int, ...]:
    """Return the CPU quotas, rounded up, of this process's control group (version 1 or 2) and those above it."""
    quotas = []
    for folder in control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No quota reads "max" or -1, or has no file.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return tuple(quotas)

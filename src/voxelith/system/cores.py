"""How many threads to use."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from voxelith.system.control_groups import control_groups

MOST_THREADS = 1024


def default_threads() -> int:
    """Return one thread for each physical core, or OMP_NUM_THREADS, but never more than there are usable CPUs.

    A second thread on a core shares its FMA units and halves its cache, so it gains nothing.
    """
    return min(usable_cpus(), _count_in("OMP_NUM_THREADS") or physical_cores(allowed_cpus()))


def usable_cpus() -> int:
    """Return the least of the CPUs that this process may run on, its container's quota, and Slurm's allocation."""
    allocation = _count_in("SLURM_CPUS_PER_TASK") or _count_in("SLURM_CPUS_ON_NODE") or MOST_THREADS
    return min(len(allowed_cpus()), allocation, *container_quotas())


def allowed_cpus() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _count_in(variable: str) -> int:
    """Return the number in an environment variable, or 0. In a list, the first is for OpenMP's outermost level."""
    first = os.environ.get(variable, "").split(",")[0].strip()
    return int(first) if first.isdecimal() else 0


@cache
def physical_cores(cpus: frozenset[int], root: Path = Path("/")) -> int:
    """Return how many cores these logical CPUs lie on."""
    with suppress(OSError):
        folder = root / "sys/devices/system/cpu"
        return len({(folder / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus})
    import psutil  # Only Linux has that folder, and this import is slow.

    return min(psutil.cpu_count(logical=False) or len(cpus), len(cpus))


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

"""How many threads to use."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from voxelith.system.control_groups import control_groups

MOST_THREADS = 1024


def default_threads() -> int:
    """The least of the CPUs that this process may run on, its container's quota, and OMP_NUM_THREADS."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += container_quotas()
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        limits.append(int(outermost))
    return min(limits)


@cache
def container_quotas(root: Path = Path("/")) -> tuple[int, ...]:
    """The CPU quotas, rounded up, of this process's control group (version 1 or 2) and those above it."""
    quotas = []
    for folder in control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No quota reads "max" or -1, or has no file.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return tuple(quotas)

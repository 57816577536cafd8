"""How many threads to use, and the pool that runs a kernel on them."""

import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock, RLock, current_thread, main_thread

from voxelith.cpu.forking import after_fork

MOST_THREADS = 1024
_STOPPING_SECONDS = 1.5
_WAKING_SECONDS = 0.1  # A signal wakes a waiting thread only on POSIX, and only if it is delivered to that one.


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


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def in_parallel(work: Callable[[int], None], threads: int, stop: Callable[[], None] | None = None) -> None:
    """Call work(0), and work(1), work(2)... on other threads if they are free in time.

    So any one call must be able to finish all the work. None is still running when this returns or raises.
    Long work comes with a way to `stop` it. Python handles signals in the main thread, but not while that is in a
    kernel, so it then only waits. Stopped work that does not end soon is left to end on its own.
    """
    waits = stop is not None and current_thread() is main_thread()
    turns, first_ended, errors = [RLock() for _ in range(threads)], Lock(), list[Exception]()
    first_ended.acquire()
    deadline = None

    def take_turn(index: int) -> None:
        if turns[index].acquire(blocking=False):
            try:
                work(index)
            except Exception as error:
                errors.append(error)
            finally:
                turns[index].release()
                if not index:
                    first_ended.release()

    try:
        try:
            for index in range(0 if waits else 1, threads):
                _pool().submit(take_turn, index)
        except RuntimeError:  # No more threads to be had, or the interpreter is shutting down.
            waits = False
        if not waits and turns[0].acquire():
            work(0)
        while waits and not first_ended.acquire(timeout=_WAKING_SECONDS):
            pass
    except BaseException:
        if stop:
            stop()
            deadline = time.monotonic() + _STOPPING_SECONDS
        raise
    finally:
        for turn in turns:  # They stay taken, so a thread that comes late does nothing.
            turn.acquire(timeout=-1 if deadline is None else max(deadline - time.monotonic(), 0))
    if errors:
        raise errors[0]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, "voxelith")  # It starts a thread only when none is idle.


after_fork(_pool.cache_clear)

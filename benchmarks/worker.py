"""One engine on one case, in a process of its own: its peak memory is its own, and so are its thread pools."""

import multiprocessing
import re
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.cases import Case
from benchmarks.engines import ENGINES, IN_16_BITS, Run

_SAMPLES = 1 << 16
_SHORT_SECONDS = 0.1

_run: Run


class Worker:
    def __init__(self, engine: str, case: Case, model: Path, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, _prepare, (engine, case, model, threads))

    def warm_up(self) -> tuple[float, np.ndarray]:
        """The first run's time, and random elements of its output, the same ones for every engine."""
        return self._process.submit(_warm_up).result()

    def seconds(self) -> float:
        return self._process.submit(_seconds).result()

    def finish(self) -> int:
        """The peak resident size, in bytes."""
        with self._process:
            return self._process.submit(peak_bytes).result()


def _prepare(engine: str, case: Case, model: Path, threads: int) -> None:
    global _run
    _run = (ENGINES | IN_16_BITS)[engine](case, model, threads)


def _warm_up() -> tuple[float, np.ndarray]:
    start, y = time.perf_counter(), _run()
    seconds, rng = time.perf_counter() - start, np.random.default_rng(0)
    return seconds, y[tuple(rng.integers(size, size=_SAMPLES) for size in y.shape)]


def _seconds() -> float:
    """A short run is repeated at once, so that its threads are awake and its weights in the cache."""
    for _ in range(2):
        start = time.perf_counter()
        _run()
        if (seconds := time.perf_counter() - start) > _SHORT_SECONDS:
            break
    return seconds


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable, *arguments: object):
    with new_process() as process:
        return process.submit(function, *arguments).result()


def peak_bytes() -> int:
    """On Linux, ru_maxrss starts from the parent's peak, so it serves only where there is no VmHWM, as under gVisor."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * (int(peak[1]) if peak else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

"""One engine on one case, in a process of its own: its peak memory is its own, and so are its thread pools."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.cases import Case
from benchmarks.engines import ENGINES, Run

_SAMPLES = 1 << 20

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
    _run = ENGINES[engine](case, model, threads)


def _warm_up() -> tuple[float, np.ndarray]:
    start, y = time.perf_counter(), _run()
    seconds, rng = time.perf_counter() - start, np.random.default_rng(0)
    pieces = [y[tuple(rng.integers(size, size=_SAMPLES // 64) for size in y.shape)] for _ in range(64)]
    return seconds, np.concatenate(pieces)


def _seconds() -> float:
    start = time.perf_counter()
    _run()
    return time.perf_counter() - start


def peak_bytes() -> int:
    if sys.platform == "linux":  # There, ru_maxrss starts from the parent's peak.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

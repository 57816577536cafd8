"""Runs a plan on the CPU: takes its memory, calls the driver, and hands the results over."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from voxelith.backends.cpu.driver.linking import WAKING_CYCLES, DriverRun, LinkedPlan, Progress, Timings
from voxelith.backends.cpu.targets import Target
from voxelith.errors import HalfRangeError, PrecisionWarning, warn_caller
from voxelith.plan.data import Plan
from voxelith.plan.lazy import Lazy
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array
from voxelith.system.limits import free_bytes
from voxelith.system.memory import release_heap

SMALL_CYCLES = 2 * WAKING_CYCLES  # A plan with fewer runs on one thread.
_SMALL_BYTES, _LARGE_BYTES = 1 << 18, 1 << 25
_SCRATCH = -1  # its region in the pool
_NOTHING = np.empty(0)


class CpuRunner:
    """A plan that any number of threads may run at once. The first run links it, and then tells `on_linked`.

    If a plan in half precision gives up, the `exact` runner takes over, provided that there is one and it has room.
    """

    def __init__(
        self,
        plan: Plan,
        target: Target,
        on_linked: Callable[[Plan], None] | None = None,
        is_frugal: bool = False,
        exact: Lazy[CpuRunner] | None = None,
    ) -> None:
        def link() -> LinkedPlan:
            linked = LinkedPlan(plan, target, is_frugal)
            if on_linked:
                on_linked(plan)
            if sum(plan.region_bytes) > _LARGE_BYTES:
                release_heap(collects=False)  # Compiling leaves much of it unused.
            return linked

        self.plan, self.linked, self._exact = plan, Lazy(link), exact
        self.is_small = plan.cycles < SMALL_CYCLES and sum(plan.region_bytes) < _SMALL_BYTES
        self._arena_words, self._scratch_words = plan.region_bytes[0] // 8, plan.scratch_bytes // 8

    def start(
        self,
        arguments: Sequence[Array],
        pool: MemoryPool,
        progress: Progress | None = None,
        timings: Timings | None = None,
    ) -> Callable[[], list[Array]]:
        """Do the work, and return a function that gives the results. On a GPU the work would only be queued."""
        try:
            results = self._run(arguments, pool, progress, timings)
        except HalfRangeError as error:
            reason = str(error)  # The error itself would keep the run's memory.
        else:
            return lambda: results
        if self._exact is None or self._exact.get().plan.memory.total > free_bytes():
            raise HalfRangeError(reason)
        warn_of_exact_run(reason)
        return self._exact.get().start(arguments, pool, progress, timings)

    def _run(
        self, arguments: Sequence[Array], pool: MemoryPool, progress: Progress | None, timings: Timings | None
    ) -> list[Array]:
        if self.is_small and not progress and timings is None:
            return self.run_small(arguments)
        run = PausableRun(self, pool)
        run.advance(arguments, len(self.plan.launches), progress, timings)
        return run.finish()

    def run_small(self, arguments: Sequence[Array]) -> list[Array]:
        """Run a plan that `is_small` on this thread and in NumPy's memory, and return its results."""
        results = [np.empty(y.shape, y.dtype) for y in self.plan.results]
        arena = np.empty(self._arena_words) if self._arena_words else _NOTHING
        scratch = np.empty(self._scratch_words) if self._scratch_words else _NOTHING
        self.linked.get().run_alone((*arguments, arena, *results), scratch)
        return results


def warn_of_exact_run(reason: str) -> None:
    warn_caller(f"{reason} It runs in exact precision instead.", PrecisionWarning)


class PausableRun:
    """The memory of one run. It can stop at the plan's pause, hand over its first results, and go on later."""

    def __init__(self, runner: CpuRunner, pool: MemoryPool) -> None:
        self._plan, self._pool, self._linked = runner.plan, pool, runner.linked.get()
        self._driver, self._next_launch, self._handed_over = DriverRun(self._linked), 0, 0
        self._blocks = {region: pool.take(region, size) for region, size in enumerate(self._plan.region_bytes)}

    def advance(
        self,
        arguments: Sequence[Array | None],
        stop: int,
        progress: Progress | None = None,
        timings: Timings | None = None,
    ) -> None:
        """Run the launches before `stop`. An argument that none of them reads may be None."""
        assert len(arguments) == len(self._plan.arguments)
        threads, size = self._linked.threads, self._plan.scratch_bytes
        scratch = self._pool.take(_SCRATCH, threads * size)
        rows = [scratch.bytes[thread * size :] for thread in range(threads)]
        blocks = map(self._blocks.get, range(len(self._plan.region_bytes)))
        bases = [*arguments, *(None if block is None else block.bytes for block in blocks)]
        self._driver.advance(bases, rows, self._next_launch, stop, progress, timings)
        self._pool.give_back(_SCRATCH, scratch)
        self._next_launch = stop

    def hand_over(self, count: int) -> list[Array]:
        """Return the next so many results, which no later launch may touch."""
        first, self._handed_over = self._handed_over, self._handed_over + count
        numbered = enumerate(self._plan.results[first : first + count], start=1 + first)
        return [y.over(self._pool.lend(region, self._blocks.pop(region), y.nbytes)) for region, y in numbered]

    def finish(self) -> list[Array]:
        """Return the remaining results, and give all other memory back to the pool."""
        results = self.hand_over(len(self._plan.results) - self._handed_over)
        for region, block in self._blocks.items():
            self._pool.give_back(region, block)
        return results

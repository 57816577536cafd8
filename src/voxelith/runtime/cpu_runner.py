"""Runs a plan on the CPU: takes its memory, calls the driver, and hands the results over."""

from collections.abc import Callable, Sequence

import numpy as np

from voxelith.backends.cpu.driver.linking import WAKING_CYCLES, DriverRun, LinkedPlan, Progress, Timings
from voxelith.backends.cpu.targets import Target
from voxelith.plan.data import Plan
from voxelith.plan.lazy import Lazy
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array

SMALL_CYCLES = 2 * WAKING_CYCLES  # A plan with fewer runs on one thread.
_SMALL_BYTES = 1 << 18
_SCRATCH = -1  # its region in the pool
_NOTHING = np.empty(0)


class CpuRunner:
    """A plan that any number of threads may run at once. The first run links it, and then tells `on_linked`."""

    def __init__(
        self, plan: Plan, target: Target, on_linked: Callable[[Plan], None] | None = None, is_frugal: bool = False
    ) -> None:
        def link() -> LinkedPlan:
            linked = LinkedPlan(plan, target, is_frugal)
            if on_linked:
                on_linked(plan)
            return linked

        self.plan, self.linked = plan, Lazy(link)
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
        if self.is_small and not progress and timings is None:
            results = self.run_small(arguments)
        else:
            run = PausableRun(self, pool)
            run.advance(arguments, len(self.plan.launches), progress, timings)
            results = run.finish()
        return lambda: results

    def run_small(self, arguments: Sequence[Array]) -> list[Array]:
        """Run a plan that `is_small` on this thread and in NumPy's memory, and return its results."""
        results = [np.empty(y.shape, y.dtype) for y in self.plan.results]
        arena = np.empty(self._arena_words) if self._arena_words else _NOTHING
        scratch = np.empty(self._scratch_words) if self._scratch_words else _NOTHING
        self.linked.get().run_alone((*arguments, arena, *results), scratch)
        return results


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

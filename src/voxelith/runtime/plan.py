"""A graph made ready for inputs of one shape and layout: kernels compiled, weights packed, memory laid out."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from voxelith.backends.cpu import Frame, PlanBuilder, Step, Tensor, lower
from voxelith.ir import Graph
from voxelith.plan.allocation import plan_memory
from voxelith.plan.tensor import CACHE_LINE
from voxelith.runtime.memory import MemoryPool, view
from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import round_up

# Called after each step with the share of the work that is done, from 0 to 1.
Progress: TypeAlias = Callable[[float], None]
Timings: TypeAlias = list[tuple[Step, float]]  # in seconds

_SCRATCH = -1  # its region
_THREAD_CYCLES = 200_000  # A shorter step is over before another thread has woken.
_LONG_CYCLES = 200_000_000  # for each thread. Beside so many, handing all the work to other threads costs nothing.
_SMALL_BYTES = 1 << 18
_FEW_RESULTS = 2  # Many, such as gradients, tend to outlive the next run, and would each hold a grown region.


class Plan:
    def __init__(self, graph: Graph, inputs: Sequence[Tensor], out: Tensor | None, program: PlanBuilder) -> None:
        """The inputs that are not constants, and then any `out` for the first result, are the `arguments` of a run."""
        given = [out] if out else []
        self.results = [Tensor.dense(y.shape, y.dtype) for y in graph.outputs[len(given) :]]
        lower(program, graph, inputs, [*given, *self.results])
        self.program, self._has_out = program, bool(out)
        self.arguments = [*(tensor for tensor in inputs if not tensor.is_constant), *given]
        self.memory = plan_memory(program.steps, self.arguments, self.results, len(self.results) <= _FEW_RESULTS)
        self.scratch_bytes = round_up(max((step.scratch_bytes for step in program.steps), default=0), CACHE_LINE)
        self.cycles = sum(step.cycles for step in program.steps)
        self.is_small = self.cycles < _THREAD_CYCLES and sum(self.memory.region_bytes) < _SMALL_BYTES
        self._others = [tensor for tensor in self.memory.places if tensor not in self.results]

    @property
    def peak_bytes(self) -> int:
        """Of the results, the tensors on the way to them, and scratch memory."""
        return sum(self.memory.region_bytes) + self.program.threads * self.scratch_bytes

    waiting_bytes = 0

    def start(
        self,
        arguments: Sequence[Array],
        pool: MemoryPool,
        progress: Progress | None = None,
        timings: Timings | None = None,
    ) -> Callable[[], list[Array]]:
        """As a GPU's plan has it, but the work is done on return."""
        results = self.run(arguments, pool, progress, timings)
        return lambda: results

    def run(
        self,
        arguments: Sequence[Array],
        pool: MemoryPool,
        progress: Progress | None = None,
        timings: Timings | None = None,
    ) -> list[Array]:
        given = [arguments[-1]] if self._has_out else []
        if self.is_small and not progress and timings is None:
            return given + self.run_small(arguments)
        run = Run(self, pool)
        run.advance(self.program.steps, dict(zip(self.arguments, arguments, strict=True)), progress, timings)
        return given + run.finish(self.results)

    def run_small(self, arguments: Sequence[Array]) -> list[Array]:
        """On one thread, in NumPy's memory, with as little Python as can be. Returns the new results only."""
        arrays, results = dict(zip(self.arguments, arguments)), []  # noqa: B905
        for y in self.results:
            arrays[y] = result = np.empty(y.shape, y.dtype)
            results.append(result)
        for tensor in self._others:
            arrays[tensor] = view(np.empty(tensor.nbytes, np.uint8), tensor)
        frame = Frame(arrays, (np.empty(self.scratch_bytes // 8) if self.scratch_bytes else _NO_SCRATCH,))
        for step in self.program.steps:
            step.run(frame)
        return results


class Run:
    """The memory of one run of a plan, which may pause between steps."""

    def __init__(self, plan: Plan, pool: MemoryPool) -> None:
        self._plan, self._pool = plan, pool
        self._blocks = {region: pool.take(region, size) for region, size in enumerate(plan.memory.region_bytes)}
        places = plan.memory.places.items()
        self._arrays = {
            tensor: view(self._blocks[region].bytes[offset:], tensor) for tensor, (region, offset) in places
        }

    def advance(
        self,
        steps: Sequence[Step],
        arguments: Mapping[Tensor, Array],
        progress: Progress | None = None,
        timings: Timings | None = None,
    ) -> None:
        threads, size = self._plan.program.threads, self._plan.scratch_bytes
        scratch, arrays, done = self._pool.take(_SCRATCH, threads * size), {**self._arrays, **arguments}, 0.0
        rows = [scratch.bytes[thread * size :] for thread in range(threads)]
        for step in steps:
            start = time.perf_counter()
            is_long = step.cycles > _LONG_CYCLES * threads
            step.run(Frame(arrays, rows if step.cycles > _THREAD_CYCLES else rows[:1], is_long))
            if timings is not None:
                timings.append((step, time.perf_counter() - start))
            done += step.cycles
            if progress:
                progress(min(done / (self._plan.cycles or 1), 1))
        self._pool.give_back(_SCRATCH, scratch)

    def hand_over(self, results: Sequence[Tensor]) -> list[Array]:
        """No later step may touch them."""
        regions = [self._plan.memory.places[y][0] for y in results]
        lent = (self._pool.lend(i, self._blocks.pop(i), y.nbytes) for i, y in zip(regions, results, strict=True))
        return list(map(view, lent, results))

    def finish(self, results: Sequence[Tensor]) -> list[Array]:
        arrays = self.hand_over(results)
        for region, block in self._blocks.items():
            self._pool.give_back(region, block)
        return arrays


_NO_SCRATCH = np.empty(0)

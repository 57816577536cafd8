"""One run of a predictor: planning it for the memory at hand, telling the caller, and running it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from voxelith.backends.cpu.driver.linking import Timings
from voxelith.backends.cuda import open_gpu
from voxelith.errors import HalfRangeError, OutputError, PaddingWarning, warn_caller
from voxelith.inference.options import RunOptions
from voxelith.inference.sized import SizedNetworks
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.running import between_stages, in_this_process, run_job
from voxelith.inference.tiling.stage import INPUT, RESULT, Job, Store
from voxelith.inference.tiling.stores import Held, Input, Output, is_at_hand
from voxelith.inference.tiling.summary import TiledStage, Tiling
from voxelith.runtime.budget import LARGE_MODEL_BYTES, MOST_HELD_BYTES, RESERVED_BYTES, Budget, format_bytes
from voxelith.runtime.cpu_runner import warn_of_exact_run
from voxelith.runtime.plan_cache import PlanCache
from voxelith.runtime.pool import MemoryPool
from voxelith.system.limits import highest_resident_bytes, resident_bytes
from voxelith.system.memory import release_heap
from voxelith.volumes.arrays.boxes import check_box_count, whole
from voxelith.volumes.arrays.pieces import Sliceable, axis_order, growth_bytes, piece_bytes, works_on_any_thread
from voxelith.volumes.arrays.scratch import MemoryOrScratch, Scratch
from voxelith.volumes.volume import format_sizes

_Result = TypeVar("_Result")

_SMALL_SHARE = 16
_RECENT_SECONDS = 0.25  # Asking the system for its free memory takes as long as a small network does.


@dataclass
class Kept:
    """What a predictor's runs share. Under a budget of the process, that is neither plans nor memory."""

    plans: PlanCache | None = None
    pool: MemoryPool | None = None
    loading_peak: int = 0  # the resident bytes that opening the models reached
    first_resident: int | None = None  # those with which the first run began
    recent_budget: tuple[float, Budget] | None = None  # the default one, and when it was found


class Execution:
    """One run, with its scratch folder and its account of the memory."""

    def __init__(self, options: RunOptions, kept: Kept, scratch: Scratch) -> None:
        self.options, self.scratch, self._kept, self._memory = options, scratch, kept, options.process_bytes
        self._earlier_peak = highest_resident_bytes() if self._memory else math.inf
        self._peak_so_far, self._spent_reserve = kept.loading_peak, 0
        self._other_bytes, self._unspent_bytes, self._is_refused = 0, 0, False  # See `reserve`.
        self._part, self._expected_resident = (0, 1), 0  # The latter is for when the volume has been prepared.
        self._span = 0.0, 1.0  # where the present work begins within its part's progress, and its share of that
        self.credit_reserve()

    def credit_reserve(self) -> None:
        """Count what earlier runs have left resident, such as LLVM and the kernels, as part of the budget's reserve.

        That is what the reserve is for. Counted on top of it, it would refuse every run but the first.
        """
        if self._memory:
            release_heap()
            resident = resident_bytes()
            self._kept.first_resident = self._kept.first_resident or resident
            self._spent_reserve = min(max(resident - self._kept.first_resident, 0), RESERVED_BYTES // 2)

    @contextmanager
    def part(self, index: int, count: int) -> Iterator[None]:
        """Make the block one of several parts of the run, which has its share of the progress and its own scratch."""
        whole, self._part = self.scratch, (index, count)
        if index:
            self.credit_reserve()
        with Scratch(self.options.scratch) as self.scratch:
            yield
        self.scratch = whole

    @contextmanager
    def within(self, start: float, share: float) -> Iterator[None]:
        """Make the block's progress a share of the progress around it."""
        outer = first, length = self._span
        self._span = first + start * length, share * length
        yield
        self._span = outer

    @property
    def is_first_part(self) -> bool:
        return not self._part[0]

    @property
    def room(self) -> MemoryOrScratch:
        """Where arrays go. Workers can reach only files."""
        return MemoryOrScratch(self.scratch, (lambda _: False) if self.options.is_spread else self._holds)

    def _holds(self, size: int) -> bool:
        holds = self.budget_now().holds(size)
        if size > MOST_HELD_BYTES:  # The free memory is about to change.
            self._kept.recent_budget = None
        return holds

    def budget_now(self) -> Budget:
        """Return the budget as it stands. The memory that earlier runs have left in the pool is there to be used."""
        kept, now = self._kept, time.monotonic()
        if (recent := kept.recent_budget) and now - recent[0] < _RECENT_SECONDS:
            return recent[1]
        budget = Budget.now(self._memory).less_buffers(
            -self._spent_reserve - (kept.pool.spare_bytes if kept.pool else 0)
        )
        kept.recent_budget = None if self._memory else (now, budget)
        return budget

    def budget(self, sized: SizedNetworks) -> Budget:
        """Return the budget for the network's own work."""
        if self._memory or (sized.weight_bytes > LARGE_MODEL_BYTES and not self._kept.plans):
            release_heap()
        if self._memory and self._expected_resident:  # The steps' kernels have begun to spend the reserve.
            spent = self._spent_reserve + max(resident_bytes() - self._expected_resident, 0)
            self._spent_reserve, self._expected_resident = min(spent, RESERVED_BYTES // 2), 0
        budget = self.budget_now().less(self._unspent_bytes)
        if self._memory and (peak := highest_resident_bytes()) > self._earlier_peak:  # Reading the volume has set it.
            self._peak_so_far = max(self._peak_so_far, peak)
        later = self._other_bytes and budget.taken + self._other_bytes
        return replace(budget, other_peak=max(self._peak_so_far, later)) if budget.is_of_process else budget

    def reserve(self, before: int, held: int, after: int) -> bool:
        """Note the bytes that are needed before the network runs and after it, and tell whether the budget has them.

        If it has not, the caller must read no voxel, but go on to plan. That is refused, with a budget that also does
        for the network. `held` is what preparing the volume would have left in memory by then.
        """
        if self._memory:
            release_heap()  # `budget` does so too, and a refusal must name what this check would accept.
        budget = self.budget_now()
        is_bounded = self.options.compiling.gpu is None and budget.is_of_process
        fits = not is_bounded or held + max(before, after) <= budget.working
        self._other_bytes, self._unspent_bytes = (after, 0) if fits else (max(before, after), held)
        self._is_refused = not fits
        self._expected_resident = budget.resident + held if budget.resident else 0
        return fits

    def check_plan(self, sized: SizedNetworks, volume: Sliceable, out: Sliceable | None, held: int) -> None:
        """Refuse a given budget in which the networks will find no plan, once so many more bytes are `held`."""
        if self._memory:
            sized.job(self.limits(sized, self.budget_now().less(held), volume, out))

    def limits(
        self, sized: SizedNetworks, budget: Budget, volume: Sliceable, out: Sliceable | None, **more: Any
    ) -> TilingLimits:
        """Return the limits for a job. Without `out`, the result is gathered in memory."""
        missing = len(sized.batch) - len(volume.shape)
        reading, writing = piece_bytes(volume), 0 if out is None else piece_bytes(out, writing=True)
        growth = growth_bytes(volume) + (0 if out is None else growth_bytes(out, writing=True))

        def overlaps(array: Any) -> bool:
            return not self.options.is_spread and works_on_any_thread(array)

        limits = TilingLimits(
            budget.less_buffers(max(reading, writing)).less(growth),
            self.options.cpu_threads,
            self.options.compiling,
            (*range(missing), *(missing + axis for axis in axis_order(volume))),
            self.scratch.free_bytes,
            is_at_hand(volume, sized.input_dtype),
            sized.input_dtype if reading and overlaps(volume) else None,
            has_slow_result=bool(writing) and overlaps(out),
            result_bytes=sized.nbytes if out is None else 0,
            plans=self._kept.plans,
        )
        return replace(limits if self.options.compiling.gpu is None else self._on_gpu(limits), **more)

    def _on_gpu(self, limits: TilingLimits) -> TilingLimits:
        """Return the limits for a GPU. A tile passes through main memory, so by default it must fit there too."""
        if (host := limits.budget.working - limits.result_bytes) <= 0:
            raise limits.refusal(limits.result_bytes)
        budget = Budget.of_gpu(self.options.total_bytes, open_gpu(limits.options.gpu).free_bytes(), host)
        return replace(
            limits, budget=budget, host_bytes=host // 2, result_bytes=0, input_is_at_hand=False, slow_input=None
        )

    def announce(self, sized: SizedNetworks, job: Job, limits: TilingLimits) -> None:
        """Refuse a job that cannot run after all, or else tell the caller of it."""
        if limits.budget.other_peak > limits.budget.total or self._is_refused:
            cause = "Loading the model, reading the volume or writing the result takes that much."
            raise limits.budget.refusal(0, cause)
        if job.scratch_bytes > limits.scratch_free:
            raise OutputError(
                f"This needs {format_bytes(job.scratch_bytes)} of scratch files, and {str(self.scratch.parent)!r} has "
                f"{format_bytes(limits.scratch_free)} free. Choose another scratch folder, or allow more memory."
            )
        check_box_count(max(math.prod(stage.tiles.counts) for stage in job.stages))
        if sized.padded and sized.warns_of_padding and self.is_first_part:
            own, padded = format_sizes(sized.batch[2:]), format_sizes(sized.padded)
            slides = sized.windows and sized.windows.slides
            reason = "is smaller than the window" if slides else "does not suit the network"
            message = f"A size of {own} {reason}. It is padded with zeros to {padded}, and the result cropped back."
            warn_caller(message, PaddingWarning)
        if self.options.on_plan and self.is_first_part:
            tiled = [stage for stage in job.stages if stage.computes_layers]
            shapes = (tuple(map(max, stage.tiles.lengths[1:])) for stage in tiled)
            stages = tuple(TiledStage(s.name, len(s.tiles), shape) for s, shape in zip(tiled, shapes, strict=True))
            count, budget = int(job.least_work) if sized.windows else 0, limits.budget
            work = sum(stage.work for stage in job.stages) / (job.least_work or 1)
            sizes, mirrors = (budget.total, budget.taken + job.peak_bytes, job.scratch_bytes), sized.mirrors
            self.options.on_plan(Tiling(stages, count, work, *sizes, mirrors, sized.folds))

    def in_a_precision_that_suits(self, plan_and_run: Callable[[], _Result]) -> _Result:
        """Plan and run a job. If half precision gives up and has left no room for an exact run, plan it anew."""
        try:
            return plan_and_run()
        except HalfRangeError as error:
            warn_of_exact_run(str(error))
        self.options = replace(self.options, precision="exact")
        self.credit_reserve()
        return plan_and_run()

    def compute(self, sized: SizedNetworks, volume: Sliceable, out: Any = None, **more: Any) -> Any:
        """Run the networks into `out`, or else into a new array, and return that."""
        return self.in_a_precision_that_suits(lambda: self._compute(sized, volume, out, **more))

    def _compute(self, sized: SizedNetworks, volume: Sliceable, out: Any, **more: Any) -> Any:
        if out is not None and len(sized.grid) < len(sized.batch) - 2:  # A job may give such a result more axes.
            Output(out).write(whole(sized.shape), self.compute(sized, volume))
            return out
        limits = self.limits(sized, self.budget(sized), volume, out, **more)
        self.announce(sized, job := sized.job(limits), limits)
        result = Held(job.arrays[RESULT], adopts=job.is_whole) if out is None else Output(out)
        self.run(job, limits, self.stores(job, volume, result))
        if not isinstance(result, Held):
            return out
        # A small result is copied, since it would keep a large block of the pool's from the next run.
        is_copied = job.is_whole and self._kept.pool and _SMALL_SHARE * sized.nbytes < job.peak_bytes
        return (result.array.copy() if is_copied else result.array).reshape(sized.shape)

    def stores(self, job: Job, volume: Sliceable, result: Store, folder: Path | None = None) -> dict[str, Store]:
        return {**between_stages(job, lambda: folder or self.scratch.folder()), INPUT: Input(volume), RESULT: result}

    def run(self, job: Job, limits: TilingLimits, stores: dict[str, Store]) -> None:
        pool = self._kept.pool if len(job.stages) == 1 else None  # A stage's account is of its own memory alone.
        if self._kept.pool and not pool:
            self._kept.pool.clear()
        run_job(job, stores, in_this_process(job, stores, limits.threads, self._timings, pool), self.progress)

    def progress(self, share: float) -> object:
        (index, count), (first, length) = self._part, self._span
        return self.options.progress((index + first + share * length) / count) if self.options.progress else None

    @cached_property
    def _timings(self) -> Timings | None:
        return self.options.profile._start(self.options.cpu_threads) if self.options.profile else None

"""Planning a prediction for the memory at hand, telling the caller, and running it."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from voxelith.arguments import ALGORITHMS, one_of
from voxelith.backends.cuda import open_gpu
from voxelith.errors import ArgumentError, OutputError, PaddingWarning
from voxelith.inference.prediction import Prediction
from voxelith.inference.profile import Profile
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.running import between_stages, in_this_process, run_job
from voxelith.inference.tiling.stage import INPUT, RESULT, Job, Store
from voxelith.inference.tiling.stores import Held, Input, Output, is_at_hand
from voxelith.runtime.budget import LARGE_MODEL_BYTES, RESERVED_BYTES, Budget, format_bytes, parse_bytes
from voxelith.runtime.options import CompileOptions, check_threads, parse_device
from voxelith.runtime.plan_cache import PlanCache
from voxelith.system.cores import default_threads
from voxelith.system.limits import highest_resident_bytes, resident_bytes
from voxelith.system.memory import release_heap
from voxelith.volumes.arrays.boxes import check_box_count
from voxelith.volumes.arrays.pieces import Sliceable, axis_order, growth_bytes, piece_bytes
from voxelith.volumes.arrays.scratch import MemoryOrScratch, Scratch
from voxelith.volumes.volume import format_sizes


@dataclass(frozen=True)
class TiledStage:
    layer: str  # the last that it computes
    tiles: int
    tile_shape: tuple[int, ...]  # channels first


@dataclass(frozen=True)
class Tiling:
    """How a prediction will run. Sizes are in bytes. `work` is 1 if no tile repeats any of another's work."""

    stages: tuple[TiledStage, ...]
    windows: int
    work: float
    budget: int
    peak_bytes: int
    scratch_bytes: int

    @property
    def is_whole(self) -> bool:
        return not self.windows and sum(stage.tiles for stage in self.stages) == 1

    def __str__(self) -> str:
        tiles, size = sum(stage.tiles for stage in self.stages), format_sizes(self.stages[0].tile_shape[1:])
        if len(self.stages) > 1:
            parts = [f"{tiles:,} exact tiles in {len(self.stages)} stages"]
        elif self.windows:
            parts = [f"{self.windows:,} window{'s' * (self.windows > 1)}" + f" in {tiles:,} tiles" * (tiles > 1)]
        else:
            parts = [f"{tiles:,} exact tiles of {size}" if tiles > 1 else "the whole volume at once"]
        parts += [f"{self.work:.2f} times the work"] * (tiles > 1)
        parts += [f"{format_bytes(self.peak_bytes)} of memory out of {format_bytes(self.budget)}"]
        parts += [f"{format_bytes(self.scratch_bytes)} of scratch files"] * (self.scratch_bytes > 0)
        return f"Plan: {', '.join(parts)}."


class Execution:
    """How a prediction may run: its memory budget, threads, device and progress callbacks."""

    def __init__(
        self,
        memory: int | str | Budget | None,
        scratch: Scratch,
        threads: int | None,
        device: str,
        algorithm: str,
        progress: Callable[[float], object] | None,
        on_plan: Callable[[Tiling], object] | None,
        profile: Profile | None,
    ) -> None:
        check_threads("predict", threads)
        for name, callback in {"progress": progress, "on_plan": on_plan}.items():
            if callback is not None and not callable(callback):
                raise ArgumentError(f"predict: {name} must be a function, not {type(callback).__name__}.")
        self.memory = memory if memory is None or isinstance(memory, Budget) else parse_bytes(memory)
        self.scratch = scratch
        self.threads = threads and int(threads)
        algorithm, gpu = one_of("predict", "algorithm", algorithm, ALGORITHMS), parse_device("predict", device)
        self.options = CompileOptions((self.threads or default_threads()) if gpu is None else 1, algorithm, gpu)
        self.gpu_memory: int | Budget | None = None
        if self.options.gpu is not None:
            self.gpu_memory, self.memory = self.memory, None
            if profile:
                raise ArgumentError("A profile is of the CPU's kernels. For a GPU's, use NVIDIA's Nsight Systems.")
        self.progress, self._on_plan, self.profile = progress, on_plan, profile
        self._earlier_peak, self._peak_so_far = highest_resident_bytes(), 0
        self._other_bytes, self._unspent_bytes, self._is_refused = 0, 0, False  # See `reserve`.
        self._spent_reserve = 0  # See `follow`.
        self.plans: PlanCache | None = None  # that a batch's cases share

    @property
    def room(self) -> MemoryOrScratch:
        return MemoryOrScratch(self.scratch, self.budget_now().holds)

    def budget_now(self) -> Budget:
        return Budget.now(self.memory).less_buffers(-self._spent_reserve)

    def follow(self, first_resident: int | None) -> int | None:
        """Count this run as one of a batch, whose first began with so many resident bytes. Return that number.

        What earlier runs have left resident, such as LLVM and the kernels, is what a budget's reserve is for. Counted
        on top of the reserve, it would refuse every case but the first.
        """
        if not self.memory:
            return None
        release_heap()
        resident = resident_bytes()
        self._spent_reserve = min(max(resident - (first_resident or resident), 0), RESERVED_BYTES // 2)
        return first_resident or resident

    def budget(self, prediction: Prediction) -> Budget:
        if self.memory or prediction.weight_bytes > LARGE_MODEL_BYTES:
            release_heap()
        budget = self.budget_now().less(self._unspent_bytes)
        if (peak := highest_resident_bytes()) > self._earlier_peak:  # Reading or preparing the volume has set it.
            self.note_peak(peak)
        later = self._other_bytes and budget.taken + self._other_bytes
        return replace(budget, other_peak=max(self._peak_so_far, later)) if budget.is_of_process else budget

    def note_peak(self, peak: int) -> None:
        """Count a peak that this run has reached already against its budget."""
        self._peak_so_far = max(self._peak_so_far, peak)

    def reserve(self, before: int, held: int, after: int) -> bool:
        """Note the bytes that are needed before the network runs and after it, and tell whether the budget has them.

        If it has not, the caller must read no voxel, but go on to plan. That is refused, with a budget that also does
        for the network. `held` is what preparing the volume would have left in memory by then.
        """
        if self.memory:
            release_heap()  # `budget` does so too, and a refusal must name what this check would accept.
        budget = self.budget_now()
        fits = self.options.gpu is not None or not budget.is_of_process or held + max(before, after) <= budget.working
        self._other_bytes, self._unspent_bytes = (after, 0) if fits else (max(before, after), held)
        self._is_refused = not fits
        return fits

    def limits(
        self, prediction: Prediction, budget: Budget, volume: Sliceable, out: Sliceable | None, **more: Any
    ) -> TilingLimits:
        """Return the limits for a job. Without `out`, the result is gathered in memory."""
        missing = len(prediction.batch) - len(volume.shape)
        pieces = max(piece_bytes(volume), 0 if out is None else piece_bytes(out, writing=True))
        limits = TilingLimits(
            budget.less_buffers(pieces).less(
                growth_bytes(volume) + (0 if out is None else growth_bytes(out, writing=True))
            ),
            self.threads or default_threads(),
            self.options,
            (*range(missing), *(missing + axis for axis in axis_order(volume))),
            self.scratch.free_bytes,
            is_at_hand(volume, prediction.input_dtype),
            prediction.nbytes if out is None else 0,
            plans=self.plans,
        )
        return replace(limits if self.options.gpu is None else self._on_gpu(limits), **more)

    def _on_gpu(self, limits: TilingLimits) -> TilingLimits:
        """Return the limits for a GPU. A tile passes through main memory, so by default it must fit there too."""
        if (host := limits.budget.working - limits.result_bytes) <= 0:
            raise limits.refusal(limits.result_bytes)
        budget = Budget.of_gpu(self.gpu_memory, open_gpu(self.options.gpu).free_bytes(), host)
        return replace(limits, budget=budget, host_bytes=host // 2, result_bytes=0, input_is_at_hand=False)

    def announce(self, prediction: Prediction, job: Job, limits: TilingLimits) -> None:
        if limits.budget.other_peak > limits.budget.total or self._is_refused:
            raise limits.budget.refusal(
                0, "Loading the model, reading the volume or writing the result takes that much."
            )
        if job.scratch_bytes > limits.scratch_free:
            raise OutputError(
                f"This needs {format_bytes(job.scratch_bytes)} of scratch files, and {str(self.scratch.parent)!r} has "
                f"{format_bytes(limits.scratch_free)} free. Choose another scratch folder, or allow more memory."
            )
        check_box_count(max(math.prod(stage.tiles.counts) for stage in job.stages))
        if prediction.padded:
            own, padded = format_sizes(prediction.batch[2:]), format_sizes(prediction.padded)
            slides = prediction.windows and prediction.windows.slides
            reason = "is smaller than the window" if slides else "does not suit the network"
            message = f"A size of {own} {reason}. It is padded with zeros to {padded}, and the result cropped back."
            warnings.warn(message, PaddingWarning, stacklevel=4)
        if self._on_plan:
            tiled = [stage for stage in job.stages if stage.computes_layers]
            shapes = (tuple(map(max, stage.tiles.lengths[1:])) for stage in tiled)
            stages = tuple(TiledStage(s.name, len(s.tiles), shape) for s, shape in zip(tiled, shapes, strict=True))
            windows, size = prediction.windows, enumerate(prediction.batch[2:])
            count = math.prod(len(windows.along(axis, length)) for axis, length in size) if windows else 0
            work, budget = sum(stage.work for stage in job.stages) / (job.least_work or 1), limits.budget
            self._on_plan(Tiling(stages, count, work, budget.total, budget.taken + job.peak_bytes, job.scratch_bytes))

    def compute(self, prediction: Prediction, volume: Sliceable, out: Any = None, **more: Any) -> Any:
        """Run the prediction into `out`, or else into a new array, and return that."""
        limits = self.limits(prediction, self.budget(prediction), volume, out, **more)
        self.announce(prediction, job := prediction.job(limits), limits)
        result = Held(job.arrays[RESULT], adopts=job.is_whole) if out is None else Output(out)
        self.run(job, limits, self.stores(job, volume, result))
        return result.array.reshape(prediction.shape) if isinstance(result, Held) else out

    def stores(self, job: Job, volume: Sliceable, result: Store, folder: Path | None = None) -> dict[str, Store]:
        return {**between_stages(job, lambda: folder or self.scratch.folder()), INPUT: Input(volume), RESULT: result}

    def run(self, job: Job, limits: TilingLimits, stores: dict[str, Store]) -> None:
        timings = self.profile._start(limits.threads) if self.profile else None
        run_job(job, stores, in_this_process(job, stores, limits.threads, timings), self.progress)

"""Runs a job's tiles in order, leaving out those that an earlier run has finished."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from voxelith.backends.cpu.driver.linking import Progress, Timings
from voxelith.errors import CancelledError
from voxelith.inference.tiling.overlapping import run_overlapped
from voxelith.inference.tiling.stage import RESULT, Job, Store, WorkerState, lifetimes, narrowed
from voxelith.inference.tiling.stores import Filed, Held
from voxelith.runtime.pool import MemoryPool
from voxelith.system.memory import release_heap
from voxelith.volumes.arrays.boxes import Index

# Runs some tiles of the stage with this number, and tells of the share that is done.
TileRunner: TypeAlias = Callable[[int, Sequence[Index], Progress], None]


def between_stages(job: Job, folder: Callable[[], Path]) -> dict[str, Store]:
    arrays = {name: blocks for name, blocks in job.arrays.items() if name != RESULT}
    return {name: Held(b) if name in job.held else Filed(b, folder() / name) for name, b in arrays.items()}


def in_this_process(
    job: Job, stores: Mapping[str, Store], threads: int, timings: Timings | None, pool: MemoryPool | None
) -> TileRunner:
    """Return a runner that uses the memory of this pool, or else of one that ends with each stage."""

    def run(number: int, tiles: Sequence[Index], progress: Progress) -> None:
        stage = job.stages[number]
        worker = WorkerState(threads, timings, pool or MemoryPool(), overlaps=stage.options.gpu is not None)
        worker.pool.expected = stage.region_bytes if stage.options.gpu is None else ()

        def compute(done: int, stores: Mapping[str, Store]) -> None:
            stage.compute(tiles[done], stores, worker, narrowed(progress, done / len(tiles), 1 / len(tiles)))

        if stage.overlap.input_dtype is not None or stage.overlap.writes_behind:
            run_overlapped(stage, tiles, stores, compute)
        else:
            for done in range(len(tiles)):
                compute(done, stores)
        worker.defer(None)
        stage.release()
        if number + 1 < len(job.stages) and stage.work:
            release_heap(collects=False)

    return run


def pending(job: Job, stores: Mapping[str, Store]) -> list[list[Index]]:
    """List for each stage the tiles that lack a result which some later tile will read."""
    wanted, found = {RESULT}, []
    for stage in reversed(job.stages):
        results = [(stores[name], blocks) for name, blocks in stage.results.items() if name in wanted]
        found.append([i for i in stage.tiles if not all(store.has(blocks.box(i)) for store, blocks in results)])
        wanted.update(stage.sources if found[-1] else ())
    return found[::-1]


def run_job(
    job: Job, stores: Mapping[str, Store], runner: TileRunner, progress: Callable[[float], object] | None
) -> None:
    """`progress` cancels by returning False."""
    total, spans = sum(stage.work for stage in job.stages), lifetimes(job.stages)

    def report(share: float) -> None:
        if progress and isinstance(answer := progress(min(share, 1.0)), bool | np.bool_) and not answer:
            raise CancelledError("The run was cancelled.")

    todo = pending(job, stores)
    shares = [s.work / (total or 1) * len(tiles) / len(s.tiles) for s, tiles in zip(job.stages, todo, strict=True)]
    start = max(1 - sum(shares), 0) if total else 0
    for number, (tiles, share) in enumerate(zip(todo, shares, strict=True)):
        if tiles:
            runner(number, tiles, narrowed(report, start, share))
        start += share
        for name in (name for name, span in spans.items() if span[-1] == number):
            stores[name].drop()
    report(1)

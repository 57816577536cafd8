"""A tile as a task of Dask's. A process computes one at a time, so that neither threads nor memory multiply."""

import multiprocessing
import sys
from collections.abc import Mapping
from contextlib import suppress

from voxelith.inference.tiling.stage import Job, Store, WorkerState
from voxelith.system.cores import default_threads
from voxelith.system.forking import freed_by_forks
from voxelith.volumes.arrays.boxes import Index

_ONE_AT_A_TIME = freed_by_forks()


def compute_tile(job: Job, number: int, index: Index, stores: Mapping[str, Store], threads: int | None) -> None:
    """Compute a tile on a worker, which holds one copy of the job, and with it the plans and packed weights."""
    with _ONE_AT_A_TIME:
        for other in (stage for at, stage in enumerate(job.stages) if at != number):
            other.release()
        job.stages[number].compute(index, stores, WorkerState(threads or _own_threads()), lambda _: None)


def _own_threads() -> int:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return int(distributed.get_worker().state.nthreads)
    return 1 if multiprocessing.parent_process() else default_threads()  # A pool has a process for each CPU.

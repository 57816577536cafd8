"""A run to Zarr, which continues where an earlier one stopped: with its chunks, and with its stages' scratch files."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from voxelith.errors import OutputError
from voxelith.inference.digests import digest_volume
from voxelith.inference.execution import Execution
from voxelith.inference.sized import SizedNetworks
from voxelith.inference.tiling.running import run_job
from voxelith.inference.tiling.stage import Job
from voxelith.inference.tiling.stores import Output
from voxelith.version import __version__
from voxelith.volumes.arrays.pieces import Sliceable
from voxelith.volumes.arrays.scratch import folder_bytes
from voxelith.volumes.partial_zarr import PartialZarr

if TYPE_CHECKING:
    from voxelith.inference.tiling.cluster import Cluster

_SLICE_CHUNK_EDGE = 512
_WEIGHT_COPIES = 3  # in a worker: as they arrive, as they are pickled, and as arrays


def _digest_plan(job: Job) -> str:
    return hashlib.sha256(f"{__version__}{list(map(str, job.graphs))}{job.arrays}".encode()).hexdigest()


def recorded_digests(files: Sequence[Path], digests: list[str], partial: PartialZarr) -> list[str]:
    """Return the input's digests for the run's identity. Version 0.1 counted a folder's litter, and its runs go on."""
    recorded = partial.recorded("input")
    if recorded and recorded != digests and recorded == [digest_volume(file, with_litter=True) for file in files]:
        return recorded
    return digests


def _slice_chunks(sized: SizedNetworks) -> tuple[int, ...]:
    """Return chunks that are one slice thick, so that any batch of slices fills whole ones."""
    return (*[1] * (len(sized.shape) - 2), *(min(size, _SLICE_CHUNK_EDGE) for size in sized.shape[-2:]))


def run_to_zarr(
    partial: PartialZarr, execution: Execution, cluster: Cluster | None, sized: SizedNetworks, volume: Sliceable
) -> Sliceable:
    """Compute the chunks that are missing, and return the result, which is yet to be published."""
    return execution.in_a_precision_that_suits(lambda: _run(partial, execution, cluster, sized, volume))


def _run(
    partial: PartialZarr, execution: Execution, cluster: Cluster | None, sized: SizedNetworks, volume: Sliceable
) -> Sliceable:
    spatial, earlier = len(sized.grid), partial.stages
    if earlier and not execution.scratch.is_chosen and Path(earlier.folder).is_dir():
        execution.scratch.parent = Path(earlier.folder).parent
    out = partial.outline(sized.shape, sized.dtype, spatial, chunks=_slice_chunks(sized) if sized.in_slices else None)
    if cluster:
        budget = cluster.budget(execution.options.process_bytes).less(_WEIGHT_COPIES * sized.weight_bytes)
    else:
        budget = execution.budget(sized)
    chunks = dict(enumerate(out.chunks[len(out.shape) - spatial :], start=2))
    limits = execution.limits(sized, budget, volume, out, result_chunks=chunks, may_hold=False)
    if cluster:
        limits = replace(limits, workers=cluster.size, threads=cluster.threads)

    # The same memory gives the same plan, which can use the earlier run's scratch files.
    used = 0
    if earlier and limits.budget.is_about(earlier.working_bytes):
        used = folder_bytes(Path(earlier.folder)) if Path(earlier.folder).parent == execution.scratch.parent else 0
        limits = replace(limits, budget=replace(budget, taken=budget.total - earlier.working_bytes))
    limits = replace(limits, scratch_free=limits.scratch_free + used)
    execution.announce(sized, job := sized.job(limits), limits)

    out, folder = partial.begin(), None
    if len(job.stages) > 1:
        folder = partial.scratch_folder(_digest_plan(job), limits.budget.working, execution.scratch.parent)
    stores = execution.stores(job, volume, Output(out, repr(str(partial.path)), partial.chunks), folder)
    try:
        if cluster:
            for path in filter(None, (partial.folder, folder)):
                cluster.check_shared(path)
            run_job(job, stores, cluster.runner(job, stores), execution.progress)
        else:
            execution.run(job, limits, stores)
    except OutputError as error:
        raise OutputError(f"{error} What is finished is kept, and the same run will continue from there.") from error
    partial.check_complete()
    return out

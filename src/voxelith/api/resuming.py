"""A run to Zarr, which continues where an earlier one stopped: with its chunks, and with its stages' scratch files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from voxelith.api.execution import Execution
from voxelith.api.graph import Graph
from voxelith.api.prediction import Prediction
from voxelith.errors import OutputError, VolumeError
from voxelith.storage.pieces import Sliceable
from voxelith.storage.scratch import folder_bytes
from voxelith.tiling.running import run_job
from voxelith.tiling.stage import Job
from voxelith.tiling.stores import Output
from voxelith.version import __version__
from voxelith.volumes.partial_zarr import PartialZarr

if TYPE_CHECKING:
    from voxelith.tiling.cluster import Cluster

_WEIGHT_COPIES = 3  # in a worker: as they arrive, as they are pickled, and as arrays


def digest_model(model: Any, graph: Graph) -> str:
    """Of the file, or else of the listing and the ops; and of the weights, which may lie in other files."""
    if isinstance(model, str | os.PathLike):
        digest = digest_file(Path(model))
    else:
        digest = hashlib.sha256(f"{graph}{[node.op for node in graph._ir.nodes]}".encode())
    for array in (value.data for value in graph._ir.parameters if value.data is not None):
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def digest_volume(path: Path) -> str:
    """Of a file; or of a folder's place and its files' names, sizes and times. Reading a teravoxel would take hours."""
    try:
        if not path.is_dir():
            return digest_file(path).hexdigest()
        digest = hashlib.sha256(os.fsencode(path.resolve()))
        for file in files_in(path):
            status = file.stat()
            digest.update(os.fsencode(f"{file.relative_to(path)} {status.st_size} {status.st_mtime_ns}\n"))
    except OSError as error:
        raise VolumeError(f"Cannot read {error.filename!r} of the volume: {error.strerror}.") from error
    return digest.hexdigest()


def digest_file(path: Path) -> Any:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256")


def files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for entry in sorted(path.iterdir()):
            yield from files_in(entry)
    else:
        yield path


def _digest_plan(job: Job) -> str:
    return hashlib.sha256(f"{__version__}{list(map(str, job.graphs))}{job.arrays}".encode()).hexdigest()


def run_to_zarr(
    prediction: Prediction, volume: Sliceable, partial: PartialZarr, execution: Execution, cluster: Cluster | None
) -> Sliceable:
    """The result, which is yet to be published."""
    spatial, earlier = len(prediction.grid), partial.stages
    if earlier and not execution.scratch.is_chosen and Path(earlier.folder).is_dir():
        execution.scratch.parent = Path(earlier.folder).parent
    out = partial.outline(prediction.shape, prediction.dtype, spatial)
    if cluster:
        budget = cluster.budget(execution.memory).less(_WEIGHT_COPIES * prediction.weight_bytes)
    else:
        budget = execution.budget(prediction)
    chunks = dict(enumerate(out.chunks[len(out.shape) - spatial :], start=2))
    setting = execution.setting(prediction, budget, volume, out, result_chunks=chunks, may_hold=False)
    if cluster:
        setting = replace(setting, workers=cluster.size, threads=cluster.threads)

    # The same memory gives the same plan, which can use the earlier run's scratch files.
    used = 0
    if earlier and setting.budget.is_about(earlier.working_bytes):
        used = folder_bytes(Path(earlier.folder)) if Path(earlier.folder).parent == execution.scratch.parent else 0
        setting = replace(setting, budget=replace(budget, taken=budget.total - earlier.working_bytes))
    setting = replace(setting, scratch_free=setting.scratch_free + used)
    execution.announce(prediction, job := prediction.job(setting), setting)

    out, folder = partial.begin(), None
    if len(job.stages) > 1:
        folder = partial.scratch_folder(_digest_plan(job), setting.budget.working, execution.scratch.parent)
    stores = execution.stores(job, volume, Output(out, repr(str(partial.path)), partial.chunks), folder)
    try:
        if cluster:
            for path in filter(None, (partial.folder, folder)):
                cluster.check_shared(path)
            run_job(job, stores, cluster.runner(job, stores), execution.progress)
        else:
            execution.run(job, setting, stores)
    except OutputError as error:
        raise OutputError(f"{error} What is finished is kept, and the same run will continue from there.") from error
    partial.check_complete()
    return out

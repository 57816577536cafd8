"""A job as a lazy Dask array. Arrays between stages are Dask's to keep, so the workers need share no folder."""

import secrets
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import getitem
from typing import Any

import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from voxelith.errors import HalfRangeError
from voxelith.inference.tiling.stage import INPUT, RESULT, Job, Store
from voxelith.inference.tiling.stores import Given, Held
from voxelith.inference.tiling.workers import compute_tile
from voxelith.runtime.cpu_runner import warn_of_exact_run
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Grid, Index


def as_dask_array(job: Job, volume: Any, batch_rank: int, rank: int, threads: int | None) -> Any:
    """Return the last `rank` axes of a job's result as a Dask array, which computes nothing yet."""
    name, missing = f"voxelith-{secrets.token_hex(16)}", batch_rank - volume.ndim
    grids = {array: blocks.grid for array, blocks in job.arrays.items()}
    grids[INPUT] = Grid(tuple((0, *accumulate(sizes)) for sizes in [*[(1,)] * missing, *volume.chunks]))
    dropped = len(grids[RESULT].shape) - rank

    def key(array: str, index: Index) -> tuple[Any, ...]:
        if array == INPUT:
            return volume.name, *index[missing:]
        return (name, *index[dropped:]) if array == RESULT else (f"{array}-{name}", *index)

    tasks: list[Any] = [shared := DataNode(f"job-{name}", job)]
    for number, stage in enumerate(job.stages):
        for index in stage.tiles:
            needs = zip(stage.sources, stage.needs(index), strict=True)
            read = [(array, at) for array, box in needs for at in grids[array].touching(box)]
            compute = partial(_compute, number, index, grids[INPUT], read, dropped, threads)
            tile = Task((f"stage{number}-{name}", *index), compute, shared.ref(), *(TaskRef(key(*r)) for r in read))
            tasks.append(tile)
            for array, blocks in stage.results.items():
                tasks.append(Task(key(array, blocks.index(index)), getitem, tile.ref(), array))
    graph = HighLevelGraph.from_collections(name, {task.key: task for task in tasks}, dependencies=[volume])
    meta = np.empty((0,) * rank, job.arrays[RESULT].dtype)
    return dask.array.Array(graph, name, grids[RESULT].lengths[dropped:], meta=meta)


def _compute(
    number: int,
    index: Index,
    input_grid: Grid,
    read: Sequence[tuple[str, Index]],
    dropped: int,
    threads: int | None,
    job: Job,
    *tiles: Array,
) -> dict[str, Array]:
    stage = job.stages[number]
    stores: dict[str, Store] = {}
    for array in stage.sources:
        own = {at: tile for (owner, at), tile in zip(read, tiles, strict=True) if owner == array}
        stores[array] = Given(input_grid if array == INPUT else job.arrays[array].grid, own)
    results = {array: Held(blocks, adopts=True, box=blocks.box(index)) for array, blocks in stage.results.items()}
    try:
        compute_tile(job, number, index, stores | results, threads)
    except HalfRangeError as error:  # Dask holds the tiles, so they cannot be cut anew.
        warn_of_exact_run(str(error))
        (exact := copy(stage)).options = stage.options.in_exact_precision
        stages = [exact if each is stage else each for each in job.stages]
        compute_tile(replace(job, stages=stages), number, index, stores | results, threads)
    return {array: held.array[(0,) * dropped * (array == RESULT) + (...,)] for array, held in results.items()}

"""Running a network on one volume, of any size."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from voxelith.api.graph import Graph, check_graph
from voxelith.arguments import AnyPath, listed
from voxelith.backends.cuda import is_on_gpu
from voxelith.errors import ArgumentError, DeviceError, DTypeError, OutputError, ShapeError
from voxelith.inference.case import Case
from voxelith.inference.execution import Execution, Tiling
from voxelith.inference.model import Model
from voxelith.inference.networks import Networks
from voxelith.inference.prediction import Prediction
from voxelith.inference.profile import Profile
from voxelith.inference.tiling.stores import Output
from voxelith.runtime.arrays import as_operand, in_main_memory, result_converter, view_of
from voxelith.runtime.budget import Budget
from voxelith.runtime.function import copy_as
from voxelith.shapes.dtypes import Array, DType, is_float
from voxelith.volumes.arrays.boxes import cut, whole
from voxelith.volumes.arrays.pieces import (
    Sliceable,
    block_of,
    chunks_of,
    growth_bytes,
    may_overlap,
    piece_bytes,
    read_box,
    reserve_space,
)
from voxelith.volumes.arrays.scratch import Scratch
from voxelith.volumes.arrays.sliceables import as_sliceable, is_dask_array, is_stored
from voxelith.volumes.preparation import Steps
from voxelith.volumes.volume import Volume

_LAZY_WORKING_BYTES = 2 << 30  # by default. Dask keeps chunks beside it, and wants many tasks.
_MOST_RESPECTED_CHUNK = 1 << 18  # voxels. Tiles may share a larger one, which is then written more than once.


def predict(
    graph: Graph | Sequence[Graph],
    volume: Any,
    output: str | None = None,
    *,
    memory: int | str | None = None,
    out: Any = None,
    scratch: AnyPath | None = None,
    threads: int | None = None,
    device: str = "cpu",
    algorithm: str = "auto",
    progress: Callable[[float], object] | None = None,
    on_plan: Callable[[Tiling], object] | None = None,
    profile: Profile | None = None,
    **settings: Any,
) -> Any:
    """Run a network with one input, channels first, on a volume of shape (D, H, W) or (C, D, H, W).

    "raw" returns the network's (classes, D, H, W) as they are. "probabilities" adds a softmax, or a sigmoid for one
    class, unless the network ends in either. "labels" returns the likeliest class as (D, H, W), in the smallest
    unsigned type that fits; one class is thresholded at a probability of a half. 2-D and 1-D networks work alike.

    The graph's own `Settings` apply, and `settings` override them. With none, the output is raw, and the volume is
    only converted to the network's dtype. A `Volume` brings its geometry, and gives a `Volume` on the same grid.

    The volume and `out` may be any sliceable arrays, and a Dask array gives a lazy one. `memory` bounds the process's
    resident size: what does not fit runs in exact tiles, if need be through files in `scratch`. With a `window` it
    slides instead, as MONAI does. The outputs of several graphs, and for the `mirror` images, are averaged.

    On the `device` "cuda", `memory` bounds the tensors on the GPU instead.

    `on_plan` is told the plan before the work. `progress` gets the share done, and cancels by returning False.
    """
    networks = Networks(
        [Model("predict", check_graph("predict", each)) for each in listed(graph)], settings | {"output": output}
    )
    given = volume.data if isinstance(volume, Volume) else _fetched(volume, device) if is_on_gpu(volume) else volume
    array, own = as_sliceable(given), networks.settings
    with Scratch(scratch) as space:
        execution = Execution(memory, space, threads, device, algorithm, progress, on_plan, profile)
        if isinstance(volume, Volume):
            return _on_own_grid(Case(networks, volume), out, execution)
        if own._steps != Steps() or (own.label_values and own.output == "labels"):
            if out is None and is_dask_array(array):
                raise ArgumentError("A Dask array is not prepared or relabelled lazily: pass an array as out.")
            result = _on_own_grid(Case(networks, Volume(array), keeps_grid=False), out, execution).data
        elif out is None and is_dask_array(array):
            return _lazily(Prediction(networks, tuple(array.shape)), array, execution)
        else:
            prediction = Prediction(networks, tuple(array.shape))
            target = _checked_out(out, prediction.shape, prediction.dtype, array)
            result = execution.compute(prediction, array, target, result_chunks=_respected_chunks(target, prediction))
    return result_converter([volume])(result) if out is None else out


def _on_own_grid(case: Case, out: Any, execution: Execution) -> Volume:
    target, room = _checked_out(out, case.shape, case.dtype, case.source.data), execution.room
    if target is None:
        delivering = math.prod(case.shape) * case.dtype.itemsize
    else:
        delivering = growth_bytes(target, writing=True) + piece_bytes(target, writing=True)
    stand_in = case.reserve_memory(execution, 0 if case.is_direct else delivering)
    fed = case.prepare(room).data if stand_in is None else stand_in
    if case.is_direct:
        chunks = _respected_chunks(target, case.prediction)
        return case.result(execution.compute(case.prediction, fed, target, result_chunks=chunks))
    result = case.result(case.compute(fed, execution))
    if target is None:
        return result.like(np.asarray(result), result.label_names)
    for box in cut(whole(case.shape), block_of(target, writing=True)):
        Output(target).write(box, read_box(result.data, box))
    return result.like(target, result.label_names)


def _lazily(prediction: Prediction, array: Sliceable, execution: Execution) -> Any:
    if execution.options.gpu is not None:
        raise ArgumentError("Dask's tasks run on the CPU. To run a Dask array on a GPU, pass an array as out.")
    if execution.progress or execution.profile:
        raise ArgumentError("predict computes nothing of a Dask array, so it has no progress and no profile.")
    prediction.take_snapshot()
    job, limits = _plan_lazily(prediction, array, execution)
    execution.announce(prediction, job, limits)
    from voxelith.inference.tiling.lazy import as_dask_array

    return as_dask_array(job, array, len(prediction.batch), len(prediction.shape), execution.threads)


def _fetched(volume: Any, device: str) -> Array:
    """Copy a volume from a GPU to main memory, where tiles are cut."""
    if device != "cuda":
        raise DeviceError('predict: the volume is on a GPU, so pass device="cuda", or a copy in main memory.')
    array = as_operand(volume, "The volume")
    return in_main_memory(copy_as(array.dtype).run([array])[0])


def _checked_out(out: Any, shape: tuple[int, ...], dtype: DType, volume: Sliceable) -> Any:
    if out is None:
        return None
    if hasattr(out, "__dlpack__"):
        out = view_of(out, "out")
    elif not (is_stored(out) and hasattr(out, "__setitem__")) or is_dask_array(out):
        raise ArgumentError(f"predict: out must be an array that slices can be written to, not {type(out).__name__}.")
    if tuple(out.shape) != shape:
        raise ShapeError(f"predict gives the shape {shape}, but out has {tuple(out.shape)}.")
    if not (is_float(out.dtype) if is_float(dtype) else np.can_cast(dtype, out.dtype)):
        raise DTypeError(f"predict gives {dtype}, which out's {out.dtype} cannot hold.")
    is_locked = getattr(out, "read_only", False) or getattr(getattr(out, "file", None), "mode", None) == "r"
    if is_locked or (isinstance(out, np.ndarray) and not out.flags.writeable):
        raise ArgumentError("predict: out is read-only.")
    if may_overlap(out, volume):
        raise ArgumentError("predict: out overlaps the volume, whose voxels later tiles still need.")
    try:
        reserve_space(out)
    except OSError as error:
        raise OutputError(f"Cannot make room for out on its disk: {error.strerror}.") from error
    return out


def _respected_chunks(out: Sliceable | None, prediction: Prediction) -> dict[int, int]:
    chunks = () if out is None else chunks_of(out, writing=True)[len(out.shape) - len(prediction.grid) :]
    return dict(enumerate(chunks, start=2)) if 1 < np.prod(chunks) <= _MOST_RESPECTED_CHUNK else {}


def _plan_lazily(prediction: Prediction, volume: Sliceable, execution: Execution) -> Any:
    workers, budget = 1, Budget.now(execution.memory)
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            workers = max(len(distributed.get_client().nthreads()), 1)

    def plan(budget: Budget) -> Any:
        more = {"workers": workers, "may_hold": False, "scratch_free": float("inf"), "input_is_at_hand": False}
        limits = execution.limits(prediction, budget, volume, None, result_bytes=0, **more)
        return replace(prediction.job(limits), scratch_bytes=0), limits

    if not budget.is_given and budget.working > _LAZY_WORKING_BYTES:
        with suppress(MemoryError):
            return plan(replace(budget, total=budget.taken + _LAZY_WORKING_BYTES))
    return plan(budget)

"""Running a network on one volume, of any size."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from voxelith.api.execution import Execution, Tiling
from voxelith.api.graph import AnyPath, Graph
from voxelith.api.prediction import Prediction
from voxelith.api.profile import Profile
from voxelith.api.window_options import WindowOptions
from voxelith.cuda import is_on_gpu
from voxelith.errors import ArgumentError, DeviceError, DTypeError, OutputError, ShapeError
from voxelith.ir import Array
from voxelith.ops.arguments import listed
from voxelith.runtime import result_converter
from voxelith.runtime.arrays import as_operand, in_main_memory, view_of
from voxelith.runtime.budget import Budget
from voxelith.runtime.executable import copy_as
from voxelith.shapes.dtypes import is_float, is_supported
from voxelith.storage.pieces import Sliceable, chunks_of, may_overlap, reserve_space
from voxelith.storage.scratch import Scratch
from voxelith.tiling.stage import RESULT
from voxelith.tiling.stores import Held, Output

_LAZY_WORKING_BYTES = 2 << 30  # by default. Dask keeps chunks beside it, and wants many tasks.
_MOST_RESPECTED_CHUNK = 1 << 18  # voxels. Tiles may share a larger one, which is then written more than once.


def predict(
    graph: Graph | Sequence[Graph],
    volume: Any,
    output: str = "raw",
    *,
    memory: int | str | None = None,
    out: Any = None,
    scratch: AnyPath | None = None,
    window: int | Sequence[int] | None = None,
    overlap: float | Sequence[float] = 0.25,
    blend: str = "constant",
    mirror: bool | Sequence[int] = False,
    threads: int | None = None,
    device: str = "cpu",
    algorithm: str = "auto",
    progress: Callable[[float], object] | None = None,
    on_plan: Callable[[Tiling], object] | None = None,
    profile: Profile | None = None,
) -> Any:
    """Run a network with one input and one output, channels first, on a volume of shape (D, H, W) or (C, D, H, W).

    "raw" returns the network's (classes, D, H, W) as they are. "probabilities" adds a softmax, or a sigmoid for one
    class, unless the network ends in either. "labels" returns the likeliest class as (D, H, W), in the smallest
    unsigned type that fits; one class is thresholded at a probability of a half. 2-D and 1-D networks work alike.

    The volume is converted to the network's dtype and not scaled. It and `out` may be any sliceable arrays, and a Dask
    array gives a lazy one. `memory` bounds the process's resident size: what does not fit runs in exact tiles, if need
    be through files in `scratch`. With a `window` it slides instead, as MONAI does. The outputs of several graphs, and
    for the `mirror` images, are averaged.

    On the `device` "cuda", `memory` bounds the tensors on the GPU instead.

    `on_plan` is told the plan before the work. `progress` gets the share done, and cancels by returning False.
    """
    array, graphs = _as_sliceable(_fetched(volume, device) if is_on_gpu(volume) else volume), listed(graph)
    with Scratch(scratch) as space:
        execution = Execution(memory, space, threads, device, algorithm, progress, on_plan, profile)
        prediction = Prediction(graphs, tuple(array.shape), output, WindowOptions(window, overlap, blend, mirror))
        if out is None and _is_dask_array(array):
            if device != "cpu":
                raise ArgumentError("Dask's tasks run on the CPU. To run a Dask array on a GPU, pass an array as out.")
            if progress or profile:
                raise ArgumentError("predict computes nothing of a Dask array, so it has no progress and no profile.")
            prediction.take_snapshot()
            job, setting = _plan_lazily(prediction, array, execution)
            execution.announce(prediction, job, setting)
            from voxelith.tiling.lazy import as_dask_array

            return as_dask_array(job, array, len(prediction.batch), len(prediction.shape), execution.threads)

        target = None if out is None else _checked_out(out, prediction, array)
        chunks = {} if target is None else _respected_chunks(target, len(prediction.grid))
        setting = execution.setting(prediction, execution.budget(prediction), array, target, result_chunks=chunks)
        execution.announce(prediction, job := prediction.job(setting), setting)
        result = Held(job.arrays[RESULT], adopts=job.is_whole) if target is None else Output(target)
        execution.run(job, setting, execution.stores(job, array, result))
    return result_converter([volume])(result.array.reshape(prediction.shape)) if isinstance(result, Held) else out


def _fetched(volume: Any, device: str) -> Array:
    """Tiles are cut in main memory."""
    if device != "cuda":
        raise DeviceError('predict: the volume is on a GPU, so pass device="cuda", or a copy in main memory.')
    array = as_operand(volume, "The volume")
    return in_main_memory(copy_as(array.dtype).run([array])[0])


def _is_dask_array(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))


def _is_stored(array: object) -> bool:
    """Anything else is in memory, or is no array."""
    is_sliceable = all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__"))
    return is_sliceable and not hasattr(array, "__dlpack__") and isinstance(getattr(array, "dtype", None), np.dtype)


def _as_sliceable(volume: Any) -> Sliceable:
    if not _is_stored(volume):
        return view_of(volume, "The volume")
    if not is_supported(volume.dtype):
        raise DTypeError(f"The volume must be an array of real numbers, not {type(volume).__name__} ({volume.dtype}).")
    if not all(isinstance(size, int) for size in volume.shape):
        raise ShapeError(f"The volume's shape must be known, not {volume.shape}.")
    return volume


def _checked_out(out: Any, prediction: Prediction, volume: Sliceable) -> Any:
    if hasattr(out, "__dlpack__"):
        out = view_of(out, "out")
    elif not (_is_stored(out) and hasattr(out, "__setitem__")) or _is_dask_array(out):
        raise ArgumentError(f"predict: out must be an array that slices can be written to, not {type(out).__name__}.")
    if tuple(out.shape) != prediction.shape:
        raise ShapeError(f"predict gives the shape {prediction.shape}, but out has {tuple(out.shape)}.")
    if not (is_float(out.dtype) if is_float(prediction.dtype) else np.can_cast(prediction.dtype, out.dtype)):
        raise DTypeError(f"predict gives {prediction.dtype}, which out's {out.dtype} cannot hold.")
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


def _respected_chunks(out: Sliceable, spatial: int) -> dict[int, int]:
    chunks = chunks_of(out, writing=True)[len(out.shape) - spatial :]
    return dict(enumerate(chunks, start=2)) if 1 < np.prod(chunks) <= _MOST_RESPECTED_CHUNK else {}


def _plan_lazily(prediction: Prediction, volume: Sliceable, execution: Execution) -> Any:
    workers, budget = 1, Budget.now(execution.memory)
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            workers = max(len(distributed.get_client().nthreads()), 1)

    def plan(budget: Budget) -> Any:
        more = {"workers": workers, "may_hold": False, "scratch_free": float("inf"), "input_is_at_hand": False}
        setting = execution.setting(prediction, budget, volume, None, result_bytes=0, **more)
        return replace(prediction.job(setting), scratch_bytes=0), setting

    if not budget.is_given and budget.working > _LAZY_WORKING_BYTES:
        with suppress(MemoryError):
            return plan(replace(budget, total=budget.taken + _LAZY_WORKING_BYTES))
    return plan(budget)

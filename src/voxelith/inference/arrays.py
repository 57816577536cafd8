"""Runs a predictor on what a caller holds: a `Volume`, or an array of any library, which may be lazy or on a GPU."""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from voxelith.backends.cuda import is_on_gpu
from voxelith.errors import ArgumentError, DeviceError, DTypeError, OutputError, ShapeError
from voxelith.inference.execution import Execution
from voxelith.inference.looping import case_for
from voxelith.inference.masks import on_grid, open_mask
from voxelith.inference.networks import Networks
from voxelith.inference.recipe.recipes import Recipe
from voxelith.inference.scores_table import ScoresTable
from voxelith.inference.sized import SizedNetworks, at_size
from voxelith.inference.tiling.stores import Output
from voxelith.runtime.arrays import as_operand, in_main_memory, result_converter, view_of
from voxelith.runtime.budget import Budget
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
    size_in_bytes,
)
from voxelith.volumes.arrays.sliceables import as_sliceable, is_dask_array, is_stored
from voxelith.volumes.arrays.views import arranged
from voxelith.volumes.joining import check_inputs, stacked
from voxelith.volumes.stored import Reading
from voxelith.volumes.volume import Volume

_LAZY_WORKING_BYTES = 2 << 30  # by default. Dask keeps chunks beside it, and wants many tasks.
_MOST_RESPECTED_CHUNK = 1 << 18  # voxels. Tiles may share a larger one, which is then written more than once.


def run_in_memory(networks: Networks, inputs: Sequence[Any], out: Any, execution: Execution) -> Any:
    """Return the result for one volume, or for one for each input. It is a `Volume` if the first is."""
    options, first = execution.options, inputs[0]
    if options.is_spread:
        raise ArgumentError("Workers read and write a piece each, so the input and the output must both be Zarr.")
    if replace(options.reading, channel=None, frame=None) != Reading() or not _loops_at_most(options.reading):
        raise ArgumentError("The options for reading apply to files. Pass them to read_volume instead.")
    given = [
        x if isinstance(x, Volume) else as_sliceable(_fetched(x, options.device) if is_on_gpu(x) else x) for x in inputs
    ]
    if len(given) > 1:
        volumes = [x if isinstance(x, Volume) else _as_volume(networks, x, is_image=True) for x in given]
        names = [f"volume {number + 1}" for number in range(len(volumes))]
        if isinstance(networks.channels, tuple):
            check_inputs(names, volumes, networks.channels)
        source = stacked(names, volumes)
        given = [source if isinstance(first, Volume) else source.data]
    if isinstance(given[0], Volume):
        return _on_own_grid(networks, given[0], out, execution)
    result = _on_array(networks, given[0], out, execution, are_images=len(inputs) > 1 and len(np.shape(first)) == 2)
    return out if out is not None else result if is_dask_array(result) else result_converter([first])(result)


def _loops_at_most(reading: Reading) -> bool:
    return reading.channel in (None, "each") and reading.frame in (None, "all")


def _on_array(networks: Networks, array: Sliceable, out: Any, execution: Execution, are_images: bool) -> Any:
    """Run the networks on an array. If its channels are last, as the model's are, the result keeps that layout."""
    ends, rank = networks.ends[0], len(array.shape)
    feeds_last = ends.takes_last and rank == networks.rank + 1 and networks.channels in (None, array.shape[-1])
    gives_last = ends.gives_last and networks.output != "labels" and (feeds_last or not ends.takes_last)
    if not (feeds_last or gives_last):
        return _with_channels_first(networks, array, out, execution, are_images)
    is_bare = networks.settings.as_dict().keys() <= {"output", "output_name"} and networks.output == "raw"
    is_bare &= len(ends.channels) == len(networks.ends) == 1 and _has_no_steps(networks, execution)
    if is_bare and (feeds_last or networks.rank != 2 or _is_image(networks, array, Reading())):
        return _without_steps(networks.as_declared(), array, out, execution)  # Nothing need be turned.
    if feeds_last:
        order = [rank - 1, *range(rank - 1)]
        array = cast(Any, array).transpose(order) if is_dask_array(array) else arranged(array, order)
    if gives_last and out is not None:
        out = np.moveaxis(view_of(out, "out"), -1, 0)
    result = _with_channels_first(networks, array, out, execution, are_images)
    return np.moveaxis(result, 0, -1) if gives_last else result


def _has_no_steps(networks: Networks, execution: Execution) -> bool:
    recipe, options = networks.recipe if networks.rank != 2 else Recipe.of(networks.settings), execution.options
    steps = recipe.before + recipe.after + recipe.for_labels * (networks.output == "labels")
    return not steps and not networks.earlier and options.mask is None and options.reading == Reading()


def _with_channels_first(networks: Networks, array: Sliceable, out: Any, execution: Execution, are_images: bool) -> Any:
    options = execution.options
    is_image = are_images or _is_image(networks, array, options.reading)
    is_stack = networks.rank == 2 and not is_image
    if is_stack or are_images or not _has_no_steps(networks, execution):
        if out is None and is_dask_array(array):
            raise ArgumentError(
                "A lazy Dask result allows no preparation, 2-D network or label options: pass an array as out."
            )
        if len(array.shape) > 4 and options.reading.frame != "all":
            raise ShapeError(f"A volume has three axes, or four with the channels first, not {tuple(array.shape)}.")
        volume = Volume(array) if are_images else _as_volume(networks, array, is_image)
        if is_image and out is not None and len(np.shape(out)) > 1:
            out = np.expand_dims(view_of(out, "out"), -3)
        result = _on_own_grid(networks, volume, out, execution)
        if not isinstance(result, Volume):
            return result[0] if is_image else result
        return np.asarray(result)[..., 0, :, :] if is_image else result.data
    return _without_steps(networks, array, out, execution)


def _without_steps(networks: Networks, array: Sliceable, out: Any, execution: Execution) -> Any:
    sized = at_size(networks, tuple(array.shape), False)
    if out is None and is_dask_array(array):
        return _lazily(sized, array, execution)
    return _into(_checked_out(out, sized.shape, sized.dtype, array), execution, sized, array)


def _is_image(networks: Networks, array: Sliceable, reading: Reading) -> bool:
    """Tell whether an array is one image for a 2-D network, and no stack of slices."""
    if networks.rank != 2 or len(array.shape) > 3:
        return False
    has_slices = networks.channels == 1 and array.shape[0] > 1 and reading.channel != "each"
    return len(array.shape) < 3 or not (has_slices or networks.settings.slice_axis)


def _as_volume(networks: Networks, array: Sliceable, is_image: bool) -> Volume:
    """Return an array as a volume, in which a 2-D network's image is the only slice."""
    if is_image and networks.rank == 2 and (rank := len(array.shape)) in (2, 3):
        array = arranged(array, [*range(rank - 2), None, rank - 2, rank - 1])
    return Volume(array)


def _on_own_grid(networks: Networks, source: Volume, out: Any, execution: Execution) -> Volume | Any:
    mask = on_grid(open_mask(execution.options.mask, execution.room, Reading()), source)
    case = case_for(networks, source, execution, mask)
    outline = case.outline.result.data
    target = _checked_out(out, outline.shape, outline.dtype, source.data)
    if target is None:
        delivering = size_in_bytes(outline)
    else:
        delivering = growth_bytes(target, writing=True) + piece_bytes(target, writing=True)
    computing = partial(_into, target, execution) if case.is_direct else None
    case.check_memory(0 if case.is_direct else delivering, computing)
    result = case.run(computing).result
    if target is not None and not case.is_direct:
        for box in cut(whole(outline.shape), block_of(target, writing=True)):
            Output(target).write(box, read_box(result.data, box))
    if isinstance(result, ScoresTable):
        return result.data if out is None else out
    is_whole = type(result.data) is np.ndarray and result.data.flags.c_contiguous
    if target is not None or not is_whole:
        result.data = np.asarray(result) if target is None else target
    return result


def _into(out: Sliceable | None, execution: Execution, sized: SizedNetworks, fed: Sliceable) -> Any:
    chunks = () if out is None else chunks_of(out, writing=True)[len(out.shape) - len(sized.grid) :]
    respected = dict(enumerate(chunks, start=2)) if 1 < math.prod(chunks) <= _MOST_RESPECTED_CHUNK else {}
    return execution.compute(sized, fed, out, result_chunks=respected)


def _lazily(sized: SizedNetworks, array: Sliceable, execution: Execution) -> Any:
    if execution.options.compiling.gpu is not None:
        raise ArgumentError("Dask's tasks run on the CPU. To run a Dask array on a GPU, pass an array as out.")
    if execution.options.progress or execution.options.profile:
        raise ArgumentError("predict gives a lazy result for a Dask array, so it has no progress and no profile.")
    job, limits = _plan_lazily(sized, array, execution)
    execution.announce(sized, job, limits)
    from voxelith.inference.tiling.lazy import as_dask_array

    return as_dask_array(job, array, len(sized.batch), len(sized.shape), execution.options.threads)


def _fetched(volume: Any, device: str) -> Array:
    """Copy a volume from a GPU to main memory, where tiles are cut."""
    from voxelith.runtime.function import copy_as  # It needs the compiler.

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


def _plan_lazily(sized: SizedNetworks, volume: Sliceable, execution: Execution) -> Any:
    workers, budget = 1, Budget.now(execution.options.process_bytes)
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            workers = max(len(distributed.get_client().nthreads()), 1)

    def plan(budget: Budget) -> Any:
        more = {"workers": workers, "may_hold": False, "scratch_free": float("inf"), "input_is_at_hand": False}
        limits = execution.limits(sized, budget, volume, None, result_bytes=0, slow_input=None, **more)
        return replace(sized.job(limits), scratch_bytes=0), limits

    if not budget.is_given and budget.working > _LAZY_WORKING_BYTES:
        with suppress(MemoryError):
            return plan(replace(budget, total=budget.taken + _LAZY_WORKING_BYTES))
    return plan(budget)

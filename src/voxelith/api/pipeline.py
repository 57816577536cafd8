"""From a scan's file to a result's file."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any

from voxelith.api.execution import Execution, Tiling
from voxelith.api.graph import AnyPath, Graph, check_graph, load
from voxelith.api.prediction import Prediction
from voxelith.api.profile import Profile
from voxelith.api.resuming import digest_model, digest_volume, run_to_zarr
from voxelith.api.window_options import WindowOptions
from voxelith.errors import ArgumentError, OutputError, ShapeError, VolumeError, extra
from voxelith.files import check_absent
from voxelith.ops.arguments import flag, listed, one_of, whole_number
from voxelith.runtime.budget import Budget, highest_resident_bytes
from voxelith.shapes import format_shape
from voxelith.storage.pieces import Sliceable
from voxelith.storage.scratch import Scratch
from voxelith.tiling.stage import RESULT
from voxelith.tiling.stores import Held, Output
from voxelith.volumes.scaling import SCALES, min_max
from voxelith.volumes.zarr_files import PartialZarr, is_zarr_name, read_zarr


def predict_file(
    model: Graph | AnyPath | Sequence[Graph | AnyPath],
    source: AnyPath,
    destination: AnyPath,
    output: str = "raw",
    *,
    scale: str = "none",
    preview: AnyPath | None = None,
    overwrite: bool = False,
    params: AnyPath | None = None,
    any_size: bool = False,
    memory: int | str | None = None,
    scratch: AnyPath | None = None,
    window: int | Sequence[int] | None = None,
    overlap: float | Sequence[float] = 0.25,
    blend: str = "constant",
    mirror: bool | Sequence[int] = False,
    workers: int | None = None,
    scheduler: Any = None,
    threads: int | None = None,
    device: str = "cpu",
    algorithm: str = "auto",
    progress: Callable[[float], object] | None = None,
    on_plan: Callable[[Tiling], object] | None = None,
    profile: Profile | None = None,
) -> None:
    """`predict`, from a NIfTI file or a Zarr array to another. A run to Zarr continues if it is started again.

    `scale="minmax"` maps each channel's range to 0..1 first. `preview` names a PNG file for three slices with the
    labels laid over them. `params` and `any_size` are for `load`. From Zarr to Zarr, the work can go to so many new
    `workers`, or to the Dask `scheduler` with this address or client; `memory` and `threads` are then each worker's.

    All that can be checked is checked before the network runs. Each output appears whole or not at all, and replaces
    an earlier one only under `overwrite`.
    """
    # nibabel and Pillow are slow to import, and most programs that use Voxelith need neither.
    from voxelith.volumes.nifti import Volume, check_nifti_writable, file_order, read_nifti, write_nifti
    from voxelith.volumes.preview import as_labels, check_preview_writable, write_preview

    one_of("predict_file", "scale", scale, SCALES)
    models, source, destination = listed(model), Path(source), Path(destination)
    for each in models:
        check_distinct({"model": each, "weights": params, "input": source, "output": destination, "preview": preview})
    if params is not None and len(models) > 1:
        raise ArgumentError("params names the weights of one model, but there are several.")
    from_zarr, to_zarr = source.is_dir(), is_zarr_name(destination)
    if is_spread := workers is not None or scheduler is not None:
        _check_spread(workers, scheduler, from_zarr and to_zarr, profile, device)
    if not to_zarr:
        check_nifti_writable(destination)
    if preview is not None:
        check_preview_writable(Path(preview))
    kept = [] if flag("predict_file", "overwrite", overwrite) else [Path(p) for p in (destination, preview) if p]
    check_absent(*kept)

    with ExitStack() as stack:
        space, earlier_peak = stack.enter_context(Scratch(scratch)), highest_resident_bytes()
        execution = Execution(memory, space, threads, device, algorithm, progress, on_plan, profile)
        partial = stack.enter_context(PartialZarr(destination)) if to_zarr else None
        graphs = [_graph(each, params, any_size) for each in models]
        if (peak := highest_resident_bytes()) > earlier_peak:
            execution.reached_bytes = peak
        holds = Budget.now(execution.memory).holds
        scan = Volume(read_zarr(source), None) if from_zarr else read_nifti(source, space, holds)
        windows = WindowOptions(window, overlap, blend, mirror)
        prediction = Prediction(graphs, scan.data.shape, output, windows, on_grid=True)
        if (prediction.grid != scan.grid and (preview or not to_zarr or not from_zarr)) or not prediction.shape:
            raise ShapeError(
                f"The network turns a grid of {scan.grid} into {prediction.grid}, so its result cannot keep the "
                "scan's geometry. Use vx.predict on the array instead."
            )
        if partial:
            options = {"output": output, "scale": scale, "device": device, "algorithm": algorithm}
            options |= vars(prediction.windows) if prediction.windows else {}
            identity = {"model": list(map(digest_model, models, graphs)), "input": digest_volume(source)}
            partial.claim(identity | {"options": options}, overwrite)

        volume = min_max(scan.data, len(scan.data.shape) - 3) if scale == "minmax" else scan.data
        result: Sliceable
        if partial:
            cluster = None
            if is_spread:
                with extra("dask"):
                    from voxelith.tiling.cluster import connect
                cluster = stack.enter_context(connect(scheduler, workers, execution.threads, space))
                cluster.check_shared(source.absolute())
            result = run_to_zarr(prediction, volume, partial, execution, cluster)
        else:
            order = file_order(len(prediction.shape))
            spilled = None if holds(prediction.nbytes) else space.array(prediction.shape, prediction.dtype, order)
            setting = execution.setting(prediction, execution.budget(prediction), volume, spilled)
            execution.announce(prediction, job := prediction.job(setting), setting)
            held = Held(job.arrays[RESULT], adopts=job.is_whole)
            execution.run(job, setting, execution.stores(job, volume, held if spilled is None else Output(spilled)))
            result = held.array.reshape(prediction.shape) if spilled is None else spilled

        check_absent(*kept)  # Again, since a run can take days.
        if not partial:
            write_nifti(destination, result, like=scan)
        elif from_zarr and digest_volume(source) != identity["input"]:
            raise VolumeError(f"The volume {str(source)!r} changed during the run, so the result would mix two states.")
        if preview is not None:
            are_probabilities = output == "probabilities" or prediction.are_probabilities
            write_preview(Path(preview), scan, result if output == "labels" else as_labels(result, are_probabilities))
        if partial:
            partial.publish()


def _graph(model: object, params: AnyPath | None, any_size: bool) -> Graph:
    is_path = isinstance(model, str | os.PathLike)
    graph = load(model, params, any_size=any_size) if is_path else check_graph("predict_file", model)  # type: ignore[arg-type]
    declared = graph.infer_shapes()[str(graph.inputs[0].name)] if graph.inputs else None
    if declared is not None and len(declared) != 5:
        raise ShapeError(f"A scan needs a 3-D network, and this one takes {format_shape(declared)}.")
    return graph


def _check_spread(workers: int | None, scheduler: object, is_zarr: bool, profile: Profile | None, device: str) -> None:
    if device != "cpu":
        raise ArgumentError(f"Workers run on the CPU, so they cannot be used with the device {device!r}.")
    if workers is not None and whole_number("predict_file", "workers", workers, 1) and scheduler is not None:
        raise ArgumentError("Choose either a number of new workers or a scheduler that has its own.")
    if not is_zarr:
        raise ArgumentError("Workers read and write a piece each, so the input and the output must both be Zarr.")
    if profile:
        raise ArgumentError("A profile is of one process, and cannot be taken of workers.")


def check_distinct(paths: dict[str, object]) -> None:
    real = {role: Path(os.path.realpath(path)) for role, path in paths.items() if isinstance(path, str | os.PathLike)}
    for (first, path), (second, other) in combinations(real.items(), 2):
        if second in ("output", "preview") and path == other:
            raise OutputError(f"The {second} would replace the {first}: both are {str(paths[second])!r}.")
        is_in_zarr = path.is_dir() and first != "model" and other.is_relative_to(path)
        if second in ("output", "preview") and (path.is_relative_to(other) or is_in_zarr):
            raise OutputError(f"The {first} and the {second}, {str(paths[second])!r}, lie one inside the other.")

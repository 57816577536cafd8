"""From a scan's file to a result's file."""

import os
from itertools import combinations
from pathlib import Path

import numpy as np

from voxelith.api.graph import AnyPath, Graph, check_graph, load
from voxelith.api.predict import gives_probabilities, predict, result_shape
from voxelith.api.profile import Profile
from voxelith.errors import OutputError, ShapeError
from voxelith.ir import Array
from voxelith.operators.values import input
from voxelith.ops.arguments import one_of
from voxelith.runtime import Progress
from voxelith.shapes import format_shape
from voxelith.volumes.scaling import SCALES, min_max


def predict_file(
    model: Graph | AnyPath,
    source: AnyPath,
    destination: AnyPath,
    output: str = "raw",
    *,
    scale: str = "none",
    preview: AnyPath | None = None,
    params: AnyPath | None = None,
    any_size: bool = False,
    threads: int | None = None,
    algorithm: str = "auto",
    progress: Progress | None = None,
    profile: Profile | None = None,
) -> Array:
    """`predict`, from one NIfTI file to another with the same geometry. Returns the result as well.

    `scale="minmax"` maps each channel's range to 0..1 first. `preview` names a PNG file for three slices with the
    labels laid over them. `params` and `any_size` are for `load`. All that can be checked is checked before the
    network runs, and each file is replaced whole or not at all.
    """
    # nibabel and Pillow are slow to import, and most programs that use Voxelith need neither.
    from voxelith.volumes.nifti import check_nifti_writable, read_nifti, write_nifti
    from voxelith.volumes.preview import check_preview_writable, write_preview

    one_of("predict_file", "scale", scale, SCALES)
    check_distinct({"model": model, "weights": params, "input": source, "output": destination, "preview": preview})
    check_nifti_writable(Path(destination))
    if preview is not None:
        check_preview_writable(Path(preview))
    graph = (
        load(model, params, any_size=any_size)
        if isinstance(model, str | os.PathLike)
        else check_graph("predict_file", model)
    )
    declared = graph.infer_shapes()[str(graph.inputs[0].name)] if graph.inputs else None
    if declared is not None and len(declared) != 5:
        raise ShapeError(f"A scan needs a 3-D network, and this one takes {format_shape(declared)}.")
    scan = read_nifti(Path(source))
    if (grid := result_shape(graph, scan.data.shape)[1:]) != scan.data.shape[1:]:
        raise ShapeError(
            f"The network turns a grid of {scan.data.shape[1:]} into {grid}, so its result cannot keep the scan's "
            "geometry. Use vx.predict on the array instead."
        )

    volume = min_max(scan.data) if scale == "minmax" else scan.data
    result = predict(graph, volume, output, threads=threads, algorithm=algorithm, progress=progress, profile=profile)
    write_nifti(Path(destination), result, like=scan)
    if preview is not None:
        are_probabilities = output == "probabilities" or gives_probabilities(graph)
        write_preview(Path(preview), scan, result if output == "labels" else _labels(result, are_probabilities))
    return result


def check_distinct(paths: dict[str, object]) -> None:
    resolved = {role: os.path.realpath(path) for role, path in paths.items() if isinstance(path, str | os.PathLike)}
    for (first, path), (second, other) in combinations(resolved.items(), 2):
        if path == other and second in ("output", "preview"):
            raise OutputError(f"The {second} would replace the {first}: both are {str(paths[second])!r}.")


def _labels(scores: Array, are_probabilities: bool) -> Array:
    if len(scores) == 1:
        return np.asarray(scores[0] > (0.5 if are_probabilities else 0))
    return predict(Graph(input("scores", dtype=scores.dtype)), scores, "labels")

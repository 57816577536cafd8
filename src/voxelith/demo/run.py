"""Segments the template, and scores the result on the slab that was left out of training."""

import time
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from voxelith.api.graph import load
from voxelith.api.predict import predict
from voxelith.demo.template import HELD_OUT, TISSUES, load_template
from voxelith.errors import OutputError
from voxelith.ir import Array
from voxelith.runtime import Progress
from voxelith.volumes.nifti import Volume, check_nifti_writable, write_nifti
from voxelith.volumes.preview import check_preview_writable, write_preview


@dataclass(frozen=True)
class DemoResult:
    shape: tuple[int, ...]
    seconds: float  # of `predict`, with the time to generate any kernel that is not in the cache
    dice: dict[str, float]
    labels: Path
    preview: Path


def run_demo(folder: Path, progress: Progress | None = None) -> DemoResult:
    labels_path, preview_path = folder / "tissue.nii.gz", folder / "tissue.png"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot make the folder {str(folder)!r}: {error.strerror}.") from error
    check_nifti_writable(labels_path)
    check_preview_writable(preview_path)
    template = load_template()
    with resources.as_file(resources.files("voxelith.demo") / "tissue.onnx") as path:
        network = load(path)

    start = time.perf_counter()
    labels = predict(network, template.intensities, "labels", progress=progress)
    seconds = time.perf_counter() - start

    scan = Volume(template.intensities[None], template.header)
    write_nifti(labels_path, labels, like=scan)
    write_preview(preview_path, scan, labels)
    found, true = labels[:, :, HELD_OUT], template.labels[:, :, HELD_OUT]
    scores = {name: _dice(found == label, true == label) for label, name in enumerate(TISSUES) if label}
    return DemoResult(labels.shape, seconds, scores, labels_path, preview_path)


def _dice(found: Array, true: Array) -> float:
    return float(2 * np.sum(found & true) / (found.sum() + true.sum()))

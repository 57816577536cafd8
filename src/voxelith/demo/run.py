"""Runs the demo: it segments the template, and scores the result on the slab that was left out of training."""

import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from voxelith.api.graph import load
from voxelith.api.volumes import read_volume
from voxelith.backends.cpu.driver.linking import Progress
from voxelith.demo.template import HELD_OUT, load_template
from voxelith.errors import OutputError, VolumeError
from voxelith.inference.comparing import is_same_result
from voxelith.inference.predictor import predict
from voxelith.shapes.dtypes import Array
from voxelith.system.files import check_writable, exists, make_folder
from voxelith.system.locks import locked
from voxelith.volumes.preview import check_preview_writable, write_preview
from voxelith.volumes.volume import Volume
from voxelith.volumes.writing import write_file


@dataclass(frozen=True)
class DemoResult:
    shape: tuple[int, ...]
    seconds: float  # spent in `predict`, including the generation of any kernel that was not cached
    dice: dict[str, float]
    labels: Path
    preview: Path


def run_demo(folder: Path, progress: Progress | None = None) -> DemoResult:
    labels_path, preview_path = folder / "tissue.nii.gz", folder / "tissue.png"
    template = load_template()  # First, so that a missing extra leaves no empty folder.
    make_folder(folder)
    check_writable(labels_path)
    check_preview_writable(preview_path)
    with resources.as_file(resources.files("voxelith.demo") / "tissue.onnx") as path:
        network = load(path)

    start = time.perf_counter()
    labels = predict(network, template.scan, progress=progress)
    seconds = time.perf_counter() - start

    with locked(labels_path, preview_path):
        if not _file_holds(labels_path, labels):  # What an earlier demo wrote stays as it is.
            for path in filter(exists, (labels_path, preview_path)):
                raise OutputError(f"{str(path)!r} exists, and is not the demo's. Choose another folder with -o.")
            write_file(labels_path, labels, overwrite=False)
        if not exists(preview_path):
            write_preview(preview_path, template.scan, labels)
    found, true = labels.data[:, :, HELD_OUT], template.labels[:, :, HELD_OUT]
    scores = {name: _dice(found == label, true == label) for label, name in labels.label_names.items() if label}
    return DemoResult(labels.grid, seconds, scores, labels_path, preview_path)


def _file_holds(path: Path, labels: Volume) -> bool:
    """Tell whether the file holds these labels already."""
    with suppress(VolumeError):
        return is_same_result(read_volume(path), labels, are_labels=True)
    return False


def _dice(found: Array, true: Array) -> float:
    return float(2 * np.sum(found & true) / (found.sum() + true.sum()))

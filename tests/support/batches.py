"""Small batches, and what they leave on the disk."""

import json
from pathlib import Path

import numpy as np

import voxelith as vx
from tests.support.scans import save_nifti


def save_model(name="m.onnx", limit=0.0):
    """Label 1 is where a scan exceeds the limit."""
    x = vx.input("x", (1, 1, None, None, None))
    vx.Graph(vx.concat([limit - x, x - limit], 1)).save(name)


def save_scan(name, bright):
    """So many of its voxels get label 1."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    save_nifti(name, np.where(np.arange(120) < bright, 1, -1).astype(np.int16).reshape(4, 5, 6), np.diag([1, 2, 5, 1]))


def save_cases(folder="in", **bright):
    for name, voxels in bright.items():
        save_scan(f"{folder}/{name}.nii", voxels)


def batch(source="in", destination="out", model="m.onnx", **options):
    """Returns each case's status."""
    options = {"output": "labels", "report": "r.json", "skip_existing": True} | options
    try:
        outcomes = vx.predict_folder(model, source, destination, **options)
    except vx.BatchError as error:
        outcomes = error.outcomes
    return [outcome.status for outcome in outcomes]


def entries(report="r.json"):
    return json.loads(Path(report).read_bytes())["cases"]


def counted(report="r.json"):
    """Each entry's voxels of label 1, or its status if it has no figures."""
    return [case["labels"][1]["voxels"] if "labels" in case else case["status"] for case in entries(report)]


def state(*folders):
    """Each file's bytes and time, to show that nothing touched it."""
    files = (path for folder in folders or ["."] for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def hidden():
    return sorted(map(str, Path().rglob(".*")))

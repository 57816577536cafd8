"""What users stored in format version 2 opens whole. See `released/README.md`."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import voxelith as vx


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "released" / "2", tmp_path / "copy"))


def test_a_model_keeps_its_settings_and_gives_the_same_labels():
    assert vx.load("model.onnx").settings == vx.Settings(
        spacing=(1.5, 2),
        size=(10, 8),
        scale=("zscore", "minmax"),
        output="labels",
        label_names=("background", "=left", "côté droit"),
        crop="nonzero",
        layout="channels_first",
        slice_axis="i",
        restore="scores",
        largest_component=True,
        fill_holes=True,
        unscale=False,
        dtype="uint16",
    )
    got, want = vx.Predictor("model.onnx")(vx.read_volume("cases/scan.nii.gz")), vx.read_volume("results/scan.nii.gz")
    assert np.array_equal(got, want) and got.data.dtype == np.uint16 and np.unique(want).tolist() == [0, 1, 2]


def test_a_table_continues():
    earlier = _figures()
    shutil.copy("cases/scan.nii.gz", "cases/second.nii.gz")
    outcomes = vx.predict_folder("model.onnx", "cases", "results", skip_existing=True, report="report.csv")
    assert [outcome.status for outcome in outcomes] == ["skipped", "done"]
    assert earlier == [("scan", "background", "179"), ("scan", "'=left", "196"), ("scan", "côté droit", "465")]
    assert _figures() == earlier + [("second", *row[1:]) for row in earlier]


def _figures():
    with Path("report.csv").open(encoding="utf-8-sig", newline="") as file:
        return [(row["case"], row["name"], row["voxels"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", ["series.tif", "series.zarr", "series.ome.zarr"])
def test_a_series_keeps_its_geometry_and_time_step(name):
    series = vx.read_volume(name, frame="all")
    assert np.array_equal(series, np.arange(240).reshape(2, 2, 3, 4, 5)) and series.time_step == 1.5
    assert series.affine.tolist() == [[0, -2, 0.5, 10], [1, 0, 0, -20], [0, 0.5, 3, 30], [0, 0, 0, 1]]

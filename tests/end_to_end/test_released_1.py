"""What users stored in format version 1 opens whole. See `released/README.md`."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import voxelith as vx
from voxelith.inference.digests import digest_volume


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "released" / "1", tmp_path / "copy"))


def test_a_model_keeps_its_weights_modes_and_settings():
    graph, calls = vx.load("model.onnx"), np.load("calls.npz")
    assert graph.settings == vx.Settings(
        nan=0,
        orient="LAS",
        spacing=1,
        size=(136, 70, 8),
        interpolation="linear",
        fill=0,
        scale="percentile:1,99,clip",
        axes="ikj",
        window=(32, 8, 32),
        overlap=0.25,
        blend="gaussian",
        mirror=(1,),
        output="labels",
        output_name="scores",
        activation="softmax",
        threshold=0.4,
        label_values=(0, 7, 300),
        label_names=("background", "matière grise", 'a "name", with marks'),
    )
    assert list(graph.parameters) == ["first.weight", "first.bias", "norm.weight", "norm.bias", "last.weight"]
    assert list(graph.state) == ["norm.running_mean", "norm.running_var"]
    np.testing.assert_allclose(graph(calls["x"]), calls["inference"], atol=1e-5)
    np.testing.assert_allclose(vx.compile(graph, training=True)(calls["x"]), calls["training"], atol=1e-5)


def test_a_half_finished_run_continues():
    (array,) = Path("labels.zarr.partial").glob("array-*")
    finished = {path.relative_to(array): path.stat().st_mtime_ns for path in array.glob("c/*/*/*")}
    assert 0 < len(finished) < zarr.open_array(array).nchunks

    def still_untouched(_):
        assert {path: (array / path).stat().st_mtime_ns for path in finished} == finished

    vx.predict_file("model.onnx", "scan.nii.gz", "labels.zarr", progress=still_untouched)
    got, want = vx.read_volume("labels.zarr"), vx.read_volume("labels.nii.gz")
    assert np.array_equal(got, want) and np.unique(want).tolist() == [0, 7, 300]
    assert not Path("labels.zarr.partial").exists()


def test_a_report_continues():
    earlier = json.loads(Path("report.json").read_text("utf-8"))
    for folder, name in (("cases", "scan.nii.gz"), ("results", "labels.nii.gz")):
        Path(folder).mkdir()
        shutil.copy(name, Path(folder, "scan.nii.gz"))
    (outcome,) = vx.predict_folder("model.onnx", "cases", "results", skip_existing=True, report="report.json")
    assert outcome.status == "skipped" and earlier["cases"][0]["labels"]
    assert json.loads(Path("report.json").read_text("utf-8"))["cases"] == earlier["cases"]


def test_a_folder_is_recognised_as_before():
    """Its digest is in the record of a run from Zarr, and depends on where it lies."""
    (folder := Path("volume")).mkdir()
    (folder / "chunk").write_bytes(b"abc")
    os.utime(folder / "chunk", ns=(0, 10**9))
    assert digest_volume(folder) == hashlib.sha256(f"{folder.resolve()}chunk 3 1000000000\n".encode()).hexdigest()


@pytest.mark.parametrize("name", ["oblique.tif", "oblique.zarr", "oblique.ome.zarr"])
def test_a_volume_keeps_the_geometry_that_its_format_has_no_place_for(name):
    volume = vx.read_volume(name)
    assert np.array_equal(volume, np.arange(60).reshape(3, 4, 5))
    assert volume.affine.tolist() == [[0, -2, 0.5, 10], [1, 0, 0, -20], [0, 0.5, 3, 30], [0, 0, 0, 1]]

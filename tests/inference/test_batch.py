"""Folders of cases."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import voxelith as vx
from tests.support.helpers import normal, small_network
from tests.support.scans import load, save_dicom, save_itk, save_nifti, voxelith
from tests.support.small_networks import dilated
from tests.support.systems import quoted
from voxelith.runtime import compiling

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture(autouse=True)
def scans(here, rng):
    dilated(rng).save("m.onnx")
    Path("in").mkdir()
    data = {name: rng.integers(-99, 99, (6, 7, 8)).astype(np.int16) for name in ("a.1", "c é", "d")}
    save_nifti("in/a.1.nii.gz", data["a.1"])
    save_itk("in/c é.mha", data["c é"])
    save_dicom("in/d", data["d"])
    for other in ("notes.txt", "._a.nii.gz"):
        Path("in", other).write_text("no scan")
    return data


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_bad_file_stops_no_other_and_the_batch_continues(scans):
    Path("in/b.nii").write_text("damaged")
    line = "run m.onnx in -o out --labels --report report.json --preview pictures"
    assert f"1 of 4 cases failed:\n  b: The volume {quoted('in/b.nii')} is not a NIfTI file." in voxelith(line, 1)
    assert names("out") == ["a.1.nii.gz", "c é.mha", "d.nii.gz"] and names("pictures") == [
        "a.1.png",
        "c é.png",
        "d.png",
    ]
    for name, data in zip(names("out"), scans.values(), strict=True):
        assert np.array_equal(load(f"out/{name}")[0], vx.predict(vx.load("m.onnx"), data, "labels"))
    first, written = json.loads(Path("report.json").read_text())["cases"], Path("out/d.nii.gz").stat().st_mtime_ns
    assert [case["status"] for case in first] == ["done", "failed", "done", "done"] and "b.nii" in first[1]["error"]

    save_nifti("in/b.nii", scans["d"])
    assert "the settings changed" in voxelith(f"{line} --skip-existing --scale zscore", 1)
    assert "d: skipped.\nWrote 1 result(s)" in voxelith(f"{line} --skip-existing")
    second = json.loads(Path("report.json").read_text())["cases"]
    assert second[1]["labels"] == list(map(pytest.approx, first[3]["labels"])) and second[2:] == first[2:]
    assert Path("out/d.nii.gz").stat().st_mtime_ns == written
    assert "4 of 4 cases failed" in voxelith("run m.onnx in -o out -q", 1)


@pytest.mark.parametrize("window", [None, 4])
def test_the_network_is_planned_once(monkeypatch, window):
    save_nifti("in/a.1.nii.gz", np.ones((6, 7, 8 + bool(window)), "i2"))
    plans, plan, counts = [], compiling.compile_plan, []
    monkeypatch.setattr(compiling, "compile_plan", lambda *a: plans.append(a[0].graph) or plan(*a))
    monkeypatch.setenv("VOXELITH_CACHE_DIR", str(Path("cache").absolute()))

    def count(case):
        counts.append(sum(any("conv" in node.op.name for node in graph.nodes) for graph in plans))

    outcomes = vx.predict_folder("m.onnx", "in", "out", format="zarr", window=window, on_case=count)
    assert [case.status for case in outcomes] == ["done"] * 3 and counts[1] == counts[-1] > 0


def test_numbered_files_are_channels(rng):
    onnx.save(small_network(rng, channels=2), "two.onnx")
    Path("mri").mkdir()
    data = normal(rng, 2, 4, 5, 6)
    for name, channel in {"x_0000": 0, "x_0001": 1, "y_0000": 0, "y_0002": 1}.items():
        save_nifti(f"mri/{name}.nii", data[channel])
    with pytest.raises(vx.BatchError, match=r"y: Its files have the channels \[0, 2\]") as raised:
        vx.predict_folder("two.onnx", "mri", "mri/out", format=".npy")
    assert [case.status for case in raised.value.outcomes] == ["done", "failed"]
    voxelith("run two.onnx mri/x_0000.nii mri/x_0001.nii -o x.npy")
    for name in ("x.npy", "mri/out/x.npy"):
        np.testing.assert_allclose(np.load(name), vx.predict(vx.load("two.onnx"), data), atol=1e-5)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("in -o in", "Name another"),
        ("in/d -o out", "holds DICOM slices"),
        ("in -o out --format h5", "format must be"),
        ("in -o out --format seg.nrrd", "ask for --labels"),
        ("in -o m.onnx", "Cannot make the folder"),
        ("in -o out --report m.onnx", "would replace the model"),
    ],
)
def test_a_batch_that_cannot_start(line, words):
    assert words in voxelith(f"run m.onnx {line}", 1) and not Path("out").exists()


def test_two_cases_of_one_name(scans):
    save_nifti("in/D.nii", scans["d"])
    assert "would both be the case" in voxelith("run m.onnx in -o out", 1)

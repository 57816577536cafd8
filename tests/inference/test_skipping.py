"""`--skip-existing` makes what is missing, and replaces nothing."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import voxelith as vx
from tests.support.batches import batch, counted, entries, hidden, save_cases, save_model, save_scan, state
from tests.support.scans import voxelith
from tests.support.systems import quoted
from voxelith.inference.comparing import is_same_result

pytestmark = pytest.mark.filterwarnings("error::voxelith.errors.VolumeWarning")
ALONE = "run m.onnx in/b.nii -o out/b.nii --labels --report r.json --skip-existing"


@pytest.fixture(autouse=True)
def cases(here):
    save_model()
    save_cases(a=10, b=20, c=30)


def test_a_finished_batch_is_left_untouched():
    batch(preview="pictures")
    before = state()
    assert batch(preview="pictures", threads=1) == ["skipped"] * 3 and state() == before
    assert "Skipped" in voxelith(ALONE) and state() == before


def test_one_case_is_made_again_by_itself():
    batch()
    first = entries()
    Path("out/b.nii").unlink()
    voxelith(ALONE)
    assert entries() == first and np.sum(vx.read_volume("out/b.nii")) == 20 and not hidden()


def test_single_runs_fill_one_report():
    Path("out").mkdir()
    for name in "ab":
        voxelith(ALONE.replace("b.nii", f"{name}.nii"))
    assert batch() == ["skipped", "skipped", "done"] and counted() == [10, 20, 30]


@pytest.mark.parametrize("text", ["", "my notes", "[]", '{"format": 1}'])
def test_a_file_that_is_no_report_is_kept(text):
    Path("out").mkdir()
    Path("r.json").write_text(text)
    assert "not a report, or is damaged" in voxelith(ALONE, 1) and Path("r.json").read_text() == text


def test_a_preview_is_kept_when_its_result_is_made_again():
    batch(preview="pictures")
    Path("out/b.nii").unlink()
    before = state("pictures")
    assert f"{quoted('pictures/b.png')} exists and was kept" in voxelith(f"{ALONE} --preview pictures/b.png")
    assert state("pictures") == before and Path("out/b.nii").exists()


def test_a_missing_preview_is_drawn():
    batch(preview="pictures")
    drawn, results, recorded = Path("pictures/b.png").read_bytes(), state("out"), entries()
    Path("pictures/b.png").unlink()
    assert batch(preview="pictures") == ["skipped", "done", "skipped"]
    assert (Path("pictures/b.png").read_bytes(), state("out"), entries()) == (drawn, results, recorded)


def test_another_unfinished_zarr_run_is_kept():
    with pytest.raises(vx.CancelledError):
        vx.predict_file("m.onnx", "in/a.nii", "out.zarr", progress=lambda _: False)
    before = state()
    assert "its input changed" in voxelith("run m.onnx in/b.nii -o out.zarr --skip-existing", 1) and state() == before


@pytest.mark.parametrize("output", ["labels", "raw", "probabilities"])
@pytest.mark.parametrize("format", ["nii.gz", "mgz", "nrrd", "mha", "tif", "ome.tif", "zarr", "ome.zarr", "npy"])
def test_results_without_a_record_get_their_figures(format, output):
    batch(report=None, format=format, output=output)
    before = state("out")
    assert batch(format=format, output=output) == ["done"] * 3 and counted() == [10, 20, 30]
    assert state("out") == before and not hidden()


def test_the_command_does_not_claim_to_have_written_what_it_kept():
    batch(report=None)
    assert "Wrote r.json in" in voxelith(ALONE)
    said = voxelith("run m.onnx in -o out --labels --report r.json --skip-existing")
    assert "Wrote 0 result(s) to out, and what 2 earlier result(s) lacked," in said


@pytest.mark.parametrize(
    "replace",
    [
        lambda path: shutil.copy("out/a.nii", path),
        lambda path: path.write_text("mine"),
        lambda path: path.write_text(""),
    ],
    ids=["another scan's", "no volume", "empty"],
)
def test_a_result_from_elsewhere_is_kept_and_gets_no_figures(replace):
    batch(report=None)
    replace(Path("out/b.nii"))
    before = state("out")
    with pytest.warns(vx.VolumeWarning, match=re.escape(quoted("out/b.nii")) + ".* It is kept"):
        assert batch(preview="pictures") == ["done", "skipped", "done"]
    assert counted() == [10, "skipped", 30] and state("out") == before and not Path("pictures/b.png").exists()


def test_figures_are_those_of_the_file_if_a_tie_fell_the_other_way():
    Path("large").mkdir()
    vx.write_volume("large/a.nii", vx.Volume(np.arange(-4000.5, 3999).reshape(20, 20, 20), np.eye(4)))
    save_model("nearly.onnx", limit=1.0)
    batch("large", model="nearly.onnx", report=None)
    assert batch("large") == ["done"] and counted() == [np.sum(vx.read_volume("out/a.nii"))] == [3998]
    assert entries()[0]["labels"][1]["millilitres"] == pytest.approx(3.998)


def test_results_that_differ_in_little_are_told_apart():
    first, second = np.zeros((2, 40, 40, 40), np.float32)
    first[1, 1, 1] = second[2, 2, 2] = 1
    for are_labels in (True, False):
        assert not is_same_result(vx.Volume(first), vx.Volume(second), are_labels)
        assert not is_same_result(vx.Volume(first, np.diag([1, 1, 2, 1])), vx.Volume(first, np.eye(4)), are_labels)
    first[0, 0, :2] = np.nan, np.inf
    assert is_same_result(vx.Volume(first * np.float32(1.00001)), vx.Volume(first), are_labels=False)


def test_a_result_of_another_site_is_not_taken_for_this_one():
    batch()
    save_cases("other", a=77)
    before = state("out")
    assert batch("other") == ["failed"] and state("out") == before
    assert counted() == [10, 20, 30, "failed"] and "result of another scan" in entries()[-1]["error"]
    assert batch() == ["skipped"] * 3


def test_a_case_that_fails_the_second_time_keeps_its_figures():
    batch()
    first = entries()[1]
    Path("out/b.nii").unlink()
    Path("in/b.nii").write_text("damaged")
    for _ in range(2):
        assert batch() == ["skipped", "failed", "skipped"] and entries()[1]["earlier"] == first
    save_scan("in/b.nii", 25)
    assert batch() == ["skipped", "done", "skipped"] and counted() == [10, 25, 30] and "earlier" not in entries()[1]


@pytest.mark.parametrize(("format", "is_repeat"), [("nii", False), ("nii", True), ("zarr", False)])
def test_a_kill_at_any_step_is_made_good(monkeypatch, tmp_path_factory, format, is_repeat):
    """A copy of the folder, taken as a step of writing ends, is what a kill at that moment would leave."""
    options, copies, store = {"preview": "pictures", "format": format}, [], tmp_path_factory.mktemp("copies")
    Path("in/c.nii").unlink()
    if is_repeat:  # The report then has figures that the new result must not get.
        save_scan("in/b.nii", 99)
        batch(**options)
        save_scan("in/b.nii", 20)
        for name in ("out/b.nii", "pictures/b.png"):
            Path(name).unlink()

    def copying_after(step):
        def call(*arguments, **more):
            step(*arguments, **more)
            if ".partial/array" not in str(arguments[0]) or Path(arguments[1]).is_dir():  # Zarr's threads write those.
                copies.append(shutil.copytree(".", store / str(len(copies))))

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "link", "rename", "replace"):
            patch.setattr(os, name, copying_after(getattr(os, name)))
        batch(**options)
    assert len(copies) > 5
    for copy in copies:
        for path in list(Path().iterdir()):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(copy, ".", dirs_exist_ok=True)
        whole = {path: x for path, x in state("out", "pictures").items() if ".partial" not in str(path)}
        whole = {path: x for path, x in whole.items() if path.suffix != ".lock"}
        assert "failed" not in batch(**options) and counted() == [10, 20]
        assert whole.items() <= state().items() and len(list(Path("pictures").glob("?.png"))) == 2
        assert not list(Path().rglob("*.lock"))

"""Folders as they really are, and outputs that would land on something else."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import zarr

import voxelith as vx
from tests.support.batches import batch, counted, entries, save_cases, save_model, save_scan, state
from tests.support.scans import save_dicom, voxelith
from tests.support.systems import make_link, make_pipe, quoted
from voxelith.inference import files
from voxelith.inference.digests import digest_volume


@pytest.fixture(autouse=True)
def cases(here):
    save_model()
    save_cases(a=10, b=20)


def test_litter_is_no_case():
    for name in ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "#recycle", "lost+found", ".Trash"):
        save_scan(f"in/{name}/a.nii", 1)
    for name in ("._a.nii", ".DS_Store", "Thumbs.db", "desktop.ini", "a.nii:Zone.Identifier", "~$a.nii", "._1.dcm"):
        Path("in", name).write_text("litter")
    assert batch() == ["done", "done"]


@pytest.mark.parametrize("name", ["bad.nii", "bad", "a", "1.2.840"])
@pytest.mark.parametrize("target", ["itself", "nowhere", "a.nii/below", "../out/a.nii"])
def test_a_bad_link_fails_its_own_case(name, target):
    make_link(Path("in", name), name if target == "itself" else target)
    assert sorted(batch()) == ["done", "done", "failed"]
    (failed,) = (case for case in entries() if case["status"] == "failed")
    assert f"Cannot read {quoted(f'in/{name}')}" in failed["error"]


def test_a_bad_link_to_notes_is_no_case():
    make_link("in/notes.txt", "nowhere")
    assert batch() == ["done", "done"]


def test_what_may_not_be_read_fails_its_own_case(monkeypatch):
    def forbidding(call):
        def guarded(path, *arguments, **options):
            if path.name in ("private", "private.log"):
                raise PermissionError(13, "Permission denied", str(path))
            return call(path, *arguments, **options)

        return guarded

    for name in ("private", "private.log"):
        Path("in", name).touch()
    monkeypatch.setattr(Path, "open", forbidding(Path.open))  # Modes would not stop root.
    assert batch() == ["done", "done"]
    Path("in/private.log").unlink()
    monkeypatch.setattr(Path, "stat", forbidding(Path.stat))
    assert batch() == ["skipped", "skipped", "failed"] and "Permission denied" in entries()[-1]["error"]


def test_a_pipe_is_not_waited_for():
    make_pipe("in/pipe.nii")
    assert batch() == ["done", "done", "failed"]


def test_a_bad_link_among_channels_fails_their_case():
    vx.Graph(vx.relu(vx.input("x", (1, 2, None, None, None)))).save("two.onnx")
    save_cases("mri", x_0000=1, x_0001=2, y_0000=3)
    make_link("mri/y_0001.nii", "y_0001.nii")
    assert batch("mri", model="two.onnx") == ["done", "failed"] and "y_0001.nii" in entries()[1]["error"]


def test_a_pair_is_one_case():
    nibabel.save(nibabel.Nifti1Pair(np.ones((2, 3, 4), np.int16), np.eye(4)), "in/c.img")
    assert batch() == ["done"] * 3 and counted() == [10, 20, 24] and Path("out/c.nii.gz").exists()


@pytest.mark.filterwarnings("ignore:.*not DICOM")  # The previews lie among the slices.
def test_a_folder_of_results_is_no_case_but_a_series_that_holds_one_is():
    save_dicom("in/d", np.ones((2, 3, 4), np.int16))
    assert batch(destination="in/results/first", preview="in/d") == ["done"] * 3
    assert batch(destination="in/results/first", preview="in/d") == ["skipped"] * 3


@pytest.mark.parametrize("flag", ["", "--overwrite", "--skip-existing"])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("in -o out --report out/b.nii", "The report would replace the output"),
        ("in -o out --report in/../out/./b.nii", "The report would replace the output"),
        ("in -o out --preview p --report p/a.png", "The report would replace the preview"),
        ("in -o out --report in/b.nii", "The report would replace the input"),
        ("in -o out --report out", "one inside the other"),
        ("in -o out --format zarr --report out/b.zarr/zarr.json", "one inside the other"),
        ("in -o out --format zarr --preview out/b.zarr", "one inside the other"),
        ("in/a.nii -o o.zarr --report o.zarr.partial/run.json", "one inside the other"),
        ("in -o linked", "The output would replace the input"),
        ("in -o twice", "The output would replace another output"),
        ("in/a.nii -o o.nii --label-file names.json --report names.json", "would replace the label file"),
    ],
)
def test_no_output_lands_on_another_or_on_an_input(line, words, flag):
    for folder, target in {"linked": "../in/b.nii", "twice": "b.nii"}.items():
        Path(folder).mkdir()
        make_link(Path(folder, "a.nii"), target)
    Path("names.json").write_text('["background", "bright"]')
    before = state()
    assert words in voxelith(f"run m.onnx {line} {flag}", 1) and state() == before and not Path("out").exists()


def test_a_report_does_not_replace_a_slice_of_a_later_case():
    first, *_ = save_dicom("in/d", np.ones((2, 3, 4), np.int16))
    before = state()
    assert (
        "holds other data" in voxelith(f"run m.onnx in -o out --overwrite --report {first.as_posix()}", 1)
        and state() == before
    )


def stop_a_zarr_run():
    with pytest.raises(vx.CancelledError):
        vx.predict_file("m.onnx", "in.zarr", "out.zarr", progress=lambda _: False)


def test_litter_does_not_keep_a_zarr_run_from_continuing():
    zarr.create_array("in.zarr", data=np.ones((4, 4, 4), np.float32), zarr_format=2)
    stop_a_zarr_run()
    for folder in ("in.zarr", "out.zarr.partial"):
        Path(folder, ".DS_Store").write_text("litter")
    vx.predict_file("m.onnx", "in.zarr", "out.zarr")
    assert np.all(zarr.open("out.zarr")[1] == 1) and not Path("out.zarr.partial").exists()
    digest = digest_volume(Path("in.zarr"))
    Path("in.zarr/.zattrs").write_text('{"hidden": "but no litter"}')
    assert digest_volume(Path("in.zarr")) != digest


def test_a_run_whose_record_counted_litter_continues(monkeypatch):
    zarr.create_array("in.zarr", data=np.ones((4, 4, 4), np.float32))
    Path("in.zarr/.DS_Store").write_text("litter")
    with monkeypatch.context() as patch:
        patch.setattr(files, "digest_volume", lambda path: digest_volume(path, with_litter=True))
        stop_a_zarr_run()
    vx.predict_file("m.onnx", "in.zarr", "out.zarr")
    assert np.all(zarr.open("out.zarr")[1] == 1)

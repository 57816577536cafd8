"""Runs to Zarr that stop, and start again."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
import zarr
from typer.testing import CliRunner

import voxelith as vx
from tests.support.helpers import normal, relative_error, work_budget
from tests.support.small_networks import dilated, unet
from tests.support.systems import COMMAND, IS_WINDOWS, make_link, needs_rlimits, quoted
from voxelith.cli import app
from voxelith.volumes.formats import zarr_arrays

pytestmark = pytest.mark.usefixtures("two_threads")

SMALL = {"memory": work_budget("1.2MB"), "scratch": "scratch"}


@pytest.fixture(autouse=True)
def data(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(zarr_arrays, "_CHUNK_EDGES", (8, 8))
    monkeypatch.setattr("voxelith.inference.tiling.windows.CELL_VOXELS", 8**3)
    Path("scratch").mkdir()
    dilated(rng).save("plain.onnx")
    unet(rng, norm=True).save("normed.onnx")
    zarr.create_array("in.zarr", data=(data := normal(rng, 40, 24, 32)), chunks=(16, 16, 16), zarr_format=2)
    return data


def stop_halfway(model="plain.onnx", **options):
    with pytest.raises(vx.CancelledError):
        vx.predict_file(model, "in.zarr", "out.zarr", progress=lambda share: share < 0.7, **SMALL | options)


def leftovers():
    return [*Path().glob("*.partial"), *Path("scratch").iterdir()]


@pytest.mark.parametrize(
    ("model", "options"),
    [("plain.onnx", {}), ("normed.onnx", {}), ("plain.onnx", {"window": 12, "memory": work_budget("5MB")})],
)
@pytest.mark.one_in(3)
def test_it_continues_where_it_stopped(data, model, options):
    first, second = vx.Profile(), vx.Profile()
    vx.predict_file(model, "in.zarr", "straight.zarr", profile=first, **SMALL | options)
    stop_halfway(model, **options)
    assert not Path("out.zarr").exists()
    with pytest.raises(FileNotFoundError):
        zarr.open("out.zarr.partial", mode="r")
    vx.predict_file(model, "in.zarr", "out.zarr", profile=second, **SMALL | options)
    assert np.array_equal(zarr.open("out.zarr")[...], zarr.open("straight.zarr")[...]) and not leftovers()
    assert relative_error(zarr.open("out.zarr")[...], vx.predict(vx.load(model), data, **options)) < 1e-5
    assert len(second._timings) < 0.7 * len(first._timings)


@pytest.mark.parametrize("model", ["plain.onnx", "normed.onnx"])
@pytest.mark.parametrize("memory", ["1.05MB", "1GB"])
@pytest.mark.one_in(4)
def test_it_continues_with_another_budget(data, model, memory):
    stop_halfway(model)
    vx.predict_file(model, "in.zarr", "out.zarr", **SMALL | {"memory": work_budget(memory)})
    assert relative_error(zarr.open("out.zarr")[...], vx.predict(vx.load(model), data)) < 1e-5 and not leftovers()


@pytest.mark.thorough
def test_files_that_were_lost_meanwhile_are_made_again(data):
    stop_halfway("normed.onnx")
    for number, file in enumerate(sorted(Path("scratch").glob("*/*/tile*"))[::3]):
        file.unlink() if number % 2 else file.write_bytes(b"")
    vx.predict_file("normed.onnx", "in.zarr", "out.zarr", **SMALL)
    assert relative_error(zarr.open("out.zarr")[...], vx.predict(vx.load("normed.onnx"), data)) < 1e-5


@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("plain.onnx", "out.zarr.partial/array-*/c/*/*/*/*"),
        ("plain.onnx", "out.zarr.partial/array-*/zarr.json"),
        ("normed.onnx", "scratch/*/*/tile*"),
    ],
)
@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: old[:-3], lambda old: bytes(len(old)), lambda old: old[:40].ljust(len(old), b"\0")],
    ids=["empty", "short", "zeros", "ends in zeros"],
)
@pytest.mark.one_in(4)
def test_a_power_cut_spoils_nothing(data, monkeypatch, model, files, damage):
    stop_halfway(model)
    damaged = sorted(Path().glob(files))[::3]
    assert damaged
    for file in damaged:
        file.write_bytes(damage(file.read_bytes()))
    monkeypatch.setattr("psutil.boot_time", partial(float, time.time()))
    vx.predict_file(model, "in.zarr", "out.zarr", **SMALL)
    assert relative_error(zarr.open("out.zarr")[...], vx.predict(vx.load(model), data)) < 1e-5 and not leftovers()


@pytest.mark.thorough
def test_whole_chunks_outlast_a_restart(monkeypatch):
    stop_halfway()
    finished = {file: file.stat().st_mtime_ns for file in Path("out.zarr.partial").glob("array-*/c/*/*/*/*")}
    monkeypatch.setattr("psutil.boot_time", partial(float, time.time()))

    def still_untouched(_):
        assert finished and {file: file.stat().st_mtime_ns for file in finished} == finished

    vx.predict_file("plain.onnx", "in.zarr", "out.zarr", progress=still_untouched, **SMALL)


def edit_input():
    zarr.open("in.zarr", mode="r+")[0, 0, 0] = 5


def edit_record(**changes):
    record = Path("out.zarr.partial/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda: dilated(np.random.default_rng(5)).save("plain.onnx"), {}, "its model changed"),
        (edit_input, {}, "its input changed"),
        (None, {"output": "probabilities"}, "its options changed"),
        (None, {"scale": "minmax"}, "its options changed"),
        (None, {"window": 12}, "its options changed"),
        (lambda: Path("out.zarr.partial/run.json").write_text("[1"), {}, "its record is damaged"),
        (lambda: edit_record(version=2), {}, "a later version"),
    ],
)
@pytest.mark.one_in(4)
def test_it_refuses_to_continue_another_run(change, options, words):
    stop_halfway()
    if change:
        change()
    before = sorted(Path("out.zarr.partial").glob("array*/**/*"))
    with pytest.raises(vx.OutputError, match=words):
        vx.predict_file("plain.onnx", "in.zarr", "out.zarr", **options)
    assert sorted(Path("out.zarr.partial").glob("array*/**/*")) == before
    vx.predict_file("plain.onnx", "in.zarr", "out.zarr", overwrite=True, **options)
    vx.predict_file("plain.onnx", "in.zarr", "straight.zarr", **options)
    assert np.array_equal(zarr.open("out.zarr")[...], zarr.open("straight.zarr")[...]) and not leftovers()


def test_a_fresh_start_is_not_held_to_the_old_budget():
    stop_halfway("normed.onnx")
    plans = []
    vx.predict_file("normed.onnx", "in.zarr", "out.zarr", "labels", overwrite=True, on_plan=plans.append)
    assert plans[0].is_whole and not leftovers()


def test_an_old_output_stays_until_the_new_one_is_whole(data):
    zarr.create_array("out.zarr", data=np.arange(3))
    with pytest.raises(vx.OutputError, match=r"exists already\. --overwrite"):
        vx.predict_file("plain.onnx", "in.zarr", "out.zarr")
    stop_halfway(overwrite=True)
    assert zarr.open("out.zarr")[...].tolist() == [0, 1, 2]
    vx.predict_file("plain.onnx", "in.zarr", "out.zarr", "labels", overwrite=True, preview="out.png")
    assert np.array_equal(zarr.open("out.zarr")[...], vx.predict(vx.load("plain.onnx"), data, "labels"))


@pytest.mark.thorough
def test_a_full_disk_loses_nothing(data, monkeypatch):
    room, put = iter(range(60)), zarr.storage._local._put

    def until_full(*arguments, **options):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return put(*arguments, **options)

    with (
        monkeypatch.context() as patch,
        pytest.raises(vx.OutputError, match=r"No space left on device\. What is finished"),
    ):
        patch.setattr(zarr.storage._local, "_put", until_full)
        vx.predict_file("plain.onnx", "in.zarr", "out.zarr", **SMALL)
    seen = []
    vx.predict_file("plain.onnx", "in.zarr", "out.zarr", progress=seen.append, **SMALL)
    assert seen[0] > 0.1 and relative_error(zarr.open("out.zarr")[...], vx.predict(vx.load("plain.onnx"), data)) < 1e-5


@pytest.mark.thorough
@needs_rlimits
def test_a_write_that_the_system_refuses_is_one_message():
    zarr.create_array("large.zarr", data=normal(np.random.default_rng(0), 64, 64, 64))
    command = [*COMMAND, "run", "plain.onnx", "large.zarr", "-o", "out.zarr"]

    def limit():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert result.returncode == 1 and "File too large" in result.stderr.splitlines()[-1]
    assert not Path("out.zarr").exists() and subprocess.run(command).returncode == 0


@pytest.mark.parametrize("model", ["plain.onnx", "normed.onnx"])
@pytest.mark.thorough
def test_a_process_that_is_killed(rng, model):
    zarr.create_array("large.zarr", data=(data := normal(rng, 128, 128, 192)), chunks=(64, 64, 64))
    script = f"""
import psutil, sys, voxelith as vx, zarr, nibabel
from voxelith.system.limits import resident_bytes
def progress(share):
    print(share, flush=True)
    if share > float(sys.argv[1]):
        psutil.Process().kill()
graph = vx.load("{model}")
vx.predict_file(graph, "large.zarr", "out.zarr", memory=resident_bytes() + 175e6, scratch="scratch", progress=progress)
"""
    killed = subprocess.run([sys.executable, "-c", script, "0.7"], capture_output=True)
    assert killed.returncode == (signal.SIGTERM if IS_WINDOWS else -signal.SIGKILL)
    assert not Path("out.zarr").exists()
    again = subprocess.run([sys.executable, "-c", script, "2"], capture_output=True, check=True)
    assert float(again.stdout.split()[0]) > 0.3 and not leftovers()
    assert relative_error(zarr.open("out.zarr")[...], vx.predict(vx.load(model), data)) < 1e-5


@pytest.mark.parametrize("name", ["out.nii", "out.zarr"])
def test_what_appears_at_the_destination_meanwhile_is_kept(name):
    with pytest.raises(vx.OutputError, match="exists already"):
        vx.predict_file("plain.onnx", "in.zarr", name, progress=lambda _: Path(name).write_text("mine"))
    assert Path(name).read_text() == "mine"


def test_an_input_that_changes_meanwhile_gives_no_output():
    with pytest.raises(vx.VolumeError, match="changed during the run"):
        vx.predict_file("plain.onnx", "in.zarr", "out.zarr", progress=lambda _: edit_input())
    assert not Path("out.zarr").exists()


def test_two_scans_of_one_size_and_time_are_told_apart(data):
    for name, values in {"a.nii": data, "b.nii": -data}.items():
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), name)
        os.utime(name, (0, 0))
    with pytest.raises(vx.CancelledError):
        vx.predict_file("plain.onnx", "a.nii", "out.zarr", progress=lambda _: False)
    with pytest.raises(vx.OutputError, match="its input changed"):
        vx.predict_file("plain.onnx", "b.nii", "out.zarr")


@pytest.mark.thorough
def test_scratch_files_move_to_a_new_folder(data):
    stop_halfway("normed.onnx")
    Path("larger").mkdir()
    seen = []

    def progress(share):
        assert not any(Path("scratch").iterdir())
        seen.append(share)

    vx.predict_file("normed.onnx", "in.zarr", "out.zarr", progress=progress, **SMALL | {"scratch": "larger"})
    assert seen[0] > 0.5 and not any(Path("larger").iterdir())
    assert relative_error(zarr.open("out.zarr")[...], vx.predict(vx.load("normed.onnx"), data)) < 1e-5


def test_two_runs_cannot_share_an_output():
    def second(_):
        with pytest.raises(vx.OutputError, match="Another run is writing it"):
            vx.predict_file("plain.onnx", "in.zarr", "out.zarr")

    vx.predict_file("plain.onnx", "in.zarr", "out.zarr", progress=second)
    assert zarr.open("out.zarr").shape == (3, 40, 24, 32)


def test_zarr_and_nifti_mix(data):
    vx.predict_file("plain.onnx", "in.zarr", "out.nii.gz", "labels")
    nibabel.save(nibabel.Nifti1Image(data, np.eye(4)), "in.nii")
    vx.predict_file("plain.onnx", "in.nii", "out.zarr", "labels")
    assert np.array_equal(nibabel.load("out.nii.gz").dataobj, zarr.open("out.zarr")[...])


@pytest.mark.parametrize(
    ("prepare", "source", "output", "words"),
    [
        (None, "scratch", "out.zarr", "is a folder, and not a Zarr array"),
        (lambda: zarr.open_group("g.zarr").create_array("raw", data=np.ones(2)), "g.zarr", "out.zarr", "no array of"),
        (lambda: Path("in.zarr/.zarray").write_text("{"), "in.zarr", "out.zarr", "damaged Zarr array"),
        (lambda: Path("in.zarr/0.0.0").write_bytes(b"junk"), "in.zarr", "out.nii", "Cannot read the volume at ["),
        (lambda: zarr.create_array("c.zarr", data=np.ones((2, 2, 2), complex)), "c.zarr", "out.zarr", "real numbers"),
        (None, "in.zarr", "in.zarr/out.zarr", "one inside the other"),
        (None, "in.zarr", "absent/out.zarr", "'absent' does not exist"),
        (lambda: Path("mine.zarr/notes").mkdir(parents=True), "in.zarr", "mine.zarr", "is not a Zarr array"),
        (lambda: zarr.open_group("g.zarr").create_array("a", data=np.ones(2)), "in.zarr", "g.zarr", "To write inside"),
        (
            lambda: make_link("in.zarr/9.9.9", "nowhere"),
            "in.zarr",
            "out.zarr",
            f"Cannot read {quoted('in.zarr/9.9.9')}",
        ),
        (lambda: Path("out.zarr.partial/arrays").mkdir(parents=True), "in.zarr", "out.zarr", "is in the way"),
    ],
)
def test_bad_paths_give_one_message_and_change_nothing(prepare, source, output, words):
    if prepare:
        prepare()
    before = sorted(Path().rglob("*"))
    result = CliRunner().invoke(app, ["run", "plain.onnx", source, "-o", output, "--overwrite"], catch_exceptions=False)
    assert result.exit_code == 1 and result.stderr.count("\n") == 1 and words in result.stderr
    assert sorted(Path().rglob("*")) == before

"""However a run ends, no copy of the scan stays on the disk.

Windows keeps a file that is open or mapped, and Linux only hides it. So a file that this process still maps counts as
left behind on any system.
"""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pytest

import voxelith as vx
from tests.support.helpers import normal, work_budget
from tests.support.small_networks import unet
from tests.support.systems import IS_WINDOWS, WINE_BYTES, needs_peak, on_windows
from voxelith.runtime import budget
from voxelith.volumes.arrays import pieces

pytestmark = pytest.mark.usefixtures("two_threads")

FOLDER = Path("Müller 患者")  # No code page of Windows has all its letters.
SCAN, MODEL, RESULT, SCRATCH = (FOLDER / name for name in ("scan.nii.gz", "model.onnx", "labels.nii.gz", "scratch"))


@pytest.fixture(autouse=True)
def case(here, rng):
    SCRATCH.mkdir(parents=True)
    unet(rng, norm=True).save(MODEL)


def save_scan(voxels):
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), SCAN)
    return voxels


def left():
    """The names of all files but the case's own."""
    found = {*FOLDER.rglob("*")} - {SCAN, MODEL, SCRATCH}
    if sys.platform == "linux":
        found |= {Path(x.path) for x in psutil.Process().memory_maps() if x.path.startswith(str(SCRATCH.resolve()))}
    return sorted(path.name for path in found)


@pytest.fixture
def on_disk(rng, monkeypatch):
    """Options under which a small scan, its result and the network's stages all go to scratch files."""
    save_scan(normal(rng, 48, 48, 64))
    monkeypatch.setattr(budget, "MOST_HELD_BYTES", 0)
    gc.disable()  # The files must go at once, and not with the next collection.
    yield {"memory": work_budget("2500kB"), "scratch": SCRATCH}
    gc.enable()


# The command, which says its peak memory and calls a hook before each tile that it reads from a scratch file.
HOOKED = """
import atexit, os, signal, sys, psutil
from voxelith.__main__ import main
from voxelith.inference.tiling.stores import Filed
from voxelith.system import limits, signals
def tile(*arguments, real=Filed.tile):
    mapped = real(*arguments)
    {hook}
    return mapped
Filed.tile = tile
signal.signal(signal.SIGINT, signal.default_int_handler)
atexit.register(lambda: print(limits.highest_resident_bytes()))
main()
"""
BUDGET = 330_000_000 + WINE_BYTES


def command(hook):
    """Run the main job on a scan that the budget cannot hold, with SCRATCH as the system's temporary folder."""
    arguments = ["run", MODEL, SCAN, "-o", RESULT, "--labels", "--memory", str(BUDGET)]
    environment = os.environ | {"TMPDIR": str(SCRATCH.absolute()), "PYTHONIOENCODING": "utf-8"}
    program = [sys.executable, "-c", HOOKED.format(hook=hook), *arguments]
    return subprocess.run(program, env=environment, capture_output=True, encoding="utf-8")


@pytest.fixture
def large_scan(rng):
    voxels = save_scan(np.tile(rng.integers(9, size=(16, 16, 16)).astype(float), (10, 12, 12)))
    assert voxels.nbytes > budget.MOST_HELD_BYTES
    return voxels


@needs_peak
def test_the_main_job_under_a_budget(large_scan):
    ran = command("print('tile', file=sys.stderr)")
    assert ran.returncode == 0 and "tile\n" in ran.stderr, ran.stderr
    assert int(ran.stdout) <= BUDGET and left() == [RESULT.name]
    want = vx.predict(vx.load(MODEL), large_scan, output="labels")
    assert np.mean(np.asarray(nibabel.load(RESULT).dataobj) == want) > 0.9999


@pytest.mark.usefixtures("large_scan")
@pytest.mark.parametrize(
    ("hook", "code"),
    [
        ("signal.raise_signal(signal.SIGINT)", 128 + signal.SIGINT),
        pytest.param("signal.raise_signal(signal.SIGBREAK)", 128 + 21, marks=on_windows),
        pytest.param("signals._end_in_time()", 128 + signal.SIGTERM, marks=on_windows),
    ],
    ids=["Ctrl-C", "Ctrl-Break", "a closed console"],
)
def test_the_main_job_is_ended_while_it_maps_a_tile(hook, code):
    ran = command(hook)
    assert (ran.returncode, left()) == (code, []), ran.stderr


def test_a_process_that_is_killed_leaves_no_copy_of_the_scan(rng):
    save_scan(normal(rng, 8, 8, 8))
    script = """
import sys, psutil, voxelith as vx
from voxelith.runtime import budget
budget.MOST_HELD_BYTES = 0
vx.predict_file(*sys.argv[1:4], scratch=sys.argv[4], memory="1GB", on_input=lambda _: psutil.Process().kill())
"""
    killed = subprocess.run([sys.executable, "-c", script, MODEL, SCAN, RESULT, SCRATCH])
    assert killed.returncode == (signal.SIGTERM if IS_WINDOWS else -signal.SIGKILL)
    assert left() == [f".{RESULT.name}.lock"]


def test_a_run_from_python(on_disk):
    seen = set()
    vx.predict_file(MODEL, SCAN, RESULT, "labels", progress=lambda _: seen.update(left()), **on_disk)
    assert any(name.startswith("tile") for name in seen) and left() == [RESULT.name]


def test_an_exception_that_is_kept_holds_no_tile(on_disk, monkeypatch):
    def interrupt(array, box, real=pieces._get):
        if Path(getattr(array, "filename", None) or "").name.startswith("tile"):
            raise KeyboardInterrupt
        return real(array, box)

    monkeypatch.setattr(pieces, "_get", interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:
        vx.predict(vx.load(MODEL), np.asarray(nibabel.load(SCAN).dataobj), **on_disk)
    assert kept.value and left() == []


def test_a_volume_on_disk_goes_with_its_last_view(rng, monkeypatch):
    voxels = save_scan(normal(rng, 8, 9, 10))
    monkeypatch.setattr(budget.Budget, "holds", lambda *_: False)
    monkeypatch.setattr("tempfile.tempdir", str(SCRATCH))
    volume = vx.read_volume(SCAN)
    assert pieces.is_mapped(volume.data) and np.array_equal(volume, voxels)
    del volume
    assert left() == []


@pytest.mark.parametrize("ending", ["nii.gz", "mgz", "nrrd", "mha", "tif", "zarr", "ome.zarr", "npy"])
def test_any_letters_in_a_path_and_no_file_kept_open(rng, ending):
    voxels = normal(rng, 4, 5, 6)
    vx.write_volume(path := FOLDER / f"Ελένη.{ending}", voxels)
    assert np.array_equal(vx.read_volume(path), voxels)
    vx.write_volume(path, -voxels, overwrite=True)
    assert np.array_equal(vx.read_volume(path), -voxels) and {*FOLDER.iterdir()} == {MODEL, SCRATCH, path}


def test_any_letters_on_an_output_that_lacks_them():
    vx.Graph(vx.relu(vx.input("患者", (1, 1, 4, 4, 4)))).save(MODEL)
    inspect = [sys.executable, "-m", "voxelith", "inspect", MODEL]
    ran = subprocess.run(inspect, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert ran.returncode == 0 and "患者".encode("ascii", "backslashreplace") in ran.stdout

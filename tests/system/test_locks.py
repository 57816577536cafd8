"""Two runs on one output: one is refused, and a run that was killed is in nobody's way."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest

import voxelith as vx
from tests.support.batches import batch, counted, hidden, save_cases, save_model
from tests.support.scans import voxelith
from tests.support.systems import IS_WINDOWS
from voxelith.system import locks
from voxelith.volumes.formats import npy

needs_flock = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no flock that a file system could refuse")


@pytest.fixture(autouse=True)
def cases(here, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.0)
    save_model()
    save_cases(a=10, b=20)


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture(
    params=[None, *(pytest.param(x, marks=needs_flock) for x in (errno.ENOSYS, errno.ENOLCK))],
    ids=["local", "no flock", "no lock daemon"],
)
def any_file_system(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("fcntl.flock", failing(request.param))
        monkeypatch.setattr(os, "link", failing(errno.EPERM))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "shared", [{"destination": "o.nii"}, {"destination": "o.zarr"}, {"preview": "p.png"}, {"report": "r.json"}]
)
def test_the_second_run_is_refused(shared, overwrite):
    refusals = []

    def second(_):
        spelled = {role: f"in/../{name}" for role, name in shared.items()}
        with pytest.raises(vx.OutputError, match="Another run is writing it") as raised:
            vx.predict_file("m.onnx", "in/b.nii", overwrite=overwrite, **{"destination": "b.nii"} | spelled)
        refusals.append(raised)

    vx.predict_file("m.onnx", "in/a.nii", on_input=second, **{"destination": "a.nii"} | shared)
    assert refusals and not Path("b.nii").exists() and not hidden()


@pytest.mark.usefixtures("any_file_system")
@pytest.mark.parametrize("name", ["o.npy", "o.zarr"])
def test_of_many_threads_one_writes(name):
    barrier = Barrier(6)

    def write(value):
        barrier.wait()
        try:
            vx.write_volume(name, np.full((8, 8, 8), value))
        except vx.OutputError as error:
            assert "Another run" in str(error) or "exists already" in str(error)
            return None
        return value

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(write, range(1, 7)))
    assert np.all(np.asarray(vx.read_volume(name)) == winner) and not hidden()


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_from_a_program_that_takes_no_lock_is_kept(monkeypatch, has_links):
    write = npy.write
    monkeypatch.setattr(npy, "write", lambda *arguments: (write(*arguments), Path("o.npy").write_text("mine")))
    if not has_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    with pytest.raises(vx.OutputError, match="exists already"):
        vx.predict_file("m.onnx", "in/a.nii", "o.npy", preview="p.png")
    assert Path("o.npy").read_text() == "mine" and not Path("p.png").exists() and not hidden()


def test_a_case_that_another_run_holds_fails_alone():
    Path("out").mkdir()
    with locks.locked(Path("out/a.nii")):
        assert batch() == ["failed", "done"]
    assert batch() == ["done", "skipped"] and counted() == [10, 20]


def test_convert_takes_the_lock_and_spares_a_file_of_weights():
    with locks.locked(Path("o.onnx")):
        assert "Another run is writing it" in voxelith("convert m.onnx -o o.onnx", 1)
    Path("o.onnx.data").write_text("weights")
    assert "'o.onnx.data' exists already" in voxelith("convert m.onnx -o o.onnx", 1) and not hidden()


def test_the_longest_name_has_a_lock():
    vx.write_volume(name := "é" * 125 + ".npy", np.ones((2, 2, 2)))
    assert Path(name).exists() and not hidden()


WAITING = """
import os, sys, voxelith as vx
from voxelith.system import locks
locks._LEASE_SECONDS = 1.0
def flock(*_):
    raise OSError(int(sys.argv[1]), "no locks")
if int(sys.argv[1]):
    import fcntl
    fcntl.flock = flock
def wait(_):
    if os.path.exists("out/a.nii"):
        print(flush=True)
        input()
vx.predict_folder("m.onnx", "in", "out", "labels", report="r.json", preview="pictures", on_input=wait)
"""


@pytest.mark.parametrize("number", [0, pytest.param(errno.ENOLCK, marks=needs_flock)], ids=["locks", "no locks"])
def test_a_process_holds_its_outputs_until_it_is_killed(monkeypatch, number):
    if number:
        monkeypatch.setattr("fcntl.flock", failing(number))
    command = [sys.executable, "-c", WAITING, str(number)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            if not number:
                assert "Another run is writing it" in voxelith("run m.onnx in/a.nii -o out/b.nii", 1)
        finally:
            process.kill()
    assert counted() == [10] and len(hidden()) == 3
    assert batch(preview="pictures") == ["skipped", "done"] and counted() == [10, 20] and not hidden()


@needs_flock
def test_the_lease_of_another_machine_runs_out(monkeypatch):
    monkeypatch.setattr("fcntl.flock", failing(errno.ENOLCK))
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        with locks.locked(Path("o.npy")):
            (name,) = hidden()
            left = Path(name).read_bytes()
    assert b"elsewhere" in left
    Path(name).write_bytes(left)
    vx.write_volume("o.npy", np.ones((2, 2, 2)))
    assert Path("o.npy").exists() and not hidden()

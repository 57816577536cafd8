"""Ctrl-C and SIGTERM end a run within two seconds, whatever it is doing, and leave nothing that looks whole."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import IS_FULL, PATIENCE, Child, only_in_full, scaled
from tests.support.small_networks import dilated, unet
from tests.support.systems import COMMAND, needs_signals
from voxelith.backends.cpu import jit
from voxelith.backends.cpu.builder import Builder
from voxelith.backends.cpu.driver import linking
from voxelith.runtime import cpu_runner

pytestmark = pytest.mark.usefixtures("here")

SECONDS = scaled(20, 2)  # Left alone, each long kernel here takes several times the larger of these.
OLD = b"an earlier result"


def ones(*shape):
    return np.full(shape, 0.5, np.float32)


def start(*arguments, hangup=signal.SIG_DFL):
    def set_signals():
        """A shell's background job inherits SIGINT ignored, and one under nohup SIGHUP."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, hangup)

    Path("scratch").mkdir(exist_ok=True)
    command = [*COMMAND, "run", *arguments, "--scratch", "scratch", "--overwrite"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=set_signals)


def wait_until(process, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, "it never got that far"
        time.sleep(0.005)


def end(process, number):
    """Everything but an unfinished Zarr array, and the scratch files that it will continue from, must be gone."""
    sent = time.monotonic()
    process.send_signal(number)
    try:
        said = process.communicate(timeout=SECONDS)[1]
    finally:
        process.kill()
    print(f"ended in {time.monotonic() - sent:.2f} s")
    assert (process.returncode, "Traceback" in said) == (128 + number, False), said
    assert not any(Path().glob(".partial*")) and not any(Path().glob(".*.lock"))
    assert any(Path().glob("*.zarr.partial")) or not any(Path("scratch").iterdir())


@pytest.mark.parametrize(("name", "threads"), [("SIGTERM", 2), *[("SIGINT", 1), ("SIGHUP", 7)] * IS_FULL])
@needs_signals
def test_the_command_in_one_long_kernel(name, threads):
    x = vx.input("x", (1, 1, None, None, None))
    vx.Graph(vx.conv(x, ones(1, 1, 101, 101, 101), padding="same")).save("model.onnx")
    np.save("in.npy", np.ones((200, 200, 200), np.uint8))
    Path("out.nii").write_bytes(OLD)
    process = start("model.onnx", "in.npy", "-o", "out.nii", "--threads", str(threads), "--memory", "4GB")
    assert "Feeding" in process.stderr.readline() and "whole volume" in process.stderr.readline()
    time.sleep(scaled(1, 3))
    end(process, signal.Signals[name])
    assert Path("out.nii").read_bytes() == OLD


@needs_signals
def test_the_command_under_nohup_outlives_its_terminal():
    vx.Graph(vx.input("x", (1, 1, None, None, None)) * 2).save("model.onnx")
    np.save("in.npy", ones(8, 8, 8))
    process = start("model.onnx", "in.npy", "-o", "out.npy", hangup=signal.SIG_IGN)
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        process.send_signal(signal.SIGHUP)
        time.sleep(0.005)
    process.kill()
    said = process.communicate()[1]
    assert process.returncode == 0, said
    assert np.array_equal(np.load("out.npy"), np.ones((1, 8, 8, 8)))


@only_in_full
@pytest.mark.parametrize("seed", range(8))
@needs_signals
def test_the_command_while_it_compiles(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    unet(rng, norm=True, width=24).save("model.onnx")
    np.save("in.npy", np.ones((128, 128, 128), np.uint8))
    monkeypatch.setenv("VOXELITH_CACHE_DIR", "cache")
    process = start("model.onnx", "in.npy", "-o", "out.nii")
    wait_until(process, lambda: len(list(Path("cache").glob("kernels/*/[!.]*"))) > seed % 4)
    time.sleep(rng.uniform(0, 0.3))
    end(process, [signal.SIGINT, signal.SIGTERM][seed % 2])
    assert not Path("out.nii").exists()


@only_in_full
@pytest.mark.parametrize("name", ["a.nii.gz", "a.mgz", "a.nrrd", "a.mha", "a.tif", "a.zarr"])
@needs_signals
def test_the_command_while_it_writes(rng, name):
    vx.Graph(vx.concat([vx.input("x", (1, 1, None, None, None))] * 8, 1)).save("model.onnx")
    np.save("in.npy", rng.random((256, 256, 256), np.float32))
    process = start("model.onnx", "in.npy", "-o", name)

    def is_writing():
        try:
            return any(
                path.stat().st_size > 1e5 for path in [*Path().glob(".partial*"), *Path().glob("*.partial/**/0")]
            )
        except FileNotFoundError:
            return False

    wait_until(process, is_writing)
    end(process, signal.SIGTERM)
    assert not Path(name).exists()


DEAF = """
import signal, sys, time
from pathlib import Path
from voxelith.system.signals import ending_on_signals
from voxelith.system.files import atomic_write
from voxelith.volumes.arrays.scratch import Scratch

class Slow:
    def __del__(self):
        print(flush=True)
        time.sleep(999)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.unraisablehook = lambda _: None
with ending_on_signals(), Scratch("scratch") as scratch, atomic_write(Path("out.nii")):
    scratch.write(b"voxels")
    Slow()
    time.sleep(999)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, *[signal.SIGTERM] * IS_FULL])
@needs_signals
def test_a_command_that_never_sees_the_exception(number):
    Path("scratch").mkdir()
    process = subprocess.Popen([sys.executable, "-c", DEAF], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert process.stdout.readline() and any(Path().glob(".partial*")) and any(Path("scratch").iterdir())
    end(process, number)
    assert not Path("out.nii").exists()


@only_in_full
@pytest.mark.parametrize("flags", [("--memory", "400MB"), ("--window", "48"), ("--workers", "2")])
@needs_signals
def test_the_command_in_tiles(rng, flags):
    dilated(rng, (1, 2, 4, 8, 1), 32).save("model.onnx")
    vx.write_volume("in.zarr", np.ones((384, 384, 384), np.uint8))
    process = start("model.onnx", "in.zarr", "-o", "out.zarr", "--labels", *flags)
    wait_until(process, lambda: any(Path().glob("out.zarr.partial/array*")))
    time.sleep(4)
    end(process, signal.SIGINT)
    assert not Path("out.zarr").exists()
    with pytest.raises(vx.VolumeError, match="unfinished"):
        vx.read_volume("out.zarr.partial")


LONG_CALLS = {
    "convolution": lambda: vx.conv(ones(1, 64, 96, 96, 96), ones(64, 64, 15, 15, 15), padding="same"),
    "wide convolution": lambda: vx.conv(ones(1, 512, 96, 96, 96), ones(512, 512, 3, 3, 3), algorithm="direct"),
    "depthwise": lambda: vx.conv(ones(1, 8, 192, 192, 192), ones(8, 1, 41, 41, 41), groups=8),
    "transposed": lambda: vx.conv_transpose(ones(1, 64, 96, 96, 96), ones(64, 64, 14, 14, 14), stride=2),
    "weight gradient": lambda: vx.grad(lambda w: vx.sum(vx.conv(ones(1, 64, 96, 96, 96), w)))(ones(64, 64, 11, 11, 11)),
    "matrix product": lambda: vx.matmul(ones(16000, 16000), ones(16000, 16000)),
    "pooling": lambda: vx.max_pool(ones(1, 4, 256, 256, 256), 101, stride=1, return_indices=True),
    "regions": lambda: vx.roi_align(
        ones(1, 64, 64, 64, 64), np.tile(np.float32([0, 0, 0, 0, 63, 63, 63]), (2000, 1)), 8, sampling_ratio=8
    ),
    "reduction": lambda: vx.var(np.broadcast_to(ones(10**5), (10**7, 10**5)), 1),
}


def interrupt(name):
    """Returns the seconds from the signal to the exception."""
    sent = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(3, lambda: (sent.append(time.monotonic()), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        LONG_CALLS[name]()
    return time.monotonic() - sent[0]


@only_in_full
@pytest.mark.parametrize("name", LONG_CALLS)
@needs_signals
def test_a_long_call_from_python(name):
    seconds = Child(interrupt, name).result(ends=False)  # A task that is under way may outlast the call.
    print(f"ended in {seconds:.2f} s")
    assert seconds < SECONDS


def interrupt_often(count):
    """At random moments of compiling, planning and running. Returns how many calls were cut short."""
    rng = np.random.default_rng(0)
    graph, cut = dilated(rng, scaled((1,), (1, 2))), 0
    arrays = [rng.standard_normal((1, 1, 24, 24, 40 + size), np.float32) for size in range(scaled(4, 40))]
    run = vx.compile(graph, threads=3)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that meets a finaliser.
    for number in range(count):
        try:
            signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-4.5, -1))
            run(arrays[number % len(arrays)])
            vx.add(arrays[0], number // 10)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            cut += 1
    fresh, results = vx.compile(graph), []
    (other := threading.Thread(target=lambda: results.extend(map(run, arrays)))).start()  # No lock may be left held.
    other.join()
    assert all(np.array_equal(y, fresh(x)) for x, y in zip(arrays, results, strict=True))
    return cut


@needs_signals
def test_a_session_goes_on_after_interrupts():
    assert Child(interrupt_often, count := scaled(40, 3000)).result() > count / 10


def interrupt_everywhere(name):
    """At each place in turn where Python could raise a signal's exception. Returns how many there were."""
    x, target = np.arange(40000, dtype=np.float32).reshape(40, -1) - 7, jit.host_target()
    run, source = vx.compile(vx.Graph(vx.relu(vx.input("x"))), threads=3), Builder(target, x.dtype).module()
    linking.JOINING_CYCLES = linking.WAKING_CYCLES = 1e-9
    cpu_runner.SMALL_CYCLES, linking._LONG_CYCLES = 0, 0 if name == "long step" else linking._LONG_CYCLES
    call = partial(run, x) if "step" in name else lambda: jit.load(jit.object_code(source, target), target)
    sys.unraisablehook = lambda _: None
    call()

    def count_down(left, frame, event, _):
        if event in ("call", "c_return") and not next(left):
            raise KeyboardInterrupt

    for place in itertools.count():
        left = itertools.count(place, -1)
        with suppress(KeyboardInterrupt):
            sys.setprofile(partial(count_down, left))
            call()
            sys.setprofile(None)
        if next(left) >= 0:
            assert np.array_equal(run(x), np.maximum(x, 0)) and np.array_equal(vx.negative(x), -x)
            return place


@pytest.mark.parametrize("name", ["short step", "long step", "LLVM"])
def test_an_interrupt_may_come_anywhere(name):
    assert Child(interrupt_everywhere, name).result() > 20

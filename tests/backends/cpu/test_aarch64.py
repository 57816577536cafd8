"""Whole graphs on the NEON kernels, each run as an AArch64 program under qemu-user."""

import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import voxelith as vx
from tests.passes.test_fusion import random_network, volume
from tests.support.helpers import by_reference, normal, relative_error
from voxelith.backends import cpu
from voxelith.backends.cpu import jit
from voxelith.backends.cpu import schedule as kernel
from voxelith.backends.cpu.kernels.conv import lowering
from voxelith.backends.cpu.targets import TARGETS
from voxelith.passes import norms

QEMU, ASSEMBLER, LINKER = map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"])
pytestmark = pytest.mark.skipif(not (QEMU and LINKER), reason="needs qemu-user and binutils-aarch64-linux-gnu")

# The program maps its standard input here. That file holds the arguments, the task counter, the arrays and scratch.
BASE, COUNTER, ARRAYS, SCRATCH, SIZE = 1 << 36, 1 << 14, 1 << 15, 1 << 26, 1 << 27
START = f"""
.globl _start
_start:
    mov x0, {BASE}; mov x1, {SIZE}; mov x2, 3; mov x3, 17; mov x4, 0; mov x5, 0; mov x8, 222; svc 0  // mmap
    mov x1, {SCRATCH}; add x1, x0, x1; add x2, x0, {COUNTER}; bl kernel
    mov x0, 0; mov x8, 93; svc 0  // exit
"""


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """The kinds of schedule that have run."""
    kinds = set()
    subprocess.run([ASSEMBLER, "-o", tmp_path / "start.o"], input=START, text=True, check=True)

    @cache
    def link(schedule):
        k, path = schedule.build(), tmp_path / f"kernel{link.cache_info().currsize}"
        path.with_suffix(".o").write_bytes(jit.object_code(k.module(), schedule.target))
        subprocess.run([LINKER, tmp_path / "start.o", path.with_suffix(".o"), "-o", path], check=True)
        return path, list(k.arguments)

    def run(launch, frame, **extra):
        kinds.add(type(launch.schedule).__name__)
        program, names = link(launch.schedule)
        pointers = {name: frame.array(t) for name, t in launch.tensors.items() if name in names}
        pointers |= {name: value for name, value in extra.items() if isinstance(value, np.ndarray)}
        spans = []  # of the host's memory, each with its place in the file
        for start, stop in sorted(map(byte_bounds, pointers.values())):
            if spans and start <= spans[-1][1] + 4096:
                spans[-1][1] = max(stop, spans[-1][1])
            else:
                spans.append(
                    [
                        start,
                        stop,
                        (spans[-1][2] + spans[-1][1] - spans[-1][0] if spans else ARRAYS) // 64 * 64 + 64 + start % 64,
                    ]
                )

        def moved(address):
            return next(at + address - start for start, stop, at in spans if start <= address <= stop)

        def mirror(array):
            return np.ndarray(array.shape, array.dtype, memory, moved(array.ctypes.data), array.strides)

        memory = np.memmap(tmp_path / "memory", np.uint8, "w+", shape=SIZE)
        numbers = launch._numbers | extra | {name: BASE + moved(array.ctypes.data) for name, array in pointers.items()}
        memory[: 8 * len(names)].view(np.int64)[:] = [numbers[name] for name in names]
        for array in pointers.values():
            mirror(array)[...] = array
        with (tmp_path / "memory").open("r+b") as file:
            subprocess.run([QEMU, program], stdin=file, check=True)
        for array in (array for array in pointers.values() if array.flags.writeable):
            array[...] = mirror(array)

    monkeypatch.setattr(cpu, "host_target", lambda: TARGETS["neon"])
    monkeypatch.setattr(kernel.KernelCall, "prepare", lambda _: None)
    monkeypatch.setattr(kernel.KernelCall, "run", run)
    monkeypatch.setattr(norms, "_LEAST_VOXELS", 8)
    monkeypatch.setattr(lowering, "_LEAST_MOMENT_VOXELS", 8)
    return kinds


def test_both_winograd_kernels_and_their_repair(rng, launched):
    for channels, size in [(5, (8, 8, 32)), (32, (8, 8, 4))]:
        x, w = normal(rng, 1, channels, *size), normal(rng, channels, channels, 3, 3, 3)
        x[0, 1, 2, 3, 1] = np.inf
        graph = vx.Graph(vx.relu(vx.conv(vx.input("x"), w, padding=1)))
        np.testing.assert_allclose(vx.compile(graph)(x), by_reference(graph, x)[0], atol=1e-3)
    assert {"WinogradRows", "WinogradChannels", "DirectRows", "DirectChannels"} <= launched


@pytest.mark.parametrize("seed", range(6))
def test_random_networks(launched, seed):
    rng = np.random.default_rng(seed)
    x, array = volume(rng, 1, 5, 4, 6, 18)
    y = random_network(rng, vx.resize(vx.max_pool(x, 2), scale_factor=2, mode="linear"))
    graph = vx.Graph(y[0] if isinstance(y, list) else y)
    assert relative_error(vx.compile(graph)(array), by_reference(graph, array)[0]) < 2e-5
    assert launched


def test_denormals_are_flushed(launched):
    graph = vx.Graph(vx.conv(vx.input("x"), np.ones((1, 1, 1), np.float32)))
    assert vx.compile(graph)(np.array([[[1e-40, 1]]], np.float32)).tolist() == [[[0, 1]]]

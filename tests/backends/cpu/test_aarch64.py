"""Whole graphs on the NEON kernels, each run as an AArch64 program under qemu-user."""

import ctypes
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest

import voxelith as vx
from tests.passes.test_fusion import random_network, volume
from tests.support.helpers import by_reference, normal, relative_error
from voxelith.backends.cpu import jit
from voxelith.backends.cpu.driver import linking
from voxelith.backends.cpu.kernels.conv import lowering
from voxelith.backends.cpu.targets import TARGETS
from voxelith.passes import norms
from voxelith.plan.data import Address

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
    def link(code):
        path = tmp_path / f"kernel{link.cache_info().currsize}"
        path.with_suffix(".o").write_bytes(code)
        subprocess.run([LINKER, tmp_path / "start.o", path.with_suffix(".o"), "-o", path], check=True)
        return path

    def emulate(run, index):
        """No launch is linked, so the host's driver hands each one back to Python, as it does a repair."""
        plan = run._linked.plan
        kernel, arguments = plan.kernels[plan.launches[index].kernel], plan.launches[index].arguments
        if kernel.is_python:
            return step_in(run, index)
        kinds.add(kernel.name)
        names, code = kernel.code.get()
        relocations = {name: run._linked._relocation(arguments[name]) for name in names}
        numbers = {name: run._state[base] + number for name, (base, number) in relocations.items()}
        owners = {name: plan.buffers[x.buffer].tensor for name in names if isinstance(x := arguments[name], Address)}
        starts = {name: numbers[name] - arguments[name].offset - x.bytes_before for name, x in owners.items()}
        # Each buffer keeps its place within a cache line, and buffers that begin together stay together.
        places, memory = {}, np.memmap(tmp_path / "memory", np.uint8, "w+", shape=SIZE)
        for start, size in sorted(((starts[name], x.nbytes) for name, x in owners.items()), reverse=True):
            at = max((at + size for at, size in places.values()), default=ARRAYS) // 64 * 64 + 64 + start % 64
            at, size = places.setdefault(start, (at, size))
            memory[at : at + size] = np.frombuffer(ctypes.string_at(start, size), np.uint8)
        numbers |= {name: BASE + places[start][0] + numbers[name] - start for name, start in starts.items()}
        memory[: 8 * len(names)].view(np.int64)[:] = [numbers[name] for name in names]
        before = memory[:SCRATCH].copy()
        with (tmp_path / "memory").open("r+b") as file:
            subprocess.run([QEMU, link(code)], stdin=file, check=True)
        for start, (at, size) in places.items():
            if not np.array_equal(after := memory[at : at + size], before[at : at + size]):
                ctypes.memmove(start, after.ctypes.data, size)
        return True

    step_in, driver = linking.DriverRun._step_in, linking._driver(jit.host_target())
    monkeypatch.setattr(jit, "host_target", lambda: TARGETS["neon"])
    monkeypatch.setattr(linking, "_driver", lambda _: driver)
    monkeypatch.setattr(linking.LinkedPlan, "_link", lambda *_: None)
    monkeypatch.setattr(linking.DriverRun, "_step_in", emulate)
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
@pytest.mark.one_in(4)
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

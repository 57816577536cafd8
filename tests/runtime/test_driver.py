"""The generated driver: threads enter once a run, any number gives the same bits, and progress comes from its state."""

import threading

import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import launches, normal, plan_of
from tests.support.small_networks import dilated, unet
from voxelith.backends.cpu import jit
from voxelith.backends.cpu.driver import linking
from voxelith.backends.cpu.driver.generator import build_driver
from voxelith.backends.cpu.targets import TARGETS
from voxelith.system import cores


@pytest.fixture
def entries(monkeypatch):
    """The thread of each call of the driver."""
    found, real = [], linking._driver
    monkeypatch.setattr(
        linking, "_driver", lambda target: lambda *a: found.append(threading.get_ident()) or real(target)(*a)
    )
    return found


def test_each_thread_enters_once(rng, entries):
    run, x = vx.compile(unet(rng, norm=True), threads=3), normal(rng, 1, 1, 48, 48, 48)
    run(x)
    entries.clear()
    run(x)
    assert len(launches(run, x)) > 10 and 1 <= len(entries) <= 3


@pytest.mark.parametrize("threads", [2, 5, 64])
@pytest.mark.parametrize("spins", [False, True])
def test_any_number_of_threads_gives_the_same_bits(rng, monkeypatch, threads, spins):
    monkeypatch.setattr(linking, "JOINING_CYCLES", 1)
    monkeypatch.setattr(linking, "WAKING_CYCLES", 1)
    monkeypatch.setattr(linking, "allowed_cpus", lambda: range(64))
    monkeypatch.setattr(linking, "usable_cpus", lambda: 64 if spins else 1)
    graph, x = unet(rng, norm=True), normal(rng, 1, 1, 32, 28, 36)
    want, run = vx.compile(graph, threads=1)(x), vx.compile(graph, threads=threads)
    assert all(np.array_equal(run(x), want) for _ in range(20))


def test_a_small_layer_takes_only_the_threads_that_pay():
    run = vx.compile(vx.Graph(vx.relu(vx.input("x"))), threads=64)
    counts = [linking.threads_that_pay(launches(run, np.empty(n, np.float32))[0], 64) for n in (100, 300_000, 10**8)]
    assert counts[0] == 1 < counts[1] < 64 == counts[2]


def test_a_repair_is_compiled_only_when_it_is_needed(rng):
    run, x = vx.compile(dilated(rng, (1, 1), width=16)), normal(rng, 1, 1, 16, 16, 32)
    plan = plan_of(run, x)
    repairs = [
        plan.kernels[launch.kernel].code for launch in plan.launches if launch.is_repair and launch.multiply_adds
    ]
    want = run(x)
    assert repairs and not any(code.is_made for code in repairs)
    assert np.isnan(run(np.full_like(x, np.nan))).all() and all(code.is_made for code in repairs)
    assert np.array_equal(run(x), want)


def test_progress_is_read_and_cancels_inside_one_launch(monkeypatch):
    monkeypatch.setattr("voxelith.system.thread_pool._WAKING_SECONDS", 0.001)
    monkeypatch.setattr(linking, "_LONG_CYCLES", 0)
    graph, volume, seen = vx.Graph(vx.max_pool(vx.input("x"), 21, stride=1)), np.zeros((200, 200, 200), "f4"), []
    vx.predict(graph, volume, threads=2, progress=seen.append)
    assert seen == sorted(seen) and seen[-1] == 1 and len({share for share in seen if 0 < share < 1}) > 2
    with pytest.raises(vx.CancelledError):
        vx.predict(graph, volume, threads=2, progress=lambda share: share == 0)
    assert not vx.predict(graph, volume, threads=2).any()


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_driver_calls_no_library(target):
    """It calls kernels and locks through pointers. A call by name would jump to address 0."""
    lines = [line.split() for line in jit.assembly(build_driver(target).module(), target).splitlines()]
    assert not [line for line in lines if line[:1] == ["bl"] or (line[:1] == ["callq"] and line[1][0] != "*")]
    assert not [line for line in lines if "__aarch64" in "".join(line) or "__atomic" in "".join(line)]


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "3,2"}, 3),
        ({"OMP_NUM_THREADS": "12"}, 12),
        ({"OMP_NUM_THREADS": "99"}, 16),
        ({"OMP_NUM_THREADS": "many"}, 8),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "6"}, 4),
        ({"SLURM_CPUS_ON_NODE": "6", "OMP_NUM_THREADS": "12"}, 6),
    ],
)
def test_the_default_number_of_threads(monkeypatch, variables, want):
    """On a machine with 8 cores of 2 hardware threads."""
    monkeypatch.setattr(cores, "allowed_cpus", lambda: frozenset(range(16)))
    monkeypatch.setattr(cores, "physical_cores", lambda cpus: cores.Cores(len(cpus) // 2))
    monkeypatch.setattr(cores, "container_quotas", tuple)
    for name in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert cores.default_threads() == want

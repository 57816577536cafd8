"""The kernel cache, the choice of target, threads, signals and forks."""

import gc
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import Child
from tests.support.helpers import plan_of, run_kernel
from tests.support.systems import needs_fork
from voxelith.api import parameters
from voxelith.backends.cpu import jit
from voxelith.backends.cpu import schedule as kernel
from voxelith.backends.cpu.driver import linking
from voxelith.backends.cpu.targets import TARGETS, on_machine
from voxelith.plan.lazy import Lazy
from voxelith.plan.tensor import Tensor
from voxelith.runtime import function
from voxelith.system import caches
from voxelith.system import cores as threads
from voxelith.system import disk_cache as cache
from voxelith.system import thread_pool as parallel
from voxelith.system.cores import default_threads

X = np.array([-1, 2], np.float32)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Runs a kernel as a new process would, and returns how many were compiled for that."""
    linking._driver(jit.host_target())
    monkeypatch.setenv("VOXELITH_CACHE_DIR", str(tmp_path / "cache"))
    compiled, real = [], jit.object_code
    monkeypatch.setattr(jit, "object_code", lambda *arguments: compiled.append(1) or real(*arguments))

    def run():
        compiled.clear()
        kernel.compile_schedule.cache_clear()
        assert vx.Graph(vx.relu(vx.input("x")))(X).tolist() == [0, 2]
        return len(compiled)

    return run


def test_a_kernel_is_compiled_once(compilations, tmp_path):
    assert [compilations(), compilations()] == [1, 0]
    assert len(list(tmp_path.glob("cache/kernels/*/*"))) == 1


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]])
def test_a_damaged_entry_is_replaced(compilations, damage):
    compilations()
    (entry,) = cache.KERNELS.directory.glob("*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


def test_other_source_compiles_its_own(compilations, monkeypatch):
    compilations()
    monkeypatch.setattr(cache, "SOURCE_DIGEST", "edited")
    assert compilations() == 1


def test_kernels_that_differ_only_in_a_number_are_told_apart(compilations):
    for number in (2, 3, 0.0, -0.0):
        kernel.compile_schedule.cache_clear()
        assert vx.Graph(vx.input("x") * number)(X).tobytes() == (X * number).tobytes()


def test_an_entry_under_the_wrong_name_is_not_used():
    cache.KERNELS.write("one", b"code")
    cache.KERNELS.write("other", b"code")
    cache.KERNELS.path("one").replace(cache.KERNELS.path("other"))
    assert cache.KERNELS.read("other") is None


def test_an_unwritable_cache_costs_only_time(compilations, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert [compilations(), compilations()] == [1, 1]


def test_each_target_has_its_own_entry(compilations, monkeypatch):
    for target in jit.runnable_targets():
        monkeypatch.setenv("VOXELITH_TARGET", target.name)
        linking._driver(target)
        assert compilations() == 1


def test_a_target_that_cannot_run_here_is_refused(monkeypatch):
    monkeypatch.setenv("VOXELITH_TARGET", "sse" if jit.runnable_targets()[0].name == "neon" else "neon")
    with pytest.raises(vx.ArgumentError, match="this CPU runs"):
        vx.relu(X)


@pytest.mark.parametrize(
    ("quotas", "variable", "want"),
    [((), "", 8), ((3, 5), "", 3), ((), "2", 2), ((), "4,2", 4), ((), "99", 8), ((), "0", 8), ((), "many", 8)],
)
def test_the_tightest_limit_sets_the_thread_count(monkeypatch, quotas, variable, want):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(threads, "physical_cores", lambda cpus: threads.Cores(len(cpus)))
    monkeypatch.setattr(threads, "container_quotas", lambda: quotas)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert default_threads() == want


@pytest.mark.parametrize(
    ("membership", "files", "want"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, (2,)),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "300000 100000\n"}, (3,)),
        (
            "2:cpu,cpuacct:/x\n1:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            (1,),
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, ()),
    ],
)
def test_container_quotas(tmp_path, membership, files, want):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.container_quotas(tmp_path) == want


def test_work_really_runs_on_as_many_threads_as_asked():
    meeting, seen = threading.Barrier(3, timeout=60), set()
    parallel.in_parallel(lambda index: (meeting.wait(), seen.add((index, threading.get_ident()))), 3)
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [3, 3]


def test_an_error_on_any_thread_reaches_the_caller():
    meeting = threading.Barrier(2, timeout=60)
    with pytest.raises(ZeroDivisionError):
        parallel.in_parallel(lambda index: (meeting.wait(), 1 / (1 - index)), 2)


@pytest.mark.parametrize("stop", [None, lambda: None])
def test_work_that_found_no_thread_in_time_never_runs(monkeypatch, stop):
    queued, done = [], []

    def submit(task):
        queued.append(task)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(parallel._pool(), "submit", submit)
    parallel.in_parallel(done.append, 3, stop)
    for task in queued:
        (late := threading.Thread(target=task)).start()
        late.join()
    assert queued and done == [0]


@pytest.mark.parametrize("count", [1, 3])
def test_long_work_gives_the_same_bits(rng, monkeypatch, count):
    x = rng.standard_normal((64, 5000), np.float32)
    run = vx.compile(vx.Graph(vx.relu(vx.input("x"))), threads=count)
    monkeypatch.setattr("voxelith.backends.cpu.driver.linking._LONG_CYCLES", 0)
    assert np.array_equal(run(x), np.maximum(x, 0))


def test_a_step_is_long_if_its_windows_are_large():
    x = np.empty((1, 1, 128, 128, 128), np.float32)
    pools = (vx.compile(vx.Graph(vx.max_pool(vx.input("x"), size, stride=1))) for size in (3, 64))
    assert [plan_of(run, x).cycles > linking._LONG_CYCLES for run in pools] == [False, True]


def first_call():
    kernel.compile_schedule.cache_clear()
    return vx.Graph(vx.relu(vx.input("x")))(X).tolist()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("doing", ["freeing a kernel", "preparing a launch", "drawing weights"])
@needs_fork
def test_a_fork_while_another_thread_holds_a_lock(doing):
    inside, forked = threading.Event(), threading.Event()

    def wait():
        inside.set()
        forked.wait(0.3)  # A fork may itself wait for the lock.

    def hold():
        if doing == "preparing a launch":
            Lazy(wait).get()
        else:
            with parameters._INITIALISING if doing == "drawing weights" else jit.llvm.ffi.lib._lock:
                wait()

    (thread := threading.Thread(target=hold)).start()
    assert inside.wait(60)
    child = Child(first_call, method="fork")
    forked.set()
    thread.join()
    assert child.result(60) == [0, 2]


def test_what_a_plan_packs_is_shared_and_goes_with_the_last_plan_that_uses_it(rng, monkeypatch):
    monkeypatch.setattr(function, "_MOST_PLANS", 2)
    run = vx.compile(vx.Graph(vx.conv(vx.input("x"), rng.standard_normal((8, 4, 3), np.float32))))

    def largest_constant(size):
        return max(plan_of(run, np.empty((1, 4, size), np.float32)).constants, key=lambda x: x.size)

    first = weakref.ref(largest_constant(100))
    assert largest_constant(101) is largest_constant(102) is first()
    for size in (100, 101):  # An empty batch needs no weights.
        plan_of(run, np.empty((0, 4, size), np.float32))
    gc.collect()
    assert first() is None


def test_importing_loads_nothing_heavy():
    code = "import sys, voxelith; print({'onnx', 'nibabel', 'PIL', 'typer', 'nilearn', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_kernel_whose_frame_is_larger_than_a_page(every_target):
    class Spilling(kernel.Schedule):
        def generate(self, k):
            with k.tasks():
                values = [(k.pointer("x") + index * k.lanes).load() for index in range(400)]
                for index, value in enumerate(reversed(values)):
                    (k.pointer("x") + index * k.lanes).store(value)

    schedule = Spilling(jit.host_target(), X.dtype)
    x = np.arange(400 * schedule.lanes, dtype=X.dtype).reshape(400, -1)
    want = x[::-1].copy()
    run_kernel(kernel.KernelCall(schedule, 1, {"x": (tensor := Tensor.like(x))}), {tensor: x})
    assert np.array_equal(x, want)


@pytest.mark.parametrize(
    ("size", "sharing", "siblings", "want"),
    [
        ("512K", "1", "1", 512 << 10),
        ("2048K", "1,00000001", "1,00000001", 2 << 20),
        ("4096K", "0f", "1", 1 << 20),
        ("", "1", "1", None),
    ],
)
def test_a_cores_share_of_its_second_level_cache(tmp_path, size, sharing, siblings, want):
    assert caches._share_on_linux(tmp_path) is None
    files = {"cache/index0/level": "1", "cache/index0/size": "32K", "topology/thread_siblings": siblings}
    files |= {"cache/index2/level": "2", "cache/index2/size": size, "cache/index2/shared_cpu_map": sharing}
    for name, text in files.items():
        (path := tmp_path / "sys/devices/system/cpu/cpu0" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert caches._share_on_linux(tmp_path) == want


def test_a_target_takes_a_plausible_cache_size_from_its_machine():
    sizes = [
        on_machine(TARGETS["avx2"], False, size).cache_bytes >> 10 for size in (None, 1 << 10, 1280 << 10, 1 << 30)
    ]
    assert sizes == [512, 256, 1280, 2048]

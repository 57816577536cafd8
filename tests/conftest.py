import gc
import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support.helpers import guarded
from voxelith.backends.cpu.jit import runnable_targets
from voxelith.backends.cpu.kernels.conv import choice, lowering
from voxelith.backends.cpu.memory import planning
from voxelith.backends.cpu.targets import TARGETS, Target
from voxelith.functional import calling
from voxelith.functional.calling import forget_traces
from voxelith.passes import norms, verification
from voxelith.runtime import compiling, cpu_runner
from voxelith.system import files, memory

CORPUS = Path(os.environ.get("VOXELITH_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
os.environ.setdefault(verification.VARIABLE, "1")


def pytest_collection_modifyitems(items):
    """Mark as thorough a test's cases for other targets than this CPU's own, and those that `one_in` leaves out."""
    seen = Counter()
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = {getattr(each, "name", each) for each in parameters if isinstance(each, Target | str)}
        if names & TARGETS.keys() - {runnable_targets()[0].name}:
            item.add_marker(pytest.mark.thorough)
        if (share := item.get_closest_marker("one_in")) and not item.get_closest_marker("thorough"):
            if seen[item.function] % share.args[0]:
                item.add_marker(pytest.mark.thorough)
            seen[item.function] += 1


def pytest_collection_finish():
    """Hide the imported libraries' objects from the garbage collector, which every run with a budget calls."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """Say how many random configurations passed in each file. A test gives its own number to `record_property`."""
    counts = Counter()
    for report in terminalreporter.stats.get("passed", ()):
        counts[report.location[0]] += dict(report.user_properties).get("configurations", 0)
    for name, count in [*sorted(counts.items()), ("all files", counts.total())]:
        if count:
            terminalreporter.write_line(f"{count:7,} random configurations passed in {name}")


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    """It starts empty, and the workers of one run share it."""
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "VOXELITH_CACHE_DIR", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels")
        )
        yield


@pytest.fixture(autouse=True)
def _no_temporary_is_left():
    yield
    left = files.TEMPORARIES.copy()
    files.remove_temporaries()
    assert not left


@pytest.fixture
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("the corpus of other people's models and scans is absent: set VOXELITH_CORPUS")
    return CORPUS


@pytest.fixture
def t1(corpus):
    import nibabel  # The GPU's tests need none.

    scan = nibabel.load(corpus / "volumes" / "t1_head_256.nii.gz").get_fdata(dtype=np.float32)
    return (scan - scan.min()) / np.ptp(scan)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[target.name for target in runnable_targets()])
def every_target(request, monkeypatch):
    monkeypatch.setenv("VOXELITH_TARGET", request.param)
    forget_traces()
    yield request.param
    forget_traces()


@pytest.fixture
def guarded_memory(monkeypatch):
    """All the memory that a run takes is poisoned, and ends at a page that must not be touched."""

    def initialise(block, size):
        block._pages, block.bytes = None, guarded(size, at_end=True, alignment=64)

    monkeypatch.setattr(memory.MemoryBlock, "__init__", initialise)
    monkeypatch.setattr(calling, "_POOL", None)
    monkeypatch.setattr(cpu_runner, "_SMALL_BYTES", 0)
    forget_traces()
    yield
    forget_traces()


@pytest.fixture
def two_threads(monkeypatch):
    """Each thread has scratch memory, so a budget that is written as a number suits only so many."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


@pytest.fixture
def rounds():
    """How often a random test repeats: VOXELITH_ROUNDS times as often as it says."""
    return lambda count: count * int(os.environ.get("VOXELITH_ROUNDS", "1"))


@pytest.fixture
def random_kernels(monkeypatch, record_property):
    """Call it with a generator to put the cost model off at random, so that every kernel meets every other."""
    true_cycles, factors = choice._total_cycles, {}

    def start(rng):
        record_property("configurations", 1)
        monkeypatch.setattr(
            choice, "_total_cycles", lambda *a: true_cycles(*a) * factors.setdefault(a, rng.lognormal())
        )
        choice.choose.cache_clear()

    yield start
    choice.choose.cache_clear()


@pytest.fixture
def memory_at_any_price(monkeypatch, guarded_memory):
    """Small networks are cut into slabs and pipelined as large ones are, and norms are split. No plan is stored."""
    monkeypatch.setattr(planning, "PRICES", planning.Prices(1e9, math.inf, 0, 0))
    monkeypatch.setattr(norms, "_LEAST_VOXELS", 8)
    monkeypatch.setattr(lowering, "_LEAST_MOMENT_VOXELS", 8)
    monkeypatch.setattr(compiling, "_LEAST_STORED_NODES", math.inf)


@pytest.fixture
def whole_layers(monkeypatch):
    """Memory is worth nothing, so each layer has one launch."""
    monkeypatch.setattr(planning, "PRICES", planning.Prices(0))

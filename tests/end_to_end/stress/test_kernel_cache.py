"""Whatever state the kernel cache is in, results are the same bits."""

import ctypes
import multiprocessing
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import IS_FULL, PATIENCE, Child, scaled
from tests.support.small_networks import unet
from tests.support.systems import needs_modes, needs_rlimits
from voxelith.backends.cpu import jit
from voxelith.backends.cpu import schedule as kernel
from voxelith.backends.cpu.driver import linking
from voxelith.backends.cpu.targets import TARGETS
from voxelith.system.disk_cache import KERNELS, PLANS


def compute():
    """As a new process would. Returns the result's bytes, and how many kernels it compiled."""
    rng, compiled, real = np.random.default_rng(0), [], jit.object_code
    graph = unet(rng) if IS_FULL else vx.Graph(vx.sum(vx.relu(vx.input("x")) + 1, 2) * 2)
    kernel.compile_schedule.cache_clear()
    linking._driver.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PLANS, "read", lambda _: None)  # A plan on disk would bring its kernels along.
        patch.setattr(jit, "object_code", lambda *arguments: compiled.append(1) or real(*arguments))
        return graph(rng.standard_normal((1, 1, 8, 8, 32), np.float32)).tobytes(), len(compiled)


def entries():
    return sorted(path for path in KERNELS.directory.rglob("*") if path.is_file())


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXELITH_CACHE_DIR", str(tmp_path))
    yield
    kernel.compile_schedule.cache_clear()
    linking._driver.cache_clear()


def compute_together(start, most_bytes):
    KERNELS.most_bytes = most_bytes
    start.wait(PATIENCE)
    return compute()[0]


@pytest.mark.parametrize("most_bytes", scaled([KERNELS.most_bytes], [KERNELS.most_bytes, 1]))
def test_many_processes_fill_one_empty_cache(most_bytes):
    """Under the smaller bound, each also removes what the others have just written."""
    start = multiprocessing.get_context("spawn").Barrier(count := scaled(3, 12))
    results = {child.result() for child in [Child(compute_together, start, most_bytes) for _ in range(count)]}
    assert not [path for path in entries() if path.name.startswith(".")]
    want, compiled = compute()
    assert results == {want} and bool(compiled) == (most_bytes == 1)


def test_damage_of_any_kind_is_repaired(rng):
    want, _ = compute()
    for _ in range(scaled(4, 40)):
        victim, other = rng.choice(entries(), 2, replace=False)
        whole = victim.read_bytes()
        at = int(rng.integers(len(whole)))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :]
        damages = [whole[:at], flipped, bytes(len(whole)), whole + b"\0", rng.bytes(at), other.read_bytes()]
        victim.write_bytes(damages[rng.integers(len(damages))])
        assert [compute(), compute()] == [(want, 1), (want, 0)]


def test_a_folder_or_a_file_in_the_wrong_place():
    want, _ = compute()
    first, *_, last = entries()
    first.unlink()
    first.mkdir()
    shutil.rmtree(last.parent)
    last.parent.write_text("no folder")
    assert compute()[0] == want


def compute_without_privileges():
    """Root may write anywhere, unless it gives up the capability."""
    if os.geteuid() == 0 and sys.platform == "linux":
        libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[0] &= ~0b10  # CAP_DAC_OVERRIDE
        assert libc.capset(header, sets) == 0
    return compute()


@needs_modes
def test_a_read_only_cache_is_read_and_left_alone():
    want, _ = compute()
    entries()[0].unlink()
    kept, paths = entries(), [KERNELS.directory, *KERNELS.directory.rglob("*")]
    for path in paths:
        path.chmod(0o500)
    try:
        assert Child(compute_without_privileges).result() == (want, 1) and entries() == kept
    finally:
        for path in paths:
            path.chmod(0o700)


def compute_without_room():
    """The system cuts each write short, as on a full disk."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    return compute()


@needs_rlimits
def test_a_full_disk_leaves_no_entry_behind():
    got = Child(compute_without_room).result()
    assert not entries() and got == compute()


def test_a_cache_that_other_cpus_wrote(monkeypatch):
    """As in a home folder that a cluster shares. Their code is never loaded, even under this CPU's names."""
    want, count = compute()
    own, host = entries(), jit.host_target()
    for path in own:
        path.unlink()
    others = [*(t for t in TARGETS.values() if t.name != host.name), replace(host, cache_bytes=host.cache_bytes // 2)]
    for target in others:
        with monkeypatch.context() as patch:
            patch.setattr(jit, "host_target", lambda target=target: target)
            patch.setattr(jit, "load", lambda *_: ctypes.c_void_p(1))
            patch.setattr(linking.LinkedPlan, "run_alone", lambda *_: None)
            patch.setattr(linking.DriverRun, "advance", lambda *_: None)
            assert compute()[1]
    theirs = entries()
    assert compute() == (want, count) and not set(own) & set(theirs)
    for path, foreign in zip(own, theirs, strict=False):
        shutil.copy(foreign, path)
    assert compute() == (want, count)


def test_the_cache_keeps_to_its_bound_and_keeps_what_is_used(rng, monkeypatch):
    monkeypatch.setattr(KERNELS, "most_bytes", scaled(1 << 21, KERNELS.most_bytes))
    size = KERNELS.most_bytes // scaled(256, 4096)
    KERNELS.write("in use", b"code")
    for number in range(3 * KERNELS.most_bytes // size):
        KERNELS.write(f"kernel {number}", bytes(int(rng.integers(size // 2, size))))
        assert KERNELS.read("in use") == b"code"
    assert KERNELS.most_bytes / 3 < sum(path.stat().st_size for path in entries()) <= KERNELS.most_bytes
    assert KERNELS.read(f"kernel {number}") and not KERNELS.read("kernel 0")

"""Kinds of cores and sizes of caches, from what each system says of a machine that has several kinds."""

import struct

import psutil
import pytest

from tests.support.systems import on_windows
from voxelith.system import caches, cores, macos, windows
from voxelith.system.cores import Cores


@pytest.mark.parametrize(("found", "want"), [((8, 0), 8), ((4, 6), 4), ((6, 8), 6), ((2, 8), 10), ((0, 4), 4)])
def test_efficiency_cores_count_only_where_they_are_many(monkeypatch, found, want):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores, "usable_cpus", lambda: 64)
    monkeypatch.setattr(cores, "physical_cores", lambda _: Cores(*found))
    assert cores.default_threads() == want


def capacities(*numbers):
    return {f"system/cpu/cpu{cpu}/cpu_capacity": number for cpu, number in enumerate(numbers)}


@pytest.mark.parametrize(
    ("siblings", "files", "cpus", "want"),
    [
        ("aabbcdef", {}, range(8), (6, 0)),
        ("aabbcdef", {"cpu_atom/cpus": "4-6,7"}, range(8), (2, 4)),
        ("aabbcdef", {"cpu_atom/cpus": "4-7"}, (0, 1, 7), (1, 1)),
        ("abcd", capacities(400, 400, 870, 1024), range(4), (2, 2)),
        ("abcd", capacities(400, 400, 870, 1024), range(2), (2, 0)),
    ],
)
def test_on_linux(tmp_path, siblings, files, cpus, want):
    lists = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": core for cpu, core in enumerate(siblings)}
    for name, text in (lists | files).items():
        (path := tmp_path / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert cores._cores_on_linux(frozenset(cpus), tmp_path) == want


def test_on_windows(monkeypatch):
    """Two cores of two CPUs each, four efficiency cores that share a cache, and one more in a second group."""
    listed = [(1, 0b11, 0), (1, 0b1100, 0), *((0, 1 << cpu, 0) for cpu in range(4, 8)), (0, 1, 1)]
    stores = [(2, 2 << 20, 0xF0), (1, 48 << 10, 0b11), (2, 1280 << 10, 0b11), (3, 12 << 20, 0xFF)]
    records = {
        0: b"".join(struct.pack("<IIxB20xHQH6x", 0, 48, speed, 1, mask, group) for speed, mask, group in listed),
        2: b"".join(struct.pack("<IIB3xI24xQ8x", 2, 56, *cache) for cache in stores),
    }
    monkeypatch.setattr(windows, "_processor_information", records.get)
    assert cores._cores_on_windows(frozenset({*range(8), 64})) == (2, 5)
    assert cores._cores_on_windows(frozenset({4, 5})) == (2, 0)
    assert caches._share_on_windows() == 1280 << 10


def test_on_macos(monkeypatch):
    fast = {"physicalcpu": 8, "logicalcpu": 8, "l2cachesize": 12 << 20, "cpusperl2": 4}
    numbers = {"hw.physicalcpu": 10} | {f"hw.perflevel0.{name}": number for name, number in fast.items()}
    monkeypatch.setattr(macos, "number", lambda name: numbers.get(name, 0))
    assert cores._cores_on_macos(frozenset(range(10))) == (8, 2) and caches._share_on_macos() == 3 << 20
    numbers = {"hw.physicalcpu": 4}  # An old Mac has no such levels.
    assert cores._cores_on_macos(frozenset(range(8))).useful == 4 and caches._share_on_macos() is None


def test_this_machine():
    cpus = cores.allowed_cpus()
    assert 1 <= cores.physical_cores(cpus).useful <= len(cpus) <= psutil.cpu_count()


@on_windows
def test_windows_keeps_a_process_to_its_cpus():
    process = psutil.Process()
    earlier = process.cpu_affinity()
    process.cpu_affinity(earlier[-1:])
    try:
        assert cores.allowed_cpus() == {earlier[-1]} and cores.default_threads() == 1
    finally:
        process.cpu_affinity(earlier)
    assert cores.allowed_cpus() == set(earlier) and caches.second_level_bytes() >= 128 << 10

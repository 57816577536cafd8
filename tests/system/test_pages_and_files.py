"""Memory that goes back to the system, room on a disk, and files that another program has open."""

import errno
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import normal
from tests.support.small_networks import dilated
from tests.support.systems import IS_WINDOWS, on_windows
from voxelith.system import files, limits, macos, mapped_files, memory, windows
from voxelith.system.addresses import address
from voxelith.system.caches import LONGEST_LINE
from voxelith.volumes.arrays.boxes import whole
from voxelith.volumes.arrays.pieces import pieces, write_box
from voxelith.volumes.arrays.scratch import Scratch

pytestmark = pytest.mark.usefixtures("here")

SIZE, BYTE = 128 << 20, np.dtype(np.uint8)


@pytest.mark.parametrize("size", [1, 5000, 1 << 20])
def test_a_block_is_zeroed_and_begins_on_the_longest_line(size):
    block = memory.fresh_bytes(size)
    assert block.size == size and not block.any() and address(block) % LONGEST_LINE == 0


@pytest.mark.parametrize("platform", sorted({sys.platform} if IS_WINDOWS else {sys.platform, "darwin"}))
def test_the_end_of_a_block_goes_back_to_the_system(monkeypatch, platform):
    """The call for macOS is plain POSIX, so Linux can make it too."""
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform=platform))
    block = memory.MemoryBlock(SIZE)
    block.bytes[:] = 7
    full = limits.resident_bytes()
    block.release_after(5001)
    assert limits.resident_bytes() < full - SIZE / 2 and np.all(block.bytes[:5001] == 7)
    assert limits.highest_resident_bytes() > limits.resident_bytes() + SIZE / 4
    block.bytes[:] = 9
    assert np.all(block.bytes == 9)


def test_a_mapped_array_does_not_stay_resident():
    array, before = Scratch(".").array([SIZE], BYTE, [0]), limits.resident_bytes()
    write_box(array, whole([SIZE]), np.broadcast_to(np.uint8(7), SIZE))
    assert all(np.all(piece == 7) for _, piece in pieces(array))
    assert limits.resident_bytes() < before + SIZE / 4


def test_windows_itself_is_never_asked_to_reset_a_file(monkeypatch):
    """Only Wine needs that, and a reset gives the system leave to drop what the pages hold."""
    calls = []
    kernel = SimpleNamespace(VirtualUnlock=lambda start, size: calls.append((start.value, size.value)))
    monkeypatch.setattr(windows, "_library", {"kernel32": kernel, "ntdll": SimpleNamespace()}.get)
    windows.release_file_pages(1 << 40, 1 << 33)
    assert calls == [(1 << 40, 1 << 33)]


def test_macos_is_held_to_its_footprint(monkeypatch):
    def usage(_, version, words):
        """A rusage_info_v4 has 16 bytes, and then 35 numbers. The footprint is the 8th, and its peak the 29th."""
        assert (version, len(words)) == (4, 2 + 35)
        words[2 + 7], words[2 + 28] = 300, 500

    monkeypatch.setattr(macos, "_library", lambda: SimpleNamespace(proc_pid_rusage=usage))
    monkeypatch.setattr(limits, "sys", SimpleNamespace(platform="darwin"))
    assert (limits.resident_bytes(), limits.highest_resident_bytes()) == (300, 500)


@on_windows
def test_windows_has_a_limit_on_what_is_allocated():
    assert 1 << 20 < limits.mappable_bytes() < 1 << 46


@pytest.fixture(params=["absent", "unsupported"])
def no_fallocate(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    if request.param == "absent":
        monkeypatch.delattr(os, "posix_fallocate")


@pytest.mark.usefixtures("no_fallocate")
def test_a_scratch_file_takes_its_room_without_fallocate(monkeypatch):
    with Path("file").open("wb") as file:
        mapped_files.grow(file, size := (3 << 20) + 5, Path())
    assert Path("file").read_bytes() == bytes(size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size - 1))
    with pytest.raises(vx.OutputError, match=r"No space left on device\. Make room"):
        Scratch(".").array([size], BYTE, [0])
    assert list(Path().iterdir()) == [Path("file")]


@pytest.mark.usefixtures("no_fallocate")
def test_a_result_that_its_disk_cannot_hold_is_refused_without_fallocate(rng, monkeypatch):
    out = np.memmap("out", np.float32, "w+", shape=(3, 128, 128, 128))
    if mapped_files._hole_bytes(Path("out")) <= 0:
        pytest.skip("this file system gives a file its room at once")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(vx.OutputError, match="Cannot make room for out"):
        vx.predict(dilated(rng, (1,)), normal(rng, 128, 128, 128), out=out)


@on_windows
def test_an_output_that_another_program_has_open(monkeypatch):
    vx.write_volume(name := "o.npy", np.zeros((2, 2, 2)))
    with Path(name).open("rb") as scanner:
        monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda _: None))
        with pytest.raises(vx.OutputError, match=r"Cannot write 'o\.npy'"):
            vx.write_volume(name, np.ones((2, 2, 2)), overwrite=True)
        assert not np.load(name).any()
        monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda _: scanner.close()))
        vx.write_volume(name, np.ones((2, 2, 2)), overwrite=True)
    assert np.load(name).all() and list(Path().iterdir()) == [Path(name)]


@on_windows
def test_a_scratch_file_that_another_program_has_open_goes_later(monkeypatch):
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda _: None))
    with Scratch(".") as scratch:
        scanner = scratch.write(b"voxels").open("rb")
    assert any(Path().iterdir())
    scanner.close()
    files.remove_temporaries()
    assert not any(Path().iterdir())

"""What a mapped file needs: room on its disk before it is written, and a way to keep its pages from piling up."""

import errno
import mmap
import os
import secrets
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from voxelith.system import windows
from voxelith.system.addresses import address

_ZEROS_BYTES = 1 << 20


def self_removing_file(folder: Path, prefix: str) -> IO[bytes]:
    """Return a new file that the system removes when it is neither open nor mapped, even if the process is killed.

    That is the only way to remove a file on Windows without knowing when its last map goes.
    """
    if sys.platform == "win32":  # There tempfile may try new names for hours if the folder is forbidden.
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_TEMPORARY | os.O_SHORT_LIVED
        return os.fdopen(os.open(folder / f"{prefix}{secrets.token_hex(8)}", flags, 0o600), "w+b")
    return tempfile.TemporaryFile(prefix=prefix, dir=folder)


def grow(file: IO[bytes], size: int, folder: Path) -> None:
    """Give an empty file in this folder so many zeros, with their room on the disk, or raise OSError.

    A write through a map cannot fail politely: if it finds the disk full, it kills the process.
    """
    if _allocates(file, 0, size):
        return
    _check_free(folder, size)
    zeros = memoryview(bytes(_ZEROS_BYTES))
    for start in range(0, size, _ZEROS_BYTES):
        file.write(zeros[: size - start])
    file.flush()


def reserve(path: Path, start: int, size: int) -> None:
    """Take the room on the disk for a part of someone else's file, or raise OSError.

    Where the system cannot do that without writing to the file, this checks that the room is free now.
    """
    with path.open("r+b") as file:
        if not _allocates(file, start, size):
            _check_free(path.parent, min(size, _hole_bytes(path)))


def _allocates(file: IO[bytes], start: int, size: int) -> bool:
    """Take room with `posix_fallocate`, and return False if the system or the file system lacks it."""
    if not (allocate := getattr(os, "posix_fallocate", None)):
        return False
    try:
        allocate(file.fileno(), start, max(size, 1))
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _hole_bytes(path: Path) -> int:
    """Return how many bytes of a file may have no room on the disk yet."""
    status = path.stat()
    if sys.platform == "win32":  # Any other file got its room when it got its length.
        has_holes = status.st_file_attributes & (stat.FILE_ATTRIBUTE_SPARSE_FILE | stat.FILE_ATTRIBUTE_COMPRESSED)
        return status.st_size if has_holes else 0
    return status.st_size - 512 * status.st_blocks


def _check_free(folder: Path, size: int) -> None:
    if size > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def release_pages(mapping: mmap.mmap) -> None:
    """Unmap a shared or read-only map's pages, which count as resident. They stay in the system's cache.

    macOS does not unmap them, but neither does it count them in a process's footprint.
    """
    if sys.platform == "win32":
        windows.release_file_pages(address(np.frombuffer(mapping, np.uint8)), len(mapping))
    else:
        with suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)

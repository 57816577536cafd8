"""Kernels, plans and their constants on disk. Whatever goes wrong here costs only the time to make them again.

Every entry is checked against a checksum before it is used, since LLVM kills the process on a damaged object, and a
damaged weight gives a wrong number. The checksum is BLAKE3, which takes gigabytes a second where SHA-256 may take
seconds for one network. A cache's entries are spread over folders that each have a share of its bound, so
a write lists few files and needs no lock.
"""

import mmap
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from blake3 import blake3
from platformdirs import user_cache_dir

from voxelith.system.files import write_whole
from voxelith.system.mapped_files import release_pages
from voxelith.system.memory import fresh_bytes
from voxelith.version import __version__

LEAST_SEPARATE_BYTES = 1 << 16  # A smaller constant is kept inside the entry of its plan or graph.
_LEAST_MAPPED_BYTES = 4 << 20


def _digest_source() -> str:
    # Some entries are pickles, which hold only for one version of Python and of NumPy.
    digest = blake3(f"{__version__} {sys.implementation.cache_tag} {np.__version__}".encode())
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 - pathlib doubles the time.
                digest.update(file.read())
    return digest.hexdigest()


# This is part of every key, so another version's entries are never used. It is taken on import, so that a process whose
# package is upgraded while it runs writes nothing under the new keys.
SOURCE_DIGEST = _digest_source()


@dataclass
class _Cache:
    name: str
    most_bytes: int
    folders: int

    @property
    def directory(self) -> Path:
        return Path(os.environ.get("VOXELITH_CACHE_DIR") or user_cache_dir("voxelith")) / self.name

    def _place(self, digest: str) -> Path:
        return self.directory / f"{int(digest[:2], 16) % self.folders:02}" / digest

    def _put(self, path: Path, entry: bytes | memoryview) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        self._make_room(path.parent, len(entry))
        write_whole(path, entry)

    def _make_room(self, folder: Path, size: int) -> None:
        """Remove the files that have gone unused the longest, with any that a killed process left half written."""
        files = []
        for path in folder.iterdir():
            with suppress(OSError):  # Another process has removed it.
                files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        for _, own, path in sorted(files, reverse=True):
            if (size := size + own) > self.most_bytes // self.folders:
                with suppress(OSError):
                    path.unlink()


def _mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


class KeyedCache(_Cache):
    """Small entries under keys. A file holds the checksum of its key and its content, and then the content."""

    def path(self, key: str) -> Path:
        return self._place(_checksum(key, b"").hex())

    def read(self, key: str) -> bytes | None:
        try:
            entry = (path := self.path(key)).read_bytes()
        except OSError:
            return None
        _mark_used(path)
        checksum, content = entry[:32], entry[32:]
        return content if checksum == _checksum(key, content) else None

    def write(self, key: str, content: bytes) -> None:
        with suppress(OSError):
            self._put(self.path(key), _checksum(key, content) + content)


def _checksum(key: str, content: bytes) -> bytes:
    return blake3(f"{SOURCE_DIGEST} {key!r}".encode(errors="backslashreplace") + content).digest()


class ContentCache(_Cache):
    """Large entries, each named by its own checksum. A file is only ever replaced whole, so it is safe to map."""

    def store(self, content: memoryview, checksum: str | None = None) -> str | None:
        """Return the content's checksum, which may be known already, or None if it cannot be kept."""
        if len(content) > self.most_bytes // self.folders:
            return None
        path = self._place(checksum := checksum or blake3(content).hexdigest())
        try:
            if not path.is_file() or path.stat().st_size != len(content):
                self._put(path, content)
        except OSError:
            return None
        _mark_used(path)
        return checksum

    def load(self, checksum: str, may_map: bool = True) -> mmap.mmap | memoryview | None:
        """Return the content on a cache line, or None if it is missing. A damaged entry is removed.

        A map is read-only and holds a file descriptor, so only a large entry is mapped. Any other is a writable copy.
        """
        with suppress(OSError, ValueError), (path := self._place(checksum)).open("rb") as file:
            content: mmap.mmap | memoryview
            if (size := path.stat().st_size) < _LEAST_MAPPED_BYTES or not may_map:
                file.readinto(content := fresh_bytes(size).data)
            else:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if blake3(content).hexdigest() == checksum:
                _mark_used(path)
                if isinstance(content, mmap.mmap):
                    release_pages(content)  # Weights that only a repair reads need not stay resident.
                return content
            del content
            file.close()
            path.unlink()
        return None


KERNELS = KeyedCache("kernels", 256 << 20, 64)
PLANS = KeyedCache("plans", 256 << 20, 16)
CONSTANTS = ContentCache("constants", 2 << 30, 8)

"""Compiled kernels on disk. Whatever goes wrong here costs only the time to compile again.

An entry is the SHA-256 of its key and content, then the content: LLVM kills the process on a damaged object.
Keys are spread over folders that each have a share of the bound, so a write lists few files and needs no lock.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_dir

from voxelith.errors import OutputError
from voxelith.system.files import atomic_write
from voxelith.version import __version__

MOST_BYTES = 256 << 20
_FOLDERS = 64


def _digest_source() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join([__version__.encode(), *map(Path.read_bytes, files)])).hexdigest()


# Taken on import: if the package is upgraded under a running process, that must not write under the new name.
SOURCE_DIGEST = _digest_source()


def directory() -> Path:
    return Path(os.environ.get("VOXELITH_CACHE_DIR") or user_cache_dir("voxelith")) / "kernels"


def read(key: str) -> bytes | None:
    try:
        entry = (path := _path(key)).read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # Its time is that of its last use.
    checksum, code = entry[:32], entry[32:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with suppress(OSError, OutputError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        (path := _path(key)).parent.mkdir(mode=0o700, exist_ok=True)
        _make_room(path.parent, len(entry := _checksum(key, code) + code))
        with atomic_write(path, durable=False) as temporary:
            temporary.write_bytes(entry)


def _make_room(folder: Path, size: int) -> None:
    """Removes the files that have gone unused the longest, with any that a killed process left half written."""
    files = []
    for path in folder.iterdir():
        with suppress(OSError):  # Another process has removed it.
            files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for _, own, path in sorted(files, reverse=True):
        if (size := size + own) > MOST_BYTES // _FOLDERS:
            with suppress(OSError):
                path.unlink()


def _path(key: str) -> Path:
    digest = hashlib.sha256(key.encode()).digest()
    return directory() / f"{digest[0] % _FOLDERS:02}" / digest.hex()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()

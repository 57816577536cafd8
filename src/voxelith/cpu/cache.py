"""Compiled kernels on disk. Whatever goes wrong here costs only the time to compile again.

An entry is the SHA-256 of its key and content, then the content: LLVM kills the process on a damaged object.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from voxelith.errors import OutputError
from voxelith.files import atomic_write
from voxelith.version import __version__


def _digest_source() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join([__version__.encode(), *map(Path.read_bytes, files)])).hexdigest()


# Taken on import: if the package is upgraded under a running process, that must not write under the new name.
SOURCE_DIGEST = _digest_source()


def directory() -> Path:
    if not (folder := os.environ.get("VOXELITH_CACHE_DIR")):
        from platformdirs import user_cache_dir

        folder = user_cache_dir("voxelith")
    return Path(folder) / "kernels"


def read(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    checksum, code = entry[:32], entry[32:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with suppress(OSError, OutputError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(_path(key), durable=False) as temporary:
            temporary.write_bytes(_checksum(key, code) + code)


def _path(key: str) -> Path:
    return directory() / hashlib.sha256(key.encode()).hexdigest()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()

"""Writing a file so that it is either whole or untouched."""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from voxelith.errors import OutputError

TEMPORARIES: set[Path] = set()  # the files and folders that this process has yet to remove
_LONGEST_NAME = 150  # bytes. A file system allows 255, and filelock adds to a lease's name when it takes one over.


def remove_temporary(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
    TEMPORARIES.discard(path)


def remove_temporaries() -> None:
    """Remove all temporary files, for a process that must end without unwinding."""
    for path in TEMPORARIES.copy():
        remove_temporary(path)


def real_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path without links. Unlike `Path.resolve`, this raises nothing for a link that loops."""
    return Path(os.path.realpath(path))


def hidden_beside(output: Path, suffix: str) -> Path:
    """Return a hidden path that is named after an output, so that all spellings of that give the same file."""
    target = real_path(output)
    name = os.fsencode(target.name)
    stem = target.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
    return target.parent / f".{stem}.{suffix}"


def exists(path: Path) -> bool:
    """Unlike `Path.exists`, this raises nothing for a path that is too long or lies in a forbidden folder."""
    return os.path.exists(path)  # noqa: PTH110


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors in the block into an `OutputError` that names the path."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error


@contextmanager
def atomic_write(path: Path, durable: bool = True, overwrite: bool = True) -> Iterator[Path]:
    """Yield a path to write to, with its extensions in lower case. It becomes `path` if the block ends without error.

    Without `overwrite`, a file that is at `path` by then is kept, and `OutputError` is raised.
    """
    with _temporary_beside(path) as (target, temporary):
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        if not overwrite:
            with suppress(OSError):
                return target.hardlink_to(temporary)  # Unlike a rename, this fails if the name is taken.
            check_absent(path)  # It is taken, or else the file system has no hard links.
        elif target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


def write_whole(path: Path, data: Any) -> None:
    """Write a file of our own, whole or not at all. It is not flushed, and the caller words the errors."""
    temporary = path.with_name(f".partial-{secrets.token_hex(6)}")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def predates_boot(path: Path) -> bool:
    """Tell whether a file is so old that, unless it was flushed, it may have lost its contents to a power cut."""
    import psutil  # It is slow to import.

    return path.stat().st_mtime < psutil.boot_time()


def check_absent(*paths: Path | None) -> None:
    for path in filter(exists, filter(None, paths)):
        raise OutputError(f"{str(path)!r} exists already. --overwrite, or overwrite=True, replaces it.")


def is_zarr(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in ("zarr.json", ".zarray", ".zgroup"))  # noqa: PTH113


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot make the folder {str(path)!r}: {error.strerror}.") from error


def check_writable(path: Path) -> None:
    """Raise now what `atomic_write` would raise after the work is done."""
    with _temporary_beside(path):
        pass


@contextmanager
def _temporary_beside(path: Path) -> Iterator[tuple[Path, Path]]:
    target = real_path(path)  # Write through a link, not over it.
    temporary = target.parent / f".partial-{secrets.token_hex(6)}{''.join(path.suffixes[-2:]).lower()}"
    try:
        with writing(path):
            if target.exists() and not target.is_file():
                raise OSError(errno.EISDIR, "It is a folder" if target.is_dir() else "It is not a regular file")
            if target.exists() and not os.access(target, os.W_OK):
                raise OSError(errno.EACCES, "The file is read-only")
            if not target.parent.exists():
                raise OSError(errno.ENOENT, f"The folder {str(path.parent)!r} does not exist")
            TEMPORARIES.add(temporary)
            temporary.touch(exist_ok=False)
            yield target, temporary
    finally:
        remove_temporary(temporary)


def digest_file(path: Path, algorithm: Any = "sha256") -> Any:
    """Return the hash object for a file's contents. `algorithm` is a name that hashlib knows, or a constructor."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm)

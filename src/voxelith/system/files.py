"""Writing a file so that it is either whole or untouched."""

import atexit
import errno
import hashlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from voxelith.errors import OutputError
from voxelith.system import windows

KEEPS_OPEN_FILES = sys.platform == "win32"  # Windows neither removes nor renames a file that is open or mapped.
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6) if KEEPS_OPEN_FILES else ()  # in seconds
TEMPORARIES: set[Path] = set()  # the files and folders that this process has yet to remove
_LONGEST_NAME = 150  # bytes. A file system allows 255, and filelock adds to a lease's name when it takes one over.


def patiently(action: Callable[[], object]) -> None:
    """Call a function that moves or removes a file or a folder, and try again for a second if Windows refuses.

    Windows does so while any program has the file open, as virus scanners and indexers have every new one for a moment.
    """
    for seconds in _PAUSES:
        with suppress(PermissionError):
            action()
            return
        time.sleep(seconds)
    action()


def move(source: Path, target: Path) -> None:
    """Rename a file or a folder. A file at `target` is replaced."""
    patiently(lambda: source.replace(target))


def remove(path: Path) -> bool:
    """Remove a file, or as much of a folder as can be, and tell whether it is gone."""

    def attempt() -> None:
        if not path.is_dir():
            return path.unlink()
        shutil.rmtree(path, ignore_errors=True)
        if exists(path):
            raise PermissionError

    with suppress(OSError):
        patiently(attempt)
    return not exists(path)


def remove_temporary(path: Path) -> None:
    if remove(path) or not KEEPS_OPEN_FILES:
        TEMPORARIES.discard(path)


def remove_temporaries() -> None:
    """Remove all temporary files, for a process that must end without unwinding."""
    for path in TEMPORARIES.copy():
        remove_temporary(path)


if KEEPS_OPEN_FILES:
    atexit.register(remove_temporaries)  # Whoever had them open may have let go by then.


def new_folder(parent: Path, prefix: str, is_private: bool = True) -> Path:
    """Make a folder whose name ends in eight random characters.

    On Windows, `tempfile.mkdtemp` may try new names for hours if the parent is forbidden. And there, what is made in a
    private folder stays private when it is moved out.
    """
    folder = parent / f"{prefix}{secrets.token_hex(4)}"
    folder.mkdir(0o700 if is_private else 0o777)
    return folder


def real_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path without links. Unlike `Path.resolve`, this raises nothing for a link that loops."""
    return Path(os.path.realpath(path))


def paths_in_utf8() -> AbstractContextManager[None]:
    """Let a library in C open a path that it gets in UTF-8. Windows would read that in its own code page."""
    return windows.c_runtime_in_utf8() if sys.platform == "win32" else nullcontext()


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
        move(temporary, target)


def write_whole(path: Path, data: Any) -> None:
    """Write a file of our own, whole or not at all. It is not flushed, and the caller words the errors."""
    temporary = path.with_name(f".partial-{secrets.token_hex(6)}")
    try:
        temporary.write_bytes(data)
        move(temporary, path)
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

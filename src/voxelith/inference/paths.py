"""Telling whether paths mean one file, so that no output lands on an input or on another output."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from voxelith.errors import OutputError
from voxelith.system.files import is_zarr, real_path
from voxelith.volumes.formats import is_zarr_name
from voxelith.volumes.partial_zarr import partial_folder


def folded(path: Path | str) -> str:
    """Return one text for all names that differ only in case or Unicode form, which Windows or macOS may ignore."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def is_same_path(first: Path, second: Path) -> bool:
    """Tell whether two paths without links are one. If they only fold alike, the file system decides."""
    try:
        return str(first) == str(second) or (folded(first) == folded(second) and first.samefile(second))
    except OSError:
        return False


def check_distinct(inputs: Iterable[tuple[str, object]], outputs: Iterable[tuple[str, Path | None]]) -> None:
    """Refuse an output that is an input or another output, that holds one, or that lies in one that is Zarr.

    Each path comes with the name of its role. Inputs that are no paths, and outputs that are None, do not count.
    """
    taken = _TakenPaths()
    for role, given in inputs:
        if isinstance(given, str | os.PathLike):
            taken.add(role, real_path(given))
    for role, output in outputs:
        if output is not None:
            path = real_path(output)
            taken.check_free(role, path, shown=output)
            taken.add(role, path)
            if is_zarr_name(output):
                taken.check_free(f"unfinished {role}", partial := partial_folder(output), shown=partial)
                taken.add(f"unfinished {role}", partial)


class _Use(NamedTuple):
    role: str
    path: Path


class _TakenPaths:
    """Paths that are in use. They are indexed, since a batch has too many to compare each with each."""

    def __init__(self) -> None:
        self._files = defaultdict[str, list[_Use]](list)
        self._folders = defaultdict[str, dict[Path, str]](dict)  # that hold those files, with the role of one

    def add(self, role: str, path: Path) -> None:
        self._files[folded(path)].append(_Use(role, path))
        for folder in path.parents:
            self._folders[folded(folder)].setdefault(folder, role)

    def check_free(self, role: str, path: Path, shown: Path) -> None:
        for other in self._roles_at(path):
            whose = "another" if other == role else "the"
            raise OutputError(f"The {role} would replace {whose} {other}: both are {str(shown)!r}.")
        inner = [other for folder, other in self._folders[folded(path)].items() if is_same_path(folder, path)]
        outer = [other for folder in path.parents for other in self._roles_at(folder) if _belongs_to_zarr(folder)]
        for other in (*inner, *outer):
            raise OutputError(f"The {other} and the {role}, {str(shown)!r}, lie one inside the other.")

    def _roles_at(self, path: Path) -> list[str]:
        return [use.role for use in self._files[folded(path)] if is_same_path(use.path, path)]


def _belongs_to_zarr(folder: Path) -> bool:
    return folder.name.lower().endswith((".zarr", ".zarr.partial")) or is_zarr(folder)

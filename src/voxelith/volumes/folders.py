"""Lists the cases of a batch: a folder's entries, or the volumes in and below it that match a glob pattern.

An entry that cannot be read is a case that fails, and the others still run.
"""

import mimetypes
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path, PurePath

from voxelith.errors import ArgumentError, VolumeError
from voxelith.system.files import is_zarr, real_path
from voxelith.volumes.formats import extension_of, is_companion, is_zarr_name
from voxelith.volumes.litter import is_litter
from voxelith.volumes.reading import is_dicom


@dataclass(frozen=True)
class ListedCase:
    """A case, with one path or one for each channel. `fault` says why it cannot run, if the listing shows that."""

    name: str
    paths: tuple[Path, ...]
    fault: str | None = None


def list_cases(
    folder: Path, channels: int | None, outputs: Collection[Path], pattern: str | None = None, is_numbered: bool = False
) -> list[ListedCase]:
    """Return a folder's volumes and subfolders, but for those that only hold the batch's `outputs` folders.

    With a glob `pattern`, the cases are the volumes that match it, and a name is a relative path such as 'sub-01/T1w'.
    For a network of several channels, NAME_0000, NAME_0001 and so on are one case. If every case
    `is_numbered`, as nnU-Net's are, so is a single NAME_0000, which may hold all the channels.
    """
    own = list(map(real_path, outputs))
    try:
        cases = _direct_cases(folder, own) if pattern is None else _Search(folder, pattern, own).cases()
    except OSError as error:
        raise VolumeError(_cannot_read(folder, error)) from error
    joined = _join_channels(cases, channels, is_numbered) if channels and (channels > 1 or is_numbered) else cases
    return sorted(joined, key=lambda case: case.name)


def _direct_cases(folder: Path, outputs: Collection[Path]) -> list[ListedCase]:
    entries = _entries(folder)
    if any(map(_is_slice, entries)):
        raise VolumeError(
            f"The folder {str(folder)!r} holds DICOM slices. If it is one scan, name a file as the output, such as "
            "labels.nii.gz. In a batch, each series needs a subfolder."
        )
    if not (cases := [case for path in entries if not _holds_outputs(path, outputs) and (case := _as_case(path))]):
        raise VolumeError(f"The folder {str(folder)!r} holds no volume and no subfolder.")
    return cases


class _Search:
    """A walk through the subfolders in which a pattern can still match.

    `Path.glob` would pass over a folder that it may not read, and would list every chunk of a Zarr array. A position
    counts the parts of the pattern that a path has matched so far. Because of '**', a path may have several.
    """

    def __init__(self, root: Path, pattern: str, outputs: Collection[Path]) -> None:
        if not isinstance(pattern, str) or not (path := PurePath(pattern)).parts:
            raise ArgumentError(f"pattern must be a glob pattern, such as '**/*_T1w.nii.gz', not {pattern!r}.")
        if path.anchor or ".." in path.parts:
            raise ArgumentError(
                f"The pattern {pattern!r} must be relative to the folder {str(root)!r}, and stay in it without '..'."
            )
        self._root, self._pattern, self._parts, self._outputs = root, pattern, path.parts, outputs

    def cases(self) -> list[ListedCase]:
        if _is_zarr_folder(self._root):
            raise VolumeError(f"{str(self._root)!r} is one Zarr volume. A pattern needs a folder of volumes.")
        found = list(self._below(self._root, self._skipping({0}), [real_path(self._root)], may_hold_slices=False))
        if not found:
            hint = "" if "**" in self._parts else " A pattern that begins with '**/' looks in all subfolders."
            raise VolumeError(f"No volume in {str(self._root)!r} matches the pattern {self._pattern!r}.{hint}")
        return [replace(x, name=(x.paths[0].parent.relative_to(self._root) / x.name).as_posix()) for x in found]

    def _skipping(self, positions: set[int]) -> set[int]:
        """Add the positions that follow if a '**' stands for no folder at all. A last '**' needs one name or more."""
        for position, part in enumerate(self._parts[:-1]):
            if part == "**" and position in positions:
                positions.add(position + 1)
        return positions

    def _below(
        self, folder: Path, positions: set[int], trail: list[Path], may_hold_slices: bool
    ) -> Iterator[ListedCase]:
        """Yield the cases below a folder. `trail` has the real paths of the folders that led to it, and its own."""
        for path in sorted(entry for entry in folder.iterdir() if not is_litter(entry)):
            after = {at + 1 for at in positions if fnmatch(path.name, self._parts[at])}
            after = self._skipping(after | {at for at in positions if self._parts[at] == "**"})
            matches, deeper = len(self._parts) in after, after - {len(self._parts)}
            if not after:
                continue
            if not os.path.isdir(path):  # noqa: PTH112
                if matches and not may_hold_slices and _is_slice(path):
                    raise VolumeError(
                        f"The pattern {self._pattern!r} matches the DICOM file {str(path)!r}. "
                        "It must match the folder of each series instead."
                    )
                # An entry that cannot be read may be a folder with matches in it.
                may_count = matches or not (extension_of(path) or mimetypes.guess_type(path.name)[0])
                if may_count and (case := _as_case(path)) and not is_companion(path):
                    yield case
                continue
            real = real_path(path)
            is_loop = any(passed.is_relative_to(real) for passed in trail)  # It is a link to a folder further up.
            if not is_loop and not self._is_output(real):
                try:
                    yield from self._in_folder(path, matches, deeper, [*trail, real])
                except OSError as error:
                    yield ListedCase(path.name, (path,), _cannot_read(Path(error.filename or path), error))

    def _in_folder(self, folder: Path, matches: bool, positions: set[int], trail: list[Path]) -> list[ListedCase]:
        """Return the cases in a folder, and the folder itself if it matches and is a Zarr array or a DICOM series."""
        if _is_zarr_folder(folder):
            return [case] if matches and not _is_unfinished(folder) and (case := _as_case(folder)) else []
        found = list(self._below(folder, positions, trail, may_hold_slices=matches)) if positions else []
        # A series' slices may lie in subfolders, unless those have cases of their own.
        if matches and self._has_slices(folder, in_subfolders=not found):
            found.append(ListedCase(folder.name, (folder,)))
        return found

    def _has_slices(self, folder: Path, in_subfolders: bool) -> bool:
        entries = [entry for entry in folder.iterdir() if not is_litter(entry)]
        inner = (x for x in entries if x.is_dir() and not x.is_symlink() and not _is_zarr_folder(x))
        return any(map(_is_slice, entries)) or (in_subfolders and any(self._has_slices(x, True) for x in inner))

    def _is_output(self, real: Path) -> bool:
        """Tell whether a folder is, or lies in, one of the outputs. One that holds the whole cohort does not count."""
        holding = (output for output in self._outputs if real.is_relative_to(output))
        return any(not real_path(self._root).is_relative_to(output) for output in holding)


def _is_zarr_folder(path: Path) -> bool:
    return is_zarr(path) or is_zarr_name(path) or _is_unfinished(path)


def _is_unfinished(path: Path) -> bool:
    return path.name.lower().endswith(".zarr.partial")


def _cannot_read(path: Path, error: OSError) -> str:
    return f"Cannot read {str(path)!r}: {error.strerror}."


def _entries(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if not is_litter(path) and not is_companion(path)]


def _is_slice(path: Path) -> bool:
    with suppress(OSError):
        return not extension_of(path) and path.name.upper() != "DICOMDIR" and path.is_file() and is_dicom(path)
    return False


def _holds_outputs(path: Path, outputs: Collection[Path]) -> bool:
    """Tell whether an entry is one of the output folders or contains one.

    A Zarr array or a DICOM series stays a case, even if an output lies in it.
    """
    real = real_path(path)
    if not any(output == real or (output.is_relative_to(real) and not extension_of(path)) for output in outputs):
        return False
    with suppress(OSError):
        return not any(map(_is_slice, _entries(path)))
    return True


def _as_case(path: Path) -> ListedCase | None:
    """Return the entry as a case, or None for a file whose name shows that it is not a volume."""
    extension = extension_of(path) or ""
    name = path.name[: len(path.name) - len(extension)]
    try:
        mode = path.stat().st_mode
    except OSError as error:
        # A link that leads nowhere may stand for a subfolder, unless it is named as notes or a table are.
        is_document = not extension and path.suffix.lower() in mimetypes.types_map
        return None if is_document else ListedCase(name, (path,), _cannot_read(path, error))
    if stat.S_ISDIR(mode) or (extension and stat.S_ISREG(mode)):
        return ListedCase(name, (path,))
    return ListedCase(name, (path,), f"{str(path)!r} is neither a file nor a folder.") if extension else None


def _join_channels(cases: Iterable[ListedCase], channels: int, takes_single: bool) -> Iterator[ListedCase]:
    numbered = defaultdict[str, list[ListedCase]](list)
    for case in cases:
        if match := re.fullmatch(r"(.*[^/])_\d{4}", case.name):
            numbered[match[1]].append(case)
        else:
            yield case
    for name, parts in numbered.items():
        fault = next((part.fault for part in parts if part.fault), None)
        numbers = [int(part.name[-4:]) for part in parts]
        if channels == 1 and 0 not in numbers:  # These number patients or years.
            yield from parts
            continue
        if numbers != list(range(channels)) and not (takes_single and numbers == [0]):
            fault = f"Its files have the channels {numbers}, and the network takes 0 to {channels - 1}."
            fault += " If they are different cases, add _0000 to each name." * (channels == 1)
        yield ListedCase(name, tuple(part.paths[0] for part in parts), fault)

"""Lists the cases of a batch in a folder.

An entry that cannot be read is a case that fails, and the others still run.
"""

import mimetypes
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from voxelith.errors import VolumeError
from voxelith.system.files import real_path
from voxelith.volumes.formats import extension_of, is_companion
from voxelith.volumes.litter import is_litter
from voxelith.volumes.reading import is_dicom


@dataclass(frozen=True)
class ListedCase:
    """A case, with one path or one for each channel. `fault` says why it cannot run, if the listing shows that."""

    name: str
    paths: tuple[Path, ...]
    fault: str | None = None


def list_cases(folder: Path, channels: int | None, outputs: Collection[Path]) -> list[ListedCase]:
    """Return a folder's volumes and subfolders, but for those that only hold the batch's `outputs` folders.

    For a network of several channels, NAME_0000, NAME_0001 and so on are one case.
    """
    try:
        entries = _entries(folder)
    except OSError as error:
        raise VolumeError(f"Cannot read {str(folder)!r}: {error.strerror}.") from error
    if any(map(_is_slice, entries)):
        raise VolumeError(
            f"The folder {str(folder)!r} holds DICOM slices. If it is one scan, name a file as the output, such as "
            "labels.nii.gz. In a batch, each series needs a subfolder."
        )
    own = list(map(real_path, outputs))
    cases = [case for path in entries if not _holds_outputs(path, own) and (case := _as_case(path))]
    if not cases:
        raise VolumeError(f"The folder {str(folder)!r} holds no volume and no subfolder.")
    joined = _join_channels(cases, channels) if channels and channels > 1 else cases
    return sorted(joined, key=lambda case: case.name)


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
        return None if is_document else ListedCase(name, (path,), f"Cannot read {str(path)!r}: {error.strerror}.")
    if stat.S_ISDIR(mode) or (extension and stat.S_ISREG(mode)):
        return ListedCase(name, (path,))
    return ListedCase(name, (path,), f"{str(path)!r} is neither a file nor a folder.") if extension else None


def _join_channels(cases: Iterable[ListedCase], channels: int) -> Iterator[ListedCase]:
    numbered = defaultdict[str, list[ListedCase]](list)
    for case in cases:
        if match := re.fullmatch(r"(.+)_\d{4}", case.name):
            numbered[match[1]].append(case)
        else:
            yield case
    for name, parts in numbered.items():
        fault = next((part.fault for part in parts if part.fault), None)
        if (numbers := [int(part.name[-4:]) for part in parts]) != list(range(channels)):
            fault = f"Its files have the channels {numbers}, and the network takes 0 to {channels - 1}."
        yield ListedCase(name, tuple(part.paths[0] for part in parts), fault)

"""The cases in a folder."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from voxelith.errors import VolumeError
from voxelith.volumes.formats import extension_of
from voxelith.volumes.reading import is_dicom


@dataclass(frozen=True)
class Listed:
    name: str
    paths: tuple[Path, ...]
    fault: str | None = None


def list_cases(folder: Path, channels: int | None, ignored: Collection[Path]) -> list[Listed]:
    """Its volumes and subfolders. For a network of several channels, NAME_0000, NAME_0001 and so on are one case."""
    try:
        shown = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
        entries = [path for path in shown if not any(own.resolve().is_relative_to(path.resolve()) for own in ignored)]
        cases = [path for path in entries if extension_of(path) or path.is_dir()]
        slices = (path for path in entries if path not in cases and path.is_file() and path.name.upper() != "DICOMDIR")
        has_slices = any(map(is_dicom, slices))
    except OSError as error:
        raise VolumeError(f"Cannot read {error.filename!r}: {error.strerror}.") from error
    if has_slices:
        raise VolumeError(
            f"The folder {str(folder)!r} holds DICOM slices. If it is one scan, name a file as the output, such as "
            "labels.nii.gz. In a batch, each series needs a subfolder."
        )
    if not cases:
        raise VolumeError(f"The folder {str(folder)!r} holds no volume and no subfolder.")

    found, numbered = [], defaultdict[str, list[tuple[int, Path]]](list)
    for path in cases:
        name = path.name[: len(path.name) - len(extension_of(path) or "")]
        if (channels or 1) > 1 and (match := re.fullmatch(r"(.+)_(\d{4})", name)):
            numbered[match[1]].append((int(match[2]), path))
        else:
            found.append(Listed(name, (path,)))
    for name, parts in numbered.items():
        numbers, paths = zip(*parts, strict=True)
        fault = f"Its files have the channels {list(numbers)}, and the network takes 0 to {(channels or 1) - 1}."
        found.append(Listed(name, paths, None if numbers == tuple(range(channels or 1)) else fault))
    return sorted(found, key=lambda case: case.name)

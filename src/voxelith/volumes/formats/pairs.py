"""Finds the two files of a NIfTI or Analyze pair: the header NAME.hdr and the voxels NAME.img.

Either may be gzipped.
"""

import os
from pathlib import Path

from voxelith.errors import VolumeError


def files_of(path: Path) -> tuple[Path, Path]:
    """Return the file of the header and that of the voxels, given either. Both are `path` if it is of no pair."""
    kind = _unpacked_name(path).suffix.lower()
    header = header_of(path) if kind == ".img" else path
    voxels = _partner(path, ".hdr", ".img") if kind == ".hdr" else path
    if header is None or voxels is None:
        missing = _unpacked_name(path).with_suffix(".img" if header else ".hdr")
        raise VolumeError(f"is half of a NIfTI or Analyze pair, and {str(missing)!r} is not beside it")
    return header, voxels


def header_of(path: Path) -> Path | None:
    """Return the header beside an .img file, or None if there is none or the file has another name."""
    return _partner(path, ".img", ".hdr")


def _unpacked_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() == ".gz" else path.name)


def _partner(path: Path, own: str, other: str) -> Path | None:
    if (plain := _unpacked_name(path)).suffix.lower() != own:
        return None
    endings = (f"{other}.gz", other) if plain.name != path.name else (other, f"{other}.gz")
    spellings = (spelling for ending in endings for spelling in (ending, ending.upper(), other.upper() + ending[4:]))
    return next(filter(os.path.isfile, (path.with_name(plain.stem + spelling) for spelling in spellings)), None)

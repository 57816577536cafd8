"""The two files of a NIfTI or Analyze pair: the header NAME.hdr and the voxels NAME.img. Either may be gzipped."""

import os
from pathlib import Path


def header_of(path: Path) -> Path | None:
    """Return the header beside an .img file, or None if there is none or the file has another name."""
    return _partner(path, ".img", ".hdr")


def voxels_of(path: Path) -> Path | None:
    """Return the .img file beside a header, or None if there is none or the file has another name."""
    return _partner(path, ".hdr", ".img")


def _partner(path: Path, own: str, other: str) -> Path | None:
    is_gzipped = path.suffix.lower() == ".gz"
    plain = Path(path.stem if is_gzipped else path.name)
    if plain.suffix.lower() != own:
        return None
    endings = (f"{other}.gz", other) if is_gzipped else (other, f"{other}.gz")
    spellings = (spelling for ending in endings for spelling in (ending, ending.upper(), other.upper() + ending[4:]))
    return next(filter(os.path.isfile, (path.with_name(plain.stem + spelling) for spelling in spellings)), None)

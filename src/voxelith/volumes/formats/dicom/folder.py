"""Finds the DICOM files in a folder, and notes why each of the other files cannot be used."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pydicom
from pydicom import uid

from voxelith.errors import VolumeError
from voxelith.volumes.formats.dicom.header import DAMAGED, DicomFile, read_header
from voxelith.volumes.formats.dicom_signature import begins_like_dicom
from voxelith.volumes.litter import is_litter

_MOST_NAMED = 12


@dataclass
class FolderContents:
    """The files in a folder, sorted by their use. Litter, such as hidden files, is not listed."""

    is_folder: bool
    images: list[DicomFile] = field(default_factory=list)
    without_pixels: list[DicomFile] = field(default_factory=list)  # reports and indices, or images that were cut off
    unusable: dict[str, str] = field(default_factory=dict)  # the reason, by name

    def left_out_of(self, chosen: Sequence[DicomFile] = ()) -> str:
        """Return the end of a sentence that names the files that are of no use, or "" if there are none.

        Raise an error for a file without pixels if what remains of its header agrees with the chosen files.
        """
        reasons = dict(self.unusable)
        for file in self.without_pixels:
            sop_class, series = file.tags.text("SOPClassUID"), file.tags.text("SeriesInstanceUID")
            if chosen and sop_class == chosen[0].tags.text("SOPClassUID") != "":
                if chosen[0].tags.text("SeriesInstanceUID").startswith(series):
                    raise file.error(file.fault or f"{DAMAGED}: it ends before its pixels")
                reasons[file.name] = "no pixels"
            elif file.fault or not _is_other_than_image(sop_class):
                reasons[file.name] = "cut off or damaged" if file.fault else "no pixels"
        # DICOM files often have no extension, or digits for one. They go first, in case the list is cut short.
        names = sorted(reasons, key=lambda name: (reasons[name] == "not DICOM" and name[-1].isalpha(), name))
        listing = _shortened([f"{name!r} ({reasons[name]})" for name in names])
        return f"has {len(names)} file(s) that cannot be used: {listing}" if names else ""


def _is_other_than_image(sop_class: str) -> bool:
    """Tell whether a SOP class is a report, a plan, an index or the like, or is a maker's private class."""
    known = uid.UID(sop_class, pydicom.config.IGNORE)
    if known.is_private:
        return not uid.CTImageStorage.startswith(sop_class)  # It may be a standard UID that was cut off.
    return known.type == "SOP Class" and "Image Storage" not in known.name


def quoted(names: Iterable[str]) -> str:
    """List files for a message."""
    return _shortened([repr(name) for name in dict.fromkeys(names)])


def _shortened(entries: Sequence[str]) -> str:
    return ", ".join(entries[:_MOST_NAMED]) + f" and {len(entries) - _MOST_NAMED} more" * (len(entries) > _MOST_NAMED)


def scan_files(path: Path) -> FolderContents:
    """Read the header of a file, or of each file in a folder and its subfolders. At least one must be an image."""
    found = FolderContents(path.is_dir())
    for entry in sorted(_entries(path)) if found.is_folder else [path]:
        name = entry.relative_to(path).as_posix() if found.is_folder else entry.name
        if reason := _why_unusable(entry):
            found.unusable[name] = reason
        else:
            file = read_header(entry, name)
            (found.images if file.pixels else found.without_pixels).append(file)
    if found.images:
        return found
    left_out = found.left_out_of()
    if not found.is_folder:
        if found.unusable:
            raise VolumeError(f"is {found.unusable[path.name]}")
        raise VolumeError(found.without_pixels[0].fault or "is DICOM, but holds no image")
    if found.without_pixels and left_out:
        raise VolumeError(f"holds DICOM files, but no whole image. It {left_out}")
    raise VolumeError(
        "is a folder, and not a Zarr array or a DICOM series. If each volume in it is a case, name it as the input "
        "of a batch, and name a folder as the output"
    )


def _entries(folder: Path) -> Iterator[Path]:
    """Yield all entries but litter. Locked folders are not entered, nor are links, which may lead in a circle."""
    for entry in folder.iterdir():
        if is_litter(entry):
            continue
        if not entry.is_symlink() and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):
            yield from _entries(entry)
        else:
            yield entry


def _why_unusable(path: Path) -> str | None:
    if not path.is_file():
        if path.is_symlink():
            return "a link to a folder" if path.is_dir() else "a broken link"
        return "a folder that cannot be opened" if path.is_dir() else "not a regular file"
    if begins_like_dicom(path):
        return None
    return "not DICOM" if path.stat().st_size else "empty"

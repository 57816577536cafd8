"""Reads one file's header with pydicom, and locates its pixels without reading them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pydicom
from pydicom import uid
from pydicom.filereader import data_element_generator, read_partial
from pydicom.tag import Tag

from voxelith.errors import VolumeError
from voxelith.volumes.formats.dicom.tags import WANTED, Tags

DAMAGED = "is truncated or damaged"
_PER_FRAME = "PerFrameFunctionalGroupsSequence"
_UNDEFINED_LENGTH = 0xFFFFFFFF
_PIXEL_KEYWORDS = {0x7FE00010: "PixelData", 0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData"}
_SYNTAXES: dict[Any, uid.UID] = {  # by whether it is implicit, and whether it is little-endian
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


class PixelElement(NamedTuple):
    """Where the pixels lie in a file. `length` is in bytes."""

    keyword: str
    vr: str | None
    offset: int
    length: int
    is_compressed: bool


@dataclass(eq=False)
class DicomFile:
    """A file's header. A `fault` ends a sentence about the file, and is an error only if the file is needed."""

    path: Path
    name: str  # within the folder that the user named
    tags: Tags = field(default_factory=Tags)
    shared_tags: Tags = field(default_factory=Tags)  # in an enhanced file, the tags that all frames share
    frame_tags: list[Tags] = field(default_factory=list)  # in an enhanced file, each frame's own tags
    syntax: uid.UID = uid.ImplicitVRLittleEndian
    pixels: PixelElement | None = None
    fault: str | None = None
    notes: list[str] = field(default_factory=list)  # notes for the user, if the file is read

    @property
    def frame_count(self) -> int:
        return max(self.tags.integer("NumberOfFrames"), 1)

    @property
    def frame_bits(self) -> int:
        """The size of one frame, if it is not compressed."""
        tags = self.tags
        is_subsampled = tags.text("PhotometricInterpretation") == "YBR_FULL_422"
        samples = 2 if is_subsampled else tags.integer("SamplesPerPixel", 1)
        return tags.integer("Rows") * tags.integer("Columns") * samples * tags.integer("BitsAllocated")

    def error(self, cause: str) -> VolumeError:
        return VolumeError(f"has a file, {self.name!r}, that {cause}")

    @contextmanager
    def open_pixels(self) -> Iterator[BinaryIO]:
        """Give a stream that stands at the first byte of the pixels."""
        assert self.pixels is not None
        with self.path.open("rb") as file:
            stream = _parse(file)[1] if self.syntax == uid.DeflatedExplicitVRLittleEndian else file
            stream.seek(self.pixels.offset)
            yield stream


@contextmanager
def without_pydicom_warnings() -> Iterator[None]:
    """Silence pydicom's warnings of departures from the standard, which most files have and a user cannot mend."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def _parse(file: BinaryIO) -> tuple[pydicom.FileDataset, Any]:
    """Return the header, and a stream that stands where it ends. pydicom inflates a deflated file into a buffer."""
    with without_pydicom_warnings():
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=WANTED)
    return header, header.buffer or file


def read_header(path: Path, name: str) -> DicomFile:
    file = DicomFile(path, name)
    with path.open("rb") as opened, without_pydicom_warnings():
        try:
            header, stream = _parse(opened)
            is_implicit, is_little_endian = map(bool, header.original_encoding)
            file.pixels = _find_pixels(stream, is_implicit, is_little_endian)
        except Exception as error:  # pydicom has no error of its own for bytes that it cannot parse.
            if isinstance(error, OSError) and error.errno:  # This is the system's, and no fault of the file.
                raise
            file.tags, file.fault = _readable_start(opened), f"{DAMAGED}: pydicom cannot parse it ({error})"
            return file
        declared = header.file_meta.get("TransferSyntaxUID")
        file.syntax = declared if isinstance(declared, uid.UID) and declared else _SYNTAXES[header.original_encoding]
        file.tags = _top_level_tags(header)
        file.shared_tags = file.tags.first_item("SharedFunctionalGroupsSequence")
        file.frame_tags = [Tags.of(item) for item in file.tags.items_of(_PER_FRAME)]
    if file.frame_tags:
        del file.tags[_PER_FRAME]  # Its items take far more memory than the tags that were wanted of them.
    if file.pixels:
        file.fault = _sequence_fault(file) or _size_fault(file, file.pixels)
    return file


def _top_level_tags(header: pydicom.FileDataset) -> Tags:
    """Return a header's tags, with the SOP class from the file meta information if its own is missing or cut short.

    That comes first in a file, so it may be all that remains of one that was cut off early.
    """
    tags = Tags.of(header)
    early = Tags.of(header.file_meta).text("MediaStorageSOPClassUID")
    if early.startswith(tags.text("SOPClassUID")):
        tags["SOPClassUID"] = early
    return tags


def _readable_start(file: BinaryIO) -> Tags:
    """Return the tags of a file that cannot be parsed, up to its series or its class, if the harm comes after those."""
    for keyword in ("SeriesInstanceUID", "SOPClassUID"):
        file.seek(0)
        try:
            header = read_partial(file, partial(_is_after, Tag(keyword)), force=True)
        except Exception:
            continue
        return _top_level_tags(header)
    return Tags()


def _is_after(last: int, tag: int, *_: object) -> bool:
    return tag > last


def _find_pixels(stream: BinaryIO, is_implicit: bool, is_little_endian: bool) -> PixelElement | None:
    """Locate the value of the element at which the stream stands, without reading it, if it holds pixels."""
    found = []

    def stop_at_value(tag: int, vr: str | None, length: int) -> bool:
        found.append((tag, vr, length, stream.tell()))
        return True

    next(data_element_generator(stream, is_implicit, is_little_endian, stop_when=stop_at_value), None)
    if not found or found[0][0] not in _PIXEL_KEYWORDS:
        return None
    tag, vr, length, start = found[0]
    held = stream.seek(0, os.SEEK_END) - start
    return PixelElement(_PIXEL_KEYWORDS[tag], vr, start, min(length, held), length == _UNDEFINED_LENGTH)


def _sequence_fault(file: DicomFile) -> str | None:
    """Return a fault if a sequence cannot be parsed. It may hold a slope or a position, so it is not just absent."""
    for tags in (file.tags, file.shared_tags, *file.frame_tags):
        for keyword in tags:
            if keyword.endswith("Sequence") and not tags.items_of(keyword):
                return f"{DAMAGED}: pydicom cannot parse its {keyword}"
    return None


def _size_fault(file: DicomFile, pixels: PixelElement) -> str | None:
    """Say what is wrong if the file cannot hold the frames that it declares."""
    count, held = file.frame_count, pixels.length
    if "NumberOfFrames" in file.tags and file.tags.number("NumberOfFrames") is None:
        return f"gives {file.tags.text('NumberOfFrames')!r} as its NumberOfFrames"
    if file.frame_bits <= 0:
        return "does not give its Rows, Columns and BitsAllocated"
    if file.frame_tags and len(file.frame_tags) != count:
        return f"{DAMAGED}: it describes {len(file.frame_tags)} frames, and declares {count}"
    # A compressed frame takes at least the 8 bytes that announce it.
    least = 8 * count if pixels.is_compressed else (count * file.frame_bits + 7) // 8
    if not pixels.is_compressed and held - least > max(file.frame_bits // 8 - 1, 1):  # One byte may be padding.
        file.notes.append(f"has more pixels in {file.name!r} than it declares. Only {count} frame(s) are read of it")
    return f"{DAMAGED}: it needs {least:,} bytes of pixels, and holds {held:,}" if held < least else None

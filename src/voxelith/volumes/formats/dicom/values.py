"""Maps a frame's stored numbers to the values that they stand for, such as Hounsfield units."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.scratch import Scratch
from voxelith.volumes.formats.dicom.decoding import decode, layout_of, stored_dtype
from voxelith.volumes.formats.dicom.frames import DicomFrame
from voxelith.volumes.formats.dicom.header import DicomFile
from voxelith.volumes.formats.dicom.tables import looked_up
from voxelith.volumes.formats.dicom.tags import Tags

_INTEGERS = [np.dtype(name) for name in ("u1", "i1", "u2", "i2", "u4", "i4")]


@dataclass(frozen=True)
class ValueMap:
    """A frame's value is slope × stored + intercept, unless a table or a palette gives it. `dtype` holds any value."""

    dtype: DType
    slope: float = 1
    intercept: float = 0
    inverted_from: int | None = None  # The stored number is first subtracted from this.
    has_table: bool = False

    @staticmethod
    def of(frame: DicomFrame, notes: list[str]) -> ValueMap:
        tags, layout, dtype = frame.tags, layout_of(frame.file), stored_dtype(frame.file)
        if layout.samples_per_pixel > 1:
            return ValueMap(dtype)
        if frame.has_palette:
            return ValueMap(np.dtype(f"u{dtype.itemsize}"), has_table=True)
        if tags.items_of("ModalityLUTSequence"):
            return ValueMap(np.dtype(np.uint16), has_table=True)
        slope, intercept = _slope_and_intercept(frame, notes)
        is_scaled = (slope, intercept) != (1, 0)
        if dtype.kind == "f":
            return ValueMap(np.dtype(float) if is_scaled else dtype, slope, intercept)
        count = 1 << layout.bits_stored
        least, greatest = (-count // 2, count // 2 - 1) if layout.pixel_representation else (0, count - 1)
        if is_scaled:
            dtype = _dtype_for(slope, intercept, least, greatest)
        if tags.text("PhotometricInterpretation") != "MONOCHROME1":
            return ValueMap(dtype, slope, intercept)
        if is_scaled:
            notes.append("is MONOCHROME1, so it is inverted before it is scaled, and its values are not in their unit")
        return ValueMap(dtype, slope, intercept, inverted_from=least + greatest)

    def apply(self, stored: Array, frame: DicomFrame) -> Array:
        """Map an array of (row, column, sample). A palette makes three samples of one."""
        if self.has_table:
            return looked_up(stored, frame)
        if self.inverted_from is not None:
            stored = self.inverted_from - stored.astype(np.int64)
        if self.dtype.kind == "f":
            return (
                stored if (self.slope, self.intercept) == (1, 0) else stored * np.float64(self.slope) + self.intercept
            )
        dtype = self.dtype
        # A codestream has its own depth, which may not be the declared one.
        if frame.file.pixels and frame.file.pixels.is_compressed:
            low, high = sorted(self.slope * int(end) + self.intercept for end in (stored.min(), stored.max()))
            if low < np.iinfo(dtype).min or high > np.iinfo(dtype).max:
                dtype = _dtype_for(self.slope, self.intercept, int(stored.min()), int(stored.max()))
        # Integers wrap around, so the result is right whenever it fits, even if a step on the way does not.
        values = stored.astype(dtype, copy=False)
        if self.slope != 1:
            values = values * np.array(int(self.slope)).astype(dtype)
        return values + np.array(int(self.intercept)).astype(dtype) if self.intercept else values


def read_values(maps: Mapping[DicomFrame, ValueMap], scratch: Scratch) -> Iterator[tuple[DicomFrame, Array]]:
    """Yield these frames with their values, file by file."""
    by_file: dict[DicomFile, dict[int, DicomFrame]] = defaultdict(dict)
    for frame in maps:
        by_file[frame.file][frame.index] = frame
    for file, frames in by_file.items():
        for index, stored in decode(file, frames, scratch):
            yield frames[index], maps[frames[index]].apply(stored, frames[index])


def _slope_and_intercept(frame: DicomFrame, notes: list[str]) -> tuple[float, float]:
    """Take the dose scaling or the rescale tags. A real-world mapping counts only where they change nothing."""
    tags = frame.tags
    for keyword in ("DoseGridScaling", "RescaleSlope", "RescaleIntercept"):
        if keyword in tags and tags.number(keyword) is None:
            raise frame.file.error(f"gives {tags.text(keyword)!r} as its {keyword}, which is not a number")
    if scaling := tags.number("DoseGridScaling"):
        return scaling, 0
    # A slope of 0 is how some writers say that there is none.
    rescale = tags.number("RescaleSlope") or 1, tags.number("RescaleIntercept") or 0
    mappings = tags.items_of("RealWorldValueMappingSequence")
    if rescale != (1, 0) or not mappings:
        return rescale
    lines = {
        (item.number("RealWorldValueSlope"), item.number("RealWorldValueIntercept")) for item in map(Tags.of, mappings)
    }
    slope, intercept = lines.pop()
    if slope and not lines:
        return slope, intercept or 0
    notes.append("keeps its stored numbers, since its RealWorldValueMappingSequence is not one slope and intercept")
    return rescale


def _dtype_for(slope: float, intercept: float, least: int, greatest: int) -> DType:
    """Return the smallest type that holds the values of all stored numbers exactly."""
    if slope == int(slope) and intercept == int(intercept):
        low, high = sorted([slope * least + intercept, slope * greatest + intercept])
        for dtype in _INTEGERS:
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return dtype
    return np.dtype(float)

"""Splits a file into its frames, and gives each its tags and its position.

An image of one frame states its position, and an enhanced file states that of each frame. Other multi-frame files
state only the first, and the distances from it along the normal.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from pydicom import uid
from pydicom.tag import Tag

from voxelith.shapes.dtypes import Array
from voxelith.volumes.formats.dicom.folder import quoted
from voxelith.volumes.formats.dicom.header import DicomFile
from voxelith.volumes.formats.dicom.tags import VECTORS, Tags

SAME_PLACE = 1e-3  # mm
_POSITIONS = ("ImagePositionPatient", "ImagePositionVolume")
_TIME_POINTERS = {Tag("FrameTime"), Tag("FrameTimeVector")}
_PROJECTION_TYPES = {"STATIC", "DYNAMIC", "GATED", "WHOLE BODY", "TOMO", "GATED TOMO"}  # of nuclear medicine


@dataclass(eq=False)
class DicomFrame:
    """One 2-D image. Coordinates are millimetres towards the left, posterior and superior, if `is_anatomical`."""

    file: DicomFile
    index: int  # within the file
    tags: Tags
    directions: Array  # 3×2, the unit vectors along a row and down a column
    is_anatomical: bool
    pixel_spacing: tuple[float, float] | None  # along those directions
    position: Array | None = None  # of the first pixel's centre
    has_distance: bool = True  # If False, the positions only number the frames, and are not lengths.
    is_spaced_by_thickness: bool = False  # whether SliceThickness stood in for the distance between frames

    @property
    def normal(self) -> Array:
        normal = np.cross(*self.directions.T)
        return normal / np.linalg.norm(normal)

    @property
    def slice_spacing(self) -> float | None:
        """The distance to the next slice that the tags declare. It is negative if slices go against the normal."""
        return self.tags.number("SpacingBetweenSlices") or abs(self.tags.number("SliceThickness") or 0) or None

    @property
    def has_palette(self) -> bool:
        return self.tags.text("PhotometricInterpretation") == "PALETTE COLOR"

    @property
    def is_localiser(self) -> bool:
        return "LOCALIZER" in self.tags.texts("FrameType") + self.tags.texts("ImageType")


def files_of(frames: Iterable[DicomFrame]) -> list[DicomFile]:
    return list(dict.fromkeys(frame.file for frame in frames))


def file_names(frames: Iterable[DicomFrame]) -> str:
    """List the frames' files for a message."""
    return quoted(frame.file.name for frame in frames)


def frames_of(file: DicomFile) -> list[DicomFrame]:
    """Return the frames in the file's order. A faulty file gives one, so that its series is listed all the same."""
    common = file.tags.first_item("DetectorInformationSequence").overridden(file.tags).overridden(file.shared_tags)
    if _holds_projections(file.tags):  # Their position is that of the camera.
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "SpacingBetweenSlices", "SliceThickness"):
            common.pop(keyword, None)
    count = 1 if file.fault else file.frame_count
    vectors = {keyword: values for keyword in VECTORS if len(values := common.numbers(keyword)) == count}
    frames = []
    for index in range(count):
        own = {keyword: values[index] for keyword, values in vectors.items()}
        frames.append(_frame(file, index, common.overridden(own | (file.frame_tags[index] if file.frame_tags else {}))))
    is_placed = any(keyword in group for group in (file.shared_tags, *file.frame_tags) for keyword in _POSITIONS)
    if count > 1 and not is_placed:
        _place_along_normal(frames)
    return frames


def _holds_projections(tags: Tags) -> bool:
    """Tell whether a nuclear medicine file holds the camera's views, and not reconstructed slices."""
    is_nuclear = tags.text("SOPClassUID") == uid.NuclearMedicineImageStorage
    has_slices = "SliceVector" in tags or "ImagePositionPatient" in tags
    return is_nuclear and not has_slices and not _PROJECTION_TYPES.isdisjoint(tags.texts("ImageType")[2:3])


def _frame(file: DicomFile, index: int, tags: Tags) -> DicomFrame:
    spacing = tags.numbers("PixelSpacing") or tags.numbers("NominalScannedPixelSpacing")
    # The tag gives the distance between rows first.
    pixel_spacing = (spacing[1], spacing[0]) if len(spacing) == 2 and min(spacing) > 0 else None
    # Three-dimensional ultrasound may be placed only relative to its probe.
    for space in ("Patient", "Volume"):
        if (directions := _directions(tags.numbers(f"ImageOrientation{space}"))) is not None:
            position = np.array(corner) if len(corner := tags.numbers(f"ImagePosition{space}")) == 3 else None
            return DicomFrame(file, index, tags, directions, space == "Patient", pixel_spacing, position)
    return DicomFrame(file, index, tags, np.eye(3, 2), False, pixel_spacing)


def _directions(cosines: Sequence[float]) -> Array | None:
    """Return the two unit vectors, or None unless the cosines span a plane. Some writers put zeros for "unknown"."""
    if len(cosines) != 6:
        return None
    vectors = np.array([cosines[:3], cosines[3:]])
    (along, mixed), (_, down) = (vectors @ vectors.T).tolist()
    return vectors.T / np.sqrt([along, down]) if along * down > 4 * mixed * mixed else None


def _place_along_normal(frames: Sequence[DicomFrame]) -> None:
    """Position the frames of a file that gives at most one position, which is that of its first slice."""
    first = frames[0]
    origin, normal = np.zeros(3) if first.position is None else first.position, first.normal
    distances, has_distance = _listed_distances(first, float(normal @ origin)), True
    if distances is None:
        is_cine = not _TIME_POINTERS.isdisjoint(first.tags.listed("FrameIncrementPointer"))
        is_cine &= not first.tags.number("SpacingBetweenSlices")
        if is_cine and first.position is not None:  # These are time points of one slice.
            return
        step = None if is_cine else first.slice_spacing
        if step and not first.is_anatomical:  # With no orientation, the frames' own order is as good as any.
            step = abs(step)
        distances, has_distance = _slice_indices(frames) * (step or 1), step is not None
        first.is_spaced_by_thickness = has_distance and not first.tags.number("SpacingBetweenSlices")
    if first.is_anatomical and first.position is None:
        first.file.notes.append("has an orientation but no position, so its first frame is put at the origin")
    for frame, distance in zip(frames, distances, strict=True):
        frame.position, frame.has_distance = origin + distance * normal, has_distance
        frame.is_spaced_by_thickness = first.is_spaced_by_thickness


def _listed_distances(first: DicomFrame, height: float) -> Array | None:
    """Return each frame's distance from the first along the normal, if the file lists them.

    A list holds offsets from 0, or coordinates along one of the patient's axes, which may run against the normal.
    `height` is where the first frame lies along the normal.
    """
    for keyword in ("GridFrameOffsetVector", "SliceLocationVector"):
        if keyword in first.tags:
            values, count = np.array(first.tags.numbers(keyword)), first.file.frame_count
            if len(values) != count:
                first.file.fault = f"has {count} frames, but {len(values)} numbers in its {keyword}"
                return None
            is_relative = abs(values[0]) <= SAME_PLACE
            runs_along, runs_against = np.isclose(values[0], [height, -height], rtol=1e-3) & (not is_relative)
            if keyword == "GridFrameOffsetVector" and not (is_relative or runs_along or runs_against):
                first.file.notes.append(
                    f"has a {keyword} that begins neither with 0 nor with its position. Its first frame is put at "
                    "its ImagePositionPatient"
                )
            return (values - values[0]) * (-1 if runs_against else 1)
    return None


def _slice_indices(frames: Sequence[DicomFrame]) -> Array:
    """Return which slice each frame shows, from 0. In a gated or dynamic file, several show the same."""
    for keyword in ("SliceVector", "InStackPositionNumber"):
        if all(numbers := [frame.tags.integer(keyword) for frame in frames]):
            return np.array(numbers) - min(numbers)
    return np.arange(len(frames)) + frames[0].tags.integer("ConcatenationFrameOffsetNumber")

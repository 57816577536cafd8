"""Fits an even grid to ordered slices. It follows their positions, so a tilted gantry gives a sheared grid."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.pieces import read_piece, write_box
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats.dicom.frames import DicomFrame, file_names
from voxelith.volumes.geometry import Geometry
from voxelith.volumes.stored import Reading

# How far a slice may lie off an even grid, in steps. Positions are rounded, and a missing slice moves some slice by a
# third of a step or more.
_EVEN_TOLERANCE = 0.15
_MOST_FILLED = 32  # Filling gaps may multiply the number of slices by at most this.


class SliceGrid(NamedTuple):
    """An even grid, and each slice's index along its third axis, which is fractional for a slice between two."""

    geometry: Geometry
    places: Array

    @property
    def is_even(self) -> bool:
        return np.array_equal(self.places, range(len(self.places)))


def grid_of(slices: Sequence[DicomFrame], reading: Reading, notes: list[str]) -> SliceGrid:
    """Lay a grid through the slices. A length that no tag gives is never made up."""
    first, corners = slices[0], np.array([frame.position for frame in slices])
    places = _grid_indices(slices, corners, reading.fill_gaps)
    if len(slices) > 1:
        step, has_step = (corners[-1] - corners[0]) / places[-1], first.has_distance
    else:
        step, has_step = first.normal * abs(first.slice_spacing or 1), first.slice_spacing is not None
    affine = np.eye(4)
    affine[:3] = np.column_stack([first.directions * (first.pixel_spacing or 1), step, corners[0]])

    if not (first.pixel_spacing and has_step):
        if not first.is_anatomical:  # An ultrasound cine loop, say, has no third length.
            return SliceGrid(Geometry(), places)
        if not reading.input_spacing:
            unknown = "how far apart they are" if first.pixel_spacing else "how large a pixel is"
            raise VolumeError(
                f"has slices that do not say {unknown}: {file_names(slices)}. --input-spacing gives the spacing"
            )
    elif len(slices) > 1 and first.is_spaced_by_thickness and not reading.input_spacing:
        notes.append(
            f"does not say how far apart its frames are, so their thickness of {first.slice_spacing:g} mm is taken. "
            "--input-spacing gives another spacing"
        )
    if first.is_anatomical:
        return SliceGrid(Geometry.of_lps(affine), places)
    return SliceGrid(Geometry.of_spacing(np.linalg.norm(affine[:3, :3], axis=0).tolist()), places)


def _grid_indices(slices: Sequence[DicomFrame], corners: Array, fills_gaps: bool) -> Array:
    """Return each slice's index on an even grid.

    Raise if the slices are off one line, or uneven and not to be filled.
    """
    offsets, count = corners - corners[0], len(corners)
    if count < 3:
        return np.arange(count)
    heights = offsets @ slices[0].normal
    steps = np.diff(heights)
    strays = abs(offsets - np.outer(heights / heights[-1], offsets[-1])).max(axis=1)
    if strays.max() > steps.mean() / 2:
        name = slices[strays.argmax()].file.name
        raise VolumeError(f"has slices that do not lie along one line, such as in {name!r}, so they make no volume")
    if abs(heights - np.linspace(0, heights[-1], count)).max() <= _EVEN_TOLERANCE * steps.mean():
        return np.arange(count)
    usual, widest = steps[steps < (1 + 2 * _EVEN_TOLERANCE) * steps.min()].mean(), int(steps.argmax())
    cause = (
        f"has a missing slice or uneven spacing: slices lie {usual:.4g} mm apart, but {steps.max():.4g} mm after "
        f"slice {widest + 1} of {count} (see {file_names(slices[widest : widest + 2])})"
    )
    if not fills_gaps or heights[-1] / usual > _MOST_FILLED * count:
        raise VolumeError(cause + ". --fill-gaps interpolates an even grid" * (not fills_gaps))
    places = heights * round(heights[-1] / usual) / heights[-1]
    return np.where(abs(places - places.round()) < _EVEN_TOLERANCE, places.round(), places)


def interpolated(slices: Array, places: Array, room: MemoryOrScratch) -> Array:
    """Resample an array of (time, slice, ...) linearly, from slices at these places to one at each whole number."""
    times, _, *plane_shape = slices.shape
    even = room.array((times, round(places[-1]) + 1, *plane_shape), np.result_type(slices.dtype, np.float32))

    def box(time: int, k: int) -> tuple[range, ...]:
        return range(time, time + 1), range(k, k + 1), *map(range, plane_shape)

    for time, k in np.ndindex(even.shape[:2]):
        after = int(np.searchsorted(places, k))
        plane = read_piece(slices, box(time, after))
        if places[after] > k:
            share = (places[after] - k) / (places[after] - places[after - 1])
            plane = plane + share * (read_piece(slices, box(time, after - 1)).astype(float) - plane)
        write_box(even, box(time, k), plane)
    return even

"""The public `Volume`, which pairs an array of voxels with its geometry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from voxelith.errors import ArgumentError, ShapeError
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import whole
from voxelith.volumes.arrays.pieces import Sliceable, read_box
from voxelith.volumes.arrays.sliceables import as_sliceable
from voxelith.volumes.arrays.views import arranged, layers
from voxelith.volumes.axis_names import named_axes
from voxelith.volumes.geometry import Geometry


class Volume:
    """A 3-D image, with one channel or several, and its place in space.

    `data` is (i, j, k) or (channels, i, j, k). It may be lazy, and read only as it is sliced: `np.asarray` reads it
    all.

    `affine` takes a voxel's indices to millimetres towards the right, anterior and superior, as nibabel's does.
    `label_names` marks the voxels as labels, and gives the name of each value, or "".
    """

    def __init__(self, data: Any, affine: Any = None, label_names: Mapping[int, str] | None = None) -> None:
        self.data: Sliceable = as_sliceable(data)
        if len(self.data.shape) not in (3, 4) or 0 in self.data.shape:
            raise ShapeError(f"A volume has three axes, or four with the channels first, not {self.data.shape}.")
        if label_names is not None and (len(self.data.shape) != 3 or self.data.dtype.kind not in "bui"):
            raise ArgumentError(f"Labels are whole numbers on three axes, not {self.data.dtype} {self.data.shape}.")
        self.geometry, self.label_names = _as_geometry(affine), label_names
        self.files: Sequence[Path] = ()  # the files that it was read from

    @property
    def affine(self) -> Array | None:
        """The 4 × 4 matrix from voxel indices to RAS millimetres, or None if the orientation is not known."""
        return self.geometry.affine.copy() if self.geometry.is_anatomical else None

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The distance between voxels along each axis in millimetres, or None if it is not known."""
        return tuple(self.geometry.spacing.tolist()) if self.geometry.has_spacing else None

    @property
    def orientation(self) -> str | None:
        """The side that each axis points to most nearly, as in "RAS", or None if that is not known."""
        return self.geometry.orientation

    @property
    def grid(self) -> tuple[int, ...]:
        """The sizes of the three spatial axes."""
        return tuple(self.data.shape[-3:])

    @property
    def channels(self) -> list[Sliceable]:
        """A list of the channels, each with three axes."""
        return layers(self.data) if len(self.data.shape) == 4 else [self.data]

    def like(self, data: Any, label_names: Mapping[int, str] | None = None) -> Volume:
        """Return a volume of other values on the same grid, with the same geometry."""
        if (other := Volume(data, self.geometry, label_names)).grid != self.grid:
            raise ShapeError(f"The volume's grid is {self.grid}, and the values have the shape {other.data.shape}.")
        return other

    def turned(self, axes: Sequence[int], flipped: Sequence[int] = ()) -> Volume:
        """Return a view with its spatial axes reordered: new axis n is `axes[n]`, reversed if n is in `flipped`."""
        lead = len(self.data.shape) - 3
        data = arranged(self.data, [*range(lead), *(lead + axis for axis in axes)], [lead + n for n in flipped])
        starts = [(self.grid[axis] - 1) * (n in flipped) for n, axis in enumerate(axes)]
        geometry = self.geometry.moved(axes, starts, [-1 if n in flipped else 1 for n in range(3)])
        return Volume(data, geometry, self.label_names)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(read_box(self.data, whole(self.data.shape)), dtype)

    def __repr__(self) -> str:
        return f"<Volume {self.data.dtype} {describe(self.data.shape, self.geometry)}>"


def in_order_of(volume: Volume, axis_names: Sequence[str] | None) -> Volume:
    """Return the volume with its axes in the order of these names, or as it is unless both say which is x, y and z."""
    own, wanted = named_axes(volume.geometry.axis_names), named_axes(axis_names)
    if not own or not wanted or set(own) != set(wanted):
        return volume
    return volume.turned([own.index(letter) for letter in wanted])


def _as_geometry(affine: Any) -> Geometry:
    if affine is None or isinstance(affine, Geometry):
        return affine or Geometry()
    matrix = np.asarray(affine)
    if matrix.shape != (4, 4) or matrix.dtype.kind not in "uif" or not Geometry.of_world(matrix).is_anatomical:
        raise ArgumentError("A volume's affine must be a 4 x 4 matrix that can be inverted.")
    return Geometry.of_world(matrix)


def format_sizes(sizes: Sequence[float]) -> str:
    return " x ".join(str(size) if isinstance(size, int) else f"{size:.4g}" for size in sizes)


def describe(shape: Sequence[int], geometry: Geometry) -> str:
    channels = f"{shape[0]} channels of " if len(shape) == 4 and shape[0] > 1 else ""
    steps = geometry.spacing * (1 if geometry.unit == "mm" else 1e3)
    spacing = f"{format_sizes(steps.tolist())} {geometry.unit}" if geometry.has_spacing else "unknown"
    orientation = geometry.orientation or "unknown"
    return f"{channels}{format_sizes(shape[-3:])} voxels, orientation {orientation}, spacing {spacing}"

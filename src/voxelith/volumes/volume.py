"""The public `Volume`, which pairs an array of voxels with its geometry."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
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
from voxelith.volumes.options import number


class Volume:
    """A 3-D image, with one channel or several, and its place in space. A series has such an image for each time.

    `data` is (i, j, k), (channels, i, j, k) or (time, channels, i, j, k). It may be lazy, and read only as it is
    sliced: `np.asarray` reads it all.

    `affine` takes a voxel's indices to millimetres towards the right, anterior and superior, as nibabel's does.
    `label_names` marks the voxels as labels, and gives the name of each value, or "". `time_step` is the seconds from
    one frame of a series to the next. `channel_names` has a name for each channel, or "".
    """

    def __init__(
        self,
        data: Any,
        affine: Any = None,
        label_names: Mapping[int, str] | None = None,
        *,
        time_step: float | None = None,
        channel_names: Sequence[str] | None = None,
    ) -> None:
        self.data: Sliceable = as_sliceable(data)
        shape = tuple(self.data.shape)
        if len(shape) not in (3, 4, 5) or 0 in shape:
            raise ShapeError(
                "A volume has three axes, four with the channels first, or five with time and then the channels first, "
                f"not {shape}."
            )
        if label_names is not None and self.data.dtype.kind not in "bui":
            raise ArgumentError(f"Labels are whole numbers, not {self.data.dtype}.")
        self.geometry, self.label_names = _as_geometry(affine), label_names
        self.time_step = None if time_step is None else _as_time_step(time_step, shape)
        self.channel_names = None if channel_names is None else _as_channel_names(channel_names, shape)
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
    def is_series(self) -> bool:
        """Whether the volume has an axis of time."""
        return len(self.data.shape) == 5

    @property
    def channels(self) -> list[Sliceable]:
        """A list of the channels, each with three axes. Those of a series have time before these."""
        if self.is_series:
            return layers(arranged(self.data, [1, 0, 2, 3, 4]))
        return layers(self.data) if len(self.data.shape) == 4 else [self.data]

    @property
    def frames(self) -> list[Volume]:
        """A list of a series' time points, as views. A volume that is no series is its own only frame."""
        if not self.is_series:
            return [self]
        count, channels = frames_and_channels(self.data.shape)
        axes = range(1 if channels > 1 else 2, 5)
        views = (arranged(self.data, axes, fixed={0: time}) for time in range(count))
        frames = [Volume(view, self.geometry, self.label_names, channel_names=self.channel_names) for view in views]
        for frame in frames:
            frame.files = self.files
        return frames

    def like(self, data: Any, label_names: Mapping[int, str] | None = None) -> Volume:
        """Return a volume of other values on the same grid, with the same geometry. A series keeps the time step."""
        if (other := Volume(data, self.geometry, label_names)).grid != self.grid:
            raise ShapeError(f"The volume's grid is {self.grid}, and the values have the shape {other.data.shape}.")
        other.time_step = self.time_step if other.is_series else None
        return other

    def turned(self, axes: Sequence[int], flipped: Sequence[int] = ()) -> Volume:
        """Return a view with its spatial axes reordered: new axis n is `axes[n]`, reversed if n is in `flipped`."""
        lead = len(self.data.shape) - 3
        data = arranged(self.data, [*range(lead), *(lead + axis for axis in axes)], [lead + n for n in flipped])
        starts = [(self.grid[axis] - 1) * (n in flipped) for n, axis in enumerate(axes)]
        geometry = self.geometry.moved(axes, starts, [-1 if n in flipped else 1 for n in range(3)])
        return Volume(data, geometry, self.label_names, time_step=self.time_step, channel_names=self.channel_names)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(read_box(self.data, whole(self.data.shape)), dtype)

    def __repr__(self) -> str:
        return f"<Volume {self.data.dtype} {describe(self.data.shape, self.geometry, self.time_step)}>"


def frames_and_channels(shape: Sequence[int]) -> tuple[int, int]:
    """Return how many time points and how many channels a volume of this shape has."""
    frames, channels = (1, 1, *shape[:-3])[-2:]
    return frames, channels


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


def _as_time_step(step: object, shape: tuple[int, ...]) -> float:
    if len(shape) != 5:
        raise ArgumentError(f"time_step is for a series, whose axes are (time, channels, i, j, k), not for {shape}.")
    return float(number("time_step", step, float, "seconds above 0", lambda seconds: 0 < seconds < math.inf))


def _as_channel_names(given: object, shape: tuple[int, ...]) -> Sequence[str]:
    _, count = frames_and_channels(shape)
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else ()
    if len(names) != count or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"channel_names takes a list with a name for each of {count} channel(s), not {given!r}.")
    return names


def format_sizes(sizes: Sequence[float]) -> str:
    return " x ".join(str(size) if isinstance(size, int) else f"{size:.4g}" for size in sizes)


def describe(shape: Sequence[int], geometry: Geometry, time_step: float | None = None) -> str:
    frame_count, channel_count = frames_and_channels(shape)
    frames = f"{frame_count} time point{'s' * (frame_count > 1)} of " if len(shape) == 5 else ""
    channels = f"{channel_count} channels of " if channel_count > 1 else ""
    timing = f", time step {time_step:.4g} s" if time_step else ""
    steps = geometry.spacing * geometry.units_per_millimetre
    spacing = f"{format_sizes(steps.tolist())} {geometry.unit}" if geometry.has_spacing else "unknown"
    orientation = geometry.orientation or "unknown"
    return f"{frames}{channels}{format_sizes(shape[-3:])} voxels, orientation {orientation}, spacing {spacing}{timing}"

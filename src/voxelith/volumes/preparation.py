"""A volume as a network wants it, and the way back for the result.

The order is: NaN, orientation, spacing and size, scale, axes. Axes keep their directions in the world, so an oblique or
sheared grid stays so, and resampling takes one axis at a time. The grid is that of `nibabel.processing.conform`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from voxelith.errors import ShapeError, VolumeError
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, Array, DType, is_float
from voxelith.volumes.arrays.boxes import Box
from voxelith.volumes.arrays.pieces import Mapped
from voxelith.volumes.arrays.resampling import SLACK, Line, Resampled
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.scaling import Scale, scaled
from voxelith.volumes.statistics import Range, value_range
from voxelith.volumes.volume import Volume, describe, format_sizes

_SAME_GRID = 0.01  # voxels, by which a change of spacing must move the last one
_MOST_PIECES = 1024  # that are read only to tell the range
_MOST_GROWTH, _MANY_VOXELS = 1000, 1 << 33


@dataclass(frozen=True)
class Steps:
    """How a volume is prepared for a network. None leaves a step out."""

    nan: float | None = None
    orient: str | None = None
    spacing: tuple[float, ...] | None = None
    size: tuple[int, ...] | None = None
    interpolation: str | None = None
    fill: float | None = None
    scale: str | None = None
    axes: str | None = None


class Preparation:
    """Making one reads no voxel. `shape` is that of the prepared volume."""

    def __init__(self, source: Volume, steps: Steps) -> None:
        self.source, self._steps = source, steps
        if steps.orient and not source.geometry.is_anatomical:
            raise VolumeError(
                f"The volume does not say how it is oriented, so it cannot be turned to {steps.orient}. --input-orient "
                "says how it is, as does an affine for vx.Volume, and --orient none leaves it as it is."
            )
        if steps.spacing and not source.geometry.has_spacing:
            raise VolumeError(
                f"The volume has no spacing, so it cannot be resampled to {format_sizes(steps.spacing)} mm. "
                "--input-spacing gives it one, as does an affine for vx.Volume, and --spacing none leaves it as it is."
            )
        self._turn = source.geometry.turn_to(steps.orient) if steps.orient else ([0, 1, 2], [])
        self._turned = source.turned(*self._turn)
        self._lines = _lines(self._turned, steps)
        self._axes = ["ijk".index(letter) for letter in steps.axes or "ijk"]
        self.grid = tuple(self._lines[axis].size for axis in self._axes)
        self.shape = (*source.data.shape[:-3], *self.grid)
        if math.prod(self.grid) > max(_MOST_GROWTH * math.prod(source.grid), _MANY_VOXELS):
            raise VolumeError(
                f"The volume has {describe(source.grid, source.geometry)}, and would become {format_sizes(self.grid)}. "
                "If its spacing is wrong, --input-spacing corrects it."
            )
        self.resamples = any((line.size, line.start, line.step) != (size, 0, 1) for line, size in self._axes_in_turn())

    @property
    def moves_voxels(self) -> bool:
        return self.resamples or self._turn != ([0, 1, 2], []) or self._axes != [0, 1, 2]

    @property
    def crops(self) -> bool:
        """Whether some of the source's voxels lie beyond the prepared ones."""
        for line, size in self._axes_in_turn() if self._steps.size else ():
            first, last = line.inverse(size, 0).places(range(size))[[0, -1]]
            if first < -0.5 - SLACK or last > line.size - 0.5 + SLACK:
                return True
        return False

    def _axes_in_turn(self) -> Iterator[tuple[Line, int]]:
        """Yield each axis's new cells, and its size before."""
        return zip(self._lines, self._turned.grid, strict=True)

    def unscaled(self, dtype: DType = FLOAT32) -> Volume:
        """Return the volume after the steps that come before scaling, as views that read nothing yet."""
        steps, volume = self._steps, self._turned
        if steps.nan is not None and is_float(volume.data.dtype):
            volume = volume.like(Mapped(volume.data, partial(_finite, steps.nan), volume.data.dtype))
        if not self.resamples:
            return volume
        fill = steps.fill or 0
        is_copy = steps.interpolation == "nearest" or all(line.is_shift for line in self._lines)
        with np.errstate(all="ignore"):
            keeps_dtype = is_copy and np.array(fill).astype(volume.data.dtype) == fill
        own = volume.data.dtype if keeps_dtype else FLOAT64 if steps.scale or dtype == FLOAT64 else FLOAT32
        lines = dict(enumerate(self._lines, len(self.shape) - 3))
        data = Resampled(volume.data, lines, steps.interpolation or "linear", fill, own)
        starts, strides = [line.start for line in self._lines], [line.step for line in self._lines]
        return Volume(data, volume.geometry.moved([0, 1, 2], starts, strides))

    def in_network_order(self, volume: Volume) -> Volume:
        """Apply the last step, which orders the axes as the network takes them."""
        return volume.turned(self._axes)

    def run(self, room: MemoryOrScratch, dtype: DType = FLOAT32) -> Prepared:
        """Prepare the volume. Values that this computes have the dtype, or float32 if that is narrower."""
        steps, volume, ranges = self._steps, self.unscaled(dtype), None
        dtype = FLOAT64 if dtype == FLOAT64 else FLOAT32
        if self.resamples:
            volume = Volume(room.computed(volume.data), volume.geometry)
        if steps.scale:
            data, ranges = scaled(volume.data, volume.channels, Scale.parse(steps.scale), dtype)
            volume = volume.like(data)
        return Prepared(self.in_network_order(volume), self, ranges)

    def restore(self, result: Any, label_names: Mapping[int, str] | None = None) -> Volume:
        """Whole numbers come from the nearest voxel, and others are interpolated linearly. What was cropped is 0."""
        if (volume := Volume(result)).grid != self.grid:
            raise ShapeError(f"The prepared volume's grid is {self.grid}, and the result has {volume.data.shape}.")
        volume = volume.turned(np.argsort(self._axes).tolist())
        if self.resamples:
            margin, data = 0.5 if self._steps.size else math.inf, volume.data
            inverses = (line.inverse(size, margin) for line, size in self._axes_in_turn())
            lines = dict(enumerate(inverses, len(data.shape) - 3))
            volume = Volume(Resampled(data, lines, "linear" if is_float(data.dtype) else "nearest", 0, data.dtype))
        axes, flipped = self._turn
        return self.source.like(volume.turned(np.argsort(axes).tolist(), [axes[n] for n in flipped]).data, label_names)


def _lines(volume: Volume, steps: Steps) -> list[Line]:
    """Return the new grid's axes, such that the middle voxels of both grids coincide.

    Without a size nothing is padding, so the edges are repeated.
    """
    lines = []
    for axis, (size, own) in enumerate(zip(volume.grid, volume.geometry.spacing.tolist(), strict=True)):
        step = steps.spacing[axis] / own if steps.spacing else 1
        step = 1 if abs(step - 1) * size < _SAME_GRID else step
        new = steps.size[axis] if steps.size else max(math.floor(size / step + 0.5 + SLACK), 1)
        lines.append(Line(new, (size - 1) // 2 - (new - 1) // 2 * step, step, 0 if steps.size else math.inf))
    return lines


def _finite(value: float, piece: Array, _: Box) -> Array:
    return np.where(np.isfinite(piece), piece, piece.dtype.type(value))


class Prepared(Volume):
    """What a network is fed."""

    def __init__(self, volume: Volume, preparation: Preparation, ranges: list[Range] | None) -> None:
        super().__init__(volume.data, volume.geometry)
        self._preparation, self._ranges = preparation, ranges

    def restore(self, result: Any, label_names: Mapping[int, str] | None = None) -> Volume:
        """Labels or values on this grid, brought back to the grid of the volume that it was prepared from."""
        if isinstance(result, Volume):
            result, label_names = result.data, label_names or result.label_names
        return self._preparation.restore(result, label_names)

    @property
    def ranges(self) -> list[Range]:
        """The range of each channel. For a very large volume that was not scaled, it comes from a sample."""
        self._ranges = self._ranges or [value_range(channel, _MOST_PIECES) for channel in self.channels]
        return self._ranges

    def __str__(self) -> str:
        values = ", ".join(f"{'about ' * each.is_sampled}{each.low:.4g} to {each.high:.4g}" for each in self.ranges)
        not_finite = sum(each.not_finite for each in self.ranges)
        notes = f" and {not_finite:,} NaN or infinite" * bool(not_finite) + ", cropped" * self._preparation.crops
        return f"{describe(self.data.shape, self.geometry)}, values {values}{notes}"

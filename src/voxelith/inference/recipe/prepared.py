"""A volume that has been through a recipe's steps, and the way back for the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from voxelith.errors import ShapeError
from voxelith.inference.recipe.step import Applied, Context, Step
from voxelith.shapes.dtypes import is_float
from voxelith.volumes.arrays.pieces import Sliceable
from voxelith.volumes.arrays.resampling import Line, Resampled
from voxelith.volumes.joining import on_grid_of, sampled_on_grid_of
from voxelith.volumes.statistics import Range, value_range
from voxelith.volumes.volume import Volume, describe

# Brings values onto the grid that some lines describe, in place of the usual interpolation.
Interpolating: TypeAlias = Callable[[Sliceable, Sequence[Line]], Sliceable]

_MOST_PIECES = 1024  # that are read only to tell the range


class Prepared(Volume):
    """What a network is fed."""

    def __init__(self, source: Volume, steps: Sequence[Step], context: Context) -> None:
        self._source, self._threads, self._steps = source, context.threads, list[Applied]()
        volume = source
        for step in steps:
            self._steps.append(applied := step.apply(volume, context))
            volume = applied.volume
        super().__init__(volume.data, volume.geometry)
        known = source._ranges if isinstance(source, Prepared) else None
        self._ranges: list[Range] | None = next((each.ranges for each in self._steps if each.ranges), known)

    def restore(self, result: Any, label_names: Mapping[int, str] | None = None) -> Volume:
        """Labels or values on this grid, brought back to the grid of the volume that it was prepared from.

        Whole numbers come from the nearest voxel, and others are interpolated linearly. What was cropped is 0.
        """
        if isinstance(result, Volume):
            result, label_names = result.data, label_names or result.label_names
        if (volume := Volume(result)).grid != self.grid:
            raise ShapeError(f"The prepared volume's grid is {self.grid}, and the result has {volume.data.shape}.")
        return self._source.like(self._back(volume).data, label_names)

    def labels_from(self, labels: Any) -> Volume:
        """Bring labels from the original scan's grid onto this one, as training needs them.

        Each voxel takes the nearest label, and padding is 0.
        """
        given = labels if isinstance(labels, Volume) else self._source.like(labels)
        given = self._source.like(on_grid_of(self._source, given, "the scan", "its labels").data)
        change = np.linalg.solve(given.geometry.affine, self.geometry.affine)[:3, :3]
        axes = np.abs(change).argmax(0).tolist()
        turned = given.turned(axes, [new for new, old in enumerate(axes) if change[old, new] < 0])
        return self.like(sampled_on_grid_of(self, turned, margin=0.5).data, getattr(labels, "label_names", None))

    def _back(self, result: Volume, interpolating: Interpolating | None = None) -> Volume:
        """Undo the steps for a result on this grid. Only the voxels of what this returns count, not its geometry."""
        for step in reversed(self._steps):
            data, lines = result.data, step.lines_back
            if step.undo:
                result = step.undo(result)
            elif interpolating and _interpolates(step):
                result = Volume(interpolating(data, lines))
            elif lines:
                kind = "linear" if is_float(data.dtype) else "nearest"
                result = Volume(Resampled(data, lines, kind, 0, data.dtype, self._threads))
        return result

    def _back_on_own_grid(self, result: Volume) -> Volume:
        """Undo the steps that apply to any grid, for a result that lies on one of its own and has that geometry."""
        for step in reversed(self._steps):
            result = step.undo(result) if step.undo else result
        return Volume(result.data, replace(result.geometry, axis_names=self._source.geometry.axis_names))

    def _seen(self) -> Sliceable | None:
        """Return an array on the source's grid that is 0 where the network sees nothing, or None if it sees all."""
        return self._back(Volume(np.broadcast_to(np.uint8(1), self.grid))).data if self._crops else None

    @property
    def _has_way_back(self) -> bool:
        return any(step.undo or step.lines_back for step in self._steps)

    @property
    def _interpolates(self) -> bool:
        return any(map(_interpolates, self._steps))

    @property
    def _crops(self) -> bool:
        """Whether some of the source's voxels lie beyond the prepared ones."""
        axes = (
            (line, size) for step in self._steps for line, size in zip(step.lines_back, step.volume.grid, strict=False)
        )
        return any(line.is_outside(line.places(range(line.size))[[0, -1]], size).any() for line, size in axes)

    @property
    def ranges(self) -> list[Range]:
        """The range of each channel. For a very large volume that was not scaled, it comes from a sample."""
        self._ranges = self._ranges or [value_range(each, _MOST_PIECES, self._threads) for each in self.channels]
        return self._ranges

    def __str__(self) -> str:
        values = ", ".join(f"{'about ' * each.is_sampled}{each.low:.4g} to {each.high:.4g}" for each in self.ranges)
        not_finite = sum(each.not_finite for each in self.ranges)
        notes = f" and {not_finite:,} NaN or infinite" * bool(not_finite) + ", cropped" * self._crops
        return f"{describe(self.data.shape, self.geometry)}, values {values}{notes}"


def _interpolates(step: Applied) -> bool:
    return not all(line.is_shift for line in step.lines_back)

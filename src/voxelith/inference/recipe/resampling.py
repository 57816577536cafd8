"""The step that gives a volume another spacing or size.

Axes keep their directions in the world, so an oblique or sheared grid stays so, and resampling takes one axis at a
time. The grid is that of `nibabel.processing.conform`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxelith.errors import VolumeError
from voxelith.inference.recipe.step import Applied, Context, Step
from voxelith.inference.recipe.turning import ChooseSlices
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, DType
from voxelith.volumes.arrays.resampling import SLACK, Line, Resampled
from voxelith.volumes.volume import Volume, describe, format_sizes

_SAME_GRID = 0.01  # voxels, by which a change of spacing must move the last one
_MOST_GROWTH, _MANY_VOXELS = 1000, 1 << 33


@dataclass(frozen=True)
class Resample(Step):
    """Resamples to a spacing, and pads or crops to a size. If scaling follows, values must stay `unrounded` for it.

    For a 2-D network, two numbers or three equal ones apply within each slice. The slice axis stays as it is, since
    a new slice would be a blend of its neighbours, or blank.
    """

    spacing: tuple[float, ...] | None
    size: tuple[int, ...] | None
    interpolation: str = "linear"
    fill: float = 0
    unrounded: bool = False
    slices: ChooseSlices | None = None

    def apply(self, volume: Volume, context: Context) -> Applied:
        if self.spacing and not volume.geometry.has_spacing:
            raise no_spacing_error(self.spacing)
        lines = self._lines(volume, context.found[self.slices] if self.slices else None)
        check_plausible(volume, grid := [line.size for line in lines])
        starts, steps = [line.start for line in lines], [line.step for line in lines]
        if (tuple(grid), starts, steps) == (volume.grid, [0, 0, 0], [1, 1, 1]):
            return Applied(volume)
        dtype = self._dtype(volume.data.dtype, all(line.is_shift for line in lines), context)
        data = context.computed(Resampled(volume.data, lines, self.interpolation, self.fill, dtype, context.threads))
        back = [line.inverse(n, line.margin + 0.5) for line, n in zip(lines, volume.grid, strict=True)]
        return Applied(Volume(data, volume.geometry.moved([0, 1, 2], starts, steps)), lines_back=back)

    def _lines(self, volume: Volume, slice_axis: int | None) -> list[Line]:
        """Return the new grid's axes, such that the middle voxels of both grids coincide.

        Without a size nothing is padding, so the edges are repeated.
        """
        lines, (spacings, sizes) = [], (by_axis(numbers, slice_axis) for numbers in (self.spacing, self.size))
        for axis, (size, own) in enumerate(zip(volume.grid, volume.geometry.spacing.tolist(), strict=True)):
            step = (spacings[axis] or own) / own
            step = 1 if abs(step - 1) * size < _SAME_GRID else step
            new = sizes[axis] or max(math.floor(size / step + 0.5 + SLACK), 1)
            lines.append(Line(new, (size - 1) // 2 - (new - 1) // 2 * step, step, 0 if sizes[axis] else math.inf))
        return lines

    def _dtype(self, own: DType, only_shifts: bool, context: Context) -> DType:
        with np.errstate(all="ignore"):
            if (only_shifts or self.interpolation == "nearest") and np.array(self.fill).astype(own) == self.fill:
                return own
        return FLOAT64 if self.unrounded or context.dtype == FLOAT64 else FLOAT32


def no_spacing_error(wanted: Sequence[float]) -> VolumeError:
    return VolumeError(
        f"The volume has no spacing, so it cannot be resampled to {format_sizes(wanted)} mm. "
        "--input-spacing gives it one, as does an affine for vx.Volume, and --spacing none leaves it as it is."
    )


def check_plausible(volume: Volume, grid: Sequence[int]) -> None:
    if not 0 < math.prod(grid) <= max(_MOST_GROWTH * math.prod(volume.grid), _MANY_VOXELS):
        raise VolumeError(
            f"The volume has {describe(volume.grid, volume.geometry)}, and would become {format_sizes(grid)}. "
            "If its spacing is wrong, --input-spacing corrects it."
        )


def by_axis(numbers: tuple[Any, ...] | None, slice_axis: int | None) -> list[Any]:
    """Return a number for each axis, or None for an axis that stays as it is."""
    if numbers is None:
        return [None] * 3
    if slice_axis is None or (len(numbers) == 3 and len(set(numbers)) > 1):
        return list(numbers)
    return [*numbers[:slice_axis], None, *numbers[slice_axis:2]]

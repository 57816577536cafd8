"""The steps in which nnU-Net differs: how it sees a file's axes and spacing, how it resamples, and its cascade."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from voxelith.errors import ArgumentError, VolumeError, VolumeWarning
from voxelith.inference.recipe.cropping import Mask, enclosed_nonzero
from voxelith.inference.recipe.intensities import ReplaceNan, Rescale
from voxelith.inference.recipe.resampling import by_axis, check_plausible, no_spacing_error
from voxelith.inference.recipe.step import Applied, Context, Step
from voxelith.inference.recipe.turning import ChooseSlices, Orient, spatial_letters, turned
from voxelith.shapes.dtypes import FLOAT32, Array, DType
from voxelith.volumes.arrays.boxes import Box, slices
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, piece_bytes, pieces, read_box
from voxelith.volumes.arrays.resampling import Resampled, Stretched
from voxelith.volumes.arrays.views import Stacked
from voxelith.volumes.arrays.voting import Voted
from voxelith.volumes.options import parse_spacing
from voxelith.volumes.volume import Volume, format_sizes

_MOST_ANISOTROPY = 3  # the coarsest spacing over the finest, beyond which slices are resampled one by one


@dataclass(frozen=True)
class ReadAsNnunet(Step):
    """Turns the axes to (x, y, z) or to an orientation, and finds their spacing, or None, for `Resize` to look up.

    nnU-Net rounds each new size, so the spacing must be its own to the last bit. It `reads_tiff` if it was trained on
    TIFF files, whose own spacing it then ignores.
    """

    orientation: str | None
    reads_tiff: bool

    def apply(self, volume: Volume, context: Context) -> Applied:
        if self.orientation:
            applied, (axes, _) = (
                Orient(self.orientation).apply(volume, context),
                volume.geometry.turn_to(self.orientation),
            )
        else:
            applied = turned(volume, axes := [self._letters(volume).index(letter) for letter in "xyz"])
        if self not in context.found:
            spacing = self._spacing(volume, context)
            context.found[self] = spacing and [spacing[axis] for axis in axes]
        return applied

    def _letters(self, volume: Volume) -> str:
        """Return which axis is x, y and z.

        A scan that was written as a stack has the names z, y and x for its i, j and k. Its orientation gives that away.
        """
        letters, sides = spatial_letters(volume), volume.orientation
        is_misnamed = sides and letters == "zyx" and not (sides[0] in "SI" and sides[2] in "LR")
        return "xyz" if is_misnamed and not (self.reads_tiff and _is_tiff(volume)) else letters

    def _spacing(self, volume: Volume, context: Context) -> Sequence[float] | None:
        if context.is_spacing_given:
            return volume.spacing
        if self.reads_tiff and (_is_tiff(volume) or not volume.spacing):
            beside = _spacing_beside(volume.files[0]) if _is_tiff(volume) else (1, 1, 1)
            return [beside["zyx".index(letter)] for letter in self._letters(volume)]
        if not volume.spacing or (stated := volume.geometry.stated_spacing) is None:
            return volume.spacing
        if not np.allclose(stated, volume.spacing, rtol=1e-3, atol=0):
            warnings.warn(
                f"The header's pixdim is {format_sizes(stated)} mm, but its affine has {format_sizes(volume.spacing)} "
                "mm. nnU-Net goes by the first, and so does this run. --input-spacing gives another.",
                VolumeWarning,
                stacklevel=2,
            )
        return stated


def _is_tiff(volume: Volume) -> bool:
    return bool(volume.files) and volume.files[0].suffix.lower() in (".tif", ".tiff")


def _spacing_beside(tiff: Path) -> tuple[float, ...]:
    """Return the spacing in CASE.json for CASE_0000.tif, along z, y and x. Without that file it is 1."""
    if not (path := tiff.with_name(re.sub(r"_\d{4}$", "", tiff.stem) + ".json")).exists():
        return (1, 1, 1)
    try:
        return parse_spacing("spacing", json.loads(path.read_bytes())["spacing"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError, ArgumentError) as error:
        raise VolumeError(
            f'{str(path)!r} must give the spacing, as {{"spacing": [2, 0.5, 0.5]}} does: {error}'
        ) from error


@dataclass(frozen=True)
class Resize(Step):
    """Resamples to about a spacing: to the nearest whole size, with the volume's edges kept where they are.

    Along a coarse axis, the nearest slice is taken. A spline's overshoot is clipped to the range of what it was fitted
    to, which is a slice there, and otherwise the channel. For labels, the interpolation is "voted".
    """

    spacing: tuple[float, ...]
    interpolation: str
    coarse_axis: str
    reading: ReadAsNnunet
    slices: ChooseSlices | None

    def apply(self, volume: Volume, context: Context) -> Applied:
        if (own := context.found[self.reading]) is None:
            raise no_spacing_error(self.spacing)
        given = by_axis(self.spacing, context.found[self.slices] if self.slices else None)
        wanted = [new or old for new, old in zip(given, own, strict=True)]
        grid = tuple(round(old / new * size) for old, new, size in zip(own, wanted, volume.grid, strict=True))
        check_plausible(volume, grid)
        if grid == volume.grid:
            return Applied(volume)
        coarse = self._coarse(own, wanted)
        lines = _lines(volume.grid, grid, range(3) if self.interpolation == "nearest" else coarse)
        data: Sliceable
        if self.interpolation == "voted":
            data = Voted(volume.data, lines)
        else:
            data = Resampled(volume.data, lines, self.interpolation, 0, FLOAT32, context.threads)
        if self.interpolation == "cubic" and not context.note(piece_bytes(volume.data)):
            data = _clipped(data, volume.data, lines, coarse)
        geometry = volume.geometry.moved([0, 1, 2], [line.start for line in lines], [line.step for line in lines])
        back = _lines(grid, volume.grid, self._coarse(wanted, own))
        return Applied(Volume(context.computed(data), geometry), lines_back=back)

    def _coarse(self, old: Sequence[float], new: Sequence[float]) -> list[int]:
        """Return the coarse axis, if any. The old spacing is tested first, so the way back may have another."""
        uneven = [spacing for spacing in (old, new) if max(spacing) / min(spacing) > _MOST_ANISOTROPY]
        for spacing in {"auto": uneven, "always": [old], "never": []}[self.coarse_axis][:1]:
            if len(axes := [axis for axis in range(3) if spacing[axis] == max(spacing)]) == 1:
                return axes
        return []


def _lines(old: Sequence[int], new: Sequence[int], nearest: Sequence[int]) -> list[Stretched]:
    return [Stretched.between(old[axis], new[axis], axis in nearest) for axis in range(3)]


def _clipped(resized: Sliceable, source: Sliceable, lines: Sequence[Stretched], coarse: Sequence[int]) -> Sliceable:
    lead = len(source.shape) - 3
    within = tuple(lead + axis for axis in range(3) if axis not in coarse)

    shape = [1 if axis in within else size for axis, size in enumerate(source.shape)]
    lows, highs = np.full(shape, np.inf, FLOAT32), np.full(shape, -np.inf, FLOAT32)
    for box, piece in pieces(source):
        for ends, extreme in ((lows, np.fmin), (highs, np.fmax)):
            ends[_own_part(ends, box)] = extreme(
                ends[_own_part(ends, box)], extreme.reduce(piece, within, keepdims=True)
            )
    for axis in coarse:
        taken = lines[axis].places(range(lines[axis].size)).astype(np.intp)
        lows, highs = lows.take(taken, lead + axis), highs.take(taken, lead + axis)
    return Mapped(resized, partial(_clip, lows, highs), FLOAT32)


def _clip(lows: Array, highs: Array, piece: Array, box: Box) -> Array:
    return np.clip(piece, lows[_own_part(lows, box)], highs[_own_part(highs, box)], out=piece)


def _own_part(ends: Array, box: Box) -> tuple[slice, ...]:
    return tuple(cells if size > 1 else slice(1) for size, cells in zip(ends.shape, slices(box), strict=True))


@dataclass(frozen=True, eq=False)
class AppendLabels(Step):
    """Appends a channel for each of so many labels, which an earlier stage has given the `scan`, but for background.

    The labels first take the `steps` that the scan has taken. Background outside the scan's nonzero region is a label
    of its own meanwhile, as in nnU-Net, which changes a few votes.
    """

    scan: Volume
    labels: Sliceable
    count: int
    steps: Sequence[Step]

    def apply(self, volume: Volume, context: Context) -> Applied:
        scan = self.scan
        for masking in (step for step in self.steps if isinstance(step, Mask | ReplaceNan)):
            scan = masking.apply(scan, context).volume
        inside, dtype = enclosed_nonzero(scan, context), np.min_scalar_type(self.count + 1)
        labels = self.scan.like(view := Mapped(self.labels, partial(_with_outside, inside, dtype), dtype))
        view.working_bytes += piece_bytes(inside) + piece_bytes(view)
        for step in (step for step in self.steps if not isinstance(step, ReplaceNan | Rescale)):
            for_labels = replace(step, interpolation="voted") if isinstance(step, Resize) else step
            labels = for_labels.apply(labels, context).volume
        indicators = [
            Mapped(labels.data, partial(_is_label, value + 1), np.bool_) for value in range(1, self.count + 1)
        ]
        return Applied(volume.like(Stacked([*volume.channels, *indicators])))


def _with_outside(inside: Sliceable, dtype: DType, piece: Array, box: Box) -> Array:
    """Return each label plus 1, and 0 for background that is not `inside`."""
    return piece.astype(dtype) + ((piece != 0) | (read_box(inside, box) != 0))


def _is_label(value: int, piece: Array, _: Box) -> Array:
    return piece == value

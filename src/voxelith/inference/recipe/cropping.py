"""The steps that keep the network's work to a part of the volume."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from voxelith.inference.recipe.step import Applied, Context, Step
from voxelith.shapes.dtypes import Array, is_float
from voxelith.volumes.arrays.boxes import Box, shape_of, slices, whole
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, piece_bytes, pieces, read_box, size_in_bytes
from voxelith.volumes.arrays.resampling import Line
from voxelith.volumes.arrays.views import cropped
from voxelith.volumes.volume import Volume


@dataclass(frozen=True, eq=False)
class Mask(Step):
    """Gives a volume the value `outside` where a mask on its grid is 0 or NaN."""

    mask: Sliceable
    outside: int = 0

    def apply(self, volume: Volume, context: Context) -> Applied:
        view = Mapped(volume.data, self._masked, volume.data.dtype)
        view.sources = [volume.data, self.mask]
        view.working_bytes += piece_bytes(self.mask) + piece_bytes(view) // 2
        return Applied(volume.like(view, volume.label_names))

    def _masked(self, piece: Array, box: Box) -> Array:
        values, kept = read_box(self.mask, box[-3:]), np.full_like(piece, self.outside)
        np.copyto(kept, piece, where=(values != 0) & ~np.isnan(values) if is_float(values.dtype) else values != 0)
        return kept


@dataclass(frozen=True, eq=False)
class BackgroundOutside(Step):
    """Gives the first of several channels, the background's probability, the value 1 where a mask is 0."""

    mask: Sliceable

    def apply(self, volume: Volume, context: Context) -> Applied:
        view = Mapped(volume.data, self._certain, volume.data.dtype)
        view.working_bytes += piece_bytes(self.mask) + piece_bytes(view) // 2
        return Applied(volume.like(view))

    def _certain(self, piece: Array, box: Box) -> Array:
        if 0 in box[0]:
            piece = piece.copy("K")
            piece[0][read_box(self.mask, box[1:]) == 0] = 1
        return piece


@dataclass(frozen=True)
class CropToNonzero(Step):
    """Keeps the smallest box that holds every voxel at which any channel is not 0. A blank volume stays whole."""

    def apply(self, volume: Volume, context: Context) -> Applied:
        context.note(piece_bytes(volume.data))
        if self not in context.found:  # The grid depends on the box, so an outline needs it too.
            context.found[self] = _nonzero_box(volume)
        if shape_of(box := context.found[self]) == volume.grid:
            return Applied(volume)
        starts, data = [cells.start for cells in box], cropped(volume.data, whole(volume.data.shape[:-3]) + box)
        back = [Line(size, -start, 1, 0) for size, start in zip(volume.grid, starts, strict=True)]
        return Applied(Volume(data, volume.geometry.moved([0, 1, 2], starts, [1, 1, 1])), lines_back=back)


def enclosed_nonzero(volume: Volume, context: Context) -> Sliceable:
    """Return 1 where any channel is not 0, and in the holes that those voxels enclose; and 0 elsewhere."""
    from voxelith.volumes import components  # Its library is slow to import.

    first, *others = volume.channels
    mask = Mapped(first, partial(_is_nonzero, others), np.uint8)
    mask.working_bytes += piece_bytes(volume.data) + piece_bytes(mask)
    working = piece_bytes(mask) + components.cleaning_bytes(mask.shape, mask.dtype)
    if 1 in volume.grid or context.note(working, size_in_bytes(mask)):  # A single slice encloses nothing.
        return mask
    return components.filled_holes(mask, 0, context.room)


def _is_nonzero(others: Sequence[Sliceable], piece: Array, box: Box) -> Array:
    return reduce(np.logical_or, (read_box(other, box) != 0 for other in others), piece != 0).view(np.uint8)


def _nonzero_box(volume: Volume) -> Box:
    used = [np.zeros(size, bool) for size in volume.grid]
    for box, piece in pieces(volume.data):
        is_nonzero = (piece != 0).any(0) if piece.ndim > 3 else piece != 0
        for axis, cells in enumerate(slices(box[-3:])):
            used[axis][cells] |= is_nonzero.any(tuple({0, 1, 2} - {axis}))
    return tuple(range(int(along.argmax()), len(along) - int(along[::-1].argmax())) for along in used)

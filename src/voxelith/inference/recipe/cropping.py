"""The steps that keep the network's work to a part of the volume."""

from dataclasses import dataclass

import numpy as np

from voxelith.inference.recipe.step import Applied, Context, Step
from voxelith.shapes.dtypes import Array, is_float
from voxelith.volumes.arrays.boxes import Box, shape_of, slices, whole
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, piece_bytes, pieces, read_box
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


def _nonzero_box(volume: Volume) -> Box:
    used = [np.zeros(size, bool) for size in volume.grid]
    for box, piece in pieces(volume.data):
        is_nonzero = (piece != 0).any(0) if piece.ndim > 3 else piece != 0
        for axis, cells in enumerate(slices(box[-3:])):
            used[axis][cells] |= is_nonzero.any(tuple({0, 1, 2} - {axis}))
    return tuple(range(int(along.argmax()), len(along) - int(along[::-1].argmax())) for along in used)

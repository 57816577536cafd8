"""Labels on another grid, where the corners of each point's cell vote with their weights in a linear interpolation."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Box, cut, shape_of, slices
from voxelith.volumes.arrays.pieces import PIECE_ELEMENTS, Sliceable, View, fill_block, read_box
from voxelith.volumes.arrays.resampling import Line

_BLOCK_VOXELS, _BYTES_PER_VOXEL = PIECE_ELEMENTS // 8, 256
_TIE = 1e-12  # Votes that differ by less are equal but for rounding.


class Voted(View):
    """It equals the arg-max of each label's interpolated indicator. A tie goes to the nearest voxel, or else down."""

    def __init__(self, labels: Sliceable, lines: Sequence[Line]) -> None:
        super().__init__([labels], [line.size for line in lines], labels.dtype)
        self._lines, voxels = lines, int(_BLOCK_VOXELS / math.prod(max(line.step, 1) for line in lines))
        self.chunks = fill_block(self.shape, [8] * 3, self.order, voxels)
        self.working_bytes += _BYTES_PER_VOXEL * min(_BLOCK_VOXELS, math.prod(self.shape))

    def read(self, box: Box) -> Array:
        labels = np.empty(shape_of(box), self.dtype)
        for block in cut(box, self.chunks):
            labels[slices(block, box)] = self._block(block)
        return labels

    def _block(self, box: Box) -> Array:
        (source,) = self.sources
        axes = zip(self._lines, box, source.shape, strict=True)
        places = [np.clip(line.places(cells), 0, size - 1) for line, cells, size in axes]
        hull = tuple(range(math.floor(along[0]), math.ceil(along[-1]) + 1) for along in places)
        places, piece = [along - cells.start for along, cells in zip(places, hull, strict=True)], read_box(source, hull)

        def at(indices: Sequence[Array]) -> Array:
            first, second, third = (along.astype(np.intp) for along in indices)
            return piece.take(first, 0).take(second, 1).take(third, 2)

        labels = at([along + 0.5 for along in places])
        corners = np.stack([at(corner) for corner in product(*((np.floor(x), np.ceil(x)) for x in places))])
        is_mixed = (corners != labels).any(0)
        shares = [(along % 1)[index] for along, index in zip(places, is_mixed.nonzero(), strict=True)]
        weights = np.stack([math.prod(corner) for corner in product(*((1 - share, share) for share in shares))])
        voters, nearest = corners[:, is_mixed], labels[is_mixed]
        votes = np.stack([(weights * (voters == label)).sum(0) for label in voters])
        leads = votes >= votes.max(0) - _TIE
        lowest = np.where(leads, voters, voters.max(0)).min(0)
        labels[is_mixed] = np.where((leads & (voters == nearest)).any(0), nearest, lowest)
        return labels

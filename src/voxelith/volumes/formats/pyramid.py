"""Computes the coarser levels of a pyramid, with which a viewer shows a large image without reading all of it.

Each level halves some spatial axes of the one before. An image's voxel is the mean of those that it covers, and lies
between them. A label is that of the first, and lies where that does: a mean of labels would be some other label.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Box, cut, shape_of, slices, whole
from voxelith.volumes.arrays.pieces import read_piece
from voxelith.volumes.geometry import Geometry
from voxelith.volumes.volume import Volume

_LONGEST_LAST_AXIS = 256  # The last level has no axis longer than this.
_SHORT_AXIS = 32  # An axis of this length or less is not halved.
_MUCH_COARSER = 1.5  # An axis waits while its spacing is this many times that of the finest long one.


class Level(NamedTuple):
    """A level of a pyramid. `factors` has 2 for each axis of the level before that it halves, and otherwise 1."""

    shape: tuple[int, ...]
    geometry: Geometry
    factors: tuple[int, ...]


def coarser_levels(volume: Volume) -> Iterator[Level]:
    """Yield the levels after the volume's own. A small volume has none."""
    shape, geometry = tuple(volume.data.shape), volume.geometry
    while max(grid := shape[-3:]) > _LONGEST_LAST_AXIS:
        axes = list(zip(grid, geometry.spacing.tolist(), strict=True))
        finest = min(step for size, step in axes if size > _LONGEST_LAST_AXIS)
        steps = [2 if size > _SHORT_AXIS and step < _MUCH_COARSER * finest else 1 for size, step in axes]
        starts = [(step - 1) / 2 if volume.label_names is None else 0 for step in steps]
        factors = (*[1] * (len(shape) - 3), *steps)
        shape, geometry = shape_of(_covering(whole(shape), factors)), geometry.moved([0, 1, 2], starts, steps)
        yield Level(shape, geometry, factors)


def fill_level(finer: Any, coarser: Any, factors: Sequence[int], are_labels: bool) -> None:
    """Compute one chunked array from the level before it. Only about a chunk of each is in memory at a time."""
    block = [size + size % factor for size, factor in zip(finer.chunks, factors, strict=True)]  # No pair is split.
    for box in cut(whole(coarser.shape), coarser.chunks):
        sides = zip(box, factors, finer.shape, strict=True)
        covered = tuple(range(cells.start * factor, min(cells.stop * factor, size)) for cells, factor, size in sides)
        chunk = np.empty(shape_of(box), coarser.dtype)
        for part in cut(covered, block):
            chunk[slices(_covering(part, factors), box)] = _halved(read_piece(finer, part), factors, are_labels)
        coarser[slices(box)] = chunk


def _covering(box: Box, factors: Sequence[int]) -> Box:
    """Return the voxels of the next level that cover a box."""
    return tuple(range(cells.start // n, -(-cells.stop // n)) for cells, n in zip(box, factors, strict=True))


def _halved(piece: Array, factors: Sequence[int], are_labels: bool) -> Array:
    if are_labels:
        return piece[tuple(slice(None, None, factor) for factor in factors)]
    is_whole = piece.dtype.kind in "bui"
    for axis in np.flatnonzero(np.equal(factors, 2)).tolist():
        piece = np.moveaxis(_means_of_pairs(np.moveaxis(piece, axis, 0)), 0, axis)
    return np.rint(piece, out=piece) if is_whole else piece


def _means_of_pairs(values: Array) -> Array:
    """Average along the first axis. The last of an odd number of values stays as it is."""
    means = values[::2].astype(np.result_type(values.dtype, np.float32))
    paired = means[: len(values) // 2]
    with np.errstate(invalid="ignore"):  # Infinities of both signs give NaN.
        paired /= 2  # Halving first keeps a sum from overflowing.
        paired += np.divide(values[1::2], 2, dtype=means.dtype)
    return means

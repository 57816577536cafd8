"""Cleans up labels: keeps each one's largest component, or fills its holes.

Both work on a copy, one slab at a time, so a volume need not fit in memory. Importing this module imports SciPy.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from voxelith.volumes import connectivity
from voxelith.volumes.arrays.boxes import Box, whole
from voxelith.volumes.arrays.pieces import PIECE_ELEMENTS, Sliceable, axis_order, copy_pieces, read_box, write_box
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.connectivity import Numbers, Runs, Sweep, slabs, sweep_bytes

_HELD_BYTES = 32 << 20  # Under a budget, an array that is larger goes to a scratch file.
_MOST_LABELS = 1 << 16  # that are cleaned at once, which bounds the tables that have a row for each
_BYTES_PER_LABEL = 80


def largest_components(
    labels: Sliceable, background: int, room: MemoryOrScratch, keeps_ties: bool = False
) -> Sliceable:
    """Return the labels with only the largest 26-connected component of each. The rest becomes background.

    Of components with one size, that one is kept whose first voxel comes first in (i, j, k) order, unless it
    `keeps_ties`.
    """
    if not math.prod(labels.shape):
        return labels
    order = _sweep_order(labels)
    result = _copy(labels, order, room)
    steps = [math.prod(labels.shape[axis + 1 :]) for axis in order]
    for values in _label_groups(result, background):
        _keep_largest(result, values, background, steps, room, keeps_ties)
    return result.transpose(np.argsort(order))


def filled_holes(labels: Sliceable, background: int, room: MemoryOrScratch) -> Sliceable:
    """Return the labels with the background in each label's holes set to that label. No other voxel changes.

    A hole is a 6-connected component of all but the label, which does not reach the volume's border. In a volume with
    one axis of length 1, that is the border of the plane. A voxel in holes of several labels goes to the smallest hole,
    which is the innermost, and among equals to the lowest label. The time grows with the labels' bounding boxes.
    """
    if not math.prod(labels.shape):
        return labels
    order = _sweep_order(labels)
    original = _copy(labels, order, room)
    result = _copy(original, range(3), room)
    hole_sizes = room.array(result.shape, _size_dtype(result.shape))  # It is valid only where a voxel has been filled.
    bordered = [axis for axis, size in enumerate(result.shape) if size > 1 or result.shape.count(1) > 1]
    for values in _label_groups(original, background):
        for label, box in _bounding_boxes(original, values, background):
            if all(len(box[axis]) > 2 for axis in bordered):
                for holes, sizes in _holes(original, label, box, bordered, room):
                    at, size = holes.voxels(), np.repeat(sizes, holes.lengths)
                    before, after, smallest = (read_box(x, holes.box) for x in (original, result, hole_sizes))
                    is_free = (after.flat[at] == background) | (size < smallest.flat[at])
                    wins = is_free & (before.flat[at] == background)
                    after.flat[at[wins]], smallest.flat[at[wins]] = label, size[wins]
                    write_box(result, holes.box, after)
                    write_box(hole_sizes, holes.box, smallest)
    return result.transpose(np.argsort(order))


def cleaning_bytes(shape: Sequence[int], dtype: DTypeLike) -> int:
    """Return the most memory that either clean-up takes under a budget, beside what reading a lazy input takes.

    For a large volume it grows with the smallest cross-section, and not with the number of voxels.
    """
    voxels, size = math.prod(shape), np.dtype(dtype).itemsize
    if not voxels:
        return 0
    planes = [voxels // length for length in shape]
    plane = max(each for each in planes if each <= connectivity.SLAB_VOXELS or each == min(planes))
    arrays = (voxels * size, voxels * size, voxels * _size_dtype(shape).itemsize)
    held = sum(each for each in arrays if each <= _HELD_BYTES)
    pieces = 2 * min(PIECE_ELEMENTS, voxels) * max(size, _size_dtype(shape).itemsize)
    return held + pieces + sweep_bytes(voxels, plane) + min(_MOST_LABELS, 256**size, voxels) * _BYTES_PER_LABEL


def _size_dtype(shape: Sequence[int]) -> np.dtype[Any]:
    return np.min_scalar_type(math.prod(shape))


def _sweep_order(labels: Sliceable) -> list[int]:
    """Return the axes as they are stored, if a plane then fits in a slab. Otherwise the longest axis comes first."""
    shape = labels.shape
    stored = sorted(axis_order(labels), key=lambda axis: shape[axis] > 1)  # Rows of one voxel would make poor runs.
    slowest = next((axis for axis in stored if shape[axis] > 1), 0)
    fits = math.prod(shape) // shape[slowest] <= connectivity.SLAB_VOXELS
    first = slowest if fits else max(stored, key=shape.__getitem__)
    return [first, *(axis for axis in stored if axis != first)]


def _copy(labels: Sliceable, order: Sequence[int], room: MemoryOrScratch) -> NDArray[Any]:
    """Return a copy whose axes are those of the labels in this order."""
    copy = room.array([labels.shape[axis] for axis in order], np.dtype(labels.dtype))
    copy_pieces(labels, copy.transpose(np.argsort(order)))
    return copy


def _label_groups(labels: NDArray[Any], background: int) -> Iterator[Numbers]:
    """Yield the labels that occur, in rising order, and at most `_MOST_LABELS` at a time."""
    done = None
    while True:
        values = np.empty(0, labels.dtype)
        for box in slabs(whole(labels.shape)):
            found = np.unique(Runs.of(box, read_box(labels, box)).values)
            found = found[found != background]
            values = np.union1d(values, found if done is None else found[found > done])[:_MOST_LABELS]
        if len(values):
            yield values
        if len(values) < _MOST_LABELS:
            return
        done = values[-1]


def _runs_of(labels: NDArray[Any], box: Box, values: Numbers, background: int) -> Runs:
    """Return the runs in a box of one group of labels, whose values are the labels' places in that group."""
    runs = Runs.of(box, read_box(labels, box))
    runs = runs.where((runs.values >= values[0]) & (runs.values <= values[-1]) & (runs.values != background))
    return runs._replace(values=np.searchsorted(values, runs.values).astype(np.min_scalar_type(len(values) - 1)))


def _keep_largest(
    labels: NDArray[Any],
    values: Numbers,
    background: int,
    steps: Sequence[int],
    room: MemoryOrScratch,
    keeps_ties: bool,
) -> None:
    """Erase all but the largest component of each of these labels. `steps` numbers the voxels in (i, j, k) order."""
    sweep, unknown = Sweep(room, diagonally=True), np.iinfo(np.int64).max
    largest, first_voxel = np.zeros(len(values), np.int64), np.full(len(values), unknown)

    def add(runs: Runs) -> None:
        # A component that is not complete yet may lead for now. It then overtakes itself in a later slab.
        numbers = np.asarray(sum(first * step for (first, _), step in zip(runs.extents(), steps, strict=True)))
        (sizes, firsts), earlier = sweep.add(runs, numbers), largest.copy()
        np.maximum.at(largest, runs.values, sizes)
        first_voxel[largest > earlier] = unknown
        leads = sizes == largest[runs.values]
        np.minimum.at(first_voxel, runs.values[leads], firsts[leads])

    for box in slabs(whole(labels.shape), overlap=1):
        add(_runs_of(labels, box, values, background))
    for runs, totals in sweep.backwards():
        is_stray = totals.sizes < largest[runs.values] if keeps_ties else totals.marks != first_voxel[runs.values]
        if is_stray.any():
            voxels = read_box(labels, runs.box)
            voxels.flat[runs.where(is_stray).voxels()] = background
            write_box(labels, runs.box, voxels)


def _bounding_boxes(labels: NDArray[Any], values: Numbers, background: int) -> Iterator[tuple[int, Box]]:
    lows, highs = np.full((3, len(values)), max(labels.shape)), np.zeros((3, len(values)), np.int64)
    for box in slabs(whole(labels.shape)):
        runs = _runs_of(labels, box, values, background)
        for low, high, (first, last) in zip(lows, highs, runs.extents(), strict=True):
            np.minimum.at(low, runs.values, first)
            np.maximum.at(high, runs.values, last)
    for label, low, high in zip(values, lows.T, highs.T, strict=True):
        yield int(label), tuple(map(range, low.tolist(), (high + 1).tolist()))


def _holes(
    labels: NDArray[Any], label: int, box: Box, bordered: Sequence[int], room: MemoryOrScratch
) -> Iterator[tuple[Runs, Numbers]]:
    """Yield the runs in a label's holes, with the size of the hole that each is in.

    All that reaches a face of the label's bounding box, along one of the `bordered` axes, reaches the border too.
    """
    sweep = Sweep(room, diagonally=False)
    for slab in slabs(box, overlap=1):
        runs = Runs.of(slab, read_box(labels, slab) != label)
        runs = runs.where(runs.values)
        is_inside = np.ones(len(runs.starts), bool)
        for axis, (first, last) in enumerate(runs.extents()):
            if axis in bordered:
                is_inside &= (first > box[axis][0]) & (last < box[axis][-1])
        sweep.add(runs, is_inside)  # The least of these marks is 1 only if the whole component is inside.
    for runs, totals in sweep.backwards():
        if (is_hole := totals.marks > 0).any():
            yield runs.where(is_hole), totals.sizes[is_hole]

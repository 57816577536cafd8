"""Telling whether a result on the disk is the one that a run gives. Another CPU, budget or device rounds otherwise."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.pieces import pieces, read_piece
from voxelith.volumes.labels import count_labels
from voxelith.volumes.volume import Volume

_TOLERANCE = 1e-3
_FRACTION = re.compile(rb"(-?\d+(?:\.\d+)?e[-+]\d+|-?\d+\.\d+)")


def is_same_result(stored: Volume, computed: Volume, are_labels: bool) -> bool:
    """Tell whether two volumes have one grid, and voxels that differ by no more than rounding explains."""
    if tuple(stored.data.shape) != tuple(computed.data.shape):
        return False
    if not np.allclose(stored.geometry.affine, computed.geometry.affine, _TOLERANCE, _TOLERANCE):
        return False
    return _have_same_labels(stored, computed) if are_labels else _have_same_values(stored, computed)


def is_same_table(stored: Path, computed: Path) -> bool:
    """Tell whether two files of a classifier's scores have the same text, and numbers that only rounding sets apart."""
    try:
        first, second = (_FRACTION.split(path.read_bytes()) for path in (stored, computed))
    except OSError:
        return False
    if first[::2] != second[::2]:
        return False
    own, wanted = (np.array(list(map(float, parts[1::2]))) for parts in (first, second))
    return np.allclose(own, wanted, 0, _TOLERANCE * abs(wanted).max(initial=0))


def _have_same_labels(stored: Volume, computed: Volume) -> bool:
    """Ties may fall either way. The share is of the foreground, since any two scans have most background in common."""
    counts = count_labels(computed.data)
    differing = sum(int(np.count_nonzero(a != b)) for a, b in _pairs(stored, computed))
    return differing <= _TOLERANCE * (counts.total() - max(counts.values()))


def _have_same_values(stored: Volume, computed: Volume) -> bool:
    largest = max(abs(x[np.isfinite(x)].astype(float)).max(initial=0) for _, x in pieces(computed.data))
    return all(np.allclose(a, b, 0, _TOLERANCE * largest, equal_nan=True) for a, b in _pairs(stored, computed))


def _pairs(stored: Volume, computed: Volume) -> Iterator[tuple[Array, Array]]:
    return ((piece, read_piece(computed.data, box)) for box, piece in pieces(stored.data))

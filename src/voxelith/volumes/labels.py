"""Labels as they are shown and counted."""

import colorsys
from collections import Counter

import numpy as np

from voxelith.volumes.arrays.pieces import Sliceable, pieces


def colour(label: int) -> tuple[int, ...]:
    """Steps of the golden ratio round the hues keep neighbouring labels apart, however many there are."""
    return tuple(
        int(255 * part) for part in colorsys.hsv_to_rgb((label * 0.618 - 0.03) % 1, 0.9, 1 - 0.15 * (label // 5 % 3))
    )


def count_labels(labels: Sliceable) -> Counter[int]:
    counts: Counter[int] = Counter()
    for _, piece in pieces(labels):
        values, numbers = np.unique(piece, return_counts=True)
        counts.update(dict(zip(map(int, values), numbers.tolist(), strict=True)))
    return counts

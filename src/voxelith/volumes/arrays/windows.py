"""Where sliding windows lie on a volume, and how much each of their voxels counts when they are blended."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import round_up

BLENDS = ("constant", "gaussian")
_SIGMA, _LEAST_WEIGHT = 0.125, 1e-3  # of the window's size; of the weight at its centre


@dataclass(frozen=True)
class SlidingWindows:
    """Each tuple has an entry for each spatial axis, but `mirror`, which lists some."""

    size: tuple[int, ...]
    overlap: tuple[float, ...]
    blend: str
    mirror: tuple[int, ...]
    slides: bool = True  # Otherwise the one window is the volume, with any padding after it.
    multiples: tuple[int, ...] = ()  # of which a window's start must be one, where a network enlarges its input
    has_slices: bool = False  # The first axis is a batch of slices, which all count alike.

    def along(self, axis: int, length: int) -> list[range]:
        """List the windows' places along an axis.

        The last is moved back to end with the volume. On an axis that is shorter than a window, the only one overhangs
        both ends.
        """
        size, unit = self.size[axis], self.multiples[axis] if self.multiples else 1
        step = max(int(size * (1 - self.overlap[axis])) // unit, 1) * unit
        overhang, last = (size - length) // (2 * unit) * unit * self.slides, round_up(length - size, unit)
        starts = [*range(0, last, step), last] if length >= size else [-overhang]
        return [range(start, start + size) for start in starts]

    def weights(self) -> Array:
        if self.blend == "constant":
            return np.ones(self.size, np.float32)
        bells = [np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (_SIGMA * n)) ** 2, dtype=np.float32) for n in self.size]
        bells[0] = np.ones_like(bells[0]) if self.has_slices else bells[0]
        return np.maximum(math.prod(np.ix_(*bells)), np.float32(_LEAST_WEIGHT))

    def in_slices(self, count: int) -> SlidingWindows:
        """Return these windows for so many slices at once, which lie along a new first axis."""
        size, mirror = (count, *self.size), tuple(axis + 1 for axis in self.mirror)
        return SlidingWindows(size, (0, *self.overlap), self.blend, mirror, self.slides, (1, *self.multiples), True)

    def flips(self) -> list[tuple[int, ...]]:
        axes = [2 + axis for axis in self.mirror]
        return [some for count in range(len(axes) + 1) for some in combinations(axes, count)]

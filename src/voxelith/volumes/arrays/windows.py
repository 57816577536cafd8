"""Where sliding windows lie on a volume, and how much each of their voxels counts when they are blended."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from voxelith.shapes.dtypes import Array

BLENDS = ("constant", "gaussian")
_SIGMA, _LEAST_WEIGHT = 0.125, 1e-3  # of the window's size; of the weight at its centre


@dataclass(frozen=True)
class SlidingWindows:
    """Each has an entry for each spatial axis, but `mirror`, which lists some."""

    size: tuple[int, ...]
    overlap: tuple[float, ...]
    blend: str
    mirror: tuple[int, ...]
    slides: bool = True  # Otherwise the one window is the volume, with any padding after it.

    def along(self, axis: int, length: int) -> list[range]:
        """List the windows' places along an axis.

        The last is moved back to end with the volume. On an axis that is shorter than a window, the only one overhangs
        both ends.
        """
        size = self.size[axis]
        step = max(int(size * (1 - self.overlap[axis])), 1)
        overhang = (size - length) // 2 * self.slides
        starts = [*range(0, length - size, step), length - size] if length >= size else [-overhang]
        return [range(start, start + size) for start in starts]

    def weights(self) -> Array:
        if self.blend == "constant":
            return np.ones(self.size, np.float32)
        bells = (np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (_SIGMA * n)) ** 2, dtype=np.float32) for n in self.size)
        return np.maximum(math.prod(np.ix_(*bells)), np.float32(_LEAST_WEIGHT))

    def flips(self) -> list[tuple[int, ...]]:
        axes = [2 + axis for axis in self.mirror]
        return [some for count in range(len(axes) + 1) for some in combinations(axes, count)]

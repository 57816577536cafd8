"""Where sliding windows lie on a volume, and how much each of their voxels counts when they are blended."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import round_up

BLENDS = ("constant", "gaussian")
_SIGMA, _LEAST_WEIGHT = 0.125, 1e-3  # of the window's size; of the weight at its centre


@dataclass(frozen=True)
class SlidingWindows:
    """Windows that are placed and weighted as MONAI's are.

    Each tuple has an entry for each spatial axis, but `mirror`, which lists some.
    """

    size: tuple[int, ...]
    overlap: tuple[float, ...]
    blend: str
    mirror: tuple[int, ...]
    slides: bool = True  # Otherwise the one window is the volume, with any padding after it.
    multiples: tuple[int, ...] = ()  # of which a window's start must be one, where a network enlarges its input
    has_slices: bool = False  # The first axis is a batch of slices, which all count alike.

    def along(self, axis: int, length: int) -> list[range]:
        """List the windows' places along an axis.

        The last ends with the volume. On an axis that is shorter than a window, the only one overhangs both ends.
        """
        size, unit = self.size[axis], self.multiples[axis] if self.multiples else 1
        overhang, last = (size - length) // (2 * unit) * unit * self.slides, round_up(length - size, unit)
        starts = self._starts(last, size, self.overlap[axis], unit) if length > size else [-overhang]
        return [range(start, start + size) for start in starts]

    def _starts(self, last: int, size: int, overlap: float, unit: int) -> list[int]:
        return [*range(0, last, max(int(size * (1 - overlap)) // unit, 1) * unit), last]

    def weights(self) -> Array:
        if self.blend == "constant":
            return np.ones(self.size, np.float32)
        return self._gaussian()

    def _gaussian(self) -> Array:
        return np.maximum(self._bell([(n - 1) / 2 for n in self.size]), np.float32(_LEAST_WEIGHT))

    def _bell(self, centres: list[float]) -> Array:
        axes = zip(self.size, centres, strict=True)
        bells = [np.exp(-0.5 * ((np.arange(n) - centre) / (_SIGMA * n)) ** 2, dtype=np.float32) for n, centre in axes]
        bells[0] = np.ones_like(bells[0]) if self.has_slices else bells[0]
        return np.asarray(math.prod(np.ix_(*bells)))

    def in_slices(self, count: int) -> SlidingWindows:
        """Return these windows for so many slices at once, which lie along a new first axis."""
        size, mirror = (count, *self.size), tuple(axis + 1 for axis in self.mirror)
        overlap, multiples = (0, *self.overlap), (1, *self.multiples)
        return replace(self, size=size, overlap=overlap, mirror=mirror, multiples=multiples, has_slices=True)

    def flips(self) -> list[tuple[int, ...]]:
        axes = [2 + axis for axis in self.mirror]
        return [some for count in range(len(axes) + 1) for some in combinations(axes, count)]


class NnunetWindows(SlidingWindows):
    """Windows that are spread evenly, and weighted by nnU-Net's Gaussian."""

    def _starts(self, last: int, size: int, overlap: float, unit: int) -> list[int]:
        steps = min(math.ceil(last / (size * round(1 - overlap, 12) or 1)), last // unit)
        return [round(last / unit / steps * number) * unit for number in range(steps + 1)]

    def _gaussian(self) -> Array:
        """nnU-Net keeps ten times the bell in float16, where the least weight is the least number above 0."""
        weights = (10 * self._bell([n // 2 for n in self.size])).astype(np.float16).astype(np.float32)
        return np.maximum(weights, weights.min(where=weights > 0, initial=10))

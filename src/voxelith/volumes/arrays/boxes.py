"""A box is a range of cells along each axis of an array. A grid cuts an array into boxes."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import TypeAlias

from voxelith.errors import ShapeError

Box: TypeAlias = tuple[range, ...]
Index: TypeAlias = tuple[int, ...]

_MOST_BOXES = 1 << 24  # that are ever listed. A teravoxel has 2^22 of 64 cubed.
_MOST_ALONG_AXIS = 1 << 22  # Planning keeps several numbers for each.


def check_box_count(count: int, most: int = _MOST_BOXES) -> None:
    if count > most:
        raise ShapeError(f"The volume would be cut into {count:,} tiles, and the limit is {most:,}.")


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def common(a: Box, b: Box) -> Box:
    return tuple(range(max(p.start, q.start), min(p.stop, q.stop)) for p, q in zip(a, b, strict=True))


def within(box: Box, outer: Box) -> Box:
    """Counted from the corner of `outer`."""
    return tuple(range(p.start - q.start, p.stop - q.start) for p, q in zip(box, outer, strict=True))


def slices(box: Box, outer: Box | None = None) -> tuple[slice, ...]:
    """Return a box as an index into an array, or into the part `outer` of that array."""
    return tuple(slice(cells.start, cells.stop) for cells in (box if outer is None else within(box, outer)))


def cut(box: Box, block: Sequence[int]) -> Iterator[Box]:
    """Yield the parts of a box that is cut at every multiple of `block`, in row-major order."""
    axes = (
        [range(max(at, cells.start), min(at + n, cells.stop)) for at in range(cells.start // n * n, cells.stop, n)]
        for cells, n in zip(box, block, strict=True)
    )
    return product(*axes)


@dataclass(frozen=True)
class Grid:
    edges: tuple[tuple[int, ...], ...]  # along each axis, from 0 to its size

    @staticmethod
    def regular(shape: Sequence[int], block: Sequence[int]) -> Grid:
        for size, n in zip(shape, block, strict=True):
            check_box_count(size // max(n, 1), _MOST_ALONG_AXIS)
        return Grid(tuple((0, *range(n, size, max(n, 1)), size) for size, n in zip(shape, block, strict=True)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(edges[-1] for edges in self.edges)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges)

    @property
    def lengths(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(stop - start for start, stop in pairwise(edges)) for edges in self.edges)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __iter__(self) -> Iterator[Index]:
        return product(*map(range, self.counts))

    def box(self, index: Index) -> Box:
        return tuple(range(edges[i], edges[i + 1]) for edges, i in zip(self.edges, index, strict=True))

    def touching(self, box: Box) -> Iterator[Index]:
        axes = zip(self.edges, box, strict=True)
        return product(*(range(bisect_right(e, cells.start) - 1, bisect_left(e, cells.stop)) for e, cells in axes))

"""Connected components of a volume that is seen one slab of planes at a time.

A slab is run-length encoded along its rows, and SciPy joins the runs that touch and have one value. That takes one step
for all labels, however many there are. Each slab begins with the last plane of the one before, through which it takes
over the components that are still open. So the totals of a component are complete in the last slab that it reaches,
and a second sweep hands them back to the earlier slabs. Memory depends on the size of a slab, and not on their number.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from voxelith.system.files import remove
from voxelith.volumes.arrays.boxes import Box, shape_of
from voxelith.volumes.arrays.scratch import MemoryOrScratch, writing_scratch

Numbers: TypeAlias = NDArray[Any]
_Pairs: TypeAlias = tuple[Numbers, Numbers]

SLAB_VOXELS = 1 << 17  # A slab has a whole plane, even if that is more.
_KEPT_BYTES = 1 << 22  # of the slabs that wait in memory for the second sweep. The others wait in scratch files.
_BYTES_PER_RUN = 144  # at the peak, with SciPy's graph. At worst each voxel is a run.


def slabs(box: Box, overlap: int = 0) -> Iterator[Box]:
    """Cut a box along its first axis. Each part but the first begins with `overlap` planes of the one before."""
    planes, step = box[0], max(SLAB_VOXELS // math.prod(shape_of(box[1:])), 1)
    for start in planes[::step]:
        yield (range(max(start - overlap, planes.start), min(start + step, planes.stop)), *box[1:])


def sweep_bytes(voxels: int, plane: int) -> int:
    """Return the most memory that a `Sweep` takes, for a volume with so many voxels in all and in a plane."""
    return _BYTES_PER_RUN * min(max(SLAB_VOXELS, plane) + plane, voxels) + _KEPT_BYTES


class Runs(NamedTuple):
    """Stretches of one value along the rows of a box. `starts` counts the box's voxels in row-major order."""

    box: Box
    starts: Numbers
    lengths: Numbers
    values: Numbers

    @staticmethod
    def of(box: Box, voxels: NDArray[Any]) -> "Runs":
        is_start = np.ones(voxels.shape, bool)
        np.not_equal(voxels[..., 1:], voxels[..., :-1], out=is_start[..., 1:])
        # The narrowest type with room for the coordinates of `_touching` halves the memory.
        starts: Numbers = np.flatnonzero(is_start).astype(np.int32 if voxels.size < 1 << 27 else np.int64)
        return Runs(box, starts, np.diff(starts, append=starts.dtype.type(voxels.size)), voxels.ravel()[starts])

    def where(self, is_chosen: NDArray[np.bool_]) -> "Runs":
        return Runs(self.box, self.starts[is_chosen], self.lengths[is_chosen], self.values[is_chosen])

    def extents(self) -> Iterator[_Pairs]:
        """Yield for each axis the first and the last index that each run has in the volume."""
        shape = shape_of(self.box)
        for axis, cells in enumerate(self.box):
            first = (self.starts // math.prod(shape[axis + 1 :]) % len(cells)).astype(np.int64) + cells.start
            yield first, first + self.lengths - 1 if axis == 2 else first

    def voxels(self) -> Numbers:
        """Return the row-major numbers in the box of all the voxels of the runs."""
        skipped = self.starts - (np.cumsum(self.lengths) - self.lengths)
        return np.repeat(skipped, self.lengths) + np.arange(self.lengths.sum())


class Totals(NamedTuple):
    """The voxel count of each component, and the least of the marks that its runs were given."""

    sizes: Numbers
    marks: Numbers

    def at(self, components: Numbers) -> "Totals":
        return Totals(self.sizes[components], self.marks[components])


class Sweep:
    """The components of the runs that are added, slab by slab as `slabs(box, overlap=1)` gives them.

    Runs are 6-connected, or 26-connected if they may touch `diagonally`.
    """

    def __init__(self, room: MemoryOrScratch, diagonally: bool) -> None:
        self._diagonally, self._waiting, self._boxes = diagonally, _ArrayStack(room), list[Box]()
        nothing = np.empty(0, np.int64)
        self._open = Totals(nothing, nothing)  # of the components that reach the latest plane
        self._latest_plane = nothing  # For each run there, this says to which of those it belongs.

    def add(self, runs: Runs, marks: Numbers) -> Totals:
        """Add a slab with a mark for each run. Return for each run the totals of its component so far."""
        count, repeated = len(runs.starts), len(self._latest_plane)
        # The graph's nodes are the runs, and after them the open components.
        taken_over = (np.arange(repeated), count + self._latest_plane)
        edges = chain([taken_over], _touching(runs, self._diagonally))
        found, numbers = _join(count + len(self._open.sizes), edges)
        components, continued = numbers[:count], numbers[count:]

        totals = Totals(np.zeros(found, np.int64), np.full(found, np.iinfo(np.int64).max))
        new = Totals(runs.lengths[repeated:].astype(np.int64), marks[repeated:].astype(np.int64, copy=False))
        for owners, parts in ((components[repeated:], new), (continued, self._open)):
            np.add.at(totals.sizes, owners, parts.sizes)
            np.minimum.at(totals.marks, owners, parts.marks)

        planes, *plane = shape_of(runs.box)
        in_last_plane = components[runs.starts >= (planes - 1) * math.prod(plane)]
        still_open, self._latest_plane = np.unique(in_last_plane, return_inverse=True)
        self._open = totals.at(still_open)
        self._boxes.append(runs.box)
        self._waiting.push([*(x[repeated:] for x in (*runs[1:], components)), *totals, still_open, continued])
        return totals.at(components)

    def backwards(self) -> Iterator[tuple[Runs, Totals]]:
        """Yield every run once, from the last slab to the first, with the totals of its whole component."""
        later = self._open
        while self._boxes:
            starts, lengths, values, components, sizes, marks, still_open, continued = self._waiting.pop()
            sizes[still_open], marks[still_open] = later
            later = Totals(sizes, marks).at(continued)
            yield Runs(self._boxes.pop(), starts, lengths, values), Totals(sizes, marks).at(components)


def _touching(runs: Runs, diagonally: bool) -> Iterator[_Pairs]:
    """Yield the pairs of runs that have one value and touch.

    Of two such runs, one begins beside the other. So it is enough to look around each run's first voxel.
    """
    # In these coordinates an empty cell follows each row and an empty row each plane, so no step wraps around.
    _, height, width = shape_of(runs.box)
    starts = runs.starts + runs.starts // width + runs.starts // (height * width) * (width + 1)
    lasts = starts + runs.lengths - 1
    for down, across in product((-1, 0, 1), repeat=2):
        if (down or across) and (diagonally or not (down and across)):
            beside = starts + (down * (height + 1) + across) * (width + 1)
            nearest = np.searchsorted(starts, beside, "right") - 1
            # A run that ends just before that voxel touches diagonally, even if another begins there.
            for others in (nearest, np.maximum(nearest - 1, -1))[: 1 + diagonally]:
                touches = (others >= 0) & (lasts[others] >= beside - diagonally) & (runs.values[others] == runs.values)
                yield np.flatnonzero(touches).astype(starts.dtype), others[touches].astype(starts.dtype)


def _join(nodes: int, edges: Iterable[_Pairs]) -> tuple[int, Numbers]:
    """Return how many components a graph has, and that of each node. Few of its edges are held at a time."""
    count, components, held = nodes, np.arange(nodes, dtype=np.int32), list[_Pairs]()

    def join_held() -> tuple[int, Numbers]:
        ends = tuple(map(np.concatenate, zip(*held, strict=True)))
        held.clear()
        found, joined = connected_components(coo_array((np.ones(len(ends[0])), ends), (count, count)), directed=False)
        return found, joined[components]

    for first, second in edges:
        first, second = components[first], components[second]
        if (is_new := first != second).any():
            held.append((first[is_new], second[is_new]))
        if sum(len(pairs[0]) for pairs in held) > SLAB_VOXELS // 2:
            count, components = join_held()
    return join_held() if held else (count, components)


class _ArrayStack:
    """A stack of lists of arrays, which keeps the first few in memory and the others in scratch files."""

    def __init__(self, room: MemoryOrScratch) -> None:
        self._room, self._bytes = room, 0
        self._items: list[list[Numbers] | Path] = []

    def push(self, arrays: list[Numbers]) -> None:
        self._bytes += sum((x if x.base is None else np.asarray(x.base)).nbytes for x in arrays)
        if self._bytes <= _KEPT_BYTES:
            return self._items.append(arrays)
        self._items.append(path := self._room.scratch.new_file())
        with writing_scratch(self._room.scratch.parent), path.open("wb") as file:
            np.savez(file, *arrays)

    def pop(self) -> list[Numbers]:
        if not isinstance(item := self._items.pop(), Path):
            return item
        with writing_scratch(self._room.scratch.parent), np.load(item) as stored:
            arrays = list(stored.values())
        remove(item)
        return arrays

"""Reads the next tile of the input and writes the last of the result while the network runs.

Files are decoded and encoded mostly on one thread, and often wait for a disk. The cores would be idle meanwhile.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from voxelith.errors import CancelledError
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.stage import INPUT, RESULT, Job, Overlap, Store, TilingStage
from voxelith.plan.tensor import Tensor
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array
from voxelith.system.thread_pool import beside
from voxelith.volumes.arrays.boxes import Box, Index, shape_of

_SAMPLES = 3  # tiles from each end of each axis and from its middle, among which is one that reads the most


def with_overlap(job: Job, limits: TilingLimits) -> Job:
    """Return the job with its reading and writing overlapped, as far as the budget has memory to spare for that."""
    spare, most = limits.budget.working - job.peak_bytes, 0
    for stage in job.stages:
        if len(stage.tiles) == 1 or limits.options.gpu is not None:
            continue
        reading = writing = 0
        if limits.slow_input is not None and INPUT in stage.sources:
            reading = _most_read(stage) * limits.slow_input.itemsize
            reading = reading if reading <= spare else 0
        if limits.has_slow_result and (blocks := stage.results.get(RESULT)):
            # One tile's result may still be waiting as the next is handed over.
            writing = 2 * math.prod(map(max, blocks.grid.lengths)) * blocks.dtype.itemsize
            writing = writing if reading + writing <= spare else 0
        stage.overlap = Overlap(limits.slow_input if reading else None, limits.input_order, bool(writing))
        most = max(most, reading + writing)
    return replace(job, peak_bytes=job.peak_bytes + most)


def _most_read(stage: TilingStage) -> int:
    """Return a bound on the elements of the input that a tile reads. Each axis is cut by itself."""
    counts, source = stage.tiles.counts, stage.sources.index(INPUT)
    numbers = (*range(_SAMPLES), max(counts) // 2)
    indices = [tuple(n % count for count in counts) for number in numbers for n in (number, -1 - number)]
    return math.prod(np.max([shape_of(stage.needs(index)[source]) for index in indices], 0).tolist())


class _ReadAhead(Store):
    """Holds the box that a tile is about to read, and the next one's in a second buffer."""

    def __init__(self, store: Store, overlap: Overlap) -> None:
        self._store, self._overlap, self._pool = store, overlap, MemoryPool()
        self._ready: dict[int, Array] = {}
        self.current = 0  # the number of the tile that is computed

    def fetch(self, number: int, box: Box) -> None:
        assert self._overlap.input_dtype is not None
        self._ready.pop(number - 2, None)
        like = Tensor.dense(shape_of(box), self._overlap.input_dtype, self._overlap.input_order)
        self._pool.give_back(number % 2, block := self._pool.take(number % 2, like.nbytes))
        self._ready[number] = self._store.read(box, like.over(block.bytes))

    def read(self, box: Box, into: Array) -> Array:
        found = self._ready[self.current]
        assert (found.shape, found.dtype) == (into.shape, into.dtype)
        return found


class _WriteBehind(Store):
    """Keeps copies of results until they are written, since their own memory serves the next tile."""

    def __init__(self, store: Store) -> None:
        self._store, self._waiting = store, list[tuple[Box, Array]]()

    def write(self, box: Box, data: Array) -> None:
        self._waiting.append((box, data.copy()))

    def handed_over(self) -> Callable[[], None]:
        """Return a function that writes what has come so far, and nothing more if it is called again."""
        waiting, self._waiting = self._waiting, []

        def write() -> None:
            while waiting:
                self._store.write(*waiting.pop(0))

        return write


def run_overlapped(
    stage: TilingStage,
    tiles: Sequence[Index],
    stores: Mapping[str, Store],
    compute: Callable[[int, Mapping[str, Store]], None],
) -> None:
    """Call `compute` with the number of each tile and the stores to use, while other tiles are read and written."""
    own, reader, writer = dict(stores), _ReadAhead(stores[INPUT], stage.overlap), _WriteBehind(stores[RESULT])
    if reads_ahead := stage.overlap.input_dtype is not None:
        own[INPUT] = reader
    if stage.overlap.writes_behind:
        own[RESULT] = writer

    def fetching(number: int) -> Iterator[Callable[[], None]]:
        if reads_ahead and number < len(tiles):
            yield partial(reader.fetch, number, stage.needs(tiles[number])[stage.sources.index(INPUT)])

    for fetch in fetching(0):
        fetch()
    for number in range(len(tiles)):
        write_last, reader.current = writer.handed_over(), number
        try:
            beside(partial(compute, number, own), [write_last, *fetching(number + 1)])
        except CancelledError:
            write_last()  # A resumed run need not compute it again.
            raise
    writer.handed_over()()

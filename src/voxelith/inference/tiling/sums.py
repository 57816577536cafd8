"""Where the weighted scores of sliding windows are summed. Both ways do the same arithmetic for each voxel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from voxelith.backends.cpu.kernels.volumes.blending import blend
from voxelith.inference.tiling.specialised import ArrayType
from voxelith.inference.tiling.stage import Store
from voxelith.runtime.plan_cache import Runner
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import round_up
from voxelith.system.thread_pool import in_parallel, map_in_parallel
from voxelith.volumes.arrays.boxes import Box, common, cut, shape_of, slices, whole


class Sums(ABC):
    """The sums of one tile. Its windows come in order, each with the scores of one run or more."""

    def is_needed(self, window: Box) -> bool:
        return True

    @abstractmethod
    def add(self, window: Box, scores: Array, is_last_run: bool) -> None: ...


class SumsInPlace(Sums):
    """The result is the mean score, and lies in memory. So it holds the sums meanwhile, which takes no copy."""

    def __init__(self, result: Array, weights: Array, last_window: Box, threads: int) -> None:
        self._sums, self._weights, self._last_window, self._threads = result[0], weights, last_window, threads
        self._totals = np.zeros(result.shape[2:], result.dtype)

    def add(self, window: Box, scores: Array, is_last_run: bool) -> None:
        part = common(window, whole(self._totals.shape))
        there, own = slices(part), slices(part, window)
        blend(self._sums[:, *there], self._totals[there], scores[:, *own], self._weights[own], self._threads)
        if is_last_run and window == self._last_window:
            map_in_parallel(lambda sums: np.divide(sums, self._totals, out=sums), list(self._sums), self._threads)


class SumsInCells(Sums):
    """Sums in small cells. Once the last window that touches a cell is done, the cell is finished and let go.

    `finishing` turns the mean scores of a `cell` into its part of the result, for so many cells `at_once`.
    """

    def __init__(
        self,
        result: Store,
        tile: Box,
        weights: Array,
        cell: ArrayType,
        finishing: Runner,
        last_window_of: Callable[[Box], Box],
        threads: int,
        at_once: int,
    ) -> None:
        self._result, self._leading, self._tile, self._weights = result, tile[:2], tile[2:], weights
        self._cell, self._finishing, self._last_window_of = cell, finishing, last_window_of
        self._threads, self._at_once = threads, at_once
        self._sums: dict[Box, Array] = {}  # the classes' weighted scores, and then the weight
        self._cells: dict[Box, list[Box]] = {}  # of each window that has begun

    def is_needed(self, window: Box) -> bool:
        """Find the window's cells, but for those that an earlier run has finished."""
        sizes = self._cell.shape[2:]
        hull = tuple(range(r.start // n * n, round_up(r.stop, n)) for r, n in zip(window, sizes, strict=True))
        touched = cut(common(hull, self._tile), sizes)
        if cells := [cell for cell in touched if cell in self._sums or not self._result.has((*self._leading, *cell))]:
            self._cells[window] = cells
        for cell in (cell for cell in cells if cell not in self._sums):
            self._sums[cell] = np.zeros((self._cell.shape[1] + 1, *shape_of(cell)), self._cell.dtype)
        return bool(cells)

    def add(self, window: Box, scores: Array, is_last_run: bool) -> None:
        in_parallel(partial(self._add, iter(self._cells[window]), window, scores), self._threads)
        if is_last_run:
            self._finish([cell for cell in self._cells.pop(window) if window == self._last_window_of(cell)])

    def _add(self, cells: Iterator[Box], window: Box, scores: Array, _: int) -> None:
        """Threads share the iterator."""
        for cell in cells:
            part = common(cell, window)
            sums, own = self._sums[cell][:, *slices(part, cell)], slices(part, window)
            blend(sums[:-1], sums[-1], scores[:, *own], self._weights[own])

    def _finish(self, cells: Sequence[Box]) -> None:
        for first in range(0, len(cells), self._at_once):
            some = cells[first : first + self._at_once]
            found = map_in_parallel(self._reduce, [self._sums.pop(cell) for cell in some], self._at_once)
            for cell, values in zip(some, found, strict=True):
                self._result.write((*self._leading, *cell), values)

    def _reduce(self, sums: Array) -> Array:
        """A cell at the border is filled up with zeros, so that one plan serves every cell of every volume."""
        means, own = np.zeros(*self._cell), slices(whole(sums[:-1].shape))
        np.divide(sums[:-1], sums[-1], out=means[0][own])
        (result,) = self._finishing.start([means], MemoryPool())()
        return result[slices(whole((*result.shape[:2], *sums.shape[1:])))]

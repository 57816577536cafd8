"""Runs sliding windows, and blends their scores.

A window in which each channel has one value, such as air in a clipped CT, is its own mirror image, and is often like
others. The networks run on it once, and their scores are kept for the next such window if the budget has room.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from itertools import pairwise, product
from typing import TypeAlias

import numpy as np

from voxelith.backends.cpu.driver.linking import Progress
from voxelith.errors import OutOfMemoryError
from voxelith.inference.tiling.limits import TilingLimits, tile_lengths
from voxelith.inference.tiling.specialised import ArrayType, Specialised
from voxelith.inference.tiling.stage import (
    INPUT,
    RESULT,
    Job,
    Store,
    TiledArray,
    TilingStage,
    WorkerState,
    narrowed,
)
from voxelith.inference.tiling.stores import Held
from voxelith.inference.tiling.sums import Sums, SumsInCells, SumsInPlace
from voxelith.plan.data import memory_of
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import Runner
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, Array, DType
from voxelith.shapes.rounding import round_up
from voxelith.volumes.arrays.boxes import Box, Grid, Index, common, shape_of, slices, whole
from voxelith.volumes.arrays.windows import SlidingWindows

_Kept: TypeAlias = dict[tuple[bytes, int], list[Array]]  # results, by a constant window's values and a model's number

CELL_VOXELS = 1 << 15
_MOST_TILES = 1 << 10  # along one axis. Nor is one under half a window, which would repeat each many times.


def scores_dtype(models: Sequence[Specialised]) -> DType:
    return FLOAT64 if any(model.output.dtype == FLOAT64 for model in models) else FLOAT32


class Blending(TilingStage):
    """A tile runs every window that touches it. `finishing` gives what turns mean scores into the result.

    Windows, cells and tiles all lie on the result's `grid`. One of its voxels is `steps` voxels of the input.
    """

    def __init__(
        self,
        models: Sequence[Specialised],
        windows: SlidingWindows,
        finishing: Callable[[ArrayType], Specialised],
        shape: Sequence[int],
        grid: Sequence[int],
        steps: Sequence[Fraction],
        limits: TilingLimits,
    ) -> None:
        self._models, self._windows, self.shape, self._is_frugal = models, windows, tuple(shape), limits.is_frugal
        self.keeps_constant = self.sums_in_place = False  # See `plan_windows`.
        self.slides, self.grid, self._steps = windows.slides, tuple(grid), steps
        self._classes = models[0].output.shape[1]
        self.dtype = scores_dtype(models)
        edge = 2 ** (CELL_VOXELS.bit_length() // len(windows.size))
        chunks = (limits.result_chunks.get(axis, 1) for axis in range(2, len(shape)))
        self.cell = tuple(min(n * max(edge // n, 1), size) for n, size in zip(chunks, grid, strict=True))
        self._finishing = finishing(ArrayType((1, self._classes, *self.cell), self.dtype))
        self.places = [windows.along(axis, size) for axis, size in enumerate(grid)]
        super().__init__("windows", Grid(()), [INPUT], {}, limits.options)
        self.share(limits.plans)

    def cut_into(self, lengths: Sequence[int]) -> None:
        y = self._finishing.output
        self.tiles = Grid.regular((*y.shape[:2], *self.grid), (*y.shape[:2], *lengths))
        self.results = {RESULT: TiledArray(self.tiles, y.dtype)}

    def runners(self, threads: int) -> list[Runner]:
        return [model.runner(self.plans, None, self.options_for(threads), self._is_frugal) for model in self._models]

    def fixed_bytes(self, threads: int) -> int:
        """Return the memory for all but the cells: the plans, a window as it was read, its weights, and temporaries."""
        x, itemsize = self._models[0].input, self.dtype.itemsize
        cells = 3 * self._classes * math.prod(self.cell) * itemsize * self._finishers(threads)
        own = 8 * math.prod(x.shape) + 8 * math.prod(self._windows.size) + cells
        return memory_of((runner.plan for runner in self.runners(threads)), overlaps=True).total + own

    @property
    def scores_bytes(self) -> int:
        """The size of one window's scores from all the networks."""
        return sum(math.prod(model.output.shape) * model.output.dtype.itemsize for model in self._models)

    def _finishers(self, threads: int) -> int:
        """Return how many cells are finished at once. Under a budget, more would raise the least that will do."""
        return 1 if self._is_frugal else threads

    def _input_box(self, window: Box) -> Box:
        starts = (int(cells.start * step) for cells, step in zip(window, self._steps, strict=True))
        return tuple(range(at, at + size) for at, size in zip(starts, self._models[0].input.shape[2:], strict=True))

    @property
    def voxel_bytes(self) -> int:
        return (self._classes + 1) * self.dtype.itemsize

    def touching(self, axis: int, cells: range) -> list[range]:
        places = self.places[axis]
        first = bisect_right(places, cells.start, key=lambda window: window.stop)
        return places[first : bisect_left(places, cells.stop, key=lambda window: window.start)]

    def needs(self, index: Index) -> list[Box]:
        spans = [self.touching(axis, cells) for axis, cells in enumerate(self.tiles.box(index)[2:])]
        first, last = (self._input_box(tuple(windows[end] for windows in spans)) for end in (0, -1))
        hull = tuple(range(a.start, b.stop) for a, b in zip(first, last, strict=True))
        return [common((*whole(self.shape[:2]), *hull), whole(self.shape))]

    def compute(self, index: Index, stores: Mapping[str, Store], worker: WorkerState, progress: Progress) -> None:
        tile = self.tiles.box(index)
        axes = [self.touching(axis, cells) for axis, cells in enumerate(tile[2:])]
        count, sums = math.prod(map(len, axes)), self._sums(tile, stores[RESULT], worker.threads)
        kept: _Kept = {}
        for number, window in enumerate(product(*axes)):
            if sums.is_needed(window):
                self._run(window, stores[INPUT], sums, kept, worker, narrowed(progress, number / count, 1 / count))

    def _sums(self, tile: Box, result: Store, threads: int) -> Sums:
        weights = self._windows.weights()
        if self.sums_in_place:
            assert isinstance(result, Held)
            return SumsInPlace(result.array, weights, self._last_window(tile[2:]), threads)
        # The sums are in main memory, so the CPU finishes them.
        finishing = self._finishing.runner(self.plans, None, CompileOptions(threads=1), self._is_frugal)
        cell, at_once = self._finishing.input, self._finishers(threads)
        return SumsInCells(result, tile, weights, cell, finishing, self._last_window, threads, at_once)

    def _last_window(self, cell: Box) -> Box:
        return tuple(self.touching(axis, cells)[-1] for axis, cells in enumerate(cell))

    def _run(
        self, window: Box, volume: Store, sums: Sums, kept: _Kept, worker: WorkerState, progress: Progress
    ) -> None:
        """Run each model on each mirror image of a window, and add the scores."""
        runners, box = self.runners(worker.threads), (*whole(self.shape[:2]), *self._input_box(window))
        dtype = np.result_type(*(runner.plan.arguments[0].dtype for runner in runners))
        x, inside = np.zeros(shape_of(box), dtype), common(box, whole(self.shape))
        x[slices(inside, box)] = volume.read(inside, x[slices(inside, box)])
        flips, constant = self._windows.flips(), _constant_values(x)
        if constant and (constant, 0) not in kept:
            kept.clear()
        for number, (model, axes) in enumerate(runs := list(product(range(len(runners)), flips))):
            share = narrowed(progress, number / len(runs), 1 / len(runs))
            if not constant:
                results = _start(runners[model], np.flip(x, axes), worker, share)
            else:
                if (constant, model) not in kept:
                    kept[constant, model] = _start(runners[model], x, worker, share)()
                results = kept[constant, model].copy
                if not self.keeps_constant and axes == flips[-1]:
                    kept.clear()
            worker.defer(partial(_add, sums, window, results, axes, number + 1 == len(runs)))
            del results  # Its memory serves the next run.


def _constant_values(x: Array) -> bytes | None:
    """Return the channels' values if each has only one. A sparse sample rules that out for nearly all windows."""
    rows = x.reshape(x.shape[1], -1)
    return rows[:, 0].tobytes() if all((some == rows[:, :1]).all() for some in (rows[:, ::997], rows)) else None


def _start(runner: Runner, x: Array, worker: WorkerState, progress: Progress) -> Callable[[], list[Array]]:
    with worker.pool.arguments(runner.plan.arguments) as (buffer,):
        buffer[...] = x
        return runner.start([buffer], worker.pool, progress, worker.timings)


def _add(sums: Sums, window: Box, results: Callable[[], list[Array]], axes: tuple[int, ...], is_last_run: bool) -> None:
    sums.add(window, np.flip(results()[0], axes)[0], is_last_run)


def plan_windows(stage: Blending, limits: TilingLimits, gives_means: bool) -> Job:
    """Return the job whose tiles fit the budget and repeat the fewest windows.

    It `gives_means` if the result is the mean scores as they are.
    """
    fixed, windows = stage.fixed_bytes(limits.threads) + limits.result_bytes, math.prod(map(len, stage.places))
    in_place = fixed + math.prod(stage.grid) * stage.dtype.itemsize
    stage.sums_in_place = gives_means and limits.result_bytes > 0 and in_place <= limits.budget.working
    best = (in_place, windows, stage.grid) if stage.sums_in_place else _best_tiles(stage, limits, fixed)
    stage.peak_bytes, stage.work, lengths = best
    stage.cut_into(lengths)
    room = limits.budget.working - stage.peak_bytes if limits.host_bytes is None else limits.host_bytes // 4
    stage.keeps_constant = stage.work > 1 and stage.scores_bytes <= room
    stage.peak_bytes += stage.scores_bytes * (stage.keeps_constant and limits.host_bytes is None)
    return Job([], [stage], least_work=windows, peak_bytes=stage.peak_bytes)


def _best_tiles(stage: Blending, limits: TilingLimits, fixed: int) -> tuple[int, int, tuple[int, ...]]:
    """Return the memory, the windows that are run and the lengths of the best tiles for sums in cells."""
    options = []
    for axes in product(*(list(_options(stage, axis)) for axis in range(len(stage.cell)))):
        lengths, counts, runs, spans, carried = zip(*axes, strict=True)
        # Open cells: a slab that waits for the next layer of windows, a row that waits for the next row, and a window.
        slabs = (math.prod([*spans[:a], carried[a], *lengths[a + 1 :]]) for a in range(len(axes) - 1))
        voxels = min(sum(slabs) + math.prod(spans), math.prod([spans[0], *lengths[1:]]))
        tiles = math.prod(counts)
        time = math.prod(runs) / tiles * limits.rounds(tiles)
        sums = voxels * stage.voxel_bytes
        if limits.host_bytes is None or sums <= limits.host_bytes:
            options.append((time, tiles, fixed + sums * (limits.host_bytes is None), math.prod(runs), lengths))
    if not options:
        raise OutOfMemoryError("The main memory cannot hold the sums of these windows. A smaller window needs less.")
    if not (fitting := [option for option in options if option[2] <= limits.budget.working]):
        advice = "A smaller window needs less." if stage.slides else "In sliding windows it needs less."
        raise limits.refusal(min(option[2] for option in options), advice)
    return min(fitting)[2:]


def _options(stage: Blending, axis: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield each way to cut an axis.

    That is a tile's length, the number of tiles, the windows that they run, the cells that one window spans, and those
    that it hands on to the next.
    """
    places, cell = stage.places[axis], stage.cell[axis]
    size = stage.grid[axis]
    ends = [(max(window.start, 0) // cell * cell, round_up(window.stop, cell)) for window in places]
    span = max(stop - start for start, stop in ends)
    carried = max((stop - start for (_, stop), (start, _) in pairwise(ends)), default=0)
    for length in tile_lengths(size, cell):
        if length == size or (2 * length >= len(places[0]) and size // length <= _MOST_TILES):
            starts = range(0, size, length)
            runs = sum(len(stage.touching(axis, range(start, min(start + length, size)))) for start in starts)
            yield length, len(starts), runs, min(span, length), min(carried, length)

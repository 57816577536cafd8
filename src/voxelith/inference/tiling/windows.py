"""Runs sliding windows, and blends their scores.

Scores are summed in small cells. Once the last window that touches a cell is done, the cell is reduced and let go.

A window in which each channel has one value, such as air in a clipped CT, is its own mirror image, and is often like
others. The networks run on it once, and their scores are kept for the next such window if the budget has room.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from itertools import pairwise, product

import numpy as np

from voxelith.backends.cpu.driver.linking import Progress
from voxelith.backends.cpu.kernels.volumes.blending import blend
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
from voxelith.plan.data import memory_of
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import Runner
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, Array, DType
from voxelith.shapes.rounding import round_up
from voxelith.system.thread_pool import in_parallel, map_in_parallel
from voxelith.volumes.arrays.boxes import Box, Grid, Index, common, cut, shape_of, slices, whole
from voxelith.volumes.arrays.windows import SlidingWindows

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
        self.keeps_constant = False  # See `plan_windows`.
        self.slides, self.grid, self._steps = windows.slides, tuple(grid), steps
        self._classes = models[0].output.shape[1]
        self._dtype = scores_dtype(models)
        edge = 2 ** (CELL_VOXELS.bit_length() // len(windows.size))
        chunks = (limits.result_chunks.get(axis, 1) for axis in range(2, len(shape)))
        self.cell = tuple(min(n * max(edge // n, 1), size) for n, size in zip(chunks, grid, strict=True))
        self._finishing = finishing(ArrayType((1, self._classes, *self.cell), self._dtype))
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
        x, itemsize = self._models[0].input, self._dtype.itemsize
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
        return (self._classes + 1) * self._dtype.itemsize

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
        leading, tile = self.tiles.box(index)[:2], self.tiles.box(index)[2:]
        axes = [self.touching(axis, cells) for axis, cells in enumerate(tile)]
        count, weights, result = math.prod(map(len, axes)), self._windows.weights(), stores[RESULT]
        sums: dict[Box, Array] = {}  # the classes' weighted scores, and then the weight
        kept: dict[tuple[bytes, int], Array] = {}  # by the latest constant window's values and a network's number
        # The sums are in main memory, so the CPU finishes them.
        finishing = self._finishing.runner(self.plans, None, CompileOptions(threads=1), self._is_frugal)

        def add(window: Box, cells: Sequence[Box], scores: Callable[[], Array], is_last: bool) -> None:
            in_parallel(partial(_add, sums, iter(cells), window, scores(), weights), worker.threads)
            ended = [cell for cell in cells if is_last and window == self._last_window(cell)]
            for first in range(0, len(ended), at_once := self._finishers(worker.threads)):
                some = ended[first : first + at_once]
                found = map_in_parallel(partial(self._reduce, finishing), [sums.pop(cell) for cell in some], at_once)
                for cell, values in zip(some, found, strict=True):
                    result.write((*leading, *cell), values)

        for number, window in enumerate(product(*axes)):
            touched = cut(common(self._rounded_out(window), tile), self.cell)
            if cells := [cell for cell in touched if cell in sums or not result.has((*leading, *cell))]:
                sums |= {c: np.zeros((self._classes + 1, *shape_of(c)), self._dtype) for c in cells if c not in sums}
                share = narrowed(progress, number / count, 1 / count)
                self._run(window, stores[INPUT], worker, share, partial(add, window, cells), kept)

    def _last_window(self, cell: Box) -> Box:
        return tuple(self.touching(axis, cells)[-1] for axis, cells in enumerate(cell))

    def _rounded_out(self, box: Box) -> Box:
        return tuple(range(r.start // n * n, round_up(r.stop, n)) for r, n in zip(box, self.cell, strict=True))

    def _run(
        self,
        window: Box,
        volume: Store,
        worker: WorkerState,
        progress: Progress,
        add: Callable[..., None],
        kept: dict[tuple[bytes, int], Array],
    ) -> None:
        """Run each model on each mirror image of a window.

        `add` gets a function for the scores, and whether they are the last.
        """
        runners, box = self.runners(worker.threads), (*whole(self.shape[:2]), *self._input_box(window))
        dtype = np.result_type(*(runner.plan.arguments[0].dtype for runner in runners))
        x, inside = np.zeros(shape_of(box), dtype), common(box, whole(self.shape))
        x[slices(inside, box)] = volume.read(inside, x[slices(inside, box)])
        flips, constant = self._windows.flips(), _constant_values(x)
        if constant and (constant, 0) not in kept:
            kept.clear()
        for number, (index, axes) in enumerate(runs := list(product(range(len(runners)), flips))):
            share = narrowed(progress, number / len(runs), 1 / len(runs))
            if not constant:
                results = _start(runners[index], np.flip(x, axes), worker, share)
            else:
                if (constant, index) not in kept:
                    (kept[constant, index],) = _start(runners[index], x, worker, share)()
                results = partial(list, [kept[constant, index]])
                if not self.keeps_constant and axes == flips[-1]:
                    kept.clear()
            worker.defer(partial(add, partial(_turned_back, results, axes), number + 1 == len(runs)))
            del results  # Its memory serves the next run.

    def _reduce(self, finishing: Runner, sums: Array) -> Array:
        """Turn a cell's sums into its result.

        A cell at the border is filled up with zeros, so that one plan serves every cell of every volume.
        """
        means, own = np.zeros(*self._finishing.input), slices(whole(sums[:-1].shape))
        np.divide(sums[:-1], sums[-1], out=means[0][own])
        (result,) = finishing.start([means], MemoryPool())()
        return result[slices(whole((*result.shape[:2], *sums.shape[1:])))]


def _constant_values(x: Array) -> bytes | None:
    """Return the channels' values if each has only one. A sparse sample rules that out for nearly all windows."""
    rows = x.reshape(x.shape[1], -1)
    return rows[:, 0].tobytes() if all((some == rows[:, :1]).all() for some in (rows[:, ::997], rows)) else None


def _start(runner: Runner, x: Array, worker: WorkerState, progress: Progress) -> Callable[[], list[Array]]:
    with worker.pool.arguments(runner.plan.arguments) as (buffer,):
        buffer[...] = x
        return runner.start([buffer], worker.pool, progress, worker.timings)


def _turned_back(results: Callable[[], list[Array]], axes: tuple[int, ...]) -> Array:
    return np.flip(results()[0], axes)[0]


def _add(sums: Mapping[Box, Array], cells: Iterator[Box], window: Box, scores: Array, weights: Array, _: int) -> None:
    """Threads share the iterator."""
    for cell in cells:
        part = common(cell, window)
        blend(sums[cell][:, *slices(part, cell)], scores[:, *slices(part, window)], weights[slices(part, window)])


def plan_windows(stage: Blending, limits: TilingLimits) -> Job:
    """Return the job whose tiles fit the budget and repeat the fewest windows."""
    fixed, options = stage.fixed_bytes(limits.threads) + limits.result_bytes, []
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
    *_, stage.peak_bytes, stage.work, lengths = min(fitting)
    stage.cut_into(lengths)
    room = limits.budget.working - stage.peak_bytes if limits.host_bytes is None else limits.host_bytes // 4
    stage.keeps_constant = stage.work > 1 and stage.scores_bytes <= room
    stage.peak_bytes += stage.scores_bytes * (stage.keeps_constant and limits.host_bytes is None)
    return Job([], [stage], least_work=math.prod(map(len, stage.places)), peak_bytes=stage.peak_bytes)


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

"""A job is a list of stages. Each fills named arrays tile by tile, from arrays that earlier ones have filled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from voxelith.backends.cpu.driver.linking import Progress, Timings
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import PlanCache
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.boxes import Box, Grid, Index

# Both have a batch axis and a channel axis.
INPUT, RESULT = "input", "result"


class Store:
    """Where one of a job's arrays is. Some can only be read, and some only written."""

    def read(self, box: Box, into: Array) -> Array:
        """Return a box's contents: in `into`, or in memory of the store's own that has the same layout."""
        raise NotImplementedError

    def write(self, box: Box, data: Array) -> None:
        raise NotImplementedError

    def has(self, box: Box) -> bool:
        """Tell whether an earlier run has written all of a box."""
        return False

    def drop(self) -> None:
        """Free the array, which nothing will read again."""


@dataclass(frozen=True)
class TiledArray:
    """An array that a stage fills. Its grid has one box for each tile."""

    grid: Grid
    dtype: DType

    def index(self, tile: Index) -> Index:
        """Return the index of a tile's box in this array. A stage of one tile may fill arrays of several ranks."""
        return tile if len(self.grid) > 1 else (0,) * len(self.grid.edges)

    def box(self, tile: Index) -> Box:
        return self.grid.box(self.index(tile))


class Overlap(NamedTuple):
    """What a stage does while its kernels run. With a dtype, it reads the next tile's input in that and this order."""

    input_dtype: DType | None = None
    input_order: tuple[int, ...] = ()
    writes_behind: bool = False


@dataclass
class WorkerState:
    """What one process keeps from tile to tile of a stage."""

    threads: int
    timings: Timings | None = None
    pool: MemoryPool = field(default_factory=MemoryPool)
    overlaps: bool = False
    _waiting: Callable[[], None] | None = None

    def defer(self, finish: Callable[[], None] | None) -> None:
        """Take what is left to do once a run has started. If the worker `overlaps`, that waits until the next one has
        started too, or until None is given: a GPU then computes while results leave it and inputs arrive.
        """
        if self.overlaps:
            finish, self._waiting = self._waiting, finish
        if finish:
            finish()


class TilingStage(ABC):
    """`peak_bytes` is what a tile needs, and `work` is in cycles, with what the tiles repeat."""

    computes_layers = True

    def __init__(
        self,
        name: str,
        tiles: Grid,
        sources: Sequence[str],
        results: Mapping[str, TiledArray],
        options: CompileOptions | None = None,
    ) -> None:
        self.name, self.tiles, self.sources, self.results = name, tiles, list(sources), dict(results)
        self.peak_bytes, self.work, self.overlap = 0, 0.0, Overlap()
        self.region_bytes: Sequence[int] = ()  # the most that any tile's plan has in each region, if they differ
        self.options = options or CompileOptions(1)
        self._plans: PlanCache | None = None

    @abstractmethod
    def needs(self, index: Index) -> Sequence[Box]:
        """Return the box that a tile reads of each source."""

    @abstractmethod
    def compute(self, index: Index, stores: Mapping[str, Store], worker: WorkerState, progress: Progress) -> None: ...

    @property
    def plans(self) -> PlanCache:
        """Kernels are compiled when they first run, so a plan that is only asked for its memory costs little."""
        self._plans = PlanCache() if self._plans is None else self._plans
        return self._plans

    def options_for(self, threads: int) -> CompileOptions:
        return self.options if self.options.gpu is not None else replace(self.options, threads=threads)

    def share(self, plans: PlanCache | None) -> None:
        """Use plans and packed weights that outlive the job."""
        self._plans = plans

    def release(self) -> None:
        """Forget the plans and the packed weights."""
        self._plans = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": None}  # Machine code does not travel.


@dataclass(frozen=True)
class Job:
    """`held` are the arrays between stages that stay in memory. The others go to scratch files."""

    graphs: Sequence[object]  # First, so that pickle meets their nodes in order.
    stages: Sequence[TilingStage]
    held: frozenset[str] = frozenset()
    least_work: float = 0
    peak_bytes: int = 0
    scratch_bytes: int = 0

    @property
    def arrays(self) -> dict[str, TiledArray]:
        return {name: blocks for stage in self.stages for name, blocks in stage.results.items()}

    @property
    def is_whole(self) -> bool:
        return len(self.stages) == len(self.stages[0].tiles) == 1


def narrowed(progress: Progress, start: float, share: float) -> Progress:
    """Return a callback for a piece of the work, which begins at `start` and makes up `share` of it."""
    return lambda done: progress(start + share * done)


def lifetimes(stages: Sequence[TilingStage]) -> dict[str, range]:
    """Return the stages during which each array between them exists."""
    first = {name: number for number, stage in enumerate(stages) for name in stage.results if name != RESULT}
    last = {name: number for number, stage in enumerate(stages) for name in stage.sources}
    return {name: range(start, last.get(name, start) + 1) for name, start in first.items()}

"""The stages that read a tile's boxes, run one plan on them, and write its results."""

from abc import abstractmethod
from collections.abc import Mapping

from voxelith.backends.cpu.driver.linking import Progress
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.specialised import Specialised
from voxelith.inference.tiling.stage import INPUT, RESULT, Store, TiledArray, TilingStage, WorkerState
from voxelith.runtime.plan_cache import Runner
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Box, Grid, Index, whole


class CompiledStage(TilingStage):
    """A stage whose every tile is one run of a plan."""

    @abstractmethod
    def tile_runner(self, index: Index, threads: int) -> Runner: ...

    def own_part(self, index: Index, result: Array) -> Array:
        """Return what belongs to a tile of one of its plan's results."""
        return result

    def compute(self, index: Index, stores: Mapping[str, Store], worker: WorkerState, progress: Progress) -> None:
        runner, pool = self.tile_runner(index, worker.threads), worker.pool
        with pool.arguments(runner.plan.arguments) as buffers:
            sources = zip(self.sources, self.needs(index), buffers, strict=True)
            arguments = [stores[name].read(box, buffer) for name, box, buffer in sources]
            results = runner.start(arguments, pool, progress, worker.timings)

        def write() -> None:
            for (name, blocks), result in zip(self.results.items(), results(), strict=True):
                stores[name].write(blocks.box(index), self.own_part(index, result))

        worker.defer(write)


class Whole(CompiledStage):
    """The network as it is, in one piece."""

    def __init__(self, network: Specialised, limits: TilingLimits) -> None:
        self._network, self._order, self._is_frugal = network, limits.input_order, limits.is_frugal
        grid = Grid.regular(network.output.shape, network.output.shape)
        super().__init__(
            network.last_layer, grid, [INPUT], {RESULT: TiledArray(grid, network.output.dtype)}, limits.options
        )
        self.share(limits.plans)

    def needs(self, index: Index) -> list[Box]:
        return [whole(self._network.input.shape)]

    def tile_runner(self, index: Index, threads: int) -> Runner:
        return self._network.runner(self.plans, self._order, self.options_for(threads), self._is_frugal)

"""Runs a 2-D network on the slices of a volume, a batch at a time."""

from collections.abc import Callable

from voxelith.inference.tiling.compiled import Whole
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.overlapping import with_overlap
from voxelith.inference.tiling.specialised import Specialised
from voxelith.inference.tiling.stage import RESULT, Job, TiledArray
from voxelith.plan.data import memory_of
from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import ceil_div
from voxelith.volumes.arrays.boxes import Box, Grid, Index

_BATCH_PIXELS = 1 << 18  # More would only push the layers' tensors out of the caches.


def slices_at_once(depth: int, pixels: int) -> int:
    """Return the size of a batch, such that all batches are about as full."""
    return ceil_div(depth, ceil_div(depth, max(_BATCH_PIXELS // max(pixels, 1), 1))) if depth else 1


class Slices(Whole):
    """Each tile is a batch of slices. The last batch begins early enough to be full, so that one plan serves all."""

    def __init__(self, network: Specialised, depth: int, limits: TilingLimits) -> None:
        super().__init__(network, limits)
        shape, self._count = network.output.shape, network.input.shape[2]
        self.tiles = Grid.regular((*shape[:2], depth, *shape[3:]), shape)
        self.results = {RESULT: TiledArray(self.tiles, network.output.dtype)}

    def needs(self, index: Index) -> list[Box]:
        (box,), stop = super().needs(index), self.tiles.box(index)[2].stop
        return [(*box[:2], range(stop - self._count, stop), *box[3:])]

    def own_part(self, index: Index, result: Array) -> Array:
        return result[:, :, -len(self.tiles.box(index)[2]) :]


def plan_slices(network_for: Callable[[int], Specialised], depth: int, count: int, limits: TilingLimits) -> Job:
    """Return the job with the largest batches that fit, of at most `count` slices."""
    while True:
        stage = Slices(network_for(count), depth, limits)
        memory = memory_of([stage.tile_runner((), limits.threads).plan], overlaps=True)
        stage.peak_bytes, stage.work = memory.total, len(stage.tiles) * count
        if (peak := stage.peak_bytes + limits.result_bytes) <= limits.budget.working:
            return with_overlap(Job([], [stage], least_work=depth, peak_bytes=peak), limits)
        if count == 1:
            raise limits.refusal(peak, "In sliding windows it needs less.")
        count //= 2

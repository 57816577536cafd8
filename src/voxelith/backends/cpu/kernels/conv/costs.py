"""The parts of the cost model that several kernels share, in cycles of one core. `cost_table` has its constants."""

from functools import cache

from voxelith.backends.cpu.kernels.conv.layer import RegisterTile
from voxelith.backends.cpu.kernels.conv.product import filter_runs
from voxelith.backends.cpu.targets import Target
from voxelith.plan.tensor import CACHE_LINE

_FMA_LATENCY = 4
_LOADS_PER_CYCLE = 2
_SHARED_CACHE_BYTES = 8 << 20


def step_cycles(target: Target, tile: RegisterTile, unaligned: float = 0) -> float:
    """Estimate one `Accumulators.add`, when this share of its vectors is unaligned and may span two cache lines."""
    loads = tile.scalars + tile.vectors * (target.costs.vector_load + unaligned * target.vector_bytes / CACHE_LINE)
    arithmetic, memory = tile.scalars * tile.vectors / target.fmas_per_cycle, loads / _LOADS_PER_CYCLE
    return max(arithmetic, memory, _FMA_LATENCY) + target.costs.not_overlapped * min(arithmetic, memory)


@cache
def row_step_cycles(target: Target, tile: RegisterTile, filters: int, width_taps: int) -> float:
    """Estimate the cycles to add one tap of one channel to every filter, for one vector of voxels."""
    return sum(
        (stop - start)
        // size
        * step_cycles(target, RegisterTile(size, tile.vectors), 1 - 1 / width_taps)
        / tile.vectors
        for start, stop, size in filter_runs(filters, tile)
    )


def spill_cycles(target: Target, slot_bytes: int, weight_bytes: int) -> float:
    """Estimate the cycles that a Winograd block loses by not fitting in the core's own cache.

    Its weights pass through the cache once, and evict the slots that lack room. The weights' own transfer hides behind
    the arithmetic, unless they come all the way from memory.
    """
    room = 1.1 * target.cache_bytes
    if slot_bytes + weight_bytes <= room:
        return 0
    evicted = min(max(slot_bytes + min(weight_bytes, slot_bytes) - room, 0) / target.cache_bytes, 1)
    exposed = 1 if weight_bytes > _SHARED_CACHE_BYTES else 0.2
    return (exposed * weight_bytes + 3 * evicted * slot_bytes) / target.shared_cache_bytes_per_cycle

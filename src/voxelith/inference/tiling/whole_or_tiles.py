"""Plans a network's exact result: in one piece where that fits, if need be by a lean plan, and otherwise in tiles."""

from dataclasses import replace

from voxelith.inference.tiling.compiled import Whole
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.overlapping import with_overlap
from voxelith.inference.tiling.specialised import Specialised
from voxelith.inference.tiling.stage import Job

_SPARE_SHARE = 8  # So much of a large budget is left for the tiles that are being read and written.
_LEAST_LEAN_BYTES = 8 << 20  # A smaller plan has no tensors that are worth cutting.


def _whole(network: Specialised, limits: TilingLimits) -> Whole:
    whole = Whole(network, limits)
    memory = whole.tile_runner((), limits.threads).plan.memory
    whole.peak_bytes, whole.work = memory.total - limits.input_is_at_hand * memory.arguments, 1
    return whole


def plan_exact(network: Specialised, limits: TilingLimits) -> Job:
    budget, whole = limits.budget, _whole(network, limits)
    if _LEAST_LEAN_BYTES < budget.working < whole.peak_bytes < 2 * budget.working and limits.options.gpu is None:
        whole = _whole(network, replace(limits, options=replace(limits.options, is_lean=True)))
    in_one_piece = Job([], [whole], least_work=1, peak_bytes=whole.peak_bytes)
    if whole.peak_bytes <= budget.working and limits.workers == 1 and not limits.may_grow:
        return in_one_piece

    # These need the graph and the compiler, which a run in one piece may do without.
    from voxelith.inference.tiling.network import tileable
    from voxelith.inference.tiling.planner import TilePlanner

    whole.release()
    tiled = tileable(*network.built.get())
    planner = TilePlanner(tiled, limits)
    # A network with totals runs in many stages, of which only the first and the last would gain from overlapping.
    spare = planner.working // _SPARE_SHARE * (not tiled.totals and limits.slow_input is not None)
    if spare > budget.least_for_tiles and (job := TilePlanner(tiled, replace(limits, budget=budget.less(spare))).job()):
        return with_overlap(job, limits)
    if planner.working >= budget.least_for_tiles and (job := planner.job()):
        return with_overlap(job, limits)
    if whole.peak_bytes <= budget.working:
        return in_one_piece
    raise limits.refusal(min(whole.peak_bytes, planner.least_bytes() + limits.result_bytes))

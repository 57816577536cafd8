"""Gives each tensor of a program a place in memory. Tensors that are never alive together share bytes.

Region 0 is the arena. Every result starts a region of its own, which leaves with it; until the result is written, that
region is as good a place as any for earlier tensors. So a chain of layers needs two tensors' worth, result included.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from voxelith.backends.common.steps import Step
from voxelith.plan.tensor import CACHE_LINE, Tensor
from voxelith.shapes.rounding import round_up


@dataclass(frozen=True)
class MemoryPlan:
    region_bytes: list[int]
    places: dict[Tensor, tuple[int, int]]  # region and offset


def plan_memory(
    steps: Sequence[Step], inputs: Sequence[Tensor], results: Sequence[Tensor], results_grow: bool = True
) -> MemoryPlan:
    """A result's region may grow beyond the result only if the caller can give the rest back."""
    lifetimes: dict[Tensor, range] = {}
    for index, step in enumerate(steps):
        for tensor in (tensor.owner for tensor in step.tensors):
            if tensor.data is None and tensor not in inputs:
                lifetimes[tensor] = range(lifetimes[tensor].start if tensor in lifetimes else index, index + 1)

    end = len(steps) + 1
    plan = MemoryPlan([0], {})
    # For each region and step, the spans of bytes that are in use.
    taken: list[list[list[tuple[int, int]]]] = [[[] for _ in range(end)] for _ in range(1 + len(results))]

    def put(tensor: Tensor, lifetime: range, region: int, offset: int) -> None:
        stop = offset + round_up(tensor.nbytes, CACHE_LINE)
        plan.places[tensor] = region, offset
        plan.region_bytes[region] = max(plan.region_bytes[region], stop)
        for index in lifetime:
            taken[region][index].append((offset, stop))

    for region, result in enumerate(results, start=1):
        plan.region_bytes.append(0)
        put(result, range(lifetimes.pop(result, range(1)).start, end), region, 0)

    # The largest first, and among equals the latest, which is the one most tightly bound by the results.
    for tensor, lifetime in sorted(lifetimes.items(), key=lambda item: (-item[0].nbytes, -item[1].stop)):
        options = []
        for region, size in enumerate(plan.region_bytes):
            if region and not results_grow and size < tensor.nbytes:
                continue
            offset = _first_gap({span for index in lifetime for span in taken[region][index]}, tensor.nbytes)
            options.append((max(offset + round_up(tensor.nbytes, CACHE_LINE) - size, 0), region, offset))
        _, region, offset = min(option for option in options if results_grow or not (option[0] and option[1]))
        put(tensor, lifetime, region, offset)
    return plan


def _first_gap(spans: set[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, stop in sorted(spans):
        if start - offset >= size:
            break
        offset = max(offset, stop)
    return offset

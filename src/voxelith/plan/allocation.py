"""Gives each result and temporary a place in memory. Tensors that are never alive together share bytes.

Region 0 is the arena. Every result starts a region of its own, which leaves with it; until the result is written, that
region is as good a place as any for earlier tensors. So a chain of layers needs two tensors' worth, result included.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from voxelith.plan.tensor import CACHE_LINE, Tensor
from voxelith.shapes.rounding import round_up

_GOOD_ENOUGH = 1.05


class ResultRegions(Enum):
    """What a result's region may hold before the result."""

    NOTHING = auto()
    WHAT_FITS = auto()
    ANYTHING = auto()  # The region may outgrow the result, so the caller must be able to give the rest back.


class Allocation(NamedTuple):
    region_bytes: list[int]
    places: dict[Tensor, tuple[int, int]]  # region and offset


def allocate(
    lifetimes: Mapping[Tensor, range], results: Sequence[Tensor], policy: ResultRegions, leading: int, pause: int
) -> Allocation:
    """Place the tensors that have these lifetimes, which count launches. The results are among them.

    The regions of the first `leading` results may leave at the launch numbered `pause`.

    The largest tensors go first. Among equals, the latest is most tightly bound by the results, but the earliest by the
    skips of a U-Net. Either order can leave a gap of a whole tensor where the other leaves none, so both are tried.
    """
    fixed = set(results)
    others = [tensor for tensor in lifetimes if tensor not in fixed]
    latest_first = sorted(others, key=lambda tensor: (-tensor.nbytes, -lifetimes[tensor].stop))
    earliest_first = sorted(others, key=lambda tensor: (-tensor.nbytes, lifetimes[tensor].start))
    first = _in_order(latest_first, lifetimes, results, policy, leading, pause)
    if sum(first.region_bytes) <= _GOOD_ENOUGH * _most_alive(lifetimes):
        return first
    second = _in_order(earliest_first, lifetimes, results, policy, leading, pause)
    return min(first, second, key=lambda allocation: sum(allocation.region_bytes))


def _most_alive(lifetimes: Mapping[Tensor, range]) -> int:
    """Return the most bytes that are in use at once, which no allocation can undercut."""
    changes = Counter[int]()
    for tensor, launches in lifetimes.items():
        changes[launches.start] += tensor.nbytes
        changes[launches.stop] -= tensor.nbytes
    return max(accumulate(changes[launch] for launch in sorted(changes)), default=0)


def _in_order(
    others: Sequence[Tensor],
    lifetimes: Mapping[Tensor, range],
    results: Sequence[Tensor],
    policy: ResultRegions,
    leading: int,
    pause: int,
) -> Allocation:
    allocation = Allocation([0] * (1 + len(results)), {})
    taken: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)  # spans of bytes, by region and launch

    def put(tensor: Tensor, region: int, offset: int) -> None:
        stop = offset + round_up(tensor.nbytes, CACHE_LINE)
        allocation.places[tensor] = region, offset
        allocation.region_bytes[region] = max(allocation.region_bytes[region], stop)
        for launch in lifetimes[tensor]:
            taken[region, launch].append((offset, stop))

    def best_place(tensor: Tensor) -> tuple[int, int]:
        """Return the place that makes its region grow least."""
        options = []
        for region, size in enumerate(allocation.region_bytes[: 1 if policy == ResultRegions.NOTHING else None]):
            may_grow = not region or policy == ResultRegions.ANYTHING
            has_left = 0 < region <= leading and lifetimes[tensor].stop > pause
            if not has_left and (may_grow or size >= tensor.nbytes):
                spans = {span for launch in lifetimes[tensor] for span in taken.get((region, launch), ())}
                offset = _first_gap(spans, tensor.nbytes)
                if (growth := offset + round_up(tensor.nbytes, CACHE_LINE) - size) <= 0:
                    return region, offset
                options += [(growth, region, offset)] * may_grow
        return min(options)[1:]

    for region, result in enumerate(results, start=1):
        put(result, region, 0)
    for tensor in others:
        put(tensor, *best_place(tensor))
    return allocation


def _first_gap(spans: set[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, stop in sorted(spans):
        if start - offset >= size:
            break
        offset = max(offset, stop)
    return offset

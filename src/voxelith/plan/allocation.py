"""Gives each result and temporary a place in memory. Tensors that are never alive together share bytes.

Region 0 is the arena. Every result starts a region of its own, which leaves with it; until the result is written, that
region is as good a place as any for earlier tensors.

Two tensors also share bytes while both are alive in an `Overlay`. A series of such tensors is placed as one cluster.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from voxelith.plan.tensor import CACHE_LINE, Tensor
from voxelith.shapes.dtypes import STORED_HALF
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


class Overlay(NamedTuple):
    """A temporary that is written over an earlier one while that is being read for the last time."""

    earlier: Tensor
    later: Tensor
    shift: int  # the bytes from the earlier one's start to the later one's

    @property
    def shared_bytes(self) -> int:
        return max(min(self.earlier.nbytes, self.shift + self.later.nbytes) - max(self.shift, 0), 0)


_Cluster: TypeAlias = dict[Tensor, int]  # tensors in the order of their lives, each at an offset that is not negative


def allocate(
    lifetimes: Mapping[Tensor, range],
    overlays: Sequence[Overlay],
    results: Sequence[Tensor],
    policy: ResultRegions,
    leading: int,
    pause: int,
) -> Allocation:
    """Place the tensors that have these lifetimes, which count launches. The results are among them.

    The regions of the first `leading` results may leave at the launch numbered `pause`.

    The largest clusters go first. Among equals, the latest is most tightly bound by the results, but the earliest by
    the skips of a U-Net. Either order can leave a gap of a whole tensor where the other leaves none, so both are tried.
    """
    fixed = set(results)
    clusters = _clusters([tensor for tensor in lifetimes if tensor not in fixed], overlays)
    latest_first = sorted(clusters, key=lambda each: (-_extent(each), -max(lifetimes[x].stop for x in each)))
    earliest_first = sorted(clusters, key=lambda each: (-_extent(each), min(lifetimes[x].start for x in each)))
    first = _in_order(latest_first, lifetimes, results, policy, leading, pause)
    if sum(first.region_bytes) <= _GOOD_ENOUGH * _most_alive(lifetimes, overlays):
        return first
    second = _in_order(earliest_first, lifetimes, results, policy, leading, pause)
    return min(first, second, key=lambda allocation: sum(allocation.region_bytes))


def _clusters(tensors: Sequence[Tensor], overlays: Sequence[Overlay]) -> list[_Cluster]:
    following, followers = {each.earlier: each for each in overlays}, {each.later for each in overlays}
    clusters = []
    for tensor in (x for x in tensors if x not in followers):
        offsets = {(last := tensor): 0}
        while overlay := following.get(last):
            offsets[last := overlay.later] = offsets[overlay.earlier] + overlay.shift
        lowest = min(offset - _margin(x) for x, offset in offsets.items())
        clusters.append({x: offset - lowest for x, offset in offsets.items()})
    return clusters


def _margin(tensor: Tensor) -> int:
    """Return the bytes on either side of a tensor that must be safe to read. They may belong to another."""
    return CACHE_LINE if tensor.dtype == STORED_HALF else 0


def _extent(cluster: _Cluster) -> int:
    return max(offset + round_up(x.nbytes, CACHE_LINE) + _margin(x) for x, offset in cluster.items())


def _most_alive(lifetimes: Mapping[Tensor, range], overlays: Sequence[Overlay]) -> int:
    """Return the most bytes that are in use at once, which no allocation can undercut."""
    changes = Counter[int]()
    for tensor, launches in lifetimes.items():
        changes[launches.start] += tensor.nbytes
        changes[launches.stop] -= tensor.nbytes
    for overlay in overlays:
        changes[lifetimes[overlay.later].start] -= overlay.shared_bytes
        changes[lifetimes[overlay.earlier].stop] += overlay.shared_bytes
    return max(accumulate(changes[launch] for launch in sorted(changes)), default=0)


def _in_order(
    clusters: Sequence[_Cluster],
    lifetimes: Mapping[Tensor, range],
    results: Sequence[Tensor],
    policy: ResultRegions,
    leading: int,
    pause: int,
) -> Allocation:
    allocation = Allocation([0] * (1 + len(results)), {})
    taken: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)  # spans of bytes, by region and launch

    def put(cluster: _Cluster, region: int, start: int) -> None:
        allocation.region_bytes[region] = max(allocation.region_bytes[region], start + _extent(cluster))
        for tensor, offset in cluster.items():
            allocation.places[tensor] = region, start + offset
            span = start + offset, start + offset + round_up(tensor.nbytes, CACHE_LINE)
            for launch in lifetimes[tensor]:
                taken[region, launch].append(span)

    def first_gap(cluster: _Cluster, region: int) -> int:
        """Return the lowest start at which none of the cluster's tensors meets one that is alive beside it."""
        barred = {
            (low - offset - tensor.nbytes, high - offset)
            for tensor, offset in cluster.items()
            for low, high in {span for launch in lifetimes[tensor] for span in taken.get((region, launch), ())}
        }
        start = 0
        for after, before in sorted(barred):
            if start <= after:
                break
            start = max(start, before)
        return start

    def best_place(cluster: _Cluster) -> tuple[int, int]:
        """Return the place that makes its region grow least."""
        options, extent, stop = [], _extent(cluster), max(lifetimes[x].stop for x in cluster)
        for region, size in enumerate(allocation.region_bytes[: 1 if policy == ResultRegions.NOTHING else None]):
            may_grow = not region or policy == ResultRegions.ANYTHING
            has_left = 0 < region <= leading and stop > pause
            if not has_left and (may_grow or size >= extent):
                start = first_gap(cluster, region)
                if (growth := start + extent - size) <= 0:
                    return region, start
                options += [(growth, region, start)] * may_grow
        return min(options)[1:]

    for region, result in enumerate(results, start=1):
        put({result: 0}, region, 0)
    for cluster in clusters:
        put(cluster, *best_place(cluster))
    return allocation

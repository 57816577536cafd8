"""Ranks every tile shape of a part at once, by scaling the part's plan for the whole volume.

A tile computes a share of each layer, which its halo fixes. That share scales the layer's launches and the buffers that
they write. A share is a product of one factor for each axis, so the results for all shapes are outer products. This
only shortlists shapes: the planner then asks the plans of those few for their time and their memory.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

from voxelith.inference.tiling.limits import tile_lengths
from voxelith.inference.tiling.parts import Part, Trace
from voxelith.inference.tiling.specialised import dense_request
from voxelith.inference.tiling.totals import COMBINING_BYTES
from voxelith.ir import Graph, Node, Value
from voxelith.plan.data import Plan, Role
from voxelith.runtime.compiling import compile_plan
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import PlanCache
from voxelith.shapes.dtypes import Array

_NODE_CYCLES = 4e5  # It takes Python about so long to build a node of a tile's graph, and to find the graph's plan.
_SAMPLES = 5  # tiles along each axis, whose halos stand for all
_SMALL_MULTIPLES = (0, 1, 1.25, 1.5, 2)  # of the fewest bytes


def nbytes(x: Value) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


@dataclass(frozen=True)
class TileShape:
    """Times are in cycles of one core, and for all tiles unless they say otherwise."""

    lengths: tuple[int, ...]  # along every axis of the root
    bytes: float
    kernel_cycles: float
    other_cycles: float  # for reading, writing and Python
    largest_tile_cycles: float  # for the kernels of one tile

    @property
    def cycles(self) -> float:
        return self.kernel_cycles + self.other_cycles

    def cycles_given(self, largest_tile: Plan) -> float:
        """Return the time as corrected by a real plan, which knows how well this shape fills vectors and blocks."""
        return self.kernel_cycles * largest_tile.cycles / (self.largest_tile_cycles or 1) + self.other_cycles


class TileShapes:
    """`prices` are the cycles for each byte that is read of a source, or written of the root.

    `slots` gives the time that all workers spend on so many tiles, idle or not, in units of one tile's.
    `layer_cycles` has the time of each value's launches for the whole volume.
    """

    def __init__(
        self,
        part: Part,
        options: CompileOptions,
        prices: Mapping[Value, float],
        multiples: Mapping[int, int],
        slots: Callable[[Array], Array],
    ) -> None:
        self._part, shape, self._share = part, part.root.shape, cache(self._find_share)
        self._lengths = {axis: np.array(tile_lengths(shape[axis], multiples.get(axis, 1))) for axis in part.axes}
        counts = {axis: -(-shape[axis] // lengths) for axis, lengths in self._lengths.items()}
        self._traces: dict[int, Trace] = {}
        for axis, lengths in self._lengths.items():
            starts = ((np.arange(_SAMPLES) + 0.5) / _SAMPLES * counts[axis][:, None]).astype(int) * lengths[:, None]
            self._traces[axis] = part.trace(axis, starts, np.minimum(starts + lengths[:, None], shape[axis]))

        plan, layers = _whole_plan(part, options)
        self.layer_cycles = dict.fromkeys(layers, 0.0)
        for launch, y in zip(plan.launches, layers, strict=True):
            self.layer_cycles[y] += 0 if launch.is_repair else launch.cycles
        tiles = math.prod(np.ix_(*(counts[axis].astype(float) for axis in part.axes)), start=np.ones(()))
        mean, largest = (
            sum(cycles * self._share(y, statistic) for y, cycles in self.layer_cycles.items()) + 0 * tiles
            for statistic in (np.mean, np.max)
        )
        other = sum(prices[x] * nbytes(x) * self._share(x, np.mean) for x in part.sources)
        other = other + prices[part.root] * nbytes(part.root) / tiles + _NODE_CYCLES * (1 + len(part.nodes))
        self._times = mean * slots(tiles), other * slots(tiles), largest
        self._cycles, self._bytes = self._times[0] + self._times[1], self._peak(plan, layers) + 0 * tiles
        for total in part.network.totals.get(part.root, ()):
            shares = math.prod(np.ix_(*(counts[axis] if axis in total.axes else [1] for axis in part.axes)))
            self._bytes = np.maximum(self._bytes, COMBINING_BYTES * math.prod(total.values[0].shape) * shares)
        self._share.cache_clear()

    def best(self, limit: float) -> TileShape:
        return self.quickest(limit, 1)[0]

    def quickest(self, limit: float, count: int) -> list[TileShape]:
        """Return up to so many of the quickest shapes within the limit of bytes, or else one of the smallest."""
        return self._ranked(self._cycles, limit, count)

    def small(self) -> list[TileShape]:
        """Return shapes of which any may prove the leanest, since a tile's shape picks the kernels and their packing.

        Prices vary with the budget and play no part here. So the budget that a refusal names meets the same shapes.
        """
        limits = (times * self._bytes.min() for times in _SMALL_MULTIPLES)
        return list(dict.fromkeys(self._ranked(self._times[0], limit, 1)[0] for limit in limits))

    def _ranked(self, cycles: Array, limit: float, count: int) -> list[TileShape]:
        if not (fits := self._bytes <= limit).any():
            fits, count = self._bytes <= 1.05 * self._bytes.min(), 1
        order = np.argsort(np.where(fits, cycles, np.inf), axis=None, kind="stable")
        return [self._shape(np.unravel_index(flat, fits.shape)) for flat in order[: min(count, fits.sum())]]

    def _shape(self, at: tuple[Any, ...]) -> TileShape:
        chosen = {axis: int(lengths[i]) for (axis, lengths), i in zip(self._lengths.items(), at, strict=True)}
        lengths = tuple(chosen.get(axis, size) for axis, size in enumerate(self._part.root.shape))
        return TileShape(lengths, *(float(np.asarray(table)[at]) for table in (self._bytes, *self._times)))

    def _find_share(self, value: Value, statistic: Callable[..., Array]) -> Any:
        """Return how much of a value one tile covers, for each tile shape."""
        part, first, share = self._part, self._part.first(value), np.ones(())
        for axis, leader in part.follows[first].items():
            starts, stops = self._traces[leader][first, axis]
            along = statistic(stops - starts, axis=1) / value.shape[axis]
            share = share * along.reshape([-1 if other == leader else 1 for other in part.axes])
        return share

    def _peak(self, plan: Plan, layers: list[Value]) -> Any:
        """Return the most bytes that are alive during any launch."""
        sizes = [
            (buffer.lifetime, buffer.tensor.nbytes * self._share(layers[buffer.lifetime.start], np.max))
            for buffer in plan.buffers
            if buffer.role in (Role.TEMPORARY, Role.RESULT) and layers
        ]
        alive = (sum(size for lifetime, size in sizes if start in lifetime) for start in {r.start for r, _ in sizes})
        return reduce(np.maximum, alive, np.ones(())) + sum(
            nbytes(x) * self._share(x, np.max) for x in self._part.sources
        )


def _whole_plan(part: Part, options: CompileOptions) -> tuple[Plan, list[Value]]:
    """Return the part's plan for the whole volume, and for each launch the value whose share scales it."""
    new = {x: Value(None, x.type) for x in (*part.sources, *part.constants)}
    inputs = list(new.values())
    for number, node in enumerate(part.nodes):
        made = Node.typed(node.op, [new[x] for x in node.inputs], [y.type for y in node.outputs], str(number))
        new = dict(zip(node.outputs, made.outputs, strict=True)) | new
    constants, orders = [part.network.constants[x] for x in part.constants], [None] * len(part.sources)
    plan = compile_plan(dense_request(PlanCache(), Graph([new[part.root]], inputs), orders, constants, options), {})
    layers = [part.root]
    for launch in reversed(plan.launches):  # A copy that belongs to no layer goes with the launch after it.
        layers.append(layers[-1] if launch.layer is None else part.nodes[int(launch.layer)].outputs[0])
    return plan, layers[:0:-1]

"""The stages whose tiles together give exactly what one run on the whole volume would."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

import numpy as np

from voxelith.backends.cpu.driver.linking import Progress
from voxelith.inference.tiling.compiled import CompiledStage
from voxelith.inference.tiling.network import Network
from voxelith.inference.tiling.parts import Part
from voxelith.inference.tiling.specialised import dense_request
from voxelith.inference.tiling.stage import INPUT, RESULT, Store, TiledArray, TilingStage, WorkerState
from voxelith.inference.tiling.totals import COMBINING_BYTES, Total
from voxelith.ir import Graph, Value
from voxelith.plan.data import Plan
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import Runner
from voxelith.shapes import TensorType
from voxelith.volumes.arrays.boxes import Box, Grid, Index, shape_of, whole


def array_name(network: Network, value: Value) -> str:
    if value is network.input:
        return INPUT
    assert value.node
    return f"{network.order[value.node]}.{value.node.outputs.index(value)}"


class Tiles(CompiledStage):
    """A part's root, which goes to the array `name` unless that is None, and each tile's shares of its totals."""

    def __init__(
        self, part: Part, lengths: Sequence[int], name: str | None, order: Sequence[int], options: CompileOptions
    ) -> None:
        network, root = part.network, part.root
        self._part, self._stores_root = part, name is not None
        tiles = Grid.regular(root.shape, lengths)
        self.totals = [] if name == RESULT else network.totals.get(root, [])
        results = {name: TiledArray(tiles, root.dtype)} if name else {}
        for total in self.totals:
            shares = total.shares(Value(None, TensorType(tuple(lengths), root.dtype)))
            results |= {
                _shares_name(network, y): TiledArray(total.grid(tiles), share.dtype)
                for y, share in zip(total.values, shares, strict=True)
            }
        super().__init__(network.name(root), tiles, [array_name(network, x) for x in part.sources], results, options)
        self._orders = [order if x is network.input else None for x in part.sources]
        edges = {axis: np.array(tiles.edges[axis]) for axis in part.axes}
        self._traces = {axis: part.trace(axis, ends[:-1], ends[1:]) for axis, ends in edges.items()}

    def repeats(self, y: Value) -> float:
        """Return how often each cell of a value is computed, on average."""
        shares = {leader: np.ones(self.tiles.counts[leader]) for leader in self._traces}
        for axis, leader in self._part.follows[first := self._part.first(y)].items():
            starts, stops = self._traces[leader][first, axis]
            shares[leader] *= (stops - starts) / y.shape[axis]
        return float(math.prod(along.sum() for along in shares.values()))

    def needs(self, index: Index) -> list[Box]:
        return [self._part.box(x, self._traces, index) for x in self._part.sources]

    def graph(self, index: Index) -> Graph:
        root, inputs = self._part.build(self._traces, index, self.tiles.box(index))
        return Graph([*[root] * self._stores_root, *(y for total in self.totals for y in total.shares(root))], inputs)

    def tile_runner(self, index: Index, threads: int) -> Runner:
        constants = [self._part.network.constants[x] for x in self._part.constants]
        request = dense_request(self.plans, self.graph(index), self._orders, constants, self.options_for(threads))
        return self.plans.runner(request, is_frugal=True)

    def sample_plans(self, threads: int, thoroughly: bool) -> list[Plan]:
        """Return the plan of the largest tile, and `thoroughly` those of the tiles at the borders too."""
        axes: list[Iterable[int]] = [[0]] * len(self.tiles.counts)
        for axis, trace in self._traces.items():
            last = self.tiles.counts[axis] - 1
            largest = int(np.argmax(sum((stops - starts) / x.shape[a] for (x, a), (starts, stops) in trace.items())))
            axes[axis] = {0, largest, last} if thoroughly else {largest}
        return [self.tile_runner(index, threads).plan for index in product(*axes)]


def _shares_name(network: Network, value: Value) -> str:
    return f"{array_name(network, value)}-shares"


class Combination(TilingStage):
    """The stage that combines the tiles' shares of a total into its values."""

    computes_layers = False

    def __init__(self, network: Network, total: Total, tiles: Tiles) -> None:
        results = {array_name(network, y): TiledArray(Grid.regular(y.shape, y.shape), y.dtype) for y in total.values}
        sources = [_shares_name(network, y) for y in total.values]
        super().__init__(network.name(total.values[0]), next(iter(results.values())).grid, sources, results)
        self._total, self._shares, self._tiles = total, [tiles.results[name] for name in sources], tiles.tiles
        self.peak_bytes = COMBINING_BYTES * math.prod(self._shares[0].grid.shape)

    def needs(self, index: Index) -> list[Box]:
        return [whole(shares.grid.shape) for shares in self._shares]

    def compute(self, index: Index, stores: Mapping[str, Store], worker: WorkerState, progress: Progress) -> None:
        sources = zip(self.sources, self.needs(index), self._shares, strict=True)
        shares = [stores[name].read(box, np.empty(shape_of(box), blocks.dtype)) for name, box, blocks in sources]
        for name, value in zip(self.results, self._total.combine(shares, self._tiles), strict=True):
            stores[name].write(whole(value.shape), value)

"""Chooses which values to store between stages, and each stage's tiles, for the least time within a budget.

Storing a value costs its transfer. Not storing it costs a wider halo, and computing it again for each stage that reads
it. The search starts with every layer stored, which needs the least memory, and drops each store that does not pay.
"""

import math
from collections.abc import Collection, Sequence

from voxelith.inference.tiling.exact import Combination, Tiles, array_name
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.network import Network
from voxelith.inference.tiling.parts import Part
from voxelith.inference.tiling.stage import RESULT, Job, TiledArray, TilingStage, lifetimes
from voxelith.inference.tiling.tile_shapes import TileShape, TileShapes, nbytes
from voxelith.ir import Value
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.slicing import Assemble, Slice
from voxelith.ops.views import Broadcast, Constant, Reshape, Transpose
from voxelith.plan.data import Memory, memory_of

_HELD_SHARE = 1 / 3  # of the working memory, for arrays between stages
_MEMORY_CYCLES, _FILE_CYCLES = 0.5, 1.5  # to move a byte, while the other threads wait
_NO_ROOM = 20  # times the price, for what the disk cannot hold. If it still pays, the user should find a larger disk.
_PROHIBITIVE = 1e6
_TRIES, _SHORTLIST = 4, 4
_LIGHT = (Reshape, Transpose, Slice, Broadcast, Constant, Elementwise, Assemble)  # These are no layers of their own.

_Goal = tuple[Value, str | None]  # a stage's root and the array that it goes to, unless only its totals are wanted


class TilePlanner:
    def __init__(self, network: Network, limits: TilingLimits) -> None:
        self._network, self._limits = network, limits
        self.working = limits.budget.working - limits.result_bytes
        main = self.working if limits.host_bytes is None else limits.host_bytes
        self._most_held, self._counts_held = main * _HELD_SHARE * limits.may_hold, limits.host_bytes is None
        self._storable = _storable(network)
        self._known_shapes: dict[object, TileShapes] = {}

    def job(self) -> Job | None:
        choices = [self._cheapest_stores()]
        if not self._network.totals:
            choices = sorted([set(), *choices], key=lambda stored: sum(map(self._cycles, self._parts(stored).items())))
        attempts = [*((stored, self._most_held) for stored in choices), (set(self._storable), 0)]
        return next(filter(None, (self._job(stored, most_held) for stored, most_held in attempts)), None)

    def least_bytes(self) -> int:
        """Return working memory in which `job` is sure to succeed, since its last attempt measures these same tiles."""
        least = self._limits.budget.least_for_tiles
        for item in self._parts(self._storable).items():
            least = max(least, self._measure(self._leanest(*item, enough=least)))
        return least

    def _parts(self, stored: Collection[Value]) -> dict[_Goal, Part]:
        """Return the parts in the order in which they run."""
        network = self._network
        roots = [x for x in network.graph.names if x in stored or x in network.totals]
        names = [(x, array_name(network, x) if x in stored else None) for x in roots]
        return {(x, name): Part(network, x, stored) for x, name in [*names, (network.output, RESULT)]}

    def _cheapest_stores(self) -> set[Value]:
        network, stored = self._network, set(self._storable)
        parts, count = self._parts(stored), math.inf
        while len(stored) < count:
            count = len(stored)
            for x in sorted((x for x in self._storable if x in stored), key=nbytes, reverse=True):
                before = {key: part for key, part in parts.items() if x is part.root or x in part.sources}
                keys = [key for key in before if key[0] is not x] + [(x, None)] * (x in network.totals)
                after = {key: Part(network, key[0], stored - {x}) for key in keys}
                if sum(map(self._cycles, after.items())) < sum(map(self._cycles, before.items())):
                    stored.remove(x)
                    parts = {key: part for key, part in parts.items() if key not in before} | after
        return stored

    def _cycles(self, item: tuple[_Goal, Part]) -> float:
        limit = self.working - self._counts_held * self._most_held / 2
        shape = self._shapes(*item).best(limit)
        return shape.cycles * (1 if shape.bytes <= limit else _PROHIBITIVE * shape.bytes / limit)

    def _shapes(self, key: _Goal, part: Part) -> TileShapes:
        if (known := (key, frozenset(part.sources))) not in self._known_shapes:
            (root, name), limits = key, self._limits
            prices = {x: self._price(x) for x in part.sources} | {root: self._price(root) if name else 0}
            if name not in (None, RESULT) and 2 * nbytes(root) > max(limits.scratch_free, self._most_held):
                prices[root] *= _NO_ROOM
            chunks = limits.result_chunks if name == RESULT else {}
            self._known_shapes[known] = TileShapes(
                part, limits.options, prices, chunks, lambda tiles: limits.rounds(tiles) * limits.workers
            )
        return self._known_shapes[known]

    def _price(self, x: Value) -> float:
        return self._limits.options.threads * (_MEMORY_CYCLES if 2 * nbytes(x) <= self._most_held else _FILE_CYCLES)

    def _job(self, stored: Collection[Value], most_held: float) -> Job | None:
        parts = self._parts(stored)
        drafts = [self._tiles(*item, self._shapes(*item).best(self.working)) for item in parts.items()]
        held, held_bytes = _held([s for tiles in drafts for s in (tiles, *self._combinations(tiles))], most_held)
        held_bytes = [size * self._counts_held for size in held_bytes]
        stages: list[TilingStage] = []
        for key, part in parts.items():
            if not (tiles := self._fit(key, part, self.working - held_bytes[len(stages)])):
                return None
            stages += [tiles, *self._combinations(tiles)]
        if (peak := max(map(sum, zip(_peaks(stages), held_bytes, strict=True)))) > self.working:
            return None
        sizes = {name: _bytes(blocks) for stage in stages for name, blocks in stage.results.items() if name not in held}
        spans = lifetimes(stages).items()
        scratch = max(sum(sizes.get(name, 0) for name, span in spans if at in span) for at in range(len(stages)))
        once: dict[Value, float] = {}
        for y, cycles in (pair for item in parts.items() for pair in self._shapes(*item).layer_cycles.items()):
            once[y] = min(once.get(y, cycles), cycles)
        return Job([self._network.graph], stages, held, sum(once.values()), peak + self._limits.result_bytes, scratch)

    def _fit(self, key: _Goal, part: Part, working: int) -> Tiles | None:
        """Return the quickest tiles whose plans fit. Each plan shows by how much the shortlist's bytes are off."""
        shapes, limit, tried = self._shapes(key, part), float(working), dict[TileShape, Tiles]()
        cycles: dict[TileShape, float] = {}

        def ask_plan(shape: TileShape) -> Memory:
            tried[shape] = tiles = self._tiles(key, part, shape)
            (plan,) = tiles.sample_plans(self._limits.threads, thoroughly=False)
            memory = memory_of([plan], overlaps=True)
            if max(memory.total, *_peaks(self._combinations(tiles))) <= working:
                cycles[shape] = shape.cycles_given(plan)
            return memory

        while len(tried) < _TRIES and (shape := shapes.best(limit)) not in tried:
            memory = ask_plan(shape)
            fixed = memory.constants + memory.scratch
            limit = 0.98 * shape.bytes * (working - fixed) / max(memory.total - fixed, 1)
        for shape in (shape for shape in shapes.quickest(limit, _SHORTLIST) if shape not in tried):
            ask_plan(shape)

        shape = min(cycles, key=cycles.__getitem__, default=shapes.best(limit))
        while self._measure(tiles := tried.get(shape) or self._tiles(key, part, shape)) > working:
            smaller = shapes.best(0.9 * shape.bytes * working / self._measure(tiles))
            if smaller.bytes >= shape.bytes:
                tiles = self._leanest(key, part, enough=working)
                return tiles if self._measure(tiles) <= working else None
            shape = smaller
        return tiles

    def _leanest(self, key: _Goal, part: Part, enough: int) -> Tiles:
        """Return the leanest tiles of a few small shapes, or the first within `enough` bytes."""
        measured = []
        for shape in self._shapes(key, part).small():
            measured.append(tiles := self._tiles(key, part, shape))
            if self._measure(tiles) <= enough:
                break
        return min(measured, key=self._measure)

    def _measure(self, tiles: Tiles) -> int:
        """Set the tiles' peak. Return it, or that of combining their totals if that is higher."""
        if not tiles.peak_bytes:
            plans = tiles.sample_plans(self._limits.threads, thoroughly=True)
            tiles.peak_bytes = memory_of(plans, overlaps=True).total
            tiles.region_bytes = list(map(max, zip(*(plan.region_bytes for plan in plans), strict=True)))
        return max(tiles.peak_bytes, *_peaks(self._combinations(tiles)))

    def _tiles(self, key: _Goal, part: Part, shape: TileShape) -> Tiles:
        tiles = Tiles(part, shape.lengths, key[1], self._limits.input_order, self._limits.options)
        tiles.work = sum(cycles * tiles.repeats(y) for y, cycles in self._shapes(key, part).layer_cycles.items())
        return tiles

    def _combinations(self, tiles: Tiles) -> list[Combination]:
        return [Combination(self._network, total, tiles) for total in tiles.totals]


def _peaks(stages: Sequence[TilingStage]) -> list[int]:
    return [stage.peak_bytes for stage in stages] or [0]


def _bytes(blocks: TiledArray) -> int:
    return math.prod(blocks.grid.shape) * blocks.dtype.itemsize


def _held(stages: Sequence[TilingStage], most: float) -> tuple[frozenset[str], list[int]]:
    """Return the arrays that stay in memory, taken from the smallest up, and their bytes during each stage."""
    sizes = {name: _bytes(blocks) for stage in stages for name, blocks in stage.results.items()}
    held, totals = set(), [0] * len(stages)
    for name, span in sorted(lifetimes(stages).items(), key=lambda item: sizes[item[0]]):
        if all(totals[at] + sizes[name] <= most for at in span):
            held.add(name)
            totals = [total + sizes[name] * (at in span) for at, total in enumerate(totals)]
    return frozenset(held), totals


def _storable(network: Network) -> list[Value]:
    """List each layer's result after its activation, and whatever is read twice, if it depends on the voxels."""
    found: dict[Value, None] = {}
    varying = {network.input}
    for node in network.graph.nodes:
        for y in node.outputs if varying.intersection(node.inputs) else ():
            if y in network.totalled or not (readers := network.readers[y]):
                continue
            varying.add(y)
            if len(set(readers)) > 1 or y in network.totals or not isinstance(node.op, _LIGHT):
                while len(readers) == 1 and readers[0] and isinstance(readers[0].op, Elementwise):
                    y = readers[0].outputs[0]
                    readers = network.readers[y]
                found[y] = None
    return [y for y in found if y is not network.output]

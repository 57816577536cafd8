"""Chooses which values to store between stages, and each stage's tiles, for the least time within a budget.

Storing a value costs its transfer. Not storing it costs a wider halo, and computing it again for each stage that reads
it. The search starts with every layer stored, which needs the least memory, and drops each store that does not pay.
"""

import math
from collections.abc import Collection, Sequence

from voxelith.inference.tiling.costs import LIGHT, Estimates, Option, nbytes, node_cycles
from voxelith.inference.tiling.exact import Combination, Tiles, array_name
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.network import Network
from voxelith.inference.tiling.parts import Part
from voxelith.inference.tiling.stage import RESULT, Job, TiledArray, TilingStage, lifetimes
from voxelith.ir import Value
from voxelith.ops.elementwise import Elementwise

LEAST_WORKING_BYTES = 32 << 20  # In less, tiles would be nearly all halo.
_HELD_SHARE = 1 / 3  # of the working memory, for arrays between stages
_MEMORY_CYCLES, _FILE_CYCLES = 0.5, 1.5  # to move a byte, while the other threads wait
_NO_ROOM = 20  # times the price, for what the disk cannot hold. If it still pays, the user should find a larger disk.
_PROHIBITIVE = 1e6
_TRIES = 4

_Goal = tuple[Value, str | None]  # a stage's root and the array that it goes to, unless only its totals are wanted


class TilePlanner:
    def __init__(self, network: Network, limits: TilingLimits) -> None:
        self._network, self._limits = network, limits
        self.working = limits.budget.working - limits.result_bytes
        main = self.working if limits.host_bytes is None else limits.host_bytes
        self._most_held, self._counts_held = main * _HELD_SHARE * limits.may_hold, limits.host_bytes is None
        self._storable = _storable(network)
        self._estimates: dict[object, Estimates] = {}

    def job(self) -> Job | None:
        choices = [self._cheapest_stores()]
        if not self._network.totals:
            choices = sorted([set(), *choices], key=lambda stored: sum(map(self._cycles, self._parts(stored).items())))
        attempts = [*((stored, self._most_held) for stored in choices), (set(self._storable), 0)]
        return next(filter(None, (self._job(stored, most_held) for stored, most_held in attempts)), None)

    def least_bytes(self) -> int:
        least = LEAST_WORKING_BYTES
        for item in self._parts(self._storable).items():
            tiles = self._tiles(*item, self._estimate(*item).best(0))
            if 2 * sum(tiles.measure(self._limits.threads, thoroughly=False)) > least:
                tiles = self._leanest(*item, enough=least)
                least = max(least, tiles.peak_bytes)
            least = max(least, *_peaks(self._combinations(tiles)))
        return least

    def _parts(self, stored: Collection[Value]) -> dict[_Goal, Part]:
        """In the order in which they run."""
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
        option = self._estimate(*item).best(limit)
        return option.cycles * (1 if option.bytes <= limit else _PROHIBITIVE * option.bytes / limit)

    def _estimate(self, key: _Goal, part: Part) -> Estimates:
        if (known := (key, frozenset(part.sources))) not in self._estimates:
            (root, name), limits = key, self._limits
            prices = {x: self._price(x) for x in part.sources} | {root: self._price(root) if name else 0}
            if name not in (None, RESULT) and 2 * nbytes(root) > max(limits.scratch_free, self._most_held):
                prices[root] *= _NO_ROOM
            chunks = limits.result_chunks if name == RESULT else {}
            self._estimates[known] = Estimates(
                part, prices, chunks, lambda tiles: limits.rounds(tiles) * limits.workers
            )
        return self._estimates[known]

    def _price(self, x: Value) -> float:
        return self._limits.threads * (_MEMORY_CYCLES if 2 * nbytes(x) <= self._most_held else _FILE_CYCLES)

    def _job(self, stored: Collection[Value], most_held: float) -> Job | None:
        parts = self._parts(stored)
        drafts = [self._tiles(*item, self._estimate(*item).best(self.working)) for item in parts.items()]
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
        least = sum(map(node_cycles, {node for part in parts.values() for node in part.nodes}))
        return Job([self._network.graph], stages, held, least, peak + self._limits.result_bytes, scratch)

    def _fit(self, key: _Goal, part: Part, working: int) -> Tiles | None:
        """Each plan shows by how much the estimates are off, which corrects the next guess."""
        estimates, threads, limit = self._estimate(key, part), self._limits.threads, float(working)
        tried: dict[Option, Tiles] = {}
        while len(tried) < _TRIES and (option := estimates.best(limit)) not in tried:
            tried[option] = tiles = self._tiles(key, part, option)
            size, packed = tiles.measure(threads, thoroughly=False)
            tiles.peak_bytes, limit = size + packed, 0.98 * option.bytes * (working - packed) / max(size, 1)

        fitting = [option for option, tiles in tried.items() if tiles.peak_bytes <= working]
        option = min(fitting, key=lambda o: o.cycles) if fitting else estimates.best(limit)
        while True:
            tiles = tried.get(option) or self._tiles(key, part, option)
            tiles.peak_bytes = sum(tiles.measure(threads, thoroughly=True))
            if tiles.peak_bytes <= working:
                return tiles
            if option == (option := estimates.best(0.9 * option.bytes * working / tiles.peak_bytes)):
                tiles = self._leanest(key, part, enough=working)
                return tiles if tiles.peak_bytes <= working else None

    def _leanest(self, key: _Goal, part: Part, enough: int) -> Tiles:
        """Of a few small shapes, or the first within `enough` bytes."""
        measured = []
        for option in self._estimate(key, part).small():
            measured.append(tiles := self._tiles(key, part, option))
            tiles.peak_bytes = sum(tiles.measure(self._limits.threads, thoroughly=True))
            if tiles.peak_bytes <= enough:
                break
        return min(measured, key=lambda tiles: tiles.peak_bytes)

    def _tiles(self, key: _Goal, part: Part, option: Option) -> Tiles:
        return Tiles(part, option.lengths, key[1], self._limits.input_order, self._limits.options)

    def _combinations(self, tiles: Tiles) -> list[Combination]:
        return [Combination(self._network, total, tiles) for total in tiles.totals]


def _peaks(stages: Sequence[TilingStage]) -> list[int]:
    return [stage.peak_bytes for stage in stages] or [0]


def _bytes(blocks: TiledArray) -> int:
    return math.prod(blocks.grid.shape) * blocks.dtype.itemsize


def _held(stages: Sequence[TilingStage], most: float) -> tuple[frozenset[str], list[int]]:
    """The arrays that stay in memory, taken from the smallest up, and their bytes during each stage."""
    sizes = {name: _bytes(blocks) for stage in stages for name, blocks in stage.results.items()}
    held, totals = set(), [0] * len(stages)
    for name, span in sorted(lifetimes(stages).items(), key=lambda item: sizes[item[0]]):
        if all(totals[at] + sizes[name] <= most for at in span):
            held.add(name)
            totals = [total + sizes[name] * (at in span) for at, total in enumerate(totals)]
    return frozenset(held), totals


def _storable(network: Network) -> list[Value]:
    """Each layer's result after its activation, and whatever is read twice, if it comes from the volume's cells."""
    found: dict[Value, None] = {}
    varying = {network.input}
    for node in network.graph.nodes:
        for y in node.outputs if varying.intersection(node.inputs) else ():
            if y in network.totalled or not (readers := network.readers[y]):
                continue
            varying.add(y)
            if len(set(readers)) > 1 or y in network.totals or not isinstance(node.op, LIGHT):
                while len(readers) == 1 and readers[0] and isinstance(readers[0].op, Elementwise):
                    y = readers[0].outputs[0]
                    readers = network.readers[y]
                found[y] = None
    return [y for y in found if y is not network.output]

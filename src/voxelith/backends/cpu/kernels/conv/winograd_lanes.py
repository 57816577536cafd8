"""Winograd on all three axes for few channels: `WinogradRows`, with F(4,3) in place of each slot's three direct taps.

For that transform, each lane must hold a tile of its own. A bundle is four vectors of a slot's row. At a dilation of at
least a vector, their lanes are sub-grids as they lie. At a smaller one, a round or two of shuffles deals their columns
out, so that vector j has column j of every tile. The tensors therefore keep the layout that other kernels read.

A slot's lines lie end to end with their halos between them, and are tiled as one long row, so that a bundle fills its
lanes across lines. The baseline's slot keeps its direct taps, which give a constant result for a constant input.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from voxelith.backends.cpu.builder import Builder, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.conv.costs import row_step_cycles
from voxelith.backends.cpu.kernels.conv.layer import Extent, Layer, PackedLayout
from voxelith.backends.cpu.kernels.conv.product import Accumulators, filter_runs
from voxelith.backends.cpu.kernels.conv.transforms import Transform
from voxelith.backends.cpu.kernels.conv.winograd_rows import Blocking, LineBlock, WinogradRows
from voxelith.backends.cpu.schedule import section
from voxelith.plan.tensor import CACHE_LINE
from voxelith.shapes.dtypes import INT64
from voxelith.shapes.rounding import ceil_div, round_up

MOST_BUNDLES = 2  # A register tile of more would leave too many of them empty at the end of a block.

_WIDTH = Transform(4, 3)
_MOST_BLOCK_VECTORS = 72
_QUAD = 4  # Shuffles are cheapest within so many lanes.
_ROUND_CYCLES = 3.5  # for a round of shuffles of one bundle


def suits_lanes(layer: Layer, lanes: int) -> bool:
    """Tell whether whole vectors, or shuffles of them, separate the columns of the width's tiles."""
    return layer.kernel[2] == _WIDTH.taps and 0 in (layer.dilation[2] % lanes, lanes % layer.dilation[2])


@dataclass(frozen=True)
class WinogradLanes(WinogradRows):
    """Its register tile counts bundles as its `vectors`."""

    mixes_lines = True

    @property
    def weight_transforms(self) -> tuple[Transform, ...]:
        return (*self.transforms, _WIDTH)

    @property
    def baseline_sums(self) -> tuple[int, ...]:
        return (1, 1, _WIDTH.taps)

    def packed_layout(self) -> PackedLayout:
        """Return the layout [group][weight set][tile][channel][filter]."""
        layer, by_set = self.layer, self.layer.filters * self.layer.channels
        starts = [(index * by_set, 0) for index in range(self.weight_sets)]
        return PackedLayout(
            self.packed_weights, self.tile.scalars, False, len(starts) * by_set, layer.channels, 1, starts
        )

    @property
    def packed_weights(self) -> int:
        return self.layer.groups * self.weight_sets * self.layer.filters * self.layer.channels

    def multiply_adds(self, extent: Extent) -> float:
        return super().multiply_adds(extent) * (self.points / 2 + 1) / self.products

    @property
    def _rounds(self) -> list[int]:
        """The size of the blocks of lanes that each round of shuffles deals out."""
        step = self.layer.dilation[2]
        return [size for size in (step, 1 if step == 1 else 2 * step) if size < self.lanes]

    @property
    def _bundle_step(self) -> int:
        """The distance between a bundle's vectors, in vectors."""
        return ceil_div(self.layer.dilation[2], self.lanes)

    def _bundles(self, vectors: int) -> int:
        return round_up(ceil_div(vectors, _WIDTH.outputs), self._bundle_step)

    @property
    def _block_limits(self) -> tuple[float, int]:
        # Rounding a short block up to whole bundles costs more than a long one's overflow into the shared cache.
        return self.target.costs.lanes_overflow, _MOST_BLOCK_VECTORS

    @property
    def _pitch(self) -> int:
        return (self._capacity + _WIDTH.outputs * self._bundle_step) | 1

    def _product_cycles(self, blocking: Blocking) -> float:
        layer, shuffles = self.layer, _ROUND_CYCLES * len(self._rounds)
        bundles = self._bundles((blocking.lines - 1) * blocking.pitch + blocking.span)
        step = row_step_cycles(self.target, self.tile, layer.filters, 1)
        products = round_up(bundles, self.tile.vectors) * _WIDTH.points * layer.channels * step
        transforms = (layer.channels + layer.filters) * (self.target.costs.bundle / 2 + shuffles)
        return self.points * (products + bundles * transforms) + super()._product_cycles(blocking) / self.products

    def _sections(self, blocking: Blocking) -> dict[str, int]:
        stack = (_WIDTH.points + 1) * self._rows * self.tile.vectors * self.lanes
        return {
            **super()._sections(blocking),
            "stack": stack,
            "blanks": self._pitch * INT64.itemsize // self.dtype.itemsize,
        }

    def _weights(self, block: LineBlock, weight_set: Index, f: Int) -> Pointer:
        layer, task = self.layer, block.task
        return task.o.weights + ((task.group * self.weight_sets + weight_set) * layer.filters + f) * layer.channels

    def _tap_weights(self, block: LineBlock, point: Int, f: Int, size: int, channel: Int, tap: Index) -> Pointer:
        return self._weights(block, point * _WIDTH.points + tap, f) + channel * size

    def _multiply(self, k: Builder, block: LineBlock) -> None:
        task, row = block.task, self._pitch * k.lanes
        vectors = (block.lines - 1) * (task.pitch // k.lanes) + task.span
        bundles = vectors.ceil_div(_WIDTH.outputs * self._bundle_step) * self._bundle_step
        blanks = self._list_blanks(k, block, bundles * (_WIDTH.outputs * k.lanes))
        with k.loop(self.points) as point:
            target, upcoming = self._slot_row(k, point), self._upcoming(block, point)
            with k.loops(blanks, self.layer.channels) as (blank, c):
                (target + (self._slot + c * row + section(k, "blanks")[blank])).store(k.vector(0))
            with k.loop(0, bundles, self.tile.vectors) as first:
                for j, place in self._each_bundle(k, target + self._slot, first, bundles):
                    with k.loop(self.layer.channels) as c:
                        for line in range(0, _WIDTH.outputs * k.lanes, CACHE_LINE // k.dtype.itemsize):
                            (place + (c * row + (self._slot + line))).prefetch(1)  # The next slot.
                        for number, value in enumerate(_WIDTH.forward(self._columns(place + (c * row - self.padding)))):
                            self._stacked(k, number + 1, c, j).store(value)
                self._multiply_stack(k, block, point, upcoming, first * _WIDTH.outputs)
                for j, place in self._each_bundle(k, target, first, bundles):
                    with k.loop(self.layer.filters) as f:
                        points = [self._stacked(k, number, f, j).load() for number in range(_WIDTH.points)]
                        for i, value in enumerate(self._gathered(_WIDTH.backward(points))):
                            (place + (f * row + i * self._bundle_step * k.lanes)).store(value)
        self._multiply_directly(k, block, k.index(self.points))

    def _list_blanks(self, k: Builder, block: LineBlock, length: Int) -> Int:
        """List the vectors of a slot's row that tiles read but no input fills, and return their number.

        Products land on them, so they must be cleared each time.
        """
        task, count, lead = block.task, Variable(k.index(0)), self._lead * k.lanes
        start, stop = self._filled_columns(task)
        with k.loop(-lead, length + self._trail * k.lanes, k.lanes) as column:
            line, place = (column - start).max(0).digits(task.pitch)
            with k.when((column < start) | (line > block.lines - 1) | (place > stop - start - 1)):
                section(k, "blanks")[count.value] = column
                count.value += 1
        return count.value

    def _each_bundle(self, k: Builder, row: Pointer, first: Int, bundles: Int) -> Iterator[tuple[Int, Pointer]]:
        """Emit a loop over a register tile's bundles. Yield each one's number in the tile, and where it begins."""
        with k.loop((bundles - first).min(self.tile.vectors)) as j:
            span, vector = (first + j).digits(self._bundle_step)
            yield j, row + (span * (_WIDTH.outputs * self._bundle_step) + vector) * k.lanes

    def _stacked(self, k: Builder, number: Index, channel: Index, bundle: Index) -> Pointer:
        """Return a place in the stack, which has a matrix for each point. Each product overwrites the last."""
        return section(k, "stack") + ((k.index(number) * self._rows + channel) * self.tile.vectors + bundle) * k.lanes

    def _multiply_stack(self, k: Builder, block: LineBlock, point: Int, upcoming: Pointer, first_vector: Int) -> None:
        layer, bundles, per_line = self.layer, self.tile.vectors, CACHE_LINE // self.target.vector_bytes
        passes = _WIDTH.points * ceil_div(layer.filters, self.tile.scalars)
        fetches, turn = ceil_div(ceil_div(bundles * _WIDTH.outputs, per_line), passes), Variable(first_vector)
        last = (first_vector + bundles * _WIDTH.outputs).min(block.lines * block.task.span) - 1
        with k.loop(_WIDTH.points) as number:
            for start, stop, size in filter_runs(layer.filters, self.tile):
                with k.loop(start, stop, size) as f:
                    twins = self._twins(upcoming, turn, fetches, last)
                    weights = self._weights(block, point * _WIDTH.points + number, f)
                    accumulators = Accumulators(k, size, bundles)
                    with k.loop(layer.channels) as c:
                        for twin in twins:
                            (twin + block.task.o.x.offset(0, c)).prefetch(2)
                        accumulators.add(
                            [weights + c * size + i for i in range(size)],
                            [self._stacked(k, number + 1, c, j) for j in range(bundles)],
                        )
                    for i, j, total in accumulators:
                        self._stacked(k, number, f + i, j).store(total)

    def _columns(self, first: Pointer) -> list[Vector]:
        """Load the input columns of a bundle's tiles. The last two are the first two of the tiles one further on."""
        step, later = self._bundle_step * self.lanes, _WIDTH.outputs * self.layer.dilation[2]
        if not self._rounds:
            return [(first + j * step).load() for j in range(_WIDTH.points)]
        own, following = ([(first + (start + i * step)).load() for i in range(_WIDTH.outputs)] for start in (0, later))
        return [*self._dealt(own), *self._dealt(following)[:2]]

    def _dealt(self, vectors: Sequence[Vector]) -> list[Vector]:
        """Deal four consecutive vectors out to the four columns of their tiles."""
        result = list(vectors)
        for size, pairs in zip(self._rounds, self._pairs, strict=True):
            for i, j in pairs:
                result[i], result[j] = _shuffled(result[i], result[j], _unzipping(size, self.lanes))
        return [result[i] for i in self._order]

    def _gathered(self, columns: Sequence[Vector]) -> list[Vector]:
        """Undo `_dealt`."""
        result = [columns[i] for i in self._order]
        for size, pairs in reversed(list(zip(self._rounds, self._pairs, strict=True))):
            lanes = _unzipping(size, self.lanes)
            for i, j in pairs:
                result[i], result[j] = _shuffled(result[i], result[j], sorted(range(len(lanes)), key=lanes.__getitem__))
        return result

    @property
    def _pairs(self) -> list[list[tuple[int, int]]]:
        """The vectors that exchange lanes in each round. With one round, a tile's last two columns are a vector on."""
        return (
            [[(0, 1), (2, 3)], [(0, 2), (1, 3)]] if len(self._rounds) == 2 else [[(0, 2), (1, 3)]][: len(self._rounds)]
        )

    @property
    def _order(self) -> list[int]:
        return [0, 2, 1, 3] if len(self._rounds) == 1 else [0, 1, 2, 3]


def _unzipping(size: int, lanes: int) -> list[int]:
    """Return the lanes of two vectors in the order that puts their even blocks of this size first, and then the odd."""
    segment = max(2 * size, _QUAD)
    return [
        vector + start + lane
        for parity in (0, 1)
        for start in range(0, lanes, segment)
        for vector in (0, lanes)
        for lane in range(segment)
        if lane // size % 2 == parity
    ]


def _shuffled(a: Vector, b: Vector, lanes: Sequence[int]) -> tuple[Vector, Vector]:
    return a.shuffle(b, lanes[: a.k.lanes]), a.shuffle(b, lanes[a.k.lanes :])

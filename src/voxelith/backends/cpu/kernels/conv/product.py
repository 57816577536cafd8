"""The micro-kernel of convolutions, matrix products and attention: a sum of outer products, held in registers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap, zip_longest
from typing import TypeAlias

from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.conv.layer import RegisterTile
from voxelith.backends.cpu.targets import Target
from voxelith.shapes.rounding import ceil_div, even_share

# Rounding error grows with the length of a sum, so one chain of additions takes about this many terms at most.
LONGEST_CHAIN = 2048
# A matrix product's terms are often alike, and its error then grows with their number: 4e-6 for so many.
LONGEST_PRODUCT_CHAIN = 512

_MOST_UNROLLED_TAPS = 7

Masks: TypeAlias = Sequence[Condition]  # one for each vector, or none


class Accumulators:
    """A tile of sums in registers, to which `add` adds an outer product: sums[i][j] += scalar i * vector j.

    The operands of the shorter side are held in registers, while those of the other pass through a single one.
    """

    def __init__(self, k: Builder, scalars: int, vectors: int) -> None:
        self._sums = [[Variable(k.vector(0)) for _ in range(vectors)] for _ in range(scalars)]
        self._columns = [list(column) for column in zip(*self._sums, strict=True)]

    def add(self, scalars: Sequence[Pointer], vectors: Sequence[Pointer], masks: Masks = ()) -> None:
        splats, loads = (p.splat() for p in scalars), starmap(Pointer.load, zip_longest(vectors, masks))
        if len(vectors) <= len(scalars):
            self._add(self._sums, splats, list(loads), in_order=len(masks) == 1)  # A mask leaves no register spare.
        else:
            self._add(self._columns, loads, list(splats))

    def add_vectors(self, passing: Iterable[Vector], held: Sequence[Vector]) -> None:
        """Add passing vector i times held vector j, lane by lane."""
        self._add(self._sums, passing, held, in_order=True)

    @staticmethod
    def _add(
        lines: Sequence[Sequence[Variable[Vector]]],
        passing: Iterable[Vector],
        held: Sequence[Vector],
        in_order: bool = False,
    ) -> None:
        for line, value in zip(lines, passing, strict=True):
            for total, other in zip(line, held, strict=True):
                total.value = value.fma(other, total.value)
            if in_order:
                value.k.keep_order()
        held[0].k.keep_order()

    def add_by_lanes(self, rows: Sequence[Pointer], vectors: Sequence[Pointer], masks: Masks = ()) -> None:
        """Add the lane-by-lane products of a depthwise layer: sums[i][j] += vector j of rows[i] * vectors[j]."""
        for j, (vector, mask) in enumerate(zip_longest(vectors, masks)):
            held = vector.load(mask)
            for row, total in zip(rows, self._columns[j], strict=True):
                total.value = (row + j * row.k.lanes).load(mask).fma(held, total.value)
            held.k.keep_order()

    def __iter__(self) -> Iterator[tuple[int, int, Vector]]:
        return ((i, j, total.value) for i, row in enumerate(self._sums) for j, total in enumerate(row))


@contextmanager
def blocked_sum(k: Builder, sums: Pointer, tile: RegisterTile, blocks: int) -> Iterator[tuple[Int, Accumulators]]:
    """Emit a loop over the blocks of a long sum. Each starts from zero, and their totals gather in sums[i][j]."""
    places = [[sums + (i * tile.vectors + j) * k.lanes for j in range(tile.vectors)] for i in range(tile.scalars)]
    if blocks != 1:
        with k.loop(tile.scalars * tile.vectors) as index:
            (sums + index * k.lanes).store(k.vector(0))
    with k.loop(blocks) as block:
        accumulators = Accumulators(k, tile.scalars, tile.vectors)
        yield block, accumulators
        for i, j, total in accumulators:
            places[i][j].store(total + places[i][j].load() if blocks != 1 else total)


def taps(k: Builder, count: Index) -> Iterator[Index]:
    """Yield each tap's index, unrolled if there are few taps and otherwise from an emitted loop."""
    if isinstance(count, int) and count <= _MOST_UNROLLED_TAPS:
        yield from range(count)
    else:
        with k.loop(count) as tap:
            yield tap


def _fits(target: Target, tile: RegisterTile) -> bool:
    product = 1 if target.fmas_per_cycle < 2 else 0  # With no FMA instruction, the product needs a register too.
    # Without spare registers on these targets, LLVM spills an accumulator.
    spare = 2 if target.architecture == "aarch64" or (target.registers > 16 and tile.vectors > 2) else 0
    return tile.scalars * tile.vectors + min(tile.scalars, tile.vectors) + 1 + product + spare <= target.registers


# Vectors along the width: the scalars are weights, a few filters at a time.


def row_tiles(target: Target, filters: int) -> list[RegisterTile]:
    tiles = []
    for vectors in (2, 3, 4, 6):
        most = max(scalars for scalars in range(1, 13) if _fits(target, RegisterTile(scalars, vectors)))
        tiles.append(RegisterTile(even_share(filters, most), vectors))
    return tiles


def filter_runs(filters: int, tile: RegisterTile) -> list[tuple[int, int, int]]:
    """Return (start, stop, size) of runs of equal tiles that cover the filters exactly. Sizes differ by one at most."""
    count = ceil_div(filters, tile.scalars)
    size, larger = divmod(filters, count)
    runs = [(0, larger * (size + 1), size + 1), (larger * (size + 1), filters, size)]
    return [run for run in runs if run[0] < run[1]]


# Vectors along the filters: the scalars are inputs, a few voxels at a time.


def channel_tiles(target: Target, filter_vectors: int, most_scalars: int) -> list[RegisterTile]:
    tiles = []
    for vectors in range(1, min(filter_vectors, 4) + 1):
        most = max(scalars for scalars in range(1, most_scalars + 1) if _fits(target, RegisterTile(scalars, vectors)))
        tiles.append(RegisterTile(most, vectors))
    return tiles

"""What the two Winograd kernels share: their tiles, their pipeline, and the transforms of one plane of a tile.

Winograd's rounding differs from one output of a tile to the next, in proportion to the input. On a blank input that
noise would be all that varies, and each norm would multiply it by up to 1 / sqrt(eps). So each tile's baseline, the
value of one of its voxels, is taken off before the transform and goes through one more product:

    w * x = w * (x - baseline) + (Σ w) baseline

The noise is then in proportion to how much the tile varies, and a constant tile gives a constant result to the bit.

Both kernels keep a block of tiles in scratch memory, with a slot for each point of the transform and for the baseline:

    slots[point + 1] = Bᵀ (x - baseline), along each transformed axis; and last, the baseline
    slots[point]     = that point's weights times slots[point + 1]
    y                = Aᵀ slots, along each transformed axis; plus the last slot

Each product overwrites the slot that the one before has finished with. And a block's tiles leave the slots as those
of the next block take their places, so that each cache line is fetched once for both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.conv.layer import TASKS_PER_THREAD, ConvSchedule, Extent, InputStage, Operands
from voxelith.backends.cpu.kernels.conv.output import OutputStage
from voxelith.backends.cpu.kernels.conv.transforms import Transform
from voxelith.backends.cpu.schedule import Arguments
from voxelith.shapes.rounding import ceil_div, even_share

LARGEST_WEIGHT = 1e30  # A weight that is larger, or not finite, would spoil every output of a tile.
WEIGHTS_UNSUITED = 2  # The value of a layer's flag that asks the direct kernel for all of y, and not for a repair.


@dataclass(frozen=True)
class TileCursor:
    """A tile that enters or leaves the slots, if there is one."""

    exists: Condition
    batch: Int
    corner: list[Int]  # its first output, along each transformed axis


@dataclass(frozen=True)
class WinogradSchedule(ConvSchedule):
    transforms: tuple[Transform, ...]  # for the leading spatial axes

    def describe(self) -> str:
        return "Winograd " + " × ".join(map(str, self.transforms))

    @cached_property
    def points(self) -> int:
        return math.prod(transform.points for transform in self.transforms)

    @property
    def products(self) -> int:
        """The number of products for a tile: one for each point, and a last one for its baseline."""
        return self.points + 1

    def multiply_adds(self, extent: Extent) -> float:
        return super().multiply_adds(extent) * self.products / math.prod(t.outputs * t.taps for t in self.transforms)

    def tile_count(self, extent: Extent) -> int:
        return extent.batch * math.prod(tiling[0] for tiling in self._tilings(extent))

    @cached_property
    def transform_cycles(self) -> tuple[float, float]:
        """The cycles of arithmetic in one tile's forward and backward transforms, for one vector."""
        forward, backward = self.points, 0  # The baseline is subtracted from each point.
        values = self.points
        for t in self.transforms:
            forward += t.forward_operations * self.points // t.points
            backward += t.backward_operations * values // t.points
            values = values // t.points * t.outputs
        return forward / self.target.fmas_per_cycle, backward / self.target.fmas_per_cycle

    def share_tiles(self, extent: Extent, block: int, other_tasks: int, threads: int) -> tuple[int, Arguments]:
        """Return how many shares the tiles are cut into, and the arguments that `pipeline` reads.

        Each share makes `other_tasks` tasks.
        """
        tiles = self.tile_count(extent)
        blocks = ceil_div(tiles, block)
        share = block * even_share(blocks, blocks * other_tasks // (TASKS_PER_THREAD * threads))
        tilings = {f"tiling {axis}": tiling for axis, tiling in enumerate(self._tilings(extent))}
        return ceil_div(tiles, share), {**tilings, "tiles": (block, share, tiles)}

    def pipeline(
        self,
        k: Builder,
        share: Int,
        exchange: Callable[[TileCursor, TileCursor, Int], None],
        multiply: Callable[[Int, Int], None],
    ) -> None:
        """Emit the loop that takes a share of the tiles through the slots.

        It calls exchange(old, new, place) for each tile, and multiply(first, count) for each block.
        """
        block, share_tiles, all_tiles = k.argument_list("tiles", 3)
        start, stop = share * share_tiles, ((share + 1) * share_tiles).min(all_tiles)
        with k.loop(start, stop + block, block) as first:
            with k.loop(block) as place:
                old, new = (self.cursor(k, tile, start, stop) for tile in (first + place - block, first + place))
                exchange(old, new, place)
            with k.when(first < stop):
                multiply(first, (stop - first).min(block))

    def cursor(self, k: Builder, tile: Int, start: Index, stop: Int) -> TileCursor:
        tilings = [k.argument_list(f"tiling {axis}", 3) for axis in range(len(self.transforms))]
        batch, *indices = tile.max(start).min(stop - 1).digits(*(tiling[0] for tiling in tilings))
        corner = [t.tile_start(indices[a], tilings[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms)]
        return TileCursor((tile - start).within(stop - start), batch, corner)

    def input_plane(self, o: Operands, tile: TileCursor) -> Plane:
        """Return a tile's inputs along the last two transformed axes. `output_plane` does the same for its outputs."""
        outer, inner = (
            _side(t, [self.input_position(o, tile, a, i) for i in range(t.points)], o.input[a], o.x.strides[2 + a])
            for a, t in list(enumerate(self.transforms))[-2:]
        )
        return Plane(outer, inner)

    def input_position(self, o: Operands, tile: TileCursor, axis: int, index: Index) -> Int:
        """Return where a tile's input with this index lies along an axis.

        A tile that overhangs the result repeats the last input that any output reads. Zeros there would change no
        output but for its rounding, and so put noise on a constant input.
        """
        step, taps = self.layer.dilation[axis], self.transforms[axis].taps
        position = tile.corner[axis] + index * step
        if not isinstance(index, int) or index >= taps:
            position = position.min(o.output[axis] + ((taps - 1) * step - 1))
        return position - o.pad_before[axis]

    def output_plane(self, o: Operands, tile: TileCursor) -> Plane:
        steps = self.layer.dilation
        outer, inner = (
            _side(t, [tile.corner[a] + i * steps[a] for i in range(t.outputs)], o.output[a], o.y.strides[2 + a])
            for a, t in list(enumerate(self.transforms))[-2:]
        )
        return Plane(outer, inner)

    def _tilings(self, extent: Extent) -> list[tuple[int, int, int]]:
        return [t.tiling(extent.output[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms)]


@dataclass(frozen=True)
class Side:
    """The positions of a tile along one axis. One that lies outside the tensor has offset 0."""

    transform: Transform
    exist: list[Condition]
    offsets: list[Int]


def _side(transform: Transform, positions: Sequence[Int], size: Int, stride: Int) -> Side:
    exist = [position.within(size) for position in positions]
    offsets = [e.select(position * stride, size.k.index(0)) for e, position in zip(exist, positions, strict=True)]
    return Side(transform, exist, offsets)


@dataclass(frozen=True)
class Plane:
    """Two axes of a tile, which are transformed together in registers."""

    outer: Side
    inner: Side

    def baseline(self, x: Pointer, mask: Condition | None, exists: Condition, prepare: InputStage) -> Vector:
        """Return the input under the middle tap of the plane's first output, or zero if that is padding."""
        i, j = self.outer.transform.middle_tap, self.inner.transform.middle_tap
        value = Variable(x.k.vector(0))
        with x.k.when(exists & self.outer.exist[i] & self.inner.exist[j]):
            value.value = prepare((x + self.outer.offsets[i] + self.inner.offsets[j]).load(mask), mask)
        return value.value

    def forward(
        self, x: Pointer, mask: Condition | None, exists: Condition, prepare: InputStage, baseline: Vector
    ) -> Iterator[tuple[int, Vector]]:
        """Yield each point's index and value, for the input less the baseline. Outside the tensor, the input is 0."""
        k, outer, inner = x.k, self.outer, self.inner
        padding_row = inner.transform.forward([-baseline] * len(inner.offsets))
        halfway = [list(map(Variable, padding_row)) for _ in outer.offsets]
        for row_exists, offset, results in zip(outer.exist, outer.offsets, halfway, strict=True):
            with k.when(exists & row_exists):
                values = []
                for is_inside, step in zip(inner.exist, inner.offsets, strict=True):
                    place, inside = x + offset + step, is_inside.lanes()
                    if mask is None:
                        values.append(inside.select(prepare(place.load(), None), k.vector(0)))
                    else:
                        values.append(prepare(place.load(mask & inside), mask & inside))
                for result, value in zip(results, inner.transform.forward([v - baseline for v in values]), strict=True):
                    result.value = value
        for j, column in enumerate(zip(*halfway, strict=True)):
            for i, value in enumerate(outer.transform.forward([result.value for result in column])):
                yield i * len(inner.offsets) + j, value
            k.keep_order()

    def backward(
        self,
        points: Pointer,
        step: int,
        tile: TileCursor,
        f: Int,
        y: Int,
        bias: Vector,
        lanes: Index,
        stage: OutputStage,
    ) -> None:
        """Transform the points, which lie `step` apart, and store the first `lanes` lanes of the outputs at offset y.

        `bias` includes the baseline's product.
        """
        outer, inner = self.outer, self.inner
        rows, columns = outer.transform.points, inner.transform.points
        halfway = [
            outer.transform.backward([(points + (i * columns + j) * step).load() for i in range(rows)])
            for j in range(columns)
        ]
        # All sums are marked before the first branch, or LLVM would move the transform into it and keep every point
        # alive until then.
        sums: Sequence[Sequence[Vector]] = [
            stage.mark([value + bias for value in inner.transform.backward(row)]) for row in zip(*halfway, strict=True)
        ]
        for exists, offset, row in zip(outer.exist, outer.offsets, sums, strict=True):
            with y.k.when(exists):
                stage.store(
                    tile.batch,
                    [f] * len(row),
                    [y + offset + column for column in inner.offsets],
                    row,
                    lanes,
                    inner.exist,
                )

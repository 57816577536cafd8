"""What the Winograd kernels share: where their tiles lie, and the baseline.

Winograd's rounding differs from one output of a tile to the next, in proportion to the input. On a blank input that
noise would be all that varies, and each norm would multiply it by up to 1 / sqrt(eps). So each tile's baseline, the
value of one of its voxels, is taken off before the transform and goes through one more product:

    w * x = w * (x - baseline) + (Σ w) baseline

The noise is then in proportion to how much the tile varies, and a constant tile gives a constant result to the bit.
In a transposed layer, each phase has a Σ w of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from voxelith.backends.cpu.builder import Builder, Condition, Index, Int
from voxelith.backends.cpu.kernels.conv.layer import ConvSchedule, Extent, Operands
from voxelith.backends.cpu.kernels.conv.sub_grids import AxisCursor, AxisTiles, axis_cursor, axis_tiles
from voxelith.backends.cpu.kernels.conv.transforms import Transform
from voxelith.backends.cpu.schedule import Arguments
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import INT64
from voxelith.shapes.rounding import ceil_div

LARGEST_WEIGHT = 1e30  # A weight that is larger, or not finite, would spoil every output of a tile.
WEIGHTS_UNSUITED = 2  # The value of a layer's flag that asks the direct kernel for all of y, and not for a repair.
_MOST_SHARE_BLOCKS = 128  # A run can be cancelled only between tasks.


@dataclass(frozen=True)
class TileCursor:
    """A tile inside a kernel, if there is one."""

    exists: Condition
    batch: Int
    axes: list[AxisCursor]  # for each transformed axis


@dataclass(frozen=True)
class WinogradSchedule(ConvSchedule):
    transforms: tuple[Transform, ...]  # for the leading spatial axes

    def describe(self) -> str:
        return "Winograd " + " × ".join(map(str, self.weight_transforms))

    @cached_property
    def points(self) -> int:
        return math.prod(transform.points for transform in self.transforms)

    @cached_property
    def products(self) -> int:
        """The number of products for a tile: one for each point, and last its baseline's, one for each phase."""
        return self.points + math.prod(self.layer.phases)

    @property
    def weight_transforms(self) -> tuple[Transform, ...]:
        return self.transforms

    @property
    def baseline_sums(self) -> tuple[int, ...]:
        """For each axis of `weight_transforms`, the number n of sums of taps that the baseline meets.

        Tap t is in the sum t % n.
        """
        return tuple(transform.phases for transform in self.transforms)

    @cached_property
    def weight_sets(self) -> int:
        """The number of matrices of transformed weights, the baseline's included. Products may share one."""
        return math.prod(transform.weights for transform in self.weight_transforms) + math.prod(self.baseline_sums)

    def multiply_adds(self, extent: Extent) -> float:
        return (
            super().multiply_adds(extent)
            * self.products
            / math.prod(t.outputs // t.phases * t.taps for t in self.transforms)
        )

    def tile_count(self, extent: Extent) -> int:
        return extent.batch * math.prod(axis.tiles for axis in self.tilings(extent))

    def share_tiles(self, extent: Extent, block: int, other_tasks: int, threads: int) -> tuple[int, Arguments]:
        """Return how many shares the tiles are cut into, and the arguments that `share_range` reads.

        Each share makes `other_tasks` tasks.
        """
        tiles = self.tile_count(extent)
        starts = _share_starts(ceil_div(tiles, block), other_tasks, threads)
        tilings = {f"tiling {axis}": tiling for axis, tiling in enumerate(self.tilings(extent))}
        return starts.size - 1, {**tilings, "block tiles": block, "tiles": tiles, "share starts": starts}

    def share_range(self, k: Builder, share: Int) -> tuple[Int, Int, Int]:
        """Return the start and the stop of a share's tiles inside a kernel, and the number of tiles in a block."""
        starts, block = k.pointer("share starts"), k.argument("block tiles")
        return starts[share] * block, (starts[share + 1] * block).min(k.argument("tiles")), block

    def cursor(self, k: Builder, tile: Int, start: Index, stop: Int) -> TileCursor:
        tilings = [k.argument_list(f"tiling {axis}", len(AxisTiles._fields)) for axis in range(len(self.transforms))]
        batch, *indices = tile.max(start).min(stop - 1).digits(*(tiling[0] for tiling in tilings))
        axes = list(map(axis_cursor, self.transforms, self.layer.dilation, indices, tilings))
        return TileCursor((tile - start).within(stop - start), batch, axes)

    def input_side(self, o: Operands, tile: TileCursor, axis: int) -> Side:
        transform = self.transforms[axis]
        positions = [self.input_position(o, tile, axis, i) for i in range(transform.inputs)]
        return _side(transform, positions, o.input[axis], o.x.strides[2 + axis])

    def input_position(self, o: Operands, tile: TileCursor, axis: int, index: Index) -> Int:
        """Return where a tile's input with this index lies along an axis.

        A tile that overhangs the result repeats the last input that any output reads. Zeros there would change no
        output but for its rounding, and so put noise on a constant input.
        """
        step, stride, taps = self.layer.dilation[axis], self.layer.stride[axis], self.layer.kernel[axis]
        position = (
            tile.axes[axis].corner // self.layer.phases[axis] * stride + index * step + tile.axes[axis].shift(index - 1)
        )
        if self.layer.transposed:  # The last window may have only some of its phases.
            position = position.min(
                (o.result[axis] + (self.layer.transposed[axis].lead - 1)) // self.layer.phases[axis]
            )
        elif not isinstance(index, int) or index >= taps:
            position = position.min(o.output[axis] * stride + ((taps - 1) * step - stride))
        return position - o.pad_before[axis]

    def input_steps(self, tile: TileCursor, *indices: Int) -> list[Int]:
        """Return how far a tile's input with these indices lies from its first, along the leading axes."""
        return [index * axis.dilation + axis.shift(index - 1) for index, axis in zip(indices, tile.axes, strict=False)]

    def output_side(self, o: Operands, tile: TileCursor, axis: int) -> Side:
        transform = self.transforms[axis]
        positions = [tile.axes[axis].position(place) for place in range(transform.outputs)]
        return _side(transform, positions, o.result[axis], o.y.strides[2 + axis])

    def tilings(self, extent: Extent) -> list[AxisTiles]:
        axes = zip(self.transforms, self.layer.dilation, extent.input, extent.output, extent.pad_before, strict=False)
        return [
            axis_tiles(transform, outputs * transform.phases, step, is_padded=step <= pad <= outputs + step - inputs)
            for transform, step, inputs, outputs, pad in axes
        ]


@lru_cache(maxsize=256)
def _share_starts(blocks: int, other_tasks: int, threads: int) -> Tensor:
    """Return the first block of each share, and then the number of all. This is guided self-scheduling.

    A block prefetches for the next and shares input with it, which pays only within a task. So the first shares are
    long, and only the last are short enough for the threads to end together.
    """
    starts, longest = [0], min(blocks * other_tasks // (4 * threads), _MOST_SHARE_BLOCKS)
    while left := blocks - starts[-1]:
        starts.append(starts[-1] + max(min(left * other_tasks // (2 * threads), longest, left), 1))
    return Tensor.of(starts, INT64)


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

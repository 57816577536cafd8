"""Kernels that add to places which depend on the data. Each task owns a block of the result, so the order is fixed.

A block is a run of one channel's cells in row-major order. It is summed in scratch memory, and rounded once.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from voxelith.backends.cpu.builder import Builder, Condition, Int, Pointer, Vector
from voxelith.backends.cpu.kernels.blocks import WIDEST_VECTOR, cut, each_block, fill_block
from voxelith.backends.cpu.schedule import Arguments, Schedule, TensorArgument, dot, section
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import UINT64, DType


def scatter_arguments(y: Tensor, elements: int) -> tuple[int, list[int], Arguments, dict[str, int]]:
    """Return the number of tasks, a block's spatial shape, the arguments and the scratch sections, for a C-order y."""
    block = fill_block(y.shape[2:], elements)
    partial = max((axis for axis, size in enumerate(block) if size < y.shape[2 + axis]), default=0)
    block[:partial] = [1] * partial
    tasks, arguments = cut(y.shape, [1, 1, *block])
    cells = Tensor.dense(y.shape[2:], y.dtype).strides
    return tasks, block, {**arguments, "y": y, "cell strides": cells}, {"sums": math.prod(block) + 2 * WIDEST_VECTOR}


@dataclass(frozen=True)
class Sums:
    """The sums of one task's block, which is the `count` cells from `first` on."""

    batch: Int
    channel: Int
    numbers: list[Int]
    first: Int
    count: Int
    _sums: Pointer

    def add(self, cells: Vector, values: Vector, mask: Condition | None = None) -> None:
        """Add values to cells. A lane whose cell is in another block adds to a dummy place before the sums."""
        k, offsets = cells.k, cells - self.first
        inside = offsets.bits(UINT64) < self.count
        inside = inside if mask is None else inside & mask
        with k.when(inside.any()):
            self._sums.add_at(offsets.where(inside, -1 - k.lane_numbers()), values)


@dataclass(frozen=True)
class Scattering(Schedule):
    axes: int
    stored: DType

    @contextmanager
    def each_block(self, k: Builder) -> Iterator[Sums]:
        sums = section(k, "sums") + k.lanes
        with each_block(k, 2 + self.axes) as block:
            count = math.prod(block.counts[2:], start=k.index(1))
            first = dot(k.argument_list("cell strides", self.axes), block.starts[2:])
            with k.loop(-k.lanes, count, k.lanes) as cell:
                (sums + cell).store(k.vector(0))
            yield Sums(block.starts[0], block.starts[1], block.numbers[2:], first, count, sums)
            y = TensorArgument.argument(k, "y", 2, self.stored).at(*block.starts[:2]) + first
            for cell, mask in k.vectors(count):
                (y + cell).store((sums + cell).load(), mask)

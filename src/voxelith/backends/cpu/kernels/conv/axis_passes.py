"""Applies a separable transform, one axis at a time, to an array in scratch memory whose entries are rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from voxelith.backends.cpu.builder import Index, Pointer, Vector
from voxelith.backends.cpu.schedule import dot

Linear: TypeAlias = Callable[[Sequence[Vector]], Sequence[Vector]]


class ScratchRows(NamedTuple):
    """An array in scratch memory, with up to three axes, whose entries are rows of vectors."""

    first: Pointer
    strides: Sequence[Index]

    @staticmethod
    def dense(first: Pointer, shape: Sequence[int], pitch: Index) -> "ScratchRows":
        return ScratchRows(first, [math.prod(shape[axis + 1 :]) * pitch for axis in range(len(shape))])

    def at(self, *indices: Index) -> Pointer:
        return self.first + dot(list(map(self.first.k.index, self.strides)), indices)


def along(
    axis: int, function: Linear, source: ScratchRows, target: ScratchRows, shape: Sequence[int], length: Index
) -> None:
    """Apply a linear function along one axis. `shape` is the source's, and the target may be the same memory."""
    k = source.first.k
    with k.loops(*(1 if other == axis else size for other, size in enumerate(shape))) as corner:
        reads, writes = source.at(*corner), target.at(*corner)
        with k.loop(0, length, k.lanes) as column:
            values = [(reads + (column + i * source.strides[axis])).load() for i in range(shape[axis])]
            for i, value in enumerate(function(values)):
                (writes + (column + i * target.strides[axis])).store(value)

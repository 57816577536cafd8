"""Arrays as a plan sees them: shape, strides and dtype, but no address yet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxelith.cpu.targets import CACHE_LINE
from voxelith.ir import Array

# A larger tensor is gone from the caches before its reader comes.
_STREAMED_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: np.dtype[Any]
    base: Tensor | None = None  # what this is a view of; they start at the same address
    data: Array | None = None  # a constant's

    @staticmethod
    def like(array: Array, constant: bool = False) -> Tensor:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Tensor(array.shape, strides, array.dtype, data=array if constant else None)

    @staticmethod
    def dense(shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int] | None = None) -> Tensor:
        """With no gaps. `order` lists the axes from the slowest to the fastest, and is C's by default."""
        order = range(len(shape)) if order is None else order
        strides = {axis: math.prod(shape[inner] for inner in order[i + 1 :]) for i, axis in enumerate(order)}
        return Tensor(tuple(shape), tuple(strides[axis] for axis in range(len(shape))), dtype)

    @property
    def owner(self) -> Tensor:
        return self.base or self

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """From the first element to the last, gaps included."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.size else 0

    @property
    def byte_strides(self) -> list[int]:
        return [stride * self.dtype.itemsize for stride in self.strides]

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def can_stream(self, axis: int, lanes: int) -> bool:
        """Whether stores along `axis` should bypass the caches. That is fast only if each fills a whole cache line."""
        others = (stride for index, stride in enumerate(self.strides) if index != axis and self.shape[index] > 1)
        aligned = all(stride % lanes == 0 for stride in others)
        return self.nbytes >= _STREAMED_BYTES and lanes * self.dtype.itemsize == CACHE_LINE and aligned

    def view(self, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        return Tensor(tuple(shape), tuple(strides), self.dtype, self.owner)

    def transpose(self, order: Sequence[int]) -> Tensor:
        return self.view([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def even_share(size: int, most: int) -> int:
    """The piece that cuts `size` into the fewest pieces of at most `most`, as evenly as can be."""
    return ceil_div(size, ceil_div(size, max(most, 1))) if size else 1


def odd_lines(elements: int, dtype: np.dtype[Any]) -> int:
    """Round a stride up to an odd number of cache lines, so that its multiples fall into different cache sets."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(elements, line) | 1) * line


def aligned_zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = round_up(memory.ctypes.data, CACHE_LINE) - memory.ctypes.data
    return memory[start : start + size].view(dtype).reshape(shape)

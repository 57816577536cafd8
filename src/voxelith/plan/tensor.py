"""Arrays as a plan sees them: shape, strides and dtype, but no address yet."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from voxelith.plan.lazy import Lazy
from voxelith.shapes.dtypes import INT64, Array, DType
from voxelith.shapes.rounding import ceil_div, round_up

CACHE_LINE = 64
# A larger tensor is gone from the caches before its reader comes.
_STREAMED_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, as is the offset
    dtype: DType
    base: Tensor | None = None  # what this is a view of
    offset: int = 0
    data: Lazy[Array] | None = None  # Only a constant has it.
    aligned: bool = True  # an owner begins on a cache line, or on a GPU at a multiple of 16 bytes
    is_given: bool = False  # A constant is one of the model's own arrays, and was not made for a plan.

    @staticmethod
    def like(array: Array, constant: bool = False) -> Tensor:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Tensor(array.shape, strides, array.dtype, data=Lazy.of(array) if constant else None, aligned=False)

    @staticmethod
    def given(array: Array) -> Tensor:
        """Return a constant that is one of the model's own arrays."""
        return replace(Tensor.like(array, constant=True), is_given=True)

    @staticmethod
    def of(values: object, dtype: DType) -> Tensor:
        """Return a constant with these values."""
        with np.errstate(over="ignore"):
            return Tensor.like(np.array(values, dtype, order="C"), constant=True)

    @staticmethod
    def dense(shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> Tensor:
        """Return a tensor with no gaps. `order` lists the axes from slowest to fastest, and is C's by default."""
        order = range(len(shape)) if order is None else order
        strides = {axis: math.prod(shape[inner] for inner in order[i + 1 :]) for i, axis in enumerate(order)}
        return Tensor(tuple(shape), tuple(strides[axis] for axis in range(len(shape))), dtype)

    @staticmethod
    def unaligned(shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> Tensor:
        """Return a dense tensor for an array that the caller allocates."""
        return replace(Tensor.dense(shape, dtype, order), aligned=False)

    @property
    def owner(self) -> Tensor:
        return self.base or self

    @property
    def is_constant(self) -> bool:
        return self.owner.data is not None

    @property
    def place(self) -> Hashable:
        """A key that is equal for two views of the same elements in the same order."""
        strides = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return self.owner, self.offset, self.shape, *strides

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        """The bytes from its lowest element to its highest, gaps included."""
        last = sum((size - 1) * abs(stride) for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.size else 0

    @property
    def bytes_before(self) -> int:
        """How far its lowest element lies below its first."""
        return -sum(
            min((size - 1) * stride, 0) for size, stride in zip(self.shape, self.byte_strides, strict=True) if self.size
        )

    @cached_property
    def byte_strides(self) -> list[int]:
        return [stride * self.dtype.itemsize for stride in self.strides]

    @property
    def order(self) -> list[int]:
        """The axes from the slowest in memory to the fastest. Those along which nothing moves count as slowest."""
        moves = [abs(stride) if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return sorted(range(len(moves)), key=lambda axis: -moves[axis] or -math.inf)

    @property
    def is_in_c_order(self) -> bool:
        return self.place == self.view(self.shape, Tensor.dense(self.shape, self.dtype).strides).place

    @property
    def is_compact(self) -> bool:
        """Whether its strides would suit a new tensor: no two elements meet, and the gaps are small."""
        axes, reach = [axis for axis in reversed(self.order) if self.shape[axis] > 1], 0
        for axis in axes:
            if self.strides[axis] <= reach:
                return False
            reach += self.strides[axis] * (self.shape[axis] - 1)
        return reach < 1.4 * self.size

    def is_laid_out_as(self, other: Tensor) -> bool:
        return all(a == b or size == 1 for a, b, size in zip(self.strides, other.strides, self.shape, strict=True))

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def can_stream(self, axis: int, lanes: int) -> bool:
        """Tell whether stores along `axis` should bypass the caches.

        That is fast only if each store fills a whole cache line.
        """
        others = (stride for index, stride in enumerate(self.strides) if index != axis and self.shape[index] > 1)
        aligned = self.owner.aligned and all(step % lanes == 0 for step in (self.offset, *others))
        return self.nbytes >= _STREAMED_BYTES and lanes * self.dtype.itemsize == CACHE_LINE and aligned

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
        return Tensor(tuple(shape), tuple(strides), self.dtype, self.owner, self.offset + offset)

    def within(self, array: Array | None = None) -> Array:
        """Return this view's elements in its owner's array. A constant needs no array."""
        array = array if self.owner.data is None else self.owner.data.get()
        assert array is not None
        if self.offset:
            array = as_strided(array, (2,), (self.offset * array.itemsize,))[1:]
        return as_strided(array, self.shape, self.byte_strides) if self.base else array

    def over(self, memory: Any) -> Array:
        """Return an array with this shape, layout and dtype at the start of a buffer of bytes."""
        return np.ndarray(self.shape, self.dtype, memory, strides=self.byte_strides if self.size else None)

    def with_data(self, data: Lazy[Array], is_given: bool = False) -> Tensor:
        """Return a constant with this shape, layout and dtype."""
        return replace(self, data=data, is_given=is_given)

    def as_bits(self) -> Tensor:
        return replace(self.view(self.shape, self.strides), dtype=np.dtype(f"u{self.dtype.itemsize}"))

    def transpose(self, order: Sequence[int]) -> Tensor:
        return self.view([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def slice(self, ranges: Sequence[range]) -> Tensor:
        axes = list(zip(ranges, self.strides, strict=True))
        strides = [stride * (r.step if len(r) > 1 else 1) for r, stride in axes]
        return self.view(list(map(len, ranges)), strides, sum(r.start * stride for r, stride in axes if r))

    def along(self, axis: int, indices: range) -> Tensor:
        return self.slice([indices if index == axis else range(size) for index, size in enumerate(self.shape)])

    def firsts(self, axes: Collection[int]) -> Tensor:
        """Return a view of only the first element along each of these axes."""
        return self.view([1 if axis in axes else size for axis, size in enumerate(self.shape)], self.strides)

    def with_unit_axes(self, axis: int, count: int = 1) -> Tensor:
        """Return a view with `count` new axes of size 1 in front of this one."""
        shape = [*self.shape[:axis], *[1] * count, *self.shape[axis:]]
        return self.view(shape, [*self.strides[:axis], *[0] * count, *self.strides[axis:]])

    def grouped(self, axis: int, groups: int) -> Tensor:
        """Return a view with one axis split in two: the groups, and the members of each."""
        members = self.shape[axis] // groups
        shape = [*self.shape[:axis], groups, members, *self.shape[axis + 1 :]]
        return self.view(shape, [*self.strides[:axis], members * self.strides[axis], *self.strides[axis:]])

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        strides = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - len(strides)) + strides)

    def reshape(self, shape: Sequence[int]) -> Tensor | None:
        """Return a view with this shape, or None if the strides allow none."""
        if not self.size:
            return self.view(shape, Tensor.dense(shape, self.dtype).strides)
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides, left, stride = [], 1, 1  # `left` elements lie `stride` apart, and have no axis yet.
        for size in reversed(shape):
            while left % size:
                more, step = axes.pop()
                if left > 1 and step != stride * left:
                    return None
                left, stride = left * more, stride if left > 1 else step
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.view(shape, strides[::-1])


class _Axis(NamedTuple):
    is_reduced: bool
    size: int
    strides: list[int]  # in each tensor


def merge_axes(tensors: Sequence[Tensor], reduced: Collection[int] | None = None) -> tuple[list[Tensor], list[bool]]:
    """Return views with the fewest axes, in the first tensor's memory order, and tell which of those are reduced.

    At least one axis is kept and, unless `reduced` is None, at least one is reduced.
    """
    axes: list[_Axis] = []
    for axis in (axis for axis in tensors[0].order if tensors[0].shape[axis] != 1):
        new = _Axis(axis in (reduced or ()), tensors[0].shape[axis], [x.strides[axis] for x in tensors])
        if axes and axes[-1].is_reduced == new.is_reduced and axes[-1].strides == [s * new.size for s in new.strides]:
            new = new._replace(size=new.size * axes.pop().size)
        axes.append(new)
    for is_reduced in {False, reduced is not None} - {axis.is_reduced for axis in axes}:
        axes.insert(0, _Axis(is_reduced, 1, [0] * len(tensors)))
    flags, shape, steps = zip(*axes, strict=True)
    return [x.view(shape, [step[i] for step in steps]) for i, x in enumerate(tensors)], list(flags)


def positions(shape: Sequence[int], axes: Collection[int]) -> Tensor:
    """Return a tensor without memory, whose offsets are the row-major indices along these axes."""
    return Tensor.dense([size if axis in axes else 1 for axis, size in enumerate(shape)], INT64).broadcast(shape)


def odd_lines(elements: int, dtype: DType) -> int:
    """Round a stride up to an odd number of cache lines, so that its multiples fall into different cache sets."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(elements, line) | 1) * line


def aligned_zeros(shape: Sequence[int], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = round_up(memory.ctypes.data, CACHE_LINE) - memory.ctypes.data
    return memory[start : start + size].view(dtype).reshape(shape)

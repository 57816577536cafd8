"""Layouts that let a thread move 16 bytes at once, which is what asynchronous copies and the tensor cores want."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import DType
from voxelith.shapes.rounding import round_up

VECTOR_BYTES = 16


@dataclass(frozen=True, eq=False)
class Padded(Tensor):
    """A tensor with the channels last, and zeros after each voxel's channels up to the `pitch`.

    A kernel that writes it must write those zeros too.
    """

    channels: int = 0
    pitch: int = 0


def vector_lanes(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.itemsize


def channels_last(shape: Sequence[int], dtype: DType, axis: int = 1, pitch: int | None = None) -> Tensor:
    """Return a new tensor with the channels last, by default padded to whole vectors unless there is only one."""
    channels, order = shape[axis], [*(other for other in range(len(shape)) if other != axis), axis]
    pitch = pitch or (round_up(channels, vector_lanes(dtype)) if channels > 1 else channels)
    strides = Tensor.dense([*shape[:axis], pitch, *shape[axis + 1 :]], dtype, order).strides
    if pitch == channels:
        return Tensor(tuple(shape), strides, dtype)
    return Padded(tuple(shape), strides, dtype, channels=channels, pitch=pitch)


def padded_axis(x: Tensor) -> int | None:
    """Return the axis along which a view has all the channels of a padded tensor, so may run to the pitch, or None."""
    if not isinstance(owner := x.owner, Padded):
        return None
    moving = {axis: stride for axis, stride in enumerate(x.strides) if x.shape[axis] > 1}
    found = [axis for axis, stride in moving.items() if stride % owner.pitch]
    is_whole = len(found) == 1 and (x.shape[found[0]], moving[found[0]]) == (owner.channels, 1)
    return found[0] if is_whole and x.offset % owner.pitch == 0 else None


def extent(x: Tensor, axis: int) -> int:
    """Return the size of x along an axis, with any padding."""
    return x.owner.pitch if isinstance(x.owner, Padded) and padded_axis(x) == axis else x.shape[axis]


def alignment(x: Tensor) -> int:
    """Return the alignment of x's first element, in elements. Constants are aligned as they are uploaded."""
    return math.gcd(x.offset, vector_lanes(x.dtype)) if x.owner.aligned or x.is_constant else 1


def strides_alignment(x: Tensor) -> int:
    """Return the alignment, in elements, that x's address and all its strides but those of 1 share.

    It is 1 unless x has a contiguous axis.
    """
    strides = [stride for size, stride in zip(x.shape, x.strides, strict=True) if size > 1]
    return math.gcd(alignment(x), *(stride for stride in strides if stride != 1)) if 1 in strides else 1


def has_vectors_along(x: Tensor, axis: int) -> bool:
    lanes = vector_lanes(x.dtype)
    return x.strides[axis] == 1 and extent(x, axis) % lanes == 0 and strides_alignment(x) == lanes

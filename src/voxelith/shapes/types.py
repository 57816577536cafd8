"""Tensor types, which hold what is known of a tensor's shape and dtype."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from voxelith.shapes.dims import Dim
from voxelith.shapes.limits import check_rank

# A size is a number, an expression in named sizes, or None if it is unknown. Zero is a size like any other.
Size: TypeAlias = int | Dim | None
# A shape is None if its rank is unknown.
Shape: TypeAlias = tuple[Size, ...] | None


@dataclass(frozen=True)
class TensorType:
    shape: Shape = None
    dtype: np.dtype[Any] | None = None

    def __post_init__(self) -> None:
        check_rank("A tensor", len(self.shape or ()))

    @property
    def is_shape_known(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def __str__(self) -> str:
        return f"{'?' if self.dtype is None else self.dtype} {format_shape(self.shape)}"


def format_shape(shape: Shape) -> str:
    if shape is None:
        return "(...)"
    return "(" + ", ".join("?" if size is None else str(size) for size in shape) + ")"

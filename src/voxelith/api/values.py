"""Graph values as users hold them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from voxelith import ir
from voxelith.errors import ArgumentError, DTypeError
from voxelith.ops.arguments import whole_number
from voxelith.shapes import Dim, Shape, Size, TensorType


class Value:
    """A tensor that is not computed yet: an input, or what an operator returns when it is given one."""

    def __init__(self, value: ir.Value, name: str | None = None) -> None:
        self._value = value
        self.name = name or value.name

    @property
    def shape(self) -> Shape:
        """What is known so far: None for an unknown rank or size, and an expression for one in named sizes."""
        return self._value.type.shape

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self._value.type.dtype

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {self._value.type}>" if self.name else f"<Value: {self._value.type}>"


def input(
    name: str, shape: Sequence[int | str | Dim | None] | None = None, dtype: DTypeLike | None = "float32"
) -> Value:
    """An input of a graph. None stands for an unknown size, rank or dtype. Sizes of the same name are equal."""
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"input: name must be a string that is not empty, not {name!r}.")
    try:
        element = None if dtype is None else np.dtype(dtype).newbyteorder("=")
    except TypeError as error:
        raise DTypeError(f"input {name!r}: {dtype!r} is not a dtype.") from error
    return Value(ir.Value(name, TensorType(parse_shape(f"input {name!r}", shape), element)))


def parse_shape(where: str, shape: Sequence[int | str | Dim | None] | None) -> Shape:
    def parse(size: object) -> Size:
        if size is None or isinstance(size, Dim):
            return size
        return Dim.symbol(size) if isinstance(size, str) else whole_number(where, "a size", size, 0)

    if shape is not None and (isinstance(shape, str) or not isinstance(shape, Sequence)):
        raise ArgumentError(f"{where}: shape must be a tuple of sizes or None, not {shape!r}.")
    return None if shape is None else tuple(map(parse, shape))

"""Values in a kernel: blocks of numbers, and of truth values. They broadcast as NumPy's arrays do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, TypeAlias

import numpy as np

from voxelith.backends.common.expressions import BYTE, Expression, register_dtype
from voxelith.backends.common.functions import narrowed_for_half, saturated
from voxelith.shapes.dtypes import BOOL, FLOAT32, DType, Number, is_half

Shape: TypeAlias = tuple[int, ...]  # Its sizes are powers of two.


def type_name(dtype: DType) -> str:
    return f"tl.{BYTE if dtype == BOOL else dtype.name}"


def common_shape(*values: Any) -> Shape:
    shapes = [value.shape for value in values if isinstance(value, GpuTile | Mask) and value.shape]
    return tuple(map(max, zip(*shapes, strict=True)))


@dataclass(frozen=True, eq=False)
class Mask:
    k: SourceWriter
    name: str
    shape: Shape

    def __str__(self) -> str:
        return self.name

    def __and__(self, other: Mask) -> Mask:
        return self.k.mask(f"{self} & {other}", self, other)

    def __or__(self, other: Mask) -> Mask:
        return self.k.mask(f"{self} | {other}", self, other)

    def __invert__(self) -> Mask:
        return self.k.mask(f"~{self}", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's condition is not known while it is generated: use KernelBuilder.when")


def every(*masks: Mask | None) -> Mask | None:
    """Return the conjunction of the masks. None stands for a mask that holds everywhere."""
    given = [mask for mask in masks if mask is not None]
    return reduce(and_, given) if given else None


@dataclass(frozen=True, eq=False)
class GpuTile(Expression):
    k: SourceWriter
    name: str
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return self.name

    def like(self, expression: str, *others: Any) -> GpuTile:
        return self.k.tile(expression, common_shape(self, *others), self.dtype)

    def full(self, value: Any) -> GpuTile:
        tile = value if isinstance(value, GpuTile) else self.k.vector(value, self.dtype)
        assert tile.dtype == self.dtype, f"{tile.dtype} meets {self.dtype}"
        return tile

    def binary(self, operator: str, other: Any) -> GpuTile:
        if not self.is_float and isinstance(other, int) and other == _NEUTRAL.get(operator):
            return self
        other = self.full(other)
        if operator == "/" and self.dtype == FLOAT32:  # Triton's own division is approximate.
            return self.like(f"tl.div_rn({self}, {other})", other)
        if operator == "//" and self.dtype.kind == "i":
            return (self.unsigned() // other.unsigned()).bits()
        return self.like(f"{self} {operator} {other}", other)

    def __mod__(self, divisor: int) -> GpuTile:
        return self.binary("%", divisor)

    def __radd__(self, other: int) -> GpuTile:
        return self + other

    def __rmul__(self, other: int) -> GpuTile:
        return self * other

    def compare(self, operator: str, other: Any) -> Mask:
        text = f"{self} {operator} {self.full(other)}"
        # Triton's interpreter would broadcast a single comparison in the dtype of its operands.
        return self.k.mask(text if common_shape(self, other) else f"tl.where({text}, True, False)", self, other)

    def is_index_into(self, size: Index) -> Mask:
        """Return the mask of 0 <= self < size, in one comparison."""
        return self.unsigned().compare("<", self.full(size).unsigned())

    def where(self, condition: Mask | None, otherwise: Any) -> GpuTile:
        if condition is None:
            return self
        return self.like(f"tl.where({condition}, {self}, {self.full(otherwise)})", condition, otherwise)

    def fma(self, factor: Any, addend: Any) -> GpuTile:
        if not self.is_float:
            return self * factor + addend
        return self.like(f"tl.fma({self}, {self.full(factor)}, {self.full(addend)})", factor, addend)

    def __neg__(self) -> GpuTile:
        return self * -1 if self.is_float else 0 - self  # For floats, 0 - 0 would have the wrong sign.

    def abs(self) -> GpuTile:
        return self.like(f"tl.abs({self})")

    def sqrt(self) -> GpuTile:
        return self.like(f"tl.sqrt{'_rn' * (self.dtype == FLOAT32)}({self})")

    def with_sign_of(self, other: GpuTile) -> GpuTile:
        return (self.abs().bits() | other.bits() & -1 << 8 * self.dtype.itemsize - 1).bits(self.dtype)

    def astype(self, dtype: DType) -> GpuTile:
        if dtype == BOOL:
            return self.k.vector(0, BYTE).where(self.equals(0), 1)
        if is_half(dtype):
            return self.stored_as(dtype).to(FLOAT32)
        return saturated(self, dtype, GpuTile.to) if self.is_float and dtype.kind in "iu" else self.to(dtype)

    def stored_as(self, dtype: DType) -> GpuTile:
        """Convert as `astype` does, but leave 16-bit floats in their own dtype."""
        if not is_half(dtype):
            return self.astype(dtype)
        return self if self.dtype == dtype else narrowed_for_half(self).to(dtype)

    def to(self, dtype: DType) -> GpuTile:
        """Convert by the hardware's own instruction, with none of the corrections of `astype`."""
        return self if self.dtype == dtype else self.k.tile(f"{self}.to({type_name(dtype)})", self.shape, dtype)

    def bits(self, dtype: DType | None = None) -> GpuTile:
        dtype = np.dtype(f"i{self.dtype.itemsize}") if dtype is None else dtype
        if self.dtype == dtype:
            return self
        return self.k.tile(f"{self}.to({type_name(dtype)}, bitcast=True)", self.shape, dtype)

    def unsigned(self) -> GpuTile:
        return self.bits(np.dtype(f"u{self.dtype.itemsize}"))

    def broadcast(self, shape: Shape) -> GpuTile:
        if self.shape == shape:
            return self
        return self.k.tile(f"tl.broadcast_to({self}, {list(shape)})", shape, self.dtype)

    def transposed(self) -> GpuTile:
        return self.k.tile(f"tl.trans({self})", self.shape[::-1], self.dtype)

    def dot(self, right: GpuTile, total: GpuTile, is_tf32: bool) -> GpuTile:
        """Return total + self @ right."""
        precision = "tf32" if is_tf32 else "ieee"
        return total.like(f"tl.dot({self}, {right}, {total}, input_precision={precision!r})")

    def reduced(self, kind: str, axes: list[int]) -> GpuTile:
        """Reduce along some axes, which stay with size 1. "max" and "min" ignore NaN."""
        result = self
        for axis in (axis for axis in axes if self.shape and self.shape[axis] > 1):
            call = f"reduce({result}, {axis}, multiply" if kind == "product" else f"{kind}({result}, {axis}"
            shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
            result = self.k.tile(f"tl.{call}, keep_dims=True).to({type_name(self.dtype)})", shape, self.dtype)
        return result


Index: TypeAlias = GpuTile | int
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}


def along(line: GpuTile, axis: int, rank: int = 2) -> GpuTile:
    """Return a tile of one axis as that axis of a tile of this rank."""
    if rank == 1:
        return line
    text = f"{line}[{', '.join(':' if index == axis else 'None' for index in range(rank))}]"
    return line.k.tile(text, tuple(line.shape[0] if index == axis else 1 for index in range(rank)), line.dtype)


class SourceWriter:
    """Collects the lines of a kernel's body, and names the tiles in it. Equal expressions in scope share one name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._scopes: list[dict[Any, Any]] = [{}]

    def write(self, line: str) -> None:
        self._lines.append("    " * len(self._scopes) + line + "\n")

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Return what was made for this key if that is still in scope, and otherwise make it."""
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        made = self._scopes[-1][key] = make()
        return made

    def fresh(self, expression: str) -> str:
        self.write(f"{(name := f'v{len(self._lines)}')} = {expression}")
        return name

    def assign(self, expression: str) -> str:
        """Return a name for an expression whose value cannot change, and reuse one that is in scope."""
        return self.once(expression, lambda: self.fresh(expression))

    def tile(self, expression: str, shape: Shape, dtype: DType) -> GpuTile:
        return GpuTile(self, self.assign(expression), shape, dtype)

    def mask(self, expression: str, *operands: Any) -> Mask:
        return Mask(self, self.assign(expression), common_shape(*operands))

    def vector(self, value: Number, dtype: DType, shape: Shape = ()) -> GpuTile:
        """Return a tile of a number that is written into the source."""
        dtype = register_dtype(dtype)
        if dtype.kind == "f" and (not math.isfinite(value) or repr(value) == "-0.0"):  # These have no literal.
            return self.vector(bit_pattern(value, dtype), np.dtype(f"i{dtype.itemsize}"), shape).bits(dtype)
        literal = float(dtype.type(value)) if dtype.kind == "f" else int(value)
        return self.tile(f"tl.full({list(shape)}, {literal!r}, {type_name(dtype)})", shape, dtype)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self.write(head)
        self._scopes.append({})
        yield
        self._scopes.pop()


def bit_pattern(value: Any, dtype: DType) -> int:
    return int(np.array(value, dtype).view(f"i{dtype.itemsize}"))

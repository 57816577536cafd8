"""Writes a kernel in Triton's language, and collects the arguments of one launch as it goes.

Sizes and strides are arguments, so one compiled kernel serves many shapes. Only what vector loads depend on goes into
the source: strides of 0 and 1, and which powers of two divide the others. Every argument is a 64-bit integer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from voxelith.backends.common.expressions import register_dtype
from voxelith.backends.cuda.layouts import VECTOR_BYTES, alignment, strides_alignment
from voxelith.backends.cuda.tiles import GpuTile, Index, Mask, Shape, SourceWriter, bit_pattern, common_shape, type_name
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import BOOL, INT32, INT64, UINT64, DType
from voxelith.shapes.rounding import ceil_div

_NARROW_LIMIT = (1 << 31) - (1 << 20)  # The margin below 2^31 is for tiles that overhang.


class KernelBuilder(SourceWriter):
    """A kernel under construction. Indices have 32 bits if the tensors and `reaches`, its other distances, allow."""

    def __init__(self, name: str, tensors: Iterable[Tensor], reaches: Iterable[int] = ()) -> None:
        super().__init__()
        spans = (max(x.size, x.nbytes // x.dtype.itemsize) for x in tensors)
        self.name, self.index_dtype = name, INT32 if max([0, *spans, *reaches]) < _NARROW_LIMIT else INT64
        self.arguments: list[int | Tensor] = []  # A tensor stands for its address.

    def source(self) -> str:
        names = (f"a{index}" for index in range(len(self.arguments)))
        return f"def {self.name}({', '.join(names)}):\n" + "".join(self._lines)

    # Values

    def _argument(self, value: int | Tensor) -> str:
        self.arguments.append(value)
        return f"a{len(self.arguments) - 1}.to(tl.int64)"

    def scalar(self, value: Any, dtype: DType) -> GpuTile:
        """Pass a number as an argument, and return it as a tile."""
        dtype = register_dtype(dtype)
        return (
            self.tile(self._argument(bit_pattern(value, dtype)), (), INT64)
            .to(np.dtype(f"i{dtype.itemsize}"))
            .bits(dtype)
        )

    def number(self, value: int, multiple: int = 1) -> GpuTile:
        """Pass an index as an argument. The compiler learns its greatest common divisor with `multiple`."""
        divisor = math.gcd(value, multiple)
        return self.scalar(value // divisor, self.index_dtype) * divisor

    def index(self, value: Index) -> GpuTile:
        return value if isinstance(value, GpuTile) else self.vector(value, self.index_dtype)

    def lanes(self, count: int) -> GpuTile:
        return self.tile(f"tl.arange(0, {count})", (count,), INT32).to(self.index_dtype)

    def program(self) -> GpuTile:
        return self.tile("tl.program_id(0)", (), INT32).to(self.index_dtype)

    def divmod(self, n: Index, divisor: int, is_fixed: bool = False) -> tuple[Index, Index]:
        """Divide an index that is not negative. A divisor that `is_fixed` goes into the source, not an argument."""
        if divisor == 1 or isinstance(n, int):
            return (n, 0) if divisor == 1 else divmod(n, divisor)  # type: ignore[operator]
        by = divisor if is_fixed else self.number(divisor)
        if is_fixed or self.index_dtype == INT64:
            quotient = n // by
        else:  # The error of this reciprocal is too small to tell for any n below 2^31.
            shift = 31 + (divisor - 1).bit_length()
            reciprocal = self.scalar(ceil_div(1 << shift, divisor), np.dtype(np.uint32)).to(UINT64)
            quotient = (n.unsigned().to(UINT64) * reciprocal >> self.scalar(shift, UINT64)).to(INT32)
        return quotient, n - quotient * by

    def unravel(self, n: Index, sizes: Sequence[int], is_fixed: bool = False) -> list[Index]:
        """Return the indices of position n in an array of these sizes, row-major. The first takes any excess."""
        found: list[Index] = []
        for size in sizes[:0:-1]:
            n, index = self.divmod(n, size, is_fixed)
            found.insert(0, index)
        return [n, *found][: len(sizes)]

    # Memory

    def stride(self, x: Tensor, axis: int) -> Index:
        if (stride := x.strides[axis] * (x.shape[axis] > 1)) in (0, 1):
            return stride
        return self.once((x, axis), lambda: self.number(stride, strides_alignment(x)))

    def offset(self, x: Tensor, indices: Iterable[tuple[int, Index]]) -> Index:
        """Return the offset in x for pairs of an axis and an index. Smaller tiles are summed first."""
        moving = [(axis, i) for axis, i in indices if i != 0 and x.shape[axis] > 1 and x.strides[axis]]
        terms = [index * self.stride(x, axis) for axis, index in moving]
        return sum(sorted(terms, key=lambda term: len(common_shape(term))))

    def _pointers(self, x: Tensor, offset: Index, *peers: Any) -> str:
        def base() -> str:
            pointer = f"{self._argument(x)}.to(tl.pointer_type({type_name(x.dtype)}))"
            return self.fresh(f"tl.multiple_of({pointer}, {min(alignment(x) * x.dtype.itemsize, VECTOR_BYTES)})")

        return f"{self.once(x, base)} + {self.index(offset).broadcast(common_shape(offset, *peers))}"

    def load(self, x: Tensor, offset: Index, mask: Mask | None = None, keeps_halves: bool = False) -> GpuTile:
        """Load elements of x, and zero where the mask does not hold. A one-element constant becomes an argument."""
        if x.is_constant and x.nbytes == x.dtype.itemsize:
            value = self.once((x, "value"), lambda: self.scalar(x.within().view(x.dtype).flat[0], x.dtype))
            return value.where(mask, 0)
        guard = "" if mask is None else f", mask={mask}, other=0"
        name = self.fresh(f"tl.load({self._pointers(x, offset, mask)}{guard})")
        stored = GpuTile(self, name, common_shape(offset, mask), register_dtype(BOOL) if x.dtype == BOOL else x.dtype)
        return stored if keeps_halves else stored.to(register_dtype(x.dtype))

    def store(self, y: Tensor, offset: Index, value: GpuTile, mask: Mask | None = None) -> None:
        pointers, stored = self._pointers(y, offset, value, mask), value.stored_as(y.dtype)
        self.write(f"tl.store({pointers}, {stored}{'' if mask is None else f', mask={mask}'})")

    def update(self, y: Tensor, offset: Index, operation: str, value: GpuTile, mask: Mask | None = None) -> None:
        """Combine integers with those in y atomically, by "add", "max" or "or". Floats would depend on the order."""
        assert not value.is_float
        pointers, operand = self._pointers(y, offset, value, mask), value.broadcast(common_shape(offset, value, mask))
        self.write(f"tl.atomic_{operation}({pointers}, {operand}, mask={mask}, sem='relaxed')")

    # Control

    @contextmanager
    def loop(self, start: Index, stop: Index | None = None) -> Iterator[GpuTile]:
        start, stop = (0, start) if stop is None else (start, stop)
        counter = f"i{len(self._lines)}"
        with self._block(f"for {counter} in range({start}, {stop}):"):
            yield self.tile(f"{self.index(0)} + {counter}", (), self.index_dtype)

    def each(self, count: int, unrolls: bool = False) -> Iterator[Index]:
        """Yield the numbers below `count` if it unrolls, and otherwise the counter of one emitted loop."""
        if unrolls or count == 1:
            yield from range(count)
        else:
            with self.loop(self.number(count)) as counter:
                yield counter

    @contextmanager
    def when(self, condition: Mask) -> Iterator[None]:
        """Emit a branch on a condition that is a single truth value."""
        with self._block(f"if {condition}:"):
            yield

    def repeat(self, count: int, step: Callable[..., Sequence[GpuTile]], *state: GpuTile) -> list[GpuTile]:
        variables = Variables(state, common_shape(*state))
        with self.loop(count):
            variables.values = step(*variables.values)
        return list(variables.values)


class Variables:
    """Tiles of one shape that change across iterations and branches."""

    def __init__(self, initial: Sequence[GpuTile], shape: Shape) -> None:
        self._slots = [GpuTile(x.k, x.k.fresh(str(x.broadcast(shape))), shape, x.dtype) for x in initial]

    @property
    def values(self) -> Sequence[GpuTile]:
        return [GpuTile(x.k, x.k.fresh(x.name), x.shape, x.dtype) for x in self._slots]

    @values.setter
    def values(self, values: Sequence[GpuTile]) -> None:
        for slot, value in zip(self._slots, values, strict=True):
            slot.k.write(f"{slot} = {slot.full(value).broadcast(slot.shape)}")

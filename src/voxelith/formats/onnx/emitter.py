"""Adding ONNX nodes, as the writers of ops see it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import helper

from voxelith import ir
from voxelith.errors import ShapeError
from voxelith.ops.sizes import Slot
from voxelith.shapes import Dim, Shape, TensorType
from voxelith.shapes.dims import Symbol
from voxelith.shapes.dtypes import INT64, DType

Writer: TypeAlias = Callable[..., "Tensor | Sequence[Tensor]"]
_Writer = TypeVar("_Writer", bound=Writer)

WRITERS: dict[type[ir.Op], Writer] = {}


def writes(*ops: type[ir.Op]) -> Callable[[_Writer], _Writer]:
    """A writer takes the emitter, the op and the inputs."""

    def register(writer: _Writer) -> _Writer:
        WRITERS.update(dict.fromkeys(ops, writer))
        return writer

    return register


class NotStandard(Exception):
    """ONNX has no operators for this form of the op."""


@dataclass(frozen=True)
class Tensor:
    """Only the graph's own values have a type."""

    name: str
    type: TensorType = TensorType()  # noqa: RUF009

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise NotStandard
        return len(self.shape)


class Emitter:
    def __init__(self, graph: ir.Graph, types: Mapping[ir.Value, TensorType]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors = {value: Tensor(name, types[value]) for value, name in graph.names.items()}
        self._inputs, self._taken = [self.tensors[x] for x in graph.inputs], set(graph.names.values())
        self._fresh = (name for name in map("_{}".format, count()) if name not in self._taken)
        # Of the node that is being written.
        self.results: Sequence[Tensor] = ()
        self.sources: Sequence[Tensor] = ()

    @property
    def dtype(self) -> DType:
        return np.dtype(self.results[0].type.dtype)

    def __call__(self, op_type: str, *inputs: Tensor | None, **options: Any) -> Tensor:
        return self.several(op_type, inputs, 1, **options)[0]

    def several(
        self, op_type: str, inputs: Iterable[Tensor | None], outputs: int, hints: Iterable[str] = (), **attributes: Any
    ) -> list[Tensor]:
        """An input or attribute of None is left out."""
        names = [next(self._fresh) for _ in range(outputs)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, **attributes)
        while node.input and not node.input[-1]:
            node.input.pop()
        for key in hints:
            node.metadata_props.add(key=key, value="1")
        self.nodes.append(node)
        return list(map(Tensor, names))

    def constant(self, values: Any, dtype: DType = INT64) -> Tensor:
        with np.errstate(over="ignore"):
            return self("Constant", value=onnx.numpy_helper.from_array(np.array(values, dtype)))

    def cast(self, x: Tensor, dtype: DType | None = None) -> Tensor:
        """By default to the result's dtype: ONNX promotes nothing."""
        dtype = self.dtype if dtype is None else dtype
        if x.type.dtype is not None and x.type.dtype == dtype:
            return x
        return Tensor(self("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype)).name, TensorType(x.shape, dtype))

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == sorted(order):
            return x
        shape = x.shape and tuple(x.shape[axis] for axis in order)
        return Tensor(self("Transpose", x, perm=list(order)).name, TensorType(shape, x.type.dtype))

    def size(self, x: Tensor, axis: int) -> Tensor:
        """As a vector of one element."""
        return self("Shape", x, start=axis, end=axis + 1 or None)

    def vector(self, entries: Sequence[Any], dtype: DType = INT64) -> Tensor:
        """Of numbers, expressions in named sizes, slots and vectors."""
        if not any(isinstance(entry, Dim | Slot | Tensor) for entry in entries):
            return self.constant(entries, dtype)
        for number, source in enumerate(self.sources):
            if source.shape == (len(entries),) and all(n == Slot(number, index) for index, n in enumerate(entries)):
                return self.cast(source, dtype)
        return self("Concat", *(self._entry(entry, dtype) for entry in entries), axis=0)

    def _entry(self, entry: Any, dtype: DType) -> Tensor:
        if isinstance(entry, Slot):
            flat = self("Reshape", self.cast(self.sources[entry.source], dtype), self.constant([-1]))
            return self("Gather", flat, self.constant([entry.index]))
        if isinstance(entry, Dim):
            entry = entry.evaluate(self._named_size)
        if isinstance(entry, _Size):
            return entry.tensor
        return entry if isinstance(entry, Tensor) else self.constant([entry], dtype)

    def _named_size(self, symbol: Symbol) -> _Size:
        for x in self._inputs:
            if (size := Dim.symbol(symbol)) in (shape := x.shape or ()):
                return _Size(self, self.size(x, shape.index(size)))
        raise ShapeError(f"The graph cannot be saved, because no input has an axis of size {symbol!r}.")


@dataclass(frozen=True)
class _Size:
    """Emits the arithmetic that is done on it."""

    emit: Emitter
    tensor: Tensor

    def _with(self, op_type: str, other: _Size | int) -> _Size:
        operand = other.tensor if isinstance(other, _Size) else self.emit.constant(other)
        return _Size(self.emit, self.emit(op_type, self.tensor, operand))

    def __add__(self, other: _Size | int) -> _Size:
        return self._with("Add", other) if other else self

    __radd__ = __add__

    def __mul__(self, factor: int) -> _Size:
        return self if factor == 1 else self._with("Mul", factor)

    def __floordiv__(self, divisor: int) -> _Size:
        return self._with("Sub", self._with("Mod", divisor))._with("Div", divisor)

"""The interface between the ONNX writer and the writers of single ops, which register themselves with `writes`.

A writer calls the `NodeEmitter` to append ONNX nodes, and returns the tensors that hold the op's results.
"""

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

Writer: TypeAlias = Callable[..., "OnnxTensor | Sequence[OnnxTensor]"]
_Writer = TypeVar("_Writer", bound=Writer)

WRITERS: dict[type[ir.Op], Writer] = {}


def writes(*ops: type[ir.Op]) -> Callable[[_Writer], _Writer]:
    """Register a function as the writer of these ops. It takes the emitter, the op and the op's inputs."""

    def register(writer: _Writer) -> _Writer:
        WRITERS.update(dict.fromkeys(ops, writer))
        return writer

    return register


class NotStandard(Exception):
    """ONNX has no operators for this form of the op."""


@dataclass(frozen=True)
class OnnxTensor:
    """A named tensor in the ONNX graph. The type of an intermediate result is usually not known."""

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


class NodeEmitter:
    """Collects the ONNX nodes of a graph. Calling it appends a node with one output, and returns that output."""

    def __init__(self, graph: ir.Graph, types: Mapping[ir.Value, TensorType]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors = {value: OnnxTensor(name, types[value]) for value, name in graph.names.items()}
        self._inputs, self._taken = [self.tensors[x] for x in graph.inputs], set(graph.names.values())
        self._fresh = (name for name in map("_{}".format, count()) if name not in self._taken)
        # The outputs of the node that is being written, and the inputs that fill its slots.
        self.results: Sequence[OnnxTensor] = ()
        self.slot_sources: Sequence[OnnxTensor] = ()

    @property
    def dtype(self) -> DType:
        """The dtype of the first result of the node that is being written."""
        return np.dtype(self.results[0].type.dtype)

    def __call__(self, op_type: str, *inputs: OnnxTensor | None, **options: Any) -> OnnxTensor:
        return self.add_node(op_type, inputs, 1, **options)[0]

    def add_node(
        self,
        op_type: str,
        inputs: Iterable[OnnxTensor | None],
        outputs: int,
        hints: Iterable[str] = (),
        **attributes: Any,
    ) -> list[OnnxTensor]:
        """Append a node, and return its outputs. An input or attribute of None is left out."""
        names = [next(self._fresh) for _ in range(outputs)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, **attributes)
        while node.input and not node.input[-1]:
            node.input.pop()
        for key in hints:
            node.metadata_props.add(key=key, value="1")
        self.nodes.append(node)
        return list(map(OnnxTensor, names))

    def constant(self, values: Any, dtype: DType = INT64) -> OnnxTensor:
        with np.errstate(over="ignore"):
            return self("Constant", value=onnx.numpy_helper.from_array(np.array(values, dtype)))

    def cast(self, x: OnnxTensor, dtype: DType | None = None) -> OnnxTensor:
        """Return x as `dtype`, by default as that of the node's result: ONNX does not promote operands."""
        dtype = self.dtype if dtype is None else dtype
        if x.type.dtype is not None and x.type.dtype == dtype:
            return x
        return OnnxTensor(self("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype)).name, TensorType(x.shape, dtype))

    def transposed(self, x: OnnxTensor, order: Sequence[int]) -> OnnxTensor:
        if list(order) == sorted(order):
            return x
        shape = x.shape and tuple(x.shape[axis] for axis in order)
        return OnnxTensor(self("Transpose", x, perm=list(order)).name, TensorType(shape, x.type.dtype))

    def size(self, x: OnnxTensor, axis: int) -> OnnxTensor:
        """Return the size of an axis as a vector of one element."""
        return self("Shape", x, start=axis, end=axis + 1 or None)

    def vector(self, entries: Sequence[Any], dtype: DType = INT64) -> OnnxTensor:
        """Return a vector of these entries, which are numbers, expressions in named sizes, slots or vectors."""
        if not any(isinstance(entry, Dim | Slot | OnnxTensor) for entry in entries):
            return self.constant(entries, dtype)
        for number, source in enumerate(self.slot_sources):
            if source.shape == (len(entries),) and all(n == Slot(number, index) for index, n in enumerate(entries)):
                return self.cast(source, dtype)
        return self("Concat", *(self._entry(entry, dtype) for entry in entries), axis=0)

    def _entry(self, entry: Any, dtype: DType) -> OnnxTensor:
        if isinstance(entry, Slot):
            flat = self("Reshape", self.cast(self.slot_sources[entry.source], dtype), self.constant([-1]))
            return self("Gather", flat, self.constant([entry.index]))
        if isinstance(entry, Dim):
            entry = entry.evaluate(self._named_size)
        if isinstance(entry, _EmittedSize):
            return entry.tensor
        return entry if isinstance(entry, OnnxTensor) else self.constant([entry], dtype)

    def _named_size(self, symbol: Symbol) -> _EmittedSize:
        for x in self._inputs:
            if (size := Dim.symbol(symbol)) in (shape := x.shape or ()):
                return _EmittedSize(self, self.size(x, shape.index(size)))
        raise ShapeError(f"The graph cannot be saved, because no input has an axis of size {symbol!r}.")


@dataclass(frozen=True)
class _EmittedSize:
    """A size in the ONNX graph. Python's arithmetic on it emits the nodes that do that arithmetic."""

    emit: NodeEmitter
    tensor: OnnxTensor

    def _with(self, op_type: str, other: _EmittedSize | int) -> _EmittedSize:
        operand = other.tensor if isinstance(other, _EmittedSize) else self.emit.constant(other)
        return _EmittedSize(self.emit, self.emit(op_type, self.tensor, operand))

    def __add__(self, other: _EmittedSize | int) -> _EmittedSize:
        return self._with("Add", other) if other else self

    __radd__ = __add__

    def __mul__(self, factor: int) -> _EmittedSize:
        return self if factor == 1 else self._with("Mul", factor)

    def __floordiv__(self, divisor: int) -> _EmittedSize:
        return self._with("Sub", self._with("Mod", divisor))._with("Div", divisor)

"""Values and the nodes that compute them. Only a parameter's data changes once built, so graphs can share them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from voxelith.ir.op import Array, Op
from voxelith.shapes import Operand, Solver, TensorType, format_shape


@dataclass(eq=False, repr=False)
class Value:
    """An input (no node, no data), a parameter (data) or a node's output."""

    name: str | None
    type: TensorType
    node: Node | None = None
    data: Array | None = None


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    name: str | None = None
    outputs: tuple[Value, ...] = field(init=False)


def constant(data: Array, name: str | None = None) -> Value:
    return Value(name, TensorType(data.shape, data.dtype), data=data)


def apply(op: Op, *inputs: Value, name: str | None = None, output_names: tuple[str | None, ...] = ()) -> Node:
    """A new node. What its inputs' types already rule out is refused here, where the caller can see the cause."""
    node = Node(op, inputs, name)
    names = output_names or (None,) * op.output_count
    solver = Solver()
    operands = [Operand(value.name or f"input {index}") for index, value in enumerate(inputs)]
    results = [Operand(output or "output") for output in names]
    for operand, value in zip(operands, inputs, strict=True):
        solver.add(f"{operand}, shape {format_shape(value.type.shape)}", partial(solver.has_type, operand, value.type))
    solver.add(f"{op.name} {name!r}" if name else op.name, partial(op.relate, solver, operands, results))
    node.outputs = tuple(Value(output, solver.type_of(y), node) for output, y in zip(names, results, strict=True))
    return node

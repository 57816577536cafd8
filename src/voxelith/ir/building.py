"""Adding a node."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from voxelith.errors import ArgumentError, ShapeError
from voxelith.ir.advice import infer_types
from voxelith.ir.graph import Graph
from voxelith.ir.inference import relate
from voxelith.ir.node import Node, Value
from voxelith.shapes import Operand, Solver, TensorType, format_shape

if TYPE_CHECKING:
    from voxelith.ir.op import Op


class LocalSolver(Solver):
    """It knows of each value only what the value's own type says."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[Value, Operand] = {}

    def operand_of(self, value: Value) -> Operand:
        if value not in self.operands:
            self.operands[value] = Operand(value.name or "input")
            self.has_type(self.operands[value], value.type)
        return self.operands[value]


def apply(op: "Op", *inputs: Value, name: str | None = None, roles: Sequence[str] = ()) -> Node:
    """A new node. What its inputs' types already rule out is refused here, where the caller can see the cause.

    Errors call an input that has no name by its role.
    """
    node = Node.typed(op, inputs, [TensorType()] * op.output_count, name)
    solver = LocalSolver()
    operands = [Operand(x.name or (roles[i] if roles else f"input {i}")) for i, x in enumerate(inputs)]
    results = [Operand("output") for _ in node.outputs]
    for operand, value in zip(operands, inputs, strict=True):
        solver.add(f"{operand}, shape {format_shape(value.type.shape)}", partial(solver.has_type, operand, value.type))
        solver.operands[value] = operand
    try:
        title = f"{op.title} {name!r}" if name else op.title
        solver.add(title, partial(relate, node, solver, operands, results, solver.operand_of))
    except ShapeError as error:
        raise _in_context(node) or error from None
    for y, result in zip(node.outputs, results, strict=True):
        y.type = solver.type_of(result)
    return node


def _in_context(node: Node) -> ShapeError | None:
    """The same error, traced back to the inputs of the graph so far."""
    if any(x.node for x in node.inputs):
        try:
            with suppress(ArgumentError):
                infer_types(Graph(node.outputs), {}, is_whole=False)
        except ShapeError as error:
            return error
    return None

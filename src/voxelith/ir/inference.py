"""Shape and dtype inference over a whole graph."""

from collections.abc import Mapping
from functools import partial

from voxelith.ir.graph import Graph
from voxelith.ir.node import Value
from voxelith.shapes import Operand, Solver, TensorType, format_shape


def infer_types(graph: Graph, given: Mapping[Value, TensorType]) -> dict[Value, TensorType]:
    """All that follows from the graph and from `given`, which may speak of any value."""
    solver = Solver()
    operands = {value: Operand(name) for value, name in graph.names.items()}

    def state(kind: str, value: Value, known: TensorType) -> None:
        source = f"{kind} {operands[value]}, shape {format_shape(known.shape)}"
        solver.add(source, partial(solver.has_type, operands[value], known))

    for value in graph.inputs:
        state("the declared input", value, value.type)
    for value in graph.parameters:
        state("parameter", value, value.type)
    for value, known in given.items():
        state("the given", value, known)
    for node in graph.nodes:
        inputs, outputs = [operands[x] for x in node.inputs], [operands[y] for y in node.outputs]
        solver.add(graph.describe(node), partial(node.op.relate, solver, inputs, outputs))
    return {value: solver.type_of(operand) for value, operand in operands.items()}

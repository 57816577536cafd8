"""Shape and dtype inference over a whole graph."""

from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

from voxelith.ir.graph import Graph
from voxelith.ir.node import Value, relate
from voxelith.shapes import Operand, Solver, TensorType, format_shape

Types: TypeAlias = Mapping[Value, TensorType]


def solve(graph: Graph, given: Types, solver: Solver, declared: Types | None = None) -> dict[Value, TensorType]:
    """Return the type of every value, as far as it follows from the graph and the types `given` for any values.

    `declared` replaces the types that some inputs were declared with.
    """
    operands = {value: Operand(name) for value, name in graph.names.items()}
    inputs = set(graph.inputs)

    def state(kind: str, value: Value, known: TensorType) -> None:
        source = f"{kind} {operands[value]}, shape {format_shape(known.shape)}"
        solver.add(source, partial(solver.has_type, operands[value], known))

    for value in graph.inputs:
        state("the declared input" if value in given else "input", value, (declared or {}).get(value, value.type))
    for value in graph.parameters:
        state("parameter", value, value.type)
    for value, known in given.items():
        if value in inputs or known != value.type or value.node:
            state("input" if value in inputs else "the given", value, known)
    for node in graph.nodes:
        sides = [operands[x] for x in node.inputs], [operands[y] for y in node.outputs]
        solver.add(graph.describe(node), partial(relate, node, solver, *sides, operands.__getitem__))
    return {value: solver.type_of(operand) for value, operand in operands.items()}

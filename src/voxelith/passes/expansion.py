"""From what users build to what back ends run: every type known, and every op primitive."""

import math
from collections.abc import Callable, Sequence

from voxelith.errors import OutOfMemoryError, ShapeError
from voxelith.ir import Graph, Node, Op, Value, Values, infer_types
from voxelith.ops.sizes import Sized, settle
from voxelith.passes.rewriting import copy, rewrite
from voxelith.shapes import TensorType
from voxelith.shapes.limits import MOST_ELEMENTS


def specialise(graph: Graph, types: Sequence[TensorType]) -> Graph:
    """For inputs, then parameters, of these types. All of them become inputs, in that order."""
    leaves = [*graph.inputs, *graph.parameters]
    found = infer_types(graph, dict(zip(leaves, types, strict=True)))
    inputs = {x: Value(graph.names[x], found[x]) for x in leaves}

    def typed(node: Node, operands: Values) -> Values:
        op, count = settle(node, found) if isinstance(node.op, Sized) else (node.op, len(operands))
        outputs = Node.typed(op, operands[:count], [found[y] for y in node.outputs], graph.name_of(node)).outputs
        for y in outputs:
            if not y.type.is_shape_known:
                raise ShapeError(f"{graph.describe(node)} has sizes that the inputs do not determine: {y.type}.")
            if math.prod(filter(None, y.shape)) > MOST_ELEMENTS:
                raise OutOfMemoryError(f"{graph.describe(node)} would give the shape {y.shape}: no memory holds that.")
        return outputs

    return Graph(rewrite(graph, typed, inputs), list(inputs.values()))


def expand_to_differentiate(graph: Graph) -> Graph:
    return expand(graph, keeps=lambda op: op.differentiated_whole)


def expand(graph: Graph, keeps: Callable[[Op], bool] = lambda op: False) -> Graph:
    def primitive(node: Node, inputs: Values) -> Values:
        if keeps(node.op):
            return copy(node, inputs)
        # On stand-ins for its inputs, an expansion is a graph of its own, whose ops may expand in turn.
        stand_ins = [Value(None, x.type) for x in inputs]
        outputs = node.op.expand(Node.typed(node.op, stand_ins, [y.type for y in node.outputs]))
        if outputs is None:
            return copy(node, inputs)
        assert [y.type for y in outputs] == [y.type for y in node.outputs], f"{node.op} expands to other types"
        parts = Graph(outputs, stand_ins)
        for part in parts.nodes:
            part.name = node.name
        return rewrite(parts, primitive, dict(zip(stand_ins, inputs, strict=True)))

    return Graph(rewrite(graph, primitive), graph.inputs)

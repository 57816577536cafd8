"""Turns the graphs that users build into those that back ends run, with every type known and every op primitive.

An op on float16 or bfloat16 rounds once, whatever it expands into. An expansion that would store a 16-bit float between
two ops, where it could overflow or lose digits, is made for float32 instead, and only its results are rounded.
"""

import math
from collections.abc import Callable, Sequence

from voxelith.errors import OutOfMemoryError, ShapeError
from voxelith.ir import Graph, Node, Op, Value, Values, apply, infer_types
from voxelith.ops.elementwise import cast, widen
from voxelith.ops.joining import Concat
from voxelith.ops.pad import Pad
from voxelith.ops.sizes import Sized, settle
from voxelith.ops.slicing import Assemble
from voxelith.ops.views import Broadcast, Constant, Rearrangement
from voxelith.passes.rewriting import copy, rewrite
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import is_half
from voxelith.shapes.limits import MOST_ELEMENTS


def specialise(graph: Graph, types: Sequence[TensorType]) -> Graph:
    """Return the graph for inputs, and then parameters, of these types. All of them become inputs, in that order."""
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
    return expand(graph, keeps=lambda op: op.differentiated_whole, for_gradients=True)


def expand(graph: Graph, keeps: Callable[[Op], bool] = lambda op: False, for_gradients: bool = False) -> Graph:
    """Expand all ops but those that `keeps` accepts. With `for_gradients`, 16-bit gradients also round only once."""

    def primitive(node: Node, inputs: Values) -> Values:
        if keeps(node.op):
            return copy(node, inputs)
        # On stand-ins for its inputs, an expansion is a graph of its own, whose ops may expand in turn.
        stand_ins = [Value(None, x.type) for x in inputs]
        outputs = node.op.expand(Node.typed(node.op, stand_ins, [y.type for y in node.outputs]))
        if outputs is None:
            return copy(node, inputs)
        if any(is_half(x.dtype) for x in inputs) and _most_roundings(Graph(outputs, stand_ins), for_gradients) > 1:
            wide = apply(node.op, *(widen(x) if is_half(x.dtype) else x for x in stand_ins)).outputs
            outputs = [cast(result, y.dtype) for result, y in zip(wide, node.outputs, strict=True)]
        assert [y.type for y in outputs] == [y.type for y in node.outputs], f"{node.op} expands to other types"
        parts = Graph(outputs, stand_ins)
        for part in parts.nodes:
            part.name = node.name
        return rewrite(parts, primitive, dict(zip(stand_ins, inputs, strict=True)))

    return Graph(rewrite(graph, primitive), graph.inputs)


def _most_roundings(graph: Graph, for_gradients: bool) -> int:
    """Return how often the graph rounds to a 16-bit float, at most, on a path from an input to an output."""
    counts: dict[Value, int] = {}
    for node in graph.nodes:
        before = max((counts.get(x, 0) for x in node.inputs), default=0)
        counts |= {y: before + (is_half(y.dtype) and _rounds(node.op, for_gradients)) for y in node.outputs}
    return max(counts.values(), default=0)


def _rounds(op: Op, for_gradients: bool) -> bool:
    """Tell whether an op may round. Moving data is exact, but the gradient of an op that repeats elements is a sum."""
    if isinstance(op, Broadcast) or (isinstance(op, Pad) and op.mode != "constant"):
        return for_gradients
    return not isinstance(op, Rearrangement | Assemble | Concat | Constant)

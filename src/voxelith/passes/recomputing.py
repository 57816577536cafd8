"""Computes a large activation again for the gradients, where that costs little more than writing it."""

import math
from collections.abc import Sequence
from functools import cache

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.activation import Activation, LeakyRelu, Relu
from voxelith.ops.arithmetic import Greater, Multiply, Where
from voxelith.ops.conv import Conv, WeightGradient
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.fused import MultiplyAdd
from voxelith.passes.differentiation import differentiate
from voxelith.passes.grouping import is_per_channel
from voxelith.passes.rewriting import copy, rewrite

_MOST_CHANNELS, _MOST_TAPS = 4, 27
_LEAST_ELEMENTS = 1 << 22
_CHEAP = (MultiplyAdd, Relu, LeakyRelu, Greater, Multiply, Where)  # The last three make a PReLU.


def differentiate_with_recomputing(forward: Graph, cotangents: Sequence[Value | None], sources: Values) -> list[Value]:
    """Return what `differentiate` does, but recompute large activations that are cheap, instead of keeping them.

    Those are the results of a convolution that widens a few channels, and of any activation function after it.
    """
    gradients = differentiate(forward, cotangents, sources)
    again: dict[Value, Value] = {}
    for node in forward.nodes:
        if _widens(node) or (isinstance(node.op, Activation) and node.inputs[0] in again):
            again[node.outputs[0]] = copy(node, [again.get(x, x) for x in node.inputs])[0]

    def later(node: Node, inputs: Values) -> Values:
        return node.outputs if node.outputs[0] in forward.names else copy(node, [again.get(x, x) for x in inputs])

    return rewrite(Graph(gradients), later) if again else gradients


def recompute_norms(graph: Graph, leading: int) -> Graph:
    """Let the gradients compute a split norm's result again from its input, which they keep anyway.

    That goes for a cheap activation after it too. The forward pass, which ends with the `leading` outputs, then need
    not store them at all, since a convolution can apply both to what it loads.
    """
    if not any(isinstance(node.op, WeightGradient) for node in graph.nodes):
        return graph
    forward = Graph(graph.outputs[:leading])
    readers, early, cheap = forward.readers(), set(forward.nodes), set[Value]()
    for node in (node for node in forward.nodes if isinstance(node.op, _CHEAP)):
        (y,) = node.outputs
        volumes = [x for x in node.inputs if x.shape == y.shape or not is_per_channel(x, y)]
        if isinstance(node.op, MultiplyAdd) or (volumes and cheap.issuperset(volumes)):
            cheap.add(y)

    @cache
    def again(reader: Node, x: Value) -> Value:
        """Return a copy of x's computation for this reader alone, whose chain can then take it in."""
        return copy(x.node, [again(reader, each) for each in x.node.inputs])[0] if x.node and x in cheap else x

    def gains(reader: Node, x: Value) -> bool:
        """Tell whether the reader fuses the work, or else the forward pass saves as much."""
        is_loaded_once = [type(each and each.op) for each in readers[x]] == [Conv]
        return isinstance(reader.op, Elementwise) or (isinstance(reader.op, WeightGradient) and is_loaded_once)

    def later(node: Node, inputs: Values) -> Values:
        if node in early:
            return node.outputs
        return copy(node, [again(node, x) if x in cheap and gains(node, x) else x for x in inputs])

    return Graph(rewrite(graph, later), graph.inputs) if cheap else graph


def _widens(node: Node) -> bool:
    if not isinstance(node.op, Conv):
        return False
    (x, w, *_), (y,) = node.inputs, node.outputs
    is_cheap = x.shape[1] <= _MOST_CHANNELS and math.prod(w.shape[2:]) <= _MOST_TAPS
    return is_cheap and math.prod(y.shape) >= max(4 * math.prod(x.shape), _LEAST_ELEMENTS)

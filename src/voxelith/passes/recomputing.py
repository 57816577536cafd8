"""Computes a large activation again for the gradients, where that costs little more than writing it."""

import math
from collections.abc import Sequence

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.activation import Activation
from voxelith.ops.conv import Conv
from voxelith.passes.differentiation import differentiate
from voxelith.passes.rewriting import copy, rewrite

_MOST_CHANNELS, _MOST_TAPS = 4, 27
_LEAST_ELEMENTS = 1 << 22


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


def _widens(node: Node) -> bool:
    if not isinstance(node.op, Conv):
        return False
    (x, w, *_), (y,) = node.inputs, node.outputs
    is_cheap = x.shape[1] <= _MOST_CHANNELS and math.prod(w.shape[2:]) <= _MOST_TAPS
    return is_cheap and math.prod(y.shape) >= max(4 * math.prod(x.shape), _LEAST_ELEMENTS)

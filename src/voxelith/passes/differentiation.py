"""Reverse-mode differentiation. Gradients are built from ops, so every back end has them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.elementwise import cast
from voxelith.ops.norm import Normalize
from voxelith.ops.reduce import sum_to
from voxelith.ops.views import Reshape, broadcast, full
from voxelith.passes.rewriting import copy, rewrite
from voxelith.shapes.dtypes import arithmetic, is_float


def differentiate(graph: Graph, cotangents: Sequence[Value | None], sources: Values) -> list[Value]:
    """Return, for each source, the gradient of the sum of each output times its cotangent, in an expanded graph."""
    varying = {x for x in sources if is_float(x.dtype)}
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(y for y in node.outputs if is_float(y.dtype))

    gradients, readers = dict[Value, Value](), graph.readers()

    def collect(values: Values, parts: Sequence[Value | None]) -> None:
        for x, part in zip(values, parts, strict=False):
            if part is not None and x in varying:
                part = sum_to(broadcast(part, np.broadcast_shapes(part.shape, x.shape)), x.shape)
                if x in gradients:  # The parts of a 16-bit gradient are added in float32, and rounded once.
                    part = cast(gradients[x], arithmetic(x.dtype)) + cast(part, arithmetic(x.dtype))
                gradients[x] = part

    def gradient(x: Value) -> Value:
        if x in gradients:
            gradients[x] = cast(gradients[x], x.dtype)
        return gradients[x] if x in gradients else full(x.shape, 0, x.dtype)

    collect(graph.outputs, cotangents)
    for node in reversed(graph.nodes):
        if any(y in gradients for y in node.outputs):
            later = (gradient(y) if y in gradients else None for y in node.outputs[1:])
            parts = node.op.gradient(node, gradient(node.outputs[0]), *later)
            if (norm := _norm_that_cancels_bias(node, readers)) and norm.outputs[1] not in gradients:
                parts = parts[:2]  # The bias's gradient is zero, and summing it would only give rounding errors.
            collect(node.inputs, parts)
    return list(map(gradient, sources))


def _norm_that_cancels_bias(node: Node, readers: Mapping[Value, Sequence[Node | None]]) -> Node | None:
    """Return the norm that alone reads a convolution's result, if the mean that it takes off is each channel's own."""
    if not isinstance(node.op, Conv | ConvTranspose):
        return None
    y = x = node.outputs[0]
    while len(readers[x]) == 1 and (reader := readers[x][0]):
        if isinstance(reader.op, Normalize) and reader.inputs[0] is x:
            # The channels must still be on axes of their own, after the batch, and the norm must run along none.
            stop = len(x.shape) - len(y.shape[2:])
            keeps_channels = stop > 0 and (x.shape[0], *x.shape[stop:]) == (y.shape[0], *y.shape[2:])
            return (
                reader if keeps_channels and all(x.shape[a] == 1 or not 0 < a < stop for a in reader.op.axes) else None
            )
        if not isinstance(reader.op, Reshape):
            break
        (x,) = reader.outputs
    return None


@dataclass(frozen=True)
class Pullback:
    """A graph and its gradients, as two graphs that run one after the other.

    `forward` gives the outputs, and then the values that it saves for `backward`. `backward` takes the outputs'
    cotangents, and then those saved values.
    """

    forward: Graph
    backward: Graph


def split_pullback(graph: Graph, sources: Values, differentiated: int) -> Pullback:
    """Return the forward and backward graphs. Only the first `differentiated` outputs have cotangents."""
    cotangents = [Value(None, y.type) for y in graph.outputs[:differentiated]]
    whole = Graph(differentiate(graph, cotangents, sources), [*graph.inputs, *cotangents])
    later = (x for node in whole.nodes if node.outputs[0] not in graph.names for x in node.inputs)
    saved = {x: Value(None, x.type) for x in later if x in graph.names}

    def backward(node: Node, inputs: Values) -> Values:
        return [saved.get(y, y) for y in node.outputs] if node.outputs[0] in graph.names else copy(node, inputs)

    gradients = rewrite(whole, backward, saved)
    return Pullback(Graph([*graph.outputs, *saved], graph.inputs), Graph(gradients, [*cotangents, *saved.values()]))

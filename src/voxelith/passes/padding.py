"""Moves explicit padding with zeros into the convolutions that read it."""

from dataclasses import replace

from voxelith.ir import Graph, Node, Values
from voxelith.ops.conv import Conv
from voxelith.ops.pad import Pad
from voxelith.passes.rewriting import copy, rewrite


def absorb_padding(graph: Graph) -> Graph:
    def absorb(node: Node, inputs: Values) -> Values:
        if isinstance(op := node.op, Conv) and (first := inputs[0].node) and isinstance(pad := first.op, Pad):
            x, w = inputs[:2]
            batch, channels, *spatial = pad.all_pads(len(x.shape))
            if (pad.mode, pad.value.value, batch, channels) == ("constant", 0, (0, 0), (0, 0)):
                own = op.window.pads(x.shape[2:], w.shape[2:])
                both = tuple((a + c, b + d) for (a, b), (c, d) in zip(own, spatial, strict=True))
                return copy(node, [*first.inputs, *inputs[1:]], replace(op, window=replace(op.window, padding=both)))
        return copy(node, inputs)

    return Graph(rewrite(graph, absorb), graph.inputs) if any(isinstance(n.op, Pad) for n in graph.nodes) else graph

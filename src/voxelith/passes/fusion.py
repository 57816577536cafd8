"""Moves an activation into the node before it, so that its input never reaches memory.

Applies when that node's op is among `heads`, which the back end supplies, and nothing else reads its output.
"""

from voxelith.ir import Graph, Op, Value, apply
from voxelith.ops import Activation, Fused


def fuse_activations(graph: Graph, heads: tuple[type[Op], ...]) -> Graph:
    uses = graph.uses()
    rebuilt: dict[Value, Value] = {}
    for node in graph.nodes:
        op, source = node.op, node
        if isinstance(node.op, Activation):
            (x,) = node.inputs
            if x.node and isinstance(x.node.op, heads) and uses[x] == 1:
                op, source = Fused(x.node.op, node.op), x.node
        inputs = (rebuilt.get(x, x) for x in source.inputs)
        new = apply(op, *inputs, name=source.name, output_names=tuple(graph.names[y] for y in node.outputs))
        rebuilt.update(zip(node.outputs, new.outputs, strict=True))
    return Graph([rebuilt.get(y, y) for y in graph.outputs], graph.inputs)

"""Chooses the order in which a graph's outputs are computed."""

from voxelith.ir import Graph, Value


def shallowest_first(graph: Graph, leading: int) -> Graph:
    """Return the graph with its `leading` outputs computed first, and then the others from shallowest to deepest.

    Gradients then come last layer first, and each layer's tensors are soon free.
    """
    depths: dict[Value, int] = {}
    for node in graph.nodes:
        depths |= dict.fromkeys(node.outputs, 1 + max((depths.get(x, 0) for x in node.inputs), default=0))
    later = sorted(graph.outputs[leading:], key=lambda y: depths.get(y, 0))
    return Graph(graph.outputs, graph.inputs, [*graph.outputs[:leading], *later]) if later else graph

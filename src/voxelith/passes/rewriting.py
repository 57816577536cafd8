"""Rebuilding a graph node by node, which is how every pass changes one."""

from collections.abc import Callable, Mapping

import numpy as np

from voxelith.ir import Graph, Node, Op, Value, Values
from voxelith.shapes.dtypes import Array


def rewrite(graph: Graph, rule: Callable[[Node, Values], Values], leaves: Mapping[Value, Value] = {}) -> list[Value]:
    """Rebuild a graph node by node, and return its new outputs.

    `rule` gives a node's new outputs from its new inputs. `leaves` maps inputs and parameters to their replacements.
    """
    new = dict(leaves)
    for node in graph.nodes:
        new.update(zip(node.outputs, rule(node, [new.get(x, x) for x in node.inputs]), strict=True))
    return [new.get(y, y) for y in graph.outputs]


def copy(node: Node, inputs: Values, op: Op | None = None) -> Values:
    """Return the outputs of a copy of the node on other inputs, perhaps with another op that gives the same types."""
    return Node.typed(op or node.op, inputs, [y.type for y in node.outputs], node.name).outputs


def name_parts(outputs: Values, inputs: Values, name: str | None) -> Values:
    """Give all the nodes from `inputs` to `outputs` the name of the node that they replace. Return the outputs."""
    seen, stack = set(inputs), list(outputs)
    while stack:
        if (value := stack.pop()) not in seen and value.node:
            seen.add(value)
            value.node.name = name
            stack += value.node.inputs
    return outputs


def without_data(graph: Graph) -> Graph:
    """Return a copy of the graph whose parameters are inputs, after the other inputs."""
    leaves = {x: Value(graph.names[x], x.type) for x in (*graph.inputs, *graph.parameters)}
    return Graph(_on_leaves(graph, leaves), list(leaves.values()))


def snapshot(graph: Graph) -> Graph:
    """Return a copy of the graph with a read-only copy of the parameters' data, and no reference to the original's."""
    leaves = {x: Value(graph.names[x], x.type, data=_frozen_copy(x.data)) for x in graph.parameters}
    return Graph(_on_leaves(graph, leaves), graph.inputs)


def _frozen_copy(data: object) -> Array:
    array = np.array(data, order="C")
    array.flags.writeable = False
    return array


def _on_leaves(graph: Graph, leaves: Mapping[Value, Value]) -> list[Value]:
    """Rebuild the graph on other inputs or parameters, and return its outputs. Values keep their names."""

    def named(node: Node, inputs: Values) -> Values:
        for new, old in zip(outputs := copy(node, inputs), node.outputs, strict=True):
            new.name = graph.names[old]
        return outputs

    return rewrite(graph, named, leaves)

"""How an ONNX graph's nodes depend on each other, through the subgraphs in their attributes too.

A subgraph can read the names of the graphs around it. Its own names are local, so another subgraph may reuse them.
"""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from voxelith.errors import ModelError


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Yield the graph's nodes, each followed by those of its subgraphs."""
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def defined_names(graph: onnx.GraphProto) -> list[str]:
    """Return the names that the graph itself defines, without those of its subgraphs."""
    results = (name for node in graph.node for name in node.output if name)
    return [*(x.name for x in graph.input), *(tensor.name for tensor in graph.initializer), *results]


def used_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names that the graph's nodes and outputs read, whether it defines them or a graph around it does."""
    return {y.name for y in graph.output}.union(*map(_names_read_by, graph.node))


def _names_read_by(node: onnx.NodeProto) -> set[str]:
    captured = (used_names(inner).difference(defined_names(inner)) for inner in subgraphs(node))
    return set(filter(None, node.input)).union(*captured)


def drop_unused_nodes(graph: onnx.GraphProto) -> None:
    """Remove the nodes that no output depends on, from a graph whose nodes are in order."""
    needed = {y.name for y in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed |= _names_read_by(graph.node[index])


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Return the nodes so that each follows those that it reads. Nodes that are in order already stay as they are."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}

    def needs(node: onnx.NodeProto) -> list[int]:
        names = [*node.input, *sorted(_names_read_by(node).difference(node.input))]
        return [producers[name] for name in names if name in producers]

    earlier = dict(enumerate(map(needs, nodes)))
    if all(other < index for index, others in earlier.items() for other in others):
        return list(nodes)
    try:
        return [nodes[index] for index in TopologicalSorter(earlier).static_order()]
    except CycleError as error:
        raise ModelError(f"its nodes form a cycle, through {nodes[error.args[1][0]].output[0]!r}.") from error

"""Helpers that the readers of all formats share, for naming values and checking limits."""

import math
from collections.abc import Collection, Iterable

from voxelith import ir
from voxelith.errors import ModelError
from voxelith.functional.values import Value
from voxelith.ir.graph import check_node_count
from voxelith.shapes import format_shape
from voxelith.shapes.limits import LONGEST_AXIS, MOST_ELEMENTS


def check_operators(used: Collection[str], known: Collection[str]) -> None:
    """Refuse a model with too many nodes or with unknown operators. `used` has the operator of each node."""
    check_node_count(len(used))
    if lacking := sorted(set(used).difference(known)):
        raise ModelError(f"it uses operators that Voxelith lacks: {', '.join(lacking)}.")


def name_result(y: Value, name: str, layer: str | None = None) -> None:
    """Name a converter's result, and its node after `layer`. A value that was only passed on keeps its name."""
    if y.name is None and (node := y._value.node):
        y.named(name)
        node.name = node.name or layer


def checked_graph(outputs: Iterable[Value], inputs: Iterable[Value]) -> ir.Graph:
    """Build the graph, and refuse it if it has too many nodes or a tensor beyond the limits on size."""
    graph = ir.Graph([y._value for y in outputs], [x._value for x in inputs])
    check_node_count(len(graph.nodes))
    for value, known in ir.infer_types(graph, {}).items():
        sizes = [size for size in known.shape or () if isinstance(size, int) and size]
        if math.prod(sizes) > MOST_ELEMENTS or (value.node is None and max(sizes, default=0) > LONGEST_AXIS):
            raise ModelError(
                f"{graph.names[value]!r} has the shape {format_shape(known.shape)}, "
                "and the limits are 2^48 on an axis and 2^56 elements."
            )
    return graph

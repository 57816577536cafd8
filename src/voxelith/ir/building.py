"""Adds a node to a user's graph, and explains a shape conflict by tracing it back through the graph so far."""

from collections.abc import Sequence
from contextlib import suppress

from voxelith.errors import ArgumentError, ShapeError
from voxelith.ir.advice import infer_types
from voxelith.ir.graph import Graph
from voxelith.ir.node import Node, Op, Value, infer_locally


def apply(op: Op, *inputs: Value, name: str | None = None, roles: Sequence[str] = ()) -> Node:
    """Return a new node. What its inputs' types already rule out is refused here, where the caller can see the cause.

    An error message calls an input that has no name by its entry in `roles`.
    """
    node = Node.untyped(op, inputs, name)
    try:
        return infer_locally(node, roles)
    except ShapeError as error:
        raise _in_context(node) or error from None


def _in_context(node: Node) -> ShapeError | None:
    """Return the node's shape error, traced back to the inputs of the graph so far, or None."""
    if any(x.node for x in node.inputs):
        try:
            with suppress(ArgumentError):
                infer_types(Graph(node.outputs), {}, is_whole=False)
        except ShapeError as error:
            return error
    return None

"""Settles what depends on whether a graph is being trained: dropout, and batch norm with its running statistics."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from voxelith.ir import Graph, Node, Value, Values, apply
from voxelith.ops.dropout import Dropout
from voxelith.ops.elementwise import cast
from voxelith.ops.norm import BatchNorm
from voxelith.passes.rewriting import copy, rewrite
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import UINT64


def running_statistics(graph: Graph, updated_only: bool = False) -> list[Value]:
    """Return the inputs and parameters that are running statistics of batch norms, or only those training updates."""
    norms = (node for node in graph.nodes if isinstance(op := node.op, BatchNorm) and op.tracks)
    read = {x for node in norms if not updated_only or _follows_mode(node) for x in node.inputs[-2:]}
    return [x for x in (*graph.inputs, *graph.parameters) if x in read]


def set_mode(graph: Graph, training: bool, updated: Sequence[int] = ()) -> Graph:
    """Return the graph with its dropout and batch norms set to training or inference. Every type must be known.

    Dropout with no seed of its own needs a key for each run, which becomes one more input, the last. `updated` numbers
    the inputs that are running statistics to update. Their new values follow the outputs.
    """
    key, seeds = Value(None, TensorType((), UINT64)), count()
    latest = {graph.inputs[index]: graph.inputs[index] for index in updated}

    def in_mode(node: Node, inputs: Values) -> Values:
        op = node.op
        if isinstance(op, Dropout | BatchNorm) and op.training is None:
            op = replace(op, training=training)
        if isinstance(op, Dropout) and op.training and op.seed is None:
            return copy(node, [*inputs, key], replace(op, seed=next(seeds)))
        if op.output_count == len(node.outputs):
            return copy(node, inputs, op)
        # A layer that is applied twice moves its statistics twice.
        old = inputs[-2:]
        y, *new = apply(op, *inputs[:-2], *(latest.get(x, x) for x in old), name=node.name).outputs
        latest.update({x: cast(moved, x.dtype) for x, moved in zip(old, new, strict=True) if x in latest})
        return [y]

    outputs = rewrite(graph, in_mode)
    return Graph([*outputs, *latest.values()], [*graph.inputs, key] if next(seeds) else graph.inputs)


def _follows_mode(node: Node) -> bool:
    return isinstance(node.op, BatchNorm) and node.op.training is None

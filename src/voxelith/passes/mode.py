"""Settles what depends on whether a graph is being trained. Dropout with no seed of its own gets a key at each run."""

from dataclasses import replace
from itertools import count

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.dropout import Dropout
from voxelith.passes.rewriting import copy, rewrite
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import UINT64


def set_mode(graph: Graph, training: bool) -> Graph:
    """Every type must be known. If the graph needs a key, that becomes one more input, the last."""
    key, seeds = Value(None, TensorType((), UINT64)), count()

    def settled(node: Node, inputs: Values) -> Values:
        if not isinstance(op := node.op, Dropout):
            return copy(node, inputs)
        op = replace(op, training=training if op.training is None else op.training)
        if op.training and op.seed is None:
            return copy(node, [*inputs, key], replace(op, seed=next(seeds)))
        return copy(node, inputs, op)

    outputs = rewrite(graph, settled)
    return Graph(outputs, [*graph.inputs, key] if next(seeds) else graph.inputs)

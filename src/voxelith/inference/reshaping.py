"""Changes to a network at one size: for slices, for a result without a grid, and to take its last layer off."""

import math

import numpy as np

from voxelith import ir, passes
from voxelith.api.graph import Graph
from voxelith.backends.cpu.kernels.volumes.labelling import Head
from voxelith.errors import ShapeError
from voxelith.inference.padding import specialised
from voxelith.inference.tiling.specialised import Built
from voxelith.ops.conv import Conv
from voxelith.ops.views import Expect, Transpose, reshape, transpose
from voxelith.passes.rewriting import copy, rewrite
from voxelith.shapes import TensorType


def keeps_samples_apart(given: TensorType, graph: Graph) -> bool:
    """Tell whether a network takes a batch of such inputs, and gives for each what it would give for that alone."""
    try:
        special, _ = specialised(graph, TensorType((2, *(given.shape or ())[1:]), given.dtype))
    except ShapeError:
        return False
    field = passes.receptive_fields(special, special.outputs[0]).get(special.inputs[0], [None])[0]
    return field == passes.Field(0, 1, 1, 0, (0, 0))  # type: ignore[arg-type]


def in_slices(graph: ir.Graph) -> ir.Graph:
    """Make a 2-D network's batch the first spatial axis of one volume, in its input and in its result."""
    batch, *constants = graph.inputs
    shape = batch.shape[1], batch.shape[0], *batch.shape[2:]
    x = ir.Value(batch.name, TensorType((1, *shape), batch.dtype))
    (y,) = rewrite(graph, copy, {batch: _swapped(reshape(x, shape))})
    return ir.Graph([reshape(turned := _swapped(y), (1, *turned.shape))], [x, *constants])


def _swapped(x: ir.Value) -> ir.Value:
    return transpose(x, (1, 0, *range(2, len(x.shape))))


def as_one_voxel(graph: ir.Graph) -> ir.Graph:
    """Give a classifier's scores the spatial axes of its input, each of length 1."""
    (y,), rank = graph.outputs, len(graph.inputs[0].shape)
    return ir.Graph([reshape(y, (*y.shape, *[1] * (rank - len(y.shape))))], graph.inputs)


def head_of(built: Built) -> Head | None:
    """Return a network's last layer, if it only mixes channels and takes fewer than it gives."""
    graph, arrays = built
    node, constants = _last_node(graph), dict(zip(graph.inputs[1:], arrays, strict=True))
    if not node or not isinstance(op := node.op, Conv) or not all(x in constants for x in node.inputs[1:]):
        return None
    (x, *_), (y,), (weights, *bias) = node.inputs, node.outputs, (constants[x] for x in node.inputs[1:])
    is_pointwise = (
        math.prod(weights.shape[2:]) == op.groups == 1 and x.shape[2:] == y.shape[2:] and not op.channels_last
    )
    if not is_pointwise or any(map(any, op.window.pads(x.shape[2:], weights.shape[2:]))):
        return None
    if x.shape[1] >= y.shape[1] or y.dtype.itemsize < 4:  # A layer that rounds to 16 bits is not quite linear.
        return None
    return Head(
        weights.reshape(weights.shape[:2]).astype(float), np.array(bias[0] if bias else [0] * len(weights), float)
    )


def without_head(graph: ir.Graph) -> ir.Graph:
    node = _last_node(graph)
    assert node
    return ir.Graph(node.inputs[:1], graph.inputs)


def _last_node(graph: ir.Graph) -> ir.Node | None:
    """Return the last node that does anything. Transpositions that cancel each other do not."""
    (y,) = graph.outputs
    order = unchanged = list(range(len(y.shape)))
    while y.node and isinstance(op := y.node.op, Expect | Transpose):
        order = [op.order(len(order))[axis] for axis in order] if isinstance(op, Transpose) else order
        y = y.node.inputs[0]
    return y.node if order == unchanged else None

"""Makes a matrix product a convolution with one tap, so that it can take on the elementwise ops around it.

A batch of products stays as it is, and so does one whose inner axis is very long, for the back end to choose a kernel.
"""

from collections.abc import Collection

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.conv import Conv
from voxelith.ops.matmul import RowProducts
from voxelith.ops.views import Reshape, Transpose, reshape, transpose
from voxelith.passes.rewriting import copy, name_parts, rewrite

LONGEST_INNER = 1 << 13  # A longer sum needs float64, and threads along it.
LEAST_SIDE = 8  # With fewer rows or columns, packing the weights costs as much as the product, unless it is done once.
_MANY_ROWS = 512


def products_as_convolutions(graph: Graph, constants: Collection[Value] = ()) -> Graph:
    """Replace each matrix product that gains from it. `constants` are the inputs that never vary."""
    sides = {node: side for node in graph.nodes if (side := _side_for_weights(node, constants)) is not None}
    if not sides:
        return graph

    def convert(node: Node, inputs: Values) -> Values:
        if node not in sides:
            return copy(node, inputs)
        left, right = inputs
        y = _turn(_convolved(left, right)) if sides[node] else _convolved(right, left)
        return name_parts([y], inputs, node.name)

    return Graph(rewrite(graph, convert), graph.inputs)


def _side_for_weights(node: Node, constants: Collection[Value]) -> int | None:
    """Return which operand is packed as the weights, or None if the node is no product that gains from it.

    That is a constant, which is packed only once, or else the operand with fewer rows. If both have many, it is the
    right one, with which the quickest kernel writes the result in C order.
    """
    if not isinstance(node.op, RowProducts):
        return None
    batch, *rows = node.outputs[0].shape
    if batch != 1 or 0 in rows or not 0 < node.inputs[0].shape[2] <= LONGEST_INNER:
        return None
    for side in (1, 0):
        if rows[side] >= LEAST_SIDE and rows[1 - side] > 1 and _viewed(node.inputs[side]) in constants:
            return side
    return int(rows[0] >= min(rows[1], _MANY_ROWS)) if min(rows) >= LEAST_SIDE else None


def _viewed(x: Value) -> Value:
    """Return the value of which x is a reshaped or transposed view, or x itself."""
    while x.node and isinstance(x.node.op, Reshape | Transpose):
        x = x.node.inputs[0]
    return x


def _convolved(x: Value, w: Value) -> Value:
    """Return y[0, f, p] = the sum over c of w[0, f, c] x[0, p, c]."""
    return Conv(algorithm="direct")(_turn(x), reshape(w, (*w.shape[1:], 1)))


def _turn(x: Value) -> Value:
    return transpose(x, (0, 2, 1))

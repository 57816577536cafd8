"""Makes a matrix product a convolution with one tap, whose kernels hold a whole tile of the result in registers.

A longer inner axis is cut into pieces, each of which adds to the result of the one before. A product whose inner axis
is longer still stays as it is: its own kernel shares that axis among threads, and sums in float64.
"""

from collections.abc import Collection
from functools import reduce
from operator import add

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.conv import Conv
from voxelith.ops.matmul import RowProducts
from voxelith.ops.slicing import Cut, take
from voxelith.ops.views import Reshape, Transpose, reshape, transpose
from voxelith.passes.rewriting import copy, name_parts, rewrite
from voxelith.shapes.dtypes import is_half
from voxelith.shapes.rounding import even_share

_LONGEST_PIECE = 512  # Where its terms are alike, a float32 sum's error grows with their number: 4e-6 for so many.
_MOST_PIECES = 16
_LONGEST_BATCHED_INNER = 32  # A batch becomes groups, whose copies only a short inner axis repays.
_LEAST_SIDE = 8  # With fewer rows or columns, packing the weights costs as much as the product, unless it is done once.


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

    That is a constant, which is packed only once, or else the operand with fewer rows.
    """
    if not isinstance(node.op, RowProducts):
        return None
    (y,), inner = node.outputs, node.inputs[0].shape[2]
    batch, *rows = y.shape
    pieces = 1 if is_half(y.dtype) else _MOST_PIECES  # Each piece's result is rounded to y's dtype.
    if 0 in y.shape or not 0 < inner <= (_LONGEST_BATCHED_INNER if batch > 1 else pieces * _LONGEST_PIECE):
        return None
    for side in (1, 0):
        if rows[side] >= _LEAST_SIDE and rows[1 - side] > 1 and _viewed(node.inputs[side]) in constants:
            return side
    return int(rows[0] >= rows[1]) if min(rows) >= _LEAST_SIDE else None


def _viewed(x: Value) -> Value:
    """Return the value of which x is a reshaped or transposed view, or x itself."""
    while x.node and isinstance(x.node.op, Reshape | Transpose):
        x = x.node.inputs[0]
    return x


def _convolved(x: Value, w: Value) -> Value:
    """Return y[b, f, p] = the sum over c of w[b, f, c] x[b, p, c], computed as a grouped convolution."""
    (batch, voxels, channels), filters = x.shape, w.shape[1]
    conv, piece = Conv(groups=batch, algorithm="direct"), even_share(channels, _LONGEST_PIECE)
    x, w = reshape(_turn(x), (1, batch * channels, voxels)), reshape(w, (batch * filters, channels, 1))
    cuts = [Cut(1, start, start + piece) for start in range(0, channels, piece)]
    pieces = [conv(take(x, cut), take(w, cut)) for cut in cuts] if piece < channels else [conv(x, w)]
    return reshape(reduce(add, pieces), (batch, filters, voxels))


def _turn(x: Value) -> Value:
    return transpose(x, (0, 2, 1))

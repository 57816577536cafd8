"""Makes a matrix product a convolution with one tap, whose kernels hold a whole tile of the result in registers.

A product with a long inner axis stays as it is: its own kernel shares that axis among threads, and sums in float64.
"""

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.conv import Conv
from voxelith.ops.matmul import RowProducts
from voxelith.ops.views import reshape, transpose
from voxelith.passes.rewriting import copy, name_parts, rewrite

_LONGEST_INNER = 512  # Where its terms are alike, a float32 sum's error grows with their number: 4e-6 for so many.
_LONGEST_BATCHED_INNER = 32  # A batch becomes groups, whose copies only a short inner axis repays.
_LEAST_SIDE = 8  # With fewer rows or columns, packing the weights costs as much as the product.


def products_as_convolutions(graph: Graph) -> Graph:
    if not any(map(_gains, graph.nodes)):
        return graph

    def convert(node: Node, inputs: Values) -> Values:
        if not _gains(node):
            return copy(node, inputs)
        left, right = inputs
        # The operand with fewer rows is packed as the weights.
        y = _convolved(right, left) if left.shape[1] < right.shape[1] else _turn(_convolved(left, right))
        return name_parts([y], inputs, node.name)

    return Graph(rewrite(graph, convert), graph.inputs)


def _gains(node: Node) -> bool:
    if not isinstance(node.op, RowProducts):
        return False
    (batch, *sides), inner = node.outputs[0].shape, node.inputs[0].shape[2]
    return (
        batch > 0
        and min(sides) >= _LEAST_SIDE
        and 0 < inner <= (_LONGEST_BATCHED_INNER if batch > 1 else _LONGEST_INNER)
    )


def _convolved(x: Value, w: Value) -> Value:
    """Return y[b, f, p] = the sum over c of w[b, f, c] x[b, p, c], computed as a grouped convolution."""
    (batch, voxels, channels), filters = x.shape, w.shape[1]
    conv = Conv(groups=batch, algorithm="direct")
    y = conv(reshape(_turn(x), (1, batch * channels, voxels)), reshape(w, (batch * filters, channels, 1)))
    return reshape(y, (batch, filters, voxels))


def _turn(x: Value) -> Value:
    return transpose(x, (0, 2, 1))

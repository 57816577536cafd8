"""Splits a convolution with a long kernel into a sum of convolutions with 3 or 4 taps, for Winograd's method.

Seven taps as 4 + 3 cost 3.5 multiplications an output. One transform for all seven would cost 4, and lose a digit.
"""

import math
from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise, product
from operator import add

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.conv import Conv
from voxelith.ops.slicing import Cut, take
from voxelith.passes.rewriting import copy, name_parts, rewrite
from voxelith.shapes.dtypes import FLOAT32

_LONGEST_WHOLE, _LONGEST_SPLIT = 5, 12
# With fewer channels or voxels, the pieces' transforms and passes over memory cost more than they save.
_LEAST_CHANNELS, _LEAST_VOXELS = 8, 1 << 12
_LEAST_CHANNELS_FOR_WIDTH = 32  # With fewer channels, the best algorithm takes a kernel of any width whole.


def split_long_kernels(graph: Graph) -> Graph:
    if not any(map(_gains, graph.nodes)):
        return graph

    def split(node: Node, inputs: Values) -> Values:
        if isinstance(node.op, Conv) and _gains(node) and (pieces := _pieces(node.op, *inputs)):
            return name_parts([reduce(add, pieces)], inputs, node.name)
        return copy(node, inputs)

    return Graph(rewrite(graph, split), graph.inputs)


def _gains(node: Node) -> bool:
    if not isinstance(op := node.op, Conv) or op.algorithm == "direct":
        return False
    (x, w, *_), (y,) = node.inputs, node.outputs
    return (
        y.dtype == FLOAT32
        and FLOAT32 in (x.dtype, w.dtype)  # If only the bias is float32, pieces without it would round to 16 bits.
        and _LONGEST_WHOLE < max(w.shape[2:-1], default=0) <= _LONGEST_SPLIT
        and all(op.window.axis(index).stride == 1 for index in range(len(w.shape) - 2))
        and min(w.shape[1], w.shape[0] // op.groups) >= _LEAST_CHANNELS
        and math.prod(y.shape) >= _LEAST_VOXELS * y.shape[1]
    )


def _pieces(op: Conv, x: Value, w: Value, *bias: Value) -> list[Value]:
    """Return the convolutions whose sum is this one, or an empty list if one of them would see only padding."""
    axes = []
    for axis, pads in enumerate(op.window.pads(x.shape[2:], w.shape[2:]), 2):
        taps, dilation = w.shape[axis], op.window.axis(axis - 2).dilation
        stays = axis == len(w.shape) - 1 and w.shape[1] < _LEAST_CHANNELS_FOR_WIDTH
        count = 1 if stays or not _LONGEST_WHOLE < taps <= _LONGEST_SPLIT else math.ceil(taps / 4)
        options = []
        for start, stop in pairwise(accumulate(((taps + i) // count for i in range(count)), initial=0)):
            before, after = pads[0] - start * dilation, pads[1] - (taps - stop) * dilation
            inputs = Cut(axis, max(-before, 0), x.shape[axis] + min(after, 0))  # Padding below zero is a crop.
            if max(-before, 0) >= x.shape[axis] + min(after, 0):
                return []
            options.append((inputs, Cut(axis, start, stop), (max(before, 0), max(after, 0))))
        axes.append(options)
    pieces: list[Value] = []
    for choice in product(*axes):
        cells, part, padding = zip(*choice, strict=True)
        conv = replace(op, window=replace(op.window, padding=padding), kernel=None)
        pieces.append(conv(take(x, *cells), take(w, *part), *(() if pieces else bias)))
    return pieces

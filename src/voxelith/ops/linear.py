"""The fully connected layer."""

import math
from collections.abc import Sequence
from dataclasses import field

import numpy as np

from voxelith.ir import Footprint, Node, Op, Operands, Value, Values, pointwise_except, register
from voxelith.ops.conv import Conv
from voxelith.ops.elementwise import cast, widen
from voxelith.ops.matmul import MatMul
from voxelith.ops.views import reshape, transpose
from voxelith.shapes import Solver
from voxelith.shapes.dtypes import Array, is_half

# With fewer rows, or more features, a matrix product's own kernel is quicker than a convolution's.
_LEAST_ROWS, _MOST_FEATURES = 8, 1 << 13


@register
class Linear(Op):
    """x @ weight.T, plus a bias if there is one. A layer may declare the number of `features` that it gives."""

    name = "linear"

    features: int | None = field(default=None, repr=False)

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x, w, *bias), (y,) = inputs, outputs
        s.gives_floats(y, *inputs)
        s.gives_shape(w, [self.features, None])
        for b in bias:
            s.has_rank(b, 1)
            s.agree("numbers of outputs", (w, w[0]), (b, b[0]))
        if (rank := s.same_rank(x, y)) == 0:
            s.fail(f"takes vectors, but {x} has no axes")
        if rank:
            s.equal(x[-1], w[1], lambda has, takes: f"takes {takes} features, but {x} has {has}")
            s.gives_shape(y, [*x.shape[:-1], w[0]])

    def reference(self, *inputs: Array) -> tuple[Array]:
        x, w, *bias = (operand.astype(float) for operand in inputs)
        return (np.asarray(sum(bias, x @ w.T)),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return [pointwise_except(node, [-1])]

    def multiply_adds(self, node: Node) -> int:
        return math.prod(node.outputs[0].shape) * node.inputs[0].shape[-1]

    def expand(self, node: Node) -> Values:
        x, w, *bias = (cast(operand, node.outputs[0].dtype) for operand in node.inputs)
        (y,), rows = node.outputs, math.prod(x.shape[:-1])
        if not bias:
            return (MatMul()(x, transpose(w, (1, 0))),)
        # The product of 16-bit floats must not be rounded before the bias is added.
        if is_half(y.dtype) and rows >= _LEAST_ROWS and 0 not in w.shape and w.shape[1] <= _MOST_FEATURES:
            return (reshape(_by_convolution(reshape(x, (rows, w.shape[1])), w, *bias), y.shape),)
        return (cast(MatMul()(widen(x), transpose(w, (1, 0))) + bias[0], y.dtype),)


def _by_convolution(x: Value, w: Value, *bias: Value) -> Value:
    """Compute the layer as a convolution, whose kernel multiplies 16-bit floats and adds the bias itself."""
    voxels = transpose(reshape(x, (1, *x.shape)), (0, 2, 1))
    return transpose(Conv(algorithm="direct")(voxels, reshape(w, (*w.shape, 1)), *bias), (0, 2, 1))

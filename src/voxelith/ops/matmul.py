"""The matrix product, with NumPy's rules for vectors and for batches."""

import math
from collections.abc import Sequence

import numpy as np

from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Value, Values, in_place, register
from voxelith.ops.views import broadcast, reshape, transpose
from voxelith.shapes import Solver
from voxelith.shapes.dtypes import Array


@register
class RowProducts(Op):
    """y[b, i, j] = the sum over k of left[b, i, k] right[b, j, k]"""

    name = "row_products"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.gives_floats(outputs[0], *inputs)
        for operand in inputs:
            s.has_rank(operand, 3)
        s.gives_shape(outputs[0], [*inputs[0].shape[:2], inputs[1][1]])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.einsum("bik,bjk->bij", *inputs),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        left, right = map(_turn, node.inputs)
        return self(dy, right), self(_turn(dy), left)


def _turn(x: Value) -> Value:
    return transpose(x, (0, 2, 1))


@register
class MatMul(Op):
    name = "matmul"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (a, b), (y,) = inputs, outputs
        s.gives_floats(y, a, b)
        if s.rank(b) == 2 and (rank := s.rank(y)):
            s.has_rank(a, rank)
        if None in (s.rank(a), s.rank(b)):
            return
        for x in inputs:
            if not x.shape:
                s.fail(f"takes vectors and matrices, but {x} has no axes")
        s.agree("inner sizes", (a, a[-1]), (b, b.shape[-2:][0]))
        batch = s.broadcast([(a, a.shape[:-2]), (b, b.shape[:-2])], later_axes=2)
        s.gives_shape(y, [*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ())])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.asarray(np.matmul(*(x.astype(float) for x in inputs))),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        a, b = node.inputs
        return [in_place(range(len(a.shape) - 1))] if len(b.shape) <= 2 else []

    def multiply_adds(self, node: Node) -> int:
        return math.prod(node.outputs[0].shape) * node.inputs[0].shape[-1]

    def expand(self, node: Node) -> Values:
        a, b = node.inputs
        b = reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
        # If the right operand is a single matrix, the left operand's batch is only more rows.
        if len(a.shape) == 1 or len(b.shape) == 2:
            a = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (reshape(broadcast(x, batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:])) for x in (a, b))
        return (reshape(RowProducts()(a, _turn(b)), node.outputs[0].shape),)

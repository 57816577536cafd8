"""The matrix product, with NumPy's rules for vectors and for batches."""

import math
from collections.abc import Sequence
from dataclasses import field

import numpy as np

from voxelith.ir import Array, Footprint, Gradients, Node, Op, Operands, Value, Values, all_but, in_place, register
from voxelith.ops.elementwise import cast
from voxelith.ops.views import broadcast, reshape, transpose
from voxelith.shapes import Solver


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
        # With one matrix on the right, the left's batch is only more rows.
        if len(a.shape) == 1 or len(b.shape) == 2:
            a = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (reshape(broadcast(x, batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:])) for x in (a, b))
        return (reshape(RowProducts()(a, _turn(b)), node.outputs[0].shape),)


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
        return [all_but(node, [-1])]

    def multiply_adds(self, node: Node) -> int:
        return math.prod(node.outputs[0].shape) * node.inputs[0].shape[-1]

    def expand(self, node: Node) -> Values:
        x, w, *bias = (cast(operand, node.outputs[0].dtype) for operand in node.inputs)
        y = MatMul()(x, transpose(w, (1, 0)))
        return (y + bias[0] if bias else y,)

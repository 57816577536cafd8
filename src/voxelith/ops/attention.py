"""Scaled dot-product attention, and the op into which fusion turns it."""

import math

import numpy as np

from voxelith.ir import Node, Op, Operands, Values, register
from voxelith.ops.arithmetic import NotEqual, where
from voxelith.ops.classes import Softmax
from voxelith.ops.elementwise import cast
from voxelith.ops.fused import Chain
from voxelith.ops.matmul import MatMul
from voxelith.ops.reduce import ArgMax, Max
from voxelith.ops.sizes import Arange
from voxelith.ops.views import broadcast, reshape, transpose
from voxelith.shapes import Solver
from voxelith.shapes.dtypes import BOOL, INT32, Array, is_float


@register
class Attention(Op):
    """softmax(scale q kᵀ + mask) v. A mask of bools is 0 where it is true, and minus infinity elsewhere.

    A query whose mask allows no key gets zeros. With `is_causal`, query i sees only the keys up to i.
    """

    name = "scaled_dot_product_attention"

    is_causal: bool = False
    scale: float | None = None  # None stands for 1 / sqrt(features).

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (q, k, v, *masks), (y,) = inputs, outputs
        s.gives_floats(y, q, k, v)
        for mask in masks:
            if mask.dtype is not None and mask.dtype != BOOL and not is_float(mask.dtype):
                s.fail(f"takes a mask of bools or floats, but {mask} is {mask.dtype}")
        if None in [s.rank(x) for x in inputs]:
            return
        for x in (x for x in inputs if len(x.shape) < 2):
            s.fail(f"takes matrices or batches of them, but {x} has {len(x.shape)} axes")
        s.agree("numbers of features", (q, q[-1]), (k, k[-1]))
        s.agree("numbers of keys", (k, k[-2]), (v, v[-2]))
        for mask in masks:
            for axis, (x, kind) in {-2: (q, "queries"), -1: (k, "keys")}.items():
                if s.known(mask[axis]) not in (None, 1):
                    s.agree(f"numbers of {kind}", (x, x[-2]), (mask, mask[axis]))
        s.gives_shape(y, [*s.broadcast([(x, x.shape[:-2]) for x in inputs], later_axes=2), q[-2], v[-1]])

    def reference(self, *inputs: Array) -> tuple[Array]:
        q, k, v = (x.astype(float) for x in inputs[:3])
        scores = q @ k.swapaxes(-1, -2) * self.factor(q.shape[-1])
        allowed = np.tri(q.shape[-2], k.shape[-2], 0 if self.is_causal else k.shape[-2]) > 0
        for mask in inputs[3:]:
            scores, allowed = (
                (scores, allowed & mask) if mask.dtype == BOOL else (scores + mask, allowed & (mask != -np.inf))
            )
        is_open = allowed.any(-1, keepdims=True)
        scores = np.where(is_open, np.where(allowed, scores, -np.inf), 0)
        return (np.where(is_open, Softmax(-1).reference(scores)[0] @ v, 0),)

    def multiply_adds(self, node: Node) -> int:
        q, k, v, *_ = node.inputs
        return math.prod(node.outputs[0].shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])

    def expand(self, node: Node) -> Values:
        (y,), (*batch, _, _) = node.outputs, node.outputs[0].shape
        q, k, v = (broadcast(cast(x, y.dtype), (*batch, *x.shape[-2:])) for x in node.inputs[:3])
        scores = MatMul()(q * self.factor(q.shape[-1]), transpose(k, [*range(len(batch)), len(batch) + 1, len(batch)]))
        queries, keys = (cast(Arange(x.shape[-2])(), INT32) for x in (q, k))
        queries = reshape(queries, (*queries.shape, 1))
        if self.is_causal:
            scores = where(queries >= keys, scores, -math.inf)
        if len(node.inputs) == 3 or not k.shape[-2]:
            return (MatMul()(Softmax(-1)(scores), v),)

        if (allowed := node.inputs[3]).dtype != BOOL:
            bias = cast(allowed, y.dtype)
            scores, allowed = scores + bias, NotEqual()(bias, -math.inf)
        # A row of nothing but minus infinity would put NaN in the softmax, and in every gradient.
        is_open = Max((-1,), keep_axes=True)(allowed)
        if self.is_causal:
            is_open = where(is_open, ArgMax((-1,), True, dtype=INT32)(allowed) <= queries, is_open)
        scores = where(is_open, where(allowed, scores, -math.inf), 0.0)
        return (where(is_open, MatMul()(Softmax(-1)(scores), v), 0.0),)

    def factor(self, features: int) -> float:
        return max(features, 1) ** -0.5 if self.scale is None else self.scale


@register
class FusedAttention(Op):
    """y[b] = softmax(chain(q[b] k[b]ᵀ, *others)) v[b]ᵀ, whose scores never reach memory.

    Each of the chain's other operands ends in the axes (queries, keys). Its leading axes, in C order, are b.
    """

    name = "attention"

    chain: Chain | None

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        q, k, v, *_ = inputs
        s.gives_floats(outputs[0], q, k, v)
        s.gives_shape(outputs[0], [*q.shape[:2], v[1]])

    def reference(self, *inputs: Array) -> tuple[Array]:
        q, k, v, *others = inputs
        scores = np.einsum("bqf,bkf->bqk", q, k)
        if self.chain:
            (scores,) = self.chain.reference(scores, *(x.reshape(scores.shape) for x in others))
        return (np.einsum("bqk,bfk->bqf", Softmax(-1).reference(scores)[0], v),)

"""Scaled dot-product attention, and the op into which fusion turns it."""

import math
from dataclasses import dataclass

import numpy as np

from voxelith.ir import Node, Op, Operands, Value, Values, register
from voxelith.ops.arithmetic import Equal, where
from voxelith.ops.classes import Softmax
from voxelith.ops.elementwise import cast
from voxelith.ops.fused import Chain
from voxelith.ops.matmul import MatMul
from voxelith.ops.reduce import Max
from voxelith.ops.sizes import Arange
from voxelith.ops.views import reshape, transpose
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
        (q, k, v), bias = (x.astype(float) for x in inputs[:3]), np.zeros((1, 1))
        for mask in inputs[3:]:
            bias = np.where(mask, 0, -np.inf) if mask.dtype == BOOL else mask.astype(float)
        if self.is_causal:
            bias = np.where(np.tri(q.shape[-2], k.shape[-2], dtype=bool), bias, -np.inf)
        is_shut = (bias == -np.inf).all(-1, keepdims=True)
        scores = q @ k.swapaxes(-1, -2) * self.factor(q.shape[-1]) + np.where(is_shut, 0, bias)
        return (np.where(is_shut, 0, Softmax(-1).reference(scores)[0] @ v),)

    def multiply_adds(self, node: Node) -> int:
        q, k, v, *_ = node.inputs
        return math.prod(node.outputs[0].shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])

    def expand(self, node: Node) -> Values:
        dtype = node.outputs[0].dtype
        q, k, v = (cast(x, dtype) for x in node.inputs[:3])
        keys = transpose(k, [*range(len(k.shape) - 2), len(k.shape) - 1, len(k.shape) - 2])
        scores = MatMul()(q * self.factor(q.shape[-1]), keys)
        if len(node.inputs) == 3 or not k.shape[-2]:
            return (MatMul()(Softmax(-1)(self._without_later_keys(scores, q, k)), v),)
        mask = node.inputs[3]
        bias = self._without_later_keys(cast(where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask, dtype), q, k)
        # A row of nothing but minus infinity would put NaN in the softmax, and in every gradient.
        is_shut = Equal()(Max((-1,), keep_axes=True)(bias), -math.inf)
        return (where(is_shut, 0.0, MatMul()(Softmax(-1)(scores + where(is_shut, 0.0, bias)), v)),)

    def factor(self, features: int) -> float:
        return max(features, 1) ** -0.5 if self.scale is None else self.scale

    def _without_later_keys(self, scores: Value, q: Value, k: Value) -> Value:
        if not self.is_causal:
            return scores
        queries, keys = (cast(Arange(x.shape[-2])(), INT32) for x in (q, k))
        return where(reshape(queries, (q.shape[-2], 1)) >= keys, scores, -math.inf)


@dataclass(frozen=True)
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

"""From a network's scores to probabilities or labels."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from voxelith import ir
from voxelith.backends.cpu.kernels.volumes.labelling import Head
from voxelith.functional.convolution import conv
from voxelith.functional.values import Value
from voxelith.inference.label_rule import LabelRule
from voxelith.inference.tiling.specialised import Built
from voxelith.ops.activation import Sigmoid
from voxelith.ops.arithmetic import Divide, Exp
from voxelith.ops.classes import Labels, Softmax
from voxelith.ops.elementwise import Cast, cast, widen
from voxelith.ops.reduce import ArgMax, Max, Sum
from voxelith.ops.slicing import Cut, take
from voxelith.ops.views import ExpandDims, Expect, Reshape, Squeeze, Transpose
from voxelith.passes.rewriting import copy, rewrite
from voxelith.runtime.function import GraphFunction
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import Array, DType, is_half
from voxelith.shapes.rounding import ceil_div
from voxelith.volumes.arrays.boxes import Box, cut, shape_of, slices
from voxelith.volumes.arrays.pieces import PIECE_ELEMENTS, Sliceable, View, fill_block, piece_bytes, read_box

_MOST_SCORES = 2 * PIECE_ELEMENTS
_SCORE_COPIES = 3  # The scores are read, turned into probabilities, and compared.


def final_activation(graph: ir.Graph, types: Mapping[ir.Value, TensorType]) -> str | None:
    """Return "softmax" or "sigmoid" if the graph ends in that activation."""
    node = _activating_node(graph, types)
    return None if node is None else "sigmoid" if isinstance(node.op, Sigmoid) else "softmax"


def _activating_node(graph: ir.Graph, types: Mapping[ir.Value, TensorType]) -> ir.Node | None:
    """Return the last node of an activation that only moves and casts follow, as exporters add them."""

    def rank(x: ir.Value) -> int:
        return len(types[x].shape or range(5))

    (y,) = graph.outputs
    axis: int | None = 1  # of the channels, as far as it can be followed
    while y.node and isinstance(op := y.node.op, Cast | Expect | Transpose | Reshape | Squeeze | ExpandDims):
        x = y.node.inputs[0]
        if isinstance(op, Transpose):
            axis = axis if axis is None else op.order(rank(y))[axis]
        elif not isinstance(op, Cast | Expect):  # A softmax of old ONNX flattens all axes but the last.
            axis = rank(x) - 1 if axis == rank(y) - 1 else None
        y = x
    last, axes = y.node.op if y.node else None, []
    if isinstance(last, Softmax) and not last.log:
        axes = [last.axis % rank(y)]
    elif isinstance(last, Divide) and y.node and (total := y.node.inputs[1].node) and isinstance(total.op, Sum):
        shares = y.node.inputs[0]  # Keras spells a softmax out: exp(x) / Σ exp(x).
        is_softmax = total.inputs[0] is shares and shares.node and isinstance(shares.node.op, Exp)
        axes = list(total.op.reduced(rank(y))) if is_softmax else []
    return y.node if axes == [axis] or isinstance(last, Sigmoid) else None


def with_rule(rule: LabelRule, graph: ir.Graph) -> ir.Graph:
    """Append a rule to a graph. A softmax keeps the order of the scores, so an arg-max does without it."""
    (y,), last = graph.outputs, _activating_node(graph, {x: x.type for x in graph.names})
    is_exact = last and last.inputs[0].dtype == y.dtype and not is_half(y.dtype)  # Rounding to 16 bits makes ties.
    if rule.is_arg_max and last and isinstance(last.op, Softmax) and is_exact:
        (y,) = rewrite(graph, lambda node, inputs: inputs if node is last else copy(node, inputs))
    return ir.Graph([_apply_rule(rule, y)], graph.inputs)


def rule_alone(rule: LabelRule, scores: tuple[tuple[int, ...], DType], head: Head | None = None) -> Built:
    """Return the graph that applies a rule to scores of this shape and dtype, or to what a `head` makes of them."""
    x = ir.Value(None, TensorType(*scores))
    if head is None:
        return with_rule(rule, ir.Graph([x], [x])), []
    arrays = [head.weights.reshape(*head.weights.shape, *[1] * len(x.shape[2:])), head.bias]
    arrays = [array.astype(x.dtype) for array in arrays]
    inputs = [x, *(ir.Value(None, TensorType(array.shape, array.dtype)) for array in arrays)]
    return with_rule(rule, ir.Graph([conv(*map(Value, inputs))._value], inputs)), arrays


def _apply_rule(rule: LabelRule, scores: ir.Value) -> ir.Value:
    if rule.output == "labels":
        return _labels(rule, scores)
    return scores if rule.output == "raw" else _probabilities(rule, scores)


def _probabilities(rule: LabelRule, scores: ir.Value) -> ir.Value:
    return scores if rule.are_probabilities else (Sigmoid() if rule.activation == "sigmoid" else Softmax(1))(scores)


def _labels(rule: LabelRule, scores: ir.Value) -> ir.Value:
    count, share = rule.label_count(scores.shape[1]), rule.threshold or 0.5
    dtype = np.min_scalar_type(count - 1)
    if rule.activation == "softmax":
        if rule.threshold is None:
            return Labels()(scores)
        others = take(_probabilities(rule, widen(scores)), Cut(1, 1))
        return (ArgMax((1,), True, dtype=dtype)(others) + 1) * cast(Max((1,), True)(others) > share, dtype)
    limit = share if rule.are_probabilities else math.log(share / (1 - share))
    if count == 2:
        return Labels(limit)(scores)
    # Where regions overlap, the last one wins.
    backwards = cast(take(scores, Cut(1, step=-1)) > limit, dtype)
    return (count - 1 - ArgMax((1,), True, dtype=dtype)(backwards)) * Max((1,), True)(backwards)


class RuleApplied(View):
    """What a rule makes of an array of scores, or of a `head`'s input. All classes of a voxel are read together."""

    def __init__(self, scores: Sliceable, rule: LabelRule, threads: int, head: Head | None = None) -> None:
        classes, grid = scores.shape[0] if head is None else len(head.bias), scores.shape[1:]
        is_labels = rule.output == "labels"
        dtype = np.min_scalar_type(rule.label_count(classes) - 1) if is_labels else scores.dtype
        super().__init__([scores], grid if is_labels else (classes, *grid), dtype)
        order = tuple(axis - 1 for axis in self.order if axis)
        self._block = list(fill_block(grid, self.chunks[1:], order, PIECE_ELEMENTS // classes))
        while classes * math.prod(self._block) > _MOST_SCORES and max(self._block) > 1:  # A chunk of each is too much.
            longest = int(np.argmax(self._block))
            self._block[longest] = ceil_div(self._block[longest], 2)
        self.order, self.chunks = (order, self.chunks[1:]) if is_labels else (self.order, (classes, *self._block))
        self.working_bytes += piece_bytes(scores) - getattr(scores, "working_bytes", 0)
        self.working_bytes += _SCORE_COPIES * classes * math.prod(self._block) * max(scores.dtype.itemsize, 4)

        def function(shape: tuple[int, ...]) -> GraphFunction:
            graph, constants = rule_alone(rule, (shape, scores.dtype), head)
            return GraphFunction(graph, constants or None, threads)

        self._function = cache(function)

    def read(self, box: Box) -> Array:
        (values,), result = self.sources, np.empty(shape_of(box), self.dtype)
        channels: Any = slices(box[:-3]) or (0,)
        for part in cut(box[-3:], self._block):
            scores = read_box(values, (range(values.shape[0]), *part))[None]
            place: Any = (..., *slices(part, box[-3:]))
            result[place] = np.asarray(self._function(scores.shape).run([scores])[0])[0][channels]
        return result

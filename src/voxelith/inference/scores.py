"""From a network's scores to probabilities or labels."""

import math
from dataclasses import replace

import numpy as np

from voxelith import ir
from voxelith.api.graph import Graph
from voxelith.inference.label_rule import LabelRule
from voxelith.ops.activation import Sigmoid
from voxelith.ops.classes import Labels, Softmax
from voxelith.ops.elementwise import Cast, cast, widen
from voxelith.ops.reduce import ArgMax, Max
from voxelith.ops.slicing import Cut, take
from voxelith.ops.views import Expect, Transpose
from voxelith.runtime.function import GraphFunction
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import ceil_div
from voxelith.volumes.arrays.boxes import Box, cut, shape_of, slices
from voxelith.volumes.arrays.pieces import PIECE_ELEMENTS, Sliceable, View, fill_block, piece_bytes, read_box

_MOST_SCORES = 2 * PIECE_ELEMENTS
_SCORE_COPIES = 3  # The scores are read, turned into probabilities, and compared.


def final_activation(graph: Graph) -> str | None:
    """Return "softmax" or "sigmoid" if the graph ends in that activation."""
    (y,) = graph._ir.outputs
    axis = 1
    while y.node and isinstance(op := y.node.op, Cast | Expect | Transpose):  # Exporters put these after a softmax.
        axis = op.order(len(y.type.shape or range(5)))[axis] if isinstance(op, Transpose) else axis
        y = y.node.inputs[0]
    last, rank = y.node.op if y.node else None, len(y.type.shape or range(5))
    is_softmax = isinstance(last, Softmax) and not last.log and last.axis % rank == axis
    return "sigmoid" if isinstance(last, Sigmoid) else "softmax" if is_softmax else None


def apply_rule(rule: LabelRule, scores: ir.Value) -> ir.Value:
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


class LabelsOf(View):
    """The labels that go with a rule's raw values or probabilities."""

    def __init__(self, values: Sliceable, rule: LabelRule) -> None:
        classes, *grid = values.shape
        super().__init__([values], grid, np.min_scalar_type(rule.label_count(classes) - 1))
        self.order = tuple(axis - 1 for axis in self.order if axis)
        self.chunks, self._runs = self.chunks[1:], dict[tuple[int, ...], GraphFunction]()
        self._block = list(fill_block(self.shape, self.chunks, self.order, PIECE_ELEMENTS // classes))
        while classes * math.prod(self._block) > _MOST_SCORES and max(self._block) > 1:  # A chunk of each is too much.
            longest = int(np.argmax(self._block))
            self._block[longest] = ceil_div(self._block[longest], 2)
        self.working_bytes += piece_bytes(values) - getattr(values, "working_bytes", 0)
        self.working_bytes += _SCORE_COPIES * classes * math.prod(self._block) * max(values.dtype.itemsize, 4)
        are_probabilities = rule.are_probabilities or rule.output == "probabilities"
        self._rule = replace(rule, output="labels", are_probabilities=are_probabilities)

    def read(self, box: Box) -> Array:
        (values,), labels = self.sources, np.empty(shape_of(box), self.dtype)
        for part in cut(box, self._block):
            scores = read_box(values, (range(values.shape[0]), *part))[None]
            if scores.shape not in self._runs:
                x = ir.Value("scores", TensorType(scores.shape, scores.dtype))
                self._runs[scores.shape] = GraphFunction(ir.Graph([apply_rule(self._rule, x)], [x]))
            labels[slices(part, box)] = np.asarray(self._runs[scores.shape].run([scores])[0])[0, 0]
        return labels

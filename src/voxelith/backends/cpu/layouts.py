"""Chooses layouts over a whole graph. A tensor's layout is, in short, which axis is contiguous.

Most kernels take any layout, and give their result the same one, but convolutions choose theirs. A pass from the
outputs to the inputs works out for each value what each layout would cost all that comes after it. So the lowering pays
for a change of layout where a run of layers gains from it, and never for a gain that the next layer loses.
"""

import math
from collections.abc import Mapping

import numpy as np

from voxelith.backends.cpu.kernels.conv import ConvLowering
from voxelith.backends.cpu.kernels.gradients import GradientLowering
from voxelith.backends.cpu.kernels.working_layout import working_tensor
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.ir import Graph, Node, Value
from voxelith.ops.classes import Softmax
from voxelith.ops.conv import Conv, ConvTranspose, WeightGradient
from voxelith.ops.fused import Chain, Fused
from voxelith.ops.norm import Normalize
from voxelith.ops.pad import Pad
from voxelith.ops.resample import MaxResample, Resample, Unpool
from voxelith.ops.slicing import Assemble, Slice, ranges
from voxelith.ops.views import Reshape, Transpose, inverse
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import Array

_KEEP_LAYOUT = (Chain, Fused, Normalize, Softmax, Resample, MaxResample, Unpool, Pad, Assemble, Slice)


class Layouts:
    """What each layout would cost the readers of each value of a graph.

    `penalties` has, for each value and axis, the extra cycles that the value's readers take if that axis is the
    contiguous one. `wanted` maps a value to where it should be written to spare a copy: in a result, or in its part of
    a concatenation.
    """

    def __init__(
        self, builder: PlanBuilder, graph: Graph, known: Mapping[Value, Tensor], results: Mapping[Value, Tensor]
    ) -> None:
        self._builder, self._known = builder, known
        self.penalties: dict[Value, Array] = {y: np.zeros(len(y.shape)) for y in graph.names}
        self._weights = sum(math.prod(n.inputs[1].shape) for n in graph.nodes if isinstance(n.op, Conv | ConvTranspose))
        self.wanted = dict(results)
        self.convolutions: dict[Node, ConvLowering] = {}
        self.gradients: dict[Node, GradientLowering] = {}
        for y in set(graph.outputs) & set(results):
            self._want(y, results[y])
        for node in reversed(graph.nodes):
            self._pass_penalties(node)

    def converted(self, x: Value, given: Tensor) -> Tensor:
        """Return a tensor for one shared copy of an input, if its readers would each change its layout, or `given`."""
        penalties = self.penalties[x]
        if penalties.size < 3 or given.is_constant or not given.size:
            return given
        now = min((penalties[axis] for axis in (1, -1) if given.is_contiguous_along(axis)), default=penalties.max())
        gains = now - min(penalties[1], penalties[-1]) > 1.5 * self._builder.traffic(given, given)
        return working_tensor(given, channels_last=penalties[1] < penalties[-1]) if gains else given

    def _want(self, y: Value, place: Tensor) -> None:
        copy = self._builder.traffic(place, place)
        self.penalties[y] += [copy * (not place.is_contiguous_along(axis)) for axis in range(len(y.shape))]
        if y.node:
            self.wanted.setdefault(y, place)

    def _pass_penalties(self, node: Node) -> None:
        op, y = node.op, node.outputs[0]
        after = self.penalties[y]
        if isinstance(op, Conv | ConvTranspose) and 0 not in y.shape:
            x, w, result = (self._known.get(v) or Tensor.dense(v.shape, v.dtype) for v in (*node.inputs[:2], y))
            self.convolutions[node] = ConvLowering(self._builder, op, x, w, result, self._weights)
            self.penalties[node.inputs[0]] += self.convolutions[node].penalties(after)
        elif isinstance(op, WeightGradient) and 0 not in y.shape:
            x, dy, dw = (Tensor.dense(v.shape, v.dtype) for v in (*node.inputs, y))
            self.gradients[node] = GradientLowering(self._builder, op, x, dy, dw)
            for index, operand in enumerate(node.inputs):
                self.penalties[operand] += self.gradients[node].penalties(index)
        elif isinstance(op, Transpose):
            self.penalties[node.inputs[0]] += after[inverse(op.order(len(y.shape)))]
        elif isinstance(op, Reshape) and after.size > 2 and abs(len(node.inputs[0].shape) - after.size) == 1:
            # A group norm splits the channels and joins them again.
            self.penalties[node.inputs[0]][-1] += after[-1] - after[1]
        elif isinstance(op, Assemble) and not op.shows_background(node) and (whole := self._home(y)):
            for place, piece in zip(op.places, node.inputs[1:], strict=True):
                if piece.dtype == y.dtype:
                    self._want(piece, whole.slice(ranges(place, y.shape)))
        elif isinstance(op, _KEEP_LAYOUT):
            for peer in (x for x in node.inputs if x.shape[:1] == y.shape[:1] and len(x.shape) == len(y.shape)):
                self.penalties[peer] += after

    def _home(self, y: Value) -> Tensor | None:
        """Return a concatenation's tensor in the layout that its readers prefer, or None if they accept any.

        With None, the concatenation will take the layout of its pieces.
        """
        penalties = self.penalties[y]
        if y not in self.wanted and 0 not in y.shape and penalties.size > 2 and penalties[1] != penalties[-1]:
            self.wanted[y] = working_tensor(Tensor.dense(y.shape, y.dtype), channels_last=penalties[1] < penalties[-1])
        return self.wanted.get(y)

"""From a graph of primitive ops to the steps that compute it.

A tensor's layout is, in short, which axis is contiguous. Most kernels take any, and give their result the same one.
Convolutions choose. A first pass runs from the outputs to the inputs, and works out for each value what each layout
would cost all that comes after it. So the second pass, which adds the steps, pays for a change of layout where a chain
of layers gains from it, and never for a gain that the next layer loses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from voxelith.cpu import reductions
from voxelith.cpu.contraction import add_row_products, add_weight_gradient
from voxelith.cpu.conv import ConvLowering
from voxelith.cpu.copy import add_copy, contiguous, in_c_order
from voxelith.cpu.elementwise import add_chain, add_random_mask
from voxelith.cpu.folds import Fold, position_dtype
from voxelith.cpu.moving import add_overlapping, add_pad
from voxelith.cpu.norm import add_normalize
from voxelith.cpu.placement import as_view, destinations, fastest_axis
from voxelith.cpu.program import Program
from voxelith.cpu.resample import add_resample, add_unpool
from voxelith.cpu.roi import add_roi, add_roi_spread
from voxelith.cpu.tensor import Tensor
from voxelith.ir import Array, Graph, Node, Op, Value
from voxelith.ops import reduce
from voxelith.ops.activation import Activation
from voxelith.ops.classes import Softmax
from voxelith.ops.columns import OverlapAdd, Patches
from voxelith.ops.conv import Conv, WeightGradient
from voxelith.ops.dropout import RandomMask
from voxelith.ops.elementwise import Chain
from voxelith.ops.fused import Fused
from voxelith.ops.matmul import RowProducts
from voxelith.ops.norm import Normalize
from voxelith.ops.pad import Pad
from voxelith.ops.resample import MaxResample, Resample, Unpool
from voxelith.ops.roi import Roi, RoiSpread
from voxelith.ops.slicing import Assemble, ranges
from voxelith.ops.views import Reshape, Transpose, inverse
from voxelith.shapes.dtypes import arithmetic

# Ops whose kernels can apply an activation before they store.
FUSION_HEADS = (Conv, Normalize)

_KEEP_LAYOUT = (Chain, Normalize, Softmax, Resample, MaxResample, Pad, Assemble)


def lower(program: Program, graph: Graph, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Add the steps that take the graph's inputs to its outputs."""
    lowering = _Lowering(program, graph, dict(zip(graph.inputs, inputs, strict=True)), destinations(graph, results))
    for node in graph.nodes:
        first = len(program.steps)
        lowering.add(node)
        program.steps[first:] = [replace(step, layer=node.name) for step in program.steps[first:]]
    for y, result in zip(graph.outputs, results, strict=True):
        add_copy(program, lowering.placed[y], result)


def _unfuse(node: Node) -> tuple[Op, Activation | None]:
    return (node.op.head, node.op.activation) if isinstance(node.op, Fused) else (node.op, None)


class _Lowering:
    def __init__(
        self, program: Program, graph: Graph, placed: dict[Value, Tensor], wanted: Mapping[Value, Tensor]
    ) -> None:
        self.program, self.placed, self._wanted, self._uses = program, placed, wanted, graph.uses()
        # Views of constants are constants too, and a convolution's choice depends on its weights.
        for node in graph.nodes:
            if all(x in placed and placed[x].is_constant for x in node.inputs) and (
                view := as_view(node, [placed[x] for x in node.inputs])
            ):
                placed[node.outputs[0]] = view
        self._convolutions: dict[Node, ConvLowering] = {}
        # For each value and axis: the extra cycles that its readers take if that axis is the contiguous one.
        self._regrets: dict[Value, Array] = {y: np.zeros(len(y.shape)) for y in graph.names}
        for y in set(graph.outputs) & set(wanted):
            copy = program.traffic(wanted[y], wanted[y])
            self._regrets[y] += [copy * (not wanted[y].is_contiguous_along(axis)) for axis in range(len(y.shape))]
        for node in reversed(graph.nodes):
            self._pass_regrets(node)

    def _pass_regrets(self, node: Node) -> None:
        (op, activation), y = _unfuse(node), node.outputs[0]
        if isinstance(op, Conv) and 0 not in y.shape:
            x, w = (self.placed.get(value) or Tensor.dense(value.shape, value.dtype) for value in node.inputs[:2])
            conv = self._convolutions[node] = ConvLowering(
                self.program, op, activation, x, w, Tensor.dense(y.shape, y.dtype)
            )
            self._regrets[node.inputs[0]] += conv.regrets(self._regrets[y])
        elif isinstance(op, Transpose):
            self._regrets[node.inputs[0]] += self._regrets[y][inverse(op.order(len(y.shape)))]
        elif isinstance(op, _KEEP_LAYOUT):
            for peer in (x for x in node.inputs if x.shape[:1] == y.shape[:1] and len(x.shape) == len(y.shape)):
                self._regrets[peer] += self._regrets[y]

    def add(self, node: Node) -> None:
        inputs, y = [self.placed[x] for x in node.inputs], node.outputs[0]
        if y in self.placed:
            return
        if isinstance(node.op, Patches):  # Each element is read once for each tap, so it pays to line them up first.
            inputs = [contiguous(self.program, inputs[0])]
        if view := as_view(node, inputs):
            self.placed[y] = view
        elif node in self._convolutions:
            self.placed[y] = self._convolutions[node].add_steps(inputs, self._regrets[y], self._wanted.get(y))
        elif all(0 in y.shape for y in node.outputs) and not isinstance(node.op, Roi):
            self.placed |= {y: Tensor.dense(y.shape, y.dtype) for y in node.outputs}
        else:
            self._add_steps(node, inputs)

    def _add_steps(self, node: Node, inputs: list[Tensor]) -> None:
        program, (op, activation), (y, *later) = self.program, _unfuse(node), node.outputs
        match op:
            case Reshape():  # The strides allow no view.
                result = self._in_c_order(y)
                add_copy(
                    program, inputs[0], result.view(inputs[0].shape, Tensor.dense(inputs[0].shape, y.dtype).strides)
                )
            case Chain():
                add_chain(program, op, inputs, self._like(y, *inputs))
            case RandomMask():
                add_random_mask(program, op, inputs, self._like(y))
            case Assemble():
                result = self._like(y, *inputs[1:])
                if op.shows_background(node):
                    add_copy(program, inputs[0], result)
                for place, piece in zip(op.places, inputs[1:], strict=True):
                    add_copy(program, piece, result.slice(ranges(place, y.shape)))
            case Pad():
                add_pad(program, op, inputs[0], self._like(y, inputs[0]))
            case OverlapAdd():
                add_overlapping(program, op, inputs[0], self._like(y))
            case reduce.Reduction():
                self._add_reduction(op, inputs[0], node)
            case Softmax():
                reductions.add_softmax(program, op, inputs[0], self._like(y, inputs[0]))
            case Normalize():
                add_normalize(program, op, activation, inputs, self._used(node, inputs[0]), y.dtype)
            case Resample() | MaxResample():
                add_resample(program, op, inputs[0], *self._used(node, inputs[0]))
            case Unpool():
                add_unpool(program, op, inputs[0], inputs[1], self._in_c_order(y))
            case Roi():
                winners = self._in_c_order(later[0]) if later and self._uses[later[0]] else None
                add_roi(program, op, inputs[0], inputs[1], self._in_c_order(y), winners)
            case RoiSpread():
                dy, *found = (in_c_order(program, t) for t in (inputs[0], *inputs[2:]))
                add_roi_spread(program, op, dy, inputs[1], found[0] if found else None, self._in_c_order(y))
            case WeightGradient():
                add_weight_gradient(program, op, inputs[0], inputs[1], self._in_c_order(y))
            case RowProducts():
                add_row_products(program, inputs[0], inputs[1], self._in_c_order(y))
            case _:
                raise NotImplementedError(f"the CPU back end has no kernel for {op.name}")

    def _add_reduction(self, op: reduce.Reduction, x: Tensor, node: Node) -> None:
        (y,), axes = node.outputs, op.reduced(len(x.shape))
        result = self._like(y, x).reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
        if isinstance(op, reduce.Extreme | reduce.ArgExtreme):
            positions = position_dtype(op.count(node.inputs[0])) if isinstance(op, reduce.ArgExtreme) else None
            fold = Fold("max" if op.largest else "min", arithmetic(x.dtype), positions)
        else:
            fold = Fold("product" if isinstance(op, reduce.Product) else "sum", reductions.total_dtype(y.dtype))
        divisor = op.count(node.inputs[0]) if isinstance(op, reduce.Mean) else 1
        values, found = (None, result) if fold.positions else (result, None)
        reductions.add_reduction(self.program, fold, x, axes, values, found, divisor)

    def _like(self, y: Value, *inputs: Tensor) -> Tensor:
        """A tensor for y in the layout of the largest input of its rank: its destination, if that is near enough."""
        peers = [x for x in inputs if len(x.shape) == len(y.shape) and fastest_axis(x) is not None]
        model = max(peers, key=lambda x: x.nbytes // x.dtype.itemsize, default=None)
        if model and any(
            size > 1 and (model.shape[axis] == 1 or not model.strides[axis]) for axis, size in enumerate(y.shape)
        ):
            model = None
        own, wanted = Tensor.dense(y.shape, y.dtype, model.order if model else None), self._wanted.get(y)
        self.placed[y] = wanted if wanted and (not model or fastest_axis(wanted) == fastest_axis(own)) else own
        return self.placed[y]

    def _in_c_order(self, y: Value) -> Tensor:
        wanted = self._wanted.get(y)
        self.placed[y] = wanted if wanted and wanted.is_in_c_order else Tensor.dense(y.shape, y.dtype)
        return self.placed[y]

    def _used(self, node: Node, like: Tensor) -> list[Tensor | None]:
        return [self._like(y, like) if self._uses[y] else None for y in node.outputs]

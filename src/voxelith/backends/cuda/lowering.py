"""From a graph of primitive ops to the launches that compute it.

A matrix product gives its result with the channels last, and most other kernels keep the layout that they are given.
"""

from collections.abc import Mapping, Sequence

from voxelith.backends.common.chains import formula_of
from voxelith.backends.common.constants import place_constants
from voxelith.backends.common.copies import copies
from voxelith.backends.common.folds import as_reduction, reduction_folding, window_fold
from voxelith.backends.common.placement import destinations, layout_model, without_steps
from voxelith.backends.common.steps import of_layer
from voxelith.backends.cuda.conv import lowering as conv
from voxelith.backends.cuda.conv.layer import Epilogue
from voxelith.backends.cuda.elementwise import add_chain, add_copy, add_random_mask
from voxelith.backends.cuda.layouts import channels_last, padded_axis
from voxelith.backends.cuda.norm import add_normalize
from voxelith.backends.cuda.program import PlanBuilder
from voxelith.backends.cuda.reductions import add_reduction, add_softmax
from voxelith.backends.cuda.resample import add_overlapping, add_resample, add_unpool
from voxelith.backends.cuda.roi import add_roi, add_roi_spread
from voxelith.ir import Graph, Node, Value
from voxelith.ops import reduce
from voxelith.ops.classes import Softmax
from voxelith.ops.columns import OverlapAdd
from voxelith.ops.conv import Conv, ConvTranspose, WeightGradient
from voxelith.ops.dropout import RandomMask
from voxelith.ops.fused import Chain, unfuse
from voxelith.ops.matmul import RowProducts
from voxelith.ops.norm import Normalize
from voxelith.ops.pad import Pad
from voxelith.ops.resample import MaxResample, Resample, Unpool
from voxelith.ops.roi import Roi, RoiSpread
from voxelith.ops.slicing import Assemble, ranges
from voxelith.ops.views import Reshape
from voxelith.passes import Stages, find_stages
from voxelith.plan.tensor import Tensor


def lower(program: PlanBuilder, graph: Graph, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Add the steps that take the graph's inputs to its outputs."""
    lowering = _Lowering(program, graph, dict(zip(graph.inputs, inputs, strict=True)), _wanted(graph, results))
    groups = {stages.last: stages for stages in find_stages(graph)}
    waiting = {stages.convolution for stages in groups.values()}
    for node in graph.nodes:
        if node in groups:
            lowering.add_convolution(groups[node])
        elif node not in waiting:
            lowering.add(node)
    for y, result in zip(graph.outputs, results, strict=True):
        add_copy(program, lowering.placed[y], result)


def _wanted(graph: Graph, results: Sequence[Tensor]) -> dict[Value, Tensor]:
    """Where a value should be written, to spare a copy: in a result, or in its part of a concatenation."""
    wanted, readers = dict(destinations(graph, results)), graph.readers()
    for node in reversed(graph.nodes):
        if isinstance(op := node.op, Assemble) and not op.shows_background(node):
            (y,) = node.outputs
            if any(r and isinstance(r.op, Conv | ConvTranspose) and r.inputs[0] is y for r in readers[y]):
                wanted.setdefault(y, channels_last(y.shape, y.dtype, pitch=y.shape[1]))
            for place, piece in zip(op.places, node.inputs[1:], strict=True) if y in wanted else ():
                if piece.dtype == y.dtype and piece.node:
                    wanted.setdefault(piece, wanted[y].slice(ranges(place, y.shape)))
    return wanted


class _Lowering:
    def __init__(
        self, program: PlanBuilder, graph: Graph, placed: dict[Value, Tensor], wanted: Mapping[Value, Tensor]
    ) -> None:
        self._program, self.placed, self._wanted, self._uses = program, placed, wanted, graph.uses()
        place_constants(graph, placed, program.packed)

    def add(self, node: Node) -> None:
        if node.outputs[0] in self.placed:
            return
        inputs = [self.placed[x] for x in node.inputs]
        with of_layer(self._program.steps, node.name):
            if free := without_steps(node, inputs):
                self.placed |= free
            else:
                self._add_steps(node, inputs)

    def add_convolution(self, stages: Stages) -> None:
        node, (y,) = stages.convolution, stages.last.outputs
        assert isinstance(node.op, Conv | ConvTranspose)
        x, w, *biases = (self.placed[operand] for operand in node.inputs)
        own = conv.result_tensor(node.op, x, y.shape, y.dtype)
        bias = biases[0].with_unit_axes(1, len(y.shape) - 2) if biases else None
        output = Epilogue(bias)
        if stages.epilogue and isinstance(chain := stages.epilogue.op, Chain):
            formula, operands = formula_of(chain, [self.placed.get(operand, own) for operand in stages.epilogue.inputs])
            data = list(operands)[stages.epilogue.inputs.index(node.outputs[0])]
            output = Epilogue(bias, formula, data, {name: t for name, t in operands.items() if name != data})
        self.placed[y] = self._wanted.get(y) or own
        with of_layer(self._program.steps, node.name):
            conv.add_convolution(self._program, node.op, x, w, self.placed[y], output)

    def _add_steps(self, node: Node, inputs: list[Tensor]) -> None:
        program, (op, activation), (y, *later) = self._program, unfuse(node), node.outputs
        match op:
            case Reshape():  # The strides allow no view.
                wanted = self._wanted.get(y)
                self.placed[y] = wanted if wanted and wanted.is_in_c_order else Tensor.dense(y.shape, y.dtype)
                self._add_copies(node, inputs, self.placed[y])
            case Chain():
                add_chain(program, op, inputs, self._like(y, *inputs, pads=True))
            case RandomMask():
                add_random_mask(program, op, inputs, self._like(y))
            case Assemble():
                self._add_copies(node, inputs, self._like(y, *inputs[1:]))
            case Pad():
                self._add_copies(node, inputs, self._like(y, inputs[0]))
            case OverlapAdd():
                add_overlapping(program, op, inputs[0], self._like(y))
            case reduce.Reduction():
                self._add_reduction(op, inputs[0], node)
            case Softmax():
                add_softmax(program, op, inputs[0], self._like(y, inputs[0]))
            case Normalize():
                add_normalize(program, op, activation, inputs, self._used(node, inputs[0], pads=True), y.dtype)
            case Resample() | MaxResample():
                axis, fold = padded_axis(inputs[0]), window_fold(op, inputs[0], locates=False)
                pads = axis is not None and not op.maps[axis] and not as_reduction(fold, op.maps)
                add_resample(program, op, inputs[0], *self._used(node, inputs[0], pads))
            case Unpool():
                add_unpool(program, op, inputs[0], inputs[1], self._like(y, inputs[0]))
            case Roi():
                winners = self._like(later[0]) if later and self._uses[later[0]] else None
                add_roi(program, op, inputs[0], inputs[1], self._like(y), winners)
            case RoiSpread():
                add_roi_spread(program, op, inputs[0], inputs[1], inputs[2] if inputs[2:] else None, self._like(y))
            case WeightGradient():
                conv.add_weight_gradient(program, op, inputs[0], inputs[1], self._like(y))
            case RowProducts():
                conv.add_row_products(program, inputs[0], inputs[1], self._like(y))
            case _:
                raise NotImplementedError(f"the CUDA back end has no kernel for {op.name}")

    def _add_copies(self, node: Node, inputs: Sequence[Tensor], y: Tensor) -> None:
        for source, target in copies(node, inputs, y):
            add_copy(self._program, source, target)

    def _add_reduction(self, op: reduce.Reduction, x: Tensor, node: Node) -> None:
        (y,), (fold, axes, divisor) = node.outputs, reduction_folding(op, node)
        result = self._like(y, x).reshape(reduce.collapsed(x.shape, axes))
        values, found = (None, result) if fold.positions else (result, None)
        add_reduction(self._program, fold, x, axes, values, found, divisor)

    def _like(self, y: Value, *inputs: Tensor, pads: bool = False) -> Tensor:
        """Its destination, or a tensor in the layout of the largest input. A kernel that `pads` keeps any padding."""
        model = layout_model(y, inputs)
        own = Tensor.dense(y.shape, y.dtype, model.order if model else None)
        if pads and model and (axis := padded_axis(model)) is not None and model.dtype == y.dtype:
            own = channels_last(y.shape, y.dtype, axis)
        self.placed[y] = self._wanted.get(y) or own
        return self.placed[y]

    def _used(self, node: Node, like: Tensor, pads: bool) -> list[Tensor | None]:
        """Only the first output may be padded."""
        return [
            self._like(y, like, pads=pads and y is node.outputs[0]) if self._uses[y] else None for y in node.outputs
        ]

"""Lowers a fused graph to launches on a GPU.

A matrix product gives its result with the channels last, and most other kernels keep the layout that they are given.
"""

from collections.abc import Mapping, Sequence

from voxelith.backends.common.chains import formula_of
from voxelith.backends.common.lowering import Generators, Lowering
from voxelith.backends.common.placement import destinations, layout_model
from voxelith.backends.common.reducers import as_reduction, window_reducer
from voxelith.backends.cuda.conv import lowering as conv
from voxelith.backends.cuda.conv.layer import Epilogue
from voxelith.backends.cuda.elementwise import add_chain, add_copy, add_random_mask
from voxelith.backends.cuda.grid_sample import add_grid_gradient, add_grid_sample, add_grid_spread
from voxelith.backends.cuda.layouts import channels_last, padded_axis
from voxelith.backends.cuda.norm import add_normalize
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.reductions import add_reduction, add_softmax
from voxelith.backends.cuda.resample import add_overlapping, add_resample, add_unpool
from voxelith.backends.cuda.roi import add_roi, add_roi_spread
from voxelith.ir import Graph, Node, Value
from voxelith.ops.conv import Conv, ConvTranspose, WeightGradient
from voxelith.ops.fused import Chain, unfuse
from voxelith.ops.norm import Normalize
from voxelith.ops.resample import MaxResample, Resample
from voxelith.ops.slicing import Assemble, ranges
from voxelith.passes import FusionRules, Group
from voxelith.plan.building import SharedConstants
from voxelith.plan.tensor import Tensor

_GENERATORS = Generators(
    copy=add_copy,
    chain=add_chain,
    random_mask=add_random_mask,
    overlapping=add_overlapping,
    reduction=add_reduction,
    softmax=add_softmax,
    normalize=add_normalize,
    resample=add_resample,
    unpool=add_unpool,
    roi=add_roi,
    roi_spread=add_roi_spread,
    grid_sample=add_grid_sample,
    grid_spread=add_grid_spread,
    grid_gradient=add_grid_gradient,
    row_products=conv.add_row_products,
)


class CudaLowering(Lowering[PlanBuilder]):
    def __init__(self, shared_bytes: int, algorithm: str, shared: SharedConstants) -> None:
        super().__init__(PlanBuilder(shared_bytes, algorithm, shared), _GENERATORS, FusionRules())

    def choose_layouts(self, graph: Graph, results: Sequence[Tensor]) -> Mapping[Value, Tensor]:
        """Return `wanted`. Pieces go into their concatenation, whose channels are last if a convolution reads it."""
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

    def new_tensor(self, y: Value, models: Sequence[Tensor]) -> Tensor:
        if y in self.wanted:
            return self.wanted[y]
        model = layout_model(y, models)
        if model and model.dtype == y.dtype and (axis := padded_axis(model)) is not None and _pads(y, model, axis):
            return channels_last(y.shape, y.dtype, axis)
        return Tensor.dense(y.shape, y.dtype, model.order if model else None)

    def add_weight_gradient(self, node: Node, x: Tensor, dy: Tensor, dw: Tensor) -> None:
        assert isinstance(node.op, WeightGradient)
        conv.add_weight_gradient(self.plan, node.op, x, dy, dw)

    def add_convolution(self, group: Group) -> None:
        node, (y,) = group.main, (group.epilogue or group.main).outputs
        assert isinstance(node.op, Conv | ConvTranspose)
        x, w, *biases = self.operands(node)
        own = conv.result_tensor(node.op, x, y.shape, y.dtype)
        bias = biases[0].with_unit_axes(1, len(y.shape) - 2) if biases else None
        output = Epilogue(bias)
        if group.epilogue and isinstance(chain := group.epilogue.op, Chain):
            formula, operands = formula_of(chain, [self.placed.get(operand, own) for operand in group.epilogue.inputs])
            data = list(operands)[group.epilogue.inputs.index(node.outputs[0])]
            output = Epilogue(bias, formula, data, {name: t for name, t in operands.items() if name != data})
        self.placed[y] = self.wanted.get(y) or own
        with self.plan.layer(node.name):
            conv.add_convolution(self.plan, node.op, x, w, self.placed[y], output)


def _pads(y: Value, x: Tensor, axis: int) -> bool:
    """Tell whether y's kernel can keep the zeros with which x is padded along this axis."""
    assert y.node
    op, _ = unfuse(y.node)
    if y is not y.node.outputs[0]:
        return False
    if isinstance(op, Resample | MaxResample):
        return not op.maps[axis] and not as_reduction(window_reducer(op, x, locates=False), op.maps)
    return isinstance(op, Chain | Normalize)

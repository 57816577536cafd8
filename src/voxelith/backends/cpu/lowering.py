"""From a fused graph to launches on the CPU: the layout of each result, and what a convolution's kernel takes on."""

from collections.abc import Mapping, Sequence
from typing import cast

from voxelith.backends.common.chains import formula_of
from voxelith.backends.common.lowering import Generators, Lowering
from voxelith.backends.common.placement import destinations, fastest_axis, layout_model
from voxelith.backends.cpu.kernels.attention import add_attention
from voxelith.backends.cpu.kernels.conv import BoundChain, ConvLowering, ConvOperands
from voxelith.backends.cpu.kernels.conv.choice import Choice
from voxelith.backends.cpu.kernels.copy import contiguous
from voxelith.backends.cpu.kernels.elementwise import add_random_mask
from voxelith.backends.cpu.kernels.grid_sample import add_grid_gradient, add_grid_sample, add_grid_spread
from voxelith.backends.cpu.kernels.norm import add_normalize
from voxelith.backends.cpu.kernels.overlap import add_overlapping
from voxelith.backends.cpu.kernels.products import add_row_products
from voxelith.backends.cpu.kernels.reductions import add_reduction, add_softmax, add_sums
from voxelith.backends.cpu.kernels.resample import add_unpool, keeps_layout
from voxelith.backends.cpu.kernels.roi import add_roi, add_roi_spread
from voxelith.backends.cpu.kernels.simple_producers import add_chain_producer, add_copy_producer, add_resample_producer
from voxelith.backends.cpu.layouts import Layouts
from voxelith.backends.cpu.memory import add_producers
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.targets import Target
from voxelith.ir import Graph, Node, Value
from voxelith.ops.attention import FusedAttention
from voxelith.ops.columns import Patches
from voxelith.ops.conv import WeightGradient
from voxelith.ops.fused import Chain, Sums
from voxelith.ops.grid_sample import GridGradient, GridSample, GridSpread
from voxelith.ops.matmul import RowProducts
from voxelith.ops.norm import Normalize
from voxelith.ops.reduce import Reduction
from voxelith.ops.resample import Unpool
from voxelith.ops.roi import Roi, RoiSpread
from voxelith.ops.slicing import Assemble
from voxelith.passes import FusedGraph, FusionRules, Group
from voxelith.plan.building import SharedConstants
from voxelith.plan.tensor import Tensor

_GENERATORS = Generators(
    copy=add_copy_producer,
    chain=add_chain_producer,
    random_mask=add_random_mask,
    overlapping=add_overlapping,
    reduction=add_reduction,
    softmax=add_softmax,
    normalize=add_normalize,
    resample=add_resample_producer,
    unpool=add_unpool,
    roi=add_roi,
    roi_spread=add_roi_spread,
    grid_sample=add_grid_sample,
    grid_spread=add_grid_spread,
    grid_gradient=add_grid_gradient,
    row_products=add_row_products,
)
_WRITTEN_IN_C_ORDER = (
    Roi,
    RoiSpread,
    GridSample,
    GridSpread,
    GridGradient,
    WeightGradient,
    RowProducts,
    FusedAttention,
)


class CpuLowering(Lowering[PlanBuilder]):
    """With `is_half`, tensors between layers are stored in 16 bits. A plan that `is_lean` spends more time to save
    memory. In one that `pauses`, no work is put off until a later layer.
    """

    def __init__(
        self,
        target: Target,
        threads: int,
        algorithm: str,
        shared: SharedConstants,
        *,
        is_half: bool = False,
        is_lean: bool = False,
        pauses: bool = False,
    ) -> None:
        rules = FusionRules(
            products=True,
            attention=True,
            long_kernels=algorithm != "direct",
            prologues=True,
            moments=True,
            sums=True,
            heads=True,
        )
        super().__init__(PlanBuilder(target, threads, algorithm, shared, is_half), _GENERATORS, rules)
        self._is_lean, self._pauses = is_lean, pauses

    def lower(self, fused: FusedGraph, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        super().lower(fused, inputs, results)
        add_producers(self.plan, inputs, results, may_pipeline=not self._pauses, is_lean=self._is_lean)

    def choose_layouts(self, graph: Graph, results: Sequence[Tensor]) -> Mapping[Value, Tensor]:
        self._layouts = Layouts(self.plan, graph, self.placed, destinations(graph, results))
        self._given, self._unread = set(self.placed.values()), set(graph.inputs)
        return self._layouts.wanted

    def add_group(self, group: Group) -> None:
        for x in (x for node in group.nodes for x in node.inputs if x in self._unread):
            # At its first reader, an input of the graph is copied if several would want it in another layout.
            self._unread.remove(x)
            add_copy_producer(self.plan, self.placed[x], converted := self._layouts.converted(x, self.placed[x]))
            self.placed[x] = converted
        if group.prologue and isinstance(group.main.op, Reduction):
            self._add_sum_of_terms(group.main, group.prologue)
        elif group.prologue and isinstance(group.main.op, WeightGradient):
            self._add_gradient_after(group.main, group.prologue)
        elif isinstance(op := group.main.op, FusedAttention):
            with self.plan.layer(group.main.name):
                add_attention(self.plan, op, self.operands(group.main), self.place(group.main.outputs[0]))
        elif isinstance(op, Sums):
            self._add_sums(group.main, op)
        else:
            super().add_group(group)

    def operands(self, node: Node) -> list[Tensor]:
        inputs = super().operands(node)
        # Patches read each element once for each tap, so it pays to line the elements up.
        return [contiguous(self.plan, inputs[0])] if isinstance(node.op, Patches) else inputs

    def new_tensor(self, y: Value, models: Sequence[Tensor]) -> Tensor:
        assert y.node
        if isinstance(op := y.node.op, _WRITTEN_IN_C_ORDER) or (
            isinstance(op, Unpool) and not keeps_layout(op, models[0])
        ):
            return self.tensor_in_c_order(y)
        if isinstance(y.node.op, Assemble) and y in self.wanted:  # Its pieces may be there already.
            return self.wanted[y]
        return self._like(y, models)

    def add_weight_gradient(self, node: Node, x: Tensor, dy: Tensor, dw: Tensor) -> None:
        self._layouts.gradients[node].add_launches(x, dy, dw)

    def add_convolution(self, group: Group) -> None:
        """Add a convolution's group.

        Its kernel takes on the members that it can and that it gains from, and the others get launches of their own.
        """
        node, conv = group.main, self._layouts.convolutions[group.main]
        (x, *parameters), (y,) = node.inputs, node.outputs
        prologue, source = None, x
        if group.prologue and x not in self.placed:
            source = next(operand for operand in group.prologue.inputs if operand.shape == x.shape)
            prologue = self._bind(group.prologue, source)
        choice = conv.choose(self.placed[source], self._layouts.penalties[y])
        epilogue = self._bind(group.epilogue, y) if group.epilogue else None
        head = group.head if not group.epilogue or (epilogue and not epilogue.whole) else None
        if head and (able := conv.choose_for_head(self.placed[source], choice)):
            choice = able
        else:
            head = None
        if group.prologue and not (prologue and conv.gains_from(choice, prologue, self.placed[source])):
            self.add_node(group.prologue)
            prologue, source = None, x

        result = (head or (group.epilogue if epilogue else None) or node).outputs[0]
        if not (tensor := self._place_result(conv, choice, result, len(y.shape), epilogue)):
            result, epilogue = y, None
            tensor = self._place_result(conv, choice, y, len(y.shape), None)
        assert tensor
        moments, eps = None, 0.0
        if conv.gives_moments and group.moments and result in group.moments.inputs:
            self.placed |= {statistic: self.tensor_in_c_order(statistic) for statistic in group.moments.outputs[1:]}
            moments = self.placed[group.moments.outputs[1]], self.placed[group.moments.outputs[2]]
            eps = cast(Normalize, group.moments.op).eps
        weights, *bias = (self.placed[parameter] for parameter in parameters)
        operands = ConvOperands(weights, next(iter(bias), None), prologue, epilogue, moments, eps)
        with self.plan.layer(node.name):
            conv.add_producer(choice, self.placed[source], tensor, operands, head.op.name if head else None)
        for later in filter(None, [None if epilogue else group.epilogue, group.moments, group.head]):
            self.add_node(later)

    def _place_result(
        self, conv: ConvLowering, choice: Choice, y: Value, rank: int, epilogue: BoundChain | None
    ) -> Tensor | None:
        """Return y's tensor with all the axes of the convolution, of which an arg-max may have dropped the channels."""
        like, wanted = Tensor.dense(y.shape, y.dtype), self.wanted.get(y)
        if drops := len(y.shape) < rank:
            like, wanted = like.with_unit_axes(1), wanted and wanted.with_unit_axes(1)
        if tensor := conv.place(choice, like, wanted, epilogue):
            self.placed[y] = tensor.transpose([0, *range(2, rank)]) if drops else tensor
        return tensor

    def _bind(self, node: Node, data: Value) -> BoundChain | None:
        assert isinstance(node.op, Chain)
        inputs = [Tensor.dense(x.shape, x.dtype) if x is data else self.placed[x] for x in node.inputs]
        return BoundChain.of(node.op, inputs, node.inputs.index(data))

    def _add_sum_of_terms(self, node: Node, chain: Node) -> None:
        """Add a sum that computes its terms as it goes."""
        assert isinstance(chain.op, Chain)
        lead = next(self.placed[x] for x in chain.inputs if x.type == node.inputs[0].type)
        with self.plan.layer(node.name):
            add_reduction(self.plan, *self.reduction_arguments(node, lead), formula_of(chain.op, self.operands(chain)))

    def _add_gradient_after(self, node: Node, chain: Node) -> None:
        """Add a weight gradient whose x is a chain's result. Its kernel applies the chain itself, if it can."""
        (x, dy), gradient = node.inputs, self._layouts.gradients.get(node)
        source = next(operand for operand in chain.inputs if operand.shape == x.shape)
        prologue = None if x in self.placed else self._bind(chain, source)
        if gradient and prologue and gradient.takes(prologue, operands := (self.placed[source], self.placed[dy])):
            with self.plan.layer(node.name):
                gradient.add_launches(*operands, self.place(node.outputs[0]), prologue=prologue)
        else:
            self.add_node(chain)
            self.add_node(node)

    def _add_sums(self, node: Node, op: Sums) -> None:
        inputs = self.operands(node)
        lead = max((inputs[i] for i in op.sources[0]), key=lambda x: x.size)
        with self.plan.layer(node.name):
            add_sums(self.plan, op, lead, inputs, [self.place(y, lead) for y in node.outputs])

    def _like(self, y: Value, inputs: Sequence[Tensor]) -> Tensor:
        """Return a tensor in the layout of the largest input of y's rank, or the wanted one if that is near enough."""
        model = layout_model(y, inputs)
        own, wanted = Tensor.dense(y.shape, y.dtype, model.order if model else None), self.wanted.get(y)
        is_alike = model and (model.shape, model.dtype) == (y.shape, y.dtype)
        if model and is_alike and model.owner not in self._given and model.is_compact:
            own = Tensor(y.shape, model.strides, y.dtype)  # It keeps the padding that holds rows apart in the caches.
        return wanted if wanted and (not model or fastest_axis(wanted) == fastest_axis(own)) else own

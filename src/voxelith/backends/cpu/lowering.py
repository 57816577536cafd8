"""From a graph of primitive ops to the steps that compute it."""

import math
from collections.abc import Collection, Mapping, Sequence

from voxelith.backends.common.chains import Formula, formula_of
from voxelith.backends.common.constants import place_constants
from voxelith.backends.common.copies import copies
from voxelith.backends.common.folds import reduction_folding
from voxelith.backends.common.placement import destinations, fastest_axis, layout_model, without_steps
from voxelith.backends.common.steps import of_layer
from voxelith.backends.cpu.kernels import reductions
from voxelith.backends.cpu.kernels.contraction import add_row_products
from voxelith.backends.cpu.kernels.conv import BoundChain, ConvLowering, ConvTensors
from voxelith.backends.cpu.kernels.conv.choice import Choice
from voxelith.backends.cpu.kernels.copy import add_copy, contiguous, in_c_order
from voxelith.backends.cpu.kernels.elementwise import add_chain, add_random_mask
from voxelith.backends.cpu.kernels.norm import add_normalize
from voxelith.backends.cpu.kernels.overlap import add_overlapping
from voxelith.backends.cpu.kernels.resample import add_resample, add_unpool
from voxelith.backends.cpu.kernels.roi import add_roi, add_roi_spread
from voxelith.backends.cpu.layouts import Layouts
from voxelith.backends.cpu.program import PlanBuilder
from voxelith.ir import Graph, Node, Value
from voxelith.ops import reduce
from voxelith.ops.classes import Softmax
from voxelith.ops.columns import OverlapAdd, Patches
from voxelith.ops.conv import WeightGradient
from voxelith.ops.dropout import RandomMask
from voxelith.ops.fused import Chain, unfuse
from voxelith.ops.matmul import RowProducts
from voxelith.ops.norm import Normalize
from voxelith.ops.pad import Pad
from voxelith.ops.resample import MaxResample, Resample, Unpool
from voxelith.ops.roi import Roi, RoiSpread
from voxelith.ops.slicing import Assemble
from voxelith.ops.views import Reshape
from voxelith.passes import Stages, find_stages
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32

_LEAST_TERMS = 1 << 14  # Fewer stay in the cache, and would not repay a kernel of their own.


def lower(program: PlanBuilder, graph: Graph, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Add the steps that take the graph's inputs to its outputs.

    No step touches an input before its first reader's turn, and each result is whole once its node has had its own.
    """
    lowering = _Lowering(program, graph, dict(zip(graph.inputs, inputs, strict=True)), destinations(graph, results))
    groups = {stages.last: stages for stages in find_stages(graph)}
    waiting = {node for stages in groups.values() for node in (stages.prologue, stages.convolution)}
    waiting |= lowering.defer_terms(graph, {*waiting, *groups})
    copies_due = list(zip(graph.outputs, results, strict=True))
    for node in graph.nodes:
        lowering.lay_out_inputs(node.inputs)
        if node in groups:
            lowering.add_convolution(groups[node])
        elif node not in waiting:
            lowering.add(node)
        for y, result in (due for due in copies_due if due[0].node is node):
            add_copy(program, lowering.placed[y], result)
    for y, result in (due for due in copies_due if not due[0].node):
        add_copy(program, lowering.placed[y], result)


class _Lowering:
    def __init__(
        self, program: PlanBuilder, graph: Graph, placed: dict[Value, Tensor], results: Mapping[Value, Tensor]
    ) -> None:
        self.program, self.placed, self._uses = program, placed, graph.uses()
        self._readers = graph.readers()
        place_constants(graph, placed, program.packed)  # First, because a convolution's choice depends on its weights.
        self._layouts = Layouts(program, graph, placed, results)
        self._wanted, self._given = self._layouts.wanted, set(placed.values())
        self._fused: set[Node] = set()
        self._unread, self._deferred = set(graph.inputs), set[Node]()

    def defer_terms(self, graph: Graph, taken: Collection[Node | None]) -> set[Node]:
        """Chains that only a sum reads, which computes them as it goes."""
        for node in (node for node in graph.nodes if isinstance(node.op, reduce.Sum | reduce.Mean)):
            (x,), chain = node.inputs, node.inputs[0].node
            if chain and isinstance(chain.op, Chain) and chain not in taken and self._uses[x] == 1:
                is_large = x.dtype == FLOAT32 and math.prod(x.shape) >= _LEAST_TERMS and x not in self.placed
                if is_large and any(operand.type == x.type for operand in chain.inputs):
                    self._deferred.add(chain)
        return self._deferred

    def lay_out_inputs(self, operands: Sequence[Value]) -> None:
        """At its first reader, an input of the graph is copied if several would want it in another layout."""
        for x in operands:
            if x in self._unread:
                self._unread.remove(x)
                add_copy(self.program, self.placed[x], converted := self._layouts.converted(x, self.placed[x]))
                self.placed[x] = converted

    def add(self, node: Node) -> None:
        if node in self._fused or node.outputs[0] in self.placed:
            return
        chain = next((x.node for x in node.inputs if x.node in self._deferred), None)
        inputs = [self.placed[x] for x in (chain or node).inputs]
        with of_layer(self.program.steps, node.name):
            if chain and isinstance(chain.op, Chain) and isinstance(node.op, reduce.Reduction):
                lead = next(self.placed[x] for x in chain.inputs if x.type == node.inputs[0].type)
                return self._add_reduction(node.op, lead, node, formula_of(chain.op, inputs))
            if isinstance(node.op, Patches):  # Each element is read once for each tap, so it pays to line them up.
                inputs = [contiguous(self.program, inputs[0])]
            if free := without_steps(node, inputs):
                self.placed |= free
            else:
                self._add_steps(node, inputs)

    def add_convolution(self, stages: Stages) -> None:
        """Its kernel takes on the stages that it can, and the others get steps of their own."""
        node, conv = stages.convolution, self._layouts.convolutions[stages.convolution]
        (x, *parameters), (y,) = node.inputs, node.outputs
        prologue, source = None, x
        if stages.prologue and x not in self.placed:
            source = next(operand for operand in stages.prologue.inputs if operand.shape == x.shape)
            prologue = self._bind(stages.prologue, source)
        choice = conv.choose(self.placed[source], self._layouts.regrets[y])
        epilogue = self._bind(stages.epilogue, y) if stages.epilogue else None
        head = stages.head if not stages.epilogue or (epilogue and not epilogue.whole) else None
        if head and (able := conv.choose_for_head(self.placed[source], choice)):
            choice = able
        else:
            head = None
        if stages.prologue and not (prologue and conv.gains_from(choice, prologue, self.placed[source])):
            self.add(stages.prologue)
            prologue, source = None, x

        result = (head or (stages.epilogue if epilogue else None) or node).outputs[0]
        if not (tensor := self._place_result(conv, choice, result, len(y.shape), epilogue)):
            result, epilogue = y, None
            tensor = self._place_result(conv, choice, y, len(y.shape), None)
        assert tensor
        moments = stages.moments if conv.gives_moments and stages.moments and result in stages.moments.inputs else None
        statistics = (self._in_c_order(moments.outputs[1]), self._in_c_order(moments.outputs[2])) if moments else None
        weights, *bias = (self.placed[parameter] for parameter in parameters)
        tensors = ConvTensors(
            self.placed[source], tensor, weights, bias[0] if bias else None, prologue, epilogue, statistics
        )
        with of_layer(self.program.steps, node.name):
            conv.add_steps(choice, tensors, head.op.name if head else None)
        self._fused |= {fused for fused in (moments, head, epilogue and stages.epilogue) if fused}
        if stages.epilogue:
            self.add(stages.epilogue)

    def _place_result(
        self, conv: ConvLowering, choice: Choice, y: Value, rank: int, epilogue: BoundChain | None
    ) -> Tensor | None:
        """With all the axes of the convolution, of which an arg-max may have dropped the channels."""
        like, wanted = Tensor.dense(y.shape, y.dtype), self._wanted.get(y)
        if drops := len(y.shape) < rank:
            like, wanted = like.with_unit_axes(1), wanted and wanted.with_unit_axes(1)
        if tensor := conv.place(choice, like, wanted, epilogue):
            self.placed[y] = tensor.transpose([0, *range(2, rank)]) if drops else tensor
        return tensor

    def _bind(self, node: Node, data: Value) -> BoundChain | None:
        assert isinstance(node.op, Chain)
        inputs = [Tensor.dense(x.shape, x.dtype) if x is data else self.placed[x] for x in node.inputs]
        return BoundChain.of(node.op, inputs, node.inputs.index(data))

    def _add_steps(self, node: Node, inputs: list[Tensor]) -> None:
        program, (op, activation), (y, *later) = self.program, unfuse(node), node.outputs
        match op:
            case Reshape():  # The strides allow no view.
                self._add_copies(node, inputs, self._in_c_order(y))
            case Chain():
                add_chain(program, op, inputs, self._in_place(node) or self._like(y, *inputs))
            case RandomMask():
                add_random_mask(program, op, inputs, self._like(y))
            case Assemble():
                self.placed[y] = self._wanted.get(y) or self._like(y, *inputs[1:])
                self._add_copies(node, inputs, self.placed[y])
            case Pad():
                self._add_copies(node, inputs, self._like(y, inputs[0]))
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
                self._layouts.gradients[node].add_steps(inputs[0], inputs[1], self._in_c_order(y))
            case RowProducts():
                add_row_products(program, inputs[0], inputs[1], self._in_c_order(y))
            case _:
                raise NotImplementedError(f"the CPU back end has no kernel for {op.name}")

    def _add_copies(self, node: Node, inputs: Sequence[Tensor], y: Tensor) -> None:
        for source, target in copies(node, inputs, y):
            add_copy(self.program, source, target)

    def _add_reduction(
        self, op: reduce.Reduction, x: Tensor, node: Node, terms: tuple[Formula, dict[str, Tensor]] | None = None
    ) -> None:
        (y,), (fold, axes, divisor) = node.outputs, reduction_folding(op, node)
        result = self._like(y, x).reshape(reduce.collapsed(x.shape, axes))
        values, found = (None, result) if fold.positions else (result, None)
        reductions.add_reduction(self.program, fold, x, axes, values, found, divisor, terms)

    def _like(self, y: Value, *inputs: Tensor) -> Tensor:
        """A tensor for y in the layout of the largest input of its rank: its destination, if that is near enough."""
        model = layout_model(y, inputs)
        own, wanted = Tensor.dense(y.shape, y.dtype, model.order if model else None), self._wanted.get(y)
        if (
            model
            and (model.shape, model.dtype) == (y.shape, y.dtype)
            and model.owner not in self._given
            and model.is_compact
        ):
            own = Tensor(y.shape, model.strides, y.dtype)  # with the padding that keeps rows apart in the caches
        self.placed[y] = wanted if wanted and (not model or fastest_axis(wanted) == fastest_axis(own)) else own
        return self.placed[y]

    def _in_place(self, node: Node) -> Tensor | None:
        """The tensor of an input that nothing will read again, which spares fetching the lines of a new one."""
        (y,) = node.outputs
        for x in node.inputs if y not in self._wanted else ():
            tensor = self.placed[x]
            is_own = x.node and not tensor.base and not tensor.is_constant and x not in self._wanted
            if is_own and x.type == y.type and self._is_last_reader(x, node):
                self.placed[y] = tensor
                return tensor
        return None

    def _is_last_reader(self, x: Value, node: Node) -> bool:
        """Whether all other readers of x have been lowered, and left no view of it. Only moments are known to."""
        others = [reader for reader in self._readers[x] if reader is not node]
        return all(
            reader and isinstance(reader.op, Normalize) and reader.outputs[1] in self.placed for reader in others
        )

    def _in_c_order(self, y: Value) -> Tensor:
        wanted = self._wanted.get(y)
        self.placed[y] = wanted if wanted and wanted.is_in_c_order else Tensor.dense(y.shape, y.dtype)
        return self.placed[y]

    def _used(self, node: Node, like: Tensor) -> list[Tensor | None]:
        return [self._like(y, like) if self._uses[y] else None for y in node.outputs]

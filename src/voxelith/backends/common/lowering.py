"""Lowers a fused graph to launches, as far as that is the same for every back end.

A back end supplies a table of kernel generators, chooses the layout of each result, and lowers convolutions.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from voxelith.backends.common.constants import place_constants
from voxelith.backends.common.copies import copies
from voxelith.backends.common.placement import without_launches
from voxelith.backends.common.reducers import Reducer, axis_reduction
from voxelith.ir import Graph, Node, Value
from voxelith.ops.activation import Activation
from voxelith.ops.classes import Softmax
from voxelith.ops.columns import OverlapAdd
from voxelith.ops.conv import WeightGradient
from voxelith.ops.dropout import RandomMask
from voxelith.ops.fused import Chain, unfuse
from voxelith.ops.grid_sample import GridGradient, GridSample, GridSpread
from voxelith.ops.matmul import RowProducts
from voxelith.ops.norm import Normalize
from voxelith.ops.pad import Pad
from voxelith.ops.reduce import Reduction, collapsed
from voxelith.ops.resample import MaxResample, Resample, Unpool
from voxelith.ops.roi import Roi, RoiSpread
from voxelith.ops.slicing import Assemble
from voxelith.ops.views import Reshape
from voxelith.passes.grouping import CONVOLUTIONS, FusedGraph, FusionRules, Group
from voxelith.plan.building import PlanDraft
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import DType

Builder = TypeVar("Builder", bound=PlanDraft)


@dataclass(frozen=True)
class Generators(Generic[Builder]):
    """A back end's function for each family of primitive ops. Each adds launches that fill the results it is given."""

    copy: Callable[[Builder, Tensor, Tensor], None]
    chain: Callable[[Builder, Chain, list[Tensor], Tensor], None]
    random_mask: Callable[[Builder, RandomMask, list[Tensor], Tensor], None]
    overlapping: Callable[[Builder, OverlapAdd, Tensor, Tensor], None]
    reduction: Callable[[Builder, Reducer, Tensor, Any, Tensor | None, Tensor | None, Any], None]
    softmax: Callable[[Builder, Softmax, Tensor, Tensor], None]
    normalize: Callable[[Builder, Normalize, Activation | None, list[Tensor], list[Tensor | None], DType], None]
    resample: Callable[..., None]
    unpool: Callable[[Builder, Unpool, Tensor, Tensor, Tensor], None]
    roi: Callable[[Builder, Roi, Tensor, Tensor, Tensor, Tensor | None], None]
    roi_spread: Callable[[Builder, RoiSpread, Tensor, Tensor, Tensor | None, Tensor], None]
    grid_sample: Callable[[Builder, GridSample, Tensor, Tensor, Tensor], None]
    grid_spread: Callable[[Builder, GridSpread, Tensor, Tensor, Tensor], None]
    grid_gradient: Callable[[Builder, GridGradient, Tensor, Tensor, Tensor, Tensor], None]
    row_products: Callable[[Builder, Tensor, Tensor, Tensor], None]


class Lowering(ABC, Generic[Builder]):
    """Lowers one graph into `plan`.

    `placed` maps each value that has been lowered to its tensor. `wanted` maps a value to where it should be written to
    spare a copy: in a result, or in its part of a concatenation.
    """

    def __init__(self, plan: Builder, generators: Generators[Builder], fusion_rules: FusionRules) -> None:
        self.plan, self.fusion_rules, self._generators = plan, fusion_rules, generators
        self.placed: dict[Value, Tensor] = {}
        self.wanted: Mapping[Value, Tensor] = {}
        self._uses: Counter[Value] = Counter()

    def lower(self, fused: FusedGraph, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Add the launches that take the graph's inputs to its outputs.

        No launch touches an input before the turn of its first reader, and each result is whole after that of its node.
        """
        graph = fused.graph
        self.placed, self._uses = dict(zip(graph.inputs, inputs, strict=True)), graph.uses()
        place_constants(graph, self.placed, self.plan.shared)  # A convolution's choice depends on its weights.
        self.wanted = self.choose_layouts(graph, results)
        due: dict[Node | None, list[tuple[Value, Tensor]]] = defaultdict(list)
        for y, result in zip(graph.outputs, results, strict=True):
            due[y.node].append((y, result))
        for group in fused.groups:
            self.add_group(group)
            for y, result in (pair for node in group.nodes for pair in due[node]):
                self._generators.copy(self.plan, self.placed[y], result)
        for y, result in due[None]:
            self._generators.copy(self.plan, self.placed[y], result)

    def add_group(self, group: Group) -> None:
        if isinstance(group.main.op, CONVOLUTIONS) and 0 not in group.main.outputs[0].shape:
            self.add_convolution(group)
        else:
            self.add_node(group.main)

    def add_node(self, node: Node) -> None:
        """Give a node launches of its own, unless a constant or a fused kernel has supplied its results."""
        if any(y in self.placed for y in node.outputs):
            return
        with self.plan.layer(node.name):
            inputs = self.operands(node)
            if free := without_launches(node, inputs):
                self.placed |= free
            else:
                self._dispatch(node, inputs)

    @abstractmethod
    def choose_layouts(self, graph: Graph, results: Sequence[Tensor]) -> Mapping[Value, Tensor]:
        """Look over the whole graph before any launch is added, and return `wanted`."""

    @abstractmethod
    def new_tensor(self, y: Value, models: Sequence[Tensor]) -> Tensor:
        """Return a tensor for a node's result, with the layout of the `models` if its kernel allows that."""

    @abstractmethod
    def add_convolution(self, group: Group) -> None:
        """Add launches for all the nodes of a convolution's group."""

    @abstractmethod
    def add_weight_gradient(self, node: Node, x: Tensor, dy: Tensor, dw: Tensor) -> None: ...

    def operands(self, node: Node) -> list[Tensor]:
        return [self.placed[x] for x in node.inputs]

    def place(self, y: Value, *models: Tensor) -> Tensor:
        self.placed[y] = self.new_tensor(y, models)
        return self.placed[y]

    def tensor_in_c_order(self, y: Value) -> Tensor:
        wanted = self.wanted.get(y)
        return wanted if wanted and wanted.is_in_c_order else Tensor.dense(y.shape, y.dtype)

    def reduction_arguments(
        self, node: Node, x: Tensor
    ) -> tuple[Reducer, Tensor, Any, Tensor | None, Tensor | None, Any]:
        """Place a reduction's result, and return its reducer, x, axes, values, positions and divisor."""
        assert isinstance(node.op, Reduction)
        reducer, axes, divisor = axis_reduction(node.op, node)
        result = self.place(node.outputs[0], x).reshape(collapsed(x.shape, axes))
        return (
            (reducer, x, axes, None, result, divisor)
            if reducer.positions
            else (reducer, x, axes, result, None, divisor)
        )

    def _dispatch(self, node: Node, inputs: list[Tensor]) -> None:
        plan, add, (op, activation), (y, *later) = self.plan, self._generators, unfuse(node), node.outputs
        match op:
            case Reshape():  # The strides allow no view.
                self.placed[y] = self.tensor_in_c_order(y)
                self._add_copies(node, inputs, self.placed[y])
            case Chain():
                add.chain(plan, op, inputs, self.place(y, *inputs))
            case RandomMask():
                add.random_mask(plan, op, inputs, self.place(y))
            case Assemble():
                self._add_copies(node, inputs, self.place(y, *inputs[1:]))
            case Pad():
                self._add_copies(node, inputs, self.place(y, inputs[0]))
            case OverlapAdd():
                add.overlapping(plan, op, inputs[0], self.place(y))
            case Reduction():
                add.reduction(plan, *self.reduction_arguments(node, inputs[0]))
            case Softmax():
                add.softmax(plan, op, inputs[0], self.place(y, inputs[0]))
            case Normalize():
                add.normalize(plan, op, activation, inputs, self._place_used(node.outputs, inputs[0]), y.dtype)
            case Resample() | MaxResample():
                add.resample(plan, op, inputs[0], *self._place_used(node.outputs, inputs[0]))
            case Unpool():
                add.unpool(plan, op, inputs[0], inputs[1], self.place(y, inputs[0]))
            case Roi():
                add.roi(plan, op, inputs[0], inputs[1], self.place(y), next(iter(self._place_used(later)), None))
            case RoiSpread():
                add.roi_spread(plan, op, inputs[0], inputs[1], next(iter(inputs[2:]), None), self.place(y))
            case GridSample():
                add.grid_sample(plan, op, inputs[0], inputs[1], self.place(y))
            case GridSpread():
                add.grid_spread(plan, op, inputs[0], inputs[1], self.place(y))
            case GridGradient():
                add.grid_gradient(plan, op, inputs[0], inputs[1], inputs[2], self.place(y))
            case WeightGradient():
                self.add_weight_gradient(node, inputs[0], inputs[1], self.place(y))
            case RowProducts():
                add.row_products(plan, inputs[0], inputs[1], self.place(y))
            case _:
                raise NotImplementedError(f"no back end has a kernel for {op.name}")

    def _add_copies(self, node: Node, inputs: Sequence[Tensor], y: Tensor) -> None:
        for source, target in copies(node, inputs, y):
            self._generators.copy(self.plan, source, target)

    def _place_used(self, outputs: Sequence[Value], *models: Tensor) -> list[Tensor | None]:
        return [self.place(y, *models) if self._uses[y] else None for y in outputs]

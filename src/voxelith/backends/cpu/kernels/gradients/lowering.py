"""Lowers a weight gradient to launches: chooses its layouts, and adds up the shares of its sum."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from voxelith.backends.common.reducers import SUM
from voxelith.backends.cpu.kernels.contraction import add_weight_gradient
from voxelith.backends.cpu.kernels.conv.choice import suits_winograd
from voxelith.backends.cpu.kernels.conv.fused_chains import BoundChain
from voxelith.backends.cpu.kernels.conv.lowering import as_layer
from voxelith.backends.cpu.kernels.conv.producer import as_3d
from voxelith.backends.cpu.kernels.conv.tables import channel_table, table_arguments
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.kernels.gradients.channels import ChannelGradient
from voxelith.backends.cpu.kernels.gradients.choice import CHANNELS, GradientChoice, gradient_choices
from voxelith.backends.cpu.kernels.gradients.parts import two_parts
from voxelith.backends.cpu.kernels.reductions import add_reduction
from voxelith.backends.cpu.kernels.working_layout import working_tensor
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import Arguments
from voxelith.ops.conv import Conv, WeightGradient
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, Array, arithmetic

_MOST_PROLOGUE_OPERATIONS = 6  # as in a norm and a leaky ReLU
_MOST_COPIED_BYTES = 1 << 26  # Operands that need a larger copy to change their layout are taken in two parts.


class GradientLowering:
    """The choices for one weight gradient, and its launches. The constructor uses only shapes and dtypes."""

    def __init__(self, builder: PlanBuilder, op: WeightGradient, x: Tensor, dy: Tensor, dw: Tensor) -> None:
        self._builder, self._op, self._operands = builder, op, (x, dy)
        self._layer, self._extent = as_layer(Conv(op.window, op.groups), as_3d(x), dw, as_3d(dy))
        may_use_winograd = "direct" not in (builder.algorithm, op.algorithm) and suits_winograd(self._layer)
        self._choices = gradient_choices(
            builder.target, arithmetic(dw.dtype), self._layer, self._extent, may_use_winograd
        )

    def penalties(self, index: int) -> Array:
        """Return, for each axis of x or dy, the extra cycles that it takes if that is the contiguous one."""
        operand = self._operands[index]
        copy, rank = self._builder.traffic(operand, operand), len(operand.shape)

        def cost(choice: GradientChoice, axis: int) -> float:
            wanted = choice.axes[index]
            return choice.cycles + copy * (wanted is not None and axis != wanted % rank and operand.shape[wanted] > 1)

        costs = [min(cost(choice, axis) for choice in self._choices) for axis in range(rank)]
        return np.subtract(costs, min(costs))

    def _choose(self, *operands: Tensor) -> GradientChoice:
        traffic = self._builder.traffic
        return min(self._choices, key=lambda each: each.cycles + sum(traffic(t, t) for t in _copied(each, operands)))

    def takes(self, prologue: BoundChain, operands: Sequence[Tensor]) -> bool:
        """Tell whether the kernel can apply a chain to x, and gains although it sees each element several times."""
        choice, is_cheap = self._choose(*operands), prologue.chain.formula.operations <= _MOST_PROLOGUE_OPERATIONS
        if not isinstance(choice.schedule, ChannelGradient) or prologue.whole or _copies_much(choice, operands):
            return False
        return is_cheap and choice.schedule.may_use_winograd and operands[0].dtype == choice.schedule.dtype

    def add_launches(
        self, x: Tensor, dy: Tensor, dw: Tensor, is_whole: bool = True, prologue: BoundChain | None = None
    ) -> None:
        """Add the launches that compute dw, which must be in C order. A `prologue` must be one that it `takes`."""
        builder, choice = self._builder, self._choose(x, dy)
        if choice.schedule is None:
            return add_weight_gradient(builder, self._op, x, dy, dw)
        if is_whole and _copies_much(choice, (x, dy)) and (parts := two_parts(self._op, x, dy)):
            terms = Tensor.dense([len(parts), *dw.shape], arithmetic(dw.dtype))
            for index, part in enumerate(parts):
                term = terms.view(dw.shape, terms.strides[1:], index * dw.size)
                GradientLowering(builder, *part, term).add_launches(part.x, part.dy, term, is_whole=False)
            return add_reduction(builder, SUM, terms, [0], dw.with_unit_axes(0))
        x, dy = map(self._by_group, (x, dy), choice.axes)
        shape = [1, self._layer.groups, self._layer.filters, self._layer.channels * self._layer.taps]
        whole = dw.view(shape, Tensor.dense(shape, dw.dtype).strides)
        self._add(choice, *((dy, x, whole.transpose([0, 1, 3, 2])) if choice.swaps else (x, dy, whole)), prologue)

    def _add(self, choice: GradientChoice, x: Tensor, dy: Tensor, dw: Tensor, prologue: BoundChain | None) -> None:
        assert choice.schedule
        builder, extent = self._builder, self._extent
        sums = dw if choice.shares == 1 and not choice.swaps else Tensor.dense([choice.shares, *dw.shape[1:]], FLOAT64)
        schedule, flag = replace(choice.schedule, sums=sums.dtype), builder.new_flag()
        more: Arguments = {"flag": flag}
        if prologue:
            schedule = replace(schedule, layer=replace(schedule.layer, prologue=prologue.chain))
            tables = {"prologue": channel_table(builder, prologue.tabled, schedule.dtype)} if prologue.tabled else {}
            more = {**more, **table_arguments(tables, extent.batch, range(extent.batch))}
        call = schedule.launch(extent, x, dy, sums).bind(more)
        builder.add(
            schedule.describe(), call, choice.cycles, schedule.multiply_adds(extent) * dw.size / self._layer.taps
        )
        if isinstance(schedule, ChannelGradient) and (direct := schedule.direct) != schedule:
            # Winograd's form spreads a value that is not finite over all taps, so the direct form then takes over.
            with builder.guarded(flag, is_raised=True):
                builder.add(direct.describe(), direct.launch(extent, x, dy, sums).bind(more), choice.cycles)
        if sums is not dw:
            add_reduction(builder, SUM, sums, [0], dw)

    def _by_group(self, given: Tensor, axis: int | None) -> Tensor:
        x = working_tensor(given, axis == CHANNELS) if axis and not given.is_contiguous_along(axis) else given
        add_copy(self._builder, given, x)
        return as_3d(x).grouped(1, self._layer.groups)


def _copies_much(choice: GradientChoice, operands: Sequence[Tensor]) -> bool:
    return sum(x.size * x.dtype.itemsize for x in _copied(choice, operands)) > _MOST_COPIED_BYTES


def _copied(choice: GradientChoice, operands: Sequence[Tensor]) -> list[Tensor]:
    """Return those of x and dy whose layout the choice must change."""
    return [x for x, axis in zip(operands, choice.axes, strict=True) if axis and not x.is_contiguous_along(axis)]

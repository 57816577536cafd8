"""Lowers a weight gradient to launches: chooses its kernel, its layout, and how tasks share its sum."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np

from voxelith.backends.common.reducers import SUM
from voxelith.backends.cpu.kernels.contraction import add_weight_gradient
from voxelith.backends.cpu.kernels.conv.choice import suits_winograd
from voxelith.backends.cpu.kernels.conv.layer import Extent, Layer
from voxelith.backends.cpu.kernels.conv.lowering import as_layer
from voxelith.backends.cpu.kernels.conv.producer import as_3d
from voxelith.backends.cpu.kernels.conv.product import channel_tiles
from voxelith.backends.cpu.kernels.conv.transforms import IDENTITY, TRANSFORMS
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.kernels.gradients.channels import ChannelGradient
from voxelith.backends.cpu.kernels.gradients.depthwise import DepthwiseGradient, suits_depthwise
from voxelith.backends.cpu.kernels.gradients.parts import two_parts
from voxelith.backends.cpu.kernels.reductions import add_reduction
from voxelith.backends.cpu.kernels.working_layout import working_tensor
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.targets import Target
from voxelith.ops.conv import Conv, WeightGradient
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, Array, DType, arithmetic
from voxelith.shapes.rounding import ceil_div, even_share, round_up

Gradient = ChannelGradient | DepthwiseGradient

_MOST_TAPS, _MOST_SCALARS, _TASK_WIDTHS = 512, 12, (32, 64)
_ENOUGH_TASKS = 64
_LEAST_SHARE_CYCLES, _SHARE_CYCLES_PER_WEIGHT = 4e6, 200  # A share also has sums to write and to add.
_LEAST_MULTIPLY_ADDS = 1 << 20  # With fewer, reusing the contraction's kernel saves more time in compiling.
_MOST_COPIED_BYTES = 1 << 26  # Operands that need a larger copy to change their layout are taken in two parts.


class GradientLowering:
    """The choices for one weight gradient: its cheapest schedule, or a contraction, which can always stand in.

    The constructor uses only the shapes and dtypes of x, dy and dw.
    """

    def __init__(self, builder: PlanBuilder, op: WeightGradient, x: Tensor, dy: Tensor, dw: Tensor) -> None:
        self._builder, self._op, self._schedule, width = builder, op, None, len(x.shape) - 1
        self._layer, self._extent = layer, extent = as_layer(Conv(op.window, op.groups), as_3d(x), dw, as_3d(dy))
        work, dtype = dw.size * extent.voxels, arithmetic(dw.dtype)
        # A contraction packs each input once for each tap, and few filters do not repay that.
        share = 1.2 + 4 * layer.stride[2] / min(layer.filters, 64)
        self._options, self._axis = {width: share * work / builder.target.lanes(dtype)}, width  # by contiguous axis
        if x.size and work >= max(_LEAST_MULTIPLY_ADDS, 1) and layer.taps <= _MOST_TAPS:
            may_use_winograd = "direct" not in (builder.algorithm, op.algorithm) and suits_winograd(layer)
            self._schedule, self._cycles = _cheapest(builder.target, dtype, layer, extent, may_use_winograd)
            self._axis = 1 if isinstance(self._schedule, ChannelGradient) else width
            self._options[self._axis] = self._cycles

    def penalties(self, operand: Tensor) -> Array:
        """Return, for each axis, the extra cycles that it takes if that is the operand's contiguous axis."""
        copy, options = self._builder.traffic(operand, operand), self._options.items()
        costs = [
            min(cycles + copy * (axis != wanted and operand.shape[wanted] > 1) for wanted, cycles in options)
            for axis in range(len(operand.shape))
        ]
        return np.subtract(costs, min(costs))

    def add_launches(self, x: Tensor, dy: Tensor, dw: Tensor, is_whole: bool = True) -> None:
        """Add the launches that compute dw, which must be in C order."""
        builder, layer, extent = self._builder, self._layer, self._extent

        def cost(axis: int) -> float:
            return self._options[axis] + sum(builder.traffic(t, t) for t in (x, dy) if not t.is_contiguous_along(axis))

        if self._schedule is None or min(self._options, key=cost) != self._axis:
            return add_weight_gradient(builder, self._op, x, dy, dw)
        copied = sum(t.size * t.dtype.itemsize for t in (x, dy) if not t.is_contiguous_along(self._axis))
        if is_whole and copied > _MOST_COPIED_BYTES and (parts := two_parts(self._op, x, dy)):
            terms = Tensor.dense([len(parts), *dw.shape], arithmetic(dw.dtype))
            for index, part in enumerate(parts):
                term = terms.view(dw.shape, terms.strides[1:], index * dw.size)
                GradientLowering(builder, *part, term).add_launches(part.x, part.dy, term, is_whole=False)
            return add_reduction(builder, SUM, terms, [0], dw.with_unit_axes(0))
        shares = _shares(self._schedule, layer, self._cycles)
        shape = [shares, layer.groups, layer.filters, layer.channels * layer.taps]
        whole = dw.view([1, *shape[1:]], Tensor.dense(shape, dw.dtype).strides)
        sums = whole if shares == 1 else Tensor.dense(shape, FLOAT64)
        schedule, operands = replace(self._schedule, sums=sums.dtype), (self._by_group(x), self._by_group(dy), sums)
        flag, work = builder.new_flag(), schedule.multiply_adds(extent) * dw.size / layer.taps
        builder.add(schedule.describe(), schedule.launch(extent, *operands).bind({"flag": flag}), self._cycles, work)
        if isinstance(schedule, ChannelGradient) and (direct := schedule.direct) != schedule:
            # Winograd's form spreads a value that is not finite over all taps, so the direct form then takes over.
            with builder.guarded(flag, is_raised=True):
                builder.add(direct.describe(), direct.launch(extent, *operands).bind({"flag": flag}), self._cycles)
        if sums is not whole:
            add_reduction(builder, SUM, sums, [0], whole)

    def _by_group(self, given: Tensor) -> Tensor:
        x = given if given.is_contiguous_along(self._axis) else working_tensor(given, channels_last=self._axis == 1)
        add_copy(self._builder, given, x)
        return as_3d(x).grouped(1, self._layer.groups)


def gradient_schedules(target: Target, dtype: DType, layer: Layer, may_use_winograd: bool) -> Iterator[Gradient]:
    if suits_depthwise(target, layer):
        yield DepthwiseGradient(target, dtype, layer, FLOAT64)
        return
    lanes, may_use_winograd = target.lanes(dtype), may_use_winograd and dtype == FLOAT32
    axes = (
        (TRANSFORMS.get(taps, ()) if may_use_winograd and stride == 1 else ()) or (IDENTITY,)
        for taps, stride in zip(layer.kernel, layer.stride, strict=True)
    )
    forms = dict.fromkeys([(IDENTITY,) * 3, *product(*axes)])
    widths = (
        [min(round_up(even_share(n, most), lanes), n) for most in _TASK_WIDTHS] for n in (layer.channels, layer.filters)
    )
    for channels, filters in dict.fromkeys(product(*widths)):
        own = replace(layer, groups=1, channels=channels, filters=filters)
        is_ragged = bool(layer.channels % channels or layer.filters % filters)
        for tile, transforms in product(channel_tiles(target, ceil_div(filters, lanes), _MOST_SCALARS), forms):
            yield ChannelGradient(target, dtype, own, tile, transforms, FLOAT64, is_ragged)


def _blocks(schedule: Gradient, layer: Layer) -> int:
    own = schedule.layer
    return layer.groups * ceil_div(layer.channels, own.channels) * ceil_div(layer.filters, own.filters)


def _shares(schedule: Gradient, layer: Layer, cycles: float) -> int:
    """Return how many shares the voxels are cut into. Threads play no part, so the order of every sum is fixed."""
    own, blocks = schedule.layer, _blocks(schedule, layer)
    least = max(_LEAST_SHARE_CYCLES, _SHARE_CYCLES_PER_WEIGHT * own.channels * own.filters * own.taps)
    return max(min(ceil_div(_ENOUGH_TASKS, blocks), int(cycles / blocks / least)), 1)


@lru_cache(maxsize=1024)
def _cheapest(
    target: Target, dtype: DType, layer: Layer, extent: Extent, may_use_winograd: bool
) -> tuple[Gradient, float]:
    costs = (
        (each, _blocks(each, layer) * each.cycles(extent))
        for each in gradient_schedules(target, dtype, layer, may_use_winograd)
    )
    return min(costs, key=lambda pair: pair[1])

"""Lowers a convolution node to launches: chooses its schedule, the chains that it fuses, and its layouts."""

import math
from collections.abc import Hashable
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from voxelith.backends.cpu.kernels.conv.choice import Choice, Weights, choose, suits_winograd, weights_suit_winograd
from voxelith.backends.cpu.kernels.conv.direct_rows import DirectRows
from voxelith.backends.cpu.kernels.conv.fused_chains import BoundChain
from voxelith.backends.cpu.kernels.conv.heads import MOST_CLASSES
from voxelith.backends.cpu.kernels.conv.launches import ConvOperands
from voxelith.backends.cpu.kernels.conv.layer import CHANNEL_AXIS, WIDTH_AXIS, Extent, Layer, TransposedAxis
from voxelith.backends.cpu.kernels.conv.producer import ConvProducer, as_3d
from voxelith.backends.cpu.kernels.simple_producers import add_copy_producer
from voxelith.backends.cpu.kernels.working_layout import working_tensor
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.window import Axis
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32, Array, DType, arithmetic
from voxelith.shapes.rounding import ceil_div

_MANY_WEIGHTS = 1 << 23
_LEAST_MOMENT_VOXELS, _MOST_MOMENT_SAMPLES = 1 << 14, 64  # With moments, each sample takes a launch.

# Whether constant weights suit Winograd. Finding out takes a pass over them, so the answer is kept for other plans.
_SUITED: WeakKeyDictionary[Tensor, dict[Hashable, bool]] = WeakKeyDictionary()


class ConvLowering:
    """The choices for one convolution, and its launches once one is made.

    A layout's penalty is the extra cycles that a tensor's readers take if some axis is its contiguous one. Penalties
    come in arrays with an entry for each axis.
    """

    def __init__(
        self, builder: PlanBuilder, op: Conv | ConvTranspose, x: Tensor, w: Tensor, y: Tensor, all_weights: int
    ) -> None:
        """Find the layer's schedules. x and y give only shapes and dtypes, and `all_weights` counts the network's."""
        self._builder, self._rank, self._y = builder, len(x.shape), y
        self._copy_cycles, dtype = builder.traffic(x, x), arithmetic(y.dtype)
        self._layer, self._extent = as_layer(op, as_3d(x), w, as_3d(y))
        may_use_winograd = "direct" not in (builder.algorithm, op.algorithm) and self._allows_winograd(w, dtype)
        kept = Weights.SCARCE if all_weights > _MANY_WEIGHTS or builder.is_half else Weights.KEPT
        weights = kept if w.is_constant else Weights.VARYING
        self._choices = choose(
            builder.target, dtype, self._layer, self._extent, may_use_winograd, weights, builder.is_half
        )
        self._node_axes = {CHANNEL_AXIS: 1, WIDTH_AXIS: self._rank - 1}

    def _allows_winograd(self, w: Tensor, dtype: DType) -> bool:
        if not (is_suited := suits_winograd(self._layer)) or not w.is_constant or not w.size:
            return is_suited
        answers, key = _SUITED.setdefault(w.owner, {}), (w.offset, w.shape, w.strides, dtype)
        if key not in answers:
            answers[key] = weights_suit_winograd(w.within().astype(dtype, copy=False))
        return answers[key]

    def penalties(self, result_penalties: Array) -> Array:
        """Return the input's penalties, given the result's."""
        least = min(self._cycles(choice, result_penalties) for choice in self._choices)
        totals = np.full(self._rank, self._copy_cycles + least)
        for choice in self._choices:
            axis = self._node_axes[choice.best.source_axis]
            totals[axis] = min(totals[axis], self._cycles(choice, result_penalties))
        if self._layer.groups * self._layer.channels == 1:  # Any kernel reads one channel along its width.
            totals[-1] = totals.min()
        return np.asarray(totals - totals.min())

    def choose(self, x: Tensor, result_penalties: Array) -> Choice:
        return min(
            self._choices, key=lambda choice: self._cycles(choice, result_penalties) + self._conversion(choice, x)
        )

    def choose_for_head(self, x: Tensor, otherwise: Choice) -> Choice | None:
        """Return a choice that can end in a softmax or arg-max, if it beats `otherwise` plus a pass over the scores."""
        if self._layer.groups > 1 or self._layer.filters > MOST_CLASSES or self._y.dtype != otherwise.best.dtype:
            return None
        able = (c for c in self._choices if isinstance(c.direct, DirectRows) and c.direct.result_axis == WIDTH_AXIS)
        directs = [Choice(c.direct, c.direct, c.direct_cycles, c.direct_cycles) for c in able]
        costs = {choice: choice.cycles + self._conversion(choice, x) for choice in directs}
        limit = otherwise.cycles + self._conversion(otherwise, x) + self._builder.traffic(self._y, self._y)
        return min((choice for choice in directs if costs[choice] <= limit), key=costs.__getitem__, default=None)

    def gains_from(self, choice: Choice, prologue: BoundChain, x: Tensor) -> bool:
        """Tell whether fusing a prologue, which may then see an element several times, beats a launch of its own."""
        per_vector = prologue.chain.formula.operations / self._builder.target.fmas_per_cycle
        repeats = choice.best.input_loads(self._extent) - x.size / choice.best.lanes
        return x.dtype == choice.best.dtype and not prologue.whole and repeats * per_vector <= self._copy_cycles

    @property
    def gives_moments(self) -> bool:
        is_large = math.prod(self._y.shape[2:]) >= _LEAST_MOMENT_VOXELS
        return self._y.dtype == FLOAT32 and is_large and self._extent.batch <= _MOST_MOMENT_SAMPLES

    def place(
        self, choice: Choice, like: Tensor, wanted: Tensor | None, epilogue: BoundChain | None = None
    ) -> Tensor | None:
        """Return a tensor for the result, which is `wanted` if its layout suits the choice.

        Return None if the epilogue's whole operands do not have the result's layout.
        """
        axis, whole = choice.best.result_axis, epilogue.whole if epilogue else ()
        if whole and axis != choice.best.vector_axis:
            return None
        if wanted and _suits(wanted, axis):
            y = wanted
        elif whole and whole[0].is_compact and _suits(whole[0], axis):
            y = Tensor(like.shape, whole[0].strides, like.dtype)
        else:
            y = working_tensor(like, axis == CHANNEL_AXIS)
        return y if all(operand.is_laid_out_as(y) for operand in whole) else None

    def add_producer(self, choice: Choice, x: Tensor, y: Tensor, operands: ConvOperands, head: str | None) -> None:
        builder, axis = self._builder, choice.best.source_axis
        source = x if _suits(x, axis) else working_tensor(x, axis == CHANNEL_AXIS and x.shape[1] > 1)
        add_copy_producer(builder, x, source)
        prologue, epilogue = (bound.chain if bound else None for bound in (operands.prologue, operands.epilogue))
        layer = replace(self._layer, prologue=prologue, epilogue=epilogue, moments=bool(operands.moments), head=head)
        sources = source, *(operands.epilogue.whole if operands.epilogue else ())
        builder.add_producer(ConvProducer(sources, y, choice.for_layer(layer), self._extent, operands))

    def _cycles(self, choice: Choice, result_penalties: Array) -> float:
        return choice.cycles + float(result_penalties[self._node_axes[choice.best.result_axis]])

    def _conversion(self, choice: Choice, x: Tensor) -> float:
        return 0 if _suits(x, choice.best.source_axis) else self._copy_cycles


def as_layer(op: Conv | ConvTranspose, x: Tensor, w: Tensor, y: Tensor) -> tuple[Layer, Extent]:
    """Describe a convolution as its kernels see it. x and y have been through `as_3d`, and w has not."""
    missing, ones = 5 - len(w.shape), (1, 1, 1)
    kernel, channels, filters = (1,) * missing + w.shape[2:], x.shape[1] // op.groups, y.shape[1] // op.groups
    axes = [Axis()] * missing + [op.window.axis(index) for index in range(3 - missing)]
    stride = tuple(axis.stride for axis in axes)
    fine = y if isinstance(op, ConvTranspose) else x
    pads = tuple(axes[index].pads(fine.shape[2 + index], kernel[index])[0] for index in range(3))
    if isinstance(op, Conv):
        dilation = tuple(axis.dilation if size > 1 else 1 for axis, size in zip(axes, kernel, strict=True))
        layer = Layer(op.groups, channels, filters, kernel, stride, dilation, x.dtype, y.dtype)
        return layer, Extent(x.shape[0], x.shape[2:], y.shape[2:], pads)
    # Output o meets input (o + pad - tap) / stride, so window p begins this far before input p.
    pad_before = tuple((taps - 1 - pad) // s for taps, pad, s in zip(kernel, pads, stride, strict=True))
    transposed = tuple(
        TransposedAxis(s, taps, pad + n * s) for s, taps, pad, n in zip(stride, kernel, pads, pad_before, strict=True)
    )
    layer = Layer(
        op.groups, channels, filters, tuple(a.window for a in transposed), ones, ones, x.dtype, y.dtype, transposed
    )
    return layer, Extent(x.shape[0], x.shape[2:], tuple(map(ceil_div, y.shape[2:], stride)), pad_before)


def _suits(x: Tensor, vector_axis: int) -> bool:
    """Tell whether x is contiguous along a kernel's vectors. A single channel is fast only if its width is."""
    return x.is_contiguous_along(1 if vector_axis == CHANNEL_AXIS and x.shape[1] > 1 else -1)

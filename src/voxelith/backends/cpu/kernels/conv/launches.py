"""The launches of one convolution: packing its weights, its kernel, and the direct kernel behind a Winograd kernel.

A Winograd layer has one flag. Its packing raises the flag if weights that vary do not suit the method, and its kernel
does so if a sum is not finite. The direct kernel is guarded by the flag, so it is compiled only if some input needs it.
It follows each slab at once, while that slab's input has not been written over.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from voxelith.backends.cpu.kernels.conv.choice import Choice, packing_cycles
from voxelith.backends.cpu.kernels.conv.fused_chains import BoundChain
from voxelith.backends.cpu.kernels.conv.layer import TASKS_PER_THREAD, ConvSchedule, Extent, Layer, is_pointwise
from voxelith.backends.cpu.kernels.conv.moments import add_moments, add_record_sums
from voxelith.backends.cpu.kernels.conv.packing import packing_call
from voxelith.backends.cpu.kernels.conv.tables import channel_table, table_arguments
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import Arguments
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, INT64

_RECORD_CYCLES = 2000  # About the cycles that a task spends to clear, write and add up its record of moments.


@dataclass(frozen=True)
class ConvOperands:
    """What a convolution uses beside its input and its result."""

    weights: Tensor
    bias: Tensor | None = None
    prologue: BoundChain | None = None
    epilogue: BoundChain | None = None
    moments: tuple[Tensor, Tensor] | None = None  # the mean and the variance of each sample and channel of y
    eps: float = 0  # of the norm that takes the moments
    repacks: bool = False  # Constant weights are packed on each run, and not kept.


class ConvLaunches:
    """Adds a layer's launches, for the whole of it or for so many `slabs` of each sample, and then must `finish`.

    All of them share the packed weights and the tables of the bias and the chains.
    """

    def __init__(self, builder: PlanBuilder, choice: Choice, extent: Extent, operands: ConvOperands, slabs: int = 1):
        best, layer = choice.best, choice.best.output_layer
        self._builder, self._choice, self._extent, self._operands = builder, choice, extent, operands
        bias = operands.bias or Tensor.of(np.zeros(layer.groups * layer.filters), best.dtype)
        self._bias = channel_table(builder, [bias.with_unit_axes(0)], best.dtype)
        chains = {"prologue": operands.prologue, "epilogue": operands.epilogue}
        self._tables = {
            side: channel_table(builder, chain.tabled, best.dtype)
            for side, chain in chains.items()
            if chain and chain.tabled
        }
        self._flag, self._never = builder.new_flag(), Tensor.of(0, INT64)
        self._weights = _by_filter(best.layer, operands.weights)
        self._packed = (_packed if operands.repacks else packed_weights)(builder, best, self._weights, self._flag)
        self._slabs_done = Counter[range]()
        self._sums = Tensor.dense((extent.batch, layer.groups, slabs, 2, layer.filters), FLOAT64)

    def add(self, extent: Extent, samples: range, x: Tensor, y: Tensor, whole: Sequence[Tensor] = ()) -> None:
        """Add the launches for one slab. Its tensors have three spatial axes, and the layouts that the choice needs."""
        builder, choice, flag = self._builder, self._choice, self._flag
        best, direct, layer = choice.best, choice.direct, choice.best.layer
        share, done = extent.voxels / (self._extent.voxels or 1), self._slabs_done[samples]
        self._slabs_done[samples] += 1
        sums = self._sums.along(0, samples).along(2, range(done, done + 1))
        extent, x, y = as_matrices(layer, extent, x, y)
        slab = _Slab(extent, samples, x, y, whole, sums)
        # An earlier slab may have raised the flag for a repair, and the direct kernel would then not compute all of y.
        may_skip = best != direct and not self._weights.is_constant and share == 1
        with builder.guarded(flag, is_raised=False) if may_skip else nullcontext():
            self._add(best, slab, choice.cycles * share, {"weights": self._packed, "flag": flag, "repair": self._never})
        if best != direct:
            with builder.guarded(flag, is_raised=True):
                repair = flag if layer.is_repairable else self._never
                arguments = {"weights": _packed(builder, direct, self._weights, flag), "repair": repair}
                self._add(direct, slab, choice.direct_cycles * share, arguments)

    def finish(self, y: Tensor) -> None:
        """Add the launch that gives the moments of y, which is the whole result."""
        if self._operands.moments:
            add_moments(self._builder, self._sums, y, *self._operands.moments, self._operands.eps)

    def _add(self, schedule: ConvSchedule, slab: "_Slab", cycles: float, arguments: Arguments) -> None:
        builder, layer, batch = self._builder, schedule.output_layer, slab.extent.batch
        # A task's moments are those of one sample, so each sample then has a launch of its own.
        count = 1 if layer.moments else batch
        extent, cycles = replace(slab.extent, batch=count), cycles * count / batch
        threads = _threads_for_moments(cycles) if layer.moments else builder.threads
        records = None
        for first in range(0, batch, count):
            own = range(first, first + count)
            call = schedule.launch(extent, slab.x.along(0, own), slab.y.along(0, own), threads)
            call.bind(arguments).bind({"bias": self._bias})
            call.bind(table_arguments(self._tables, self._extent.batch, slab.samples[first : first + count]))
            call.bind({f"epilogue {number}": x.along(0, own) for number, x in enumerate(slab.whole)})
            if layer.moments:
                shape = batch, layer.groups, call.tasks // layer.groups, 2, layer.filters
                records = records or Tensor.dense(shape, FLOAT64)
                call.bind({"records": records.along(0, own)})
            builder.add(_describe(schedule), call, cycles, schedule.multiply_adds(extent))
        if records:
            add_record_sums(builder, records, slab.sums)


class _Slab(NamedTuple):
    extent: Extent
    samples: range
    x: Tensor
    y: Tensor
    whole: Sequence[Tensor]  # the epilogue's whole operands
    sums: Tensor  # for its moments


def _threads_for_moments(cycles: float) -> int:
    """Return the number of threads to cut the work for, where the cut affects the rounding of the moments.

    The cut then cannot follow the real number. More tasks spend more on records, and fewer leave threads idle for
    longer at the end. The two losses are equal at the square root.
    """
    return max(round(math.sqrt(cycles / _RECORD_CYCLES) / TASKS_PER_THREAD), 1)


def _describe(schedule: ConvSchedule) -> str:
    layer = schedule.layer
    before, after = (chain and chain.formula for chain in (layer.prologue, layer.epilogue))
    parts = [before, schedule.describe(), after, layer.moments and "moments", layer.head]
    return " + ".join(map(str, filter(None, parts)))


def packed_weights(builder: PlanBuilder, schedule: ConvSchedule, weights: Tensor, flag: Tensor) -> Tensor:
    """Return (groups, filters, channels, z, y, x) weights as the schedule reads them."""
    if weights.is_constant:
        return _constant_packed(builder, schedule, weights)
    return _packed(builder, schedule, weights, flag)


def _packed_like(schedule: ConvSchedule, weights: Tensor) -> Tensor:
    layout = schedule.packed_layout()
    return Tensor.dense([layout.elements] if layout else weights.shape, schedule.dtype)


def _packed(builder: PlanBuilder, schedule: ConvSchedule, weights: Tensor, flag: Tensor) -> Tensor:
    """Return the weights as the schedule reads them, packed anew on each run."""
    _add_packing(builder, schedule, weights, packed := _packed_like(schedule, weights), flag)
    return packed


def _constant_packed(builder: PlanBuilder, schedule: ConvSchedule, weights: Tensor) -> Tensor:
    """Return the weights as the schedule reads them, packed once. Layers that differ only in chains share them."""
    return builder.computed_constant(
        (weights.place, replace(schedule, layer=schedule.layer.plain)),
        _packed_like(schedule, weights),
        lambda plan, packed: _add_packing(plan, schedule, weights, packed, plan.new_flag()),
    )


def _add_packing(builder: PlanBuilder, schedule: ConvSchedule, weights: Tensor, packed: Tensor, flag: Tensor) -> None:
    if (layout := schedule.packed_layout()) is None:
        add_copy(builder, weights, packed)
    else:
        call = packing_call(schedule, layout, weights, packed).bind({"flag": flag})
        builder.add("pack the weights", call, packing_cycles(schedule))


def _by_filter(layer: Layer, w: Tensor) -> Tensor:
    """Return a view of the weights as (groups, filters, channels, z, y, x)."""
    grouped = w.with_unit_axes(2, 5 - len(w.shape)).grouped(0, layer.groups)
    return grouped.transpose([0, 2, 1, 3, 4, 5]) if layer.transposed else grouped


def as_matrices(layer: Layer, extent: Extent, x: Tensor, y: Tensor) -> tuple[Extent, Tensor, Tensor]:
    """If a layer is pointwise, merge its height and depth into its width, as far as the strides allow."""
    if not is_pointwise(layer, extent):
        return extent, x, y
    sizes = list(extent.output)
    for axis in (-2, -3):
        if sizes[2] == 1 or not all(t.strides[axis] == t.strides[-1] * sizes[2] for t in (x, y)):
            break
        sizes[2], sizes[axis] = sizes[2] * sizes[axis], 1
    x, y = (t.view([*t.shape[:-3], *sizes], t.strides) for t in (x, y))
    return Extent(extent.batch, tuple(sizes), tuple(sizes), (0, 0, 0)), x, y

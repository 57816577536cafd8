"""The launches of one convolution: packing its weights, its kernel, and the direct kernel behind a Winograd kernel.

A Winograd layer has one flag. Its packing raises the flag if weights that vary do not suit the method, and its kernel
does so if a sum is not finite. The direct kernel is guarded by the flag, so it is compiled only if some input needs it.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from voxelith.backends.cpu.kernels.conv.choice import Choice, packing_cycles
from voxelith.backends.cpu.kernels.conv.fused_chains import BoundChain
from voxelith.backends.cpu.kernels.conv.layer import TASKS_PER_THREAD, WIDTH_AXIS, ConvSchedule, Extent, Layer
from voxelith.backends.cpu.kernels.conv.moments import add_moments
from voxelith.backends.cpu.kernels.conv.packing import packing_call
from voxelith.backends.cpu.kernels.conv.tables import channel_table
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import Arguments
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, INT64

_RECORD_CYCLES = 2000  # About the cycles that a task spends to clear, write and add up its record of moments.


@dataclass(frozen=True)
class ConvTensors:
    """What a convolution reads and writes."""

    x: Tensor
    y: Tensor
    weights: Tensor
    bias: Tensor | None = None
    prologue: BoundChain | None = None
    epilogue: BoundChain | None = None
    moments: tuple[Tensor, Tensor] | None = None  # the mean and the variance of each sample and channel of y


def add_convolution(builder: PlanBuilder, choice: Choice, extent: Extent, tensors: ConvTensors) -> None:
    """Add a convolution's launches. x and y have three spatial axes, and the layouts that the choice needs."""
    best, direct = choice.best, choice.direct
    launches = _Launches(builder, best, extent, tensors)
    flag, never = builder.new_flag(), Tensor.of(0, INT64)
    weights = _by_filter(best.layer, tensors.weights)
    packed = packed_weights(builder, best, weights, flag)
    with nullcontext() if best == direct or weights.is_constant else builder.guarded(flag, is_raised=False):
        launches.add(best, choice.cycles, {"weights": packed, "flag": flag, "repair": never})
    if best != direct:
        with builder.guarded(flag, is_raised=True):
            repair = flag if best.layer.is_repairable else never
            arguments = {"weights": _packed(builder, direct, weights, flag), "repair": repair}
            launches.add(direct, choice.direct_cycles, arguments)


class _Launches:
    """Adds a layer's launches, for any of its schedules. All of them share the tables of the bias and the chains."""

    def __init__(self, builder: PlanBuilder, schedule: ConvSchedule, extent: Extent, tensors: ConvTensors) -> None:
        layer, x, y = schedule.layer, tensors.x, tensors.y
        if layer.taps == 1 and layer.stride == layer.phases == (1, 1, 1) and extent.input == extent.output:
            extent, x, y = _as_matrices(extent, x, y)
        self._builder, self._extent, self._tensors = builder, extent, replace(tensors, x=x, y=y)
        bias = tensors.bias or Tensor.of(np.zeros(layer.groups * layer.filters), schedule.dtype)
        self._bias = channel_table(builder, [bias.with_unit_axes(0)], schedule.dtype)
        chains = {"prologue": tensors.prologue, "epilogue": tensors.epilogue}
        self._tables = {
            side: channel_table(builder, chain.tabled, schedule.dtype)
            for side, chain in chains.items()
            if chain and chain.tabled
        }

    def add(self, schedule: ConvSchedule, cycles: float, arguments: Arguments) -> None:
        builder, t, layer, batch = self._builder, self._tensors, schedule.output_layer, self._extent.batch
        # A task's moments are those of one sample, so each sample then has a launch of its own.
        count = 1 if t.moments else batch
        extent, cycles = replace(self._extent, batch=count), cycles * count / batch
        threads = _threads_for_moments(cycles) if t.moments else builder.threads
        records = None
        for first in range(0, batch, count):
            samples = range(first, first + count)
            call = schedule.launch(extent, t.x.along(0, samples), t.y.along(0, samples), threads)
            call.bind(arguments).bind(self._operands(samples))
            if t.moments:
                shape = batch, layer.groups, call.tasks // layer.groups, 2, layer.filters
                records = records or Tensor.dense(shape, FLOAT64)
                call.bind({"records": records.along(0, samples)})
            builder.add(_describe(schedule), call, cycles, schedule.multiply_adds(extent))
        if records and t.moments:
            add_moments(builder, records, math.prod(t.y.shape[2:]), *t.moments)

    def _operands(self, samples: range) -> Arguments:
        arguments: dict[str, Tensor | tuple[int, ...]] = {"bias": self._bias}
        for side, table in self._tables.items():
            table = table.broadcast((self._extent.batch, *table.shape[1:])).along(0, samples)
            arguments |= {f"{side} table": table, f"{side} strides": table.strides[:2]}
        whole = self._tensors.epilogue.whole if self._tensors.epilogue else ()
        return arguments | {f"epilogue {number}": x.along(0, samples) for number, x in enumerate(whole)}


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


def _as_matrices(extent: Extent, x: Tensor, y: Tensor) -> tuple[Extent, Tensor, Tensor]:
    """Merge a pointwise layer's height and depth into its width, as far as the strides allow."""
    sizes = list(extent.output)
    for axis in (3, 2):
        if sizes[2] == 1 or not all(t.strides[axis] == t.strides[WIDTH_AXIS] * sizes[2] for t in (x, y)):
            break
        sizes[2], sizes[axis - 2] = sizes[2] * sizes[axis - 2], 1
    x, y = (t.view([*t.shape[:2], *sizes], t.strides) for t in (x, y))
    return Extent(extent.batch, tuple(sizes), tuple(sizes), (0, 0, 0)), x, y

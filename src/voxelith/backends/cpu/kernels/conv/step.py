"""Running one convolution: packing its weights, and falling back on the direct kernel where Winograd's will not do."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from voxelith.backends.cpu.kernels.conv.choice import LEAST_KERNEL_PACKED, allows_winograd
from voxelith.backends.cpu.kernels.conv.fused_chains import BoundChain, table_arguments
from voxelith.backends.cpu.kernels.conv.layer import WIDTH_AXIS, ConvSchedule, Extent, Layer
from voxelith.backends.cpu.program import PlanBuilder
from voxelith.backends.cpu.schedule import Frame, KernelCall
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import Array


@dataclass(frozen=True)
class ConvTensors:
    """x and y have three spatial axes."""

    x: Tensor
    y: Tensor
    weights: Tensor
    bias: Tensor | None = None
    prologue: BoundChain | None = None
    epilogue: BoundChain | None = None
    moments: tuple[Tensor, Tensor] | None = None  # mean and variance

    @property
    def all(self) -> list[Tensor]:
        operands = (t for stage in (self.prologue, self.epilogue) if stage for t in (*stage.tabled, *stage.whole))
        return list(filter(None, [self.x, self.y, self.weights, self.bias, *operands, *(self.moments or ())]))


class ConvStep:
    """The direct kernel behind a Winograd kernel is compiled only if some input calls for it."""

    def __init__(
        self, program: PlanBuilder, best: ConvSchedule, direct: ConvSchedule, extent: Extent, tensors: ConvTensors
    ) -> None:
        self._best, self._direct, self._packed, self._tensors = best, direct, program.packed, tensors
        layer, x, y = best.layer, tensors.x, tensors.y
        if layer.taps == 1 and layer.stride == layer.phases == (1, 1, 1) and extent.input == extent.output:
            extent, x, y = _as_matrices(extent, x, y)
        # A task's moments are those of one sample, so each sample then has a launch of its own.
        count = 1 if layer.moments else extent.batch
        self._samples = [range(first, first + count) for first in range(0, extent.batch, count)]
        self._launches = {
            s: [
                s.launch(replace(extent, batch=count), x.along(0, n), y.along(0, n), program.threads)
                for n in self._samples
            ]
            for s in {best, direct}
        }
        repacks = not tensors.weights.is_constant and tensors.weights.size >= LEAST_KERNEL_PACKED
        self._packing = best.packing(_by_filter(layer, tensors.weights)) if repacks else None
        launches = [*(each[0] for each in self._launches.values()), *filter(None, [self._packing])]
        self.scratch_bytes = max(launch.scratch_bytes for launch in launches)
        self.tensors = [*tensors.all, *([self._packing.tensors["packed"]] if self._packing else [])]
        program.prepare(self._launches[best][0])
        program.packed_bytes |= {self._key(s): s.packed_weights * s.dtype.itemsize for s in self._launches}

    def run(self, frame: Frame) -> None:
        t, best, layer = self._tensors, self._best, self._best.layer
        weights = frame.array(t.weights)
        weights = weights if t.weights.is_constant else weights.astype(best.dtype, copy=False)
        bias = np.zeros(layer.groups * layer.filters + best.lanes, best.dtype)  # Kernels load whole vectors of it.
        if t.bias:
            bias[: -best.lanes] = frame.array(t.bias)
        stages = {"prologue": t.prologue, "epilogue": t.epilogue}
        tables = {side: s.table(frame, best.dtype, best.lanes) for side, s in stages.items() if s and s.tabled}
        winograd = best is not self._direct and (t.weights.is_constant or allows_winograd(layer, weights))

        first = best if winograd else self._direct
        packed = self._pack(frame, first, weights)

        for index, (sample, *_) in enumerate(self._samples):
            extra: dict[str, Array | int] = {"bias": bias, "flag": (flag := np.zeros(1, np.int64))}
            for side, table in tables.items():
                extra |= table_arguments(side, table, sample)
            for number, whole in enumerate(t.epilogue.whole if t.epilogue else ()):
                extra[f"epilogue {number}"] = frame.array(whole)[sample:]
            extra["repair"] = 0
            self._launch(frame, self._launches[first][index], packed, sample, extra)
            if flag[0] and winograd:
                extra["repair"] = int(layer.is_repairable)
                repacked = self._pack(frame, self._direct, weights)
                self._launch(frame, self._launches[self._direct][index], repacked, sample, extra)

    def _launch(
        self, frame: Frame, launch: KernelCall, weights: Array, sample: int, extra: dict[str, Array | int]
    ) -> None:
        if not (moments := self._tensors.moments):
            return launch.run(frame, weights=weights, **extra)
        layer = self._best.layer
        records = np.empty((layer.groups, launch.tasks // layer.groups, 2, layer.filters))
        launch.run(frame, weights=weights, records=records, **extra)
        with np.errstate(invalid="ignore"):
            mean, square = records.sum(1).swapaxes(0, 1) / math.prod(self._tensors.y.shape[2:])
            for tensor, values in zip(moments, (mean, np.maximum(square - mean * mean, 0)), strict=True):
                frame.array(tensor)[sample] = values.reshape(tensor.shape[1:])

    def _key(self, schedule: ConvSchedule) -> Hashable:
        """Layers that differ only in their stages pack alike."""
        return self._tensors.weights.place, replace(schedule, layer=schedule.layer.plain)

    def _pack(self, frame: Frame, schedule: ConvSchedule, weights: Array) -> Array:
        if self._packing and schedule is self._best:
            self._packing.run(frame)
            return frame.array(self._packing.tensors["packed"])
        layer, key = schedule.layer, self._key(schedule) if self._tensors.weights.is_constant else None
        if (packed := self._packed.get(key)) is None:
            if layer.transposed:
                taps = (axis.taps for axis in layer.transposed)
                grouped = weights.reshape(layer.groups, layer.channels, layer.filters, *taps).swapaxes(1, 2)
            else:
                grouped = weights.reshape(layer.groups, layer.filters, layer.channels, *layer.kernel)
            packed = np.ascontiguousarray(schedule.pack(grouped.astype(schedule.dtype, copy=False)))
            if key:
                self._packed[key] = packed
        return packed


def _by_filter(layer: Layer, w: Tensor) -> Tensor:
    """As (groups, filters, channels, z, y, x)."""
    grouped = w.with_unit_axes(2, 5 - len(w.shape)).grouped(0, layer.groups)
    return grouped.transpose([0, 2, 1, 3, 4, 5]) if layer.transposed else grouped


def _as_matrices(extent: Extent, x: Tensor, y: Tensor) -> tuple[Extent, Tensor, Tensor]:
    """A pointwise layer does not care where a voxel is, so the height and depth join the width if the strides allow."""
    sizes = list(extent.output)
    for axis in (3, 2):
        if sizes[2] == 1 or not all(t.strides[axis] == t.strides[WIDTH_AXIS] * sizes[2] for t in (x, y)):
            break
        sizes[2], sizes[axis - 2] = sizes[2] * sizes[axis - 2], 1
    x, y = (t.view([*t.shape[:2], *sizes], t.strides) for t in (x, y))
    return Extent(extent.batch, tuple(sizes), tuple(sizes), (0, 0, 0)), x, y

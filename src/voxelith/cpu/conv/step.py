"""Running one convolution: packing its weights, and falling back on the direct kernel where Winograd's will not do."""

import numpy as np

from voxelith.cpu.conv.choice import Choice, may_round
from voxelith.cpu.conv.layer import WIDTH_AXIS, ConvSchedule, Extent
from voxelith.cpu.kernel import Frame
from voxelith.cpu.program import Program
from voxelith.cpu.tensor import Tensor
from voxelith.ir import Array


class ConvStep:
    """The direct kernel behind a Winograd kernel is compiled only if some input calls for it."""

    def __init__(
        self,
        program: Program,
        choice: Choice,
        extent: Extent,
        x: Tensor,
        y: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
    ) -> None:
        self._best, self._direct, self._packed = choice.best, choice.direct, program.packed
        self._weights, self._bias = weights, bias
        layer = choice.best.layer
        if layer.taps == 1 and layer.stride == (1, 1, 1) and extent.input == extent.output:
            extent, x, y = _as_matrices(extent, x, y)
        self._launches = {s: s.launch(extent, x, y, program.threads) for s in {self._best, self._direct}}
        self.scratch_bytes = max(launch.scratch_bytes for launch in self._launches.values())
        program.prepare(self._launches[self._best])

    def run(self, frame: Frame) -> None:
        weights = frame.array(self._weights).astype(self._best.dtype, copy=False)
        bias = np.zeros(len(weights) + self._best.lanes, weights.dtype)  # Kernels load whole vectors of it.
        if self._bias:
            bias[: len(weights)] = frame.array(self._bias)

        is_checked = self._weights.is_constant
        winograd = self._best is not self._direct and (is_checked or may_round(self._best.layer, weights))
        flag = np.zeros(1, np.int64)
        if winograd:
            self._launches[self._best].run(frame, weights=self._pack(self._best, weights), bias=bias, flag=flag)
        if flag[0] or not winograd:
            packed = self._pack(self._direct, weights)
            self._launches[self._direct].run(frame, weights=packed, bias=bias, repair=int(winograd))

    def _pack(self, schedule: ConvSchedule, weights: Array) -> Array:
        layer, key = schedule.layer, (self._weights.place, schedule)
        if (packed := self._packed.get(key)) is None:
            grouped = weights.reshape(layer.groups, layer.filters, layer.channels, *layer.kernel)
            packed = np.ascontiguousarray(schedule.pack(grouped))
            if self._weights.is_constant:
                self._packed[key] = packed
        return packed


def _as_matrices(extent: Extent, x: Tensor, y: Tensor) -> tuple[Extent, Tensor, Tensor]:
    """A pointwise layer does not care where a voxel is, so the height and depth join the width if the strides allow."""
    sizes = list(extent.output)
    for axis in (3, 2):
        if sizes[2] == 1 or not all(t.strides[axis] == t.strides[WIDTH_AXIS] * sizes[2] for t in (x, y)):
            break
        sizes[2], sizes[axis - 2] = sizes[2] * sizes[axis - 2], 1
    x, y = (t.view([*t.shape[:2], *sizes], t.strides) for t in (x, y))
    return Extent(extent.batch, tuple(sizes), tuple(sizes), (0, 0, 0)), x, y

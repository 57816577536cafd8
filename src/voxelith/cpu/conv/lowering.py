"""From a convolution node to steps: choose a schedule, arrange the layouts that it needs, and pack its weights."""

from collections.abc import Sequence

import numpy as np

from voxelith.cpu.conv.choice import direct_schedules, may_round, total_cycles, winograd_schedules
from voxelith.cpu.conv.layer import CHANNEL_AXIS, WIDTH_AXIS, ConvSchedule, Extent, Layer
from voxelith.cpu.elementwise import add_map, copy_cycles
from voxelith.cpu.kernel import Frame
from voxelith.cpu.program import Program, Step
from voxelith.cpu.targets import CACHE_LINE
from voxelith.cpu.tensor import Tensor, odd_lines, round_up
from voxelith.ir import Array
from voxelith.ops import Activation, Conv
from voxelith.ops.window import Axis


def add_conv(
    program: Program, op: Conv, activation: Activation | None, inputs: Sequence[Tensor], y: Tensor, fixed: bool
) -> Tensor:
    """`y` is laid out as the caller asks only if `fixed`. Returns the tensor that holds the result."""
    (x, w, *bias), rank = inputs, len(y.shape)
    x, y = _lift(x.transpose(op.order(rank))), _lift(y.transpose(op.order(rank)))
    layer, extent = _describe(op, activation, x, w, y)

    def cost(schedule: ConvSchedule) -> float:
        copied = [t for t in ([x, y] if fixed else [x]) if not t.is_contiguous_along(schedule.vector_axis)]
        return total_cycles(schedule, extent, w.data is not None) + sum(copy_cycles(program.target, t) for t in copied)

    directs = list(direct_schedules(program.target, x.dtype, layer))
    rounds = program.algorithm == op.algorithm == "auto" and may_round(layer, w.data)
    winograds = list(winograd_schedules(program.target, x.dtype, layer, extent)) if rounds else []
    best = min(directs + winograds, key=cost)
    axis = best.vector_axis
    direct = best if best in directs else min((s for s in directs if s.vector_axis == axis), key=cost)

    source = x if x.is_contiguous_along(axis) else _working_tensor(x, axis)
    result = y if fixed and y.is_contiguous_along(axis) else _working_tensor(y, axis)
    if source is not x:
        add_map(program, x, source)
    step = ConvStep(program, best, direct, extent, source, result, w, bias[0] if bias else None)
    cycles = total_cycles(best, extent, w.data is not None)
    program.steps.append(Step(best.describe(), [source, result, w, *bias], step.scratch_bytes, cycles, step.run))
    if fixed and result is not y:
        add_map(program, result, y)
    unlifted = (y if fixed else result).transpose([0, 1, *range(7 - rank, 5)])
    return unlifted.transpose([op.order(rank).index(axis) for axis in range(rank)])


class ConvStep:
    """The chosen kernel. Behind a Winograd kernel stands a direct one, compiled only if some input calls for it."""

    def __init__(
        self,
        program: Program,
        best: ConvSchedule,
        direct: ConvSchedule,
        extent: Extent,
        x: Tensor,
        y: Tensor,
        weights: Tensor,
        bias: Tensor | None,
    ) -> None:
        self._best, self._direct, self._weights, self._bias, self._packed = best, direct, weights, bias, program.packed
        if best.layer.taps == 1 and best.layer.stride == (1, 1, 1) and extent.input == extent.output:
            extent, x, y = _as_matrices(extent, x, y, best.vector_axis)
        self._launches = {schedule: schedule.launch(extent, x, y, program.threads) for schedule in {best, direct}}
        self.scratch_bytes = max(launch.scratch_bytes for launch in self._launches.values())
        self._launches[best].prepare()
        if weights.data is not None:
            self._pack(best, weights.data)

    def run(self, frame: Frame) -> None:
        layer, weights = self._best.layer, frame.array(self._weights)
        # Kernels load whole vectors of the bias.
        bias = np.zeros(layer.groups * layer.filters + self._best.lanes, weights.dtype)
        if self._bias:
            bias[: len(weights)] = frame.array(self._bias)

        repair = self._best is not self._direct and (self._weights.data is not None or may_round(layer, weights))
        if repair:
            flag = np.zeros(1, np.int64)
            self._launches[self._best].run(frame, weights=self._pack(self._best, weights), bias=bias, flag=flag)
            if not flag[0]:
                return
        self._launches[self._direct].run(
            frame, weights=self._pack(self._direct, weights), bias=bias, repair=int(repair)
        )

    def _pack(self, schedule: ConvSchedule, weights: Array) -> Array:
        layer, key = schedule.layer, (self._weights, schedule)
        if (packed := self._packed.get(key)) is None:
            packed = schedule.pack(weights.reshape(layer.groups, layer.filters, layer.channels, *layer.kernel))
            packed = np.ascontiguousarray(packed)
            if self._weights.data is not None:
                self._packed[key] = packed
        return packed


def _lift(x: Tensor) -> Tensor:
    """Add the spatial axes that a 1-D or 2-D tensor lacks."""
    missing = 5 - len(x.shape)
    return x.view([*x.shape[:2], *[1] * missing, *x.shape[2:]], [*x.strides[:2], *[0] * missing, *x.strides[2:]])


def _describe(op: Conv, activation: Activation | None, x: Tensor, w: Tensor, y: Tensor) -> tuple[Layer, Extent]:
    missing = 5 - len(w.shape)
    kernel = (1,) * missing + w.shape[2:]
    axes = [Axis()] * missing + [op.window.axis(index) for index in range(3 - missing)]
    stride = tuple(axis.stride for axis in axes)
    dilation = tuple(axis.dilation if size > 1 else 1 for axis, size in zip(axes, kernel, strict=True))
    before = tuple(axes[index].pads(x.shape[2 + index], kernel[index])[0] for index in range(3))
    layer = Layer(op.groups, w.shape[1], w.shape[0] // op.groups, kernel, stride, dilation, activation)
    return layer, Extent(x.shape[0], x.shape[2:], y.shape[2:], before)


def _working_tensor(like: Tensor, vector_axis: int) -> Tensor:
    """A tensor in the layout that suits a kernel best. All the channels of a row of voxels lie together in both."""
    channels, depth, height, width = like.shape[1:]
    line = CACHE_LINE // like.dtype.itemsize
    if vector_axis == CHANNEL_AXIS:
        channel_stride, column_stride, row = 1, channels, width * channels
    else:
        channel_stride, column_stride = round_up(width, line) if width > 2 * line else width, 1
        row = channels * channel_stride
        row = odd_lines(row, like.dtype) if row > 16 * line else row
    plane = odd_lines(height * row, like.dtype) if height * row > 16 * line else height * row
    return Tensor(like.shape, (depth * plane, channel_stride, plane, row, column_stride), like.dtype)


def _as_matrices(extent: Extent, x: Tensor, y: Tensor, vector_axis: int) -> tuple[Extent, Tensor, Tensor]:
    """A pointwise layer does not care where a voxel is, so the height and depth join the width if the strides allow."""
    sizes = list(extent.output)
    for axis in (3, 2):
        if sizes[2] == 1 or not all(t.strides[axis] == t.strides[WIDTH_AXIS] * sizes[2] for t in (x, y)):
            break
        sizes[2], sizes[axis - 2] = sizes[2] * sizes[axis - 2], 1
    x, y = (t.view([*t.shape[:2], *sizes], t.strides) for t in (x, y))
    return Extent(extent.batch, tuple(sizes), tuple(sizes), (0, 0, 0)), x, y

"""From a convolution node to steps: choose a schedule, and arrange the layouts that it needs."""

from collections.abc import Sequence

import numpy as np

from voxelith.cpu.conv.choice import Choice, choose, may_round
from voxelith.cpu.conv.layer import CHANNEL_AXIS, WIDTH_AXIS, Extent, Layer
from voxelith.cpu.conv.step import ConvStep
from voxelith.cpu.copy import add_copy
from voxelith.cpu.kernel import Frame
from voxelith.cpu.program import Program, Step
from voxelith.cpu.targets import CACHE_LINE
from voxelith.cpu.tensor import Tensor, odd_lines, round_up
from voxelith.ir import Array
from voxelith.ops.activation import Activation
from voxelith.ops.conv import Conv
from voxelith.ops.window import Axis
from voxelith.shapes.dtypes import arithmetic


class ConvLowering:
    """Regrets are in cycles, with one entry for each axis of a tensor: the cost of that being the contiguous one."""

    def __init__(
        self, program: Program, op: Conv, activation: Activation | None, x: Tensor, w: Tensor, y: Tensor
    ) -> None:
        """x and y give only their shapes and dtypes."""
        self._program, self._rank, self._y = program, len(x.shape), _lift(y)
        self._copy, dtype = program.traffic(x, x), arithmetic(y.dtype)
        layer, self._extent = _describe(op, activation, _lift(x), w, self._y)
        weights = Frame({}, ()).array(w).astype(dtype, copy=False) if w.is_constant else None
        rounds = program.algorithm == op.algorithm == "auto" and may_round(layer, weights)
        self._choices = choose(program.target, dtype, layer, self._extent, rounds, w.is_constant)
        self._node_axes = {CHANNEL_AXIS: 1, WIDTH_AXIS: self._rank - 1}

    def regrets(self, after: Array) -> Array:
        """Those of the input, from those of the output."""
        totals = np.full(self._rank, self._copy + min(self._cycles(choice, after) for choice in self._choices))
        for choice in self._choices:
            axis = self._node_axes[choice.best.vector_axis]
            totals[axis] = min(totals[axis], self._cycles(choice, after))
        return np.asarray(totals - totals.min())

    def add_steps(self, inputs: Sequence[Tensor], after: Array, wanted: Tensor | None) -> Tensor:
        """Returns the tensor that holds the result, which is `wanted` if its layout suits the kernel."""
        program, x, parameters = self._program, _lift(inputs[0]), inputs[1:]
        choice = min(
            self._choices, key=lambda c: self._cycles(c, after) + self._copy * (not _suits(x, c.best.vector_axis))
        )
        axis = choice.best.vector_axis
        source = x if _suits(x, axis) else _working_tensor(x, axis)
        y = _lift(wanted) if wanted and _suits(_lift(wanted), axis) else _working_tensor(self._y, axis)
        add_copy(program, x, source)
        step = ConvStep(program, choice, self._extent, source, y, *parameters)
        touched = [source, y, *parameters]
        program.steps.append(
            Step(
                choice.best.describe(),
                touched,
                step.scratch_bytes,
                choice.cycles,
                step.run,
                choice.best.multiply_adds(self._extent),
            )
        )
        return y.transpose([0, 1, *range(7 - self._rank, 5)])

    def _cycles(self, choice: Choice, after: Array) -> float:
        return choice.cycles + float(after[self._node_axes[choice.best.vector_axis]])


def _lift(x: Tensor) -> Tensor:
    """As (n, c, z, y, x), with the spatial axes that a 1-D or 2-D tensor lacks."""
    missing = 5 - len(x.shape)
    return x.view([*x.shape[:2], *[1] * missing, *x.shape[2:]], [*x.strides[:2], *[0] * missing, *x.strides[2:]])


def _describe(op: Conv, activation: Activation | None, x: Tensor, w: Tensor, y: Tensor) -> tuple[Layer, Extent]:
    missing = 5 - len(w.shape)
    kernel = (1,) * missing + w.shape[2:]
    axes = [Axis()] * missing + [op.window.axis(index) for index in range(3 - missing)]
    stride = tuple(axis.stride for axis in axes)
    dilation = tuple(axis.dilation if size > 1 else 1 for axis, size in zip(axes, kernel, strict=True))
    before = tuple(axes[index].pads(x.shape[2 + index], kernel[index])[0] for index in range(3))
    layer = Layer(
        op.groups, w.shape[1], w.shape[0] // op.groups, kernel, stride, dilation, activation, x.dtype, y.dtype
    )
    return layer, Extent(x.shape[0], x.shape[2:], y.shape[2:], before)


def _suits(x: Tensor, vector_axis: int) -> bool:
    """A single channel is contiguous in any layout, but it is fast to walk only if its width is contiguous too."""
    return x.is_contiguous_along(vector_axis if x.shape[CHANNEL_AXIS] > 1 else WIDTH_AXIS)


def _working_tensor(like: Tensor, vector_axis: int) -> Tensor:
    """A tensor in the layout that suits a kernel best. All the channels of a row of voxels lie together in both."""
    channels, depth, height, width = like.shape[1:]
    line = CACHE_LINE // like.dtype.itemsize

    def spread(stride: int) -> int:
        return odd_lines(stride, like.dtype) if stride > 16 * line else stride

    if vector_axis == CHANNEL_AXIS:
        channel_stride, column_stride, row = 1, channels, width * channels
    else:
        channel_stride, column_stride = round_up(width, line) if width > 2 * line else width, 1
        row = spread(channels * channel_stride)
    plane = spread(height * row)
    return Tensor(like.shape, (depth * plane, channel_stride, plane, row, column_stride), like.dtype)

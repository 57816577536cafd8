"""A weight gradient as the sum of two, each over half of the planes."""

from dataclasses import replace
from typing import NamedTuple

from voxelith.ops.conv import WeightGradient
from voxelith.plan.tensor import Tensor


class GradientTerm(NamedTuple):
    op: WeightGradient
    x: Tensor
    dy: Tensor


def two_parts(op: WeightGradient, x: Tensor, dy: Tensor) -> list[GradientTerm]:
    """Split a weight gradient into two terms, or return an empty list if one of them would be empty.

    With an even dilation, even and odd planes never meet. Otherwise the terms are over slabs that share a halo.
    """
    axes = [op.window.axis(index) for index in range(len(op.kernel))]
    (before, _), *other_pads = op.window.pads(x.shape[2:], op.kernel)
    depth, planes, parts = axes[0], range(dy.shape[2]), []
    step = 2 if depth.stride == 1 and depth.dilation % 2 == 0 else 1
    middle = len(planes) // 2
    for outputs in (planes[::2], planes[1::2]) if step == 2 else (planes[:middle], planes[middle:]):
        first = outputs.start * depth.stride - before
        reach = range(first, first + (len(outputs) - 1) * step * depth.stride + depth.span(op.kernel[0]), step)
        inputs = reach[len(range(first, 0, step)) : len(range(first, x.shape[2], step))]
        if not outputs or not inputs:
            return []
        pads = (reach.index(inputs[0]), len(reach) - 1 - reach.index(inputs[-1]))
        dilations = (depth.dilation // step, *(axis.dilation for axis in axes[1:]))
        window = replace(op.window, dilation=dilations, padding=(pads, *other_pads))
        parts.append(GradientTerm(replace(op, window=window), x.along(2, inputs), dy.along(2, outputs)))
    return parts

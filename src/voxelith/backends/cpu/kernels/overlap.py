"""Overlapping sums, as copies and additions between views."""

from itertools import product

from voxelith.backends.common.placement import patches
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.kernels.sweep import Lines, Sweep
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.ops.columns import OverlapAdd
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import arithmetic
from voxelith.shapes.rounding import ceil_div


def add_overlapping(builder: PlanBuilder, op: OverlapAdd, x: Tensor, y: Tensor) -> None:
    """Add an overlap-add, with a launch for each run of taps within one stride, in which no two elements meet."""
    runs = []
    for index, kernel in enumerate(op.patches.kernel):
        axis = op.patches.window.axis(index)
        length = ceil_div(axis.stride, axis.dilation) if x.shape[index - len(op.size)] > 1 else kernel
        runs.append([range(kernel)[start : start + length] for start in range(0, kernel, length)])
    parts = [[*map(range, x.shape[:2]), *taps, *map(range, x.shape[2 + len(taps) :])] for taps in product(*runs)]
    total = (
        y if len(parts) == 1 or y.dtype == arithmetic(y.dtype) else Tensor.dense(y.shape, arithmetic(y.dtype), y.order)
    )
    if len(parts) > 1 or x.size < y.size:
        add_copy(builder, Tensor.of(0, total.dtype), total)
    places = patches(op.patches, total)
    add_copy(builder, x.slice(parts[0]), places.slice(parts[0]))
    for part in parts[1:]:
        Sweep(builder, {"y": places.slice(part), "x": x.slice(part)}, dtype=total.dtype).add("add", _add_to)
    add_copy(builder, total, y)


def _add_to(lines: Lines) -> None:
    for at in lines.elements():
        total = at.load("y")
        at.store("y", total + at.load("x").astype(total.dtype))

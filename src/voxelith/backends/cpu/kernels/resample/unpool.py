"""The gradient of max pooling.

With the channels last and the windows side by side, each cell asks its own window whether it was chosen. Otherwise a
task scans the windows that overlap its block, for those that chose a cell in it.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from voxelith.backends.cpu.builder import Builder
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.kernels.scatter import Scattering, scatter_arguments
from voxelith.backends.cpu.kernels.sweep import POSITION, Lines, Sweep
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import KernelCall, TensorArgument
from voxelith.ops.axis_maps import Sliding
from voxelith.ops.resample import Unpool
from voxelith.plan.tensor import Tensor, positions
from voxelith.shapes.dtypes import INT64, arithmetic

_BLOCK_ELEMENTS = 1 << 16
_LEAST_CHANNELS = 8


def keeps_layout(op: Unpool, values: Tensor) -> bool:
    """Tell whether the channels are last and fill vectors, and the windows are whole and lie side by side."""
    has_vectors = values.strides[1] == 1 and values.shape[1] >= _LEAST_CHANNELS
    return has_vectors and all(
        isinstance(m, Sliding) and not m.before and m.kernel == m.span == m.stride and m.outputs * m.kernel <= m.inputs
        for m in op.maps[2:]
    )


def _add_side_by_side(builder: PlanBuilder, op: Unpool, values: Tensor, indices: Tensor, y: Tensor) -> None:
    windows = [cast(Sliding, along).kernel for along in op.maps[2:]]

    def by_window(x: Tensor, is_pooled: bool) -> Tensor:
        """Return a view with two axes for each spatial one: the windows, and the cells of a window."""
        shape, strides = list(y.shape[:2]), list(x.strides[:2])
        for count, size, stride in zip(values.shape[2:], windows, x.strides[2:], strict=True):
            shape, strides = [*shape, count, size], [*strides, *((stride, 0) if is_pooled else (stride * size, stride))]
        return x.view(shape, strides)

    for axis, size in enumerate(windows, 2):  # No window has the cells that are left over.
        add_copy(builder, Tensor.of(0, y.dtype), y.along(axis, range(values.shape[axis] * size, y.shape[axis])))
    cells = {"y": y, POSITION: positions(y.shape, range(2, len(y.shape)))}
    tensors = {name: by_window(x, False) for name, x in cells.items()}
    tensors |= {"values": by_window(values, True), "indices": by_window(indices, True)}
    Sweep(builder, tensors, dtype=arithmetic(y.dtype)).add(Unpool.name, _keep_chosen)


def _keep_chosen(lines: Lines) -> None:
    for at in lines.elements():
        at.store("y", at.load("values").where(at.load("indices").equals(at.load(POSITION)), 0))


def add_unpool(builder: PlanBuilder, op: Unpool, values: Tensor, indices: Tensor, y: Tensor) -> None:
    """Add the launches of a max pooling's gradient. y must be in C order, unless the op `keeps_layout`."""
    if keeps_layout(op, values):
        return _add_side_by_side(builder, op, values, indices, y)
    tasks, block, arguments, sections = scatter_arguments(y, _BLOCK_ELEMENTS)
    readers = {}
    for axis, along in enumerate(filter(None, op.maps)):
        first = np.arange(0, along.inputs, block[axis])
        readers[f"readers {axis}"] = Tensor.of(np.stack(along.readers(first, first + block[axis] - 1), 1), INT64)
    schedule = Unpooling(builder.target, arithmetic(y.dtype), len(block), y.dtype)
    launch = KernelCall(schedule, tasks, {**arguments, **readers, "values": values, "indices": indices}, sections)
    builder.add(op.name, launch, builder.traffic(values, indices, y))


@dataclass(frozen=True)
class Unpooling(Scattering):
    def generate(self, k: Builder) -> None:
        values, indices = (
            TensorArgument.argument(k, n, 2 + self.axes, d) for n, d in (("values", self.stored), ("indices", INT64))
        )
        with self.each_block(k) as block:
            tables = [(k.pointer(f"readers {axis}"), 2 * number) for axis, number in enumerate(block.numbers)]
            firsts = [table[row] for table, row in tables]
            counts = [table[row + 1] - table[row] for table, row in tables]
            with k.loops(*counts[:-1]) as outer:
                for column, mask in k.vectors(counts[-1].max(0)):
                    at = [block.batch, block.channel, *(a + b for a, b in zip(firsts, [*outer, column], strict=True))]
                    for is_dense in k.cases(
                        (values.strides[-1] * indices.strides[-1]).equals(1) & (values.strides[-1] > 0)
                    ):
                        where, what = (
                            t.at(*at).load(mask, 1 if is_dense else t.strides[-1]) for t in (indices, values)
                        )
                        block.add(where, what, mask)

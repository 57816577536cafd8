"""The gradient of max pooling. A task scans the windows that overlap its block, for those that chose a cell in it."""

from dataclasses import dataclass

import numpy as np

from voxelith.backends.cpu.builder import Builder
from voxelith.backends.cpu.kernels.scatter import Scattering, scatter_arguments
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import KernelCall, TensorArgument
from voxelith.ops.resample import Unpool
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import INT64, arithmetic

_BLOCK_ELEMENTS = 1 << 16


def add_unpool(builder: PlanBuilder, op: Unpool, values: Tensor, indices: Tensor, y: Tensor) -> None:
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

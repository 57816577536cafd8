"""Tables of numbers that go with a convolution's channels: its bias, and the operands of its fused chains.

Kernels load whole vectors from a table, so each of its rows ends in a vector of zeros.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from voxelith.backends.cpu.builder import Builder
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import Arguments, KernelCall, Schedule, TensorArgument
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import DType


def channel_table(builder: PlanBuilder, operands: Sequence[Tensor], dtype: DType) -> Tensor:
    """Return a (samples or 1, operands, channels + lanes) table of operands that are (samples or 1, channels)."""
    samples, channels = max(x.shape[0] for x in operands), operands[0].shape[1]
    table = Tensor.dense((samples, len(operands), channels + builder.target.lanes(dtype)), dtype)
    if all(x.is_constant for x in operands):
        values = np.zeros(table.shape, dtype)
        for index, x in enumerate(operands):
            values[:, index, :channels] = x.within()
        return Tensor.of(values, dtype)
    for index, x in enumerate(operands):
        rows = {"x": x.broadcast((samples, channels)), "y": table.along(1, range(index, index + 1))}
        call = KernelCall(TableRows(builder.target, dtype, x.dtype), 1, {**rows, "sizes": (samples, channels)})
        builder.add("fill a table", call, builder.traffic(*rows.values()))
    return table


@dataclass(frozen=True)
class TableRows(Schedule):
    """Copies one operand into its row for each sample."""

    source: DType

    def generate(self, k: Builder) -> None:
        x, y = TensorArgument.argument(k, "x", 2, self.source, self.dtype), TensorArgument.argument(k, "y", 3)
        samples, channels = k.argument_list("sizes", 2)
        with k.tasks(), k.loop(samples) as sample:
            with k.loop(0, channels, k.lanes) as c:
                (y.at(sample) + c).store(x.at(sample, c).load(k.mask(0, channels - c), x.strides[1]))
            (y.at(sample) + channels).store(k.vector(0))


def table_arguments(tables: Mapping[str, Tensor], batch: int, samples: range) -> Arguments:
    """Return the arguments that `FusedChain.at` reads for some samples, from the table of each side."""
    arguments: dict[str, Tensor | tuple[int, ...]] = {}
    for side, table in tables.items():
        table = table.broadcast((batch, *table.shape[1:])).along(0, samples)
        arguments |= {f"{side} table": table, f"{side} strides": table.strides[:2]}
    return arguments

"""Turns the sums that a convolution's tasks recorded into the mean and the variance of each channel."""

from dataclasses import dataclass

from voxelith.backends.cpu.builder import Builder, Variable
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import Arguments, KernelCall, Schedule, TensorArgument
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, DType


def add_moments(builder: PlanBuilder, records: Tensor, voxels: int, mean: Tensor, variance: Tensor) -> None:
    """Add the launch that finishes the moments from each task's sum and sum of squares.

    `records` is (samples, groups, tasks, 2, filters).
    """
    samples, groups, tasks, _, filters = records.shape
    results = {"mean": mean, "variance": variance}
    views = {name: y.view(y.shape[:2], y.strides[:2]) for name, y in results.items()}
    arguments: Arguments = {"records": records, **views, "sizes": (groups, tasks, filters, voxels)}
    call = KernelCall(RecordTotals(builder.target, FLOAT64, mean.dtype), samples * groups, arguments)
    builder.add("finish the moments", call, builder.traffic(records))


@dataclass(frozen=True)
class RecordTotals(Schedule):
    """Adds the records in the order of their tasks, so the result does not depend on which thread ran which."""

    result: DType

    def generate(self, k: Builder) -> None:
        records = TensorArgument.argument(k, "records", 5)
        groups, tasks, filters, voxels = k.argument_list("sizes", 4)
        with k.tasks() as task, k.loop(0, filters, k.lanes) as f:
            (sample, group), exist = task.digits(groups), k.mask(0, filters - f)
            totals = [Variable(k.vector(0)) for _ in range(2)]
            with k.loop(tasks) as record:
                for power, total in enumerate(totals):
                    total.value += (records.at(sample, group, record, power) + f).load(exist)
            mean, square = (total.value / k.vector(voxels) for total in totals)
            variance = square - mean * mean
            for name, value in {"mean": mean, "variance": variance.where(~(variance < 0), 0)}.items():
                y = TensorArgument.argument(k, name, 2, self.result)
                y.at(sample, group * filters + f).store(value, exist, y.strides[1])

"""Turns the sums that a convolution's tasks recorded into the mean and the variance of each channel.

Records are (samples, groups, parts, 2, filters): each part's sum and sum of squares. Those of a slab's tasks are added
up, and then those of the slabs. They are added in order, so the result does not depend on which thread ran which.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from voxelith.backends.cpu.builder import Builder, Condition, Int, Variable, Vector
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import Arguments, KernelCall, Schedule, TensorArgument
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, STORED_HALF, DType

# Rounding to 16 bits moves a value by about 2e-4 of its size, and a norm magnifies that by the channel's mean over its
# deviation, which includes the norm's eps. In trained networks that ratio is seldom over 5.
_MOST_HALF_MEAN = 32


def add_record_sums(builder: PlanBuilder, records: Tensor, sums: Tensor) -> None:
    """Add the launch that adds up the records' parts into one."""
    _add(builder, "add up the moments", RecordSums(builder.target, FLOAT64), records, {"sums": sums})


def add_moments(builder: PlanBuilder, records: Tensor, y: Tensor, mean: Tensor, variance: Tensor, eps: float) -> None:
    """Add the launch that finishes the moments of y."""
    views = {name: x.view(x.shape[:2], x.strides[:2]) for name, x in {"mean": mean, "variance": variance}.items()}
    schedule = Moments(builder.target, FLOAT64, mean.dtype, y.dtype == STORED_HALF)
    _add(
        builder, "finish the moments", schedule, records, {**views, "voxels": math.prod(y.shape[2:]), "eps": float(eps)}
    )


def _add(builder: PlanBuilder, description: str, schedule: Schedule, records: Tensor, arguments: Arguments) -> None:
    samples, groups, parts, _, filters = records.shape
    call = KernelCall(schedule, samples * groups, {"records": records, "sizes": (groups, parts, filters)})
    builder.add(description, call.bind(arguments), builder.traffic(records))


@contextmanager
def _totals(k: Builder) -> Iterator[tuple[Int, Int, Int, Condition, list[Vector]]]:
    """Emit loops over vectors of filters. Yield the sample, group and first filter, their mask, and their sums."""
    records = TensorArgument.argument(k, "records", 5)
    groups, parts, filters = k.argument_list("sizes", 3)
    with k.tasks() as task, k.loop(0, filters, k.lanes) as f:
        (sample, group), exist = task.digits(groups), k.mask(0, filters - f)
        totals = [Variable(k.vector(0)) for _ in range(2)]
        with k.loop(parts) as part:
            for power, total in enumerate(totals):
                total.value += (records.at(sample, group, part, power) + f).load(exist)
        yield sample, group, f, exist, [total.value for total in totals]


@dataclass(frozen=True)
class RecordSums(Schedule):
    def generate(self, k: Builder) -> None:
        with _totals(k) as (sample, group, f, exist, totals):
            for power, total in enumerate(totals):
                (TensorArgument.argument(k, "sums", 5).at(sample, group, 0, power) + f).store(total, exist)


@dataclass(frozen=True)
class Moments(Schedule):
    result: DType
    is_of_half: bool

    def generate(self, k: Builder) -> None:
        with _totals(k) as (sample, group, f, exist, totals):
            mean, square = (total / k.vector(k.argument("voxels")) for total in totals)
            variance = square - mean * mean
            for name, value in {"mean": mean, "variance": variance.where(~(variance < 0), 0)}.items():
                y = TensorArgument.argument(k, name, 2, self.result)
                y.at(sample, group * k.argument_list("sizes", 3)[2] + f).store(value, exist, y.strides[1])
            if self.is_of_half:
                with k.when((mean * mean > (variance + k.number("eps", FLOAT64)) * _MOST_HALF_MEAN**2).any()):
                    k.note_stored(k.vector(math.inf))

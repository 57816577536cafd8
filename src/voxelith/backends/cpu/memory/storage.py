"""Half precision: which tensors are stored in 16 bits, and the check that their values suit those.

Kernels record the largest magnitude that they store. If it is not finite in float16, or so small that the tensor's
values have lost digits, the plan gives up at once, and whoever ran it runs an exact plan instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from voxelith.backends.cpu.builder import Builder
from voxelith.backends.cpu.kernels.simple_producers import CopyProducer
from voxelith.backends.cpu.memory.work import Work, with_tensors
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import KernelCall, Schedule
from voxelith.errors import HalfRangeError
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32, INT32, STORED_HALF

_LEAST_ELEMENTS = 1 << 16  # A smaller tensor stays in a core's own cache as it is.
# The peaks that suit float16. Below the first, values of a sixteenth of the peak are subnormal.
_PEAKS = 2.0**-10, 65504.0


def in_half_precision(work: Work) -> Work:
    """Return the work with the large float32 tensors that convolutions write or read stored in 16 bits.

    Only a tensor that is on its way to convolutions is between layers. One that goes on to a result, or to a norm that
    takes its own statistics, keeps all its digits. So does a copy of an argument.
    """

    @cache
    def feeds_convolutions(owner: Tensor) -> bool:
        readers = (pending.producer for pending, x in work.users[owner] if x is not pending.producer.result)
        return owner not in work.pinned and all(x.is_convolution or feeds_convolutions(x.result.owner) for x in readers)

    halves = {}
    for owner, users in reversed(work.users.items()):  # Later tensors go first, which keeps the recursion shallow.
        producers = [pending.producer for pending, _ in users]
        copied = (each.sources[0].owner for each in producers if isinstance(each, CopyProducer))
        is_between = feeds_convolutions(owner) and work.callers.isdisjoint(copied) and not owner.is_constant
        is_large = owner.size >= _LEAST_ELEMENTS and all(x.dtype == FLOAT32 for _, x in users)
        if is_between and is_large and any(each.is_convolution for each in producers):
            halves[owner] = replace(owner, dtype=STORED_HALF)
    return work.changed(lambda pending: with_tensors(pending, lambda x: _stored(x, halves)))


def _stored(x: Tensor, halves: Mapping[Tensor, Tensor]) -> Tensor:
    if (half := halves.get(x.owner)) is None:
        return x
    return half.view(x.shape, x.strides, x.offset) if x.base else half


def add_range_check(builder: PlanBuilder, peak: Tensor) -> None:
    """Add the launches that give up if the recorded peak of a tensor does not suit float16."""
    flag = builder.new_flag()
    builder.add(
        "check the range", KernelCall(RangeCheck(builder.target, FLOAT32), 1, {"recorded": peak, "flag": flag}), 0
    )
    with builder.guarded(flag, is_raised=True):
        builder.add_python("give up half precision", _give_up, {})


def _give_up() -> None:
    raise HalfRangeError("The network's values are too large, too small or too alike for half precision.")


@dataclass(frozen=True)
class RangeCheck(Schedule):
    def generate(self, k: Builder) -> None:
        least, most = map(int, np.array(_PEAKS, FLOAT32).view(INT32))
        with k.tasks():
            peak = k.pointer("recorded")[0]
            k.pointer("flag")[0] = ((peak > 0) & ~(peak - least).within(most - least + 1)).as_int()

"""Runs one kernel on NumPy arrays, without a plan."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from voxelith.backends.cpu import jit
from voxelith.backends.cpu.schedule import KernelCall, compile_schedule
from voxelith.plan.tensor import CACHE_LINE
from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import round_up
from voxelith.system.addresses import address
from voxelith.system.cores import allowed_cpus
from voxelith.system.thread_pool import in_parallel

TASK_ELEMENTS = 1 << 14
_WAKING_CYCLES = 500_000  # A thread that Python has to wake pays for itself in a call with so much work for it.


def call_kernel(call: KernelCall, arrays: Mapping[str, Array], cycles: float, threads: int) -> None:
    """Run a call that takes about so many cycles. Each array brings its strides, in elements, as a tensor would."""
    for name, array in arrays.items():
        call.bind({name: address(array), f"{name}.strides": [stride // array.itemsize for stride in array.strides]})
    parameters, code = compile_schedule(call.schedule)
    kernel: Any = jit.load(code, call.schedule.target)
    numbers: list[Any] = [call.arguments[name] for name in parameters]
    table = (ctypes.c_int64 * len(numbers))(*numbers)
    next_task = ctypes.c_int64()

    def work(_: int) -> None:
        scratch = np.empty(call.scratch_bytes + CACHE_LINE, np.uint8)
        kernel(table, round_up(address(scratch), CACHE_LINE), ctypes.byref(next_task))

    if (useful := min(threads, call.tasks, int(cycles / _WAKING_CYCLES))) > 1:
        in_parallel(work, min(useful, len(allowed_cpus())))
    else:
        work(0)


def with_dense_rows(array: Array) -> Array:
    """Return the array, or else a copy, such that kernels can load vectors along its last axis."""
    is_plain = array.dtype.isnative and array.flags.aligned and not any(n % array.itemsize for n in array.strides)
    if is_plain and (array.strides[-1] == array.itemsize or array.shape[-1] == 1):
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")

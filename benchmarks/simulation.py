"""How well a network's plan would keep many cores busy, simulated from the measured time of each of its tasks.

Every task of the plan for so many threads is timed alone, on one core. The simulated threads then take the tasks in
order, as the driver's do, and meet at a barrier after each launch. Caches and memory bandwidth are not simulated.
"""

import ctypes
import heapq
import time

import numpy as np

import voxelith as vx
from voxelith.backends.cpu import jit
from voxelith.backends.cpu.driver.linking import threads_that_pay
from voxelith.plan.data import Address, Plan, Role
from voxelith.system.memory import fresh_bytes

BARRIER_SECONDS = 10e-6  # an assumption, and several times what spinning threads take on one socket
_ROUNDS = 3


def simulate(graph: vx.Graph, x: np.ndarray, threads: int) -> tuple[float, float]:
    """Return the seconds of all tasks together, and those from the start of the run to its end."""
    plan, work, elapsed = vx.compile(graph, threads=threads)._function.runner([x]).plan, 0.0, 0.0
    launches = (launch for launch in plan.launches if not launch.is_repair)
    for launch, tasks in zip(launches, task_seconds(plan, x), strict=True):
        busy_until = [0.0] * threads_that_pay(launch, threads)
        for seconds in tasks:
            heapq.heapreplace(busy_until, busy_until[0] + seconds)
        work, elapsed = work + tasks.sum(), elapsed + max(busy_until) + BARRIER_SECONDS
    return work, elapsed


def task_seconds(plan: Plan, x: np.ndarray) -> list[np.ndarray]:
    """Return for each launch the least time of each task, over a few runs of the plan."""
    regions, scratch = list(map(fresh_bytes, plan.region_bytes)), fresh_bytes(plan.scratch_bytes)
    flag, counter = np.zeros(1, np.int64), np.zeros(64, np.int64)

    def address(argument: Address) -> int:
        buffer = plan.buffers[argument.buffer]
        if buffer.role in (Role.RESULT, Role.TEMPORARY):
            return regions[buffer.region].ctypes.data + buffer.offset + argument.offset
        array = buffer.tensor.within() if buffer.role == Role.CONSTANT else flag if buffer.role == Role.FLAG else x
        return array.ctypes.data + argument.offset

    def timed(launch) -> list[float]:
        names, code = plan.kernels[launch.kernel].code.get()
        values = (launch.arguments[name] for name in names)
        words = (ctypes.c_int64 * len(names))(*(address(n) if isinstance(n, Address) else n for n in values))
        kernel, pointers = jit.load(code, jit.host_target()), (scratch.ctypes.data, counter.ctypes.data)
        times, last = [], names.index("tasks")
        for task in range(launch.tasks):  # A kernel takes tasks from the counter until it reaches `tasks`.
            counter[0], words[last], start = task, task + 1, time.perf_counter()
            kernel(ctypes.addressof(words), *pointers)
            times.append(time.perf_counter() - start)
        return times

    runs = [[timed(launch) for launch in plan.launches if not launch.is_repair] for _ in range(_ROUNDS)]
    return [np.min(times, axis=0) for times in zip(*runs, strict=True)]

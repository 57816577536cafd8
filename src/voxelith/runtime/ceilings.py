"""The most that this machine can compute and copy, measured with kernels that do nothing else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from voxelith.backends.cpu.builder import Builder, Variable
from voxelith.backends.cpu.driver.linking import WAKING_CYCLES, Timings
from voxelith.backends.cpu.jit import host_target
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import KernelCall, Schedule
from voxelith.plan.allocation import ResultRegions
from voxelith.plan.tensor import Tensor
from voxelith.runtime.cpu_runner import CpuRunner
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array
from voxelith.system.memory import fresh_bytes

_CHAINS = 12  # enough to hide the latency of every FMA unit
_STEPS = 1 << 21
_PIECE = 1 << 18  # elements
_PIECES = 512
_AHEAD = 512
_DTYPE = np.dtype(np.float32)


@dataclass(frozen=True)
class _Fmas(Schedule):
    def generate(self, k: Builder) -> None:
        with k.tasks():
            factor = k.pointer("x").load()
            chains = [Variable(factor + index) for index in range(_CHAINS)]
            with k.loop(_STEPS):
                for chain in chains:
                    chain.value = factor.fma(factor, chain.value)
            for chain in chains:
                k.pointer("y").store(chain.value + k.pointer("y").load())


@dataclass(frozen=True)
class _Copy(Schedule):
    streams: bool  # past the caches, which on some CPUs is the slower way

    def generate(self, k: Builder) -> None:
        with k.tasks() as task, k.loop(task * _PIECE, (task + 1) * _PIECE, k.lanes) as index:
            x, y = k.pointer("x") + index, k.pointer("y") + index
            (x + _AHEAD).prefetch(1)
            if self.streams:
                y.stream(x.load())
            else:
                (y + _AHEAD).prefetch(1)
                y.store(x.load())


def _timer(call: KernelCall, arrays: Mapping[Tensor, Array], threads: int) -> Callable[[], float]:
    """Return a function that runs one launch on all the threads, and gives its seconds."""
    builder = PlanBuilder(call.schedule.target, threads, "direct", {})
    builder.add("ceiling", call, cycles=WAKING_CYCLES * threads)
    runner, pool = CpuRunner(builder.finish(list(arrays), [], ResultRegions.NOTHING), builder.target), MemoryPool()

    def seconds() -> float:
        timings: Timings = []
        runner.start(list(arrays.values()), pool, timings=timings)
        return timings[0][1]

    return seconds


class Copier:
    """Copies half a gigabyte in the faster of two ways. Calling it gives the bytes read plus written a second."""

    def __init__(self, threads: int) -> None:
        x, y = (Tensor.dense([_PIECES * _PIECE], _DTYPE) for _ in range(2))
        arrays = {tensor: tensor.over(fresh_bytes(tensor.nbytes)) for tensor in (x, y)}
        arrays[x][:] = 1
        calls = (
            KernelCall(_Copy(host_target(), _DTYPE, streams), _PIECES, {"x": x, "y": y}) for streams in (False, True)
        )
        ways = [_timer(call, arrays, threads) for call in calls]
        self._seconds, self._bytes = min(ways, key=lambda way: min(way() for _ in range(5))), 2 * x.nbytes

    def __call__(self) -> float:
        return self._bytes / self._seconds()


def ceilings(threads: int, tries: int = 5) -> tuple[float, float]:
    """Return the floating-point operations a second, and the bytes read plus written a second."""
    copier, schedule = Copier(threads), _Fmas(host_target(), _DTYPE)
    x, y = (Tensor.dense([schedule.lanes], _DTYPE) for _ in range(2))
    fmas = KernelCall(schedule, 8 * threads, {"x": x, "y": y})
    seconds = _timer(fmas, {tensor: np.ones(tensor.shape, _DTYPE) for tensor in (x, y)}, threads)
    operations = 2 * fmas.tasks * _STEPS * _CHAINS * schedule.lanes
    return operations / min(seconds() for _ in range(tries)), max(copier() for _ in range(tries))

"""The most that this machine can compute and copy, measured with kernels that do nothing else."""

import time
from dataclasses import dataclass

import numpy as np

from voxelith.backends.cpu import Frame, Tensor, host_target
from voxelith.backends.cpu.builder import Builder, Variable
from voxelith.backends.cpu.schedule import KernelCall, Schedule
from voxelith.runtime.memory import MemoryBlock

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


class Copier:
    """Copies half a gigabyte in the faster of two ways. Calling it gives the bytes read plus written a second."""

    def __init__(self, threads: int) -> None:
        self._x, self._y = (MemoryBlock(_PIECES * _PIECE * _DTYPE.itemsize).bytes.view(_DTYPE) for _ in range(2))
        self._x[:] = 1
        self.arguments = {"x": Tensor.like(self._x, constant=True), "y": Tensor.like(self._y, constant=True)}
        self._threads = threads
        ways = [KernelCall(_Copy(host_target(), _DTYPE, streams), _PIECES, self.arguments) for streams in (False, True)]
        self._launch = min(ways, key=lambda launch: min(self.seconds(launch) for _ in range(5)))

    def __call__(self) -> float:
        return 2 * self._x.nbytes / self.seconds(self._launch)

    def seconds(self, launch: KernelCall) -> float:
        start = time.perf_counter()
        launch.run(Frame({}, [self._x] * self._threads))
        return time.perf_counter() - start


def ceilings(threads: int, tries: int = 5) -> tuple[float, float]:
    """Floating-point operations a second, and bytes read plus written a second."""
    copier, schedule = Copier(threads), _Fmas(host_target(), _DTYPE)
    fmas = KernelCall(schedule, 8 * threads, copier.arguments)
    operations = 2 * fmas.tasks * _STEPS * _CHAINS * schedule.lanes
    return operations / min(copier.seconds(fmas) for _ in range(tries)), max(copier() for _ in range(tries))

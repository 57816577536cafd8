"""The most that this machine can compute and copy, measured with kernels that do nothing else."""

import time
from dataclasses import dataclass

import numpy as np

from voxelith.cpu import Frame, Tensor, host_target
from voxelith.cpu.builder import Builder, Variable
from voxelith.cpu.kernel import Launch, Schedule
from voxelith.runtime.memory import Block

_CHAINS = 12  # enough to hide the latency of every FMA unit
_TRIES = 20
_STEPS = 1 << 21
_PIECE = 1 << 18  # elements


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
    def generate(self, k: Builder) -> None:
        with k.tasks() as task, k.loop(task * _PIECE, (task + 1) * _PIECE, k.lanes) as index:
            (k.pointer("y") + index).stream((k.pointer("x") + index).load())


def ceilings(threads: int) -> tuple[float, float]:
    """Floating-point operations a second, and bytes read plus written a second."""
    target, dtype, pieces = host_target(), np.dtype(np.float32), 512
    x, y = (Block(pieces * _PIECE * dtype.itemsize).bytes.view(dtype) for _ in range(2))
    x[:] = 1
    arguments = {"x": Tensor.like(x, constant=True), "y": Tensor.like(y, constant=True)}

    def seconds(launch: Launch) -> float:
        start = time.perf_counter()
        launch.run(Frame({}, [x] * threads))
        return time.perf_counter() - start

    fmas, copy = Launch(_Fmas(target, dtype), 8 * threads, arguments), Launch(_Copy(target, dtype), pieces, arguments)
    operations = 2 * fmas.tasks * _STEPS * _CHAINS * target.lanes(dtype)
    return operations / min(seconds(fmas) for _ in range(_TRIES)), 2 * x.nbytes / min(
        seconds(copy) for _ in range(_TRIES)
    )

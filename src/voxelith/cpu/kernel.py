"""A schedule says what code to generate; a launch is one call of that code, on all threads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from voxelith.cpu import jit
from voxelith.cpu.builder import Builder, Index, Int, Pointer
from voxelith.cpu.targets import CACHE_LINE, Target
from voxelith.cpu.tensor import Tensor, round_up
from voxelith.cpu.threads import in_parallel
from voxelith.ir import Array

Arguments: TypeAlias = Mapping[str, int | Sequence[int] | Tensor]


@dataclass(frozen=True)
class Schedule(ABC):
    """All that a kernel is specialised on. Spatial sizes are never part of it: they arrive with each launch."""

    target: Target
    dtype: np.dtype[Any]

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @abstractmethod
    def generate(self, k: Builder) -> None: ...

    def build(self) -> Builder:
        k = Builder(self.target, self.dtype)
        self.generate(k)
        return k


@dataclass(frozen=True)
class View:
    """A tensor argument, inside a kernel."""

    pointer: Pointer
    strides: Sequence[Int]

    @staticmethod
    def argument(k: Builder, name: str, rank: int) -> View:
        return View(k.pointer(name), k.argument_list(f"{name}.strides", rank))

    def offset(self, *indices: Index) -> Int:
        """Indices left off the end are zero."""
        products = (stride * index for stride, index in zip(self.strides, indices, strict=False))
        return sum(products, self.pointer.k.index(0))

    def at(self, *indices: Index) -> Pointer:
        return self.pointer + self.offset(*indices)


def section(k: Builder, name: str) -> Pointer:
    """The part of this thread's scratch memory that the launch reserved under `name`."""
    return k.scratch + k.argument(f"scratch.{name}")


@dataclass(frozen=True)
class Frame:
    """What one run adds to a plan: an array for each tensor, and a row of scratch bytes for each thread."""

    arrays: Mapping[Tensor, Array]
    scratch: Sequence[Array]

    def array(self, tensor: Tensor) -> Array:
        if tensor.base:
            return as_strided(self.array(tensor.base), tensor.shape, tensor.byte_strides)
        return self.arrays[tensor] if tensor.data is None else tensor.data


class Launch:
    """`sections` reserves scratch memory by name, in elements. The kernel is compiled by `prepare` or on first use."""

    def __init__(self, schedule: Schedule, tasks: int, arguments: Arguments, sections: Mapping[str, int] = {}) -> None:
        self.schedule, self.tasks = schedule, tasks
        self.tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        self._numbers = {"tasks": tasks}
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                name, value = f"{name}.strides", value.strides
            if isinstance(value, int):
                self._numbers[name] = value
            else:
                self._numbers |= {f"{name}[{index}]": number for index, number in enumerate(value)}
        self.scratch_bytes = 0
        for name, elements in sections.items():
            self._numbers[f"scratch.{name}"] = self.scratch_bytes // schedule.dtype.itemsize
            self.scratch_bytes += round_up(elements * schedule.dtype.itemsize, CACHE_LINE)
        self._kernel: _Kernel | None = None

    def prepare(self) -> _Kernel:
        self._kernel = self._kernel or _compile(self.schedule)
        return self._kernel

    def run(self, frame: Frame, **extra: Array | int) -> None:
        """`extra` holds the arguments that were not known when the launch was planned."""
        kernel = self.prepare()
        values = self._numbers | {name: frame.array(tensor.owner) for name, tensor in self.tensors.items()} | extra
        numbers = (values[name] for name in kernel.parameters)
        arguments = np.array([n if isinstance(n, int) else n.ctypes.data for n in numbers], np.int64)
        next_task = np.zeros(2 * CACHE_LINE // 8, np.int64)[CACHE_LINE // 8 :]  # on a line of its own

        # A second interrupt can leave a helper running, so the closure holds on to all that the kernel touches.
        def work(thread: int, _alive: object = values) -> None:
            kernel.function(arguments.ctypes.data, frame.scratch[thread].ctypes.data, next_task.ctypes.data)

        in_parallel(work, min(len(frame.scratch), self.tasks))


@dataclass(frozen=True)
class _Kernel:
    function: Callable[[int, int, int], None]
    parameters: tuple[str, ...]


@lru_cache(maxsize=512)
def _compile(schedule: Schedule) -> _Kernel:
    k = schedule.build()
    return _Kernel(jit.load(k.module(), schedule.target), tuple(k.arguments))

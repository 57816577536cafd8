"""A schedule says what code to generate, and a kernel call gives that code its tasks and arguments."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from voxelith.backends.cpu import jit
from voxelith.backends.cpu.builder import Builder, Index, Int, Pointer
from voxelith.backends.cpu.targets import Target
from voxelith.plan.data import ObjectCode
from voxelith.plan.keys import spelled
from voxelith.plan.tensor import CACHE_LINE, Tensor
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, DType
from voxelith.shapes.rounding import round_up

Arguments: TypeAlias = Mapping[str, int | float | Sequence[int] | Tensor]


@dataclass(frozen=True)
class Schedule(ABC):
    """All that a kernel is specialised on. Spatial sizes are never part of it: they arrive with each launch."""

    target: Target
    dtype: DType

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @abstractmethod
    def generate(self, k: Builder) -> None: ...

    def build(self) -> Builder:
        k = Builder(self.target, self.dtype)
        self.generate(k)
        k.record_peak()
        return k


def lane_dtype(*dtypes: DType) -> DType:
    """Return the float that is as wide as a lane which computes on these dtypes."""
    return FLOAT64 if any(dtype.itemsize == 8 for dtype in dtypes) else FLOAT32


@dataclass(frozen=True)
class TensorArgument:
    """A tensor argument, inside a kernel."""

    pointer: Pointer
    strides: Sequence[Int]

    @staticmethod
    def argument(
        k: Builder, name: str, rank: int, stored: DType | None = None, loaded: DType | None = None
    ) -> TensorArgument:
        return TensorArgument(k.pointer(name, stored, loaded), k.argument_list(f"{name}.strides", rank))

    def offset(self, *indices: Index) -> Int:
        """Indices left off the end are zero."""
        return dot(self.strides, indices)

    def at(self, *indices: Index) -> Pointer:
        return self.pointer + self.offset(*indices)


def dot(strides: Sequence[Int], indices: Sequence[Index]) -> Int:
    return sum((stride * index for stride, index in zip(strides, indices, strict=False)), strides[0].k.index(0))


def section(k: Builder, name: str, dtype: DType | None = None) -> Pointer:
    """Return the part of this thread's scratch memory that the launch reserved under `name`."""
    return (k.scratch + k.argument(f"scratch.{name}")).to(dtype)


class KernelCall:
    """A schedule with its number of tasks and its arguments. `sections` reserves scratch memory by name, in elements.

    A kernel reads only integers and addresses. So a list becomes `name[0]`, `name[1]` and so on, a float becomes its
    bits, and a tensor brings its strides along as the list `name.strides`.
    """

    def __init__(self, schedule: Schedule, tasks: int, arguments: Arguments, sections: Mapping[str, int] = {}) -> None:
        self.schedule, self.tasks = schedule, tasks
        self.arguments: dict[str, int | Tensor] = {"tasks": tasks}
        self.scratch_bytes = 0
        for name, elements in sections.items():
            self.arguments[f"scratch.{name}"] = self.scratch_bytes // schedule.dtype.itemsize
            self.scratch_bytes += round_up(elements * schedule.dtype.itemsize, CACHE_LINE)
        self.bind(arguments)

    def bind(self, arguments: Arguments) -> KernelCall:
        """Add more arguments, and return this call."""
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                self.arguments[name] = value
                name, value = f"{name}.strides", value.strides
            if isinstance(value, int):
                self.arguments[name] = value
            elif isinstance(value, float):
                (self.arguments[name],) = struct.unpack("q", struct.pack("d", value))
            else:
                self.arguments |= {f"{name}[{index}]": number for index, number in enumerate(value)}
        return self


@lru_cache(maxsize=1024)
def compile_schedule(schedule: Schedule) -> ObjectCode:
    return jit.cached_code(repr(spelled(schedule)), schedule.target, schedule.build)

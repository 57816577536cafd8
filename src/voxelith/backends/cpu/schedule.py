"""A schedule says what code to generate; a launch is one call of that code, on all threads."""

from __future__ import annotations

import ctypes
import json
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from voxelith.backends.cpu import jit
from voxelith.backends.cpu.builder import Builder, Index, Int, Pointer
from voxelith.backends.cpu.targets import Target
from voxelith.plan.tensor import CACHE_LINE, Tensor
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, Array, DType
from voxelith.shapes.rounding import round_up
from voxelith.system import disk_cache as cache
from voxelith.system.thread_pool import in_parallel, run_uninterrupted

Arguments: TypeAlias = Mapping[str, int | float | Sequence[int] | Tensor]

_LINE_SLOTS = CACHE_LINE // 8
_PAST_ALL_TASKS = 1 << 62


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
        return k


def lane_dtype(*dtypes: DType) -> DType:
    """The float that is as wide as a lane which computes on these."""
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
    """The part of this thread's scratch memory that the launch reserved under `name`."""
    return (k.scratch + k.argument(f"scratch.{name}")).to(dtype)


class Frame(NamedTuple):
    """What one run adds to a plan: an array for each tensor, and a row of scratch bytes for each thread."""

    arrays: Mapping[Tensor, Array]
    scratch: Sequence[Array]
    is_long: bool = False  # The step must give way to a signal.

    def array(self, tensor: Tensor) -> Array:
        return tensor.within(self.arrays.get(tensor.owner))


_pointer_at, _DATA_FIELD = ctypes.c_int64.from_address, object.__basicsize__


def address(array: Array) -> int:
    """NumPy's C interface puts it right after an object's header. `.ctypes.data` is slower than a small kernel."""
    return _pointer_at(id(array) + _DATA_FIELD).value


class KernelCall:
    """`sections` reserves scratch memory by name, in elements. The kernel is compiled by `prepare` or on first use."""

    def __init__(self, schedule: Schedule, tasks: int, arguments: Arguments, sections: Mapping[str, int] = {}) -> None:
        self.schedule, self.tasks = schedule, tasks
        self.tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        self._numbers = {"tasks": tasks}
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                name, value = f"{name}.strides", value.strides
            if isinstance(value, int | float):
                self._numbers[name] = (
                    value if isinstance(value, int) else struct.unpack("q", struct.pack("d", value))[0]
                )
            else:
                self._numbers |= {f"{name}[{index}]": number for index, number in enumerate(value)}
        self.scratch_bytes = 0
        for name, elements in sections.items():
            self._numbers[f"scratch.{name}"] = self.scratch_bytes // schedule.dtype.itemsize
            self.scratch_bytes += round_up(elements * schedule.dtype.itemsize, CACHE_LINE)

    def prepare(self) -> _Call:
        return self._call

    @cached_property
    def _call(self) -> _Call:
        function, parameters = _compile(self.schedule)
        # The task counter comes last, on a cache line of its own.
        template = (ctypes.c_int64 * (len(parameters) + 2 * _LINE_SLOTS))()
        places, later = [], []
        for slot, name in enumerate(parameters):
            if name in self._numbers:
                template[slot] = self._numbers[name]
            elif (tensor := self.tensors.get(name)) is None:
                later.append((slot, name))
            elif (data := tensor.owner.data) is None:
                places.append((slot, tensor.owner, tensor.offset * tensor.dtype.itemsize))
            else:
                template[slot] = address(data) + tensor.offset * tensor.dtype.itemsize
        return _Call(function, type(template).from_buffer_copy, template, places, later, 8 * len(template) - CACHE_LINE)

    def run(self, frame: Frame, **extra: Array | int) -> None:
        """`extra` holds the arguments that were not known when the launch was planned."""
        function, copy, template, places, later, counter = self._call
        arguments, (arrays, scratch, is_long) = copy(template), frame
        for slot, owner, offset in places:
            arguments[slot] = _pointer_at(id(arrays[owner]) + _DATA_FIELD).value + offset
        for slot, name in later:
            value = extra[name]
            arguments[slot] = value if isinstance(value, int) else address(value)
        first = ctypes.addressof(arguments)
        if (len(scratch) == 1 or self.tasks == 1) and not is_long:
            return function(first, address(scratch[0]) if self.scratch_bytes else 0, first + counter)

        # An interrupt can leave a helper running, so the closure holds on to all that the kernel touches.
        def work(thread: int, _alive: object = (self, arguments, arrays, extra)) -> None:
            function(first, address(scratch[thread]), first + counter)

        def stop() -> None:
            arguments[counter // 8] = _PAST_ALL_TASKS

        in_parallel(work, max(min(len(scratch), self.tasks), 1), stop if is_long else None)


class _Call(NamedTuple):
    function: Callable[[int, int, int], None]
    copy: Callable[[Any], Any]
    template: Any  # the arguments that never change
    places: list[tuple[int, Tensor, int]]  # for each other tensor: its slot, its owner and its offset in bytes
    later: list[tuple[int, str]]
    counter: int


@lru_cache(maxsize=1024)
def _compile(schedule: Schedule) -> tuple[Callable[[int, int, int], None], tuple[str, ...]]:
    key = repr((cache.SOURCE_DIGEST, jit.settings(schedule.target), _spelled(schedule)))

    def generate() -> bytes:
        k = schedule.build()
        entry = json.dumps(list(k.arguments)).encode() + b"\n" + jit.object_code(k.module(), schedule.target)
        cache.write(key, entry)
        return entry

    entry = cache.read(key) or run_uninterrupted(generate)  # After an interrupt, the cache still gets it.
    names, code = entry.split(b"\n", 1)
    return jit.load(code, schedule.target), tuple(json.loads(names))


def _spelled(value: Any) -> object:
    """All that tells a schedule from another. Its repr would leave out some fields."""
    if is_dataclass(value):
        parts = (_spelled(getattr(value, field.name)) for field in fields(value) if field.compare)
        return type(value).__module__, type(value).__qualname__, *parts
    if isinstance(value, tuple):
        return type(value).__qualname__, *map(_spelled, value)
    if isinstance(value, int | float | str | np.dtype | np.generic | None):
        return repr(value)
    if isinstance(value, FunctionType) and "<" not in value.__qualname__:  # No lambda, and no closure.
        return value.__module__, value.__qualname__
    raise TypeError(f"a schedule cannot hold {type(value).__name__}, which has no spelling for the kernel cache")

"""How a kernel finds the inputs of one output along one axis: by a formula, or in a table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from voxelith.backends.cpu.builder import Builder, Index, Int, Vector
from voxelith.backends.cpu.schedule import Arguments
from voxelith.ops.axis_maps import AxisMap, Sliding, Transposed
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import INT64, DType

# An input's index, and its weight unless that is 1.
Tap: TypeAlias = tuple[Int, Vector | None]


@dataclass(frozen=True)
class Taps:
    """The taps along an axis that stays as it is. `name` is the prefix of their kernel arguments."""

    name: str

    @contextmanager
    def loop(self, k: Builder, output: Int) -> Iterator[Tap]:
        yield output, None

    def divisor(self, k: Builder, output: Int) -> Index:
        return 1


@dataclass(frozen=True)
class SlidingTaps(Taps):
    stride: int
    dilation: int
    divisors_differ: bool

    def start(self, k: Builder, output: Int) -> Int:
        return output * self.stride - k.argument(f"{self.name} before")

    def within(self, k: Builder, output: Int, low: Index, high: Index) -> tuple[Int, Int]:
        """Return the start and stop of an output's taps that fall between two bounds."""
        start, kernel = self.start(k, output), k.argument(f"{self.name} kernel")
        first, stop = ((bound - start).max(0).ceil_div(self.dilation).min(kernel) for bound in (low, high))
        return first, stop

    @contextmanager
    def loop(self, k: Builder, output: Int) -> Iterator[Tap]:
        with k.loop(*self.within(k, output, 0, k.argument(f"{self.name} inputs"))) as tap:
            yield self.start(k, output) + tap * self.dilation, None

    def divisor(self, k: Builder, output: Int) -> Index:
        if not self.divisors_differ:
            return 1
        first, stop = self.within(k, output, *k.argument_list(f"{self.name} counted", 2))
        return (stop - first).max(1)


@dataclass(frozen=True)
class AdjointTaps(Taps):
    """The taps of a sliding map's adjoint, which are the windows that hold a cell."""

    windows: SlidingTaps
    dtype: DType

    @contextmanager
    def loop(self, k: Builder, output: Int) -> Iterator[Tap]:
        windows, cell = self.windows, output + k.argument(f"{self.name} before")
        first = (cell - (k.argument(f"{self.name} kernel") - 1) * windows.dilation).max(0).ceil_div(windows.stride)
        with (
            k.loop(first, (cell // windows.stride + 1).min(k.argument(f"{self.name} outputs"))) as window,
            k.when(((cell - window * windows.stride) % windows.dilation).equals(0)),
        ):
            yield window, 1 / k.vector(windows.divisor(k, window), self.dtype) if windows.divisors_differ else None


@dataclass(frozen=True)
class TableTaps(Taps):
    weights: DType | None

    @contextmanager
    def loop(self, k: Builder, output: Int) -> Iterator[Tap]:
        starts = k.pointer(f"{self.name} starts")
        with k.loop(starts[output], starts[output + 1]) as entry:
            weight = None if self.weights is None else (k.pointer(f"{self.name} weights", self.weights) + entry).splat()
            yield k.pointer(f"{self.name} sources")[entry], weight


def as_windows(along: AxisMap | None) -> Sliding | None:
    """Return the sliding map that this map is, or is the adjoint of, or else None."""
    original = along.original if isinstance(along, Transposed) else along
    return original if isinstance(original, Sliding) else None


def taps_of(name: str, along: AxisMap | None, dtype: DType) -> tuple[Taps, Arguments, int]:
    """Return a map's taps, their kernel arguments, and a divisor that they leave to the caller."""
    if along is None:
        return Taps(name), {}, 1
    if not (windows := as_windows(along)):
        targets, sources, weights = along.entries()
        tables = {
            f"{name} starts": Tensor.of(np.searchsorted(targets, np.arange(along.outputs + 1)), INT64),
            f"{name} sources": Tensor.of(sources, INT64),
        }
        if weights is None:
            return TableTaps(name, None), tables, 1
        return TableTaps(name, dtype), tables | {f"{name} weights": Tensor.of(weights, dtype)}, 1
    taps = SlidingTaps(name, windows.stride, windows.dilation, not windows.counts_alike)
    numbers = {f"{name} {field}": value for field, value in vars(windows).items() if value is not None}
    divisor = windows.kernel if windows.counted and windows.counts_alike else 1
    return taps if windows is along else AdjointTaps(name, taps, dtype), numbers, divisor

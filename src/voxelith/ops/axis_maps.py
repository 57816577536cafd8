"""Sparse matrices that say which inputs along one axis make each output: pooling, resizing, padding and adjoints."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import ceil_div


class Entries(NamedTuple):
    """The entries of an axis map's matrix, sorted by target. If `weights` is None, they are all 1."""

    targets: Array
    sources: Array
    weights: Array | None = None


@dataclass(frozen=True)
class AxisMap(ABC):
    inputs: int
    outputs: int

    @abstractmethod
    def entries(self) -> Entries: ...

    @property
    def most_terms(self) -> int:
        """An upper bound on the number of entries that one output has."""
        return int(np.bincount(self.entries().targets).max(initial=1))

    @property
    def selects(self) -> bool:
        """Whether each output is a copy of one input."""
        return False

    @property
    def interpolates(self) -> bool:
        """Whether each output is a copy of one input, or lies between two, whose weights add up to 1."""
        return self.selects

    def readers(self, first: Array, last: Array) -> tuple[Array, Array]:
        """Return the starts and stops of ranges that hold all the outputs which read an input in `first` to `last`."""
        return np.zeros_like(first), np.full_like(last, self.outputs)

    def sources(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Return the starts and stops of the ranges of inputs that these ranges of outputs read."""
        targets, sources, _ = _entries(self)
        ends = zip(*(np.searchsorted(targets, at).flat for at in (starts, stops)), strict=True)
        found = [(sources[a:b].min(initial=self.inputs), sources[a:b].max(initial=-1) + 1) for a, b in ends]
        first, stop = np.reshape(np.transpose(found), (2, *starts.shape))
        return first, stop

    def part(self, inputs: range, outputs: range) -> AxisMap:
        """Return the map restricted to a range of outputs, and to a range of inputs that holds all that they read."""
        if (len(inputs), len(outputs)) == (self.inputs, self.outputs):
            return self
        targets, sources, weights = _entries(self)
        some = slice(*np.searchsorted(targets, [outputs.start, outputs.stop]))
        lists = targets[some] - outputs.start, sources[some] - inputs.start, None if weights is None else weights[some]
        table: Any = (None if column is None else tuple(column.tolist()) for column in lists)
        return Listed(len(inputs), len(outputs), self.selects, self.interpolates, *table)

    def transposed(self) -> AxisMap:
        return Transposed(self.outputs, self.inputs, self)


@lru_cache(maxsize=64)
def _entries(along: AxisMap) -> Entries:
    return along.entries()


@dataclass(frozen=True)
class Listed(AxisMap):
    copies: bool
    is_interpolation: bool
    targets: tuple[int, ...]
    origins: tuple[int, ...]
    weights: tuple[float, ...] | None

    @property
    def selects(self) -> bool:
        return self.copies

    @property
    def interpolates(self) -> bool:
        return self.is_interpolation

    def entries(self) -> Entries:
        weights = None if self.weights is None else np.array(self.weights, float)
        return Entries(np.array(self.targets, np.int64), np.array(self.origins, np.int64), weights)


@dataclass(frozen=True)
class Transposed(AxisMap):
    original: AxisMap

    @property
    def most_terms(self) -> int:
        if isinstance(windows := self.original, Sliding):
            return min(
                ceil_div(windows.kernel * math.gcd(windows.stride, windows.dilation), windows.stride), self.inputs
            )
        return super().most_terms

    def entries(self) -> Entries:
        targets, sources, weights = self.original.entries()
        order = np.argsort(sources, kind="stable")
        return Entries(sources[order], targets[order], None if weights is None else weights[order])

    def transposed(self) -> AxisMap:
        return self.original


@dataclass(frozen=True)
class Sliding(AxisMap):
    """A sliding window, in which tap t of output o reads input o * stride + t * dilation - before.

    An average divides by the number of its taps that lie in the range `counted`.
    """

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    counted: tuple[int, int] | None = None

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def most_terms(self) -> int:
        return min(self.kernel, self.inputs)

    @property
    def counts_alike(self) -> bool:
        """Whether every window has the same divisor."""
        end = (self.outputs - 1) * self.stride + self.span - self.before
        return self.counted is None or (self.counted[0] <= -self.before and end <= self.counted[1])

    @property
    def takes_all(self) -> bool:
        """Whether there is a single window, which covers exactly the inputs."""
        return self.outputs == 1 and not self.before and self.kernel == self.span == self.inputs

    def sources(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        return starts * self.stride - self.before, (stops - 1) * self.stride - self.before + self.span

    def part(self, inputs: range, outputs: range) -> AxisMap:
        before = self.before + inputs.start - outputs.start * self.stride
        if not 0 <= before < self.span:
            return super().part(inputs, outputs)
        end = (len(outputs) - 1) * self.stride + self.span - before
        if counted := self.counted:  # It is cut to what the windows reach, so that inner parts are equal.
            counted = max(counted[0] - inputs.start, -before), min(counted[1] - inputs.start, end)
        return replace(self, inputs=len(inputs), outputs=len(outputs), before=before, counted=counted)

    def entries(self) -> Entries:
        starts = np.arange(self.outputs) * self.stride - self.before

        def taps_within(low: int, high: int) -> tuple[Array, Array]:
            first, stop = (np.clip(-((starts - bound) // self.dilation), 0, self.kernel) for bound in (low, high))
            return first, stop - first

        first, counts = taps_within(0, self.inputs)
        targets, taps = _runs(first, counts)
        weights = None if self.counted is None else 1 / taps_within(*self.counted)[1][targets]
        return Entries(targets, starts[targets] + taps * self.dilation, weights)

    def readers(self, first: Array, last: Array) -> tuple[Array, Array]:
        earliest = (first + self.before - self.span) // self.stride + 1
        return np.maximum(earliest, 0), np.minimum((last + self.before) // self.stride + 1, self.outputs)


@dataclass(frozen=True)
class Bins(AxisMap):
    """Adaptive bins: output o reads from floor(o * inputs / outputs) up to ceil((o + 1) * inputs / outputs)."""

    average: bool = False

    def edges(self) -> tuple[Array, Array]:
        ends = np.arange(self.outputs + 1) * self.inputs
        return ends[:-1] // self.outputs, -(-ends[1:] // self.outputs)

    def entries(self) -> Entries:
        starts, stops = self.edges()
        targets, sources = _runs(starts, stops - starts)
        return Entries(targets, sources, 1 / (stops - starts)[targets] if self.average else None)

    def readers(self, first: Array, last: Array) -> tuple[Array, Array]:
        starts, stops = self.edges()
        return np.searchsorted(stops, first, "right"), np.searchsorted(starts, last, "right")


def _runs(firsts: Array, counts: Array) -> tuple[Array, Array]:
    """Return each index i repeated `counts[i]` times and, beside those, the numbers from `firsts[i]` on."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) + (firsts - (np.cumsum(counts) - counts))[indices]


ROUNDINGS: Mapping[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)


@dataclass(frozen=True)
class Interpolation(AxisMap):
    """Linear interpolation or, with a `rounding`, nearest-neighbour. The default scale is outputs / inputs."""

    coordinates: str
    rounding: str | None = None
    scale: float | None = None

    @property
    def selects(self) -> bool:
        return self.rounding is not None

    @property
    def interpolates(self) -> bool:
        return True

    def positions(self) -> Any:
        # Each formula divides whole numbers once, so a position on a cell or halfway between two comes out exact.
        o = np.arange(self.outputs, dtype=float)
        inputs, outputs = (self.inputs, self.outputs) if self.scale is None else _as_ratio(self.scale)
        match self.coordinates:
            case "asymmetric":
                return o * inputs / outputs
            case "align_corners":
                return o * (self.inputs - 1) / max(self.outputs - 1, 1)
            case "tf_half_pixel_for_nn":
                return (o + 0.5) * inputs / outputs
            case "pytorch_half_pixel" if self.outputs == 1:
                return o
            case "half_pixel_symmetric":
                return ((o - (self.outputs - 1) / 2) * inputs + (self.inputs - 1) / 2 * outputs) / outputs
        return ((o + 0.5) * inputs - outputs / 2) / outputs

    def cells(self) -> tuple[Array, Array]:
        """Return the first and the last cell that each output reads, as if the axis had no ends."""
        first, last = (ROUNDINGS[self.rounding or end](self.positions()).astype(np.int64) for end in ("floor", "ceil"))
        return first, last

    def entries(self) -> Entries:
        targets, positions = np.arange(self.outputs), np.clip(self.positions(), 0, self.inputs - 1)
        if self.rounding:
            return Entries(targets, ROUNDINGS[self.rounding](positions).astype(np.int64))
        below, fraction = positions.astype(np.int64), positions % 1
        weights = np.stack([1 - fraction, fraction], 1).ravel()
        used = weights > 0  # An infinite neighbour times a weight of 0 would be NaN.
        return Entries(targets.repeat(2)[used], np.stack([below, below + 1], 1).ravel()[used], weights[used])


CUBIC_COEFFICIENT = -0.75  # PyTorch's, and ONNX's default


def cubic_weight(distance: Array, a: float) -> Any:
    """Return Keys' cubic convolution kernel, whose slope at 1 is a, at distances from 0 to 2."""
    inner = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    return np.where(distance <= 1, inner, a * (distance - 1) * (distance - 2) ** 2)


def cubic_slope(distance: Array, a: float) -> Any:
    """Return the derivative of `cubic_weight` by the distance."""
    inner = (3 * (a + 2) * distance - 2 * (a + 3)) * distance
    return np.where(distance <= 1, inner, a * (distance - 2) * (3 * distance - 4))


@dataclass(frozen=True)
class CubicInterpolation(Interpolation):
    """Cubic convolution over the four nearest cells.

    A cell beyond an end has that end's value. With `excludes_outside` it is left out, and the other weights are scaled
    to add up to 1.
    """

    coefficient: float = CUBIC_COEFFICIENT
    excludes_outside: bool = False

    @property
    def interpolates(self) -> bool:
        return False  # It reads more than two inputs, and may overshoot them.

    def cells(self) -> tuple[Array, Array]:
        first, last = super().cells()
        outer = (first < last) & (self.coefficient != 0)
        return first - outer, last + outer

    def entries(self) -> Entries:
        positions = self.positions()[:, None]
        cells = np.floor(positions).astype(np.int64) + np.arange(-1, 3)
        weights, sources = cubic_weight(np.abs(positions - cells), self.coefficient), np.clip(cells, 0, self.inputs - 1)
        if self.excludes_outside:
            weights = weights * (sources == cells)
            weights /= weights.sum(1, keepdims=True)
        for tap in range(3):  # Taps that fall on the same cell at an end become one.
            repeats = sources[:, tap] == sources[:, tap + 1]
            weights[repeats, tap + 1] += weights[repeats, tap]
            weights[repeats, tap] = 0
        used = weights != 0
        return Entries(np.nonzero(used)[0], sources[used], weights[used])


def _as_ratio(scale: float) -> tuple[float, float]:
    """Return a scale as (inputs, outputs). A scale of 1.1 means 11 / 10, which the float only comes near."""
    fraction = Fraction(scale).limit_denominator(10**6)
    return (fraction.denominator, fraction.numerator) if float(fraction) == scale else (1, scale)


@dataclass(frozen=True)
class Border(AxisMap):
    """Padding with the input's own elements, in one of NumPy's modes."""

    before: int
    mode: str

    @property
    def selects(self) -> bool:
        return True

    def entries(self) -> Entries:
        pads = self.before, self.outputs - self.inputs - self.before
        return Entries(np.arange(self.outputs), np.pad(np.arange(self.inputs), pads, self.mode))  # type: ignore[call-overload]

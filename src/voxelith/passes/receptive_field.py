"""Finds how much of an input one cell of an output depends on. Every type must be known.

Intervals are carried from the output back to the inputs. After upsampling, neighbouring cells see different intervals,
so one is kept for each cell of one period.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from voxelith.ir import Graph, Node, Reach, Value, pointwise_except
from voxelith.ops.norm import Norm
from voxelith.shapes.dtypes import Array

_LONGEST_PERIOD, _LONGEST_STRIDE = 1 << 16, 1 << 24


@dataclass(frozen=True)
class Field:
    """The receptive field along one axis of an input, for cells along the output's `axis` away from the borders.

    No cell of the output depends on a stretch of more than `size` inputs, and that of cell 0 begins at `offset`. Cell
    o depends on nothing outside floor(o × stride) - halo[0] to floor(o × stride) + halo[1].
    """

    axis: int
    size: int
    stride: Fraction
    offset: int
    halo: tuple[int, int]


class Placement(NamedTuple):
    """Cell o along the output's `axis` lies at start + o × step among an input's cells.

    That is the middle of its receptive field, on average over the `period` after which the fields repeat.
    """

    axis: int
    start: Fraction
    step: Fraction
    period: int = 1


@dataclass(frozen=True, eq=False)
class _Intervals:
    axis: int
    stride: Fraction
    first: Array
    last: Array

    def over(self, period: int) -> tuple[Array, Array]:
        own = len(self.first)
        shifts = np.arange(period // own)[:, None] * int(own * self.stride)
        return (self.first + shifts).ravel(), (self.last + shifts).ravel()

    def through(self, reach: Reach) -> _Intervals | None:
        if (reach.first, reach.last, reach.step, reach.divisor) == (0, 0, 1, 1):
            return self
        stride = self.stride * reach.step / reach.divisor
        period = math.lcm(len(self.first), stride.denominator)
        if period > _LONGEST_PERIOD or max(math.ceil(stride), abs(reach.first), abs(reach.last)) > _LONGEST_STRIDE:
            return None
        first, last = (cells * reach.step for cells in self.over(period))
        return _Intervals(
            self.axis, stride, (first + reach.first) // reach.divisor, (last + reach.last) // reach.divisor
        )

    def joined(self, other: _Intervals | None) -> _Intervals | None:
        if other is None or (self.axis, self.stride) != (other.axis, other.stride):
            return None
        if (period := math.lcm(len(self.first), len(other.first))) > _LONGEST_PERIOD:
            return None
        (first, last), (other_first, other_last) = self.over(period), other.over(period)
        return _Intervals(self.axis, self.stride, np.minimum(first, other_first), np.maximum(last, other_last))

    def field(self) -> Field:
        line = np.arange(len(self.first)) * self.stride.numerator // self.stride.denominator
        halo = int((line - self.first).max()), int((self.last - line).max())
        return Field(self.axis, int((self.last - self.first).max()) + 1, self.stride, int(self.first[0]), halo)

    def placement(self) -> Placement:
        period = len(self.first)
        middle = Fraction(int((self.first + self.last).sum()), 2 * period)
        return Placement(self.axis, middle - self.stride * Fraction(period - 1, 2), self.stride, period)


def _through(after: list[_Intervals | None], reach: Reach | None) -> _Intervals | None:
    return along.through(reach) if reach and (along := after[reach.axis]) else None


def receptive_fields(graph: Graph, output: Value, statistics: bool = True) -> dict[Value, tuple[Field | None, ...]]:
    """Return a field for each axis of each input that the output reads, or None if a cell may depend on all of it.

    Without `statistics`, a norm counts as if its mean and variance were given.
    """
    seen = _trace(graph, output, statistics, keeps_local=False)
    return {x: tuple(along.field() if along else None for along in seen[x]) for x in graph.inputs if x in seen}


def placements(graph: Graph, output: Value, x: Value) -> list[Placement | None]:
    """Return where the output's cells lie along each axis of an input, or None where no path says so.

    Paths that take in a whole axis, as a norm's statistics or a squeeze-and-excitation block do, move nothing.
    """
    seen = _trace(graph, output, statistics=False, keeps_local=True)
    return [along.placement() if along else None for along in seen.get(x, [None] * len(x.shape))]


def _trace(graph: Graph, output: Value, statistics: bool, keeps_local: bool) -> dict[Value, list[_Intervals | None]]:
    def join(a: _Intervals | None, b: _Intervals | None) -> _Intervals | None:
        return (a and a.joined(b)) or ((b or a) if keeps_local else None)

    cell = np.zeros(1, np.int64)
    seen: dict[Value, list[_Intervals | None]] = {
        output: [_Intervals(axis, Fraction(1), cell, cell) for axis in range(len(output.shape))]
    }

    def carry(node: Node, y: Value) -> None:
        is_local = not statistics and isinstance(node.op, Norm)
        footprints = [pointwise_except(node)] if is_local else node.op.footprints(node)
        for index, x in enumerate(node.inputs):
            if (footprint := footprints[index] if index < len(footprints) else {}) is None:
                continue
            reaches = footprint if len(y.shape) == len(node.outputs[0].shape) else {}
            if keeps_local:  # One cell that stands for a whole axis has no place on it.
                reaches = {axis: r for axis, r in reaches.items() if x.shape[axis] > 1 or y.shape[r.axis] == 1}
            new = [_through(seen[y], reaches.get(axis)) for axis in range(len(x.shape))]
            seen[x] = list(map(join, new, seen[x])) if x in seen else new

    for node in reversed(graph.nodes):
        for y in filter(seen.__contains__, node.outputs):
            carry(node, y)
    return seen

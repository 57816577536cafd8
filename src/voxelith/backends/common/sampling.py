"""The formulas of `grid_sample`: from a grid's coordinates to the cells that each sample reads, and their weights.

Every cell that they name is inside the input, whatever the coordinates are, so a kernel cannot read out of bounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add, and_, mul, or_
from typing import Any, Generic

from voxelith.backends.common.expressions import X
from voxelith.backends.common.functions import floor, rint
from voxelith.backends.common.interpolation import exact_on_constants
from voxelith.ops.axis_maps import CUBIC_COEFFICIENT
from voxelith.ops.grid_sample import FARTHEST_COORDINATE, GridSample
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, DType

_LONGEST_NARROW_AXIS = 1 << 20  # Along a longer axis, float32 would leave a position too few bits for its fraction.


def coordinate_dtype(x: Tensor, grid: Tensor) -> DType:
    """Return the float in which positions in x are computed. x may be the input or its gradient."""
    return FLOAT64 if FLOAT64 in (x.dtype, grid.dtype) or max(x.shape[2:]) > _LONGEST_NARROW_AXIS else FLOAT32


def farthest_index(x: Tensor) -> int:
    """Return a bound on the integers that sampling x computes: offsets, and positions that are not yet clamped."""
    return max(x.size, x.nbytes // x.dtype.itemsize, FARTHEST_COORDINATE * max(x.shape[2:]))


@dataclass(frozen=True)
class Corner(Generic[X]):
    """One cell that each sample reads. Where `counts` does not hold, it stands for a zero and must not be touched."""

    offset: X
    counts: Any
    weight: X


class _Axis(Generic[X]):
    """The taps of the samples along one axis: one for the nearest cell, two for linear weights and four for cubic."""

    def __init__(self, op: GridSample, coordinate: X, size: X, dtype: DType) -> None:
        self._op, self._size = op, size
        position, scale = self._position(coordinate, size.astype(coordinate.dtype))
        whole = rint(position) if op.mode == "nearest" else floor(position)
        self._fraction, self.scale = (position - whole).astype(dtype), scale.astype(dtype)
        steps, self.weights, self._slopes = _filter(op.mode, self._fraction)
        cells = [whole.astype(size.dtype) + step for step in steps]
        self._own = steps.index(0)
        self.inside = [(cell >= 0) & (cell < size) for cell in cells]
        self.cells = list(map(self._padded, cells))

    def _position(self, coordinate: X, size: X) -> tuple[X, X]:
        """Return the position in cells, and its derivative by the coordinate. The rounding is that of PyTorch."""
        op = self._op
        scale = (size - 1 if op.align_corners else size) * 0.5
        if op.padding_mode == "reflection":  # Mirrors at -1 and 1 make a period of 4. Each step here is exact.
            coordinate -= rint(coordinate * 0.25) * 4
            is_mirrored = coordinate.abs() > 1
            coordinate = (coordinate.full(2).with_sign_of(coordinate) - coordinate).where(is_mirrored, coordinate)
            slope = (-scale).where(is_mirrored, scale)
        else:
            coordinate, slope = coordinate.at_least(-FARTHEST_COORDINATE).at_most(FARTHEST_COORDINATE), scale
        position = (coordinate + 1) * scale if op.align_corners else (coordinate + 1).fma(scale, -0.5)
        if op.padding_mode == "zeros" or op.mode == "bicubic":
            return position, slope
        return position.at_least(0).at_most(size - 1), slope.where((position > 0) & (position < size - 1), 0)

    def _padded(self, cell: X) -> X:
        """Return the cell inside the input that stands for this one."""
        last = self._size - 1
        if self._op.padding_mode == "reflection" and self._op.mode == "bicubic":
            repeats = int(not self._op.align_corners)  # A mirror on a cell's edge shows that cell again.
            cell = (-repeats - cell).where(cell < 0, (last * 2 + repeats - cell).where(cell > last, cell))
        return cell.at_least(0).at_most(last)

    def mean(self, values: Sequence[X]) -> X:
        """Return the weighted mean of the taps' values. A sample on a cell ignores the others, even if infinite."""
        if len(values) == 1:
            return values[0]
        total = exact_on_constants(_dot(values, self.weights), values)
        return values[self._own].where(self._fraction.equals(0), total)

    def slope(self, values: Sequence[X]) -> X:
        """Return the derivative of `mean` by the position."""
        own = values[self._own]  # The slopes add up to 0, so taking this off changes nothing but spares rounding.
        others = [index for index in range(len(values)) if index != self._own]
        return _dot([values[index] - own for index in others], [self._slopes[index] for index in others])


def _filter(mode: str, t: X) -> tuple[list[int], list[X], list[X]]:
    """Return the taps' steps from the cell at distance t below the position, their weights, and those's slopes."""
    one, u, a = t.full(1), 1 - t, CUBIC_COEFFICIENT
    if mode == "nearest":
        return [0], [one], [t.full(0)]
    if mode == "bilinear":
        return [0, 1], [u, t], [-one, one]
    # These are `cubic_weight` and `cubic_slope` at the distances 1 + t, t, u and 1 + u.
    inner = [(d * (a + 2) - (a + 3)).fma(d * d, 1) for d in (t, u)]
    inner_slopes = [(d * (3 * (a + 2)) - 2 * (a + 3)) * d for d in (t, u)]
    weights = [t * u * u * a, *inner, u * t * t * a]
    return [-1, 0, 1, 2], weights, [(u - t * 2) * u * a, inner_slopes[0], -inner_slopes[1], (u * 2 - t) * t * a]


def _dot(values: Sequence[X], weights: Sequence[X]) -> X:
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = value.fma(weight, total)
    return total


class Samples(Generic[X]):
    """Many samples of a grid, inside a kernel.

    `coordinates` are in the grid's order, and the input's spatial `sizes` and `strides`, which are integers, in the
    tensor's. `dtype` is the float of the weights.
    """

    def __init__(
        self, op: GridSample, coordinates: Sequence[X], sizes: Sequence[X], strides: Sequence[X], dtype: DType
    ) -> None:
        lost = (~(c.abs() < math.inf) if op.padding_mode == "reflection" else c.is_nan() for c in coordinates)
        self.is_found = ~reduce(or_, lost)
        found = (coordinate.where(self.is_found, 0) for coordinate in reversed(coordinates))
        self._axes = [_Axis(op, coordinate, size, dtype) for coordinate, size in zip(found, sizes, strict=True)]
        sides = (
            [
                Corner(cell * stride, inside if op.padding_mode == "zeros" else self.is_found, weight)
                for cell, inside, weight in zip(axis.cells, axis.inside, axis.weights, strict=True)
            ]
            for axis, stride in zip(self._axes, strides, strict=True)
        )
        self.corners = [
            Corner(
                reduce(add, (side.offset for side in parts)),
                reduce(and_, (side.counts for side in parts), self.is_found),
                reduce(mul, (side.weight for side in parts)),
            )
            for parts in product(*sides)
        ]

    def interpolate(self, values: Sequence[X]) -> X:
        """Return the samples of one channel, given its value at each corner."""
        y = self._contract(values, None)
        return y.where(self.is_found, math.nan if y.is_float else 0)

    def slopes(self, values: Sequence[X]) -> list[X]:
        """Return the derivatives of `interpolate` by the positions, in the grid's order."""
        return [self._contract(values, axis) for axis in reversed(self._axes)]

    def by_coordinates(self, slopes: Sequence[X]) -> list[X]:
        """Turn derivatives by the positions into those by the grid's coordinates."""
        pairs = zip(slopes, reversed(self._axes), strict=True)
        return [
            (slope * axis.scale).where(~axis.scale.equals(0), 0).where(self.is_found, math.nan) for slope, axis in pairs
        ]

    def _contract(self, values: Sequence[X], differentiated: _Axis[X] | None) -> X:
        """Combine the corners' values along one axis after another, the last first."""
        for axis in reversed(self._axes):
            combine, count = axis.slope if axis is differentiated else axis.mean, len(axis.cells)
            values = [combine(values[first : first + count]) for first in range(0, len(values), count)]
        return values[0]

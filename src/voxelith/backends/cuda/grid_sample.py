"""`grid_sample` and its gradients. A program takes a box of samples, whose cells and weights serve all the channels.

The input's gradient must scatter, and a sum of floats would depend on the order in which the programs arrive. So it is
summed in integers, whose atomic operations give the same in any order. One pass finds the exponent of each cell's
largest term, a second adds the terms in units that follow from that exponent, and a third converts the sums to floats.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from voxelith.backends.common.expressions import register_dtype
from voxelith.backends.common.functions import rint
from voxelith.backends.common.sampling import Samples, coordinate_dtype, farthest_index
from voxelith.backends.cuda.boxes import Boxes, Place
from voxelith.backends.cuda.elementwise import add_copy
from voxelith.backends.cuda.kernel import KernelBuilder, Variables
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.tiles import GpuTile, Index, Mask, every
from voxelith.ops.grid_sample import GridGradient, GridSample, GridSpread
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, INT32, INT64, DType, arithmetic
from voxelith.shapes.rounding import ceil_div

_SAMPLES, _CELLS = 256, 1024  # of one program
_INFINITE = 2047  # float64's exponent field for infinity. NaN is recorded as one more.
_LEAST_EXPONENT = 64  # Smaller ones count as this, so that a unit is never denormal.
_GUARD_BITS = 6  # A term keeps at least so many more bits than the dtype has for the cell's largest.


class _SampleBox:
    """A kernel in which each program has a box of one batch entry's samples of x."""

    def __init__(self, name: str, op: GridSample, x: Tensor, grid: Tensor, dtype: DType, *others: Tensor) -> None:
        self.k = k = KernelBuilder(name, [x, grid, *others], [farthest_index(x)])
        self._x, self._boxes = x, Boxes.over(Tensor.dense(grid.shape[:-1], dtype), _SAMPLES, most={0: 1})
        self._at, self.tile, axes = self._boxes.own(k), self._boxes.tile, range(2, len(x.shape))
        self.inside, floats = self._at.inside(), coordinate_dtype(x, grid)
        places = (self.in_grid(grid, axis) for axis in range(len(axes)))
        coordinates = [k.load(grid, place, self.inside).astype(floats).broadcast(self.tile) for place in places]
        sizes, strides = [k.number(x.shape[axis]) for axis in axes], [k.index(k.stride(x, axis)) for axis in axes]
        self.samples = Samples(op, coordinates, sizes, strides, dtype if dtype.kind == "f" else floats)

    def in_grid(self, grid: Tensor, coordinate: int) -> Index:
        return self._at.moved({len(grid.shape) - 1: coordinate}).offset(grid)

    def in_result(self, y: Tensor, channel: Index) -> Index:
        return self.k.offset(y, [(1, channel), *((axis + (axis > 0), i) for axis, i in self._at.indices.items())])

    def corners(self, channel: Index) -> Iterator[tuple[GpuTile, Mask | None, GpuTile]]:
        """Yield each corner's offset in x, the mask of the samples that read it, and its weight."""
        start = self.k.offset(self._x, [(0, self._at.indices[0]), (1, channel)])
        for corner in self.samples.corners:
            yield corner.offset + start, every(corner.counts, self.inside), corner.weight

    def values(self, channel: Index, dtype: DType) -> list[GpuTile]:
        return [self.k.load(self._x, offset, mask).astype(dtype) for offset, mask, _ in self.corners(channel)]

    def launch(self, builder: PlanBuilder) -> None:
        builder.add(self.k, self._boxes.count(), self._boxes.warps())


def add_grid_sample(builder: PlanBuilder, op: GridSample, x: Tensor, grid: Tensor, y: Tensor) -> None:
    dtype = register_dtype(y.dtype)
    box = _SampleBox(op.name, op, x, grid, dtype, y)
    for channel in box.k.each(x.shape[1]):
        box.k.store(y, box.in_result(y, channel), box.samples.interpolate(box.values(channel, dtype)), box.inside)
    box.launch(builder)


def add_grid_gradient(
    builder: PlanBuilder, op: GridGradient, dy: Tensor, x: Tensor, grid: Tensor, dgrid: Tensor
) -> None:
    dtype = arithmetic(dy.dtype)
    box = _SampleBox(op.name, op.forward, x, grid, dtype, dy, dgrid)
    k = box.k
    totals = Variables([k.vector(0, dtype)] * grid.shape[-1], box.tile)
    for channel in k.each(x.shape[1]):
        factor = k.load(dy, box.in_result(dy, channel), box.inside)
        slopes = box.samples.slopes(box.values(channel, dtype))
        totals.values = [slope.fma(factor, total) for slope, total in zip(slopes, totals.values, strict=True)]
    for axis, gradient in enumerate(box.samples.by_coordinates(totals.values)):
        k.store(dgrid, box.in_grid(dgrid, axis), gradient, box.inside)
    box.launch(builder)


@dataclass(frozen=True)
class _FixedPointSums:
    """A sum of floats for each cell, held in integers.

    `exponents` has the exponent of the cell's largest term. A term is cut into `digits` of so many `bits`, the first
    of which can just hold that largest one, and each digit has a sum of its own. Where a term is infinite, the first
    sum records instead which signs the infinite terms have.
    """

    exponents: Tensor
    digits: list[Tensor]
    bits: int

    @staticmethod
    def like(dx: Tensor, most_terms: int) -> _FixedPointSums:
        bits = 62 - most_terms.bit_length()  # No sum can then overflow.
        count = ceil_div(np.finfo(arithmetic(dx.dtype)).nmant + _GUARD_BITS, bits)
        return _FixedPointSums(
            Tensor.dense(dx.shape, INT32), [Tensor.dense(dx.shape, INT64) for _ in range(count)], bits
        )

    def note(self, k: KernelBuilder, cell: GpuTile, term: GpuTile, mask: Mask | None) -> None:
        exponent = (term.abs().bits() >> 52).to(INT32).where(~term.is_nan(), _INFINITE + 1)
        k.update(self.exponents, cell, "max", exponent, mask)

    def add(self, k: KernelBuilder, cell: GpuTile, term: GpuTile, mask: Mask | None) -> None:
        exponent = k.load(self.exponents, cell, mask)
        is_finite = exponent < _INFINITE
        sign = k.vector(1, INT64).where(term > 0, 2)
        k.update(self.digits[0], cell, "or", sign, every(mask, term.abs().equals(math.inf)))
        rest = term.where(is_finite, 0) / self._first_unit(k, exponent)
        for total in self.digits:
            digit = rint(rest)
            k.update(total, cell, "add", digit.to(INT64), every(mask, is_finite))
            rest = (rest - digit) * k.scalar(2.0**self.bits, FLOAT64)

    def read(self, at: Place) -> GpuTile:
        k, exponent, totals = at.k, at.load(self.exponents), list(map(at.load, self.digits))
        value = k.vector(0, FLOAT64)
        for total in reversed(totals):
            value = value.fma(k.scalar(2.0**-self.bits, FLOAT64), total.to(FLOAT64))
        infinity = k.vector(math.inf, FLOAT64)
        infinite = infinity.where(totals[0].equals(1), -infinity).where(
            (totals[0] < 3) & exponent.equals(_INFINITE), math.nan
        )
        return (value * self._first_unit(k, exponent)).where(exponent < _INFINITE, infinite)

    def _first_unit(self, k: KernelBuilder, exponent: GpuTile) -> GpuTile:
        field = exponent.at_least(_LEAST_EXPONENT).to(INT64) + k.scalar(1 - self.bits, INT64)
        return (field << 52).bits(FLOAT64)


def add_grid_spread(builder: PlanBuilder, op: GridSpread, dy: Tensor, grid: Tensor, dx: Tensor) -> None:
    dtype, most_corners = arithmetic(dx.dtype), 16
    sums = _FixedPointSums.like(dx, most_corners * math.prod(grid.shape[1:-1]))
    for total in (sums.exponents, *sums.digits):
        add_copy(builder, Tensor.of(0, total.dtype), total)
    for name, take in (("grid_exponents", sums.note), (op.name, sums.add)) if dy.size else ():
        box = _SampleBox(name, op.forward, Tensor.dense(dx.shape, dx.dtype), grid, dtype, dy)
        for channel in box.k.each(dx.shape[1]):
            factor = box.k.load(dy, box.in_result(dy, channel), box.inside).to(FLOAT64)
            for cell, mask, weight in box.corners(channel):
                take(box.k, cell, factor * weight.to(FLOAT64), every(mask, ~weight.equals(0)))
        box.launch(builder)
    k, boxes = KernelBuilder("grid_sums", [dx]), Boxes.over(dx, _CELLS, sums.digits)
    at = boxes.own(k)
    at.store(dx, sums.read(at))
    builder.add(k, boxes.count(), boxes.warps())

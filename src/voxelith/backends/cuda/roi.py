"""ROI pooling and alignment, and their gradients. The kernels read the boxes, which may never have left the GPU.

The gradient is a gather too: a box of cells goes through the regions in order, and through their bins that it meets.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import product
from operator import add, mul
from typing import NamedTuple

from voxelith.arguments import LARGEST
from voxelith.backends.common.functions import floor
from voxelith.backends.common.reducers import SUM, Reducer, choose
from voxelith.backends.cuda.boxes import Boxes
from voxelith.backends.cuda.kernel import KernelBuilder, Variables
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.tiles import GpuTile, Index, Mask, every
from voxelith.ops.roi import Roi, RoiAlign, RoiSpread, most_samples
from voxelith.plan.tensor import Tensor, positions
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, INT64, Array, arithmetic

_OUTPUTS, _CELLS = 128, 512  # the outputs of one program, and its cells in the gradient


class _Sample(NamedTuple):
    """A sample along one axis: the cell below it, and the weights of that and the next. Outside x, both are 0."""

    below: GpuTile
    weights: tuple[GpuTile, GpuTile]


class _Region:
    """One row of the boxes, as `ops.roi` defines it.

    A region that `ops.roi` would refuse `is_bad`. Neither it nor one whose batch does not exist is `used`.
    """

    def __init__(self, k: KernelBuilder, op: Roi, boxes: Tensor, row: Index, shape: Sequence[int]) -> None:
        self.k, self.op, rank = k, op, len(shape) - 2
        self.sizes, self.bins = [k.scalar(n, FLOAT64) for n in shape[2:]], [k.scalar(n, FLOAT64) for n in op.bins(rank)]
        dtype = FLOAT32 if boxes.dtype == FLOAT32 else FLOAT64
        batch, *corners = (k.load(boxes, k.offset(boxes, [(0, row), (1, column)])) for column in range(1 + 2 * rank))
        batch, scale = batch.astype(FLOAT64), k.scalar(op.scale, dtype)
        corners = [(corner.astype(dtype) * scale).astype(FLOAT64) for corner in corners]
        exists = (batch >= 0) & (batch < k.scalar(shape[0], FLOAT64))
        is_good = reduce(Mask.__and__, (corner.abs() <= LARGEST for corner in corners))
        is_good &= (batch - floor(batch)).equals(0)
        first, last = corners[:rank][::-1], corners[rank:][::-1]
        if isinstance(op, RoiAlign):
            shifted, lengths = [a - 0.5 * op.aligned for a in first], [b - a for a, b in zip(first, last, strict=True)]
            self.origins = [floor(a) for a in shifted]
            self.starts = [a - floor(a) for a in shifted]
            self.steps = [(n if op.aligned else n.at_least(1)) / b for n, b in zip(lengths, self.bins, strict=True)]
            counts = [(-floor(-step.astype(FLOAT32))).at_least(0).astype(FLOAT64) for step in self.steps]
            self.samples = [k.scalar(op.samples, FLOAT64)] * rank if op.samples else counts
            is_good &= reduce(mul, self.samples) <= k.scalar(most_samples(shape[2:]), FLOAT64)
        else:
            first, last = ([floor(c.abs() + 0.5).with_sign_of(c) for c in side] for side in (first, last))
            self.origins, self.lengths = first, [(b - a + 1).at_least(1) for a, b in zip(first, last, strict=True)]
        self.used, self.is_bad = is_good & exists, ~is_good if op.skips_bad_batch else ~(is_good & exists)
        self.batch = self.whole(batch.where(self.used, 0))

    def whole(self, number: GpuTile) -> GpuTile:
        return number.to(self.k.index_dtype)

    def edges(self, axis: int, bin_: Index) -> tuple[GpuTile, GpuTile]:
        """Return the start and stop of the cells that a bin may read along an axis."""
        number, size = self.k.index(bin_).astype(FLOAT64), self.sizes[axis]
        if isinstance(self.op, RoiAlign):
            ends = [self.origins[axis] + self.starts[axis] + (number + n) * self.steps[axis] for n in (0, 1)]
            start, stop = floor(ends[0].at_most(ends[1])).at_most(size) - 1, floor(ends[0].at_least(ends[1])) + 3
        else:
            start = self.origins[axis] + floor(self._cut(axis, number))
            stop = self.origins[axis] - floor(-self._cut(axis, number + 1))
        return self.whole(start.at_least(0).at_most(size)), self.whole(stop.at_least(0).at_most(size))

    def _cut(self, axis: int, number: GpuTile) -> GpuTile:
        length, bins = self.lengths[axis], self.bins[axis]
        narrow = number.astype(FLOAT32) * (length.astype(FLOAT32) / bins.astype(FLOAT32))
        return narrow.astype(FLOAT64).where(length < 2**24, number * length / bins)

    def most_terms(self, axis: int) -> GpuTile:
        if isinstance(self.op, RoiAlign):
            return self.whole(self.samples[axis])
        # Rounding in float32 can widen a bin of a long box.
        widest = self.lengths[axis] / self.bins[axis] + 3 + self.lengths[axis].at_most(2**24) * 2**-22
        return self.whole(widest.at_most(self.sizes[axis]))

    def sample(self, axis: int, bin_: Index, number: GpuTile) -> _Sample:
        place = self.k.index(bin_).astype(FLOAT64) + (number.astype(FLOAT64) + 0.5) / self.samples[axis]
        position = self.origins[axis] + self.starts[axis] + place * self.steps[axis]
        inside = (position >= -1) & (position <= self.sizes[axis])
        clipped = position.at_most(self.sizes[axis] - 1).at_least(0)
        fraction = clipped - floor(clipped)
        weights = (1 - fraction).where(inside, 0), fraction.where(inside & (self.sizes[axis] > 0), 0)
        return _Sample(self.whole(floor(clipped)), (weights[0].where(self.sizes[axis] > 0, 0), weights[1]))

    def channel(self, channel: Index, bins: Sequence[Index]) -> Index:
        """Return the channel of x that an output with this channel and these bins reads."""
        counts = self.op.bins(len(bins))
        if self.op.bins_per_channel(len(bins)) == 1:
            return channel
        return _row_major([channel, *bins], [self.k.number(count) for count in counts])


def _row_major(indices: Sequence[Index], later_sizes: Sequence[Index]) -> Index:
    return reduce(lambda total, pair: total * pair[1] + pair[0], zip(indices[1:], later_sizes, strict=True), indices[0])


def _kernel(
    builder: PlanBuilder, name: str, op: Roi, boxes: Tensor, shape: tuple[int, ...], *tensors: Tensor
) -> KernelBuilder:
    def check(array: Array) -> None:
        scaled = op.boxes(array, shape[0])
        if isinstance(op, RoiAlign):
            op.grid(scaled, shape[2:])

    builder.checks.append((boxes, check))
    return KernelBuilder(name, [boxes, *tensors], [8 * most_samples(shape[2:])] if isinstance(op, RoiAlign) else [])


def add_roi(builder: PlanBuilder, op: Roi, x: Tensor, boxes: Tensor, y: Tensor, winners: Tensor | None) -> None:
    """Add ROI pooling or alignment. A box that would be refused in main memory gives NaN, or 0 in integers."""
    k = _kernel(builder, op.name, op, boxes, x.shape, x, y)
    if not y.size:
        return
    parts, dtype = Boxes.over(y, _OUTPUTS, most={0: 1}), arithmetic(y.dtype)
    at = parts.own(k)
    region, bins = _Region(k, op, boxes, at.indices[0], x.shape), [at.indices[a] for a in range(2, len(y.shape))]
    reducer = Reducer("max", dtype, INT64) if op.takes_largest else SUM
    totals, source = Variables(reducer.start(k), parts.tile), [region.batch, region.channel(at.indices[1], bins)]

    def read(cell: Sequence[Index], mask: Mask | None) -> GpuTile:
        return k.load(x, k.offset(x, enumerate([*source, *cell])), every(mask, at.inside())).astype(dtype)

    def take(value: GpuTile, number: Index, mask: Mask | None = None) -> None:
        old, new = totals.values, [value.astype(reducer.dtype), k.index(number).to(INT64)][: 1 + op.takes_largest]
        totals.values = choose(mask, reducer.combine(old, new), old)

    with k.when(region.used), ExitStack() as loops:
        if isinstance(op, RoiAlign):
            numbers, samples = [], []
            for axis, bin_ in enumerate(bins):
                numbers.append(loops.enter_context(k.loop(region.most_terms(axis))))
                samples.append(region.sample(axis, bin_, numbers[-1]))
            number = _row_major(numbers, [region.most_terms(axis) for axis in range(1, len(bins))])
            # An infinite neighbour with no weight is not read.
            terms = [read(cell, weight > 0) * weight.astype(dtype) for cell, weight in _corners(samples)]
            for corner, term in enumerate(terms if op.mode == "max_corner" else [reduce(add, terms)]):
                take(term, number * len(terms) + corner if op.mode == "max_corner" else number)
        else:
            edges = [region.edges(axis, bin_) for axis, bin_ in enumerate(bins)]
            cell = [start + loops.enter_context(k.loop(region.most_terms(a))) for a, (start, _) in enumerate(edges)]
            exists = every(*(index < stop for index, (_, stop) in zip(cell, edges, strict=True)))
            take(read(cell, exists), k.offset(positions(x.shape, range(2, len(x.shape))), enumerate(cell, 2)), exists)

    value, *found = reducer.finish(totals.values)
    if found:
        value = value.where(found[0] >= 0, 0)
    else:
        value = value / reduce(mul, region.samples).where(region.used, 1).at_least(1)
    at.store(y, value.where(~region.is_bad, math.nan) if value.is_float else value)
    if winners:
        at.store(winners, found[0])
    builder.add(k, parts.count(), parts.warps())


def _corners(samples: Sequence[_Sample]) -> Iterator[tuple[list[GpuTile], GpuTile]]:
    for corner in product((0, 1), repeat=len(samples)):
        sides = list(zip(samples, corner, strict=True))
        yield [s.below + side for s, side in sides], reduce(mul, (s.weights[side] for s, side in sides))


def add_roi_spread(
    builder: PlanBuilder, op: RoiSpread, dy: Tensor, boxes: Tensor, winners: Tensor | None, dx: Tensor
) -> None:
    forward, rank, dtype = op.forward, len(dx.shape) - 2, arithmetic(dx.dtype)
    k = _kernel(builder, op.name, forward, boxes, dx.shape, dx, dy, *filter(None, [winners]))
    parts = Boxes.over(dx, _CELLS, most={0: 1})
    corners = parts.corners(k, k.program())
    at, totals = parts.place(k, corners), Variables([k.vector(0, dtype)], parts.tile)
    cell = [k.index(at.indices[2 + axis]) for axis in range(rank)]
    channel, own_bin = k.divmod(at.indices[1], forward.bins_per_channel(rank))

    with ExitStack() as nest:
        row = nest.enter_context(k.loop(k.number(dy.shape[0])))
        region, bins, shares = _Region(k, forward, boxes, row, dx.shape), [], []
        nest.enter_context(k.when(region.used & region.batch.equals(at.indices[0])))
        for axis, count in enumerate(forward.bins(rank)):
            bins.append(nest.enter_context(k.loop(k.number(count))))
            (start, stop), corner = region.edges(axis, bins[-1]), corners[2 + axis]
            nest.enter_context(k.when((stop > corner) & (start < corner + parts.sides.get(2 + axis, 1))))
            if not forward.takes_largest:
                shares.append(_mean_share(region, axis, bins[-1], cell[axis]))

        place, mask = list(enumerate([row, channel, *bins])), at.inside(None, [1])
        if forward.bins_per_channel(rank) > 1:
            mask = every(mask, k.index(own_bin).equals(region.channel(0, bins)))
        if winners:
            winner = k.load(winners, k.offset(winners, place), mask).to(k.index_dtype)
            if isinstance(forward, RoiAlign):
                shares = _winner_shares(region, winner, bins, cell, forward.mode == "max_corner")
            else:
                shares = [
                    k.vector(1, dtype).where(winner.equals(at.offset(positions(dx.shape, range(2, 2 + rank)))), 0)
                ]
        share = reduce(mul, (share.astype(dtype) for share in shares))
        totals.values = [totals.values[0] + (k.load(dy, k.offset(dy, place), mask) * share).where(share > 0, 0)]
    at.store(dx, totals.values[0])
    builder.add(k, parts.count(), parts.warps())


def _weight(sample: _Sample, cell: GpuTile) -> GpuTile:
    return sample.weights[0].where(cell.equals(sample.below), sample.weights[1].where(cell.equals(sample.below + 1), 0))


def _mean_share(region: _Region, axis: int, bin_: GpuTile, cell: GpuTile) -> GpuTile:
    """Return a cell's mean weight over a bin's samples along one axis. The mean over the grid is their product."""
    total = Variables([region.k.vector(0, FLOAT64)], cell.shape)
    with region.k.loop(region.most_terms(axis)) as number:
        total.values = [total.values[0] + _weight(region.sample(axis, bin_, number), cell)]
    return total.values[0] / region.samples[axis].at_least(1)


def _winner_shares(
    region: _Region, winner: GpuTile, bins: Sequence[GpuTile], cell: Sequence[GpuTile], by_corner: bool
) -> list[GpuTile]:
    shares, rest = [], winner.at_least(0) >> len(bins) * by_corner
    for axis in reversed(range(len(bins))):
        count = region.most_terms(axis).at_least(1)
        sample, rest = region.sample(axis, bins[axis], rest - rest // count * count), rest // count
        chosen = (cell[axis] - sample.below).equals(winner >> len(bins) - 1 - axis & 1) if by_corner else None
        shares.append(_weight(sample, cell[axis]).where(every(chosen, winner >= 0), 0))
    return shares

"""`grid_sample` and its gradients. Each lane is one sample, whose cells and weights then serve all the channels.

The samples of a batch entry are numbered in row-major order, and taken in runs. The result and the grid's gradient
gather. The input's gradient is a scatter in which each task owns a block of cells, and adds to it from those runs that
can reach it. A cell gets its terms in the order of the samples however the blocks are cut, so their number may follow
the thread count. They are few and large, because a grid that shuffles the cells makes every block visit every run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

from voxelith.backends.common.expressions import register_dtype
from voxelith.backends.common.reducers import Reducer, position_dtype
from voxelith.backends.common.sampling import Samples, coordinate_dtype, farthest_index
from voxelith.backends.cpu.builder import Builder, Condition, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.blocks import Block, cut, each_block, fill_block
from voxelith.backends.cpu.kernels.copy import add_copy, in_c_order
from voxelith.backends.cpu.kernels.reducers import Totals, across_lanes
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument, lane_dtype
from voxelith.ops.grid_sample import GridGradient, GridSample, GridSpread
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, INT64, DType, arithmetic
from voxelith.shapes.rounding import ceil_div

_RUN = 512  # samples. It is a multiple of every target's lanes.
_TASK_ELEMENTS = 1 << 14
_MOST_BLOCK_ELEMENTS = 1 << 23  # A task cannot be cancelled, so it must not take long.
_BLOCKS_PER_THREAD = 2
_MOST_NARROW_TERMS = 1 << 10  # With more samples for each cell than this, the cells' sums are kept in float64.
_CYCLES_PER_CORNER = 2


def add_grid_sample(builder: PlanBuilder, op: GridSample, x: Tensor, grid: Tensor, y: Tensor) -> None:
    """Add the launch that samples x. y must be in C order."""
    sampler, arguments = _prepare(builder, op, x, grid, register_dtype(y.dtype))
    schedule = Sampling(builder.target, sampler.lane_dtype, sampler, x.dtype, y.dtype)
    _add_over_runs(builder, op.name, schedule, arguments | {"x": x, "y": _rows(builder, y)}, x.shape[1])


def add_grid_gradient(
    builder: PlanBuilder, op: GridGradient, dy: Tensor, x: Tensor, grid: Tensor, dgrid: Tensor
) -> None:
    """Add the launch of the grid's gradient, which must be in C order."""
    sampler, arguments = _prepare(builder, op.forward, x, grid, arithmetic(dy.dtype))
    schedule = GridSlopes(builder.target, sampler.lane_dtype, sampler, x.dtype, dy.dtype)
    arguments |= {"x": x, "dy": _rows(builder, dy), "dgrid": dgrid}
    _add_over_runs(builder, op.name, schedule, arguments, x.shape[1])


def add_grid_spread(builder: PlanBuilder, op: GridSpread, dy: Tensor, grid: Tensor, dx: Tensor) -> None:
    """Add the launches of the input's gradient, which must be in C order."""
    (batch, channels), cells, samples = dx.shape[:2], math.prod(dx.shape[2:]), math.prod(grid.shape[1:-1])
    dtype = FLOAT64 if samples > _MOST_NARROW_TERMS * cells else arithmetic(dx.dtype)
    sums = dx if dx.dtype == dtype else Tensor.dense(dx.shape, dtype)
    sampler, arguments = _prepare(builder, op.forward, dx, grid, dtype)
    blocks = _BLOCKS_PER_THREAD * builder.threads if builder.threads > 1 else 1
    block = fill_block([1, channels, cells], min(ceil_div(dx.size, blocks), _MOST_BLOCK_ELEMENTS))
    if is_split := block[-1] < cells and samples > 0:
        arguments["reach"] = Tensor.dense((batch, ceil_div(samples, _RUN), 2), INT64)
        _add_over_runs(builder, "reach of runs", RunReach(builder.target, sampler.lane_dtype, sampler), arguments, 1)
    tasks, blocking = cut([batch, channels, cells], block)
    arguments |= {**blocking, "dy": _rows(builder, dy), "dx": _rows(builder, sums)}
    schedule = GridSpreading(builder.target, sampler.lane_dtype, sampler, dy.dtype, is_split)
    builder.add(op.name, KernelCall(schedule, tasks, arguments), sampler.cycles * dy.size + builder.traffic(sums))
    add_copy(builder, sums, dx)


@dataclass(frozen=True)
class _Sampler:
    """What the kernels share: how they find the corners of a vector of samples."""

    op: GridSample
    axes: int
    stored: DType  # the grid's
    step: int  # from one sample of the grid to the next
    coordinates: DType
    indices: DType
    values: DType

    @property
    def lane_dtype(self) -> DType:
        return lane_dtype(self.coordinates, self.values)

    @property
    def cycles(self) -> int:
        """An estimate of the cycles that one channel of one sample takes."""
        return _CYCLES_PER_CORNER * int({"nearest": 1, "bilinear": 2, "bicubic": 4}[self.op.mode] ** self.axes)

    def vectors(self, k: Builder, batch: Int, run: Int) -> Iterator[tuple[Int, Condition, Samples[Vector]]]:
        """Emit the loop over a run. Yield each vector's first sample, the mask of its lanes, and its samples."""
        grid, count = TensorArgument.argument(k, "points", 3, self.stored, self.coordinates), k.argument("samples")
        sizes, strides = (
            [k.vector(n, self.indices) for n in k.argument_list(name, self.axes)] for name in ("sizes", "cell strides")
        )
        with k.loop(run * k.argument("run"), ((run + 1) * k.argument("run")).min(count), k.lanes) as first:
            mask, coordinates = k.mask(0, count - first), [Variable(k.vector(0, self.coordinates)) for _ in sizes]
            for is_full in k.cases(count - first > k.lanes - 1):
                for axis, coordinate in enumerate(coordinates):
                    coordinate.value = grid.at(batch, first, axis).load(None if is_full else mask, self.step)
            weights = self.values if self.values.kind == "f" else self.coordinates
            yield first, mask, Samples(self.op, [c.value for c in coordinates], sizes, strides, weights)


def _prepare(
    builder: PlanBuilder, op: GridSample, x: Tensor, grid: Tensor, values: DType
) -> tuple[_Sampler, dict[str, Any]]:
    """Return the sampler of x and its arguments. The grid is copied unless its samples lie in one dense line."""
    batch, *sizes, axes = grid.shape
    shape = batch, math.prod(sizes), axes
    points = grid.reshape(shape)
    if not points or points.strides[1] not in (1, axes):
        is_planar = grid.order[-1] != axes + 1
        dense = Tensor.dense(grid.shape, grid.dtype, [0, axes + 1, *range(1, axes + 1)] if is_planar else None)
        add_copy(builder, grid, dense)
        points = dense.reshape(shape)
    assert points
    indices = position_dtype(farthest_index(x))
    sampler = _Sampler(op, axes, grid.dtype, points.strides[1], coordinate_dtype(x, grid), indices, values)
    geometry = {"sizes": x.shape[2:], "cell strides": x.strides[2:], "channels": x.shape[1]}
    return sampler, {"points": points, "samples": shape[1], "run": _RUN, "runs": ceil_div(shape[1], _RUN), **geometry}


def _rows(builder: PlanBuilder, y: Tensor) -> Tensor:
    """Return y as (batch, channels, samples), with each channel's samples adjacent. That may take a copy."""
    shape = *y.shape[:2], math.prod(y.shape[2:])
    rows = y.reshape(shape)
    rows = rows if rows and rows.is_contiguous_along(2) else in_c_order(builder, y).reshape(shape)
    assert rows
    return rows


@dataclass(frozen=True)
class _OverRuns(Schedule):
    """The base of kernels whose tasks each take some runs of samples."""

    sampler: _Sampler

    @contextmanager
    def each_run(self, k: Builder) -> Iterator[tuple[Int, Int]]:
        with each_block(k, 2) as block, k.loop(block.counts[1]) as run:
            yield block.starts[0], block.starts[1] + run


def _add_over_runs(
    builder: PlanBuilder, description: str, schedule: _OverRuns, arguments: dict[str, Any], channels: int
) -> None:
    batch, samples, _ = arguments["points"].shape
    tasks, blocks = cut([batch, arguments["runs"]], [1, ceil_div(_TASK_ELEMENTS, _RUN * max(channels, 1))])
    cycles = batch * samples * channels * schedule.sampler.cycles
    builder.add(description, KernelCall(schedule, tasks, {**arguments, **blocks}), cycles)


def _corner_values(channel: Pointer, samples: Samples[Vector]) -> list[Vector]:
    return [channel.gather(corner.offset, corner.counts) for corner in samples.corners]


@dataclass(frozen=True)
class Sampling(_OverRuns):
    source: DType
    result: DType

    def generate(self, k: Builder) -> None:
        x = TensorArgument.argument(k, "x", 2, self.source, self.sampler.values)
        y = TensorArgument.argument(k, "y", 2, self.result)
        with self.each_run(k) as (batch, run):
            for first, mask, samples in self.sampler.vectors(k, batch, run):
                with k.loop(k.argument("channels")) as channel:
                    values = _corner_values(x.at(batch, channel), samples)
                    (y.at(batch, channel) + first).store(samples.interpolate(values), mask)


@dataclass(frozen=True)
class GridSlopes(_OverRuns):
    """The grid's gradient: each channel's slopes along the axes, times dy, summed over the channels."""

    source: DType
    cotangent: DType

    def generate(self, k: Builder) -> None:
        sampler = self.sampler
        x = TensorArgument.argument(k, "x", 2, self.source, sampler.values)
        dy = TensorArgument.argument(k, "dy", 2, self.cotangent)
        with self.each_run(k) as (batch, run):
            for first, mask, samples in sampler.vectors(k, batch, run):
                totals = [Variable(k.vector(0, sampler.values)) for _ in range(sampler.axes)]
                with k.loop(k.argument("channels")) as channel:
                    factor = (dy.at(batch, channel) + first).load(mask)
                    slopes = samples.slopes(_corner_values(x.at(batch, channel), samples))
                    for total, slope in zip(totals, slopes, strict=True):
                        total.value = slope.fma(factor, total.value)
                gradients = samples.by_coordinates([total.value for total in totals])
                place = k.pointer("dgrid", sampler.stored) + (batch * k.argument("samples") + first) * sampler.axes
                for is_full in k.cases(k.argument("samples") - first > k.lanes - 1):
                    for axis, gradient in enumerate(gradients):
                        (place + axis).store(gradient, None if is_full else mask, sampler.axes)


def _reach(k: Builder, batch: Int, run: Int) -> Pointer:
    return k.pointer("reach", INT64) + (batch * k.argument("runs") + run) * 2


@dataclass(frozen=True)
class RunReach(_OverRuns):
    """Finds the least and the greatest cell that each run reads."""

    def generate(self, k: Builder) -> None:
        reducers = Reducer("min", self.sampler.indices), Reducer("max", self.sampler.indices)
        with self.each_run(k) as (batch, run):
            ends = [Totals(k, reducer) for reducer in reducers]
            for _, mask, samples in self.sampler.vectors(k, batch, run):
                for end, corner in product(ends, samples.corners):
                    end.add([corner.offset], mask=corner.counts & mask)
            for side, (reducer, end) in enumerate(zip(reducers, ends, strict=True)):
                (_reach(k, batch, run) + side).store(across_lanes(reducer, end.state)[0], step=0)


@dataclass(frozen=True)
class GridSpreading(Schedule):
    """The input's gradient. A block is some channels, or else some of one channel's cells, and is summed in place."""

    sampler: _Sampler
    cotangent: DType
    is_split: bool  # A block has only some of the cells, and a table says which runs can reach them.

    def generate(self, k: Builder) -> None:
        dx = TensorArgument.argument(k, "dx", 2, self.sampler.values)
        with each_block(k, 3) as block:
            (batch, channel, start), (_, channels, count) = block.starts, block.counts
            with k.loop(channel, channel + channels) as cleared:
                for cell, mask in k.vectors(count):
                    (dx.at(batch, cleared) + (start + cell)).store(k.vector(0, self.sampler.values), mask)
            with k.loop(k.argument("runs")) as run, ExitStack() as guard:
                if self.is_split:
                    reach = _reach(k, batch, run)
                    guard.enter_context(k.when((reach[0] < start + count) & (start <= reach[1])))
                self._add_run(k, dx, block, run)

    def _add_run(self, k: Builder, dx: TensorArgument, block: Block, run: Int) -> None:
        (batch, first_channel, start), (_, channels, count) = block.starts, block.counts
        dy = TensorArgument.argument(k, "dy", 2, self.cotangent, self.sampler.values)
        # A lane with nothing to add adds 0. Each has its own cell for that, so that they do not wait for each other.
        idle = k.lane_numbers(self.sampler.indices).at_most(count - 1)
        for first, mask, samples in self.sampler.vectors(k, batch, run):
            for corner in samples.corners:
                cell = corner.offset - start
                adds = mask & corner.counts & ~corner.weight.equals(0) & (cell >= 0) & (cell < count)
                with k.when(adds.any()), k.loop(first_channel, first_channel + channels) as channel:
                    terms = (dy.at(batch, channel) + first).load(mask) * corner.weight
                    (dx.at(batch, channel) + start).add_at(cell.where(adds, idle), terms.where(adds, 0))

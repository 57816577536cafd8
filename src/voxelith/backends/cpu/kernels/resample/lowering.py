"""Lowers the maps along a tensor's axes to a launch of the window kernel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from voxelith.backends.common.interpolation import is_interpolation
from voxelith.backends.common.reducers import Reducer, as_reduction, window_reducer
from voxelith.backends.cpu.kernels.blocks import cut, fill_block
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.kernels.reductions import add_reduction
from voxelith.backends.cpu.kernels.resample.columns import ColumnPlan, plan_columns
from voxelith.backends.cpu.kernels.resample.kernel import Resampling
from voxelith.backends.cpu.kernels.resample.taps import SlidingTaps, taps_of
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import KernelCall, lane_dtype
from voxelith.ops.axis_maps import Sliding
from voxelith.ops.resample import Maps, MaxResample, Resample
from voxelith.plan.tensor import Tensor, odd_lines, positions
from voxelith.shapes.dtypes import as_numpy, extremes
from voxelith.shapes.rounding import ceil_div, even_share, round_up

_TASK_ELEMENTS = 1 << 16, 1 << 19  # The least and the most. Larger tasks reread less of their neighbours' inputs.
_ENOUGH_TASKS = 64
_PLANE_ELEMENTS = 1 << 15  # A few planes of a task stay in the cache, for the windows that share them.
_LONG_ROW = 1 << 10
_BATCH, _MOST_SOURCES = 4, 9
_PREFETCH_BYTES = 2048
_TAP_VECTORS_PER_CYCLE = 8  # Windows share much of their work.


def add_resample(
    builder: PlanBuilder, op: Resample | MaxResample, x: Tensor, y: Tensor | None, found: Tensor | None = None
) -> None:
    reducer = window_reducer(op, x, locates=found is not None)
    if whole := as_reduction(reducer, op.maps):
        return add_reduction(builder, whole.reducer, x, whole.axes, y, found, whole.divisor)

    grid, columns = next(_arrangements(builder, reducer, op.maps, x))
    written = [t if t is None or grid.suits(t) else Tensor.dense(t.shape, t.dtype, x.order) for t in (y, found)]
    launch = _launch(builder, reducer, grid, columns, x, written)
    # Only large windows cost more than their traffic.
    taps = math.prod(along.most_terms for along in op.maps if isinstance(along, Sliding))
    reduction = taps * next(filter(None, written)).size / (_TAP_VECTORS_PER_CYCLE * launch.schedule.lanes)
    builder.add(op.name, launch, max(builder.traffic(x, *filter(None, written)), reduction))
    for source, result in zip(filter(None, written), filter(None, (y, found)), strict=True):
        add_copy(builder, source, result)


@dataclass(frozen=True)
class _Grid:
    """The tensors' axes as the kernel sees them: those that number the rows, and then that of the columns.

    None stands for an axis of size 1.
    """

    axes: Sequence[int | None]
    maps: Maps
    channels: int | None = None  # the axis of the channels, if they lie end to end in a row

    def arrange(self, t: Tensor) -> Tensor:
        shape = [1 if axis is None else t.shape[axis] for axis in self.axes]
        return t.view(shape, [0 if axis is None else t.strides[axis] for axis in self.axes])

    def suits(self, t: Tensor) -> bool:
        """Tell whether the tensor's rows are contiguous."""
        row = [axis for axis in (self.axes[-1], self.channels) if axis is not None]
        return t.transpose(row).is_in_c_order


def _arrangements(builder: PlanBuilder, reducer: Reducer, maps: Maps, x: Tensor) -> Iterator[tuple[_Grid, ColumnPlan]]:
    """Yield the feasible grids, best first. In the last, every axis numbers the rows, and a row is one element."""
    axes = [axis for axis in x.order if x.shape[axis] > 1 or maps[axis]]

    def grid(chosen: Sequence[int | None], channels: int | None = None) -> _Grid:
        chosen = [*[None] * (2 - len(chosen)), *chosen]
        return _Grid(chosen, tuple(None if axis is None else maps[axis] for axis in chosen), channels)

    grids = [grid(axes), grid([*axes, None])]
    if len(axes) > 1 and maps[axes[-2]] and not maps[axes[-1]] and grid(axes[:-1], axes[-1]).suits(x):
        grids.insert(0, grid(axes[:-1], axes[-1]))
    lanes = builder.target.lanes(lane_dtype(reducer.dtype))
    for option in grids:
        width, channels = option.arrange(x).shape[-1], 1 if option.channels is None else x.shape[option.channels]
        if columns := plan_columns(
            option.maps[-1] or Sliding(width, width), channels, reducer.dtype, builder.target, lanes
        ):
            yield option, columns


def _launch(
    builder: PlanBuilder, reducer: Reducer, grid: _Grid, plan: ColumnPlan, x: Tensor, results: Sequence[Tensor | None]
) -> KernelCall:
    channels, row_maps = plan.columns.channels, grid.maps[:-1]
    outputs = {name: grid.arrange(t) for name, t in zip(("y", "found"), results, strict=True) if t}
    shape, source = next(iter(outputs.values())).shape, grid.arrange(x)
    terms = math.prod(along.most_terms for along in row_maps if along)
    rows = [taps_of(f"axis {index}", along, reducer.dtype) for index, along in enumerate(row_maps)]
    divisor = math.prod(divisor for *_, divisor in rows) * plan.divisor
    all_taps = [*(taps for taps, *_ in rows), plan.columns.windows]
    # A long row that needs no table gains nothing from batching, and a general power's code is too long to repeat.
    is_long = plan.columns.fetch == "slide" and plan.row > _LONG_ROW
    batches = shape[-2] > 2 and not is_long and reducer.power in (None, 1, 2)
    schedule = Resampling(
        builder.target,
        lane_dtype(reducer.dtype),
        reducer,
        tuple(taps for taps, *_ in rows),
        plan.columns,
        batch=_BATCH if batches else 1,
        sources=_sources(row_maps, terms),
        has_more=terms > _MOST_SOURCES,
        divides=divisor != 1 or any(isinstance(taps, SlidingTaps) and taps.divisors_differ for taps in all_taps),
        interpolates_rows=is_interpolation(reducer, row_maps) and terms <= _MOST_SOURCES,
        source=x.dtype,
        strided=not grid.suits(x),
        results=tuple(t.dtype if t else None for t in results),
    )
    tasks, blocks = cut(shape, _block(shape, plan, x.size))
    # Rows begin a vector into their pitch, and the second pass reads whole vectors past their end.
    pitch = odd_lines(plan.row + (3 + schedule.lanes // 2) * schedule.lanes, schedule.dtype)
    step = ceil_div(source.shape[-2], shape[-2])
    arguments: dict[str, Any] = {
        **blocks,
        **plan.arguments,
        **{name: value for _, numbers, _ in rows for name, value in numbers.items()},
        **outputs,
        **{f"{name} ahead": _ahead(t, plan.block * channels, schedule.batch) for name, t in outputs.items()},
        "x": source,
        "ahead": _ahead(source, plan.row, step),
        "neutral": Tensor.of(
            np.full(plan.row + schedule.lanes, extremes(x.dtype)[0] if reducer.kind == "max" else 0), as_numpy(x.dtype)
        ),
        "position strides": grid.arrange(positions(x.shape, range(2, len(x.shape)))).strides,
        "width": source.shape[-1],
        "pitch": pitch,
        "divisor": float(divisor),
    }
    sections = {
        "values": schedule.batch * pitch,
        "positions": 2 * schedule.batch * pitch if reducer.positions else 0,
        "divisors": plan.block * channels + 2 * schedule.lanes,
        "listed": 4 * _MOST_SOURCES,
        "weights": _MOST_SOURCES,
    }
    return KernelCall(schedule, tasks, arguments, sections)


def _sources(maps: Maps, terms: int) -> tuple[bool, ...]:
    """Tell which of the input rows reduced at once are new to the cache: where windows overlap, the last taps."""
    if terms > _MOST_SOURCES:
        return (True,) * even_share(min(terms, 4 * _MOST_SOURCES), _MOST_SOURCES)
    axes = ([left <= ceil_div(m.inputs, m.outputs) for left in range(m.most_terms, 0, -1)] for m in maps if m)
    return tuple(map(all, product(*axes)))


def _block(shape: Sequence[int], plan: ColumnPlan, inputs: int) -> list[int]:
    """Return the shape of a task's block. A row counts as the elements it reads or writes, whichever are more."""
    rows = math.prod(shape[:-1]) * ceil_div(shape[-1], plan.block)
    row = max(plan.block * plan.columns.channels, inputs // rows, 1)
    least, most = _TASK_ELEMENTS
    elements = min(max(rows * row // _ENOUGH_TASKS, least), most)
    plane = _PLANE_ELEMENTS // max(plan.row, plan.block * plan.columns.channels) if len(shape) > 2 else elements // row
    height = min(shape[-2], round_up(even_share(shape[-2], plane), _BATCH))
    return [*fill_block([*shape[:-2], 1], elements // (height * row))[:-1], height, plan.block]


def _ahead(t: Tensor, row: int, rows: int) -> int:
    """Return the offset to prefetch at: a multiple of `rows` rows further on, if the tensor has several rows."""
    near = _PREFETCH_BYTES // t.dtype.itemsize
    return ceil_div(near, max(row * rows, 1)) * rows * t.strides[-2] if t.shape[-2] > 1 else near

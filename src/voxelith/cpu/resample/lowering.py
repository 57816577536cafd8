"""From maps along a tensor's axes to a launch of the window kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from voxelith.cpu.blocks import cut, fill_block
from voxelith.cpu.folds import Fold
from voxelith.cpu.kernel import Launch, lane_dtype
from voxelith.cpu.program import Program
from voxelith.cpu.reductions import add_reduction, total_dtype
from voxelith.cpu.resample.kernel import LONGEST_SHUFFLED_STRIDE, Operand, Resampling
from voxelith.cpu.resample.taps import SlidingTaps, TableTaps, as_windows, describe
from voxelith.cpu.sweep import positions
from voxelith.cpu.tensor import Tensor, ceil_div, even_share, round_up
from voxelith.ir import Array
from voxelith.ops.axis_maps import AxisMap, Entries, Sliding
from voxelith.ops.resample import MaxResample, Resample
from voxelith.shapes.dtypes import INT32, INT64, DType, arithmetic

_TASK_ELEMENTS = 1 << 16
_ROW_ELEMENTS = 1 << 12  # of the scratch row, where the windows allow
_LONGEST_ROW = 1 << 20
_MOST_TABLE_ENTRIES = 1 << 22  # for a map that has a formula too
_MOST_FLOAT32_TERMS = 512
_PREFETCH_BYTES = 2048


class _Axis(NamedTuple):
    number: int | None  # None for one of size 1 that the tensors lack
    along: AxisMap | None


def add_resample(
    program: Program, op: Resample | MaxResample, x: Tensor, y: Tensor | None, found: Tensor | None = None
) -> None:
    fold = _fold(op, x, locates=found is not None)
    mapped = {axis: along for axis, along in enumerate(op.maps) if along}
    if mapped and all(map(_takes_whole_axis, mapped.values())):
        divisor = math.prod(m.inputs for m in mapped.values() if isinstance(m, Sliding) and m.counted)
        fold = replace(fold, dtype=total_dtype(fold.dtype)) if fold.kind == "sum" else fold
        return add_reduction(program, fold, x, mapped, y, found, divisor)

    axes = [_Axis(a, op.maps[a]) for a in x.order if x.shape[a] > 1 or op.maps[a]]
    channels = axes.pop().number if _has_channels_last(x, axes) else None
    # With no axis whose reach fits in scratch memory, a row is a single element.
    launch = axes and _launch(program, fold, axes, channels, x, (y, found))
    axes += [_Axis(channels, None)]
    launch = launch or _launch(program, fold, axes, None, x, (y, found))
    assert launch
    program.add(op.name, launch, program.traffic(x, *filter(None, (y, found))))


def _fold(op: Resample | MaxResample, x: Tensor, locates: bool) -> Fold:
    if isinstance(op, MaxResample):
        return Fold("max", arithmetic(x.dtype), locates)
    if all(along.selects for along in op.maps if along) and not op.power:
        return Fold("copy", arithmetic(op.dtype))
    terms = math.prod(w.kernel if (w := as_windows(m)) else ceil_div(m.inputs, m.outputs) for m in op.maps if m)
    is_long = terms > _MOST_FLOAT32_TERMS or op.power not in (None, 1, 2, 3)
    return Fold("sum", total_dtype(op.dtype) if is_long else arithmetic(op.dtype), power=op.power, signed=op.signed)


def _takes_whole_axis(along: AxisMap) -> bool:
    return isinstance(along, Sliding) and (along.outputs, along.kernel, along.span, along.before) == (
        1,
        along.inputs,
        along.inputs,
        0,
    )


def _has_channels_last(x: Tensor, axes: Sequence[_Axis]) -> bool:
    """Whether the fastest axis is left alone, and its runs lie end to end along one that is mapped."""
    if len(axes) < 2 or axes[-1].along or not axes[-2].along:
        return False
    columns, channels = (axis.number or 0 for axis in axes[-2:])
    return (x.strides[columns], x.strides[channels]) == (x.shape[channels], 1) and x.shape[channels] <= _ROW_ELEMENTS


def _launch(
    program: Program,
    fold: Fold,
    axes: Sequence[_Axis],
    channel_axis: int | None,
    x: Tensor,
    results: Sequence[Tensor | None],
) -> Launch | None:
    def arrange(t: Tensor) -> Tensor:
        sizes, strides = (
            [fill if a is None else of[a] for a, _ in axes] for of, fill in ((t.shape, 1), (t.strides, 0))
        )
        return t.view(sizes, strides)

    dtype = lane_dtype(fold.dtype)
    channels, width = 1 if channel_axis is None else x.shape[channel_axis], arrange(x).shape[-1]
    columns = _Columns(axes[-1].along or Sliding(width, width), fold.dtype, program.target.lanes(dtype), channels)
    if columns.row > _LONGEST_ROW:
        return None

    rows = [describe(f"axis {index}", along, fold.dtype) for index, (_, along) in enumerate(axes[:-1])]
    shape = arrange(next(filter(None, results))).shape
    block = [*fill_block([*shape[:-1], 1], _TASK_ELEMENTS // max(columns.block * channels, 1))[:-1], columns.block]
    tasks, blocks = cut(shape, block)
    divisor = math.prod(divisor for *_, divisor in rows) * columns.divisor
    windows = as_windows(axes[-2].along) if len(axes) > 1 else None
    arguments: dict[str, Any] = {
        **blocks,
        **columns.arguments,
        **{name: value for _, numbers, _ in rows for name, value in numbers.items()},
        "x": arrange(x),
        "ahead": _ahead(arrange(x), channels, windows.stride if windows else 1),
        "position strides": arrange(positions(x.shape, range(2, len(x.shape)))).strides,
        "width": width,
        "channels": channels,
        "divisor": float(divisor),
    }
    operands: list[Operand | None] = []
    for name, t in zip(("y", "found"), results, strict=True):
        if t:
            step = arrange(t).strides[-1] if channel_axis is None else t.strides[channel_axis]
            arguments |= {name: arrange(t), f"{name} step": step, f"{name} ahead": _ahead(arrange(t), channels, 1)}
        operands.append(Operand(name, t.dtype, step != 1 and (channels > 1 or shape[-1] > 1)) if t else None)
    all_taps = [*(taps for taps, *_ in rows), columns.taps]
    divides = divisor != 1 or any(isinstance(taps, SlidingTaps) and taps.divisors_differ for taps in all_taps)
    source = Operand("x", x.dtype, channel_axis is None and not arrange(x).is_contiguous_along(-1))
    schedule = Resampling(
        program.target,
        dtype,
        fold,
        tuple(all_taps[:-1]),
        columns.taps,
        columns.method,
        divides,
        source,
        tuple(operands),
    )
    sections = {
        "values": columns.row,
        "positions": 2 * columns.row * fold.locates,
        "divisors": columns.block + schedule.lanes,
    }
    return Launch(schedule, tasks, arguments, sections)


def _ahead(t: Tensor, channels: int, rows: int) -> int:
    """The offset of what will be needed soon: a whole number of output rows on, unless rows are long."""
    near = _PREFETCH_BYTES // t.dtype.itemsize
    row = t.shape[-1] * channels
    if len(t.shape) < 2 or row > _ROW_ELEMENTS:
        return near
    return ceil_div(near, max(row * rows, 1)) * rows * t.strides[-2]


class _Columns:
    """The last axis: how many outputs a task takes, and the length of the scratch `row` that holds their inputs."""

    taps: SlidingTaps | TableTaps
    method: Any

    def __init__(self, along: AxisMap, dtype: DType, lanes: int, channels: int) -> None:
        windows, slides = as_windows(along), isinstance(along, Sliding)
        if windows and not slides and windows.outputs * windows.kernel > _MOST_TABLE_ENTRIES:
            self.row = _LONGEST_ROW + 1
            return
        taps, arguments, self.divisor = describe("columns", along, dtype, tabulate=not slides)
        assert isinstance(taps, SlidingTaps | TableTaps)
        self.taps, self.arguments = taps, dict(arguments)
        self.method = "channels" if channels > 1 else "slide"
        step = along.stride if isinstance(along, Sliding) else ceil_div(along.inputs, along.outputs)
        self.block = min(along.outputs, max(_ROW_ELEMENTS // max(step * channels, 1), 1))
        if self.block < along.outputs and channels == 1 and (self.block > lanes or not slides):
            self.block = round_up(even_share(along.outputs, self.block), lanes)
        if isinstance(along, Sliding):
            self.arguments |= {"span": along.span, "taps": along.kernel}
            reach = (self.block - 1) * along.stride + along.span
        else:
            reach = self._tabulate(along.entries(), along.outputs, dtype, lanes)
        self.row = reach * channels + (LONGEST_SHUFFLED_STRIDE + 1) * lanes

    def _tabulate(self, entries: Entries, outputs: int, dtype: DType, lanes: int) -> int:
        """Adds the tables that `_Task._look_up` reads. Returns the most inputs that a task spans."""
        targets, sources, weights = entries
        low, high = _ranges(targets // self.block, sources, ceil_div(outputs, self.block))
        self.arguments["reach"] = Tensor.of(np.stack([low, high], 1), INT64)
        reach = int((high - low).max())
        if self.method == "channels" or reach > _LONGEST_ROW:
            return reach
        ranks = np.arange(len(targets)) - np.searchsorted(targets, targets)
        taps, vectors = int(ranks.max(initial=0)) + 1, ceil_div(outputs, lanes)
        entry = targets // lanes * taps + ranks
        bases, ends = _ranges(entry, sources, vectors * taps)
        self.method = "permute" if (ends - bases).max() <= lanes else "gather"
        bases = np.where(ends > bases, bases, low[np.arange(vectors * taps) // taps * lanes // self.block])
        offsets, factors = np.full((len(bases), lanes), -1), np.zeros((len(bases), lanes))
        offsets[entry, targets % lanes], factors[entry, targets % lanes] = (
            sources - bases[entry],
            1 if weights is None else weights,
        )
        self.arguments |= {
            "taps": taps,
            "bases": Tensor.of(bases, INT64),
            "offsets": Tensor.of(offsets, INT32),
            "weights": Tensor.of(factors, dtype),
        }
        return reach


def _ranges(groups: Array, values: Array, count: int) -> tuple[Array, Array]:
    """The least value of each group, and one more than the greatest. Both are 0 for a group with none."""
    low, high = np.full(count, np.iinfo(INT64).max), np.zeros(count, INT64)
    np.minimum.at(low, groups, values)
    np.maximum.at(high, groups, values + 1)
    return np.minimum(low, high), high

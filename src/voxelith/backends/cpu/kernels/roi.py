"""The gather generator: ROI pooling and alignment, and their gradients.

Each lane is one output of a box, counted over channels and bins, and gathers its own inputs. So the lanes are full for
any layout and any number of channels. The boxes are checked and turned into records before a kernel starts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add
from typing import Any, NamedTuple

import numpy as np

from voxelith.backends.common.functions import floor
from voxelith.backends.common.reducers import SUM, Reducer
from voxelith.backends.cpu.builder import Builder, Condition, Int, Pointer, Vector
from voxelith.backends.cpu.kernels.copy import in_c_order
from voxelith.backends.cpu.kernels.reducers import Totals
from voxelith.backends.cpu.kernels.scatter import Scattering, scatter_arguments
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import Arguments, KernelCall, Schedule, TensorArgument, lane_dtype
from voxelith.ops.roi import Roi, RoiAlign, RoiPool, RoiSpread
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, INT64, Array, DType, arithmetic
from voxelith.shapes.rounding import ceil_div

_TASK_OUTPUTS = 256
_BLOCK_ELEMENTS = 1 << 17
_CYCLES_PER_OUTPUT = 30

# A box's record: its batch; the least and the greatest row-major index that it can read; the most terms in a bin
# along each axis; and then for each axis its bins' starts and stops, or its grid's origin, start and step.
_BATCH, _LEAST, _GREATEST, _TERMS = range(4)


def add_roi(builder: PlanBuilder, op: Roi, x: Tensor, boxes: Tensor, y: Tensor, winners: Tensor | None) -> None:
    """Add the launches of ROI pooling or alignment. y and `winners` must be in C order."""
    reading = _Reading.of(op, len(x.shape) - 2, arithmetic(y.dtype))
    outputs = math.prod(y.shape[1:])
    shares = ceil_div(outputs, _TASK_OUTPUTS)
    arguments: dict[str, Any] = {"x": x, "y": y, "outputs": outputs, "shares": shares}
    schedule = Gathering(builder.target, lane_dtype(reading.dtype), reading, x.dtype, y.dtype, winners is not None)
    arguments |= {**_geometry(op, x.shape), **({"winners": winners} if winners else {})}
    _add(builder, op, KernelCall(schedule, y.shape[0] * shares, arguments), boxes, x.shape, y.size)


def add_roi_spread(
    builder: PlanBuilder, op: RoiSpread, dy: Tensor, boxes: Tensor, winners: Tensor | None, dx: Tensor
) -> None:
    """Add the launches of a ROI op's gradient. dx must be in C order."""
    dy, winners = in_c_order(builder, dy), winners and in_c_order(builder, winners)
    reading = _Reading.of(op.forward, len(dx.shape) - 2, arithmetic(dx.dtype))
    tasks, _, arguments, sections = scatter_arguments(dx, _BLOCK_ELEMENTS)
    arguments = {
        **arguments,
        **_geometry(op.forward, dx.shape),
        "dy": dy,
        "boxes": dy.shape[0],
        "outputs": math.prod(dy.shape[1:]),
    }
    schedule = Spreading(builder.target, reading.dtype, reading.axes, dx.dtype, reading)
    launch = KernelCall(schedule, tasks, {**arguments, **({"winners": winners} if winners else {})}, sections)
    _add(builder, op.forward, launch, boxes, dx.shape, dy.size + dx.size // _CYCLES_PER_OUTPUT)


def _geometry(op: Roi, shape: tuple[int, ...]) -> Arguments:
    return {"sizes": shape[2:], "cell strides": Tensor.dense(shape[2:], INT64).strides, "bins": op.bins(len(shape) - 2)}


def _add(
    builder: PlanBuilder, op: Roi, launch: KernelCall, boxes: Tensor, shape: tuple[int, ...], outputs: int
) -> None:
    def check_boxes(boxes: Array, records: Array) -> None:
        records[...] = _records(op, boxes, shape)

    axes = len(shape) - 2
    fields = 2 * sum(op.bins(axes)) if isinstance(op, RoiPool) else 3 * axes
    records = Tensor.dense((boxes.shape[0], _TERMS + axes + fields), INT64)
    builder.add_python("check the boxes", check_boxes, {"boxes": boxes, "records": records})
    builder.add(op.name, launch.bind({"records": records, "pitch": records.shape[1]}), _CYCLES_PER_OUTPUT * outputs)


def _records(op: Roi, given: Array, shape: tuple[int, ...]) -> Array:
    boxes, sizes = op.boxes(given, shape[0]), shape[2:]
    fields: list[Array]
    if isinstance(op, RoiPool):
        edges = op.edges(boxes, sizes)
        low = np.column_stack([starts[:, 0] for starts, _ in edges])
        high = np.column_stack([stops[:, -1] - 1 for _, stops in edges])
        terms = np.column_stack([(stops - starts).max(1) for starts, stops in edges])
        fields = [side for sides in edges for side in sides]
    else:
        assert isinstance(op, RoiAlign)
        origin, start, step, terms = op.grid(boxes, sizes)
        length, slack = step * op.bins(len(sizes)), 2 + np.abs(step) * 1e-6 * op.bins(len(sizes))
        low, high = origin + np.minimum(length, 0) - slack, origin + np.maximum(length, 0) + slack + 1
        bits = (np.ascontiguousarray(floats).view(INT64) for floats in (start, step))
        fields = [np.stack([origin, *bits], 2).reshape(len(given), 3 * len(sizes))]
    strides = Tensor.dense(sizes, INT64).strides
    ends = [np.clip(end, 0, np.subtract(sizes, 1)).astype(INT64) @ strides for end in (low, high)]
    exists = (boxes.batch >= 0) & (0 not in sizes)
    return np.ascontiguousarray(np.column_stack([boxes.batch, *ends, terms * exists[:, None], *fields]), INT64)


class _Corner(NamedTuple):
    position: Sequence[Vector]
    weight: Vector | None
    counts: Condition


@dataclass(frozen=True)
class _Reading:
    """What the kernels of an op and of its gradient share: which inputs a vector of outputs reads."""

    axes: int
    dtype: DType
    mode: str  # "pool", or the mode of a `RoiAlign`
    position_sensitive: bool

    @staticmethod
    def of(op: Roi, axes: int, dtype: DType) -> _Reading:
        mode, sensitive = (op.mode, op.position_sensitive) if isinstance(op, RoiAlign) else ("pool", False)
        return _Reading(axes, dtype, mode, sensitive)

    def locate(self, k: Builder, outputs: Vector) -> tuple[Vector, list[Vector]]:
        """Return each output's input channel and bin. Vectors cannot divide integers, but float64 does so exactly."""
        rest, bins = outputs.astype(FLOAT64), list[Vector]()
        for count in reversed(k.argument_list("bins", self.axes)):
            quotient = floor(rest / count)
            bins.insert(0, (rest - quotient * count).astype(INT64))
            rest = quotient
        return outputs if self.position_sensitive else rest.astype(INT64), bins

    def terms(
        self, k: Builder, record: Pointer, bins: Sequence[Vector], mask: Condition
    ) -> Iterator[tuple[Vector, list[_Corner]]]:
        """Emit the loops over a bin's terms. Yield each term's number, and the corners whose weighted sum it is."""
        counts, fields = [record[_TERMS + axis] for axis in range(self.axes)], record + (_TERMS + self.axes)
        edges = []
        for axis, count in enumerate(k.argument_list("bins", self.axes) if self.mode == "pool" else ()):
            edges.append([(fields + count * side).gather(bins[axis]) for side in range(2)])
            fields += count * 2
        with ExitStack() as loops:
            sides, number = [], k.index(0)
            for axis, count in enumerate(counts):
                term = loops.enter_context(k.loop(count))
                number = number * count + term
                if edges:
                    starts, stops = edges[axis]
                    sides.append([_Corner([starts + term], None, starts + term < stops)])
                else:
                    sides.append(self._neighbours(k, axis, fields + 3 * axis, bins[axis], term, count))
            corners = [reduce(_join, parts, _Corner([], None, mask)) for parts in product(*sides)]
            if edges:
                yield _cell_index(corners[0].position), corners
            elif self.mode == "max_corner":
                yield from ((k.vector(number * len(corners) + i, INT64), [corner]) for i, corner in enumerate(corners))
            else:
                yield k.vector(number, INT64), corners

    def _neighbours(
        self, k: Builder, axis: int, grid: Pointer, bins: Vector, sample: Int, samples: Int
    ) -> list[_Corner]:
        # In float32, a position's error would grow with the length of the box.
        start, step = ((grid + field).to(FLOAT64, FLOAT64).splat() for field in (1, 2))
        offset = (bins.astype(FLOAT64) + (k.vector(sample, FLOAT64) + 0.5) / samples).fma(step, start)
        below, fraction = floor(offset).astype(INT64) + grid[0], (offset - floor(offset)).astype(self.dtype)
        size = k.argument_list("sizes", self.axes)[axis]
        inside = (below >= -1) & ((below < size) | below.equals(size) & fraction.equals(0))
        fraction, below = fraction.where((below >= 0) & (below < size - 1), 0), below.at_least(0).at_most(size - 1)
        return [
            _Corner([below], 1 - fraction, inside & (fraction < 1)),
            _Corner([below + 1], fraction, inside & (fraction > 0)),
        ]

    def samples(self, k: Builder, record: Pointer) -> Vector:
        return k.vector(
            math.prod((record[_TERMS + axis] for axis in range(self.axes)), start=k.index(1)).max(1), FLOAT64
        )


def _join(first: _Corner, second: _Corner) -> _Corner:
    weight = second.weight if first.weight is None or second.weight is None else first.weight * second.weight
    return _Corner([*first.position, *second.position], weight, first.counts & second.counts)


def _offsets(position: Sequence[Vector], strides: Sequence[Int]) -> Vector:
    return reduce(add, (index * stride for index, stride in zip(position, strides, strict=True)))


def _cell_index(position: Sequence[Vector]) -> Vector:
    return _offsets(position, position[0].k.argument_list("cell strides", len(position)))


@dataclass(frozen=True)
class Gathering(Schedule):
    reading: _Reading
    source: DType
    result: DType
    locates: bool

    def generate(self, k: Builder) -> None:
        reading, outputs = self.reading, k.argument("outputs")
        x = TensorArgument.argument(k, "x", 2 + reading.axes, self.source, reading.dtype)
        reducer = SUM if reading.mode == "avg" else Reducer("max", reading.dtype, INT64)
        with k.tasks() as task:
            box, share = task.digits(k.argument("shares"))
            record = k.pointer("records", INT64) + box * k.argument("pitch")
            with k.loop(share * _TASK_OUTPUTS, ((share + 1) * _TASK_OUTPUTS).min(outputs), k.lanes) as first:
                mask = k.mask(0, outputs - first)
                channel, bins = reading.locate(k, k.lane_numbers() + first)
                totals = Totals(k, reducer)
                for number, corners in reading.terms(k, record, bins, mask):
                    parts = []
                    for corner in corners:
                        offsets = _offsets([channel, *corner.position], x.strides[1:])
                        value = x.at(record[_BATCH]).gather(offsets, corner.counts)
                        parts.append(value if corner.weight is None else value * corner.weight)
                    term = [reducer.as_term(reduce(add, parts)), number][: len(totals.state)]
                    totals.add(term, mask=corners[0].counts if reading.mode == "pool" else None)
                y, *winners = reducer.finish(totals.state)
                y = y.where(winners[0] >= 0, 0) if winners else y / reading.samples(k, record)
                (k.pointer("y", self.result) + (box * outputs + first)).store(y, mask)
                if self.locates:
                    (k.pointer("winners", INT64) + (box * outputs + first)).store(winners[0], mask)


@dataclass(frozen=True)
class Spreading(Scattering):
    reading: _Reading

    def generate(self, k: Builder) -> None:
        reading = self.reading
        count = (
            k.index(1)
            if reading.position_sensitive
            else math.prod(k.argument_list("bins", self.axes), start=k.index(1))
        )
        with self.each_block(k) as block, k.loop(k.argument("boxes")) as box:
            record = k.pointer("records", INT64) + box * k.argument("pitch")
            overlaps = (record[_LEAST] < block.first + block.count) & (block.first <= record[_GREATEST])
            with k.when(record[_BATCH].equals(block.batch) & overlaps), k.loop(0, count, k.lanes) as index:
                first, mask = block.channel * count + index, k.mask(0, count - index)
                place = box * k.argument("outputs") + first
                dy = (k.pointer("dy", self.stored) + place).load(mask)
                if reading.mode == "avg":
                    dy, winners = dy / reading.samples(k, record).astype(self.dtype), None
                else:
                    winners = (k.pointer("winners", INT64) + place).load(mask)
                if winners and reading.mode == "pool":
                    return block.add(winners, dy, mask)
                _, bins = reading.locate(k, k.lane_numbers() + first)
                for number, corners in reading.terms(k, record, bins, mask):
                    for position, weight, counts in corners:
                        won = counts & winners.equals(number) if winners else counts
                        block.add(_cell_index(position), dy * (weight or 1), won)

"""The arg-max of scores that are interpolated linearly onto another grid, without interpolating most of them.

A cell is the space between eight neighbouring voxels, its corners. The scores at which one class wins are a convex set,
and a point in a cell has a convex combination of its corners' scores. So where the corners agree, every point in the
cell has their label, and only the cells on a border need any interpolation.

The scores are either given, or else `features` with the linear `Head` that would turn those into scores. A linear map
commutes with interpolation, so it is applied only where scores are needed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from voxelith.backends.cpu import jit
from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.volumes.calling import call_kernel, with_dense_rows
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument, dot, lane_dtype, section
from voxelith.plan.tensor import CACHE_LINE, aligned_zeros
from voxelith.shapes.dtypes import INT32, INT64, Array, DType
from voxelith.shapes.rounding import ceil_div, round_up

_ACCUMULATORS, _VECTORS, _AHEAD = 8, 2, 64
_TASK_CELLS = (4, 8, 16)
_CORNERS = tuple(product((0, 1), repeat=3))
_SLOT_STRIDES = ((_TASK_CELLS[1] + 1) * (_TASK_CELLS[2] + 1), _TASK_CELLS[2] + 1, 1)  # of a task's corners
_SLOTS = (_TASK_CELLS[0] + 1) * _SLOT_STRIDES[0]


class Head(NamedTuple):
    """A last layer, which gives scores = bias + weights × features. The weights have the shape (classes, features)."""

    weights: Array
    bias: Array


@dataclass(frozen=True)
class _Scoring(Schedule):
    """The head's table has a row for each feature, and then one for the bias. It repeats its last class as padding."""

    stored: DType
    label: DType
    classes: int
    features: int | None  # None if the scores are given

    def score(
        self, k: Builder, features: Callable[[Index], Sequence[Vector]], entries: Callable[[Index], Sequence[Vector]]
    ) -> list[list[Vector]]:
        """Return the head's sums by entry and then by feature vector. Both functions take a row of the table."""
        assert self.features is not None
        sums = [[Variable(bias) for _ in features(0)] for bias in entries(self.features)]
        with k.loop(self.features) as row:
            values = features(row)
            for entry, totals in zip(entries(row), sums, strict=True):
                for value, total in zip(values, totals, strict=True):
                    total.value = value.fma(entry, total.value)
        return [[total.value for total in totals] for totals in sums]


@dataclass(frozen=True)
class _CornerLabels(_Scoring):
    """Takes the arg-max at each voxel. Vectors lie along the voxels.

    The channels are first copied side by side, since planes that lie a multiple of 4096 bytes apart share a cache set.
    """

    def generate(self, k: Builder) -> None:
        x, near = TensorArgument.argument(k, "x", 3, self.stored, self.dtype), section(k, "channels")
        labels, (_, height, width) = TensorArgument.argument(k, "corners", 2, self.label), k.argument_list("shape", 3)
        with k.tasks() as task, k.loop(0, width, _VECTORS * k.lanes) as start:
            row, offsets = task.digits(height), range(0, _VECTORS * k.lanes, k.lanes)
            masks = [k.mask(0, width - start - offset) for offset in offsets]
            with k.loop(self.features or self.classes) as channel:
                for offset, mask in zip(offsets, masks, strict=True):
                    own = x.at(channel, *row) + start + offset
                    (own + _AHEAD).prefetch(2)
                    (near + channel * offsets.stop + offset).store(own.load(mask))

            def channels(number: Index) -> list[Vector]:
                return [(near + number * offsets.stop + offset).load() for offset in offsets]

            found, has_nan = self._arg_max(k, channels, lambda score, best: score > best)
            with k.when(has_nan):  # NaN beats any number, as in NumPy.
                exact, _ = self._arg_max(k, channels, lambda score, best: ~(score <= best) & ~best.is_nan())
                for label, own_label in zip(found, exact, strict=True):
                    label.value = own_label.value
            for offset, mask, label in zip(offsets, masks, found, strict=True):
                (labels.at(*row) + start + offset).store(label.value, mask)

    def _arg_max(
        self, k: Builder, channels: Callable[[Index], Sequence[Vector]], beats: Callable[[Vector, Vector], Condition]
    ) -> tuple[list[Variable[Vector]], Condition]:
        """Return the labels of each vector, of which the first wins a tie, and whether any score may be NaN."""
        table, total, number = (
            TensorArgument.argument(k, "table", 1),
            Variable(k.vector(0)),
            Variable(k.vector(0, INT32)),
        )
        bests = [Variable(k.vector(-math.inf)) for _ in range(_VECTORS)]
        labels = [Variable(k.vector(0, INT32)) for _ in range(_VECTORS)]
        step = 1 if self.features is None else min(self.target.registers // 4, _ACCUMULATORS)
        with k.loop(0, self.classes, step) as first:

            def entries(row: Index) -> list[Vector]:
                return [(table.at(row) + first + column).splat() for column in range(step)]

            for scores in [channels(first)] if self.features is None else self.score(k, channels, entries):
                for score, best, label in zip(scores, bests, labels, strict=True):
                    wins = beats(score, best.value)
                    best.value, label.value = score.where(wins, best.value), number.value.where(wins, label.value)
                total.value += sum(scores[1:], scores[0])
                number.value += 1
        return labels, total.value.is_nan().any()


@dataclass(frozen=True)
class _BorderLabels(_Scoring):
    """Labels the points in the cells whose corners disagree. Vectors of scores lie along the classes.

    A task has a block of cells, and keeps the scores of the corners that it has needed in scratch memory.
    """

    @property
    def group(self) -> int:
        """The number of vectors of classes that are scored at once."""
        return ceil_div(vectors := ceil_div(self.classes, self.lanes), ceil_div(vectors, _ACCUMULATORS))

    @property
    def padded(self) -> int:
        return round_up(self.classes, self.group * self.lanes)

    def generate(self, k: Builder) -> None:
        corners = TensorArgument.argument(k, "corners", 3, self.label, INT32)
        cells, steps = k.argument_list("cells", 3), k.argument_list("steps", 3)
        known, own = section(k, "known", INT64), section(k, "own", INT64)
        with k.tasks() as task:
            blocks = task.digits(*(cells[axis].ceil_div(_TASK_CELLS[axis]) for axis in (1, 2)))
            starts = [block * length for block, length in zip(blocks, _TASK_CELLS, strict=True)]
            counts = [(n - start).min(length) for n, start, length in zip(cells, starts, _TASK_CELLS, strict=True)]
            with k.loop(0, _SLOTS, k.lanes) as slot:
                (known + slot).store(k.vector(0, INT64))
            with k.loops(*counts[:2]) as (i, j), k.loop(0, counts[2], k.lanes) as first:
                row, mask = corners.at(starts[0] + i, starts[1] + j, starts[2] + first), k.mask(0, counts[2] - first)
                label, *others = ((row + corners.offset(*_times(steps, corner))).load(mask) for corner in _CORNERS)
                second = label
                for other in others:
                    second = second.where(other.equals(label), other)
                with k.when((~second.equals(label)).any()):
                    own.store(label)
                    (own + k.lanes).store(second)
                    with k.loop(k.lanes) as lane, k.when(~own[lane].equals(own[lane + k.lanes])):
                        self._cell(k, starts, [i, j, first + lane], [own[lane], own[lane + k.lanes]])

    def _cell(self, k: Builder, starts: Sequence[Int], within: Sequence[Int], rivals: Sequence[Int]) -> None:
        """Label a cell's points. The `rivals` are two labels that its corners have."""
        cell, steps = [start + index for start, index in zip(starts, within, strict=True)], k.argument_list("steps", 3)
        spans = [[k.pointer(f"firsts{axis}", INT64)[cell[axis] + end] for end in (0, 1)] for axis in range(3)]
        with k.when(~_any([stop <= start for start, stop in spans])):
            slot, known = dot(list(map(k.index, _SLOT_STRIDES)), within), section(k, "known", INT64)
            with k.loops(2, 2, 2) as corner:
                place = slot + dot(corner, _SLOT_STRIDES)
                with k.when(known[place].equals(0)):
                    known[place] = 1
                    voxel = [index + shift for index, shift in zip(cell, _times(steps, corner), strict=True)]
                    self._keep_scores(k, voxel, section(k, "scores") + place * self.padded)
            scores = section(k, "scores") + slot * self.padded
            count = self._list_candidates(k, scores, rivals)
            with k.loop(*spans[0]) as i, k.loop(*spans[1]) as j, k.loop(*spans[2]) as column:
                label = self._point(k, scores, (i, j, column), count)
                TensorArgument.argument(k, "labels", 3, self.label).at(i, j, column).store(label, step=0)

    def _keep_scores(self, k: Builder, voxel: Sequence[Int], scores: Pointer) -> None:
        x, table = TensorArgument.argument(k, "x", 4, self.stored, self.dtype), TensorArgument.argument(k, "table", 1)
        if self.features is None:
            with k.loop(self.padded) as index:
                (scores + index).store(x.at(index.min(self.classes - 1), *voxel).splat(), step=0)
            return
        with k.loop(0, self.padded, self.group * k.lanes) as first:
            offsets = range(0, self.group * k.lanes, k.lanes)
            sums = self.score(
                k,
                lambda row: [x.at(row, *voxel).splat()],
                lambda row: [(table.at(row) + first + offset).load() for offset in offsets],
            )
            for offset, (total,) in zip(offsets, sums, strict=True):
                (scores + first + offset).store(total)

    def _list_candidates(self, k: Builder, scores: Pointer, rivals: Sequence[Int]) -> Int:
        """List the vectors with a class that can win, and count them.

        A class that is below the mean of the two rivals at all corners is so throughout the cell, and loses to one.
        """
        corners = [scores + self.padded * int(np.dot(corner, _SLOT_STRIDES)) for corner in _CORNERS]
        bars = [(corner + rivals[0]).splat() * 0.5 + (corner + rivals[1]).splat() * 0.5 for corner in corners]
        count = Variable(k.index(0))
        with k.loop(0, self.padded, k.lanes) as first:
            can_win = _any([~((corner + first).load() < bar) for corner, bar in zip(corners, bars, strict=True)])
            section(k, "candidates", INT64)[count.value] = first
            count.value += can_win.any().as_int()
        return count.value

    def _point(self, k: Builder, scores: Pointer, point: Sequence[Int], count: Int) -> Vector:
        """Return a point's label in every lane."""
        terms = [(scores, k.vector(1))]
        for axis, index in enumerate(point):
            sides, weights = k.pointer(f"sides{axis}", INT64), k.pointer(f"weights{axis}")
            ends = [
                (sides[2 * index + end] * _SLOT_STRIDES[axis], (weights + 2 * index + end).splat()) for end in (0, 1)
            ]
            terms = [(at + side * self.padded, w * own) for at, w in terms for side, own in ends]
        best, label = Variable(k.vector(-math.inf)), Variable(k.vector(0, INT32))
        with k.loop(count) as number:
            first = section(k, "candidates", INT64)[number]
            score = k.vector(0)
            for corner, weight in terms:
                score = (corner + first).load().fma(weight, score)
            score = k.vector(math.inf).where(score.is_nan(), score)
            wins = score > best.value
            best.value = score.where(wins, best.value)
            label.value = (k.lane_numbers(INT32) + k.vector(first, INT32)).where(wins, label.value)
        highest = _across_lanes(best.value, lambda a, b: a.where(a > b, b))
        return _across_lanes(
            label.value.where(best.value.equals(highest), self.classes), lambda a, b: a.where(a < b, b)
        )


def _times(steps: Sequence[Int], corner: Sequence[Index]) -> list[Int]:
    return [step * side for step, side in zip(steps, corner, strict=True)]


def _any(conditions: Sequence[Condition]) -> Condition:
    first, *others = conditions
    return first | _any(others) if others else first


def _across_lanes(vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    lanes = vector.k.lanes
    for shift in range(lanes.bit_length() - 1):
        vector = combine(vector, vector.shuffle(vector, [lane ^ 1 << shift for lane in range(lanes)]))
    return vector


def scratch_bytes(classes: int) -> int:
    """Return the most that a thread takes, with scores in float64."""
    return 8 * _SLOTS * (2 * classes + 32)


def _table(head: Head, kernel: _BorderLabels) -> Array:
    """Return the head's table, with each row on a cache line: a load that straddles two takes twice as long."""
    table = aligned_zeros((1 + head.weights.shape[1], round_up(kernel.padded, CACHE_LINE // 4)), kernel.dtype)
    table[...] = np.vstack([head.weights.T, head.bias])[:, np.minimum(np.arange(table.shape[1]), kernel.classes - 1)]
    return table


def interpolated_labels(x: Array, head: Head | None, places: Sequence[Array], dtype: DType, threads: int) -> Array:
    """Return the labels at the points of a grid, for scores or features x of shape (channels, depth, height, width).

    `places` gives the points along each axis, in ascending order and from 0 to the index of the last voxel.
    """
    x, shape, classes = with_dense_rows(x), x.shape[1:], len(x if head is None else head.bias)
    kind = jit.host_target(), lane_dtype(x.dtype), x.dtype, dtype, classes, None if head is None else len(x)
    borders, corners = _BorderLabels(*kind), np.empty(shape, dtype)
    arrays = {"x": x, "corners": corners, "table": _table(head, borders) if head else np.empty((0, 0))}
    call = KernelCall(
        _CornerLabels(*kind), shape[0] * shape[1], {"shape": shape}, {"channels": len(x) * _VECTORS * borders.lanes}
    )
    call_kernel(call, arrays, corners.size * classes, threads)

    cells, labels = [max(size - 1, 1) for size in shape], corners
    for axis, along in reversed(list(enumerate(places))):
        below, above = np.floor(along).astype(INT64), np.ceil(along).astype(INT64)
        cell = np.minimum(below, cells[axis] - 1)
        labels = labels.take(below, axis)
        # A point on a corner takes half of it twice, since a weight of 0 would turn an infinite score into NaN.
        share = np.where(below == above, 0.5, along - below)
        arrays[f"firsts{axis}"] = np.searchsorted(cell, np.arange(cells[axis] + 1)).astype(INT64)
        arrays[f"sides{axis}"] = np.stack([below - cell, above - cell], 1)
        arrays[f"weights{axis}"] = np.stack([1 - share, share], 1).astype(borders.dtype)
    words = 8 // borders.dtype.itemsize
    sections = {"known": words * (_SLOTS + borders.lanes), "own": words * 2 * borders.lanes}
    sections |= {"candidates": words * (borders.padded + 1), "scores": _SLOTS * borders.padded}
    tasks = math.prod(map(ceil_div, cells, _TASK_CELLS))
    call = KernelCall(borders, tasks, {"cells": cells, "steps": [min(size - 1, 1) for size in shape]}, sections)
    call_kernel(call, arrays | {"labels": labels}, corners.size * classes, threads)
    return labels

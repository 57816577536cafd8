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
from voxelith.shapes.dtypes import INT32, INT64, Array, DType
from voxelith.shapes.rounding import ceil_div, round_up

_ACCUMULATORS = 8
_TASK_CELLS = (4, 4, 32)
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
        self, k: Builder, columns: int, feature: Callable[[Index], Vector], entry: Callable[..., Vector]
    ) -> list[Vector]:
        """Return the head's sums for so many columns, where `entry(row, column)` reads the table."""
        assert self.features is not None
        sums = [Variable(entry(self.features, column)) for column in range(columns)]
        with k.loop(self.features) as row:
            value = feature(row)
            for column, total in enumerate(sums):
                total.value = value.fma(entry(row, column), total.value)
        return [total.value for total in sums]


@dataclass(frozen=True)
class _CornerLabels(_Scoring):
    """Takes the arg-max at each voxel. Vectors lie along the voxels."""

    def generate(self, k: Builder) -> None:
        x = TensorArgument.argument(k, "x", 3, self.stored, self.dtype)
        labels, table = TensorArgument.argument(k, "corners", 2, self.label), TensorArgument.argument(k, "table", 1)
        _, height, width = k.argument_list("shape", 3)
        with k.tasks() as task:
            row = task.digits(height)
            for index, mask in k.vectors(width):
                label = self._label(k, lambda f, at=index, mask=mask: (x.at(f, *row) + at).load(mask), table)
                (labels.at(*row) + index).store(label, mask)

    def _label(self, k: Builder, feature: Callable[..., Vector], table: TensorArgument) -> Vector:
        best, label = Variable(k.vector(-math.inf)), Variable(k.vector(0, INT32))
        step = 1 if self.features is None else _ACCUMULATORS
        with k.loop(0, self.classes, step) as first:
            if self.features is None:
                scores = [feature(first)]
            else:
                scores = self.score(k, step, feature, lambda row, column: (table.at(row) + first + column).splat())
            for column, score in enumerate(scores):
                wins = ~(score <= best.value) & ~best.value.is_nan()  # The first wins a tie, and NaN beats any number.
                best.value = score.where(wins, best.value)
                label.value = k.vector(first + column, INT32).where(wins, label.value)
        return label.value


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
                differs = _any([~other.equals(label) for other in others])
                with k.when(differs.any()):
                    own.store(label.where(differs, -1))
                    with k.loop(k.lanes) as lane, k.when(own[lane] > -1):
                        self._cell(k, starts, [i, j, first + lane], own[lane])

    def _cell(self, k: Builder, starts: Sequence[Int], within: Sequence[Int], rival: Int) -> None:
        """Label a cell's points. `rival` is the label of one of its corners."""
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
            count = self._list_candidates(k, scores, rival)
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
            sums = self.score(
                k,
                self.group,
                lambda row: x.at(row, *voxel).splat(),
                lambda row, column: (table.at(row) + first + column * k.lanes).load(),
            )
            for column, total in enumerate(sums):
                (scores + first + column * k.lanes).store(total)

    def _list_candidates(self, k: Builder, scores: Pointer, rival: Int) -> Int:
        """List the vectors with a class that can win, and count them. One below the rival at all corners cannot."""
        corners = [scores + self.padded * int(np.dot(corner, _SLOT_STRIDES)) for corner in _CORNERS]
        bars, count = [(corner + rival).splat() for corner in corners], Variable(k.index(0))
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


def interpolated_labels(x: Array, head: Head | None, places: Sequence[Array], dtype: DType, threads: int) -> Array:
    """Return the labels at the points of a grid, for scores or features x of shape (channels, depth, height, width).

    `places` gives the points along each axis, in ascending order and from 0 to the index of the last voxel.
    """
    x, shape, classes = with_dense_rows(x), x.shape[1:], len(x if head is None else head.bias)
    kind = jit.host_target(), lane_dtype(x.dtype), x.dtype, dtype, classes, None if head is None else len(x)
    borders, corners = _BorderLabels(*kind), np.empty(shape, dtype)
    table = np.zeros((1, 1)) if head is None else np.vstack([head.weights.T, head.bias])
    table = table[:, np.minimum(np.arange(borders.padded + _ACCUMULATORS), table.shape[1] - 1)]
    arrays = {"x": x, "corners": corners, "table": np.ascontiguousarray(table, borders.dtype)}
    call = KernelCall(_CornerLabels(*kind), shape[0] * shape[1], {"shape": shape})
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
    sections = {"known": words * (_SLOTS + borders.lanes), "own": words * borders.lanes}
    sections |= {"candidates": words * (borders.padded + 1), "scores": _SLOTS * borders.padded}
    tasks = math.prod(map(ceil_div, cells, _TASK_CELLS))
    call = KernelCall(borders, tasks, {"cells": cells, "steps": [min(size - 1, 1) for size in shape]}, sections)
    call_kernel(call, arrays | {"labels": labels}, corners.size * classes, threads)
    return labels

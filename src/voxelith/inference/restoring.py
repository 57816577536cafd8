"""Brings scores back to the input's grid before they become labels, which gives smooth borders.

The scores of all classes exist at full size only for one block at a time. For a plain arg-max they are not even
interpolated, except on the borders between labels.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from voxelith.backends.cpu.kernels.volumes.labelling import Head, interpolated_labels, scratch_bytes
from voxelith.inference.label_rule import LabelRule
from voxelith.inference.recipe.step import Context
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Box, cut, shape_of, slices
from voxelith.volumes.arrays.pieces import PIECE_ELEMENTS, Sliceable, View, empty_in_order, fill_block, read_piece
from voxelith.volumes.arrays.resampling import Line, Resampled

_BLOCK_SCORES = 4 * PIECE_ELEMENTS
_THICKNESS = 16  # of a block, among the scores. Each face costs one more layer of them.


def restored(
    rule: LabelRule, head: Head | None, context: Context, scores: Sliceable, lines: Sequence[Line]
) -> Sliceable:
    """Return what the rule makes of scores that are interpolated along these lines, and 0 beyond them.

    With a `head`, the scores are its input.
    """
    inside = [
        np.flatnonzero(~line.is_outside(line.places(range(line.size)), size))
        for line, size in zip(lines, scores.shape[1:], strict=True)
    ]
    inner = [
        replace(line, size=len(at), start=line.start + at[0] * line.step)
        for line, at in zip(lines, inside, strict=True)
    ]
    if rule.is_arg_max:
        view: Sliceable = _InterpolatedLabels(scores, head, inner, context.threads)
    else:
        from voxelith.inference.scores import RuleApplied  # It needs the compiler.

        view = RuleApplied(
            Resampled(scores, inner, "linear", 0, scores.dtype, context.threads), rule, context.threads, head
        )
    result = context.computed(view, even_on_disk=True)  # A writer's thin slabs would each need a thick one of scores.
    if all(line.size == own.size for line, own in zip(lines, inner, strict=True)):
        return result
    padding = [Line(line.size, -int(at[0]), 1, 0) for line, at in zip(lines, inside, strict=True)]
    return Resampled(result, padding, "nearest", 0, result.dtype)


class _InterpolatedLabels(View):
    def __init__(self, scores: Sliceable, head: Head | None, lines: Sequence[Line], threads: int) -> None:
        channels, *grid = scores.shape
        classes = channels if head is None else len(head.bias)
        super().__init__([scores], [line.size for line in lines], np.min_scalar_type(classes - 1))
        self._head, self._lines, self._threads = head, lines, threads
        self.order = tuple(axis - 1 for axis in self.order if axis)
        density = math.prod(max(1 / line.step, 1) for line in lines)
        voxels = max(int(min(_BLOCK_SCORES / channels, 2 * PIECE_ELEMENTS / density)), 1)
        hull = fill_block(grid, [min(_THICKNESS, math.ceil(voxels ** (1 / 3)))] * 3, self.order, voxels)
        axes = zip(hull, grid, lines, strict=True)
        self.chunks = tuple(line.size if n == size else max(int(n / line.step), 1) for n, size, line in axes)
        self.working_bytes += 3 * channels * math.prod(n + 2 for n in hull) * scores.dtype.itemsize
        self.working_bytes += threads * scratch_bytes(classes)

    def read(self, box: Box) -> Array:
        (scores,), labels = self.sources, empty_in_order(shape_of(box), self.dtype, self.order)
        for block in cut(box, self.chunks):
            axes = zip(self._lines, block, scores.shape[1:], strict=True)
            places = [np.clip(line.places(cells), 0, size - 1) for line, cells, size in axes]
            hull = [range(math.floor(along[0]), math.ceil(along[-1]) + 1) for along in places]
            piece = read_piece(scores, (range(scores.shape[0]), *hull)).transpose(0, *(1 + n for n in self.order))
            within = [places[axis] - hull[axis].start for axis in self.order]
            found = interpolated_labels(piece, self._head, within, self.dtype, self._threads)
            labels[slices(block, box)] = found.transpose(np.argsort(self.order))
        return labels

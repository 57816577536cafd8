"""Padding with a constant, or with the input's own elements."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from voxelith.ir import Footprint, Gradients, Node, Reach, Value, Values, register
from voxelith.ops.axis_maps import Border
from voxelith.ops.elementwise import Scalar, check_fits
from voxelith.ops.resample import Resample, transposed
from voxelith.ops.slicing import Cut, Slice, take
from voxelith.ops.views import Rearrangement
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import Array

# NumPy's name for each padding mode, looked up by NumPy's name or by PyTorch's.
MODES = {
    **{mode: mode for mode in ("constant", "edge", "reflect", "symmetric", "wrap")},
    **{"zeros": "constant", "replicate": "edge", "circular": "wrap"},
}


@register
class Pad(Rearrangement):
    """Pads the given axes, or else the spatial ones. In an array of fewer than three axes, all count as spatial.

    If `may_be_all`, as many pairs as the array has axes pad every axis. Padding may be longer than the axis, as in
    NumPy. Negative padding crops, before the rest is added.
    """

    name = "pad"

    pads: int | tuple[tuple[int, int], ...]
    mode: str = "constant"
    value: Scalar = Scalar(0)
    axes: tuple[int, ...] | None = None
    channels_last: bool = False
    may_be_all: bool = False

    def _axes(self, rank: int) -> Sequence[int]:
        if self.axes is not None:
            return [axis % rank for axis in self.axes]
        if rank < 3 or (self.may_be_all and not isinstance(self.pads, int) and len(self.pads) == rank):
            return range(rank)
        return range(1, rank - 1) if self.channels_last else range(2, rank)

    def all_pads(self, rank: int) -> list[tuple[int, int]]:
        axes = self._axes(rank)
        pads = [(self.pads, self.pads)] * len(axes) if isinstance(self.pads, int) else self.pads
        return [pads[axes.index(axis)] if axis in axes else (0, 0) for axis in range(rank)]

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        s.gives_dtype(y, [x], lambda dtypes: check_fits(self.value.value, dtypes[0]))
        if (rank := s.same_rank(x, y)) is None:
            return
        s.axes(x, self.axes or ())
        if not isinstance(self.pads, int) and len(self.pads) != (count := len(self._axes(rank))):
            s.fail(f"needs one padding, a number or a pair, for each of {count} axes, but was given {len(self.pads)}")
        for axis, pads in enumerate(self.all_pads(rank)):
            s.at_least(x[axis] + sum(pads), 0, partial(_cropped_away, x, axis))
            s.gives(y, axis, x[axis] + sum(pads))
            if self.mode != "constant" and pads != (0, 0) and None not in (adds := [s.holds(pad) for pad in pads]):
                left = x[axis] + sum(pad for pad, is_added in zip(pads, adds, strict=True) if not is_added)
                s.at_least(left, 1, partial(self._nothing_to_repeat, x, axis))

    def _nothing_to_repeat(self, x: Operand, axis: int, size: Dim, _: Dim) -> str:
        return f"needs elements for mode {self.mode!r}, but {x} has {size} on axis {axis}"

    def reference(self, *inputs: Array) -> tuple[Array]:
        (x,), options = inputs, {"constant_values": self.value.value} if self.mode == "constant" else {}
        cuts, pads = self._crop_and_pad(x.shape)
        return (np.pad(*Slice(cuts).reference(x), pads, self.mode, **options) if x.ndim else x,)  # type: ignore[call-overload]

    def _crop_and_pad(self, shape: Sequence[int]) -> tuple[tuple[Cut, ...], tuple[tuple[int, int], ...]]:
        cuts, pads = [], []
        for axis, (size, (before, after)) in enumerate(zip(shape, self.all_pads(len(shape)), strict=True)):
            cuts.append(cut := Cut(axis, max(-before, 0), max(size + min(after, 0), 0)))
            added = size + before + after - len(cut.of(size))
            pads.append((first := min(max(before, 0), added), added - first))
        return tuple(cuts), tuple(pads)

    def expand(self, node: Node) -> Values | None:
        (x,), (cuts, pads) = node.inputs, self._crop_and_pad(node.inputs[0].shape)
        if not any(map(any, pads)):
            return (take(x, *cuts),)
        if list(pads) == self.all_pads(len(pads)):
            return None
        return (replace(self, pads=pads, axes=tuple(range(len(pads))))(take(x, *cuts)),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        pads = enumerate(self.all_pads(len(node.inputs[0].shape)))
        return [{axis: Reach(axis, -a, -a) for axis, (a, b) in pads if self.mode != "wrap" or not (a or b)}]

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        axes = list(zip(node.inputs[0].shape, self.all_pads(len(dy.shape)), strict=True))
        if self.mode == "constant":
            return (take(dy, *(Cut(axis, pads[0], pads[0] + size) for axis, (size, pads) in enumerate(axes))),)
        maps = (Border(size, size + sum(pads), pads[0], self.mode) if any(pads) else None for size, pads in axes)
        return (Resample(transposed(tuple(maps)), dy.dtype)(dy),)


def _cropped_away(x: Operand, axis: int, left: Dim, _: Dim) -> str:
    return f"crops {-left} more cells than {x} has on axis {axis}"


def pad_spatial(x: Value, pads: Sequence[tuple[int, int]], mode: str = "constant") -> Value:
    return Pad(tuple(pads), mode)(x) if any(map(any, pads)) else x

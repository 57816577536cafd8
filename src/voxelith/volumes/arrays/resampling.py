"""A sliceable array on another grid with the same directions, interpolated one axis at a time as it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxelith.backends.cpu.kernels.volumes.interpolation import interpolate
from voxelith.shapes.dtypes import FLOAT64
from voxelith.volumes.arrays.boxes import Box, cut, shape_of, slices
from voxelith.volumes.arrays.pieces import PIECE_ELEMENTS, Sliceable, View, empty_in_order, fill_block, read_box

INTERPOLATIONS = ("nearest", "linear", "cubic")

SLACK = 1e-3  # of a cell. Formats round a spacing differently, and that must decide no tie.
_POLE = math.sqrt(3) - 2
_CUBIC_REACH = 12  # cells. The pole's power is then below float32's rounding.
_COPIES = 4  # of a piece: its source, the last axis's result, a term and their sum


@dataclass(frozen=True)
class Line:
    """One axis of a new grid, with `size` cells.

    Cell o lies at start + o × step among the source's cells, and has the fill if that is more than `margin` beyond
    their centres.
    """

    size: int
    start: float
    step: float
    margin: float = math.inf

    @property
    def is_shift(self) -> bool:
        return self.step == 1 and self.start == round(self.start)

    def inverse(self, size: int, margin: float) -> Line:
        return Line(size, -self.start / self.step, 1 / self.step, margin)

    def places(self, cells: range) -> NDArray[np.float64]:
        return self.start + self.step * np.arange(cells.start, cells.stop, dtype=np.float64)

    def is_outside(self, places: NDArray[np.float64], size: int) -> NDArray[np.bool_]:
        """Tell which of these places have the fill, for a source with so many cells."""
        return (places < -self.margin - SLACK) | (places > size - 1 + self.margin + SLACK)


@dataclass(frozen=True)
class Stretched(Line):
    """An axis whose outer edges are the source's, as in scikit-image's `resize`. A spline sees the last cell repeated.

    If it `is_nearest`, its cells lie on the nearest of the source's, whatever the interpolation.
    """

    is_nearest: bool = False

    @staticmethod
    def between(old: int, new: int, is_nearest: bool = False) -> Stretched:
        return Stretched(new, old / new / 2 - 0.5, old / new, is_nearest=is_nearest)

    def places(self, cells: range) -> NDArray[np.float64]:
        # Rounding decides which of two equally near cells is taken, so this is computed in SciPy's order.
        places = (np.arange(cells.start, cells.stop) + 0.5) * self.step - 0.5
        return np.floor(places + 0.5) if self.is_nearest else places


def _taps(line: Line, outputs: range, size: int, interpolation: str) -> tuple[NDArray[np.intp], NDArray[Any] | None]:
    """Return the cells that each output draws on, and their weights, both with the shape (taps, outputs)."""
    is_stretched = isinstance(line, Stretched)
    if line.is_shift or (isinstance(line, Stretched) and line.is_nearest):
        interpolation = "nearest"
    places = line.places(outputs)
    places = places if is_stretched and interpolation == "cubic" else np.clip(places, 0, size - 1)
    if interpolation == "nearest":
        return np.floor(places + 0.5 + SLACK).astype(np.intp)[None], None
    below = np.floor(places).astype(np.intp)
    if interpolation == "linear":
        return np.stack([below, np.ceil(places).astype(np.intp)]), np.stack([1 - (places - below), places - below])
    cells, period = below + np.arange(1 - _CUBIC_REACH, _CUBIC_REACH + 1)[:, None], max(2 * size - 2, 1)
    weights = _cardinal_spline(places - cells)
    mirrored = np.minimum(cells % period, -cells % period)
    return np.clip(cells, 0, size - 1) if is_stretched else mirrored, weights / weights.sum(0)


def _cardinal_spline(x: NDArray[Any]) -> NDArray[Any]:
    """Evaluate the cubic spline that is 1 at 0 and 0 at other whole numbers.

    It is the sum of √3 pole^|k| B(x − k), where B is the B-spline.
    """
    knots = np.floor(x).astype(np.intp) + np.arange(-1, 3)[:, None, None]
    b_spline = (np.maximum(2 - abs(x - knots), 0) ** 3 - 4 * np.maximum(1 - abs(x - knots), 0) ** 3) / 6
    return (math.sqrt(3) * _POLE ** abs(knots) * b_spline).sum(0)


class Resampled(View):
    """`lines` are for the last axes. Interpolation is in float64, so the result does not depend on the stored dtype."""

    def __init__(
        self, array: Sliceable, lines: Sequence[Line], interpolation: str, fill: float, dtype: Any, threads: int = 1
    ) -> None:
        self._lines, self._threads = dict(enumerate(lines, len(array.shape) - len(lines))), threads
        self._interpolation, self._fill, by_axis = interpolation, fill, self._lines
        shape = [by_axis[axis].size if axis in by_axis else size for axis, size in enumerate(array.shape)]
        super().__init__([array], shape, dtype)
        steps = [by_axis[axis].step if axis in by_axis else 1 for axis in range(len(shape))]
        # A block has about a piece of the source behind it, and is thick, since each face costs a halo.
        thick = [max(chunk / step, 1) for chunk, step in zip(self.chunks, steps, strict=True)]
        for axis in (axis for axis, line in by_axis.items() if not line.is_shift):
            thick[axis] = max(thick[axis], (4 * _CUBIC_REACH if interpolation == "cubic" else 8) / steps[axis])
        elements = int(PIECE_ELEMENTS / math.prod(max(step, 1) for step in steps))
        self.chunks = fill_block(shape, [min(round(n), 128) for n in thick], self.order, elements)
        self.working_bytes += _COPIES * 8 * min(PIECE_ELEMENTS, max(math.prod(shape), math.prod(array.shape)))

    def read(self, box: Box) -> NDArray[Any]:
        piece = empty_in_order(shape_of(box), self.dtype, self.order)
        for block in cut(box, self.chunks):
            piece[slices(block, box)] = self._block(block)
        return piece

    def _block(self, box: Box) -> NDArray[Any]:
        (array,), hull, taps, outside = self.sources, list(box), {}, {}
        for axis, line in self._lines.items():
            taps[axis] = _taps(line, box[axis], array.shape[axis], self._interpolation)
            outside[axis] = line.is_outside(line.places(box[axis]), array.shape[axis])
            hull[axis] = range(taps[axis][0].min(), taps[axis][0].max() + 1)
        if any(beyond.all() for beyond in outside.values()):
            return np.full(shape_of(box), self._fill, self.dtype)

        # With the axes in the order of storage, and the one that shrinks most first.
        piece = np.empty([len(hull[axis]) for axis in self.order], array.dtype)
        read_box(array, tuple(hull), piece.transpose(back := np.argsort(self.order)))
        for axis in sorted(taps, key=lambda axis: -self._lines[axis].step):
            cells, weights = taps[axis]
            if weights is None:
                piece = piece.take(cells[0] - hull[axis].start, back[axis])
            else:
                piece = interpolate(piece, back[axis], cells - hull[axis].start, weights, FLOAT64, self._threads)
        piece = piece.astype(self.dtype, copy=False).transpose(back)
        for axis, beyond in outside.items():
            np.moveaxis(piece, axis, 0)[beyond] = self._fill
        return piece

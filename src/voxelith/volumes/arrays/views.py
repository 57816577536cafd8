"""Any sliceable array with its axes rearranged, or joined to others, without reading it."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxelith.volumes.arrays.boxes import Box, shape_of, slices
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, View, read_box, read_piece


def arranged(
    array: Sliceable, axes: Sequence[int | None], flipped: Collection[int] = (), fixed: Mapping[int, int] = {}
) -> Sliceable:
    """Axis n is the array's `axes[n]`, or a new one for None, and runs backwards if n is `flipped`.

    The array's other axes are taken at their index in `fixed`, or at 0.
    """
    if list(axes) == list(range(len(array.shape))) and not flipped:
        return array
    if not isinstance(array, np.ndarray):
        return _Arranged(array, axes, flipped, fixed)
    return _turned(axes, flipped, array[tuple(slice(fixed.get(axis, 0), None) for axis in range(array.ndim))])


def _turned(axes: Sequence[int | None], flipped: Collection[int], array: NDArray[Any]) -> NDArray[Any]:
    kept = [axis for axis in axes if axis is not None]
    turned = array.transpose(*kept, *(axis for axis in range(array.ndim) if axis not in kept))
    index = (None if axis is None else slice(None, None, -1 if n in flipped else 1) for n, axis in enumerate(axes))
    return turned[(*index, *[0] * (array.ndim - len(kept)))]


class _Arranged(View):
    def __init__(
        self, array: Sliceable, axes: Sequence[int | None], flipped: Collection[int], fixed: Mapping[int, int]
    ) -> None:
        super().__init__([array], [1 if axis is None else array.shape[axis] for axis in axes], array.dtype)
        self._axes, self._flipped, self._fixed = list(axes), flipped, fixed
        self.chunks = tuple(1 if axis is None else self.chunks[axis] for axis in axes)
        self.order = tuple(sorted(range(len(axes)), key=lambda n: [None, *self.order].index(axes[n])))

    def read(self, box: Box) -> NDArray[Any]:
        (array,) = self.sources
        own = [range(at := self._fixed.get(axis, 0), at + 1) for axis in range(len(array.shape))]
        for n, (axis, cells, size) in enumerate(zip(self._axes, box, self.shape, strict=True)):
            if axis is not None:
                own[axis] = range(size - cells.stop, size - cells.start) if n in self._flipped else cells
        return _turned(self._axes, self._flipped, read_piece(array, tuple(own)))


def cropped(array: Sliceable, box: Box) -> Sliceable:
    return array[slices(box)] if isinstance(array, np.ndarray) else _Cropped(array, box)


class _Cropped(View):
    def __init__(self, array: Sliceable, box: Box) -> None:
        super().__init__([array], shape_of(box), array.dtype)
        self._box = box

    def read(self, box: Box) -> NDArray[Any]:
        own = (cells[at.start : at.stop] for cells, at in zip(self._box, box, strict=True))
        return read_piece(self.sources[0], tuple(own))


class Stacked(View):
    """Arrays of one shape, along a new first axis."""

    def __init__(self, arrays: Sequence[Sliceable]) -> None:
        super().__init__(arrays, (len(arrays), *arrays[0].shape), np.result_type(*(array.dtype for array in arrays)))
        self.chunks, self.order = (1, *self.chunks), (0, *(1 + axis for axis in self.order))

    def read(self, box: Box) -> NDArray[Any]:
        piece = np.empty(shape_of(box), self.dtype)
        for into, index in zip(piece, box[0], strict=True):
            read_box(self.sources[index], box[1:], into)
        return piece


def layers(array: Sliceable) -> list[Sliceable]:
    """Split an array along its first axis, into the views that `Stacked` would join again."""
    return [arranged(array, range(1, len(array.shape)), fixed={0: index}) for index in range(array.shape[0])]


def converted(array: Sliceable, dtype: Any) -> Sliceable:
    return array if array.dtype == dtype else Mapped(array, partial(_converted, dtype), dtype)


def _converted(dtype: Any, piece: NDArray[Any], _: Box) -> NDArray[Any]:
    return piece.astype(dtype)

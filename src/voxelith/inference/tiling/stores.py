"""Where a job's arrays are: the caller's input and result, and between stages in memory or in scratch files."""

import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from voxelith.errors import OutputError, VolumeError
from voxelith.inference.tiling.stage import Store, TiledArray
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import Array, DType, is_float
from voxelith.system.files import predates_boot, remove, write_whole
from voxelith.system.memory import fresh_bytes
from voxelith.volumes.arrays.boxes import Box, Grid, Index, common, shape_of, slices, whole, within
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, is_mapped, read_box, write_box
from voxelith.volumes.arrays.scratch import writing_scratch


def _read_converted(array: Sliceable, box: Box, into: Array) -> None:
    """Read a box into an array of the network's dtype. The source may lack leading axes of size 1."""
    missing = len(box) - len(array.shape)
    if not is_float(into.dtype) and not np.can_cast(array.dtype, into.dtype):
        array = Mapped(array, partial(_exactly, into.dtype), into.dtype)
    try:
        with np.errstate(over="raise"):
            read_box(array, box[missing:], into[(0,) * missing + (...,)])
    except FloatingPointError as error:
        raise VolumeError(f"The volume has values too large for the network's {into.dtype}.") from error


def _exactly(dtype: DType, piece: Array, _: Box) -> Array:
    with np.errstate(invalid="ignore"):
        if not np.array_equal(converted := piece.astype(dtype), piece):
            raise VolumeError(f"The volume has values that the network's {dtype} cannot hold.")
    return converted


class Input(Store):
    def __init__(self, array: Sliceable) -> None:
        self._array = array

    def read(self, box: Box, into: Array) -> Array:
        array = self._array
        is_all = is_at_hand(array, into.dtype) and np.prod(array.shape) == into.size
        if is_all and _same_layout(own := np.asarray(array).reshape(into.shape), into):
            return own
        _read_converted(array, box, into)
        return into


def _same_layout(a: Array, b: Array) -> bool:
    return all(size == 1 or first == second for size, first, second in zip(a.shape, a.strides, b.strides, strict=True))


def is_at_hand(array: Sliceable, dtype: DType) -> bool:
    """Tell whether kernels can read an array as it is, with no copy."""
    is_plain = isinstance(array, np.ndarray) and not is_mapped(array) and array.flags.aligned and array.flags.forc
    return is_plain and array.dtype == dtype


class Output(Store):
    """`is_written` tells of a box of the array whether an earlier run wrote it."""

    def __init__(self, array: Any, name: str = "the result", is_written: Callable[[Box], bool] | None = None) -> None:
        self._array, self._name, self._is_written = array, name, is_written

    def write(self, box: Box, data: Array) -> None:
        missing = len(box) - len(self._array.shape)
        try:
            with np.errstate(over="raise"):
                write_box(self._array, box[missing:], data[(0,) * missing + (...,)])
        except FloatingPointError as error:
            raise OutputError(f"Cannot write {self._name}: it has values too large for {self._array.dtype}.") from error
        except (OSError, RuntimeError, ValueError) as error:
            raise OutputError(f"Cannot write {self._name}: {getattr(error, 'strerror', None) or error}.") from error

    def has(self, box: Box) -> bool:
        return bool(self._is_written and self._is_written(box[len(box) - len(self._array.shape) :]))


class Held(Store):
    """One box of an array, by default all. If it `adopts`, data that covers it is kept instead of copied."""

    def __init__(self, blocks: TiledArray, adopts: bool = False, box: Box | None = None) -> None:
        self._box, self._dtype, self._adopts = whole(blocks.grid.shape) if box is None else box, blocks.dtype, adopts
        self._array: Array | None = None

    @property
    def array(self) -> Array:
        if self._array is None:
            like = Tensor.dense(shape_of(self._box), self._dtype)
            self._array = like.over(fresh_bytes(like.nbytes))
        return self._array

    def read(self, box: Box, into: Array) -> Array:
        if box == self._box:
            return self.array
        into[...] = self.array[slices(box, self._box)]
        return into

    def write(self, box: Box, data: Array) -> None:
        if self._adopts and box == self._box:
            self._array = data
        else:
            self.array[slices(box, self._box)] = data

    def drop(self) -> None:
        self._array = None


class _Tiled(Store):
    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    def tile(self, index: Index) -> Sliceable:
        raise NotImplementedError

    def read(self, box: Box, into: Array) -> Array:
        for index in self.grid.touching(box):
            tile = self.grid.box(index)
            part = common(box, tile)
            place: Any = (..., *slices(part, box))  # It gives a view even of an array with no axes.
            _read_converted(self.tile(index), within(part, tile), into[place])
        return into


class Given(_Tiled):
    """A store of just those tiles that one reader needs."""

    def __init__(self, grid: Grid, tiles: Mapping[Index, Array]) -> None:
        super().__init__(grid)
        self._tiles = tiles

    def tile(self, index: Index) -> Array:
        return np.asarray(self._tiles[index])


class Filed(_Tiled):
    """A file for each tile, which appears whole or not at all. So any process may write one, and even twice."""

    def __init__(self, blocks: TiledArray, folder: Path) -> None:
        super().__init__(blocks.grid)
        self._dtype, self._folder = blocks.dtype, folder

    def _path(self, index: Index) -> Path:
        return self._folder / "-".join(["tile", *map(str, index)])

    def tile(self, index: Index) -> Array:
        try:
            return np.memmap(self._path(index), self._dtype, "r", shape=shape_of(self.grid.box(index)) or 1).reshape(
                shape_of(self.grid.box(index))
            )
        except (OSError, ValueError) as error:
            raise OutputError(
                f"The scratch file {str(self._path(index))!r} is missing or cut short. Nothing may clean the scratch "
                "folder during a run, and all workers must share it."
            ) from error

    def read(self, box: Box, into: Array) -> Array:
        try:
            return super().read(box, into)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold a tile's map, and Windows would keep its file.
            raise

    def write(self, box: Box, data: Array) -> None:
        for index in self.grid.touching(box):
            with writing_scratch(self._folder.parent.parent):
                self._folder.mkdir(exist_ok=True)
                write_whole(self._path(index), data.reshape(-1).view(np.uint8))

    def has(self, box: Box) -> bool:
        def is_whole(index: Index) -> bool:
            path, size = self._path(index), int(np.prod(shape_of(self.grid.box(index)))) * self._dtype.itemsize
            return path.is_file() and path.stat().st_size == size and not predates_boot(path)

        return all(map(is_whole, self.grid.touching(box)))

    def drop(self) -> None:
        remove(self._folder)

"""The input of a convolution as a matrix that is never stored (implicit im2col).

The matrix has a row for each output voxel, and a column for each tap and channel. A tile of it is loaded straight from
the input.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from voxelith.backends.cuda.conv.layer import BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, SPATIAL, WIDTH, Layer
from voxelith.backends.cuda.conv.operands import in_vectors
from voxelith.backends.cuda.kernel import KernelBuilder
from voxelith.backends.cuda.layouts import extent, has_vectors_along, vector_lanes
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.tiles import GpuTile, Index, Mask, along, every
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import DType

_FEW_CHANNEL_BYTES = 4  # Padded to a vector, so few channels would be mostly zeros.

Indices: TypeAlias = Mapping[int, Index]


class UnfoldedRows(NamedTuple):
    origins: Indices
    offset: Index
    exist: Mask


def source_of(builder: PlanBuilder, layer: Layer, dtype: DType) -> Tensor:
    """Return the input, with its channels in whole vectors unless they are few or each element is read only once."""
    is_gathered = layer.taps == 1 or layer.channels * dtype.itemsize <= _FEW_CHANNEL_BYTES
    return layer.x if is_gathered else in_vectors(builder, layer.x, dtype)


def vector_of(x: Tensor, dtype: DType) -> int:
    """Return how many channels of a voxel are loaded at once."""
    return vector_lanes(dtype) if x.dtype == dtype and has_vectors_along(x, CHANNEL) else 1


def pitch_of(x: Tensor, dtype: DType) -> int:
    """Return the number of the matrix's columns for one tap."""
    return extent(x, CHANNEL) if vector_of(x, dtype) > 1 else x.shape[CHANNEL]


def row_count(layer: Layer, planes: int) -> int:
    return layer.voxels // layer.y.shape[DEPTH] * layer.windows[DEPTH].runs(planes)


def numbered(k: KernelBuilder, block: Index, count: int, axis: int) -> GpuTile:
    """Return the indices in a block of `count` rows or columns, as a tile along that axis of a matrix."""
    return along(k.lanes(count), axis) + block * count


def voxels(k: KernelBuilder, layer: Layer, numbers: GpuTile, planes: int = 1, vector: int = 1) -> Indices:
    """Return the output voxels of the rows with these numbers.

    With several `planes`, a row stands for a run. `vector` must divide the width.
    """
    depth = layer.windows[DEPTH]
    sizes = [layer.y.shape[BATCH], depth.runs(planes), layer.y.shape[HEIGHT], layer.y.shape[WIDTH] // vector]
    batch, run, row, column = k.unravel(numbers // vector, sizes)
    column = column * vector + (numbers % vector if vector > 1 else 0)
    return {BATCH: batch, DEPTH: depth.first(k, run, planes), HEIGHT: row, WIDTH: column}


class Unfolded:
    """The unfolded input. Its columns hold the taps along `axes`, and zeros where the channels are padded."""

    def __init__(
        self, k: KernelBuilder, layer: Layer, group: Index, dtype: DType, axes: Sequence[int] = SPATIAL
    ) -> None:
        self._k, self._layer, self._group, self._dtype, self._axes = k, layer, group, dtype, axes
        self._vector, self._pitch = vector_of(layer.x, dtype), pitch_of(layer.x, dtype)
        self._kernel = [layer.windows[axis].kernel for axis in axes]
        self.columns = math.prod(self._kernel) * self._pitch
        # Neighbouring threads take neighbouring places along a tile's last axis.
        self._row_axis = int(self._vector == 1)

    def rows(self, block: Index, count: int, planes: int = 1) -> UnfoldedRows:
        k, layer = self._k, self._layer
        outputs = voxels(k, layer, numbered(k, block, count, self._row_axis), planes)
        origins = {axis: window.origin(k, outputs[axis]) for axis, window in layer.windows.items()}
        offset = k.offset(layer.x, {BATCH: outputs[BATCH], GROUP: self._group, **origins}.items())
        exist = k.index(outputs[BATCH]) < k.number(layer.x.shape[BATCH])
        return UnfoldedRows(origins, offset, exist)

    def load(self, rows: UnfoldedRows, block: Index, count: int, plane: int | None = None) -> GpuTile:
        """Load a block of `count` columns. If the depth is not among the axes, `plane` picks a run's input plane."""
        k, layer = self._k, self._layer
        taps, channel, exist = self._taps(block, count)
        steps = {**taps, **({} if plane is None else {DEPTH: plane})}
        shifts = {axis: layer.windows[axis].shift(k, step) for axis, step in steps.items()}
        masks = [rows.exist, exist]
        for axis, window in reversed(list(layer.windows.items())):
            if window.is_padded or axis not in self._axes:
                masks.append(k.index(rows.origins[axis] + shifts[axis]).is_index_into(window.size(k)))
        offset = rows.offset + k.offset(layer.x, [*shifts.items(), (CHANNEL, channel)])
        tile = k.load(layer.x, offset, every(*masks), keeps_halves=True).stored_as(self._dtype)
        shape = (rows.exist.shape[self._row_axis], count)
        return tile.broadcast(shape[::-1]).transposed() if self._row_axis else tile.broadcast(shape)

    def _taps(self, block: Index, count: int) -> tuple[Indices, Index, Mask | None]:
        k, lanes, vector = self._k, along(self._k.lanes(count), 1 - self._row_axis), self._vector
        numbers = lanes + block * count
        if self._pitch % count:
            tap, part = k.divmod(numbers // vector, self._pitch // vector, is_fixed=True)
            channel = part * vector + (lanes % vector if vector > 1 else 0)
        else:  # All the block's columns belong to one tap.
            tap, part = k.divmod(block, self._pitch // count, is_fixed=True)
            channel = lanes + part * count
        taps = dict(zip(self._axes, k.unravel(tap, self._kernel, is_fixed=True), strict=True))
        return taps, channel, numbers < self.columns if self.columns % count else None

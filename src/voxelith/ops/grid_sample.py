"""Sampling an image or a volume at the positions that a grid lists, as registration networks do, and its gradients.

The grid is (batch, *output sizes, coordinates). Its coordinates run from x, the input's last axis, backwards, and on
each axis -1 and 1 are the input's two ends. Padding says what lies beyond them.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Reach, Value, in_place, register
from voxelith.ops.axis_maps import CUBIC_COEFFICIENT, cubic_slope, cubic_weight
from voxelith.ops.layout import Spatial, empty_axis
from voxelith.ops.window import channel_order
from voxelith.shapes import Solver
from voxelith.shapes.dtypes import Array, is_float

# Both are in the order of PyTorch's numbers for them.
MODES = ("bilinear", "nearest", "bicubic")
PADDING_MODES = ("zeros", "border", "reflection")

# A coordinate beyond this is at least two cells outside an axis of any size, where only padding is read.
FARTHEST_COORDINATE = 8


class _Tap(NamedTuple):
    """A cell that each sample reads along one axis, its weight, and that weight's derivative by the coordinate."""

    cell: Array
    weight: Array
    slope: Array


@register
class GridSample(Spatial):
    """Interpolates each channel of x at the grid's positions. The result is (batch, channels, *output sizes).

    With `align_corners`, -1 and 1 are the centres of the first and last cells, and otherwise their outer edges.
    A sample is lost if a coordinate is NaN, or is infinite and to be reflected. It then gives NaN, or 0 in integers.
    """

    name = "grid_sample"

    mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool = False

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x, grid), (y,) = inputs, outputs
        if self.mode == "nearest":
            s.same_dtype(x, y)
        else:
            s.gives_floats(y, x)
        if x.dtype is None or grid.dtype is None:
            s.suggest_dtype(x, grid)
        if (rank := s.same_rank(x, grid, y)) is None:
            return
        if rank not in (4, 5):
            s.fail(f"takes batch, channels and 2 or 3 spatial axes, but {x} has {rank} axes")
        if self.mode == "bicubic" and rank != 4:
            s.fail(f"has the mode 'bicubic' only for 2 spatial axes, but {x} has {rank - 2}")
        batch, channels, *sizes = self.sizes(x)
        for name, size in zip(self.spatial_names(s, [x, y], {}), sizes, strict=True):
            s.at_least(size, 1, partial(empty_axis, name, x))
        s.agree("batch sizes", (x, batch), (grid, grid[0]))
        s.equal(rank - 2, grid[-1], lambda a, b: f"needs {a} coordinates on the last axis of {grid}, not {b}")
        self.gives(s, y, [batch, channels, *grid.shape[1:-1]])

    def footprints(self, node: Node) -> Sequence[Footprint]:
        batch, channels, *spatial = channel_order(len(node.inputs[0].shape), self.channels_last)
        return in_place([batch, channels]), {axis: Reach(to) for axis, to in enumerate([batch, *spatial])}

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        x, grid = node.inputs
        has_slopes = self.mode != "nearest" and is_float(grid.dtype)
        return GridSpread(self, x.shape)(dy, grid), GridGradient(self)(dy, x, grid) if has_slopes else None

    def compute(self, *inputs: Array) -> tuple[Array]:
        x, grid = inputs
        y: Any = 0
        for cells, taps in self.corners(x.shape, grid):
            weight, values = np.prod([tap.weight for tap in taps], 0)[..., None], np.moveaxis(x, 1, -1)[cells]
            values = np.where(weight != 0, values, np.zeros_like(values))  # 0 times an infinite cell would be NaN.
            y = values if self.mode == "nearest" else y + values * weight
        y[self.is_lost(grid)] = np.nan if is_float(y.dtype) else 0
        return (np.moveaxis(y, -1, 1),)

    def is_lost(self, grid: Array) -> Any:
        """Return, for the references, whether each sample has no position."""
        return (~np.isfinite(grid) if self.padding_mode == "reflection" else np.isnan(grid)).any(-1)

    def corners(self, shape: Sequence[int], grid: Array) -> Iterator[tuple[tuple[Array, ...], Sequence[_Tap]]]:
        """Yield, for the references, each cell that the samples read: its batch and spatial indices, and its taps."""
        grid = np.where(self.is_lost(grid)[..., None], 0, grid.astype(float))
        batch = np.arange(len(grid)).reshape(-1, *[1] * (grid.ndim - 2))
        for taps in product(*(self._taps(grid[..., -1 - axis], size) for axis, size in enumerate(shape[2:]))):
            yield (batch, *(tap.cell for tap in taps)), taps

    def _taps(self, coordinate: Array, size: int) -> Iterator[_Tap]:
        scale: Any = (size - self.align_corners) / 2
        if reflects := self.padding_mode == "reflection":  # Mirrors at -1 and 1 make a period of 4.
            coordinate = coordinate - 4 * np.rint(coordinate / 4)
            direction = np.where(np.abs(coordinate) > 1, -1, 1)
            coordinate = np.where(direction < 0, 2 * np.sign(coordinate) - coordinate, coordinate)
        position = np.clip(coordinate, -FARTHEST_COORDINATE, FARTHEST_COORDINATE) * scale + (size - 1) / 2
        scale = scale * direction if reflects else scale
        if self.padding_mode != "zeros" and self.mode != "bicubic":
            scale, position = scale * ((position > 0) & (position < size - 1)), np.clip(position, 0, size - 1)
        for step in {"nearest": [0], "bilinear": [0, 1], "bicubic": [-1, 0, 1, 2]}[self.mode]:
            cell = (np.rint if self.mode == "nearest" else np.floor)(position).astype(np.int64) + step
            distance, side = np.abs(position - cell), 1 if step <= 0 else -1
            if self.mode == "bicubic":
                weight, slope = (f(distance, CUBIC_COEFFICIENT) for f in (cubic_weight, cubic_slope))
            else:
                weight, slope = (np.ones_like(distance), 0) if self.mode == "nearest" else (1 - distance, -1)
            if reflects:
                cell = np.pad(np.arange(size), 2, "reflect" if self.align_corners else "symmetric")[cell + 2]
            counts = (cell >= 0) & (cell < size) | (self.padding_mode != "zeros")
            yield _Tap(np.clip(cell, 0, size - 1), weight * counts, slope * side * scale * counts)


@register
class GridSpread(Op):
    """The gradient of `forward` for an x of this shape. Its inputs are dy and the grid. A lost sample adds nothing."""

    name = "grid_spread"

    forward: GridSample
    shape: tuple[int, ...]

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(inputs[0], outputs[0])
        s.gives_shape(outputs[0], self.shape)

    def reference(self, *inputs: Array) -> tuple[Array]:
        dy, grid = inputs
        dx, found = np.zeros(self.shape), ~self.forward.is_lost(grid)
        for cells, taps in self.forward.corners(self.shape, grid):
            weight = (np.prod([tap.weight for tap in taps], 0) * found)[..., None]
            np.add.at(np.moveaxis(dx, 1, -1), cells, np.where(weight != 0, np.moveaxis(dy, 1, -1), 0) * weight)
        return (dx,)


@register
class GridGradient(Op):
    """The gradient of `forward` for its grid, which is NaN at a lost sample. Its inputs are dy, x and the grid."""

    name = "grid_gradient"

    forward: GridSample

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(inputs[2], outputs[0])
        s.same_shape(inputs[2], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        dy, x, grid = inputs
        found = np.zeros(grid.shape)
        for cells, taps in self.forward.corners(x.shape, grid):
            products = (np.moveaxis(x, 1, -1)[cells].astype(float) * np.moveaxis(dy, 1, -1)).sum(-1)
            for axis, moved in enumerate(taps):
                factor = np.prod([tap.slope if tap is moved else tap.weight for tap in taps], 0)
                found[..., -1 - axis] += np.where(factor != 0, products, 0) * factor
        found[self.forward.is_lost(grid)] = np.nan
        return (found,)

"""Resizing one to three spatial axes, from the nearest input, linearly or cubically."""

import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from voxelith.arguments import LARGEST
from voxelith.ir import Node, Operands, Reach, Value, register
from voxelith.ops.axis_maps import ROUNDINGS, CubicInterpolation, Interpolation, cubic_weight
from voxelith.ops.layout import Spatial, empty_axis
from voxelith.ops.resample import Resample
from voxelith.ops.window import along
from voxelith.shapes import Dim, Solver
from voxelith.shapes.dtypes import Array

_LARGEST_EXACT_DENOMINATOR = 1024


@register
class Resize(Spatial):
    """Resizes to `size`, or else by `scale`, which makes floor(n * scale) outputs of n inputs.

    With no `rounding` it interpolates: by cubic convolution if `cubic` gives the coefficient, and otherwise linearly.
    """

    name = "resize"

    size: int | Dim | tuple[int | Dim, ...] | None = None
    scale: float | tuple[float, ...] | None = None
    coordinates: str = "asymmetric"
    rounding: str | None = "floor"
    cubic: float | None = None
    excludes_outside: bool = False

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x,), (y,) = inputs, outputs
        if self.rounding:
            s.same_dtype(x, y)
        else:
            s.gives_floats(y, x)
        if names := self.spatial_names(s, [x, y], {"size": self.size, "scale_factor": self.scale}):
            batch, channels, *sizes = self.sizes(x)
            self.gives(s, y, [batch, channels, *(self._count(s, i, size) for i, size in enumerate(sizes))])
            for operand in (x, y):
                for name, size in zip(names, self.sizes(operand)[2:], strict=True):
                    s.at_least(size, 1, partial(empty_axis, name, operand))

    def _count(self, s: Solver, index: int, size: Dim) -> Dim | int | None:
        if self.scale is None:
            return along(self.size, index)
        if isinstance(scale := along(self.scale, index), Dim):
            return s.leave_open()
        if not 0 < scale < LARGEST:
            s.fail(f"needs a scale above 0, not {scale}")
        if (fraction := Fraction(scale)).denominator <= _LARGEST_EXACT_DENOMINATOR:
            return size * fraction.numerator // fraction.denominator
        known = s.known(size)
        return s.leave_open() if known is None else math.floor(known * scale)  # The product is rounded, as in PyTorch.

    def _map(self, index: int, size: int, outputs: Any = None) -> Interpolation:
        scale = along(self.scale, index)
        outputs = outputs or along(self.size, index) or math.floor(size * (scale or 1))
        if self.cubic is None:
            return Interpolation(size, outputs, self.coordinates, self.rounding, scale)
        return CubicInterpolation(size, outputs, self.coordinates, None, scale, self.cubic, self.excludes_outside)

    def reach(self, node: Node, index: int, size: int) -> Reach:
        """Return the narrowest band about the line o × inputs / outputs that holds every cell which is read."""
        samples = self._map(index, size, node.outputs[0].shape[index + 2 - self.channels_last])
        ratio = (
            1 / Fraction(samples.scale).limit_denominator(1000) if samples.scale else Fraction(size, samples.outputs)
        )
        line = np.arange(samples.outputs) * ratio.numerator
        first, last = (cells * ratio.denominator - line for cells in samples.cells())
        first = first.min() + ratio.denominator - 1
        return Reach(0, int(first), int(max(last.max(), first)), ratio.numerator, ratio.denominator)

    def compute(self, *inputs: Array) -> tuple[Array]:
        y = inputs[0]
        for axis, size in list(enumerate(y.shape))[2:]:
            positions = self._map(axis - 2, size).positions()
            if self.rounding:
                y = y.take(ROUNDINGS[self.rounding](positions).astype(int), axis, mode="clip")
            else:
                y = np.moveaxis(np.tensordot(y, self._weights(positions, size), (axis, 0)), -1, axis)
        return (y,)

    def _weights(self, positions: Array, size: int) -> Any:
        """Return, for the reference, the weight of each input in each output."""
        if self.cubic is None:
            return np.stack([np.interp(positions, np.arange(size), unit) for unit in np.eye(size)])
        padded = cubic_weight(np.abs(np.arange(-2, size + 2)[:, None] - positions).clip(0, 2), self.cubic)
        weights = np.pad(np.eye(size), ((0, 0), (2, 2)), "constant" if self.excludes_outside else "edge") @ padded
        return weights / weights.sum(0)

    def simplify(self, node: Node) -> list[Value]:
        maps = (self._map(i, size, node.outputs[0].shape[2 + i]) for i, size in enumerate(node.inputs[0].shape[2:]))
        return [Resample((None, None, *maps), node.outputs[0].dtype)(*node.inputs)]

"""Resizing one to three spatial axes, from the nearest input or linearly."""

import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from voxelith.arguments import LARGEST
from voxelith.ir import Node, Operands, Reach, Value, register
from voxelith.ops.axis_maps import ROUNDINGS, Interpolation
from voxelith.ops.layout import Spatial
from voxelith.ops.resample import Resample
from voxelith.ops.window import along
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import Array

_LARGEST_EXACT_DENOMINATOR = 1024


@register
class Resize(Spatial):
    """Resizes to `size`, or else by `scale`, which makes floor(n * scale) outputs of n inputs.

    It interpolates linearly if there is no `rounding`.
    """

    name = "resize"

    size: int | Dim | tuple[int | Dim, ...] | None = None
    scale: float | tuple[float, ...] | None = None
    coordinates: str = "asymmetric"
    rounding: str | None = "floor"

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
                    s.at_least(size, 1, partial(_empty, name, operand))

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
        return Interpolation(size, outputs, self.coordinates, self.rounding, scale)

    def reach(self, node: Node, index: int, size: int) -> Reach:
        """Return the narrowest band about the line o × inputs / outputs that holds every cell which is read."""
        samples = self._map(index, size, node.outputs[0].shape[index + 2 - self.channels_last])
        ratio = (
            1 / Fraction(samples.scale).limit_denominator(1000) if samples.scale else Fraction(size, samples.outputs)
        )
        positions, line = samples.positions(), np.arange(samples.outputs) * ratio.numerator
        ends = (ROUNDINGS[self.rounding or end](positions).astype(int) * ratio.denominator for end in ("floor", "ceil"))
        first, last = (cells - line for cells in ends)
        first = first.min() + ratio.denominator - 1
        return Reach(0, int(first), int(max(last.max(), first)), ratio.numerator, ratio.denominator)

    def compute(self, *inputs: Array) -> tuple[Array]:
        y = inputs[0]
        for axis, size in list(enumerate(y.shape))[2:]:
            positions = self._map(axis - 2, size).positions()
            if self.rounding:
                y = y.take(ROUNDINGS[self.rounding](positions).astype(int), axis, mode="clip")
            else:
                weights = np.stack([np.interp(positions, np.arange(size), unit) for unit in np.eye(size)])
                y = np.moveaxis(np.tensordot(y, weights, (axis, 0)), -1, axis)
        return (y,)

    def simplify(self, node: Node) -> list[Value]:
        maps = (self._map(i, size, node.outputs[0].shape[2 + i]) for i, size in enumerate(node.inputs[0].shape[2:]))
        return [Resample((None, None, *maps), node.outputs[0].dtype)(*node.inputs)]


def _empty(name: str, x: Operand, size: Dim, _: Dim) -> str:
    return f"needs a {name} of at least 1, but {x} has {size}"

"""The primitives under pooling and resizing: a map along each axis, with the entries summed or the largest taken."""

import math
from typing import TypeAlias

import numpy as np

from voxelith.ir import Array, Gradients, Node, Op, Operands, Value, register
from voxelith.ops.arithmetic import Abs, Equal, Power, Sign, where
from voxelith.ops.axis_maps import AxisMap
from voxelith.ops.elementwise import cast
from voxelith.ops.window import trailing
from voxelith.shapes import Operand, Solver
from voxelith.shapes.dtypes import FLOAT64, INT64, DType, arithmetic, extremes

# One for each axis. None leaves an axis as it is.
Maps: TypeAlias = tuple[AxisMap | None, ...]


def transposed(maps: Maps) -> Maps:
    return tuple(along and along.transposed() for along in maps)


def by_axis(maps: Maps) -> dict[int, AxisMap]:
    return {axis: along for axis, along in enumerate(maps) if along}


def _relate(s: Solver, maps: Maps, x: Operand, y: Operand) -> None:
    s.gives_shape(x, [along.inputs if along else None for along in maps])
    s.gives_shape(y, [along.outputs if along else size for along, size in zip(maps, x.shape, strict=True)])


def root(total: Array, power: float) -> Array:
    """An odd root of a negative number is real."""
    return np.sign(total) * np.abs(total) ** (1 / power) if power % 2 == 1 else total ** (1 / power)


@register
class Resample(Op):
    """The weighted sum that the maps give. With a power p, the p-th root of that of |x|^p, or of x^p if `signed`."""

    name = "resample"

    maps: Maps
    dtype: DType
    power: float | None = None
    signed: bool = False

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.has_dtype(outputs[0], self.dtype)
        _relate(s, self.maps, inputs[0], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        y = inputs[0].astype(np.promote_types(inputs[0].dtype, arithmetic(self.dtype)))
        if self.power:
            y = (y if self.signed else np.abs(y)) ** self.power
        for axis, along in by_axis(self.maps).items():
            targets, sources, weights = along.entries()
            terms = np.moveaxis(y, axis, -1)[..., sources]
            y = np.zeros((*terms.shape[:-1], along.outputs), y.dtype)
            np.add.at(y, trailing([targets]), terms if weights is None else terms * weights)
            y = np.moveaxis(y, -1, axis)
        return (root(y, self.power) if self.power else y,)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        if not self.power:
            return (Resample(transposed(self.maps), dy.dtype)(dy),)
        # d/dx (Σ x^p)^(1/p) = x^(p-1) / y^(p-1), taken as 0 where y is 0.
        p, dtype = self.power, arithmetic(self.dtype) if self.power <= 2 else FLOAT64  # Higher powers overflow sooner.
        x, y, dy = (cast(value, dtype) for value in (node.inputs[0], node.outputs[0], dy))
        shares = dy if p == 1 else where(Equal()(y, 0), 0, dy / Power()(y, p - 1))
        slope = Power()(x, p - 1) if self.signed else where(Equal()(x, 0), 0, Sign()(x) * Power()(Abs()(x), p - 1))
        return (slope * Resample(transposed(self.maps), dy.dtype)(shares),)


@register
class MaxResample(Op):
    """The largest of the inputs that the maps of the spatial axes give, and its row-major index along those axes.

    NaN beats any number, and the first wins a tie. With no inputs it is the dtype's lowest value, at index -1.
    """

    name = "max_resample"

    maps: Maps

    @property
    def output_count(self) -> int:
        return 2

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(inputs[0], outputs[0])
        s.has_dtype(outputs[1], INT64)
        for y in outputs:
            _relate(s, self.maps, inputs[0], y)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        (x,), maps = inputs, [along for along in self.maps if along]
        shape, entries = [along.outputs for along in maps], [along.entries() for along in maps]
        y, found = np.full((*x.shape[:2], *shape), extremes(x.dtype)[0], x.dtype), np.full((*x.shape[:2], *shape), -1)
        for at in np.ndindex(*shape):
            window = np.ix_(*(along.sources[along.targets == o] for along, o in zip(entries, at, strict=True)))
            if (indices := np.ravel_multi_index(window, x.shape[2:]).ravel()).size:
                values = x[..., *window].reshape(*x.shape[:2], len(indices))
                y[..., *at], found[..., *at] = values.max(-1), indices[values.argmax(-1)]
        return y, found

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (Unpool(self.maps)(dy, node.outputs[1]),)


@register
class Unpool(Op):
    """Adds each element to the place that `MaxResample` with these maps found for it."""

    name = "unpool"

    maps: Maps

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(inputs[0], outputs[0])
        _relate(s, transposed(self.maps), inputs[0], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        (values, indices), shape = inputs, [along.inputs for along in self.maps if along]
        y = np.zeros((*values.shape[:2], math.prod(shape) + 1), values.dtype)  # The last place takes index -1.
        n, c = np.indices(values.shape)[:2]
        np.add.at(y, (n, c, indices), values)
        return (y[..., :-1].reshape(*values.shape[:2], *shape),)

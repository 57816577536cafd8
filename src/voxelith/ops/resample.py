"""The primitives under pooling and resizing: a map along each axis, with the entries summed or the largest taken."""

import math
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from voxelith.ir import Gradients, Node, Op, Operands, Value, register
from voxelith.ops.arithmetic import Abs, Equal, Power, Sign, where
from voxelith.ops.axis_maps import AxisMap, Listed, Sliding
from voxelith.ops.elementwise import cast
from voxelith.ops.lp_norm import holds_powers, is_too_rounded, root, unit_for_powers
from voxelith.ops.views import broadcast
from voxelith.ops.window import trailing
from voxelith.shapes import Operand, Solver
from voxelith.shapes.dtypes import FLOAT64, INT64, Array, DType, arithmetic, extremes

# One map for each axis. None leaves an axis as it is.
Maps: TypeAlias = tuple[AxisMap | None, ...]


def transposed(maps: Maps) -> Maps:
    return tuple(along and along.transposed() for along in maps)


def by_axis(maps: Maps) -> dict[int, AxisMap]:
    return {axis: along for axis, along in enumerate(maps) if along}


def _relate(s: Solver, maps: Maps, x: Operand, y: Operand) -> None:
    s.gives_shape(x, [along.inputs if along else None for along in maps])
    s.gives_shape(y, [along.outputs if along else size for along, size in zip(maps, x.shape, strict=True)])


def _only(axis: int, along: AxisMap, rank: int) -> Maps:
    return tuple(along if other == axis else None for other in range(rank))


def _picking(inputs: int, places: Array) -> AxisMap:
    """Return the map whose outputs are copies of the inputs at these places."""
    table = {"targets": tuple(range(len(places))), "origins": tuple(places.tolist())}
    return Listed(inputs, len(places), copies=True, is_interpolation=False, weights=None, **table)


@register
class Resample(Op):
    """The weighted sum that the maps give. With a `power` p, it is (Σ |x|^p)^(1/p), or (Σ x^p)^(1/p) if `signed`."""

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
        for axis, along in by_axis(self.maps).items():
            targets, sources, weights = along.entries()
            terms = np.moveaxis(y, axis, -1)[..., sources]
            y = np.zeros((*terms.shape[:-1], along.outputs), y.dtype)
            if self.power:  # The norm of a box is the norm of its rows' norms.
                np.maximum.at(largest := y.copy(), trailing([targets]), np.abs(terms))
                unit = unit_for_powers(largest, self.power)
                terms = ((terms if self.signed else np.abs(terms)) / unit[..., targets]) ** self.power
            np.add.at(y, trailing([targets]), terms if weights is None else terms * weights)
            y = np.moveaxis(unit * root(y, self.power) if self.power else y, -1, axis)
        return (y,)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        windows = [along for along in self.maps if isinstance(along, Sliding) and along.takes_all]
        if not self.power and len(windows) == len(by_axis(self.maps)):
            # A global pool's gradient is a broadcast, which its readers take with no pass over memory.
            return (broadcast(dy / math.prod(m.inputs for m in windows if m.counted), node.inputs[0].shape),)
        if not self.power:
            return (Resample(transposed(self.maps), dy.dtype)(dy),)
        # d/dx (Σ x^p)^(1/p) = x^(p-1) / y^(p-1), taken as 0 where y is 0.
        (x,), (y,), p = node.inputs, node.outputs, self.power
        y = replace(self, dtype=FLOAT64)(x) if is_too_rounded(y.dtype, p) else y
        if not holds_powers(FLOAT64, x.dtype, p):
            return (self._gradient_by_ratios(x, y, dy, p),)
        x, y, dy = (cast(value, arithmetic(self.dtype) if p == 1 else FLOAT64) for value in (x, y, dy))
        shares = dy if p == 1 else where(Equal()(y, 0), 0, dy / Power()(y, p - 1))
        slope = Power()(x, p - 1) if self.signed else where(Equal()(x, 0), 0, Sign()(x) * Power()(Abs()(x), p - 1))
        return (slope * Resample(transposed(self.maps), dy.dtype)(shares),)

    def _gradient_by_ratios(self, x: Value, y: Value, dy: Value, p: float) -> Value:
        """Return the gradient where no dtype holds x^(p-1), from each pair of an element and a window that has it.

        The pairs are listed along one axis at a time, which keeps them few: (x / y)^(p-1) is a product of the
        ratios of x to its row's norm, of that to its plane's norm, and so on.
        """
        maps, rank, norms = list(by_axis(self.maps).items()), len(self.maps), [x]
        for axis, along in maps[:-1]:
            norms.append(Resample(_only(axis, along, rank), FLOAT64, p)(norms[-1]))
        for (axis, along), inner, outer in reversed(list(zip(maps, norms, [*norms[1:], y], strict=True))):
            targets, sources, _ = along.entries()
            elements = Resample(_only(axis, _picking(along.inputs, sources), rank), FLOAT64)
            windows = Resample(_only(axis, _picking(along.outputs, targets), rank), FLOAT64)
            norm = windows(outer)
            terms = where(Equal()(norm, 0), 0, windows(dy) * Power()(Abs()(elements(inner) / norm), p - 1))
            dy = Resample(transposed(elements.maps), FLOAT64)(terms)
        return dy if self.signed and p % 2 else dy * Sign()(x)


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

"""The Lp norm, (Σ |x|^p)^(1/p), along whole axes, and what Lp pooling shares with it.

The powers leave the range of floats long before the norm does. So they are summed in a dtype that holds them all, and
where there is none, the elements are first divided by the largest.
"""

import math
from dataclasses import field, replace

import numpy as np

from voxelith.ir import Gradients, Node, Operands, Value, Values, register
from voxelith.ops.arithmetic import Abs, Equal, Maximum, Power, Sign, where
from voxelith.ops.elementwise import cast
from voxelith.ops.reduce import Max, Min, Reduction
from voxelith.ops.views import reshape
from voxelith.shapes import Solver
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, Array, DType, arithmetic, is_float, is_half

_HIGHEST_ROUNDED_POWER = 3
_SAFE_BINADES = 900  # A sum of float64 terms whose largest is within so many powers of two of 1 loses nothing.


def holds_powers(total: DType, elements: DType, p: float) -> bool:
    """Tell whether the dtype `total` holds the p-th power of any of `elements`, and any sum of 2^56 of those."""
    if is_float(elements):  # The smallest subnormal number is further from 1 than the largest number is.
        info = np.finfo(elements if elements.kind == "f" else FLOAT32)
        binades = info.nmant - info.minexp
    else:
        binades = 8 * elements.itemsize
    return p * binades + 56 < np.finfo(total).maxexp or (p <= 1 and total == FLOAT64)


def is_too_rounded(result: DType, p: float) -> bool:
    """Tell whether the gradient needs the norm again in float64, since its power magnifies the rounding p - 1 times."""
    return result != FLOAT64 and p != 1 and (is_half(result) or p > _HIGHEST_ROUNDED_POWER)


def root(total: Array, power: float) -> Array:
    """Return the `power`-th root of a total. An odd root of a negative number is real."""
    return np.sign(total) * np.abs(total) ** (1 / power) if power % 2 == 1 else total ** (1 / power)


def unit_for_powers(largest: Array, p: float) -> Array:
    """Return what a reference divides by before it takes powers, from the largest magnitude among the terms."""
    return np.where(np.isfinite(largest) & (largest > 0) & (p > 1), largest, 1)


@register
class LpNorm(Reduction):
    """(Σ |x|^p)^(1/p), or without the absolute value if `signed`. The result has `dtype`, or else is a float.

    Where it is 0, so is its gradient. Its kernel sums the powers in float64. If they may not fit, it expands into a
    norm whose input `is_rescaled`.
    """

    name = "lp_norm"

    p: float = field(kw_only=True)
    dtype: DType | None = field(default=None, kw_only=True)
    signed: bool = field(default=False, kw_only=True)
    is_rescaled: bool = field(default=False, kw_only=True)

    @property
    def differentiated_whole(self) -> bool:
        return True

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        if self.dtype is None:
            s.gives_floats(outputs[0], *inputs)
        else:
            s.has_dtype(outputs[0], self.dtype)
        self.relate_shapes(s, inputs[0], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        x = inputs[0].astype(float)
        unit = unit_for_powers(np.abs(x).max(self.axes, keepdims=True, initial=0), self.p)
        total = (((x if self.signed else np.abs(x)) / unit) ** self.p).sum(self.axes, keepdims=True)
        y = np.asarray(unit * root(total, self.p))
        return (y if self.keep_axes else y.squeeze(self.reduced(x.ndim)),)

    def expand(self, node: Node) -> Values | None:
        (x,), (y,) = node.inputs, node.outputs
        if self.is_rescaled or 0 in x.shape or holds_powers(FLOAT64, x.dtype, self.p):
            return None
        highest, lowest = (cast(extreme(self.axes, keep_axes=True)(x), FLOAT64) for extreme in (Max, Min))
        largest, bound = Maximum()(highest, -lowest), 2 ** (_SAFE_BINADES / self.p)
        is_extreme = ((largest > bound) + (largest < 1 / bound)) * (largest > 0) * (largest < math.inf)
        unit = where(is_extreme, largest, 1)
        norm = replace(self, keep_axes=True, dtype=FLOAT64, is_rescaled=True)(x / unit)
        return (reshape(cast(norm * unit, y.dtype), y.shape),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        # dy/dx = (x / y)^(p - 1). The ratio is at most 1, so its power cannot overflow.
        (x,), (y,) = node.inputs, node.outputs
        y = replace(self, dtype=FLOAT64)(x) if is_too_rounded(y.dtype, self.p) else y
        y = self.restore(cast(y, arithmetic(y.dtype) if self.p in (1, 2) else FLOAT64), x)
        if self.signed:
            slope = where(Equal()(y, 0) * (self.p != 1), 0, Power()(x / y, self.p - 1))
        else:
            slope = where(Equal()(x, 0), 0, Sign()(x) * Power()(Abs()(x) / y, self.p - 1))
        return (slope * self.restore(dy, x),)

"""The arithmetic of a norm.

The sums are of distances from an origin inside the line, in float64, so neither a large mean nor a long line cancels.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from voxelith.backends.common.expressions import X
from voxelith.backends.common.formulas import activate
from voxelith.ops.activation import Activation
from voxelith.ops.norm import EXTREME_SCALE, RANGE_FACTOR
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, DType, arithmetic

# y = (x * factor - centre) * scale + shift. The centre is the mean as x's arithmetic holds it, and the shift makes up
# the rest. The factor is 1, unless the distances or their scale would leave the range of float32.
COEFFICIENTS = ("factor", "centre", "scale", "shift")


def norm_dtype(x: Tensor, result: DType) -> DType:
    """Return the dtype of a norm's arithmetic, which holds x exactly, so the mean comes off before any rounding."""
    return arithmetic(result) if np.can_cast(x.dtype, FLOAT32) else FLOAT64


def statistics(origin: X, sums: Sequence[X], dtype: DType, per_element: X, eps: X) -> tuple[list[X], list[X]]:
    """Return the mean and variance, and the `COEFFICIENTS`, from the sums of the distances and of their squares."""
    excess, squares = (total * per_element for total in sums)
    origin, variance = origin.astype(FLOAT64), (squares - excess * excess).at_least(0)
    scale, factor = 1 / (variance + eps).sqrt(), variance.full(1)
    if dtype != FLOAT64:
        # A constant line gives zeros at any finite scale. Any other that needs so large a scale is itself tiny.
        scale = scale.at_most(EXTREME_SCALE).where(variance.equals(0) & (eps > 0), scale)
        is_tiny, is_huge = scale > EXTREME_SCALE, scale < 1 / EXTREME_SCALE
        factor = factor.full(RANGE_FACTOR).where(is_tiny, factor.full(1 / RANGE_FACTOR).where(is_huge, 1))
        scale = scale * factor.full(1 / RANGE_FACTOR).where(is_tiny, factor.full(RANGE_FACTOR).where(is_huge, 1))
    centre = ((origin + excess) * factor).astype(dtype)
    shift = (centre.astype(FLOAT64) - origin * factor - excess * factor) * scale
    return [origin + excess, variance], [factor.astype(dtype), centre, scale.astype(dtype), shift.astype(dtype)]


def normalized(operands: Mapping[str, X], coefficients: Sequence[X], activation: Activation | None) -> X:
    """Normalise the operand "x", and apply any "weight", "bias" and activation."""
    factor, centre, scale, shift = coefficients
    y = operands["x"].astype(centre.dtype).fma(factor, -centre).fma(scale, shift)
    y = y * operands["weight"].astype(y.dtype) if "weight" in operands else y
    y = y + operands["bias"].astype(y.dtype) if "bias" in operands else y
    return activate(activation, y)

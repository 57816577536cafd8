"""Brings the operands of a convolution into the dtype and layout that its kernel wants."""

from collections.abc import Sequence

import numpy as np

from voxelith.backends.cuda.conv.layer import CHANNEL
from voxelith.backends.cuda.elementwise import add_copy
from voxelith.backends.cuda.layouts import channels_last, has_vectors_along
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.tiles import GpuTile
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32, INT32, Array, DType, arithmetic, is_half

_TF32_ULP = 1 << 13


def factor_dtype(left: Tensor, right: Tensor, result: Tensor) -> DType:
    is_narrow = left.dtype == right.dtype and is_half(left.dtype) and arithmetic(result.dtype) == FLOAT32
    return left.dtype if is_narrow else arithmetic(result.dtype)


def rounded_to_tf32(x: GpuTile) -> GpuTile:
    """Round to the nearest TF32. The tensor cores would truncate, which shrinks every layer's result a little."""
    return (x.bits() + _TF32_ULP // 2 & -_TF32_ULP).bits(FLOAT32).where(x.equals(x), float("nan"))


def _array_in_tf32(x: Array) -> Array:
    return np.where(x == x, (x.view(INT32) + _TF32_ULP // 2 & -_TF32_ULP).view(FLOAT32), np.nan)


def in_vectors(builder: PlanBuilder, x: Tensor, dtype: DType) -> Tensor:
    """Return x in this dtype, with each voxel's channels in whole vectors. All its readers share one copy."""
    if x.dtype == dtype and has_vectors_along(x, CHANNEL):
        return x
    if (key := (x.place, dtype)) not in builder.converted:
        add_copy(builder, x, builder.converted.setdefault(key, channels_last(x.shape, dtype, CHANNEL)))
    return builder.converted[key]


def weights_as(builder: PlanBuilder, w: Tensor, like: Tensor, is_tf32: bool = False) -> Tensor:
    """Return the weights in the dtype and strides of `like`, with zeros in the gaps. NumPy arranges constants once."""
    if not w.is_constant:
        add_copy(builder, w, like, (lambda x: rounded_to_tf32(x.astype(FLOAT32))) if is_tf32 else None)
        return like
    if (whole := builder.shared.get(key := (weights_as, w.place, like.strides, like.dtype, is_tf32))) is None:
        whole = Tensor.of(np.zeros(_span(like.shape, like.strides), like.dtype), like.dtype)
        with np.errstate(all="ignore"):
            values = _array_in_tf32(w.within().astype(FLOAT32)) if is_tf32 else w.within()
            whole.view(like.shape, like.strides).within()[...] = values
        builder.shared[key] = whole
    return whole.view(like.shape, like.strides)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return max(size * stride for size, stride in zip(shape, strides, strict=True))

"""Losses for segmentation and classification. They extend a graph, or compute on arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxelith.arguments import finite_number, flag, listed, whole_number
from voxelith.errors import ArgumentError, DTypeError, ShapeError
from voxelith.functional.calling import Operand, operator
from voxelith.functional.elementwise import cast, where
from voxelith.functional.reductions import log_softmax, mean, softmax, sum
from voxelith.functional.values import Value, elementwise
from voxelith.ir import constant
from voxelith.ops.arithmetic import Multiply
from voxelith.ops.views import Constant
from voxelith.runtime.arrays import as_array
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, INT64, DType, is_float


@operator
def cross_entropy(
    logits: Operand, labels: Operand, *, weight: Sequence[float] | None = None, ignore_index: int = -100
) -> Any:
    """Return the mean of −log softmax at each voxel's label, with each class counting by its `weight`.

    `logits` are (batch, classes, *spatial), and `labels` are whole numbers of (batch, *spatial). A label that is no
    class and not `ignore_index` makes the loss NaN.
    """
    targets = _Targets("cross_entropy", logits, labels, ignore_index)
    voxel_weights = targets.one_hot
    if weight is not None:
        if len(weights := [finite_number("cross_entropy", "weight", w, 0) for w in listed(weight)]) != targets.classes:
            raise ArgumentError(
                f"cross_entropy takes a weight for each of {targets.classes} classes, not {len(weights)}."
            )
        voxel_weights = voxel_weights * targets.per_class(weights, targets.dtype)
    # The other classes are masked first: their logarithm may be infinite, and 0 × ∞ is NaN.
    terms = _product(where(voxel_weights > 0, log_softmax(targets.scores, 1), 0), voxel_weights)
    return targets.checked(-sum(terms) / sum(voxel_weights))


@operator
def dice_loss(
    logits: Operand,
    labels: Operand,
    *,
    include_background: bool = True,
    batch: bool = False,
    smooth: float = 1e-5,
    ignore_index: int = -100,
) -> Any:
    """Return the soft Dice loss: 1 minus the mean over samples and classes of the Dice score.

    The score is (2 Σ p t + smooth) / (Σ p + Σ t + smooth), where p is the softmax and t the one-hot labels.

    With `batch`, the sums run over the samples too. The operands are those of `cross_entropy`.
    """
    targets, smooth = (
        _Targets("dice_loss", logits, labels, ignore_index),
        finite_number("dice_loss", "smooth", smooth, 0),
    )
    axes = [*[0] * flag("dice_loss", "batch", batch), *range(2, targets.rank)]
    if not axes:
        raise ShapeError("dice_loss sums over spatial axes, and the logits have none: pass batch=True.")
    probabilities, one_hot = where(targets.is_ignored, 0, softmax(targets.scores, 1)), targets.one_hot
    overlap = sum(_product(probabilities, one_hot), axes, True)
    total = sum(probabilities, axes, True) + sum(one_hot, axes, True)
    dice = (2 * overlap + smooth) / (total + smooth)
    return targets.checked(
        1 - mean(dice if flag("dice_loss", "include_background", include_background) else dice[:, 1:])
    )


class _Targets:
    """A loss's checked operands. `one_hot` is 1 at each voxel's class, and `is_ignored` has one channel."""

    def __init__(self, name: str, logits: Any, labels: Any, ignore_index: object) -> None:
        shape: Any = getattr(logits, "shape", None) or ()
        if len(shape) < 2 or not isinstance(shape[1], int) or shape[1] < 2:
            raise ShapeError(
                f"{name} needs logits with a known number of classes on axis 1, and at least 2, not {logits}."
            )
        self.rank, self.classes, self.dtype = len(shape), shape[1], FLOAT64 if logits.dtype == FLOAT64 else FLOAT32
        self.scores, given = (
            cast(logits, self.dtype),
            labels if isinstance(labels, Value) else Value(constant(as_array(labels, name))),
        )
        if given.dtype is not None and is_float(given.dtype):
            raise DTypeError(f"{name} takes whole numbers as labels, not {given.dtype}.")
        sizes = zip(given.shape or (), (shape[0], *shape[2:]), strict=False)
        differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
        if given.shape is not None and (differs or len(given.shape) != self.rank - 1):
            raise ShapeError(f"{name} takes labels of the logits' shape, {shape}, less its classes, not {given.shape}.")
        self._labels = cast(given, INT64)[:, None]
        self.is_ignored = self._labels == whole_number(name, "ignore_index", ignore_index, -(2**31))
        self.one_hot = cast(
            where(self.is_ignored, False, self._labels == self.per_class(range(self.classes), INT64)), self.dtype
        )

    def per_class(self, values: Sequence[float], dtype: DType) -> Value:
        return Value(Constant.of(np.array(values, dtype).reshape(-1, *[1] * (self.rank - 2)))())

    def checked(self, loss: Value) -> Value:
        """Return the loss, or NaN if any label is neither a class nor ignored."""
        is_stray = where(self.is_ignored, False, where(self._labels < 0, True, self._labels >= self.classes))
        return loss * cast(where(sum(is_stray) > 0, math.nan, 1.0), self.dtype)


def _product(scores: Value, labels: Value) -> Value:
    """Multiply without broadcasting, which would accept labels of the wrong shape."""
    return elementwise(Multiply(broadcasts=False), logits=scores, labels=labels)

"""Where a network's result lies, if it is not on the grid of its input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from voxelith.errors import ShapeError, VolumeWarning, warn_caller

if TYPE_CHECKING:
    from voxelith.inference.tiling.specialised import Built


class ResultAxis(NamedTuple):
    """Voxel o of a result lies at start + o × step among the input's. It `is_guessed` if the layers do not say."""

    start: Fraction = Fraction(0)
    step: Fraction = Fraction(1)
    is_guessed: bool = False

    def size_for(self, size: int, window: int, result: int) -> int:
        """Return the length of the result for an axis of this size, given that a window gives a result of that one.

        Where the strides do not come out even, the result ends as far from the last voxel as it begins from the first.
        """
        exact = result + (size - window) / self.step
        even = math.floor((size - 1 - 2 * self.start) / self.step) + 1
        if (length := min(max(even, math.floor(exact)), math.ceil(exact))) < 1:
            raise ShapeError(
                f"The network gives no result for an axis of {size}, since it turns {window} into {result}."
            )
        return length

    def is_symmetric(self, size: int, result: int) -> bool:
        return 2 * self.start + (result - 1) * self.step == size - 1


def result_axes(built: Built) -> list[ResultAxis]:
    """Return the place of a result along each spatial axis, from the network's receptive field.

    An axis that keeps its size and its step keeps its grid.
    If the layers show no place, the result covers what the input does.
    """
    from voxelith.passes import placements

    (x, *_), (y,) = built[0].inputs, built[0].outputs
    axes = []
    for axis, found in list(enumerate(placements(built[0], y, x)))[2:]:
        ratio = Fraction(x.shape[axis], y.shape[axis])
        if found and found.axis != axis and y.shape[found.axis] > 1:
            raise ShapeError("The network reorders its spatial axes, so its result has no place on the input's grid.")
        if ratio == 1 and (not found or found.step == 1 or y.shape[axis] == 1):
            axes.append(ResultAxis())
        elif found and found.axis == axis:
            axes.append(ResultAxis(found.start, found.step))
        else:
            axes.append(ResultAxis((ratio - 1) / 2, ratio, is_guessed=y.shape[axis] > 1))
    return axes


def warn_of_guesses(axes: Sequence[ResultAxis]) -> None:
    if any(axis.is_guessed for axis in axes):
        message = "The network's layers do not show where its result lies. It is taken to cover what its input does."
        warn_caller(message, VolumeWarning)

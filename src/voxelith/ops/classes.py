"""From class scores to probabilities and labels."""

from collections.abc import Sequence

import numpy as np

from voxelith.ir import Array, Op, register
from voxelith.ops.arguments import FLOATS
from voxelith.shapes import Dim, Operand, Solver


@register
class Softmax(Op):
    name = "softmax"

    axis: int

    def relate(self, s: Solver, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
        (x,), (y,) = inputs, outputs
        s.same_dtype(x, y, allowed=FLOATS)
        s.same_shape(x, y)
        if x.dims is not None and not -len(x.dims) <= self.axis < len(x.dims):
            s.fail(f"runs along axis {self.axis}, but {x} has {len(x.dims)} axes")

    def reference(self, *inputs: Array) -> tuple[Array]:
        (x,) = inputs
        powers = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return (powers / powers.sum(self.axis, keepdims=True),)


@register
class Labels(Op):
    """The channel with the highest score, as one channel of the smallest unsigned type that holds every label.

    The first wins a tie and NaN beats any number, as in NumPy. A single channel is compared with `threshold`.
    """

    name = "labels"

    threshold: float = 0.0

    def relate(self, s: Solver, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
        (x,), (y,) = inputs, outputs
        s.same_dtype(x, allowed=FLOATS)
        if (rank := s.same_rank(x, y)) is None:
            return
        if rank < 2:
            s.fail(f"needs a batch and a channel axis, but {x} has {rank} axes")
        for axis in range(rank):
            s.gives(y, axis, Dim(1) if axis == 1 else x[axis])
        s.at_least(x[1], 1, lambda classes, _: f"needs a class, but {x} has {classes} channels")
        if classes := s.known(x[1]):
            if classes > 2**24:  # The kernel counts classes in floats.
                s.fail(f"takes at most 2^24 classes, but {x} has {classes}")
            s.has_dtype(y, np.min_scalar_type(classes - 1))

    def reference(self, *inputs: Array) -> tuple[Array]:
        (x,) = inputs
        labels = x > self.threshold if x.shape[1] == 1 else x.argmax(1, keepdims=True)
        return (labels.astype(np.min_scalar_type(x.shape[1] - 1)),)

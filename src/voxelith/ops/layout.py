"""The base of ops on (batch, channels, *spatial) that also take the channels last."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxelith.ir import Array, Node, Op, Value, Values, apply
from voxelith.ops.views import inverse, transpose
from voxelith.ops.window import channel_order
from voxelith.shapes import Dim, Operand, Solver


@dataclass(frozen=True)
class Spatial(Op):
    """The layout is that of the first input and of the outputs. Subclasses see only the channels first.

    A transposition is only a view, and kernels follow the strides, so the other layout costs nothing.
    """

    channels_last: bool = field(default=False, kw_only=True)

    def sizes(self, x: Operand) -> list[Dim]:
        return [x[axis] for axis in channel_order(len(x.shape), self.channels_last)]

    def gives(self, s: Solver, y: Operand, sizes: Sequence[Dim | int | None]) -> None:
        s.gives_shape(y, [sizes[axis] for axis in inverse(channel_order(len(sizes), self.channels_last))])

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        if not self.channels_last:
            return self.compute(*inputs)
        return tuple(np.moveaxis(y, 1, -1) for y in self.compute(np.moveaxis(inputs[0], -1, 1), *inputs[1:]))

    def expand(self, node: Node) -> Values | None:
        if not self.channels_last:
            return self.simplify(node)
        x = transpose(node.inputs[0], channel_order(len(node.inputs[0].shape), channels_last=True))
        outputs = apply(replace(self, channels_last=False), x, *node.inputs[1:]).outputs
        return [transpose(y, inverse(channel_order(len(y.shape), channels_last=True))) for y in outputs]

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        """`reference`, with the channels first."""
        raise NotImplementedError

    def simplify(self, node: Node) -> list[Value] | None:
        """`expand`, with the channels first."""
        return None

"""Convolution (cross-correlation, as in every deep-learning library) along one to three spatial axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from voxelith.ir import Array, Op, register
from voxelith.ops.arguments import FLOATS, one_of, whole_number
from voxelith.ops.window import AXIS_NAMES, Window
from voxelith.shapes import Operand, Solver

# "direct" rules out the algorithms that round differently.
ALGORITHMS = ("auto", "direct")


@register
class Conv(Op):
    """y[n, f, p] = bias[f] + the sum over channels c of f's group and taps t of w[f, c, t] x[n, c, p s + t d - pad].

    The weight is (filters, channels / groups, *kernel) under either layout, and the bias is optional.
    """

    name = "conv"

    window: Window = Window()
    groups: int = 1
    channels_last: bool = False
    algorithm: str = "auto"

    @staticmethod
    def parse(
        stride: object, padding: object, dilation: object, groups: object, layout: object, algorithm: object
    ) -> Conv:
        return Conv(
            Window.parse("conv", stride, padding, dilation),
            whole_number("conv", "groups", groups, 1),
            one_of("conv", "layout", layout, ("channels_first", "channels_last")) == "channels_last",
            one_of("conv", "algorithm", algorithm, ALGORITHMS),
        )

    def order(self, rank: int) -> tuple[int, ...]:
        """Where the batch, channel and spatial axes are."""
        return (0, rank - 1, *range(1, rank - 1)) if self.channels_last else tuple(range(rank))

    def relate(self, s: Solver, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
        (x, w, *bias), (y,) = inputs, outputs
        s.same_dtype(*inputs, y, allowed=FLOATS)
        for b in bias:
            s.has_rank(b, 1)
        lengths = self.window.lengths()
        if lengths and x.dims is w.dims is y.dims is None:
            s.has_rank(y, 2 + max(lengths.values()))
        if (rank := s.same_rank(x, w, y)) is None:
            return
        if not 3 <= rank <= 5:
            s.fail(f"takes batch, channels and 1 to 3 spatial axes, but {x} has {rank} axes")
        for argument, length in lengths.items():
            if length != rank - 2:
                s.fail(f"needs one {argument} for each of its {rank - 2} spatial axes, but was given {length}")

        batch, channel, *spatial = self.order(rank)
        groups = f" ({self.groups} groups)" if self.groups > 1 else ""
        s.gives(y, batch, x[batch])
        s.equal(
            x[channel],
            w[1] * self.groups,
            lambda has, takes: f"takes {takes} input channel(s){groups}, but {x} has {has}",
        )
        s.equal(
            w[0],
            w[0] // self.groups * self.groups,
            lambda filters, _: f"cannot split the {filters} filters of {w} into {self.groups} groups",
        )
        s.gives(y, channel, w[0])
        for b in bias:
            s.equal(b[0], w[0], lambda has, filters: f"has {filters} filters, but its bias has {has} values")
        for index, (name, axis) in enumerate(zip(AXIS_NAMES[5 - rank :], spatial, strict=True)):
            self.window.axis(index).relate(s, name, x, y, axis, kernel=w[2 + index])

    def reference(self, *inputs: Array) -> tuple[Array]:
        x, w, *bias = inputs
        order = self.order(x.ndim)
        x = x.transpose(order)
        geometry = [(self.window.axis(i), x.shape[2 + i], w.shape[2 + i]) for i in range(x.ndim - 2)]
        sizes = [axis.output_size(size, kernel) for axis, size, kernel in geometry]
        x = np.pad(x, [(0, 0), (0, 0), *(axis.pads(size, kernel) for axis, size, kernel in geometry)])
        x = x.reshape(len(x), self.groups, w.shape[1], *x.shape[2:])
        w = w.reshape(self.groups, len(w) // self.groups, *w.shape[1:])

        y = np.zeros((len(x), *w.shape[:2], *sizes), x.dtype)
        for tap in np.ndindex(w.shape[3:]):
            reached = (
                slice(t * axis.dilation, t * axis.dilation + size * axis.stride, axis.stride)
                for t, (axis, _, _), size in zip(tap, geometry, sizes, strict=True)
            )
            y += np.einsum("gfc,ngc...->ngf...", w[..., *tap], x[(slice(None),) * 3 + tuple(reached)])
        y = y.reshape(len(y), y.shape[1] * y.shape[2], *sizes)
        for b in bias:
            y += b.reshape(-1, *[1] * len(sizes))
        return (y.transpose(np.argsort(order)),)

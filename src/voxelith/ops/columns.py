"""Unfolding windows into columns, and its adjoint, which sums columns back into place.

Columns are (batch, channels * taps, windows), the channel varying slowest; with the channels last, those two swap.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Value, in_place, register
from voxelith.ops.layout import Spatial
from voxelith.ops.pad import pad_spatial
from voxelith.ops.reduce import relate_total
from voxelith.ops.slicing import Cut, Slice, take
from voxelith.ops.views import reshape
from voxelith.ops.window import Window, along, trailing
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import Array


@register
class Patches(Op):
    """A view of (n, c, *sizes) as (n, c, *kernel, *windows). The window has no padding."""

    name = "patches"

    kernel: tuple[int, ...]
    window: Window

    def counts(self, sizes: tuple[int, ...]) -> list[int]:
        return [self.window.axis(i).output_size(size, self.kernel[i]) for i, size in enumerate(sizes)]

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x,), (y,) = inputs, outputs
        s.same_dtype(x, y)
        s.has_rank(x, 2 + len(self.kernel))
        counts = (self.window.axis(i).output_size(x[2 + i], size) for i, size in enumerate(self.kernel))
        s.gives_shape(y, [*x.shape[:2], *self.kernel, *counts])

    def reference(self, *inputs: Array) -> tuple[Array]:
        (x,), counts = inputs, self.counts(inputs[0].shape[2:])
        taps = [view for _, view in self.window.taps(x, self.kernel, counts)]
        return (np.stack(taps, 2).reshape(*x.shape[:2], *self.kernel, *counts),)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (OverlapAdd(self, node.inputs[0].shape[2:])(dy),)


@register
class OverlapAdd(Op):
    """The adjoint of `patches`, on an input of spatial size `size`."""

    name = "overlap_add"

    patches: Patches
    size: tuple[int, ...]

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x,), (y,) = inputs, outputs
        relate_total(s, x, y)
        s.gives_shape(x, [None, None, *self.patches.kernel, *self.patches.counts(self.size)])
        s.gives_shape(y, [*x.shape[:2], *self.size])

    def reference(self, *inputs: Array) -> tuple[Array]:
        (x,), patches = inputs, self.patches
        y = np.zeros((*x.shape[:2], *self.size), x[:0].sum().dtype)
        for tap, view in patches.window.taps(y, patches.kernel, patches.counts(self.size)):
            view += x[trailing([*tap, *[slice(None)] * len(tap)])]
        return (y,)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (self.patches(dy),)


@dataclass(frozen=True)
class _Columns(Spatial):
    kernel: int | tuple[int, ...]
    window: Window

    def relate_columns(self, s: Solver, image: Operand, columns: Operand, **arguments: object) -> None:
        s.has_rank(columns, 3)
        if not (
            names := self.spatial_names(s, [image], {"kernel_size": self.kernel, **vars(self.window), **arguments})
        ):
            return
        (batch, channels, *sizes), (column_batch, rows, windows) = self.sizes(image), self.sizes(columns)
        kernel = [along(self.kernel, i) for i in range(len(names))]
        s.agree("batches", (image, batch), (columns, column_batch))
        s.divides(rows, math.prod(kernel), f"rows of {columns}, one for each channel and tap,")
        s.agree("numbers of channels times taps", (image, channels * math.prod(kernel)), (columns, rows))
        counts = [self.window.axis(i).windows(s, name, image, sizes[i], Dim(kernel[i])) for i, name in enumerate(names)]
        if (total := s.product(counts)) is not None:
            grid = " × ".join(str(s.known(count)) for count in counts)
            s.equal(total, windows, lambda a, b: f"has {grid} = {a} windows, but {columns} has {b} columns")

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return [in_place([0])]

    def geometry(self, sizes: tuple[int, ...]) -> tuple[Patches, list[tuple[int, int]], tuple[int, ...]]:
        """Return the op that takes the patches of the padded image, the padding, and the padded sizes."""
        kernel = tuple(along(self.kernel, i) for i in range(len(sizes)))
        pads = self.window.pads(sizes, kernel)
        padded = tuple(size + sum(pair) for size, pair in zip(sizes, pads, strict=True))
        return Patches(kernel, Window(self.window.stride, self.window.dilation)), pads, padded


@register
class Unfold(_Columns):
    name = "unfold"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(*inputs, *outputs)
        self.relate_columns(s, inputs[0], outputs[0])

    def compute(self, *inputs: Array) -> tuple[Array]:
        (x,), (patches, pads, padded) = inputs, self.geometry(inputs[0].shape[2:])
        (y,) = patches.reference(np.pad(x, [(0, 0), (0, 0), *pads]))
        return (y.reshape(len(x), x.shape[1] * math.prod(patches.kernel), math.prod(patches.counts(padded))),)

    def simplify(self, node: Node) -> list[Value]:
        patches, pads, _ = self.geometry(node.inputs[0].shape[2:])
        return [reshape(patches(pad_spatial(node.inputs[0], pads)), node.outputs[0].shape)]


@register
class Fold(_Columns):
    name = "fold"

    size: tuple[int, ...]

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        relate_total(s, inputs[0], outputs[0])
        self.gives(s, outputs[0], [None, None, *self.size])
        self.relate_columns(s, outputs[0], inputs[0], output_size=self.size)

    def _parts(self, shape: tuple[int, ...]) -> tuple[list[int], OverlapAdd, list[Cut]]:
        patches, pads, padded = self.geometry(self.size)
        unfolded = [shape[0], shape[1] // math.prod(patches.kernel), *patches.kernel, *patches.counts(padded)]
        cuts = [Cut(2 + i, before, before + self.size[i]) for i, (before, _) in enumerate(pads)]
        return unfolded, OverlapAdd(patches, padded), cuts

    def compute(self, *inputs: Array) -> tuple[Array]:
        shape, add, cuts = self._parts(inputs[0].shape)
        return Slice(tuple(cuts)).reference(*add.reference(inputs[0].reshape(shape)))

    def simplify(self, node: Node) -> list[Value]:
        shape, add, cuts = self._parts(node.inputs[0].shape)
        return [take(add(reshape(node.inputs[0], shape)), *cuts)]

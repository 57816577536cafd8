"""Joining, splitting, picking and repeating cells along an axis."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from voxelith.ir import Footprint, Node, Op, Operands, Reach, Values, in_place, pointwise_except, register
from voxelith.ops.elementwise import broadcast_footprints
from voxelith.ops.slicing import Assemble, Cut, take
from voxelith.ops.views import Rearrangement, broadcast, full, reshape
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import Array, promote


def _relate_parts(s: Solver, whole: Operand, parts: Operands, axis: int) -> int | None:
    if (rank := s.same_rank(*parts, whole)) is None:
        return None
    (axis,) = s.axes(parts[0], [axis])
    for other in (other for other in range(rank) if other != axis):
        is_image = axis == 1 and other > 1 and rank in (4, 5)
        what = ("depths", "heights", "widths")[other - rank] if is_image else f"sizes on axis {other}"
        for part in [*parts[1:], whole]:
            s.agree(what, (parts[0], parts[0][other]), (part, part[other]))
    return axis


def _places(parts: Values, axis: int) -> list[Cut]:
    return [Cut(axis, *ends) for ends in pairwise(accumulate((part.shape[axis] for part in parts), initial=0))]


@register
class Concat(Op):
    name = "concat"

    axis: int = 0

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.gives_dtype(outputs[0], inputs, promote)
        if (axis := _relate_parts(s, outputs[0], inputs, self.axis)) is not None:
            s.gives(outputs[0], axis, Dim.total(x[axis] for x in inputs))

    def reference(self, *inputs: Array) -> tuple[Array]:
        dtype = promote(x.dtype for x in inputs)
        return (np.concatenate([x.astype(dtype) for x in inputs], self.axis),)

    def expand(self, node: Node) -> Values:
        (y,), places = node.outputs, tuple((cut,) for cut in _places(node.inputs, self.axis))
        return (Assemble(places)(full(y.shape, 0, y.dtype), *node.inputs),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        rank = len(node.outputs[0].shape)
        axis = self.axis % rank
        starts = (cut.start or 0 for cut in _places(node.inputs, axis))
        return [in_place(range(rank)) | {axis: Reach(axis, -start, -start)} for start in starts]


@register
class Split(Op):
    """Splits an axis into parts of the given sizes, or into a given number of equal parts."""

    name = "split"

    parts: tuple[int, ...] | int
    axis: int = 0

    @property
    def output_count(self) -> int:
        return self.parts if isinstance(self.parts, int) else len(self.parts)

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x,) = inputs
        s.same_dtype(x, *outputs)
        if s.rank(x) is not None:
            s.axes(x, [self.axis])
        if (axis := _relate_parts(s, x, outputs, self.axis)) is None:
            return
        if isinstance(self.parts, int):
            sizes = [s.divides(x[axis], self.parts, f"elements of {x} along axis {axis}")] * self.parts
            s.gives(x, axis, outputs[0][axis] * self.parts)
        else:
            sizes = list(map(Dim.of, self.parts))
            s.equal(Dim.total(sizes), x[axis], lambda a, b: f"has sizes {self.parts}, in all {a}, but {x} has {b}")
        for y, size in zip(outputs, sizes, strict=True):
            s.gives(y, axis, size)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        ends = self.parts if isinstance(self.parts, int) else list(accumulate(self.parts))[:-1]
        return tuple(np.split(inputs[0], ends, self.axis))

    def expand(self, node: Node) -> Values:
        return [take(node.inputs[0], cut) for cut in _places(node.outputs, self.axis)]

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return [pointwise_except(node, [self.axis])]


@register
class Gather(Rearrangement):
    """Picks the cells at fixed `indices` along an axis. In the result, axes of this `shape` replace that axis."""

    name = "gather"

    axis: int
    indices: tuple[int, ...]
    shape: tuple[int, ...]

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        if (rank := s.rank(y)) is not None and rank >= len(self.shape):
            s.has_rank(x, rank + 1 - len(self.shape))
        if s.rank(x) is not None:
            (axis,) = s.axes(x, [self.axis])
            for index in set(self.indices):
                for least in (index + 1, -index):
                    s.at_least(x[axis], least, partial(_no_such_cell, x, axis, index))
            s.gives_shape(y, [*x.shape[:axis], *self.shape, *x.shape[axis + 1 :]])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.asarray(inputs[0].take(np.array(self.indices, int).reshape(self.shape), self.axis)),)

    def expand(self, node: Node) -> Values:
        """Concatenate one slice for each run of evenly spaced indices."""
        (x,), (y,) = node.inputs, node.outputs
        runs: list[range] = []
        for index in (index % x.shape[self.axis] for index in self.indices):
            last = runs[-1] if runs else range(0)
            if last and (step := index - last[-1]) and (len(last) == 1 or step == last.step):
                runs[-1] = range(last.start, index + (1 if step > 0 else -1), step)
            else:
                runs.append(range(index, index + 1))
        cuts = [Cut(self.axis, run.start, None if run.stop < 0 else run.stop, run.step) for run in runs or [range(0)]]
        pieces = [take(x, cut) for cut in cuts]
        return (reshape(Concat(self.axis)(*pieces) if pieces[1:] else pieces[0], y.shape),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        rank = len(node.inputs[0].shape)
        later = range(self.axis % rank + 1, rank)
        return [in_place(range(self.axis % rank)) | {axis: Reach(axis + len(self.shape) - 1) for axis in later}]


def _no_such_cell(x: Operand, axis: int, index: int, size: Dim, _: Dim) -> str:
    return f"takes cell {index} of axis {axis}, but {x} has {size}"


@register
class Repeat(Rearrangement):
    """Repeats each element several times in a row along an axis or, with no axis, along the flattened input."""

    name = "repeat"

    repeats: int
    axis: int | None = None

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        if self.axis is None:
            s.gives_shape(y, [None if s.rank(x) is None else s.product([*x.shape, Dim(self.repeats)])])
        elif s.same_rank(x, y) is not None:
            axes = s.axes(x, [self.axis])
            s.gives_shape(y, [size * (self.repeats if axis in axes else 1) for axis, size in enumerate(x.shape)])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (inputs[0].repeat(self.repeats, self.axis),)

    def expand(self, node: Node) -> Values:
        (x,) = node.inputs
        after = len(x.shape) if self.axis is None else self.axis % len(x.shape) + 1
        outer, inner = x.shape[:after], x.shape[after:]
        copies = broadcast(reshape(x, [*outer, 1, *inner]), [*outer, self.repeats, *inner])
        return (reshape(copies, node.outputs[0].shape),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        if self.axis is None or not self.repeats:
            return ()
        rank = len(node.inputs[0].shape)
        return [in_place(range(rank)) | {self.axis % rank: Reach(self.axis % rank, divisor=self.repeats)}]


@register
class Tile(Rearrangement):
    """Repeats the whole input along each axis. The shorter of its shape and `counts` gains leading 1s."""

    name = "tile"

    counts: tuple[int, ...]

    def relate_shapes(self, s: Solver, x: Operand, y: Operand) -> None:
        if (rank := s.rank(y) or 0) > len(self.counts):
            s.has_rank(x, rank)
        if s.rank(x) is not None:
            sizes = [Dim(1)] * (len(self.counts) - len(x.shape)) + list(x.shape)
            pairs = zip(sizes, self._counts(len(x.shape)), strict=True)
            s.gives_shape(y, [s.product([size, Dim.of(count)]) for size, count in pairs])

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.tile(inputs[0], self.counts),)

    def expand(self, node: Node) -> Values:
        (x,) = node.inputs
        pairs = list(zip(self._counts(len(x.shape)), (1,) * (len(self.counts) - len(x.shape)) + x.shape, strict=True))
        single = reshape(x, [n for count, size in pairs for n in ((size,) if count == 1 else (1, size))])
        copies = broadcast(single, [n for count, size in pairs for n in ((size,) if count == 1 else (count, size))])
        return (reshape(copies, node.outputs[0].shape),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return broadcast_footprints(node)

    def _counts(self, rank: int) -> tuple[int, ...]:
        return (1,) * (rank - len(self.counts)) + self.counts

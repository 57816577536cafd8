"""Pooling and aligning regions of interest, along one to three spatial axes.

A box is [batch, x1, y1, z1, x2, y2, z2], x being the last axis. Its origin is a 64-bit integer, and only offsets from
that are floats, so a box at the far end of a long axis is as exact as one at its beginning.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from voxelith.arguments import LARGEST
from voxelith.errors import ArgumentError
from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Value, register
from voxelith.ops.layout import Spatial
from voxelith.ops.window import along
from voxelith.shapes import Solver
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, INT64, Array

# A bin may have this many samples, or so many for each cell of x. More would run for hours, and come of a mistake.
_MOST_SAMPLES, _MOST_SAMPLES_PER_CELL = 2**24, 64


def most_samples(sizes: Sequence[int]) -> int:
    return max(_MOST_SAMPLES, _MOST_SAMPLES_PER_CELL * math.prod(sizes))


class ScaledBoxes(NamedTuple):
    """Scaled boxes, with a row for each box and a column for each axis in the tensor's order.

    A batch index of -1 marks a box to skip.
    """

    batch: Array
    first: Array
    last: Array


@dataclass(frozen=True)
class Roi(Spatial):
    """The base of ops that divide each box into bins, and combine the terms (cells or samples) of each bin.

    The result is (boxes, channels, *size). With `locates`, a second output says which term won in each bin, or -1.
    """

    size: int | tuple[int, ...]
    scale: float = 1.0
    skips_bad_batch: bool = False
    locates: bool = False

    @property
    def output_count(self) -> int:
        return 1 + self.locates

    @property
    def takes_largest(self) -> bool:
        return True

    def bins(self, axes: int) -> tuple[int, ...]:
        return tuple(along(self.size, index) for index in range(axes))

    def bins_per_channel(self, axes: int) -> int:
        """Return how many input channels make one channel of the output."""
        return 1

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        x, boxes = inputs
        self.relate_dtypes(s, inputs, outputs)
        for winners in outputs[1:]:
            s.has_dtype(winners, INT64)
        s.has_rank(boxes, 2)
        if x.dims is None and (columns := s.known(boxes[1])) in (3, 5, 7):
            s.has_rank(x, 2 + (columns or 0) // 2)
        if axes := len(self.spatial_names(s, [x, *outputs], {"output_size": self.size})):
            s.equal(
                1 + 2 * axes,
                boxes[1],
                lambda a, b: f"needs a batch index and two corners, {a} numbers, in each row of {boxes}, not {b}",
            )
            channels, each = self.sizes(x)[1], self.bins_per_channel(axes)
            for y in outputs:
                self.gives(s, y, [boxes[0], s.divides(channels, each, f"channels of {x}"), *self.bins(axes)])
            self.gives(s, x, [None, self.sizes(outputs[0])[1] * each, *[None] * axes])

    @abstractmethod
    def relate_dtypes(self, s: Solver, inputs: Operands, outputs: Operands) -> None: ...

    def boxes(self, boxes: Array, batch_size: int) -> ScaledBoxes:
        """Return the boxes with their corners scaled. Raise ArgumentError for a box that no kernel may see."""
        # float32 boxes are scaled in float32, as other libraries do: which way a half rounds depends on it.
        dtype = FLOAT32 if boxes.dtype == FLOAT32 else FLOAT64
        batch, corners = boxes[:, 0].astype(FLOAT64), boxes[:, 1:].astype(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            corners = (corners * dtype.type(self.scale)).astype(FLOAT64)
            exists = (batch >= 0) & (batch < batch_size)
            self._refuse(boxes, ~(np.abs(corners) <= LARGEST).all(1), "whose corners must be finite and within 2^48")
            bad = (batch % 1 != 0) | ~(exists | self.skips_bad_batch)
        self._refuse(boxes, bad, f"whose batch index must be a whole number below the batch size, {batch_size}")
        first, last = np.split(corners, 2, axis=1)
        return ScaledBoxes(np.where(exists, batch, -1).astype(INT64), first[:, ::-1], last[:, ::-1])

    def _refuse(self, boxes: Array, bad: Array, reason: str) -> None:
        if bad.any():
            raise ArgumentError(f"{self.name}: boxes[{bad.argmax()}] is {boxes[bad.argmax()].tolist()}, {reason}.")

    @abstractmethod
    def terms(self, boxes: ScaledBoxes, row: int, at: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Term]:
        """Yield, for the references, the terms of one bin."""

    def each_bin(self, shape: tuple[int, ...], boxes: Array) -> Iterator[tuple[Any, Any, list[Term]]]:
        """Yield, for the references, each bin's place in the output, its batch and channels in x, and its terms."""
        bins, scaled = self.bins(len(shape) - 2), self.boxes(boxes, shape[0])
        each = self.bins_per_channel(len(bins))
        for row, (number, at) in product(np.flatnonzero(scaled.batch >= 0).tolist(), enumerate(np.ndindex(bins))):
            source = scaled.batch[row], slice(number % each, None, each)
            yield (row, slice(None), *at), source, list(self.terms(scaled, row, at, shape[2:]))

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        x, boxes = inputs
        axes = x.ndim - 2
        shape = len(boxes), x.shape[1] // self.bins_per_channel(axes), *self.bins(axes)
        y, winners = np.zeros(shape, x.dtype if isinstance(self, RoiPool) else float), np.full(shape, -1)
        for place, source, terms in self.each_bin(x.shape, boxes):
            if terms:
                values = np.stack([sum(x[*source, *at] * w for at, w in term.cells) + y[place] for term in terms])
                y[place] = values.max(0) if self.takes_largest else values.mean(0)
                winners[place] = np.array([term.number for term in terms])[values.argmax(0)]
        return (y, winners)[: self.output_count]

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return ()  # Not even the batch axis is read in place, since the boxes choose the sample.

    def simplify(self, node: Node) -> list[Value] | None:
        # The gradient needs the winners. Unless something reads them, they are never computed.
        if self.takes_largest and not self.locates:
            return [replace(self, locates=True)(*node.inputs)]
        return None

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        return (RoiSpread(self, node.inputs[0].shape)(dy, node.inputs[1], *node.outputs[1:]),)


class Term(NamedTuple):
    number: int
    cells: list[tuple[tuple[int, ...], float]]  # each cell's index and weight


@register
class RoiPool(Roi):
    """The largest element in each bin, or 0 in an empty one. A cell's number is its row-major spatial index in x.

    Corners round to the nearest, halves away from zero, and both belong to the box.
    """

    name = "roi_pool"

    def relate_dtypes(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(inputs[0], outputs[0])

    def edges(self, boxes: ScaledBoxes, sizes: tuple[int, ...]) -> list[tuple[Array, Array]]:
        """Return, for each axis, where each box's bins start and stop."""
        first, last = (np.trunc(corner + np.copysign(0.5, corner)).astype(INT64) for corner in boxes[1:])
        found = []
        for axis, bins in enumerate(self.bins(len(sizes))):
            origin, length = first[:, [axis]], np.maximum(last[:, [axis]] - first[:, [axis]] + 1, 1)
            offsets = np.arange(bins + 1, dtype=FLOAT32) * (length.astype(FLOAT32) / FLOAT32.type(bins))
            # float32 cannot tell a longer box's cells apart, and would drop its last ones.
            offsets = np.where(length < 2**24, offsets, np.arange(bins + 1) * length.astype(FLOAT64) / bins)
            starts, stops = np.floor(offsets[:, :-1]).astype(INT64), np.ceil(offsets[:, 1:]).astype(INT64)
            found.append((np.clip(origin + starts, 0, sizes[axis]), np.clip(origin + stops, 0, sizes[axis])))
        return found

    def terms(self, boxes: ScaledBoxes, row: int, at: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Term]:
        edges = zip(self.edges(boxes, sizes), at, strict=True)
        for cell in product(*(range(starts[row, o], stops[row, o]) for (starts, stops), o in edges)):
            yield Term(int(np.ravel_multi_index(cell, sizes)), [(cell, True)])


class SampleGrid(NamedTuple):
    """Sample j of bin o is at origin + (start + (o + (j + 1/2) / samples) * step), for each box and axis."""

    origin: Array
    start: Array
    step: Array
    samples: Array


@register
class RoiAlign(Roi):
    """The mean or the largest of a grid of linear samples in each bin. A sample more than a cell outside x is 0.

    "max_corner" is ONNX's rule: the largest of the weighted corners, which are not summed. Samples are numbered in
    row-major order, and their corners likewise after them. With `samples` 0, they are at most one cell apart.
    """

    name = "roi_align"

    samples: int = 0
    aligned: bool = False
    mode: str = "avg"
    position_sensitive: bool = False

    @property
    def takes_largest(self) -> bool:
        return self.mode != "avg"

    def bins_per_channel(self, axes: int) -> int:
        return math.prod(self.bins(axes)) if self.position_sensitive else 1

    def relate_dtypes(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.gives_floats(outputs[0], inputs[0])

    def grid(self, boxes: ScaledBoxes, sizes: tuple[int, ...]) -> SampleGrid:
        first, length = boxes.first - 0.5 * self.aligned, boxes.last - boxes.first
        step = (length if self.aligned else np.maximum(length, 1)) / self.bins(first.shape[1])
        samples = np.full_like(step, self.samples) if self.samples else np.maximum(np.ceil(step.astype(FLOAT32)), 0)
        if (bad := samples.prod(1, FLOAT64) > most_samples(sizes)).any():
            grid = " × ".join(f"{count:.0f}" for count in samples[bad.argmax()])
            raise ArgumentError(f"{self.name}: each bin of boxes[{bad.argmax()}] would take {grid} samples of {sizes}.")
        return SampleGrid(np.floor(first).astype(INT64), first % 1, step, samples.astype(INT64))

    def terms(self, boxes: ScaledBoxes, row: int, at: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Term]:
        origin, start, step, samples = (field[row] for field in self.grid(boxes, sizes))
        for number, sample in enumerate(np.ndindex(*samples)):
            position = origin + start + (at + (np.array(sample) + 0.5) / samples) * step
            inside = ((position >= -1) & (position <= sizes)).all()
            below, fraction = np.divmod(np.clip(position, 0, np.subtract(sizes, 1)), 1)
            cells = []
            for corner in map(np.array, np.ndindex((2,) * len(sizes))):
                weight = np.where(corner, fraction, 1 - fraction).prod() * inside
                cells.append([(tuple((below + corner).astype(int)), weight)] if weight else [])
            if self.mode == "max_corner":
                yield from (Term(number * len(cells) + index, cell) for index, cell in enumerate(cells))
            else:
                yield Term(number, [one for cell in cells for one in cell])


@register
class RoiSpread(Op):
    """The gradient of `forward` for an x of this shape. Its inputs are dy, the boxes and any winners."""

    name = "roi_spread"

    forward: Roi
    shape: tuple[int, ...]

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.same_dtype(inputs[0], outputs[0])
        s.gives_shape(outputs[0], self.shape)

    def reference(self, *inputs: Array) -> tuple[Array]:
        dy, boxes, *winners = inputs
        dx = np.zeros(self.shape, dy.dtype)
        for place, source, terms in self.forward.each_bin(self.shape, boxes):
            for term in terms:
                share = winners[0][place] == term.number if winners else 1 / len(terms)
                for at, weight in term.cells:
                    dx[*source, *at] += dy[place] * share * weight
        return (dx,)

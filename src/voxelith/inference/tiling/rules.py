"""How each op computes a box of its output: which boxes of its inputs it reads, and as what op.

Inside the volume a window reads its neighbours and has no padding. At the volume's true borders it keeps its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar, cast

import numpy as np

from voxelith.ir import Footprint, Node, Op, Reach, Value, Values
from voxelith.ops.classes import Softmax
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.elementwise import Elementwise, broadcast_footprints
from voxelith.ops.grid_sample import GridSample
from voxelith.ops.linear import Linear
from voxelith.ops.matmul import MatMul
from voxelith.ops.norm import Normalize
from voxelith.ops.pad import Pad
from voxelith.ops.reduce import Reduction
from voxelith.ops.resample import MaxResample, Resample
from voxelith.ops.slicing import Assemble, Cut, Slice, ranges
from voxelith.ops.views import Broadcast, Reshape, Transpose, reshape_reaches
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Box, shape_of, whole, within

Cells: TypeAlias = tuple[Array, Array]  # the starts and stops of many ranges
Reader: TypeAlias = Callable[[Array, Array], Cells]
Readers: TypeAlias = Sequence[Mapping[int, tuple[int, Reader]]]  # by input and its axis; with the output's axis

_OpT = TypeVar("_OpT", bound=Op)


@dataclass(frozen=True)
class AxisLink:
    """A map from ranges along the output's `axis` to those that they read along an input's axis of this `size`."""

    axis: int
    size: int
    reader: Reader

    def cells(self, starts: Array, stops: Array) -> Cells:
        """Never empty, even for outputs that see only padding: ops then need no case for an input with no cells."""
        starts, stops = self.reader(starts, stops)
        starts = np.minimum(np.maximum(starts, 0), self.size - 1)
        return starts, np.minimum(np.maximum(stops, starts + 1), self.size)


class HaloRule(Generic[_OpT]):
    """The output can be cut along its `free` axes. An input is read whole along any axis without a link.

    This base class frees none, which is right for any op.
    """

    def __init__(self, node: Node) -> None:
        self.node, self.op = node, cast(_OpT, node.op)
        readers = [*self.readers(), *[{}] * len(node.inputs)]
        self.links = [
            {axis: AxisLink(to, x.shape[axis], reader) for axis, (to, reader) in found.items() if x.shape[axis]}
            for x, found in zip(node.inputs, readers, strict=False)
        ]
        self.free = {link.axis for links in self.links for link in links.values()}

    def readers(self) -> Readers:
        return ()

    def build(self, inputs: Values, boxes: Sequence[Box], box: Box) -> Values:
        """Build the outputs within `box` from these boxes of the inputs."""
        return self.as_op(self.op, inputs, box)

    def as_op(self, op: Op, inputs: Values, box: Box) -> Values:
        types = [
            TensorType(tuple(len(box[a]) if a in self.free else size for a, size in enumerate(y.shape)), y.dtype)
            for y in self.node.outputs
        ]
        return Node.typed(op, inputs, types, self.node.name).outputs


def crop(x: Value, box: Box, part: Box) -> Value:
    """x holds `box`."""
    if part == box:
        return x
    cuts = tuple(Cut(axis, cells.start, cells.stop) for axis, cells in enumerate(within(part, box)))
    return Node.typed(Slice(cuts), [x], [TensorType(shape_of(part), x.dtype)]).outputs[0]


def _reached(reach: Reach, starts: Array, stops: Array) -> Cells:
    first, last = reach.step * starts + reach.first, reach.step * (stops - 1) + reach.last
    return first // reach.divisor, last // reach.divisor + 1


def _by_footprints(footprints: Sequence[Footprint | None]) -> Readers:
    return [{a: (reach.axis, partial(_reached, reach)) for a, reach in (found or {}).items()} for found in footprints]


class _Local(HaloRule[_OpT]):
    """An op that reads in place along its free axes is the same on any box."""

    def readers(self) -> Readers:
        return _by_footprints(self.op.footprints(self.node))


class _Normalize(HaloRule[Normalize]):
    def readers(self) -> Readers:
        footprints = broadcast_footprints(self.node)
        return _by_footprints([{a: r for a, r in f.items() if r.axis not in self.op.axes} for f in footprints])


class _Broadcast(_Local[Broadcast]):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.free = set(range(len(node.outputs[0].shape)))

    def build(self, inputs: Values, boxes: Sequence[Box], box: Box) -> Values:
        return self.as_op(Broadcast(shape_of(box)), inputs, box)


class _Conv(_Local[Conv]):
    def build(self, inputs: Values, boxes: Sequence[Box], box: Box) -> Values:
        (x, w, *_), pads = self.node.inputs, []
        for index, (has, outputs) in enumerate(zip(boxes[0][2:], box[2:], strict=True)):
            reach = self.op.window.axis(index).reach(x.shape[2 + index], w.shape[2 + index])
            start, stop = outputs.start * reach.step + reach.first, outputs[-1] * reach.step + reach.last + 1
            # Cells past the last window do no harm, unless they would make another.
            after = stop - has.stop
            pads.append((has.start - start, 0 if -reach.step < after < 0 else after))
        if min(map(min, pads)) < 0:
            inputs, pads = [Pad(tuple(pads))(inputs[0]), *inputs[1:]], [(0, 0)] * len(pads)
        return self.as_op(replace(self.op, window=replace(self.op.window, padding=tuple(pads))), inputs, box)


class _ConvTranspose(_Local[ConvTranspose]):
    def build(self, inputs: Values, boxes: Sequence[Box], box: Box) -> Values:
        kernel, pads, extra = self.node.inputs[1].shape[2:], [], []
        own = self.op.window.pads(self.node.outputs[0].shape[2:], kernel)
        for index, (has, outputs) in enumerate(zip(boxes[0][2:], box[2:], strict=True)):
            axis, (shift, _) = self.op.window.axis(index), own[index]
            start, stop = has.start * axis.stride - shift, has[-1] * axis.stride - shift + axis.span(kernel[index])
            pads.append((outputs.start - start, max(stop - outputs.stop, 0)))
            extra.append(max(outputs.stop - stop, 0))
        window = replace(self.op.window, padding=tuple(pads))
        return self.as_op(replace(self.op, window=window, output_padding=tuple(extra), output_size=None), inputs, box)


class _Resample(HaloRule[Resample | MaxResample]):
    def readers(self) -> Readers:
        maps = enumerate(self.op.maps)
        return [{axis: (axis, along.sources if along else partial(_reached, Reach(axis))) for axis, along in maps}]

    def build(self, inputs: Values, boxes: Sequence[Box], box: Box) -> Values:
        maps = (m and m.part(has, cells) for m, has, cells in zip(self.op.maps, boxes[0], box, strict=True))
        return self.as_op(replace(self.op, maps=tuple(maps)), inputs, box)


class _Pad(_Local[Pad]):
    """The rule for padding with a constant."""

    def build(self, inputs: Values, boxes: Sequence[Box], box: Box) -> Values:
        axes = zip(self.op.all_pads(len(box)), boxes[0], box, strict=True)
        pads = tuple((has.start + shift - at.start, at.stop - shift - has.stop) for (shift, _), has, at in axes)
        return self.as_op(replace(self.op, pads=pads, axes=tuple(range(len(box)))), inputs, box)


def _taken(cells: range, starts: Array, stops: Array) -> Cells:
    first, last = cells.start + starts * cells.step, cells.start + (stops - 1) * cells.step
    return np.minimum(first, last), np.maximum(first, last) + 1


def _cut(axis: int, cells: range, origin: int) -> Cut:
    if not cells:
        return Cut(axis, 0, 0)
    stop = cells[-1] - origin + (1 if cells.step > 0 else -1)
    return Cut(axis, cells.start - origin, stop if stop >= 0 else None, cells.step)


class _Slice(HaloRule[Slice]):
    def readers(self) -> Readers:
        taken = ranges(self.op.cuts, self.node.inputs[0].shape)
        return [{axis: (axis, partial(_taken, cells)) for axis, cells in enumerate(taken)}]

    def build(self, inputs: Values, boxes: Sequence[Box], box: Box) -> Values:
        axes = enumerate(zip(ranges(self.op.cuts, self.node.inputs[0].shape), boxes[0], box, strict=True))
        cuts = tuple(_cut(axis, cells[at.start : at.stop], has.start) for axis, (cells, has, at) in axes)
        return self.as_op(Slice(cuts), inputs, box)


def _placed(place: range, starts: Any, stops: Any) -> Cells:
    """Return the cells of a piece that fall in these ranges of the whole."""
    low, high = (starts, stops - 1) if place.step > 0 else (stops - 1, starts)
    return -((place.start - low) // place.step), (high - place.start) // place.step + 1


class _Assemble(HaloRule[Assemble]):
    def _places(self) -> list[Box]:
        shape = self.node.outputs[0].shape
        return [whole(shape), *(tuple(ranges(place, shape)) for place in self.op.places)]

    def readers(self) -> Readers:
        return [{axis: (axis, partial(_placed, cells)) for axis, cells in enumerate(p)} for p in self._places()]

    def build(self, inputs: Values, boxes: Sequence[Box], box: Box) -> Values:
        places, pieces = [], []
        for place, piece, has in list(zip(self._places(), inputs, boxes, strict=True))[1:]:
            ends = (_placed(cells, at.start, at.stop) for cells, at in zip(place, box, strict=True))
            part = tuple(range(max(int(a), 0), min(int(b), len(p))) for (a, b), p in zip(ends, place, strict=True))
            if all(part):
                axes = enumerate(zip(place, part, box, strict=True))
                places.append(tuple(_cut(axis, p[n.start : n.stop], at.start) for axis, (p, n, at) in axes))
                pieces.append(crop(piece, has, part))
        return self.as_op(Assemble(tuple(places)), [inputs[0], *pieces], box)


class _Reshape(HaloRule[Reshape]):
    def _reaches(self) -> dict[int, Reach]:
        return reshape_reaches(self.node.inputs[0].shape, self.node.outputs[0].shape)

    def readers(self) -> Readers:
        return _by_footprints([self._reaches()])

    def build(self, inputs: Values, boxes: Sequence[Box], box: Box) -> Values:
        made = list(box)
        for axis, reach in self._reaches().items():
            ends = boxes[0][axis].start, boxes[0][axis].stop
            made[reach.axis] = range(*(end * reach.divisor // reach.step for end in ends))
        (y,) = self.as_op(Reshape(shape_of(tuple(made))), inputs, tuple(made))
        return [crop(y, tuple(made), box)]


_RULES: tuple[tuple[Any, type[HaloRule[Any]]], ...] = (
    (Elementwise | Transpose | Reduction | Softmax | Linear | MatMul | GridSample, _Local),
    (Normalize, _Normalize),
    (Broadcast, _Broadcast),
    (Conv, _Conv),
    (ConvTranspose, _ConvTranspose),
    (Resample | MaxResample, _Resample),
    (Pad, _Pad),
    (Slice, _Slice),
    (Assemble, _Assemble),
    (Reshape, _Reshape),
)


def rule_of(node: Node, is_read: Callable[[Value], bool]) -> HaloRule[Any]:
    gives_positions = isinstance(node.op, MaxResample) and is_read(node.outputs[1])  # They count in the whole volume.
    if gives_positions or any(0 in y.shape for y in node.outputs):
        return HaloRule(node)
    return next((rule for kind, rule in _RULES if isinstance(node.op, kind)), HaloRule)(node)

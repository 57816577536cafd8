"""Ops that only move data, as copies between views."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from voxelith.ir import Node
from voxelith.ops.pad import Pad
from voxelith.ops.slicing import Assemble, ranges
from voxelith.ops.views import Reshape
from voxelith.plan.tensor import Tensor

Copy: TypeAlias = tuple[Tensor, Tensor]  # the source, which broadcasts, and the target


def copies(node: Node, inputs: Sequence[Tensor], y: Tensor) -> Iterator[Copy]:
    """Yield a node's copies in the order in which they must run. The result of a reshape must be in C order."""
    x, *pieces = inputs
    match op := node.op:
        case Reshape():
            yield x, y.view(x.shape, Tensor.dense(x.shape, y.dtype).strides)
        case Pad():
            yield from _padding(op, x, y)
        case Assemble():
            if op.shows_background(node):
                yield x, y
            for place, piece in zip(op.places, pieces, strict=True):
                yield piece, y.slice(ranges(place, y.shape))


def _padding(op: Pad, x: Tensor, y: Tensor) -> Iterator[Copy]:
    """Yield the copies that pad x. The filled part of y grows from its middle, along the fastest axis first."""
    pads = op.all_pads(len(x.shape))
    filled = [range(before, before + size) for size, (before, _) in zip(x.shape, pads, strict=True)]
    yield x, y.slice(filled)
    for axis in reversed(y.order):
        filled[axis] = range(y.shape[axis])
        forwards = y.slice(filled)
        backwards = forwards.along(axis, filled[axis][::-1])
        for row, start in zip((forwards, backwards), pads[axis], strict=True):
            for target, source in _border(op.mode, start, x.shape[axis], y.shape[axis]):
                value = Tensor.of(op.value.value, y.dtype) if source is None else row.along(axis, source)
                yield value, row.along(axis, target)


def _border(mode: str, start: int, size: int, end: int) -> Iterator[tuple[range, range | None]]:
    """Yield the pieces of the padding after an input that begins at `start`, and where each is copied from."""
    stop = start + size
    if mode in ("constant", "edge") or size == 1:
        yield range(stop, end), None if mode == "constant" else range(stop - 1, stop)
        return
    while stop < end:  # Each piece doubles what is filled, which then ends on a whole period again.
        mirror = stop - 1 - (mode == "reflect")
        count = min(mirror + 1 - start, end - stop)
        yield (
            range(stop, stop + count),
            range(start, start + count) if mode == "wrap" else range(mirror, mirror - count, -1),
        )
        stop += count

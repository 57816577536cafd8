"""Padding and overlapping sums, as copies and additions between views."""

from collections.abc import Iterator
from itertools import product

from voxelith.cpu.copy import add_copy
from voxelith.cpu.program import Program
from voxelith.cpu.sweep import Lines, Sweep
from voxelith.cpu.tensor import Tensor, ceil_div
from voxelith.ops.columns import OverlapAdd, Patches
from voxelith.ops.pad import Pad
from voxelith.shapes.dtypes import arithmetic


def add_pad(program: Program, op: Pad, x: Tensor, y: Tensor) -> None:
    """The filled part of y grows from its middle, along the fastest axis first."""
    pads = op.all_pads(len(x.shape))
    filled = [range(before, before + size) for size, (before, _) in zip(x.shape, pads, strict=True)]
    add_copy(program, x, y.slice(filled))
    for axis in reversed(y.order):
        filled[axis] = range(y.shape[axis])
        forwards = y.slice(filled)
        backwards = forwards.along(axis, filled[axis][::-1])
        for row, start in zip((forwards, backwards), pads[axis], strict=True):
            for target, source in _border(op.mode, start, x.shape[axis], y.shape[axis]):
                value = Tensor.of(op.value.value, y.dtype) if source is None else row.along(axis, source)
                add_copy(program, value, row.along(axis, target))


def _border(mode: str, start: int, size: int, end: int) -> Iterator[tuple[range, range | None]]:
    """Pieces of the padding after an input that begins at `start`, and where each is copied from."""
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


def patches(op: Patches, x: Tensor) -> Tensor:
    axes = [(op.window.axis(index), stride) for index, stride in enumerate(x.strides[2:])]
    strides = [*x.strides[:2], *(a.dilation * stride for a, stride in axes), *(a.stride * stride for a, stride in axes)]
    return x.view([*x.shape[:2], *op.kernel, *op.counts(x.shape[2:])], strides)


def add_overlapping(program: Program, op: OverlapAdd, x: Tensor, y: Tensor) -> None:
    """One step for each run of taps that is shorter than the stride: no two of its elements meet."""
    runs = []
    for index, kernel in enumerate(op.patches.kernel):
        axis = op.patches.window.axis(index)
        length = ceil_div(axis.stride, axis.dilation) if x.shape[index - len(op.size)] > 1 else kernel
        runs.append([range(kernel)[start : start + length] for start in range(0, kernel, length)])
    parts = [[*map(range, x.shape[:2]), *taps, *map(range, x.shape[2 + len(taps) :])] for taps in product(*runs)]
    total = (
        y if len(parts) == 1 or y.dtype == arithmetic(y.dtype) else Tensor.dense(y.shape, arithmetic(y.dtype), y.order)
    )
    if len(parts) > 1 or x.size < y.size:
        add_copy(program, Tensor.of(0, total.dtype), total)
    places = patches(op.patches, total)
    add_copy(program, x.slice(parts[0]), places.slice(parts[0]))
    for part in parts[1:]:
        Sweep(program, {"y": places.slice(part), "x": x.slice(part)}, dtype=total.dtype).add("add", _add_to)
    add_copy(program, total, y)


def _add_to(lines: Lines) -> None:
    for at in lines.elements():
        total = at.load("y")
        at.store("y", total + at.load("x").astype(total.dtype))

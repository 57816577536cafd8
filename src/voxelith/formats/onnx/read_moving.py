"""Converters for constants, shapes and the operators that move data."""

import math
import operator
from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from voxelith.arguments import LARGEST, one_of, whole_number
from voxelith.errors import ModelError
from voxelith.formats.onnx.node import OnnxNode, reads
from voxelith.formats.onnx.read_norms import as_group_norm
from voxelith.formats.onnx.read_windows import as_pairs
from voxelith.formats.onnx.tensors import as_value, to_array
from voxelith.formats.values import as_sizes, fixed, flatten, shape_of
from voxelith.functional import moving, reductions
from voxelith.functional.values import Value, build, build_all, elementwise
from voxelith.ops.arithmetic import Maximum, Quotient
from voxelith.ops.elementwise import Scalar
from voxelith.ops.joining import Split, Tile
from voxelith.ops.pad import Pad
from voxelith.ops.sizes import Slot
from voxelith.ops.slicing import Cut, Slice
from voxelith.ops.views import Broadcast, Expect, Reshape

reads("Concat")(lambda node: moving.concat(node.inputs, node["axis"]))
reads("Transpose")(lambda node: moving.transpose(node.x, node["perm"]))
reads("Unsqueeze")(lambda node: moving.expand_dims(node.x, node.axes(1)))
reads("Flatten")(lambda node: flatten(node.x, node["axis"]))
reads("Size")(lambda node: reductions.prod(shape_of(node.x)))
reads("DepthToSpace")(lambda node: moving.depth_to_space(node.x, node["blocksize"], mode=node.get("mode", "DCR")))
reads("SpaceToDepth")(lambda node: moving.space_to_depth(node.x, node["blocksize"], mode=node.get("mode", "DCR")))
reads("Expand")(lambda node: build(Broadcast(_sizes(node, 1, 0), both_ways=True), x=node.x))
reads("Tile")(lambda node: build(Tile(_sizes(node, 1, 0)), x=node.x))


def _sizes(node: OnnxNode, index: int, least: int, attribute: str = "") -> tuple[Any, ...]:
    given = node.sizes(index, attribute)
    if any(isinstance(n, Slot) and n.source.dtype.kind != "i" for n in given):
        raise ModelError("its sizes must be integers.")
    return tuple(n if isinstance(n, Slot) else whole_number(node.op_type, "a size", n, least) for n in given)


@reads("Constant")
def _constant(node: OnnxNode) -> Value:
    kinds = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
    arrays = [np.array(node[name], dtype) for name, dtype in kinds.items() if node[name] is not None]
    arrays += [] if node["value"] is None else [to_array(node["value"])]
    if len(arrays) != 1:
        raise ModelError("it needs one dense value of numbers.")
    return as_value(arrays[0], node.outputs[0], node.source.is_own)


@reads("ConstantOfShape")
def _filled(node: OnnxNode) -> Any:
    value = np.zeros((), np.float32) if node["value"] is None else to_array(node["value"]).reshape(())
    return build(Broadcast(_sizes(node, 0, 0)), x=fixed(value))


@reads("Shape")
def _shape(node: OnnxNode) -> Any:
    start, end = node["start"] or None, node["end"]
    return shape_of(node.x) if start is None and end is None else shape_of(node.x)[start:end]


@reads("Squeeze")
def _squeeze(node: OnnxNode) -> Any:
    """Convert Squeeze. Like ONNX Runtime, take an empty list for all axes, unless Voxelith saved the model."""
    axes = node.axes(1)
    return moving.squeeze(node.x, axes if node.source.is_own else axes or None)


@reads("Reshape")
def _reshape(node: OnnxNode) -> Any:
    keeps_zeros = node["allowzero"]
    if (norm := as_group_norm(node)) is not None:
        return norm
    sizes = tuple(None if size == 0 and not keeps_zeros else size for size in _sizes(node, 1, -1))
    if not node.source.declared:
        return build(Reshape(sizes), x=node.x)
    sizes = _generalise_sizes(node, sizes)
    return build(Reshape(sizes), x=_with_pinned_sizes(node, sizes))


def _with_pinned_sizes(node: OnnxNode, sizes: tuple[Any, ...]) -> Any:
    """Return the input, required to keep its declared size on each axis that overlaps a fixed size of the target.

    At another size, a -1 or a second axis could make up the difference, and the voxels would be scrambled.
    """
    x = node.x
    old: Any = node.declared_shape(x)
    new: Any = node.source.declared.get(node.outputs[0])
    is_grouping = len(sizes) == 3 and sizes[2] == -1  # for a group norm, whose form must stay recognisable
    if not old or not new or is_grouping or not all(isinstance(size, int) for size in (*old[1:], *new[1:])):
        return x

    def spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        """Return the stride of each axis after the batch, with the stride of the axis before it."""
        return list(pairwise(accumulate(shape[:0:-1], operator.mul, initial=1)))[::-1]

    kept = [span for span, size in zip(spans(new), sizes[1:], strict=True) if isinstance(size, int) and size > 1]
    held = [
        size if not isinstance(now, int) and any(max(low, a) < min(high, b) for a, b in kept) else None
        for size, now, (low, high) in zip(old[1:], x.shape[1:], spans(old), strict=True)
    ]
    return build(Expect((None, *held)), x=x) if any(held) else x


def _generalise_sizes(node: OnnxNode, sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Restate a fixed target shape in terms of the input's sizes, where the declared shapes leave no doubt how.

    That is for the batch, and for an axis that takes in one or more whole axes. The parts of a split stay fixed.
    """
    old: Any = node.declared_shape(node.x)
    new: Any = node.source.declared.get(node.outputs[0])
    if not old or not new or not all(isinstance(size, int) and size for size in (*old[1:], *new[1:])):
        return sizes
    if math.prod(old[1:]) != math.prod(new[1:]):
        return sizes
    starts, ends = (list(accumulate(shape[1:], operator.mul, initial=1)) for shape in (old, new))
    freed: list[Any] = [None]
    for size, (start, end) in zip(sizes[1:], pairwise(ends), strict=True):
        if isinstance(size, int) and size not in (1, -1) and start in starts and end in starts:
            axes = slice(bisect_right(starts, start), bisect_left(starts, end) + 1)
            (size,) = as_sizes(reductions.prod(shape_of(node.x)[axes]))
        freed.append(size)
    return tuple(freed)


@reads("Slice")
def _slice(node: OnnxNode) -> Any:
    starts, ends = node.sizes(1, "starts"), node.sizes(2, "ends")
    axes, steps = node.axes(3) or range(len(starts)), node.array(4)
    steps = np.ones(len(starts), int) if steps is None else steps.ravel()
    if not steps.all() or not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("it needs a start, an end and a step that is not 0 for each of its axes.")

    def bound(at: Any, beyond: int) -> Any:
        """Return None for an open bound. Exporters write it as the largest integer of 32 or 64 bits."""
        return (
            None if not isinstance(at, Slot) and (at * beyond >= LARGEST or at * beyond in (2**31 - 1, 2**31)) else at
        )

    def first(at: Any, axis: int, step: int) -> Any:
        """Going backwards from before the beginning, ONNX takes the first element, where Python takes none."""
        if step > 0 or isinstance(at, Slot) or at >= -1 or node.source.is_own or node.x.shape is None:
            return bound(at, -1 if step > 0 else 1)
        return as_sizes(elementwise(Maximum(), a=shape_of(node.x)[axis] + max(at, -LARGEST), b=0))[0]

    cuts = (
        Cut(
            axis,
            first(start, axis, step),
            bound(end, np.sign(step).item()),
            max(-LARGEST, min(int(step), LARGEST)),
        )
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    )
    return build(Slice(tuple(cuts)), x=node.x)


@reads("Split")
def _split(node: OnnxNode) -> Any:
    x, axis, count = node.x, node["axis"], len(node.outputs)
    if node["num_outputs"] not in (None, count):
        raise ModelError(f"it declares {node['num_outputs']} outputs, and has {count}.")
    if node.sizes(1, "split"):
        parts: Any = _sizes(node, 1, 0, "split")
    elif node.opset < 18 or node.source.is_own:
        parts = count
    else:  # The last part may be shorter.
        length = shape_of(x)[axis]
        most = elementwise(Quotient(), a=length + (count - 1), b=count)
        parts = (*as_sizes(most) * (count - 1), *as_sizes(length - most * (count - 1)))
    if (op := Split(parts, axis)).output_count != count:
        raise ModelError(f"it has {op.output_count} sizes, for {count} outputs.")
    return build_all(op, x=x)


@reads("Pad")
def _pad(node: OnnxNode) -> Any:
    pads, given = as_pairs(list(_sizes(node, 1, -LARGEST, "pads"))), node.array(2)
    value = node.get("value", 0) if given is None or not given.size else given.item()
    mode = one_of("Pad", "mode", node["mode"], ("constant", "edge", "reflect", "wrap"))
    axes = node.axes(3)
    return build(Pad(tuple(pads), mode, Scalar(value), tuple(range(len(pads)) if axes is None else axes)), x=node.x)

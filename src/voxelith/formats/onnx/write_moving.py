"""Writers for constants, shapes and the ops that move data."""

from typing import Any, NamedTuple

import numpy as np

from voxelith.formats.onnx.emitter import NodeEmitter, NotStandard, OnnxTensor, writes
from voxelith.ops import blocks, joining, slicing, views
from voxelith.ops.pad import Pad
from voxelith.ops.sizes import Arange, ShapeOf

_END = int(np.iinfo(np.int64).max)

writes(views.Constant)(lambda emit, op: emit.constant(*op.reference(), op.dtype))
writes(views.Expect)(lambda emit, op, x, *_: x)
writes(views.Broadcast)(lambda emit, op, x: emit("Expand", x, emit.vector(op.shape)))
writes(views.ExpandDims)(lambda emit, op, x: emit("Unsqueeze", x, emit.constant(op.axes)) if op.axes else x)
writes(views.Squeeze)(
    lambda emit, op, x: x if op.axes == () else emit("Squeeze", x, op.axes and emit.constant(op.axes))
)
writes(joining.Concat)(lambda emit, op, *inputs: emit("Concat", *map(emit.cast, inputs), axis=op.axis))
writes(ShapeOf)(lambda emit, op, x: emit("Shape", x))


@writes(Arange)
def _arange(emit: NodeEmitter, op: Arange) -> OnnxTensor:
    return emit("Range", emit.constant(0), emit("Squeeze", emit.vector([op.count])), emit.constant(1))


@writes(views.Reshape)
def _reshape(emit: NodeEmitter, op: views.Reshape, x: OnnxTensor) -> OnnxTensor:
    if 0 not in op.shape:  # To ONNX, 0 keeps a size.
        return emit("Reshape", x, emit.vector([size or 0 for size in op.shape]))
    sizes = [emit.size(x, axis) if size is None else size for axis, size in enumerate(op.shape)]
    return emit("Reshape", x, emit.vector(sizes), allowzero=1)


@writes(views.Transpose)
def _transpose(emit: NodeEmitter, op: views.Transpose, x: OnnxTensor) -> OnnxTensor:
    return emit("Transpose", x) if op.axes is None else emit.transposed(x, op.order(x.rank))


class _AxisSlice(NamedTuple):
    """The slice of one axis. The fields are in the order of the inputs of ONNX's Slice."""

    start: Any
    stop: Any
    axis: int
    step: int


def _emit_slice(emit: NodeEmitter, x: OnnxTensor, slices: list[_AxisSlice]) -> OnnxTensor:
    return emit("Slice", x, *map(emit.vector, zip(*slices, strict=True))) if slices else x


@writes(slicing.Slice)
def _slice(emit: NodeEmitter, op: slicing.Slice, x: OnnxTensor) -> OnnxTensor:
    def bound(at: Any, default: int) -> Any:
        return default if at is None else max(-_END, min(at, _END)) if isinstance(at, int) else at

    ends = ((0, _END) if cut.step > 0 else (_END, -_END) for cut in op.cuts)
    slices = [
        _AxisSlice(bound(cut.start, first), bound(cut.stop, end), cut.axis, bound(cut.step, 1))
        for cut, (first, end) in zip(op.cuts, ends, strict=True)
    ]
    return _emit_slice(emit, x, slices)


@writes(slicing.SliceLike)
def _slice_like(emit: NodeEmitter, op: slicing.SliceLike, x: OnnxTensor, like: OnnxTensor) -> OnnxTensor:
    axes = range(x.rank) if op.axes is None else [axis % x.rank for axis in op.axes]
    return _emit_slice(emit, x, [_AxisSlice(0, emit.size(like, axis), axis, 1) for axis in axes])


@writes(joining.Gather)
def _gather(emit: NodeEmitter, op: joining.Gather, x: OnnxTensor) -> OnnxTensor:
    if all(isinstance(index, int) for index in op.indices):
        return emit("Gather", x, emit.constant(np.reshape(op.indices, op.shape)), axis=op.axis)
    return emit("Gather", x, emit("Reshape", emit.vector(op.indices), emit.constant(op.shape)), axis=op.axis)


@writes(joining.Split)
def _split(emit: NodeEmitter, op: joining.Split, x: OnnxTensor) -> list[OnnxTensor]:
    if isinstance(op.parts, int):
        return emit.add_node("Split", [x], op.parts, axis=op.axis, num_outputs=op.parts)
    return emit.add_node("Split", [x, emit.vector(op.parts)], len(op.parts), axis=op.axis)


@writes(joining.Tile)
def _tile(emit: NodeEmitter, op: joining.Tile, x: OnnxTensor) -> OnnxTensor:
    added = len(op.counts) - x.rank
    x = emit("Unsqueeze", x, emit.constant(range(added))) if added > 0 else x
    return emit("Tile", x, emit.vector((1,) * -added + op.counts))


@writes(joining.Repeat)
def _repeat(emit: NodeEmitter, op: joining.Repeat, x: OnnxTensor) -> OnnxTensor:
    rank = 1 if op.axis is None else x.rank
    x, axis = (emit("Reshape", x, emit.constant([-1])), 0) if op.axis is None else (x, op.axis % rank)
    factors = [op.repeats if index == axis else 1 for index in range(rank)]
    copies = emit("Tile", emit("Unsqueeze", x, emit.constant([axis + 1])), emit.constant([1, *factors]))
    return emit("Reshape", copies, emit("Mul", emit("Shape", x), emit.constant(factors)), allowzero=1)


@writes(Pad)
def pad(emit: NodeEmitter, op: Pad, x: OnnxTensor) -> OnnxTensor:
    if op.mode == "symmetric":
        raise NotStandard
    if not x.rank:
        return x
    for size, pads in zip(x.shape or (), op.all_pads(x.rank), strict=True):
        if op.mode == "reflect" and all(isinstance(n, int) for n in (size, *pads)) and max(pads) >= (size or 1) > 0:  # type: ignore[operator]
            raise NotStandard  # ONNX Runtime reflects only once.
    befores, afters = zip(*op.all_pads(x.rank), strict=True)
    value = emit.constant(op.value.value, np.dtype(x.type.dtype)) if op.mode == "constant" else None
    return emit("Pad", x, emit.vector([*befores, *afters]), value, mode=op.mode)


@writes(blocks.DepthToSpace, blocks.SpaceToDepth)
def _blocks(emit: NodeEmitter, op: blocks.DepthToSpace | blocks.SpaceToDepth, x: OnnxTensor) -> OnnxTensor:
    if x.rank == 4 and isinstance(op, blocks.DepthToSpace):
        return emit("DepthToSpace", x, blocksize=op.block, mode="DCR" if op.blocks_first else "CRD")
    if x.rank == 4 and op.blocks_first:
        return emit("SpaceToDepth", x, blocksize=op.block)
    raise NotStandard

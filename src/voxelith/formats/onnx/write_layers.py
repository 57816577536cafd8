"""Writers for convolution, pooling, norms and the other layers.

An op that has the channels last is put between two transposes before it gets here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from voxelith.arguments import listed
from voxelith.formats.onnx import domain
from voxelith.formats.onnx.emitter import NodeEmitter, NotStandard, OnnxTensor, writes
from voxelith.formats.onnx.node import as_written
from voxelith.formats.onnx.write_moving import pad
from voxelith.ops import conv, linear, matmul, norm, pool, roi
from voxelith.ops.attention import Attention
from voxelith.ops.columns import Fold
from voxelith.ops.dropout import Dropout
from voxelith.ops.grid_sample import GridSample
from voxelith.ops.pad import Pad
from voxelith.ops.resize import Resize
from voxelith.ops.views import inverse
from voxelith.ops.window import Window, along
from voxelith.shapes.dtypes import FLOAT32, INT64, is_float, is_half

writes(matmul.MatMul)(lambda emit, _, *inputs: emit("MatMul", *map(emit.cast, inputs)))


@writes(linear.Linear)
def _linear(emit: NodeEmitter, _: linear.Linear, *inputs: OnnxTensor) -> OnnxTensor:
    x, weight, *bias = map(emit.cast, inputs)
    if len(x.shape or ()) == 2:
        return emit("Gemm", x, weight, *bias, transB=1)
    y = emit("MatMul", x, emit.transposed(weight, (1, 0)))
    return emit("Add", y, *bias) if bias else y


@writes(Attention)
def _attention(emit: NodeEmitter, op: Attention, *inputs: OnnxTensor) -> OnnxTensor:
    """Write attention without a mask as two products. The standard's own operator is newer than the saved opset.

    Those products would round the scores of 16-bit floats.
    """
    query, key, value, *masks = inputs
    features = (query.shape or [None])[-1]
    if masks or op.is_causal or is_half(emit.dtype) or not isinstance(features, int):
        raise NotStandard
    keys = emit.transposed(emit.cast(key), [*range(key.rank - 2), key.rank - 1, key.rank - 2])
    scores = emit("MatMul", emit("Mul", emit.cast(query), emit.constant(op.factor(features), emit.dtype)), keys)
    return emit("MatMul", emit("Softmax", scores, axis=-1), emit.cast(value))


def _per_axis(argument: Any, x: OnnxTensor) -> list[Any]:
    return [along(argument, index) for index in range(x.rank - 2)]


def _pads(window: Window, sizes: Sequence[Any], kernel: Sequence[Any]) -> list[tuple[int, int]] | None:
    """Return the (before, after) padding of each axis, or None if it depends on a size that is not known."""
    if isinstance(window.padding, str):
        sizes = [1 if along(window.stride, index) == 1 else size for index, size in enumerate(sizes)]
        if not all(isinstance(size, int) for size in (*sizes, *kernel)):
            return None
    return window.pads(sizes, kernel)


def _window(window: Window, sizes: Sequence[Any], kernel: Sequence[Any]) -> dict[str, Any]:
    """Return a window's attributes. Pads are spelled out where they can be, since runtimes disagree on auto_pad."""
    axes = [window.axis(index) for index in range(len(kernel))]
    attributes = {"strides": [axis.stride for axis in axes], "dilations": [axis.dilation for axis in axes]}
    if (pads := _pads(window, sizes, kernel)) is not None:
        return attributes | {"pads": [pair[side] for side in (0, 1) for pair in pads]}
    if window.padding == "same_end":
        raise NotStandard
    return attributes | {"auto_pad": "SAME_UPPER" if window.padding == "same" else "SAME_LOWER"}


@writes(conv.Conv, conv.ConvTranspose)
def _conv(emit: NodeEmitter, op: conv.Conv | conv.ConvTranspose, *inputs: OnnxTensor) -> OnnxTensor:
    x, weight, *bias = map(emit.cast, inputs)
    kernel, sizes, window = _spatial_shape(weight), _spatial_shape(x), op.window
    attributes: dict[str, Any] = {"group": op.groups, "hints": [domain.DIRECT] * (op.algorithm == "direct")}
    attributes["kernel_shape"] = kernel if all(isinstance(size, int) for size in kernel) else None
    if isinstance(op, conv.ConvTranspose):
        if op.output_size or isinstance(window.padding, str):
            window, extra = _explicit_padding(op, sizes, kernel)
        else:
            extra = _per_axis(op.output_padding, x)
        if any(added >= along(window.stride, index) for index, added in enumerate(extra)):
            raise NotStandard  # ONNX Runtime refuses it.
        return emit(
            "ConvTranspose", x, weight, *bias, output_padding=extra, **_window(window, sizes, kernel), **attributes
        )
    if op.padding_mode != "constant":
        if (pads := _pads(window, sizes, kernel)) is None:
            raise NotStandard
        x, window = pad(emit, Pad(tuple(pads), op.padding_mode), x), Window(window.stride, window.dilation)
    return emit("Conv", x, weight, *bias, **_window(window, sizes, kernel), **attributes)


def _spatial_shape(x: OnnxTensor) -> list[Any]:
    return list((x.shape or ())[2 : x.rank])


def _explicit_padding(op: conv.ConvTranspose, sizes: Sequence[Any], kernel: Sequence[Any]) -> tuple[Window, list[int]]:
    """Return a window with numeric padding, and the output padding, that together give the same result.

    Unless the op has an output size, they do so at any input size.
    """
    sizes = sizes if op.output_size else [1] * len(kernel)
    if not all(isinstance(size, int) for size in (*sizes, *kernel)):
        raise NotStandard
    outputs = op.output_size or [along(op.window.stride, index) for index in range(len(kernel))]
    window = Window(op.window.stride, op.window.dilation, tuple(op.window.pads(outputs, kernel)))
    return window, [n - window.axis(i).transposed_size(sizes[i], kernel[i]) for i, n in enumerate(outputs)]


@writes(Fold)
def _fold(emit: NodeEmitter, op: Fold, x: OnnxTensor) -> OnnxTensor:
    kernel = [along(op.kernel, index) for index in range(len(op.size))]
    if len(kernel) < 2:
        raise NotStandard
    return emit(
        "Col2Im", emit.cast(x), emit.constant(op.size), emit.constant(kernel), **_window(op.window, op.size, kernel)
    )


@writes(pool.MaxPool, pool.AvgPool, pool.LpPool, pool.SumPool)
def _pool(emit: NodeEmitter, op: Any, x: OnnxTensor) -> OnnxTensor:
    attributes: dict[str, Any] = {}
    match op:
        case pool.MaxPool(indices=False) if is_float(emit.dtype) or emit.dtype.name in ("int8", "uint8"):
            name = "MaxPool"
        case pool.AvgPool():
            name = "AveragePool"
        case pool.LpPool() if op.p % (2 if op.signed else 1) == 0:
            name, attributes = "LpPool", {"p": int(op.p)}
        case pool.SumPool(cells=pool.Adaptive()):
            return emit("ReduceSum", emit.cast(x), emit.constant(range(2, x.rank)))
        case _:
            raise NotStandard
    if isinstance(op.cells, pool.Adaptive):
        if set(listed(op.cells.size)) != {1} or not is_float(emit.dtype):
            raise NotStandard
        return emit(f"Global{name}", emit.cast(x), **attributes)
    window, kernel, rounding = op.cells.window, _per_axis(op.cells.kernel, x), op.cells.rounding
    rounding = "floor" if isinstance(window.padding, str) else rounding
    if any(window.axis(i, rounding).overhang(n) > window.axis(i, "ceil").overhang(n) for i, n in enumerate(kernel)):
        raise NotStandard
    if isinstance(op, pool.AvgPool):
        attributes["count_include_pad"] = int(op.counts_padding)
    attributes |= _window(window, _spatial_shape(x), kernel) | {"ceil_mode": int(rounding != "floor")}
    return emit(name, emit.cast(x), kernel_shape=kernel, **attributes)


def _affine(
    emit: NodeEmitter, op: norm.Norm, inputs: Sequence[OnnxTensor], x: OnnxTensor, axes: Sequence[int]
) -> list[OnnxTensor]:
    """Return the scale and bias that ONNX demands, with ones or zeros along x's `axes` for a missing one."""

    def filled(number: int) -> OnnxTensor:
        return emit("Expand", emit.constant(number, emit.dtype), emit.vector([emit.size(x, axis) for axis in axes]))

    return [emit.cast(given) if given else filled(n) for given, n in zip(op.affine(inputs), (1, 0), strict=True)]


@writes(norm.BatchNorm)
def _batch_norm(emit: NodeEmitter, op: norm.BatchNorm, *inputs: OnnxTensor) -> Sequence[OnnxTensor]:
    rank = 2 if inputs[0].shape is None and op.axis == 1 else inputs[0].rank
    if not op.tracks or (op.training and op.unbiased) or rank < 2:
        raise NotStandard
    order = [axis for axis in range(rank) if axis != op.axis % rank]
    order.insert(1, op.axis % rank)
    x = emit.transposed(emit.cast(inputs[0]), order)
    running = [emit.cast(old, new.type.dtype) for old, new in zip(inputs[-2:], [*emit.results[1:], x, x], strict=False)]
    y, *moved = emit.add_node(
        "BatchNormalization",
        [x, *_affine(emit, op, inputs, x, [1]), *running],
        len(emit.results),
        hints=[domain.FOLLOWS_MODE] * (op.training is None) + [domain.UNBIASED] * op.unbiased,
        epsilon=op.eps,
        momentum=1.0 - op.rate,
        training_mode=int(bool(op.training)),
    )
    return emit.transposed(y, inverse(order)), *moved


@writes(norm.GroupNorm, norm.InstanceNorm)
def _group_norm(emit: NodeEmitter, op: norm.GroupNorm, *inputs: OnnxTensor) -> OnnxTensor:
    if op.per_group and inputs[1:]:
        x, groups = inputs[0], emit.constant([op.groups])
        width = emit("Concat", emit.constant([1]), emit("Div", emit.size(x, 1), groups), axis=0)
        columns = (emit("Unsqueeze", emit.cast(given), emit.constant([1])) for given in inputs[1:])
        flat = [emit("Reshape", emit("Expand", column, width), emit.constant([-1])) for column in columns]
        inputs = (x, *(OnnxTensor(given.name, emit.results[0].type) for given in flat))
    operands = emit.cast(inputs[0]), *_affine(emit, op, inputs, inputs[0], [1])
    name = "GroupNormalization" if op.groups else "InstanceNormalization"
    return emit(name, *operands, epsilon=op.eps, num_groups=op.groups)


@writes(norm.LayerNorm)
def _layer_norm(emit: NodeEmitter, op: norm.LayerNorm, *inputs: OnnxTensor) -> OnnxTensor:
    x, count, order = emit.cast(inputs[0]), len(op.axes), []
    if sorted(op.axes) != list(range(-count, 0)):
        axes = {axis % x.rank for axis in op.axes}
        order = sorted(range(x.rank), key=axes.__contains__)
    x = emit.transposed(x, order)
    y = emit("LayerNormalization", x, *_affine(emit, op, inputs, x, range(-count, 0)), axis=-count, epsilon=op.eps)
    return emit.transposed(y, inverse(order))


@writes(Dropout)
def _dropout(emit: NodeEmitter, op: Dropout, x: OnnxTensor) -> OnnxTensor:
    if op.training or op.seed is not None:
        raise NotStandard
    return emit(
        "Dropout", emit.cast(x), emit.constant(op.p, FLOAT32), hints=[domain.FOLLOWS_MODE] * (op.training is None)
    )


@writes(Resize)
def _resize(emit: NodeEmitter, op: Resize, x: OnnxTensor) -> OnnxTensor:
    coordinates, rounding = op.coordinates, op.rounding
    if (coordinates, rounding) == ("tf_half_pixel_for_nn", "floor"):  # ONNX dropped the name.
        coordinates, rounding = "half_pixel", "round_prefer_ceil"
    scales = _per_axis(op.scale, x)
    if coordinates == "tf_half_pixel_for_nn" or any(isinstance(n, float) and as_written(n) != n for n in scales):
        raise NotStandard
    if op.scale is None:
        target = [None, emit.vector([emit("Shape", x, end=2), *_per_axis(op.size, x)])]
    else:
        target = [emit.vector([1, 1, *scales], FLOAT32)]
    modes: dict[str, Any] = {"mode": "nearest", "nearest_mode": rounding} if rounding else {"mode": "linear"}
    if op.cubic is not None:
        if x.rank != 4 or as_written(op.cubic) != op.cubic:
            raise NotStandard  # ONNX Runtime resizes only images cubically.
        modes = {"mode": "cubic", "cubic_coeff_a": op.cubic, "exclude_outside": int(op.excludes_outside)}
    return emit("Resize", emit.cast(x), None, *target, coordinate_transformation_mode=coordinates, **modes)


@writes(GridSample)
def _grid_sample(emit: NodeEmitter, op: GridSample, x: OnnxTensor, grid: OnnxTensor) -> OnnxTensor:
    grid = grid if is_float(np.dtype(grid.type.dtype)) else emit.cast(grid, FLOAT32)
    options: dict[str, Any] = {"padding_mode": op.padding_mode, "align_corners": int(op.align_corners)}
    return emit("GridSample", emit.cast(x), grid, mode=op.mode.removeprefix("bi"), **options)


@writes(roi.RoiPool, roi.RoiAlign)
def _roi(emit: NodeEmitter, op: roi.Roi, x: OnnxTensor, boxes: OnnxTensor) -> OnnxTensor:
    # ONNX's boxes have the data's dtype, and which way a corner rounds depends on that.
    if x.rank != 4 or not x.type.dtype == boxes.type.dtype == FLOAT32:
        raise NotStandard
    attributes = {"spatial_scale": op.scale, "hints": [domain.SKIPS_BAD_BATCH] * op.skips_bad_batch}
    if not isinstance(op, roi.RoiAlign):
        return emit("MaxRoiPool", x, boxes, pooled_shape=op.bins(2), **attributes)
    if op.mode == "max" or op.position_sensitive:
        raise NotStandard
    batch, corners = (emit("Gather", boxes, emit.constant(columns), axis=1) for columns in (0, [1, 2, 3, 4]))
    attributes |= dict(zip(("output_height", "output_width"), op.bins(2), strict=True))
    attributes["coordinate_transformation_mode"] = "half_pixel" if op.aligned else "output_half_pixel"
    mode = "avg" if op.mode == "avg" else "max"
    return emit("RoiAlign", x, corners, emit.cast(batch, INT64), mode=mode, sampling_ratio=op.samples, **attributes)

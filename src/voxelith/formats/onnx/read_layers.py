"""Converters for matrix products, attention, softmax, dropout, regions of interest, resizing and sampling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from voxelith.arguments import finite_number, one_of
from voxelith.errors import ModelError
from voxelith.formats.einsum import einsum
from voxelith.formats.onnx.domain import FOLLOWS_MODE, SKIPS_BAD_BATCH
from voxelith.formats.onnx.node import OnnxNode, as_written, reads, rounding_once
from voxelith.formats.onnx.read_elementwise import is_integer, widen_integers
from voxelith.formats.values import as_sizes, counting, fixed, joint_softmax, rank, shape_of, with_dtype
from voxelith.functional import attention, convolution, elementwise, moving, norms, pooling
from voxelith.functional.values import build
from voxelith.ops.axis_maps import COORDINATES, ROUNDINGS
from voxelith.ops.classes import Softmax
from voxelith.ops.grid_sample import MODES
from voxelith.ops.resize import Resize
from voxelith.ops.sizes import Slot, is_shape_of
from voxelith.ops.views import Broadcast, Expect
from voxelith.ops.window import channel_order
from voxelith.shapes.dtypes import FLOAT32, FLOAT64

reads("MatMul")(lambda node: with_dtype(convolution.matmul(*map(widen_integers, node.inputs)), node.x.dtype))
reads("Einsum")(lambda node: with_dtype(einsum(node["equation"], list(map(widen_integers, node.inputs))), node.x.dtype))


@reads("Gemm")
def _gemm(node: OnnxNode) -> Any:
    filters = (node.inputs[1].shape or (None,))[0 if node["transB"] else -1]
    c = node.inputs[2] if node["beta"] else None
    if node["alpha"] == 1 and (c is None or (node["beta"] == 1 and c.shape == (filters,) != (None,))):
        return with_dtype(convolution.linear(*_gemm_factors(node), c), node.x.dtype)
    return _scaled_gemm(node)


@rounding_once
def _scaled_gemm(node: OnnxNode) -> Any:
    y, c = convolution.linear(*_gemm_factors(node)) * node["alpha"], node.inputs[2]
    return with_dtype(y + c * node["beta"] if c is not None and node["beta"] else y, node.x.dtype)


def _gemm_factors(node: OnnxNode) -> tuple[Any, Any]:
    """Return the first two inputs as `linear` takes them."""
    a, b = widen_integers(node.x), widen_integers(node.inputs[1])
    a = moving.transpose(a, -1, -2) if node["transA"] and len(a.shape or ()) != 1 else a
    return a, b if node["transB"] else moving.transpose(b, (1, 0))


@reads("Attention")
def _attention(node: OnnxNode) -> Any:
    q, k, v, mask, *cache = node.inputs
    if node.wanted > 1 or any(x is not None for x in cache):
        raise ModelError("Voxelith supports it only without a cache of keys and values, and with one output.")
    if node.opset >= 24 and mask is not None and (mask.shape or ())[-1:] == (1,) != (k.shape or ())[-2:-1]:
        raise ModelError("Voxelith does not pad a mask that is shorter than the keys.")
    node.ignore("softmax_precision", "qk_matmul_output_mode")
    heads = node["q_num_heads"], node["kv_num_heads"], node["kv_num_heads"]
    if is_packed := rank(q) == 3:  # The heads are inside the last axis.
        if None in heads:
            raise ModelError("with inputs of three axes, it needs q_num_heads and kv_num_heads.")
        q, k, v = (
            moving.transpose(moving.reshape(x, (None, None, n, -1)), 1, 2)
            for x, n in zip((q, k, v), heads, strict=True)
        )
    own, shared = ((x.shape or (None, None))[1] for x in (q, k))
    if isinstance(own, int) and isinstance(shared, int) and own > shared > 1:  # Several heads share keys and values.
        k, v = (moving.repeat(x, own // shared, 1) for x in (k, v))
    y = attention.scaled_dot_product_attention(q, k, v, mask, is_causal=bool(node["is_causal"]), scale=node["scale"])
    return with_dtype(moving.reshape(moving.transpose(y, 1, 2), (None, None, -1)) if is_packed else y, node.x.dtype)


@reads("Softmax", "LogSoftmax")
def _softmax(node: OnnxNode) -> Any:
    log = node.op_type == "LogSoftmax"
    return build(Softmax(node["axis"], log), x=node.x) if node.opset >= 13 else joint_softmax(node.x, node["axis"], log)


@reads("Dropout")
def _dropout(node: OnnxNode) -> Any:
    node.ignore("seed")
    ratio = node["ratio"] if node.opset < 12 else node.array(1)
    p = 0.5 if ratio is None else as_written(float(ratio))
    if node.array(2) and p and node.wanted > 1:
        raise ModelError("Voxelith gives no mask in training mode.")
    training = True if node.array(2) else None if FOLLOWS_MODE in node.hints else False
    y = node.x if training is False else norms.dropout(node.x, p, training)
    return y if node.wanted == 1 else (y, build(Broadcast(tuple(as_sizes(shape_of(y)))), x=fixed(np.array(True))))


def _bad_batch(node: OnnxNode) -> str:
    return "zeros" if SKIPS_BAD_BATCH in node.hints else "error"


@reads("MaxRoiPool")
def _roi_pool(node: OnnxNode) -> Any:
    options: Any = {"spatial_scale": node.number("spatial_scale"), "bad_batch": _bad_batch(node)}
    return pooling.roi_pool(node.x, node.inputs[1], node["pooled_shape"], **options)


@reads("RoiAlign")
def _roi_align(node: OnnxNode) -> Any:
    x, corners, batch = node.inputs
    shifts = ("half_pixel", "output_half_pixel")
    shift = one_of("RoiAlign", "its coordinates", node.get("coordinate_transformation_mode", shifts[1]), shifts)
    dtype = "float64" if corners.dtype == np.float64 else "float32"  # A half cannot hold every batch index.
    return pooling.roi_align(
        x,
        moving.concat([elementwise.cast(batch[:, None], dtype), corners], 1),
        (node["output_height"], node["output_width"]),
        spatial_scale=node.number("spatial_scale"),
        sampling_ratio=node["sampling_ratio"],
        aligned=shift == "half_pixel",
        mode={"avg": "avg", "max": "max_corner"}[one_of("RoiAlign", "mode", node["mode"], ("avg", "max"))],
        bad_batch=_bad_batch(node),
    )


def _interpolation_mode(node: OnnxNode, modes: Sequence[str]) -> str:
    if (mode := one_of(node.op_type, "mode", node["mode"], modes)) != "nearest" and is_integer(node.x):
        raise ModelError("Voxelith interpolates floats only.")
    return mode


@reads("GridSample")
def _grid_sample(node: OnnxNode) -> Any:
    # Opset 20 renamed the modes.
    mode = _interpolation_mode(node, (*MODES, "linear", "cubic"))
    mode = mode if mode in MODES else f"bi{mode}"
    return pooling.grid_sample(node.x, node.inputs[1], mode, node["padding_mode"], bool(node["align_corners"]))


@reads("AffineGrid")
def _affine_grid(node: OnnxNode) -> Any:
    """Apply each matrix to the cells' coordinates. The grid is built one coordinate after another, and transposed."""
    (theta, sizes), axes = node.inputs, len(node.sizes(1)) - 2
    if axes not in (2, 3) or is_integer(theta):
        raise ModelError("it needs matrices of floats, and 4 or 5 sizes.")
    dtype = FLOAT64 if theta.dtype == FLOAT64 else FLOAT32
    matrices = with_dtype(build(Expect((None, axes, axes + 1)), x=theta), dtype)
    columns = moving.expand_dims(matrices, range(2, 2 + axes))
    grid = columns[..., axes]
    for axis in range(axes):
        size = sizes[2 + axis]
        span = elementwise.maximum(size - 1, 1) if node["align_corners"] else size
        coordinates = elementwise.cast(counting(size) * 2 + 1 - size, dtype) / elementwise.cast(span, dtype)
        grid = grid + columns[..., axes - 1 - axis] * coordinates[:, *[None] * (axes - 1 - axis)]
    return moving.transpose(with_dtype(grid, theta.dtype), (0, *range(2, 2 + axes), 1))


@reads("Resize")
def _resize(node: OnnxNode) -> Any:
    if node.opset < 11:
        raise ModelError("Voxelith supports it from opset 11 on.")
    x, mode = node.x, _interpolation_mode(node, ("nearest", "linear", "cubic"))
    node.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")  # They have no effect in some modes.
    coordinates = one_of("Resize", "its coordinates", node["coordinate_transformation_mode"], COORDINATES)
    rounding = one_of("Resize", "nearest_mode", node["nearest_mode"], ROUNDINGS)
    by_size = node.inputs[3] is not None and node.inputs[3].shape != (0,)
    targets = _resize_targets(node, by_size)
    added: tuple[int, ...]
    # Voxelith's resize leaves a batch and a channel axis alone. An array of up to three axes can be given both.
    if channels := [
        axis for axis in (1, rank(x) - 1) if rank(x) >= 3 and not any(targets[a].changes for a in (0, axis))
    ]:
        axis = min(channels, key=lambda axis: targets[axis].changes is None)
        spatial, added = channel_order(rank(x), channels_last=axis != 1)[2:], ()
    elif rank(x) <= 3:
        axis, spatial, added = 1, tuple(range(rank(x))), (0, 1)
    else:
        raise ModelError("Voxelith resizes up to three axes, beside a batch and the channels.")
    values: Any = tuple(targets[a].value for a in spatial)
    op = Resize(
        values if by_size else None, None if by_size else values, coordinates, rounding if mode == "nearest" else None
    )
    if mode == "cubic":
        coefficient = finite_number("Resize", "cubic_coeff_a", node.number("cubic_coeff_a"), -3, 0)
        op = replace(op, cubic=coefficient, excludes_outside=bool(node["exclude_outside"]))
    y = build(replace(op, channels_last=axis != 1), x=moving.expand_dims(x, added) if added else x)
    y = moving.squeeze(y, added) if added else y
    if unverified := {a: targets[a].value for a in range(rank(x)) if a not in spatial and targets[a].changes is None}:
        if not by_size:
            raise ModelError("Voxelith needs to know that the scales of its batch and channels are 1.")
        y = build(Expect(tuple(map(unverified.get, range(rank(x))))), x=y)
    return y


class _ResizeTarget(NamedTuple):
    """What a Resize node asks of one axis."""

    value: Any  # a size or a scale
    changes: bool | None  # whether the axis changes its size, or None while that is not known


def _resize_targets(node: OnnxNode, by_size: bool) -> list[_ResizeTarget]:
    x, given = node.x, node.sizes(2 + by_size) or []
    axes = [range(rank(x))[axis] for axis in node["axes"] or range(rank(x))]
    if len(given) != len(axes):
        raise ModelError(f"it has {len(given)} sizes or scales, for {len(axes)} axes.")
    if not by_size:
        scales = dict(zip(axes, (n if isinstance(n, Slot) else as_written(n) for n in given), strict=True))
        return [_ResizeTarget(n := scales.get(a, 1.0), None if isinstance(n, Slot) else n != 1) for a in range(rank(x))]
    targets = [_ResizeTarget(size, False) for size in as_sizes(shape_of(x))]
    for axis, size, same in zip(axes, given, is_shape_of(node.inputs[3]._value, x._value, axes), strict=True):
        declared = node.declared_shape(x)[axis]  # type: ignore[index]
        if same is None and isinstance(size, int) and isinstance(declared, int):  # A fixed batch does not stay fixed.
            same = size == declared
        targets[axis] = _ResizeTarget(size, None if same is None else not same)
    return targets

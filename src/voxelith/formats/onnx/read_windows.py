"""Converters for convolution and pooling."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from voxelith.arguments import one_of, whole_numbers
from voxelith.errors import ModelError
from voxelith.formats.onnx.domain import DIRECT
from voxelith.formats.onnx.node import OnnxNode, reads
from voxelith.formats.onnx.tensors import as_value
from voxelith.formats.values import MOST_FOLDED, shape_of
from voxelith.functional import convolution, pooling, reductions
from voxelith.functional.values import build
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.window import Window, along

_PADDINGS = {"NOTSET": None, "VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}

reads("GlobalAveragePool")(lambda node: pooling.global_avg_pool(node.x))
reads("GlobalMaxPool")(lambda node: pooling.global_max_pool(node.x))
reads("GlobalLpPool")(lambda node: pooling.global_lp_pool(node.x, node["p"]))
reads("LpPool")(lambda node: pooling.lp_pool(node.x, node["p"], **_pool_options(node)))


def as_pairs(pads: list[Any]) -> list[tuple[Any, Any]]:
    """Return a (before, after) pair for each axis. ONNX lists every beginning, and then every end."""
    if len(pads) % 2:
        raise ModelError(f"it needs two pads for each axis, and has {len(pads)}.")
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _window(node: OnnxNode) -> dict[str, Any]:
    named = _PADDINGS[one_of(node.op_type, "auto_pad", node.get("auto_pad", "NOTSET"), _PADDINGS)]
    pairs = as_pairs(node["pads"] or [])
    return {"stride": node["strides"] or 1, "padding": named or pairs or 0, "dilation": node["dilations"] or 1}


def _pool_options(node: OnnxNode) -> dict[str, Any]:
    ceil_mode = bool(node["ceil_mode"]) and node["auto_pad"] != "VALID"
    return _window(node) | {"kernel_size": node["kernel_shape"], "ceil_mode": ceil_mode}


def _conv_options(node: OnnxNode) -> dict[str, Any]:
    algorithm = "direct" if DIRECT in node.hints else "auto"
    return _window(node) | {"groups": node["group"], "layout": "channels_first", "algorithm": algorithm}


def _convolve(node: OnnxNode, op: Conv | ConvTranspose) -> Any:
    x, weight, bias = node.inputs
    kernel = whole_numbers(op.name, "kernel_shape", node["kernel_shape"], 1) if node["kernel_shape"] else None
    says_more = weight.shape is None or weight.shape[2:] != kernel
    return build(replace(op, kernel=kernel) if says_more else op, x=x, weight=weight, bias=bias)


reads("Conv")(lambda node: _convolve(node, Conv.parse(**_conv_options(node))))


@reads("ConvTranspose")
def _conv_transpose(node: OnnxNode) -> Any:
    op = ConvTranspose.parse(**_conv_options(node), output_padding=node["output_padding"] or 0, output_size=None)
    wanted, is_upper = node["output_shape"], op.window.padding == "same"
    if not wanted and not isinstance(op.window.padding, str):
        return _convolve(node, op)
    # The padding is whatever gives the wanted size, or size × stride. A shortfall is added at the end.
    kernel: Any = node["kernel_shape"] or (node.inputs[1].shape or (0, 0, None))[2:]
    sizes: Any = (node.x.shape or (0, 0, None))[2:] if wanted else [1] * len(kernel)
    if not all(isinstance(size, int) for size in (*kernel, *sizes)):
        raise ModelError("its padding depends on sizes that the model leaves open.")
    pads, extra = [], []
    for index, size in enumerate(sizes):
        axis, added = Window(op.window.stride, op.window.dilation).axis(index), along(op.output_padding, index)
        total = (
            axis.transposed_size(size, kernel[index]) + added - (wanted[index - len(sizes)] if wanted else axis.stride)
        )
        before = max(total // 2 if is_upper else total - total // 2, 0)
        pads.append((before, max(total - before, 0)))
        extra.append(added - min(total, 0))
    return _convolve(node, replace(op, window=replace(op.window, padding=tuple(pads)), output_padding=tuple(extra)))


@reads("AveragePool")
def _average_pool(node: OnnxNode) -> Any:
    return pooling.avg_pool(node.x, count_include_pad=bool(node["count_include_pad"]), **_pool_options(node))


@reads("MaxPool")
def _max_pool(node: OnnxNode) -> Any:
    if node.wanted == 1:
        node.ignore("storage_order")
        return pooling.max_pool(node.x, **_pool_options(node))
    y, indices = pooling.max_pool(node.x, return_indices=True, **_pool_options(node))
    # ONNX counts through the batch and the channels too.
    if not all(isinstance(size, int) for size in y.shape[:2]) or math.prod(y.shape[:2]) > MOST_FOLDED:
        raise ModelError("Voxelith gives its indices only where the model fixes the batch and the channels.")
    planes = np.arange(math.prod(y.shape[:2])).reshape(*y.shape[:2], *[1] * len(y.shape[2:]))
    return y, indices + as_value(planes, None) * reductions.prod(shape_of(node.x)[2:])


@reads("Col2Im")
def _fold(node: OnnxNode) -> Any:
    return convolution.fold(node.x, node.array(1), node.array(2), **_window(node))  # type: ignore[arg-type]

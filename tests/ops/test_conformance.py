"""Results and gradients recorded from MXNet and Paddle, with each system's attributes put in Voxelith's terms."""

import json
from pathlib import Path

import numpy as np
import pytest

import voxelith as vx

FOLDER = Path(__file__).parents[1] / "conformance"
CASES = json.loads((FOLDER / "ops.json").read_text())


def layout(name):
    return "channels_last" if name and name.endswith("C") else "channels_first"


def mx_window(a):
    return {"stride": a.get("stride", 1), "dilation": a.get("dilate", 1), "padding": a.get("pad", 0)}


def deconvolution(a, x, w, *bias):
    options = mx_window(a) | {"output_padding": a.get("adj", 0)}
    if "target_shape" in a:
        full = vx.conv_transpose_output_size(x.shape[2:], a["kernel"], stride=options["stride"])
        surplus = np.subtract(full, a["target_shape"])
        options |= {"padding": [((t + 1) // 2, t // 2) for t in surplus], "output_padding": 0}
    return vx.conv_transpose(x, w, *bias, groups=a.get("num_group", 1), **options)


def pooling(a, x):
    kind, convention = a["pool_type"], a.get("pooling_convention")
    options = {"layout": layout(a.get("layout"))} | ({"absolute": False} if kind == "lp" else {})
    power = [a["p_value"]] if kind == "lp" else []
    if a.get("global_pool"):
        return getattr(vx, f"global_{kind}_pool")(x, *power, **options)
    options |= mx_window(a) | {"ceil_mode": "full" if convention == "full" else False}
    options |= {"padding": "same_end"} if convention == "same" else {}
    if kind == "avg":
        options["count_include_pad"] = a.get("count_include_pad", True) and convention != "same"
    return getattr(vx, f"{kind}_pool")(x, *power, a["kernel"], **options)


def roi_align(a, x, boxes):
    options = {"aligned": a.get("aligned", False), "position_sensitive": a.get("position_sensitive", False)}
    options |= {"spatial_scale": a["spatial_scale"], "sampling_ratio": a.get("sample_ratio", -1)}
    return vx.roi_align(x, boxes, a["pooled_size"], **options)


def batch_norm(a, x, gamma, beta, mean, variance):
    training = a["mode"] == "train" and not a.get("use_global_stats")
    options = {"momentum": a.get("momentum"), "eps": a.get("eps", 1e-3), "dim": a.get("axis", 1)}
    weight, relu = None if a.get("fix_gamma", True) else gamma, "ReLU" in a["op"]
    y = vx.batch_norm(x, mean, variance, weight, beta, training=training, convention="mxnet", relu=relu, **options)
    return (y, mean, variance) if a["mode"] == "train" and not training else y


def group_norm(a, x, gamma, beta):
    per_group = gamma.shape != x.shape[1:2]
    return vx.group_norm(x, a.get("num_groups", 1), gamma, beta, eps=a.get("eps", 1e-5), per_group=per_group)


def paddle_conv(a, x, w, *bias):
    options = {name: a[name] for name in ("stride", "dilation", "groups", "output_padding", "output_size") if name in a}
    padding, kernel, transposed = a.get("padding", 0), w.shape[2:], "transpose" in a["op"]
    if padding == "SAME" and transposed:  # what a forward convolution of the input would be padded by
        sizes, stride = np.array(x.shape[2:]), a.get("stride", 1)
        padding = [(t // 2, t - t // 2) for t in np.maximum((-(-sizes // stride) - 1) * stride + kernel - sizes, 0)]
    elif isinstance(padding, str):
        padding = padding.lower()
    elif np.size(padding) == 2 * len(kernel):
        padding = np.reshape(padding, (-1, 2))
    function = vx.conv_transpose if transposed else vx.conv
    return function(x, w, *bias, padding=padding, layout=layout(a.get("data_format")), **options)


def paddle_window(a):
    padding = a.get("paddings", 0)
    padding = np.reshape(padding, (2, 2)).T if np.size(padding) == 4 else padding
    return {"stride": a.get("strides", 1), "dilation": a.get("dilations", 1), "padding": padding}


OPERATORS = {
    "Convolution": lambda a, *inputs: vx.conv(*inputs, groups=a.get("num_group", 1), **mx_window(a)),
    "Deconvolution": deconvolution,
    "im2col": lambda a, x: vx.unfold(x, a["kernel"], **mx_window(a)),
    "col2im": lambda a, x: vx.fold(x, a["output_size"], a["kernel"], **mx_window(a)),
    "Pooling": pooling,
    "ROIPooling": lambda a, *inputs: vx.roi_pool(
        *inputs, a["pooled_size"], spatial_scale=a["spatial_scale"], bad_batch="zeros"
    ),
    "_contrib_ROIAlign": roi_align,
    "BatchNorm": batch_norm,
    "_contrib_BatchNormWithReLU": batch_norm,
    "GroupNorm": group_norm,
    "LayerNorm": lambda a, x, *affine: vx.layer_norm(x, None, *affine, eps=a.get("eps", 1e-5), dim=a.get("axis", -1)),
    "InstanceNorm": lambda a, *inputs: vx.instance_norm(*inputs, eps=a.get("eps", 1e-3)),
    "transpose": lambda a, x: vx.transpose(x, a.get("axes")),
    "expand_dims": lambda a, x: vx.expand_dims(x, a["axis"]),
    "repeat": lambda a, x: vx.repeat(x, a["repeats"], a.get("axis")),
    "depth_to_space": lambda a, x: vx.depth_to_space(x, a["block_size"], mode="DCR"),
    "space_to_depth": lambda a, x: vx.space_to_depth(x, a["block_size"], mode="DCR"),
    "slice_like": lambda a, x, like: vx.slice_like(x, like, a.get("axes")),
    **dict.fromkeys(["conv2d", "conv3d", "conv2d_transpose", "conv3d_transpose"], paddle_conv),
    "unfold": lambda a, x: vx.unfold(x, a["kernel_sizes"], **paddle_window(a)),
    "fold": lambda a, x: vx.fold(x, a["output_sizes"], a["kernel_sizes"], **paddle_window(a)),
}


def assert_close(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.abs(got - want).max() <= 1e-4 * max(1, np.abs(want).max())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    with np.load(FOLDER / "ops.npz") as stored:
        arrays = {name.split("/")[1]: stored[name] for name in stored if name.startswith(case["id"] + "/")}
    inputs = [arrays[f"in{index}"] for index in range(len(case["inputs"]))]

    def function(*operands):
        return OPERATORS[case["op"]](case["attrs"] | {"op": case["op"], "mode": case["mode"]}, *operands)

    traced, pullback = vx.vjp(function, *inputs)
    for results in (function(*inputs), traced):
        outputs = results if isinstance(results, tuple) else (results,)
        assert len(outputs) == len(case["outputs"])
        for index, y in enumerate(outputs):
            assert_close(y, arrays[f"out{index}"])
    if "dout0" in arrays:
        gradients = pullback(arrays["dout0"] if len(outputs) == 1 else (arrays["dout0"], None, None))
        for name in (name for name in arrays if name.startswith("din")):
            assert_close(gradients[int(name[3:])], arrays[name])

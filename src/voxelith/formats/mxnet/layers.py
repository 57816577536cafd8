"""Converters for MXNet's layers. An attribute that a node leaves out takes MXNet's default."""

from dataclasses import replace
from typing import Any

from voxelith.arguments import one_of, whole_number, whole_numbers
from voxelith.errors import ModelError, ModelShapeError
from voxelith.formats.mxnet.node import MxnetNode, reads
from voxelith.formats.values import as_sizes, flatten, joint_softmax, shape_of
from voxelith.functional import convolution, elementwise, moving, norms, pooling, reductions
from voxelith.functional.values import Value, build
from voxelith.functional.values import elementwise as apply
from voxelith.functional.widening import in_float32
from voxelith.ops.arithmetic import Quotient
from voxelith.ops.classes import Softmax, TemperedSoftmax
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.linear import Linear
from voxelith.ops.slicing import Cut, Slice
from voxelith.ops.views import Expect
from voxelith.ops.window import along

_LAYOUTS = dict.fromkeys(["NCW", "NCHW", "NCDHW"], "channels_first") | dict.fromkeys(
    ["NWC", "NHWC", "NDHWC"], "channels_last"
)
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

ACTIVATIONS: dict[str, Any] = {
    "log_sigmoid": lambda x: -elementwise.softplus(-x),
    "mish": elementwise.mish,
    "relu": elementwise.relu,
    "sigmoid": elementwise.sigmoid,
    "softrelu": elementwise.softplus,
    "softsign": lambda x: in_float32(lambda wide: wide / (abs(wide) + 1), [x]),
    "tanh": elementwise.tanh,
}

reads("Activation")(lambda node: ACTIVATIONS[one_of(node.op, "act_type", node.text("act_type"), ACTIVATIONS)](node.x))
reads("im2col")(lambda node: convolution.unfold(node.x, node.integers("kernel"), **_window(node)))
reads("col2im")(lambda node: convolution.fold(node.x, *map(node.integers, ("output_size", "kernel")), **_window(node)))
reads("InstanceNorm")(lambda node: norms.instance_norm(*node.operands(3), eps=node.number("eps", 1e-3)))


def _window(node: MxnetNode) -> dict[str, Any]:
    return {
        "stride": node.integers("stride", 1),
        "dilation": node.integers("dilate", 1),
        "padding": node.integers("pad", 0),
    }


def _layout(node: MxnetNode) -> str:
    return _LAYOUTS[one_of(node.op, "layout", node.text("layout", "NCHW"), _LAYOUTS)]


def _convolve(node: MxnetNode, op: Conv | ConvTranspose, no_bias: bool) -> Any:
    x, weight, *bias = node.operands(2 if node.flag("no_bias", no_bias) else 3)
    kernel: Any = whole_numbers(node.op, "kernel", node.integers("kernel"), 1)
    if op.channels_last:  # The weight then has its channels last too.
        weight = moving.transpose(weight, (0, -1, *range(1, len(kernel) + 1)))
    op = replace(op, kernel=kernel, filters=whole_number(node.op, "num_filter", node.integer("num_filter"), 1))
    return build(op, x=x, weight=weight, bias=bias[0] if bias else None)


def _conv_options(node: MxnetNode) -> dict[str, Any]:
    return _window(node) | {"groups": node.integer("num_group", 1), "layout": _layout(node), "algorithm": "auto"}


reads("Convolution", "Convolution_v1")(lambda node: _convolve(node, Conv.parse(**_conv_options(node)), no_bias=False))


@reads("Deconvolution")
def _deconvolution(node: MxnetNode) -> Any:
    op = ConvTranspose.parse(**_conv_options(node), output_padding=node.integers("adj", 0), output_size=None)
    if not any(target := node.integers("target_shape", ())):
        y = _convolve(node, op, no_bias=True)
        if any(along(op.output_padding, i) >= along(op.window.stride, i) for i in range(len(y.shape) - 2)):
            raise ModelShapeError(f"its adj, {op.output_padding}, must be below its stride, {op.window.stride}.")
        return y
    # What exceeds the target is cut off, the larger half at the beginning.
    y = _convolve(node, replace(op, window=replace(op.window, padding=0), output_padding=0), no_bias=True)
    first, cuts = 2 - op.channels_last, []
    for axis, size in enumerate(whole_numbers(node.op, "target_shape", target, 1), first):  # type: ignore[arg-type]
        start = apply(Quotient(floors=True), a=shape_of(y)[axis] + (1 - size), b=2)
        cuts.append(Cut(axis, *as_sizes(start), *as_sizes(start + size)))
    return build(Expect((*[None] * first, *target, *[None] * op.channels_last)), x=build(Slice(tuple(cuts)), x=y))


@reads("FullyConnected")
def _fully_connected(node: MxnetNode) -> Any:
    x, weight, *bias = node.operands(2 if node.flag("no_bias") else 3)
    x = flatten(x, 1) if node.flag("flatten", True) and len(x.shape or ()) != 2 else x
    op = Linear(whole_number(node.op, "num_hidden", node.integer("num_hidden"), 1))
    return build(op, x=x, weight=weight, bias=bias[0] if bias else None)


@reads("Pooling", "Pooling_v1")
def _pooling(node: MxnetNode) -> Any:
    kind = one_of(node.op, "pool_type", node.text("pool_type", "max"), ("max", "avg", "sum", "lp"))
    rule = one_of(node.op, "pooling_convention", node.text("pooling_convention", "valid"), ("valid", "full", "same"))
    options: dict[str, Any] = {"layout": _layout(node)}
    p, counts_padding = node.integer("p_value", None), node.flag("count_include_pad", True)
    if kind == "lp":
        if p is None:
            raise ModelShapeError("lp pooling needs a p_value.")
        options |= {"norm_type": p, "absolute": False}
    if node.flag("global_pool"):
        node.ignore("kernel", "stride", "pad")
        return getattr(pooling, f"global_{kind}_pool")(node.x, **options)
    options |= _window(node) | {"kernel_size": node.integers("kernel"), "ceil_mode": rule == "full" and rule}
    options |= {"padding": "same_end"} if rule == "same" else {}
    options |= {"count_include_pad": counts_padding and rule != "same"} if kind == "avg" else {}
    return getattr(pooling, f"{kind}_pool")(node.x, **options)


@reads("_contrib_AdaptiveAvgPooling2D")
def _adaptive_pooling(node: MxnetNode) -> Any:
    size = node.integers("output_size", (1,))
    return pooling.adaptive_avg_pool(node.x, size * 2 if len(size) == 1 else size)


@reads("ROIPooling", "_contrib_ROIAlign")
def _regions(node: MxnetNode) -> Any:
    arguments = *node.operands(2), node.integers("pooled_size")
    options: dict[str, Any] = {"spatial_scale": node.number("spatial_scale"), "bad_batch": "zeros"}
    if node.op == "ROIPooling":
        return pooling.roi_pool(*arguments, **options)
    options |= {name: node.flag(name) for name in ("aligned", "position_sensitive")}
    return pooling.roi_align(*arguments, sampling_ratio=node.integer("sample_ratio", -1), **options)


@reads("UpSampling")
def _upsampling(node: MxnetNode) -> Any:
    scale, channels = node.integer("scale"), node.integer("num_filter", 0)
    node.ignore("multi_input_mode")  # Several inputs are refused.
    if one_of(node.op, "sample_type", node.text("sample_type"), ("nearest", "bilinear")) == "nearest":
        return pooling.resize(node.x, scale_factor=(scale, scale))
    x, weight = node.operands(2)  # It is a depthwise transposed convolution.
    op = ConvTranspose.parse(scale, scale // 2, 1, channels, "channels_first", "auto", 0, None)
    return build(replace(op, kernel=(2 * scale - scale % 2,) * 2, filters=channels), x=x, weight=weight)


@reads("BatchNorm", "BatchNorm_v1", "_contrib_BatchNormWithReLU", "_contrib_SyncBatchNorm")
def _batch_norm(node: MxnetNode) -> Any:
    x, gamma, beta, mean, variance = node.operands(5)
    node.ignore("key", "ndev")
    if node.flag("fix_gamma", True):  # Gamma counts as 1. Where it is an input, it stays one, and has a shape.
        beta = beta if gamma._value.is_parameter else build(Expect(), x=beta, gamma=gamma)
        gamma = None
    eps, shows_statistics = node.number("eps", 1e-3), node.flag("output_mean_var")
    options = {"momentum": node.number("momentum", 0.9), "dim": node.integer("axis", 1), "relu": "ReLU" in node.op}
    training = False if node.flag("use_global_stats") or shows_statistics else None
    y = norms.batch_norm(x, mean, variance, gamma, beta, training=training, eps=eps, convention="mxnet", **options)
    if not shows_statistics:
        return y
    return y, build(Expect(), x=mean), in_float32(lambda wide: 1 / elementwise.sqrt(wide + eps), [variance])


@reads("GroupNorm")
def _group_norm(node: MxnetNode) -> Any:
    x, *affine = node.operands(3)
    options = {"eps": node.number("eps", 1e-5), "per_group": node.version < 20000}
    return norms.group_norm(x, node.integer("num_groups", 1), *affine, **options)


@reads("LayerNorm")
def _layer_norm(node: MxnetNode) -> Any:
    x, *affine = node.operands(3)
    return norms.layer_norm(x, None, *affine, eps=node.number("eps", 1e-5), dim=node.integer("axis", -1))


@reads("LeakyReLU")
def _leaky(node: MxnetNode) -> Any:
    kind = one_of(node.op, "act_type", node.text("act_type", "leaky"), ("leaky", "elu", "selu", "gelu", "prelu"))
    slope = node.number("slope", 0.25)
    node.ignore("lower_bound", "upper_bound")
    match kind:
        case "prelu":
            return elementwise.prelu(*node.operands(2))
        case "gelu":
            return elementwise.gelu(node.x)
        case "selu":
            return in_float32(lambda x: elementwise.elu(x, _SELU_ALPHA) * _SELU_SCALE, [node.x])
    return (elementwise.elu if kind == "elu" else elementwise.leaky_relu)(node.x, slope)


@reads("Dropout")
def _dropout(node: MxnetNode) -> Any:
    always, p = node.text("mode", "training") == "always", node.number("p", 0.5)
    if (is_shared := bool(node.integers("axes", ()))) and always:
        raise ModelError("Voxelith lacks dropout that shares its mask along axes.")
    return norms.dropout(node.x, p, True if always else False if is_shared else None)


@reads("softmax", "log_softmax")
def _softmax(node: MxnetNode) -> Any:
    op, temperature = Softmax(node.integer("axis", -1), log=node.op == "log_softmax"), node.number("temperature", 1)
    return build(op if temperature == 1 else TemperedSoftmax(op, temperature), x=node.x)


@reads("SoftmaxOutput", "Softmax", "SoftmaxActivation")
def _softmax_layer(node: MxnetNode) -> Any:
    """Convert an output layer to its softmax. Its label and most of its attributes matter only to the loss."""
    node.ignore("grad_scale", "ignore_label", "use_ignore", "normalization", "out_grad", "smooth_alpha")
    x, by_channel, along_last = node.inputs[0], node.flag("multi_output"), node.flag("preserve_shape")
    if by_channel or node.text("mode", "instance") == "channel":
        return reductions.softmax(x, 1)
    return joint_softmax(x, -1 if along_last else 1)


@reads("LinearRegressionOutput", "MAERegressionOutput", "LogisticRegressionOutput")
def _regression(node: MxnetNode) -> Any:
    node.ignore("grad_scale")
    x: Value = node.inputs[0]
    return elementwise.sigmoid(x) if node.op.startswith("Logistic") else build(Expect(), x=x)

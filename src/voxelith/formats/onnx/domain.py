"""Voxelith's own ONNX domain, for ops that the standard cannot express, and its hints on standard nodes.

A node of this domain is a call of the public function of its name. Its attribute "operands" names the parameters that
its inputs go to, and "options" holds the other arguments, in JSON. The signatures never change, so neither does this.
"""

import inspect
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from voxelith import ir
from voxelith.errors import ModelError
from voxelith.formats.onnx.node import OnnxNode
from voxelith.functional import attention, convolution, moving, norms, pooling, reductions
from voxelith.ops import blocks, columns, conv, dropout, norm, pad, pool, reduce, resize, roi
from voxelith.ops.attention import Attention
from voxelith.ops.window import Window

NAME, VERSION = "voxelith", 1

# Keys in a standard node's metadata. Other runtimes lose nothing that inference needs by ignoring them.
FOLLOWS_MODE = "voxelith.follows_mode"
UNBIASED = "voxelith.unbiased_variance"
DIRECT = "voxelith.direct"
SKIPS_BAD_BATCH = "voxelith.skips_bad_batch"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(module, name)
    for module, names in [
        (attention, "scaled_dot_product_attention"),
        (convolution, "conv conv_transpose fold unfold"),
        (moving, "depth_to_space pad space_to_depth"),
        (norms, "batch_norm dropout group_norm"),
        (pooling, "adaptive_avg_pool adaptive_max_pool avg_pool lp_pool max_pool sum_pool resize roi_align roi_pool"),
        (pooling, "global_lp_pool global_sum_pool"),
        (reductions, "argmax argmin var"),
    ]
    for name in names.split()
}


class FunctionCall(NamedTuple):
    """A call of one of `FUNCTIONS`, as a node of this domain stores it."""

    name: str
    operands: list[str]  # the parameters that the node's inputs go to
    options: dict[str, Any]  # the other arguments


def read(node: OnnxNode) -> Any:
    """Convert a node of this domain, by calling the public function that it names."""
    function, roles = FUNCTIONS[node.op_type], node["operands"].split()
    arguments = json.loads(node["options"]) | dict(zip(roles, node.inputs, strict=True))
    parameters = list(inspect.signature(function).parameters)
    if unknown := set(arguments) - (set(parameters) - {"out"}):
        raise ModelError(f"it has no argument {min(unknown)!r}.")
    if parameters[0] not in roles or any(x is None for x in node.inputs):
        raise ModelError("it leaves out an input.")
    return function(**arguments)


def as_call(op: ir.Op) -> FunctionCall | None:
    """Return the call of a public function that builds this op, or None if the domain has none."""
    layout = {"layout": "channels_last"} if getattr(op, "channels_last", False) else {}
    options: dict[str, Any]
    match op:
        case conv.Conv() | conv.ConvTranspose():
            own = ["padding_mode"] if isinstance(op, conv.Conv) else ["output_padding", "output_size"]
            return FunctionCall(
                op.name,
                ["x", "weight", "bias"],
                layout | _window(op.window) | _fields(op, "groups", "algorithm", *own),
            )
        case Attention():
            return FunctionCall(op.name, ["query", "key", "value", "attn_mask"], _fields(op, "is_causal", "scale"))
        case columns.Unfold() | columns.Fold():
            size = {"output_size": op.size} if isinstance(op, columns.Fold) else {}
            return FunctionCall(op.name, ["x"], layout | _window(op.window) | {"kernel_size": op.kernel} | size)
        case blocks.DepthToSpace() | blocks.SpaceToDepth():
            options = {"block_size": op.block, "mode": "DCR" if op.blocks_first else "CRD"}
            return FunctionCall(op.name, ["x"], layout | options)
        case pad.Pad():
            return FunctionCall(
                op.name,
                ["x"],
                layout | {"padding": op.pads, "mode": op.mode, "value": op.value.value, "dim": op.axes},
            )
        case dropout.Dropout():
            return FunctionCall(op.name, ["x"], _fields(op, "p", "training", "seed"))
        case norm.BatchNorm():
            rule = {"momentum": op.rate} if op.unbiased else {"momentum": 1 - op.rate, "convention": "onnx"}
            return FunctionCall(
                op.name,
                [*_norm_operands(op), "running_mean", "running_var"],
                _fields(op, "training", "eps") | rule | {"dim": op.axis},
            )
        case norm.GroupNorm():
            options = _fields(op, "eps", "per_group") | {"num_groups": op.groups}
            return FunctionCall(op.name, _norm_operands(op), layout | options)
        case pool.MaxPool() | pool.AvgPool() | pool.SumPool() | pool.LpPool():
            name, options = _pool_call(op)
            return FunctionCall(name, ["x"], layout | options)
        case resize.Resize():
            mode: dict[str, Any] = {"nearest_mode": op.rounding} if op.rounding else {"mode": "linear"}
            if op.cubic is not None:
                mode = {"mode": "cubic", "cubic_coeff_a": op.cubic, "exclude_outside": op.excludes_outside}
            options = mode | _fields(op, "size", "coordinates") | {"scale_factor": op.scale}
            return FunctionCall(op.name, ["x"], layout | options)
        case roi.Roi():
            options = {"output_size": op.size, "spatial_scale": op.scale}
            options["bad_batch"] = "zeros" if op.skips_bad_batch else "error"
            if isinstance(op, roi.RoiAlign):
                options |= _fields(op, "aligned", "mode", "position_sensitive") | {"sampling_ratio": op.samples}
            return FunctionCall(op.name, ["x", "boxes"], layout | options)
        case reduce.ArgExtreme() | norm.Variance():
            correction = _fields(op, "correction") if isinstance(op, norm.Variance) else {}
            return FunctionCall(op.name, ["x"], {"dim": op.axes, "keepdim": op.keep_axes} | correction)
    return None


def _fields(op: ir.Op, *names: str) -> dict[str, Any]:
    return {name: getattr(op, name) for name in names}


def _window(window: Window) -> dict[str, Any]:
    return dict(vars(window))


def _norm_operands(op: norm.Norm) -> list[str]:
    return ["x", *["weight"] * op.scales, *["bias"] * op.shifts]


def _pool_call(op: pool.MaxPool | pool.AvgPool | pool.SumPool | pool.LpPool) -> tuple[str, dict[str, Any]]:
    options: dict[str, Any] = {"return_indices": op.indices} if isinstance(op, pool.MaxPool) else {}
    if isinstance(op, pool.LpPool):
        options = {"norm_type": op.p, "absolute": not op.signed}
    if isinstance(op.cells, pool.Windows):
        options |= {"count_include_pad": op.counts_padding} if isinstance(op, pool.AvgPool) else {}
        return op.name, options | op.cells.arguments() | {"ceil_mode": op.cells.rounding}
    if isinstance(op, pool.SumPool | pool.LpPool):
        return f"global_{op.name}", options
    return f"adaptive_{op.name}", options | op.cells.arguments()

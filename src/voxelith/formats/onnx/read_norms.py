"""Converters for norms, and for the form in which exporters write group norm."""

import math
from dataclasses import replace
from typing import Any

from voxelith.errors import ModelError
from voxelith.formats.onnx.domain import FOLLOWS_MODE, UNBIASED
from voxelith.formats.onnx.node import OnnxNode, reads
from voxelith.formats.values import constant_value, inputs_of, op_of, rank, shape_of, with_dtype
from voxelith.functional import elementwise, moving, norms, reductions
from voxelith.functional.values import Value, build
from voxelith.functional.widening import in_float32
from voxelith.ops.lp_norm import LpNorm
from voxelith.ops.norm import GroupNorm, InstanceNorm
from voxelith.ops.rescaling import rescaling_factor
from voxelith.ops.sizes import Sized, is_shape_of
from voxelith.ops.views import Broadcast, Constant, Reshape
from voxelith.shapes.dtypes import FLOAT32, FLOAT64


def _unwrapped_op(x: Value | None) -> Any:
    return op.op if isinstance(op := op_of(x), Sized) else op


def _affine(node: OnnxNode) -> list[Value | None]:
    """Return a norm's scale and bias. ONNX demands both, so a constant of all ones or all zeros becomes None."""

    def is_all(x: Value, number: int) -> bool:
        op = op_of(inputs_of(x)[0] if isinstance(_unwrapped_op(x), Broadcast) else x)
        return isinstance(op, Constant) and all(scalar.value == number for scalar in op.values)

    return [None if x is None or is_all(x, number) else x for x, number in zip(node.inputs[1:3], (1, 0), strict=True)]


@reads("BatchNormalization")
def _batch_norm(node: OnnxNode) -> Any:
    if node.opset < 14 and any(node.outputs[1:]):
        raise ModelError("Voxelith supports its training mode from opset 14 on.")
    training = bool(node["training_mode"]) or (None if FOLLOWS_MODE in node.hints else False)
    momentum = node.number("momentum")
    rule: Any = {"momentum": round(1 - momentum, 12)} if UNBIASED in node.hints else {"convention": "onnx"}
    options = {"training": training, "eps": node.number("epsilon"), "momentum": momentum} | rule
    return norms.batch_norm(node.x, *node.inputs[3:], *_affine(node), **options)


@reads("InstanceNormalization")
def _instance_norm(node: OnnxNode) -> Any:
    return norms.instance_norm(node.x, *_affine(node), eps=node.number("epsilon"))


@reads("GroupNormalization")
def _group_norm(node: OnnxNode) -> Any:
    node.ignore("stash_type")  # Statistics are always in float64.
    options: Any = {"eps": node.number("epsilon"), "per_group": node.opset < 21}
    return norms.group_norm(node.x, node["num_groups"], *_affine(node), **options)


def _trailing_axes(node: OnnxNode) -> tuple[int, ...]:
    axes = range(node["axis"] - (rank(node.x) if node["axis"] >= 0 else 0), 0)[: 64 + 1]
    if not axes:
        raise ModelError(f"it is given axis {node['axis']}, but its input has {rank(node.x)} axes.")
    return tuple(axes)


@reads("LayerNormalization")
def _layer_norm(node: OnnxNode) -> Any:
    node.ignore("stash_type")
    x, eps, (weight, bias), axes = node.x, node.number("epsilon"), _affine(node), _trailing_axes(node)

    def broadcasting(x: Value, weight: Value | None, bias: Value | None) -> Any:
        y = norms.layer_norm(x, eps=eps, dim=axes)
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    if all(
        a is None or (a.shape is not None and len(a.shape) == len(axes) and 1 not in a.shape) for a in (weight, bias)
    ):
        y = norms.layer_norm(x, None, weight, bias, eps=eps, dim=axes)
    else:
        y = in_float32(broadcasting, [x, weight, bias])
    if node.wanted == 1:
        return y
    wide = elementwise.cast(x, FLOAT64)  # float32 may hold the deviation, and not its square.
    variance = reductions.var(wide, axes, True, correction=0)
    statistics = reductions.mean(wide, axes, True), 1 / elementwise.sqrt(variance + eps)
    return y, *(elementwise.cast(statistic, FLOAT32) for statistic in statistics)


def _with_norm(x: Value, axes: tuple[int, ...], p: int, eps: float = 0) -> tuple[Value, Value]:
    """Return x, rescaled where it is extreme, and the norm of that in float64, which holds its square too."""
    if x.dtype is None:
        return x, build(LpNorm(axes, keep_axes=True, p=p), x=x)
    if x.dtype == FLOAT64:
        x = x * Value(rescaling_factor(build(LpNorm(axes, keep_axes=True, p=1), x=x)._value, eps))
    return x, build(LpNorm(axes, keep_axes=True, p=p, dtype=FLOAT64), x=x)


@reads("LpNormalization")
def _unit_length(node: OnnxNode) -> Any:
    if node["p"] not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {node['p']}.")
    x, norm = _with_norm(node.x, (node["axis"],), node["p"])
    return with_dtype(x / elementwise.where(norm == 0, math.inf, norm), node.x.dtype)


@reads("RMSNormalization")
def _rms_norm(node: OnnxNode) -> Any:
    node.ignore("stash_type")
    eps, axes, weight = node.number("epsilon"), _trailing_axes(node), node.inputs[1]
    x, norm = _with_norm(node.x, axes, 2, eps)
    mean_square = norm * norm / reductions.prod(shape_of(x)[axes[0] :])
    return with_dtype(x / elementwise.sqrt(mean_square + eps) * weight, weight.dtype)


def as_group_norm(node: OnnxNode) -> Value | None:
    """Return a group norm if this Reshape ends the pattern that exporters write for one, or else None.

    The pattern is a reshape to (batch, groups, -1), an instance norm, and a reshape back.
    """
    if not isinstance(norm := op_of(node.x), InstanceNorm):
        return None
    grouped, *affine = inputs_of(node.x)
    if not isinstance(reshape := _unwrapped_op(grouped), Reshape) or len(reshape.shape) != 3:
        return None
    x = inputs_of(grouped)[0]
    shape, grouped_shape = node.declared_shape(x) or (), node.declared_shape(grouped) or ()
    if len(shape) < 2 or not isinstance(groups := grouped_shape[1], int) or not isinstance(shape[1], int):
        return None
    keeps_batch = reshape.shape[0] is None or (shape[0] is not None and shape[0] == grouped_shape[0])
    returns = None not in shape and node.source.declared.get(node.outputs[0]) == shape
    if not (groups and shape[1] % groups == 0 and keeps_batch and (returns or _targets_shape_of(node, x))):
        return None
    neutral = [1] * norm.scales + [0] * norm.shifts
    if all((data := constant_value(a)) is not None and (data == n).all() for a, n in zip(affine, neutral, strict=True)):
        return norms.group_norm(x, groups, eps=norm.eps)
    return norms.group_norm(x, groups, *norm.affine([x, *affine]), eps=norm.eps, per_group=True)


def _targets_shape_of(node: OnnxNode, x: Value) -> bool:
    """Tell whether the target of a Reshape is x's shape."""
    target = node.inputs[1]._value
    return target.type.shape == (rank(x),) and all(is_shape_of(target, x._value))


def fold_into_group_norm(node: OnnxNode, step: str) -> Value | None:
    """Fold a Mul or an Add into the group norm before it, or return None if that is not possible.

    `step` is "scales" for a Mul and "shifts" for an Add. The other input must have one value for each channel.
    """
    y, weight = node.inputs
    if node.source.is_own or type(op := op_of(y)) is not GroupNorm or op.per_group or op.shifts or getattr(op, step):
        return None
    if y.shape is None or weight.dtype != y.dtype or not weight._value.type.is_shape_known:
        return None
    wanted = (y.shape[1], *[1] * (rank(y) - 2))
    if weight.shape not in (wanted, (1, *wanted)):
        return None
    x, *earlier = inputs_of(y)
    operands = dict(zip(("weight", "bias"), [*earlier, moving.reshape(weight, math.prod(weight.shape))], strict=False))
    return build(replace(op, **{step: True}), x=x, **operands)

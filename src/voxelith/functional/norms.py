"""Batch, group, instance and layer normalisation, and dropout."""

from collections.abc import Sequence
from typing import Any

from voxelith.arguments import (
    axis_number,
    axis_numbers,
    finite_number,
    flag,
    is_channels_last,
    listed,
    one_of,
    whole_number,
)
from voxelith.errors import ArgumentError
from voxelith.functional.calling import Operand, Out, operator
from voxelith.functional.values import Value, build, elementwise
from voxelith.ops.activation import Relu
from voxelith.ops.dropout import Dropout, parse_seed
from voxelith.ops.norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm


@operator
def batch_norm(
    x: Operand,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    training: bool | None = False,
    momentum: float | None = None,
    eps: float = 1e-5,
    dim: int | None = None,
    convention: str = "pytorch",
    relu: bool = False,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Normalise each channel by the running statistics or, in `training` or without them, by the batch's own.

    In training with running statistics it returns (y, new mean, new variance), and leaves the old ones as they are.
    In a graph, `training=None` follows the mode in which that is run, and training then updates `graph.state`.

    Under the "pytorch" `convention`, `momentum` is the weight of the batch, by default 0.1, and the batch's variance
    is unbiased. Under "onnx", "mxnet" or "paddle" it is the weight of the old value, by default 0.9, and the variance
    is biased.

    `dim` names the channel axis, in place of the one that `layout` implies. `relu` applies a ReLU in the same pass.
    """
    name = "batch_norm"
    if (running_mean is None) != (running_var is None):
        raise ArgumentError(f"{name} takes both running_mean and running_var, or neither.")
    is_pytorch = one_of(name, "convention", convention, ("pytorch", "onnx", "mxnet", "paddle")) == "pytorch"
    given = None if momentum is None else finite_number(name, "momentum", momentum, 0, 1)
    default_axis = -1 if is_channels_last(name, layout) else 1
    op = BatchNorm(
        default_axis if dim is None else axis_number(name, "dim", dim),
        None if training is None else flag(name, "training", training),
        tracks=running_mean is not None,
        rate=0.1 if given is None else given if is_pytorch else 1 - given,
        unbiased=is_pytorch,
        **_norm_options(name, weight, bias, eps),
    )
    results = build(op, x=x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    if not flag(name, "relu", relu):
        return results
    return (
        elementwise(Relu(), x=results)
        if isinstance(results, Value)
        else (elementwise(Relu(), x=results[0]), *results[1:])
    )


@operator
def group_norm(
    x: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
    per_group: bool = False,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Normalise each sample's groups of channels. weight and bias are per channel, or `per_group` as in MXNet 1."""
    op = GroupNorm(
        whole_number("group_norm", "num_groups", num_groups, 1),
        flag("group_norm", "per_group", per_group),
        channels_last=is_channels_last("group_norm", layout),
        **_norm_options("group_norm", weight, bias, eps),
    )
    return build(op, x=x, weight=weight, bias=bias)


@operator
def instance_norm(
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Normalise each channel of each sample."""
    op = InstanceNorm(
        channels_last=is_channels_last("instance_norm", layout), **_norm_options("instance_norm", weight, bias, eps)
    )
    return build(op, x=x, weight=weight, bias=bias)


@operator
def layer_norm(
    x: Operand,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
    dim: int | Sequence[int] | None = None,
    out: Out = None,
) -> Any:
    """Normalise along the axes `dim`, or else along the last axes, whose sizes are `normalized_shape`.

    If neither is given, it normalises along the last axis.
    """
    shape = None
    if normalized_shape is not None:
        shape = tuple(whole_number("layer_norm", "normalized_shape", size, 0) for size in listed(normalized_shape))
    axes = tuple(range(-len(shape or [0]), 0)) if dim is None else axis_numbers("layer_norm", "dim", dim)
    if shape is not None and len(shape) != len(axes):
        raise ArgumentError(f"layer_norm: normalized_shape {shape} needs one size for each of the axes {axes}.")
    return build(
        LayerNorm(axes, shape, **_norm_options("layer_norm", weight, bias, eps)), x=x, weight=weight, bias=bias
    )


@operator
def dropout(
    x: Operand, p: float = 0.5, training: bool | None = None, *, seed: int | None = None, out: Out = None
) -> Any:
    """In training, zero each element with probability p and divide the others by 1 - p.

    By default it is on for arrays, and in a graph if that is run for training. A `seed` fixes the mask for every call.
    """
    mode = None if training is None else flag("dropout", "training", training)
    return build(Dropout(finite_number("dropout", "p", p, 0, 1), mode, parse_seed("dropout", seed)), x=x)


def _norm_options(where: str, weight: object, bias: object, eps: object) -> dict[str, Any]:
    return {"eps": finite_number(where, "eps", eps, 0), "scales": weight is not None, "shifts": bias is not None}

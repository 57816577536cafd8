"""Regions of interest in two and three dimensions, as PyTorch operators with gradients: `torch.ops.voxelith`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from voxelith.api.gradients import vjp
from voxelith.arguments import listed
from voxelith.functional import pooling


def roi_pool(x: Tensor, boxes: Tensor, output_size: int | Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    """Apply `vx.roi_pool` to PyTorch tensors. The result has a gradient with respect to x, but not to the boxes."""
    return _roi_pool(x, boxes, _sizes(x, output_size), spatial_scale)


def roi_align(
    x: Tensor,
    boxes: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Apply `vx.roi_align` to PyTorch tensors. The result has a gradient with respect to x, but not to the boxes."""
    return _roi_align(x, boxes, _sizes(x, output_size), spatial_scale, sampling_ratio, aligned)


def _sizes(x: Tensor, given: Any) -> list[int]:
    return [given] * (x.dim() - 2) if isinstance(given, int) else listed(given)


def _pool(x: Any, boxes: Any, output_size: Sequence[int], spatial_scale: float) -> Any:
    return pooling.roi_pool(x, boxes, tuple(output_size), spatial_scale=spatial_scale)


def _align(
    x: Any, boxes: Any, output_size: Sequence[int], spatial_scale: float, sampling_ratio: int, aligned: bool
) -> Any:
    options = {"spatial_scale": spatial_scale, "sampling_ratio": sampling_ratio, "aligned": aligned}
    return pooling.roi_align(x, boxes, tuple(output_size), **options)  # type: ignore[arg-type]


def _define(name: str, compute: Any, options: str) -> Any:
    """Register `compute` and its gradient as PyTorch operators. `options` is the end of their schema."""

    def forward(x: Tensor, boxes: Tensor, *rest: Any) -> Tensor:
        return compute(x.detach(), boxes.detach(), *rest)

    def gradient(dy: Tensor, x: Tensor, boxes: Tensor, *rest: Any) -> Tensor:
        return vjp(lambda x, boxes: compute(x, boxes, *rest), x.detach(), boxes.detach())[1](dy.detach())[0]

    def remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.options = inputs[2:]

    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return adjoint(dy, *ctx.saved_tensors, *ctx.options), *[None] * (1 + len(ctx.options))

    define: Any = partial(torch.library.custom_op, mutates_args=())
    operands = f"Tensor x, Tensor boxes, SymInt[] output_size, {options}"
    op = define(f"voxelith::{name}", forward, schema=f"({operands}) -> Tensor")
    adjoint = define(f"voxelith::{name}_backward", gradient, schema=f"(Tensor dy, {operands}) -> Tensor")
    op.register_fake(lambda x, boxes, output_size, *_: x.new_empty([boxes.shape[0], x.shape[1], *output_size]))
    adjoint.register_fake(lambda _, x, *__: x.new_empty(x.shape))
    op.register_autograd(backward, setup_context=remember)
    return op


_roi_pool = _define("roi_pool", _pool, "float spatial_scale")
_roi_align = _define("roi_align", _align, "float spatial_scale, int sampling_ratio, bool aligned")

"""Translations of convolutions, norms, dropout, pooling, resampling and attention."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import functional

from voxelith.functional import attention, convolution, norms, pooling
from voxelith.functional.values import Value
from voxelith.ops.grid_sample import MODES, PADDING_MODES
from voxelith.torch.translations.registry import RANKS, TRANSLATIONS, CallContext, Translation, require, translates

# PyTorch's kernel never stores the scores of attention, and Voxelith's gradients do. So it takes on only so many.
_MOST_STORED_SCORES = 1 << 22


def _per_axis(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _batched(x: Any, rank: int, apply: Callable[[Any], Value]) -> Value:
    """Apply an op over `rank` spatial axes to x, which may lack a batch axis."""
    return apply(x) if len(x.shape) == rank + 2 else apply(x[None])[0]


# Under autocast, the result's dtype is the one that PyTorch would cast the operands to.


@translates("conv{}d", starts_region=True)
def _conv(
    call: CallContext,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    window = {"stride": _per_axis(stride), "padding": _per_axis(padding), "dilation": _per_axis(dilation)}
    apply = partial(convolution.conv, weight=call.cast(weight), bias=call.cast(bias), groups=groups, **window)
    return _batched(call.cast(input), len(weight.shape) - 2, apply)


@translates("conv_transpose{}d", starts_region=True)
def _conv_transpose(
    call: CallContext,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    given = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    window = {name: _per_axis(value) for name, value in given.items()}
    apply = partial(convolution.conv_transpose, weight=call.cast(weight), bias=call.cast(bias), groups=groups, **window)
    return _batched(call.cast(input), len(weight.shape) - 2, apply)


def _batch_norm(
    call: CallContext,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    result = norms.batch_norm(
        input, running_mean, running_var, weight, bias, training=training, momentum=momentum, eps=eps
    )
    if isinstance(result, Value):
        return result
    call.updates += zip((running_mean, running_var), result[1:], strict=True)
    return result[0]


def _instance_norm(
    call: CallContext,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if not use_input_stats:
        return norms.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    require(running_mean is None, "an instance norm that updates running statistics")
    return norms.instance_norm(input, weight, bias, eps=eps)


# Only the functional forms: `torch.batch_norm` and `torch.instance_norm` take their arguments in another order.
TRANSLATIONS[functional.batch_norm] = Translation(_batch_norm, starts_region=True)
TRANSLATIONS[functional.instance_norm] = Translation(_instance_norm, starts_region=True)


@translates("group_norm", starts_region=True)
def _group_norm(
    _: CallContext, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return norms.group_norm(input, num_groups, weight, bias, eps=eps)


@translates("layer_norm")
def _layer_norm(
    _: CallContext, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return norms.layer_norm(input, list(normalized_shape), weight, bias, eps=eps)


def _dropout(
    function: Any,
    kept_axes: int | None,
    rank: int | None,
    call: CallContext,
    input: Any,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Value:
    """Multiply by a mask that PyTorch draws, so that a seed gives the same mask as without Voxelith."""
    if not training or p == 0:
        return input
    require(rank in (None, len(call.shape)), "dropout of channels without a batch")
    kept = call.shape[:kept_axes]
    return input * call.dropout_mask(function, [*kept, *[1] * (len(call.shape) - len(kept))], p)


TRANSLATIONS[functional.dropout] = Translation(partial(_dropout, functional.dropout, None, None))


def _max_pool(
    rank: int,
    _: CallContext,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    window = {"stride": _per_axis(stride) or None, "padding": _per_axis(padding), "dilation": _per_axis(dilation)}
    return _batched(
        input, rank, partial(pooling.max_pool, kernel_size=_per_axis(kernel_size), ceil_mode=ceil_mode, **window)
    )


def _avg_pool(
    rank: int,
    _: CallContext,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(divisor_override is None, "divisor_override")
    window = {"stride": _per_axis(stride) or None, "padding": _per_axis(padding), "ceil_mode": ceil_mode}
    apply = partial(pooling.avg_pool, kernel_size=_per_axis(kernel_size), count_include_pad=count_include_pad, **window)
    return _batched(input, rank, apply)


def _adaptive_pool(
    pool: Any, rank: int, call: CallContext, input: Any, output_size: Any, return_indices: bool = False
) -> Value:
    return _batched(input, rank, partial(pool, output_size=call.shape[-rank:]))


for _rank in RANKS:
    translates(f"max_pool{_rank}d", starts_region=True)(partial(_max_pool, _rank))
    translates(f"avg_pool{_rank}d", starts_region=True)(partial(_avg_pool, _rank))
    translates(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, pooling.adaptive_avg_pool, _rank))
    translates(f"adaptive_max_pool{_rank}d")(partial(_adaptive_pool, pooling.adaptive_max_pool, _rank))
    _channel_dropout = getattr(functional, f"dropout{_rank}d")
    TRANSLATIONS[_channel_dropout] = Translation(partial(_dropout, _channel_dropout, 2, _rank + 2))


@translates("interpolate", starts_region=True)
def _interpolate(
    call: CallContext,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    require(not antialias, "antialiasing")
    if mode == "area":
        return pooling.adaptive_avg_pool(input, call.shape[2:])
    sizes = list(zip(input.shape[2:], call.shape[2:], strict=True))
    if mode.startswith("nearest"):  # PyTorch picks neighbours in float32, so only these ratios are sure to agree.
        ratios = (max(pair) / min(pair) for pair in sizes)
        require(
            all(ratio == 3 or math.log2(ratio).is_integer() for ratio in ratios), "PyTorch's rounding at this ratio"
        )
    if scale_factor is not None and not recompute_scale_factor and not align_corners:
        factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * len(sizes)
        is_whole = all(old * factor == new for (old, new), factor in zip(sizes, factors, strict=True))
        require(is_whole, "PyTorch's rounding at a scale that gives no whole size")
    return pooling.resize(input, call.shape[2:], mode=mode, align_corners=bool(align_corners))


@translates("grid_sample", starts_region=True)
def _grid_sample(
    call: CallContext,
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Value:
    return pooling.grid_sample(call.cast(input), grid, mode, padding_mode, align_corners)


@translates("grid_sampler grid_sampler_2d grid_sampler_3d", starts_region=True)
def _grid_sampler(
    call: CallContext, input: Any, grid: Any, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    return _grid_sample(call, input, grid, MODES[interpolation_mode], PADDING_MODES[padding_mode], align_corners)


@translates("scaled_dot_product_attention")
def _attention(
    call: CallContext,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Value:
    require(not dropout_p, "dropout inside attention")
    scores = math.prod(call.shape[:-1]) * key.shape[-2]
    require(scores <= _MOST_STORED_SCORES or not call.needs_gradient, "gradients that do not store so many scores")
    operands = map(call.cast, (query, key, value, attn_mask))
    return attention.scaled_dot_product_attention(*operands, is_causal=is_causal, scale=scale)

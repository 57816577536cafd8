"""Translations of PyTorch's functions and tensor methods into Voxelith's operators.

Each translation has the signature of what it stands for, after a `CallContext`. Arguments that it does not take, and
values that Voxelith refuses, leave the call in PyTorch.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from voxelith.errors import ArgumentError
from voxelith.functional import convolution, elementwise, moving, norms, pooling, reductions
from voxelith.functional.values import Value
from voxelith.ops.grid_sample import MODES, PADDING_MODES
from voxelith.shapes.dtypes import DType

_RANKS = (1, 2, 3)


@dataclass
class CallContext:
    """What a translation knows of the call: the `shape` and `dtype` of the result that PyTorch would give.

    `dropout_mask(dropout, shape, p)` adds an input to the region, which PyTorch fills with a new mask at every run.
    """

    shape: tuple[int, ...]
    dtype: DType
    dropout_mask: Callable[[Callable[..., Any], Sequence[int], float], Value]
    updates: list[tuple[Value, Value]] = field(default_factory=list)  # inputs, and their new values

    def cast(self, x: Any) -> Any:
        return x if x is None or x.dtype == self.dtype else elementwise.cast(x, self.dtype)


@dataclass(frozen=True)
class Translation:
    """How to build one of PyTorch's calls, and how it may join a region."""

    build: Callable[..., Value]
    starts_region: bool = False  # whether it is worth a region by itself, and not only after another translated call
    is_view: bool = False  # whether PyTorch's result may share its operand's memory


# The keys are functions, and the names of tensor methods.
TRANSLATIONS: dict[object, Translation] = {}


def _translates(names: str, **traits: bool) -> Callable[[Any], Any]:
    """Register a translation for these names, as functions and as methods. Each rank in turn replaces a {}."""

    def register(build: Any) -> Any:
        for name in (word.format(rank) for word in names.split() for rank in _RANKS):
            functions = (getattr(home, name, None) for home in (torch, functional, torch._C._nn, operator))
            for target in (name, *filter(callable, functions)):
                TRANSLATIONS[target] = Translation(build, **traits)
        return build

    return register


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ArgumentError(f"Voxelith lacks {what}")


def _per_axis(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _batched(x: Any, rank: int, apply: Callable[[Any], Value]) -> Value:
    """Apply an op over `rank` spatial axes to x, which may lack a batch axis."""
    return apply(x) if len(x.shape) == rank + 2 else apply(x[None])[0]


def _listed(values: tuple[Any, ...]) -> list[Any]:
    return list(values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values)


# Under autocast, the result's dtype is the one that PyTorch would cast the operands to.


@_translates("conv{}d", starts_region=True)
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


@_translates("conv_transpose{}d", starts_region=True)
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
    _require(running_mean is None, "an instance norm that updates running statistics")
    return norms.instance_norm(input, weight, bias, eps=eps)


# Only the functional forms: `torch.batch_norm` and `torch.instance_norm` take their arguments in another order.
TRANSLATIONS[functional.batch_norm] = Translation(_batch_norm, starts_region=True)
TRANSLATIONS[functional.instance_norm] = Translation(_instance_norm, starts_region=True)


@_translates("group_norm", starts_region=True)
def _group_norm(
    _: CallContext, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return norms.group_norm(input, num_groups, weight, bias, eps=eps)


@_translates("layer_norm")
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
    _require(rank in (None, len(call.shape)), "dropout of channels without a batch")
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
    _require(divisor_override is None, "divisor_override")
    window = {"stride": _per_axis(stride) or None, "padding": _per_axis(padding), "ceil_mode": ceil_mode}
    apply = partial(pooling.avg_pool, kernel_size=_per_axis(kernel_size), count_include_pad=count_include_pad, **window)
    return _batched(input, rank, apply)


def _adaptive_pool(
    pool: Any, rank: int, call: CallContext, input: Any, output_size: Any, return_indices: bool = False
) -> Value:
    return _batched(input, rank, partial(pool, output_size=call.shape[-rank:]))


for _rank in _RANKS:
    _translates(f"max_pool{_rank}d", starts_region=True)(partial(_max_pool, _rank))
    _translates(f"avg_pool{_rank}d", starts_region=True)(partial(_avg_pool, _rank))
    _translates(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, pooling.adaptive_avg_pool, _rank))
    _translates(f"adaptive_max_pool{_rank}d")(partial(_adaptive_pool, pooling.adaptive_max_pool, _rank))
    _channel_dropout = getattr(functional, f"dropout{_rank}d")
    TRANSLATIONS[_channel_dropout] = Translation(partial(_dropout, _channel_dropout, 2, _rank + 2))


@_translates("interpolate", starts_region=True)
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
    _require(not antialias, "antialiasing")
    if mode == "area":
        return pooling.adaptive_avg_pool(input, call.shape[2:])
    sizes = list(zip(input.shape[2:], call.shape[2:], strict=True))
    if mode.startswith("nearest"):  # PyTorch picks neighbours in float32, so only these ratios are sure to agree.
        ratios = (max(pair) / min(pair) for pair in sizes)
        _require(
            all(ratio == 3 or math.log2(ratio).is_integer() for ratio in ratios), "PyTorch's rounding at this ratio"
        )
    if scale_factor is not None and not recompute_scale_factor and not align_corners:
        factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * len(sizes)
        is_whole = all(old * factor == new for (old, new), factor in zip(sizes, factors, strict=True))
        _require(is_whole, "PyTorch's rounding at a scale that gives no whole size")
    return pooling.resize(input, call.shape[2:], mode=mode, align_corners=bool(align_corners))


@_translates("grid_sample", starts_region=True)
def _grid_sample(
    call: CallContext,
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Value:
    return pooling.grid_sample(call.cast(input), grid, mode, padding_mode, align_corners)


@_translates("grid_sampler grid_sampler_2d grid_sampler_3d", starts_region=True)
def _grid_sampler(
    call: CallContext, input: Any, grid: Any, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    return _grid_sample(call, input, grid, MODES[interpolation_mode], PADDING_MODES[padding_mode], align_corners)


@_translates("pad")
def _pad(_: CallContext, input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    axes = list(range(-len(pairs), 0))
    return moving.pad(input, pairs, mode, value or 0, dim=axes) if any(pad) else input


def _unary(function: Any, _: CallContext, input: Any, inplace: bool = False) -> Value:
    return function(input)


for _name in ("relu", "sigmoid", "tanh", "silu", "mish", "exp", "log", "sqrt", "abs", "erf"):
    _translates(f"{_name} {_name}_")(partial(_unary, getattr(elementwise, _name)))
_translates("neg")(partial(_unary, elementwise.negative))
_translates("clone")(lambda _, input: input * 1)
_translates("leaky_relu leaky_relu_")(
    lambda _, input, negative_slope=0.01, inplace=False: elementwise.leaky_relu(input, negative_slope)
)
_translates("elu")(lambda _, input, alpha=1.0, inplace=False: elementwise.elu(input, alpha))
_translates("gelu")(lambda _, input, approximate="none": elementwise.gelu(input, approximate))
_translates("prelu")(lambda call, input, weight: elementwise.prelu(call.cast(input), call.cast(weight)))
_translates("add add_ iadd")(lambda _, input, other: elementwise.add(input, other))
_translates("sub sub_ isub")(lambda _, input, other: elementwise.subtract(input, other))
_translates("rsub")(lambda _, input, other: elementwise.subtract(other, input))
_translates("mul mul_ imul")(lambda _, input, other: elementwise.multiply(input, other))
_translates("div div_ truediv itruediv")(lambda _, input, other: elementwise.divide(input, other))
_translates("pow")(lambda _, input, exponent: elementwise.power(input, exponent))


def _softmax(
    function: Any, _: CallContext, input: Any, dim: int, _stacklevel: int = 3, *, dtype: object = None
) -> Value:
    _require(dtype is None and isinstance(_stacklevel, int), "a softmax in another dtype")
    return function(input, dim)


def _reduce(function: Any, _: CallContext, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    return function(input, None if dim in ((), []) else dim, keepdim)


for _name in ("softmax", "log_softmax"):
    _translates(_name)(partial(_softmax, getattr(reductions, _name)))
for _name in ("sum", "mean"):
    _translates(_name)(partial(_reduce, getattr(reductions, _name)))

TRANSLATIONS[torch.cat] = TRANSLATIONS[torch.concat] = Translation(
    lambda _, tensors, dim=0: moving.concat(tensors, dim)
)
_translates("stack")(lambda _, tensors, dim=0: moving.concat([moving.expand_dims(x, dim) for x in tensors], dim))


@_translates("repeat")
def _repeat(_: CallContext, input: Any, *repeats: Any) -> Value:
    return moving.tile(input, _listed(repeats))


@_translates("contiguous float to type_as", is_view=True)
def _convert(call: CallContext, input: Any, *_: object, **__: object) -> Value:
    return call.cast(input)


@_translates("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze", is_view=True)
def _reshape(call: CallContext, input: Any, *_: object, **__: object) -> Value:
    _require(call.dtype == input.dtype, "a view as another dtype")
    return moving.reshape(input, call.shape)


_translates("expand expand_as", is_view=True)(lambda call, input, *_: moving.broadcast_to(input, call.shape))
_translates("permute", is_view=True)(lambda _, input, *dims: moving.transpose(input, _listed(dims)))
_translates("transpose", is_view=True)(lambda _, input, dim0, dim1: moving.transpose(input, dim0, dim1))
_translates("getitem", is_view=True)(lambda _, input, index: input[index])

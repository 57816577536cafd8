"""Calls of every operator, each beside PyTorch's equivalent. `test_ops.py` puts each through all its checks.

An input is a shape, for normal random numbers; a function of the generator, for others; or `Fixed`, for one that has
no gradient and keeps its dtype.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

import voxelith as vx
from voxelith.functional.values import build, elementwise
from voxelith.ops.arithmetic import Quotient
from voxelith.ops.classes import Labels, Softmax, TemperedSoftmax
from voxelith.ops.joining import Gather
from voxelith.ops.lp_norm import LpNorm
from voxelith.ops.pad import Pad
from voxelith.ops.sizes import Arange, ShapeOf, Slot
from voxelith.ops.views import Broadcast, Expect

LAST = {"layout": "channels_last"}


@dataclass
class Sample:
    ours: object
    theirs: object  # None where PyTorch has nothing like it
    inputs: tuple
    batched: tuple = (0,)  # the inputs whose first axis can be emptied
    integers: bool = False  # it is exact on them


@dataclass
class Fixed:
    array: np.ndarray


SAMPLES = {}
# The ops that have no public function.
INTERNAL = {"arange", "crop", "expect", "gather", "labels", "lp_norm", "quotient", "sized", "tempered_softmax"}


def add(name, theirs, *inputs, call=None, batched=(0,), integers=False, **options):
    ours = call or partial(getattr(vx, name), **options)
    SAMPLES.setdefault(name, []).append(Sample(ours, theirs, inputs, batched, integers))


def positive(*shape):
    return lambda rng: rng.uniform(0.5, 2, shape)


def by_rank(pattern, *args, **options):
    return lambda x, *more: getattr(F, pattern.format(x.ndim - 2))(x, *more, *args, **options)


def last(function):
    """For channels-last data."""

    def call(x, *more):
        results = function(x.movedim(-1, 1), *more)
        return tuple(y.movedim(1, -1) for y in results) if isinstance(results, tuple) else results.movedim(1, -1)

    return call


def padded(function, pads, *how):
    return lambda x, *more: function(F.pad(x, pads, *how), *more)


# Convolution

for shapes, options in [
    ([(2, 3, 41), (4, 3, 3), (4,)], {"stride": 2, "padding": 2, "dilation": 2}),
    ([(2, 4, 6, 19), (6, 2, 3, 2)], {"groups": 2, "padding": (1, 0)}),
    ([(1, 3, 5, 6, 18), (3, 1, 3, 3, 3), (3,)], {"groups": 3, "padding": 1}),
    ([(2, 20, 3, 4, 5), (18, 20, 1, 1, 1), (18,)], {}),
    ([(1, 6, 4, 5, 7), (5, 6, 3, 3, 3)], {"padding": 1}),
]:
    add("conv", by_rank("conv{}d", **options), *shapes, **options)
add("conv", last(padded(F.conv2d, (0, 1, 2, 0))), (2, 5, 7, 3), (4, 3, 2, 2), padding=((2, 0), (0, 1)), **LAST)
for mode in ("reflect", "circular", "replicate"):
    add("conv", padded(F.conv1d, (1, 2), mode), (2, 2, 9), (3, 2, 4), padding="same", padding_mode=mode)
add("conv", lambda *x: F.elu(F.conv1d(*x)), (1, 3, 40), (2, 3, 5), call=lambda *x: vx.elu(vx.conv(*x)))
for shapes, options in [
    ([(2, 3, 19), (3, 2, 4), (2,)], {"stride": 3, "padding": 2, "output_padding": 1, "dilation": 2}),
    ([(2, 4, 3, 5), (4, 3, 2, 1), (6,)], {"stride": (2, 3), "groups": 2}),
    ([(1, 2, 3, 4, 5), (2, 3, 2, 2, 2)], {"stride": 2}),
    ([(2, 4, 9, 35), (4, 3, 3, 2), (6,)], {"stride": (2, 3), "groups": 2, "padding": (2, 1), "output_padding": 1}),
    ([(1, 2, 7, 8), (2, 1, 9, 10), (1,)], {"stride": 9, "padding": 1}),
    ([(1, 2, 9), (2, 2, 2)], {"dilation": 3, "output_padding": 2, "padding": 4}),
]:
    add("conv_transpose", by_rank("conv_transpose{}d", **options), *shapes, **options)
up = last(partial(F.conv_transpose1d, stride=2, padding=1))
add("conv_transpose", up, (2, 5, 3), (3, 2, 4), stride=2, padding="same", **LAST)

window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
add("unfold", partial(F.unfold, **window), (2, 3, 6, 37), integers=True, **window)
add("unfold", last(partial(F.unfold, kernel_size=2)), (2, 4, 5, 3), kernel_size=2, **LAST)
add("unfold", None, (1, 2, 4, 5, 6), kernel_size=(2, 3, 2), padding=((1, 0), 1, (0, 2)), stride=2)
add("fold", partial(F.fold, output_size=(6, 37), **window), (2, 18, 120), output_size=(6, 37), integers=True, **window)
add("fold", None, (2, 4, 6), output_size=(13,), kernel_size=3, stride=3, **LAST)
add("fold", None, (1, 8, 27), output_size=4, kernel_size=(2, 2, 2))

for a, b in [((5, 37), (37, 6)), ((2, 3, 4), (4, 70)), ((2, 1, 3, 4), (3, 4, 2)), ((3, 9), (9,)), ((2, 0), (0, 3))]:
    add("matmul", torch.matmul, a, b)
add("matmul", torch.matmul, (2, 9, 5), (2, 5, 19), batched=(0, 1))
add("matmul", torch.matmul, (9000,), (2, 9000, 3), batched=(1,))

ATTENTION = "scaled_dot_product_attention"
add(ATTENTION, F.scaled_dot_product_attention, (2, 3, 13, 5), (2, 3, 19, 5), (2, 3, 19, 11), batched=(0, 1, 2))
add(ATTENTION, partial(F.scaled_dot_product_attention, scale=0.3), (2, 3, 4), (5, 4), (5, 2), scale=0.3)
add(
    ATTENTION,
    partial(F.scaled_dot_product_attention, is_causal=True),
    (2, 9, 4),
    (1, 12, 4),
    (1, 12, 3),
    is_causal=True,
)
add(ATTENTION, F.scaled_dot_product_attention, (2, 9, 4), (1, 10, 4), (1, 10, 3), Fixed(np.eye(9, 10)))
add(ATTENTION, F.scaled_dot_product_attention, (2, 9, 4), (1, 10, 4), (1, 10, 3), Fixed(np.tri(9, 10, -1, bool)))

add("linear", F.linear, (2, 3, 37), (5, 37), (5,))
add("linear", F.linear, (4, 3), (2, 3))
add("linear", F.linear, (2, 10, 11), (9, 11), (9,))

# Pooling

POOLS = [
    ((2, 3, 150), {"kernel_size": 3, "stride": 1, "padding": 1}),
    ((2, 2, 7, 45), {"kernel_size": (2, 5), "stride": (2, 5), "padding": (1, 2), "ceil_mode": True}),
    ((1, 2, 6, 7, 40), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
]
for shape, options in POOLS:
    moved = (shape[0], *shape[2:], 19)
    for name, extra in [("max", {"return_indices": True}), ("avg", {"count_include_pad": len(shape) == 4})]:
        theirs = by_rank(name + "_pool{}d", **options, **extra)
        add(f"{name}_pool", theirs, shape, integers=name == "max", **options, **extra)
        add(f"{name}_pool", last(theirs), moved, **options, **extra, **LAST)
options = {"kernel_size": 3, "stride": 1, "padding": 1, "dilation": 2}
add("max_pool", by_rank("max_pool{}d", **options), (2, 2, 7, 70), **options)
add("max_pool", None, (2, 2, 5, 8), kernel_size=2, stride=(2, 4), padding=1, ceil_mode="full", integers=True)
add("avg_pool", None, (2, 2, 9, 20), kernel_size=3, stride=(4, 2), dilation=2, padding="same")
add("avg_pool", None, (2, 2, 5, 8), kernel_size=1, stride=3, ceil_mode="full")
add("sum_pool", by_rank("avg_pool{}d", 2, divisor_override=1), (2, 2, 4, 6, 34), kernel_size=2, integers=True)
for p in (1, 2, 3, 2.3):
    add("lp_pool", lambda x, p=p: F.lp_pool2d(x.abs(), p, 3, 2), (2, 2, 7, 37), norm_type=p, kernel_size=3, stride=2)
add("lp_pool", lambda x: F.lp_pool2d(x.abs(), 9, 3, 2), (2, 2, 7, 37), norm_type=9, kernel_size=3, stride=2)
add("lp_pool", None, (2, 9, 2), norm_type=3, kernel_size=2, absolute=False, **LAST)
for shape, size in [((2, 3, 50), 21), ((2, 2, 7, 100), (None, 3)), ((1, 2, 5, 6, 4), (3, 2, 7))]:
    add("adaptive_avg_pool", by_rank("adaptive_avg_pool{}d", size), shape, output_size=size)
    theirs = by_rank("adaptive_max_pool{}d", size, return_indices=True)
    add("adaptive_max_pool", theirs, shape, output_size=size, return_indices=True, integers=True)
add("adaptive_max_pool", last(by_rank("adaptive_max_pool{}d", 3)), (2, 7, 8, 5), output_size=3, **LAST)
add("global_max_pool", by_rank("adaptive_max_pool{}d", 1, return_indices=True), (2, 3, 5, 9), return_indices=True)
add("global_avg_pool", last(by_rank("adaptive_avg_pool{}d", 1)), (2, 3, 4, 5, 20), **LAST)
add("global_sum_pool", lambda x: x.sum(2, keepdim=True), (2, 3, 50), integers=True)
add("global_lp_pool", lambda x: x.norm(7.5, (2, 3), keepdim=True), (2, 3, 5, 9), norm_type=7.5)
add("global_lp_pool", lambda x: x.norm(2, 2, keepdim=True), (2, 3, 50), norm_type=2)

for shape, options in [
    ((2, 2, 23), {"size": 57}),
    ((2, 2, 5, 90), {"size": (7, 19)}),
    ((1, 2, 3, 4, 37), {"scale_factor": (2, 1.7, 2)}),
]:
    linear = ("linear", "bilinear", "trilinear")[len(shape) - 3]
    for extra in [{"mode": "nearest"}, {"mode": linear}, {"mode": linear, "align_corners": True}]:
        add("resize", partial(F.interpolate, **options, **extra), shape, integers=len(shape) == 3, **options, **extra)
for options in [{"size": (9, 4), "mode": "nearest-exact"}, {"scale_factor": 2, "mode": "bilinear"}]:
    add("resize", last(partial(F.interpolate, **options)), (2, 4, 7, 18), **options, **LAST)
for options in [{"size": (9, 31)}, {"scale_factor": (0.7, 2), "align_corners": True}, {"scale_factor": 1.7}]:
    add("resize", partial(F.interpolate, mode="bicubic", **options), (2, 2, 6, 19), mode="bicubic", **options)
add("resize", None, (2, 5, 20, 3), size=(7, 33), mode="cubic", cubic_coeff_a=-0.5, exclude_outside=True, **LAST)
add("resize", None, (1, 2, 3, 5, 9), scale_factor=2, mode="cubic", coordinates="asymmetric")


def positions(*shape):
    """A grid that reaches far enough outside to be reflected twice."""
    return lambda rng: rng.uniform(-1.2, 1.2, shape) * rng.choice([1, 1, 1, 3], shape)


for shape, grid, modes in [
    ((2, 3, 4, 5, 6), (2, 3, 2, 7, 3), ("bilinear", "nearest")),
    ((2, 2, 5, 7), (2, 3, 13, 2), ("bilinear", "nearest", "bicubic")),
]:
    for index, (mode, padding) in enumerate(product(modes, ("zeros", "border", "reflection"))):
        options = {"mode": mode, "padding_mode": padding, "align_corners": (index + len(shape)) % 2 == 0}
        theirs = partial(F.grid_sample, **options)
        add("grid_sample", theirs, shape, positions(*grid), batched=(0, 1), integers=mode == "nearest", **options)
theirs = last(partial(F.grid_sample, align_corners=False))
add("grid_sample", theirs, (2, 4, 1, 5), positions(2, 6, 3, 2), batched=(0, 1), **LAST)


def boxes(axes):
    corners = np.random.default_rng(axes).uniform(-2, 9, (5, 2, axes))
    corners[:4].sort(1)
    return Fixed(np.column_stack([[0, 1, 1, 0, 1], corners.reshape(5, -1)]).astype(np.float32))


def roi_pool_in_torch(x, rois):
    """For boxes of whole numbers inside x, whose bins are then those of adaptive pooling."""
    crops = (x[n, :, y1 : y2 + 1, x1 : x2 + 1] for n, x1, y1, x2, y2 in rois.tolist())
    return torch.stack([F.adaptive_max_pool2d(crop, 2) for crop in crops])


def roi_align_in_torch(x, rois):
    """Two samples a bin, and two bins, along each axis of a box inside x."""
    steps, sizes = (torch.arange(4, dtype=x.dtype) + 0.5) / 4, torch.tensor(x.shape[:1:-1])
    steps = torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij")[::-1], -1)
    grids = torch.stack([(box[1:4] + steps * (box[4:] - box[1:4])) / sizes * 2 - 1 for box in rois])
    return F.avg_pool3d(F.grid_sample(x[rois[:, 0].long()], grids, align_corners=False), 2)


inside = Fixed(np.array([[0, 1, 0, 5, 3], [1, 2, 2, 6, 5], [0, 0, 1, 3, 2]]))
add("roi_pool", roi_pool_in_torch, (2, 3, 6, 7), inside, output_size=2, batched=(1,))
inside = Fixed(np.array([[1, 1.25, 0.5, 0.75, 5.5, 4.25, 3], [0, 2, 2, 1, 3.5, 3, 4.5]]))
options = {"output_size": 2, "sampling_ratio": 2, "aligned": True, "batched": (1,)}
add("roi_align", roi_align_in_torch, (2, 3, 5, 6, 7), inside, **options)
for shape, options in [((2, 3, 8), {}), ((2, 6, 7, 5), LAST), ((2, 2, 5, 6, 7), {"spatial_scale": 0.7})]:
    rois = boxes(len(shape) - 2)
    add("roi_pool", None, shape, rois, output_size=3, batched=(1,), integers=True, **options)
    add("roi_align", None, shape, rois, output_size=2, batched=(1,), **options)
for mode in ("max", "max_corner"):
    add("roi_align", None, (2, 3, 6, 7), boxes(2), output_size=(2, 3), mode=mode, aligned=True, batched=(1,))
add("roi_align", None, (2, 8, 4, 6, 7), boxes(3), output_size=(2, 1, 2), position_sensitive=True, batched=(1,))

# Norms


def training_batch_norm(x, mean, variance, *affine):
    """PyTorch's running statistics, given the gradients that it does not track."""
    mean, variance = mean.clone(), variance.clone()
    y, batch = F.batch_norm(x, mean, variance, *affine, training=True), (x.mean((0, 2, 3)), x.var((0, 2, 3)))
    return y, *(new + 0.1 * (part - part.detach()) for new, part in zip((mean, variance), batch, strict=True))


running = Fixed(np.linspace(-1, 1, 3)), Fixed(np.linspace(0.5, 2, 3))
add("batch_norm", training_batch_norm, (2, 3, 4, 21), *running, (3,), (3,), training=True)
add("batch_norm", lambda *x: F.batch_norm(*x).relu(), (2, 3, 4, 5, 6), *running, (3,), (3,), relu=True)
theirs = last(lambda x: F.batch_norm(x, None, None, training=True).relu())
add("batch_norm", theirs, (3, 5, 20), training=True, relu=True, **LAST)
add("batch_norm", None, (4, 2, 3), (3,), positive(3), training=True, convention="onnx", dim=2)
for shape, options in [((2, 6, 50), {}), ((2, 3, 4, 5, 6), LAST)]:
    theirs = (last if options else lambda f: f)(lambda x, w, b: F.group_norm(x, 2, w, b))
    add("group_norm", theirs, shape, (6,), (6,), call=lambda x, *a, o=options: vx.group_norm(x, 2, *a, **o))
add("group_norm", None, (2, 6, 3, 4), (3,), call=lambda x, w: vx.group_norm(x, 3, w, per_group=True))
add("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), (2, 3, 4, 5, 6), (3,), (3,))
add("instance_norm", last(F.instance_norm), (2, 30, 21), **LAST)
theirs = lambda x, w, b: F.layer_norm(x, (3, 21), w, b)  # noqa: E731
add("layer_norm", theirs, (5, 3, 21), (3, 21), (3, 21), call=lambda x, *affine: vx.layer_norm(x, (3, 21), *affine))
add("layer_norm", lambda x: F.layer_norm(x.movedim(1, -1), (7,)).movedim(-1, 1), (2, 7, 30), dim=1)
add("dropout", None, (5, 3, 21), p=0.3, training=True, seed=7)
add("dropout", partial(F.dropout, training=False), (5, 21), training=False)

# Moving data

move = partial(add, integers=True)
move("transpose", lambda x: x.permute(0, 5, 3, 1, 4, 2), (2, 3, 19, 1, 4, 21), dims=(0, -1, 3, 1, 4, 2))
move("transpose", lambda x: x.T, (37, 20))
move("transpose", lambda x: x.transpose(1, -1), (2, 3, 4), dims=1, other=-1)
move("reshape", lambda x: x.reshape(len(x), 4, 15), (2, 3, 20), shape=(None, 4, -1))
move("expand_dims", lambda x: x[:, None, :, None], (2, 3), dim=(1, -1))
move("squeeze", lambda x: x[:, 0], (2, 1, 3, 1), dim=1)
move("squeeze", torch.squeeze, (2, 1, 3, 1))
move("broadcast_to", lambda x: x.expand(2, 3, 20), (3, 1), shape=(2, 3, 20), batched=())
move(
    "slice",
    lambda x: x[:, 1:-1, :40].flip(2)[..., ::2],
    (2, 5, 50),
    start=(1, 39),
    stop=(-1, None),
    step=(1, -2),
    dim=(1, 2),
)
move("slice", lambda x: x[:, None, 1, ..., -1, 2:], (2, 3, 4, 5, 6), call=lambda x: x[:, None, 1, ..., -1, 2:])
move("slice_like", lambda x, _: x[:, :2, :3], (2, 4, 5), (1, 2, 3), dim=(1, -1))
move("repeat", lambda x: x.repeat_interleave(2, -1), (2, 3, 19), repeats=2, dim=-1)
move("repeat", lambda x: x.repeat_interleave(3), (2, 3), repeats=3)
move("tile", lambda x: x.tile(2, 1, 3), (2, 19), dims=(2, 1, 3))
move(
    "concat",
    lambda *x: torch.cat(x, 1),
    (2, 3, 20),
    (2, 0, 20),
    (2, 1, 20),
    call=lambda *x: vx.concat(x, 1),
    batched=(0, 1, 2),
)
move("split", lambda x: x.split(2, -1), (3, 5), split_size_or_sections=2, dim=-1)
move("split", lambda x: x.chunk(3, 1), (2, 6, 20), parts=3, dim=1)
move("pad", lambda x: F.pad(x, (1, 20, 0, 2), value=3), (2, 3, 4, 19), padding=((0, 2), (1, 20)), value=3)
for mode in ("replicate", "reflect", "circular"):
    move("pad", lambda x, mode=mode: F.pad(x, (2,) * 6, mode), (2, 2, 3, 4, 19), padding=2, mode=mode)
for mode in ("reflect", "symmetric", "wrap"):
    move("pad", None, (2, 3, 1, 5), padding=((11, 8), 3), mode=mode, **LAST)
move("depth_to_space", partial(F.pixel_shuffle, upscale_factor=2), (2, 8, 3, 19), block_size=2)
move("space_to_depth", partial(F.pixel_unshuffle, downscale_factor=2), (2, 2, 4, 38), block_size=2)
for options in ({"mode": "DCR"}, LAST):
    move("depth_to_space", None, (2, 16, 2, 3, 8), block_size=2, **options)
    move("space_to_depth", None, (2, 4, 2, 6, 2), block_size=2, **options)
move("depth_to_space", None, (2, 6, 5), block_size=3)

# Elementwise

ANY = (2, 3, 21)
for name in ("add", "subtract", "multiply", "maximum", "minimum", "not_equal", "less", "less_equal", "greater"):
    add(name, getattr(torch, name), ANY, (3, 1), integers=True)
add("add", torch.add, (), (), batched=())
add("equal", torch.eq, lambda rng: rng.integers(3, size=ANY), lambda rng: rng.integers(3, size=21), integers=True)
add("greater_equal", lambda x: x >= 1, ANY, call=lambda x: vx.greater_equal(x, 1), integers=True)
add("subtract", lambda x: 2.5 - x, ANY, call=lambda x: vx.subtract(2.5, x))
add("divide", torch.divide, (2, 1, 21), positive(3, 1))
add("power", torch.pow, positive(*ANY), (21,))
add("power", lambda x: x**3, ANY, call=lambda x: vx.power(x, 3), integers=True)
add("power", lambda x: 1.5**x, ANY, call=lambda x: vx.power(1.5, x))
add("where", torch.where, Fixed(np.arange(21) % 3 == 0), ANY, (3, 1), batched=(1,), integers=True)
add("clip", partial(torch.clip, min=-1, max=2), ANY, min=-1, max=2, integers=True)
add("clip", torch.clip, ANY, (21,), (3, 1))
add("clip", partial(torch.clip, max=0.5), ANY, max=0.5)
add("cast", lambda x: x.double(), ANY, dtype="float64")
add("cast", lambda x: x.short(), ANY, dtype="int16", integers=True)
for name in ("negative", "abs", "sign", "round", "floor", "ceil", "relu"):
    add(name, getattr(torch, name), ANY, integers=True)
for name in ("exp", "erf", "sigmoid", "tanh"):
    add(name, getattr(torch, name), ANY)
for name in ("sqrt", "log"):
    add(name, getattr(torch, name), positive(*ANY))
for name, options in [
    *((name, {}) for name in ("softplus", "silu", "mish", "gelu")),
    ("gelu", {"approximate": "tanh"}),
    ("leaky_relu", {"negative_slope": -0.3}),
    ("elu", {"alpha": 1.5}),
]:
    add(name, partial(getattr(F, name), **options), ANY, **options)
add("prelu", F.prelu, ANY, (3,))
add("prelu", F.prelu, ANY, (1,))
add("prelu", last(F.prelu), ANY, (21,), **LAST)

# Reductions

for name in ("sum", "mean", "amax", "amin", "var"):
    for shape, options in [((2, 5, 37), {"dim": 1}), ((2, 3, 4, 37), {"dim": (-1, 1), "keepdim": True})]:
        add(name, partial(getattr(torch, name), **options), shape, integers=name[0] in "sa", **options)
add("sum", torch.sum, (3, 5, 7))
add("prod", partial(torch.prod, dim=1), (20, 3), dim=1)
for name in ("argmax", "argmin"):
    for shape, options in [((2, 5, 37), {"dim": 1}), ((3, 37), {"dim": -1, "keepdim": True})]:
        add(name, partial(getattr(torch, name), **options), shape, integers=True, **options)
add("argmax", torch.argmax, (3, 5, 7), batched=())
for name in ("softmax", "log_softmax"):
    for shape, dim in [((2, 5, 3, 37), 1), ((19, 70), -1), ((40, 3), 1)]:
        add(name, partial(getattr(F, name), dim=dim), shape, dim=dim)
for classes in (1, 3, 257):
    add("labels", None, (2, classes, 21), call=lambda x: build(Labels(0.5), x=x) if isinstance(x, vx.Value) else None)

# What models bring


def internal(name, theirs, *inputs, op, **options):
    add(name, theirs, *inputs, call=lambda *x: build(op, **dict(zip("ab", x, strict=False))), integers=True, **options)


picks = torch.tensor([[4, 3, 2], [0, 0, -1]])
internal("gather", lambda x: x[:, picks], (2, 5, 19), op=Gather(1, (4, 3, 2, 0, 0, -1), (2, 3)))
internal("expect", lambda x, _: x.clone(), (2, 3, 4), (3, 4), op=Expect((None, 3, None), leading=1))
internal("crop", lambda x: F.pad(x, (-2, 3, 1, -1)), (2, 3, 4, 19), op=Pad(((1, -1), (-2, 3))))
add("lp_norm", lambda x: x.norm(2, (0, 2)), (3, 5, 19), call=lambda x: build(LpNorm((0, -1), p=2), x=x))
tempered = TemperedSoftmax(Softmax(1), 0.3)
add("tempered_softmax", lambda x: F.softmax(x / 0.3, 1), (2, 5, 19), call=lambda x: build(tempered, x=x))
for floors, mode in [(False, "trunc"), (True, "floor")]:
    add(
        "quotient",
        lambda a, b, mode=mode: torch.div((8 * a).long(), b, rounding_mode=mode),
        ANY,
        Fixed(np.array([[-3], [1], [4]])),
        call=lambda a, b, floors=floors: elementwise(Quotient(floors), a=vx.cast(8 * a, "int64"), b=b),
    )


def stretched_to_width(x, like):
    sizes = (build(ShapeOf(), x=like) + 1)._value
    return build(Broadcast((Slot(sizes, 1),), both_ways=True), x=x)


add("sized", lambda x, like: x.expand(2, 3, 6), (2, 3, 1), (4, 5), call=stretched_to_width, integers=True)


def plus_position(x):
    return x + build(Arange(Slot(build(ShapeOf(), x=x)._value, 1)))


add("arange", lambda x: x + torch.arange(19), (2, 19), call=plus_position, integers=True)

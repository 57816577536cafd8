"""The operators that memory bounds, beside PyTorch and the copy ceiling; and the cost of a call on a tiny array."""

import os
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import voxelith as vx
from benchmarks.tables import heading, line
from voxelith.runtime.ceilings import Copier

SETTLE_SECONDS = 0.03  # PyTorch's threads spin for a while after their work.
_LAYOUTS = ("channels_first", "channels_last")


@dataclass(frozen=True)
class Large:
    name: str
    shape: tuple[int, ...]  # channels first
    ours: Callable[..., Any]  # of x, its layout, and `out`
    theirs: Callable[..., Any]
    reads: int = 1  # how often x must be read
    theirs_last: Callable[..., Any] | None = None  # if a channels-last tensor has a faster form


def _channels(layout: str) -> int:
    return 1 if layout == "channels_first" else -1


def _any_layout(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, layout, out: function(x, out=out)


def _along_channels(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, layout, out: function(x, dim=_channels(layout), out=out)


def _on_last_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x.movedim(1, -1)).movedim(-1, 1)


def _pool(kind: str, shape: tuple[int, ...], kernel: int, stride: int) -> Large:
    options = {"kernel_size": kernel, "stride": stride, "padding": (kernel - 1) // 2}
    ours, theirs = getattr(vx, f"{kind}_pool"), getattr(F, f"{kind}_pool{len(shape) - 2}d")
    return Large(
        f"{kind}_pool{len(shape) - 2}d-k{kernel}-s{stride}", shape, partial(ours, **options), partial(theirs, **options)
    )


def _resize(name: str, shape: tuple[int, ...], **options: Any) -> Large:
    return Large(f"resize-{name}", shape, partial(vx.resize, **options), partial(F.interpolate, **options))


def _pad(mode: str) -> Large:
    return Large(f"pad-{mode}", _VOLUME, partial(vx.pad, padding=2, mode=mode), partial(F.pad, pad=(2,) * 6, mode=mode))


def _unfold3d(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's unfold is for images only."""
    windows = F.pad(x, (1,) * 6).unfold(2, 3, 1).unfold(3, 3, 1).unfold(4, 3, 1)
    return windows.permute(0, 1, 5, 6, 7, 2, 3, 4).reshape(len(x), 27 * x.shape[1], -1)


_VOLUME, _ODD, _HALF = (1, 32, 96, 96, 96), (2, 21, 67, 91, 77), (1, 32, 48, 48, 48)
_WEIGHT, _BIAS = np.random.default_rng(1).uniform(0.5, 2, (2, 32)).astype(np.float32)
_OURS = {"weight": _WEIGHT, "bias": _BIAS}
_THEIRS = {name: torch.from_numpy(array) for name, array in _OURS.items()}
_LAYER_NORM = _on_last_axis(partial(F.layer_norm, normalized_shape=(32,), **_THEIRS))

LARGE = [
    *(_pool(kind, _VOLUME, *window) for kind in ("max", "avg") for window in ((2, 2), (3, 2), (3, 1))),
    _pool("max", (8, 64, 223, 223), 3, 2),
    Large(
        "lp_pool3d-p2-k2",
        _ODD,
        partial(vx.lp_pool, norm_type=2, kernel_size=2),
        partial(F.lp_pool3d, norm_type=2, kernel_size=2),
    ),
    Large(
        "adaptive_avg_pool",
        _ODD,
        partial(vx.adaptive_avg_pool, output_size=7),
        partial(F.adaptive_avg_pool3d, output_size=7),
    ),
    Large("global_avg_pool", _VOLUME, vx.global_avg_pool, partial(F.adaptive_avg_pool3d, output_size=1)),
    Large(
        "batch_norm-inference",
        _VOLUME,
        partial(vx.batch_norm, running_mean=_BIAS, running_var=_WEIGHT, **_OURS),
        partial(F.batch_norm, running_mean=_THEIRS["bias"], running_var=_THEIRS["weight"], **_THEIRS),
    ),
    Large(
        "batch_norm-training",
        _ODD,
        partial(vx.batch_norm, training=True),
        partial(F.batch_norm, running_mean=None, running_var=None, training=True),
        reads=2,
    ),
    Large("instance_norm", _VOLUME, partial(vx.instance_norm, **_OURS), partial(F.instance_norm, **_THEIRS), reads=2),
    Large(
        "group_norm",
        _VOLUME,
        partial(vx.group_norm, num_groups=8, **_OURS),
        partial(F.group_norm, num_groups=8, **_THEIRS),
        reads=2,
    ),
    Large("layer_norm-channels", _VOLUME, _along_channels(partial(vx.layer_norm, **_OURS)), _LAYER_NORM, reads=2),
    _resize("nearest-double", _HALF, scale_factor=2),
    _resize("linear-double", _HALF, scale_factor=2, mode="trilinear"),
    _resize("linear-half", _VOLUME, scale_factor=0.5, mode="trilinear"),
    _resize("linear-uneven", _ODD, size=(80, 75, 100), mode="trilinear"),
    _pad("constant"),
    _pad("reflect"),
    Large(
        "softmax",
        _VOLUME,
        _along_channels(vx.softmax),
        partial(F.softmax, dim=1),
        theirs_last=_on_last_axis(partial(F.softmax, dim=-1)),
    ),
    Large(
        "log_softmax",
        _ODD,
        _along_channels(vx.log_softmax),
        partial(F.log_softmax, dim=1),
        theirs_last=_on_last_axis(partial(F.log_softmax, dim=-1)),
    ),
    *(
        Large(name, _VOLUME, _any_layout(getattr(vx, name)), getattr(F, name))
        for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "sigmoid", "tanh")
    ),
    Large("prelu", _VOLUME, partial(vx.prelu, weight=_WEIGHT), partial(F.prelu, weight=_THEIRS["weight"])),
    Large(
        "unfold2d-k3",
        (4, 32, 160, 160),
        partial(vx.unfold, kernel_size=3, padding=1),
        partial(F.unfold, kernel_size=3, padding=1),
    ),
    Large("unfold3d-k3", (1, 8, 48, 48, 48), partial(vx.unfold, kernel_size=3, padding=1), _unfold3d),
]


def report_large(cases: list[Large], threads: int, rounds: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    copier = Copier(threads)
    print("\nMedian time in ms, and share of the copy ceiling; each with the channels first / last:\n")
    heading("case", "input", "Voxelith", "PyTorch", "speed-up over PyTorch's best", "share of the ceiling")
    for case in cases:
        first = np.random.default_rng(0).standard_normal(case.shape, np.float32)
        last = np.ascontiguousarray(np.moveaxis(first, 1, -1))
        theirs = [partial(case.theirs, torch.from_numpy(first))]
        theirs += [partial(case.theirs_last or case.theirs, torch.from_numpy(last).movedim(-1, 1))]
        fresh = [
            partial(case.ours, x, layout=layout, out=None) for x, layout in zip((first, last), _LAYOUTS, strict=True)
        ]
        outs, want = [np.empty(call().shape, np.float32) for call in fresh], theirs[0]().numpy()
        reusing = [partial(call, out=out) for call, out in zip(fresh, outs, strict=True)]
        for got in (reusing[0](), np.moveaxis(reusing[1](), -1, 1)):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, err_msg=case.name)

        times, rates = [[] for _ in range(6)], []
        for _ in range(rounds):
            for seconds, call in zip(times, [*theirs, *fresh, *reusing], strict=True):
                time.sleep(SETTLE_SECONDS)
                seconds.append(timeit.timeit(call, number=1))
            rates.append(copier())
        medians = [statistics.median(seconds) for seconds in times]
        ideal = (case.reads * first.nbytes + want.nbytes) / statistics.median(rates)
        line(
            case.name,
            "×".join(map(str, case.shape)),
            *(" / ".join(f"{1e3 * seconds:.1f}" for seconds in pair) for pair in (medians[2:4], medians[:2])),
            " / ".join(f"{min(medians[:2]) / seconds:.1f}×" for seconds in medians[2:4]),
            " / ".join(f"{ideal / seconds:.0%}" for seconds in medians[4:]),
        )


@dataclass(frozen=True)
class Tiny:
    name: str
    ours: Callable[..., Any]  # of x and a weight
    theirs: Callable[..., Any]


TINY = [
    Tiny("tiny-relu", lambda x, w: vx.relu(x), lambda x, w: F.relu(x)),
    Tiny("tiny-add", lambda x, w: vx.add(x, x), lambda x, w: torch.add(x, x)),
    Tiny("tiny-softmax", lambda x, w: vx.softmax(x, 1), lambda x, w: F.softmax(x, 1)),
    Tiny("tiny-max_pool", lambda x, w: vx.max_pool(x, 2), lambda x, w: F.max_pool3d(x, 2)),
    Tiny("tiny-avg_pool", lambda x, w: vx.avg_pool(x, 2), lambda x, w: F.avg_pool3d(x, 2)),
    Tiny("tiny-instance_norm", lambda x, w: vx.instance_norm(x), lambda x, w: F.instance_norm(x)),
    Tiny("tiny-resize", lambda x, w: vx.resize(x, scale_factor=2), lambda x, w: F.interpolate(x, scale_factor=2)),
    Tiny("tiny-pad", lambda x, w: vx.pad(x, 1), lambda x, w: F.pad(x, (1,) * 6)),
    Tiny("tiny-concat", lambda x, w: vx.concat([x, x], 1), lambda x, w: torch.cat([x, x], 1)),
    Tiny("tiny-conv", lambda x, w: vx.conv(x, w, padding=1), lambda x, w: F.conv3d(x, w, padding=1)),
    Tiny(
        "tiny-conv_transpose",
        lambda x, w: vx.conv_transpose(x, w, stride=2),
        lambda x, w: F.conv_transpose3d(x, w, stride=2),
    ),
]


def report_tiny(cases: list[Tiny]) -> None:
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((1, 2, 4, 4, 4), np.float32), rng.standard_normal((2, 2, 3, 3, 3), np.float32)
    print("\nMedian time of an eager call on 1×2×4×4×4, in µs:\n")
    heading("case", "Voxelith", "PyTorch", "ratio")
    for case in cases:
        calls = partial(case.ours, *arrays), partial(case.theirs, *map(torch.from_numpy, arrays))
        np.testing.assert_allclose(*(call() for call in calls), atol=1e-4, err_msg=case.name)
        rounds = [[timeit.timeit(call, number=200) / 200 for call in calls] for _ in range(25)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        line(case.name, f"{1e6 * ours:.1f}", f"{1e6 * theirs:.1f}", f"{ours / theirs:.1f}×")

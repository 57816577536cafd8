"""Random geometries, layouts and blockings, against the references. Small samples never cut an axis into blocks."""

import os

import numpy as np
import pytest
from helpers import guarded_copy
from samples import Fixed, Sample
from test_ops import graph_of, make, odd_strides, run_both_ways

import voxelith as vx
from voxelith.backend import folds
from voxelith.cpu import contraction, copy, norm, resample, roi, sweep
from voxelith.cpu.jit import runnable_targets
from voxelith.cpu.resample import lowering, unpool
from voxelith.ops import conv
from voxelith.ops.axis_maps import COORDINATES, ROUNDINGS
from voxelith.runtime import plan

pytestmark = pytest.mark.usefixtures("guarded_memory")

BLOCKINGS = [
    (conv, "_MOST_COLUMNS", 0),
    (sweep, "_TASK_ELEMENTS", 100),
    (sweep, "_COLUMNS", (16, 16)),
    (sweep, "_LEAST_PAIRED", 1),
    (sweep, "_LONGEST_WHOLE_TASK", 20),
    (sweep, "_SHARE_ELEMENTS", 50),
    (copy, "_TASK_ELEMENTS", 100),
    (copy, "_TRANSPOSED_ROWS", 8),
    (lowering, "_TASK_ELEMENTS", (100, 100)),
    (lowering, "_PLANE_ELEMENTS", 100),
    (lowering, "_MOST_SOURCES", 2),
    (norm, "_SHORT_RUN", 3),
    (resample.columns, "_LONGEST_ROW", 60),
    (resample.columns, "_ROW_ELEMENTS", 40),
    (resample.columns, "_MOST_TABLE_ENTRIES", 20),
    (folds, "_LONGEST_NARROW_SUM", 18),
    (unpool, "_BLOCK_ELEMENTS", 20),
    (roi, "_BLOCK_ELEMENTS", 20),
    (contraction, "_MOST_ROWS", 3),
    (contraction, "_MOST_COLUMNS", 7),
    (contraction, "_LEAST_RUNS", 1),
]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def numbers(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def image(rng, channels=None):
    """A shape, its number of spatial axes, and its layout."""
    axes = pick(rng, 1, 2, 3)
    shape = [
        pick(rng, 1, 2),
        channels or pick(rng, 1, 3, 18),
        *numbers(rng, 1, 6, axes - 1),
        int(rng.integers(1, 300 // axes**2)),
    ]
    if rng.integers(2):
        return tuple(shape), axes, {}
    return (shape[0], *shape[2:], shape[1]), axes, {"layout": "channels_last"}


def window(rng, axes):
    kernel, dilation = numbers(rng, 1, 4, axes), numbers(rng, 1, pick(rng, 1, 3), axes)
    pads = [numbers(rng, 0, (k - 1) * d, 2) for k, d in zip(kernel, dilation, strict=True)]
    stride = numbers(rng, 1, pick(rng, 2, 6), axes)
    return kernel, {"stride": stride, "dilation": dilation, "padding": pick(rng, pads, pads, "same", "same_lower")}


def pooling(rng):
    shape, axes, layout = image(rng)
    kernel, options = window(rng, axes)
    options |= layout | {"ceil_mode": pick(rng, False, True, "full")}
    function, more = pick(
        rng,
        (vx.max_pool, {"return_indices": pick(rng, False, True)}),
        (vx.avg_pool, {"count_include_pad": pick(rng, False, True)}),
        (vx.sum_pool, {}),
        (vx.lp_pool, {"norm_type": 2}),
    )
    return lambda x: function(x, kernel_size=kernel, **options, **more), shape


def adaptive(rng):
    shape, axes, layout = image(rng)
    size, function = (
        (*numbers(rng, 1, 4, axes - 1), pick(rng, 1, 3, 41)),
        pick(rng, vx.adaptive_avg_pool, vx.adaptive_max_pool),
    )
    return lambda x: function(x, size, **layout), shape


def resizing(rng):
    shape, axes, layout = image(rng)
    options = pick(
        rng, {"size": (*numbers(rng, 1, 7, axes - 1), int(rng.integers(1, 99)))}, {"scale_factor": pick(rng, 1, 1.3, 2)}
    )
    options |= {"mode": pick(rng, "nearest", "linear"), "coordinates": pick(rng, *COORDINATES)}
    options |= {"nearest_mode": pick(rng, *ROUNDINGS)}
    return lambda x: vx.resize(x, **options, **layout), shape


def padding(rng):
    shape, axes, layout = image(rng)
    pads, mode = (
        [numbers(rng, 0, 9, 2) for _ in range(axes)],
        pick(rng, "constant", "edge", "reflect", "symmetric", "wrap"),
    )
    return lambda x: vx.pad(x, pads, mode, **layout), shape


def columns(rng):
    shape, axes, layout = image(rng, 2)
    (kernel, options), size = window(rng, axes), shape[1:-1] if layout else shape[2:]
    return lambda x: (
        y := vx.unfold(x, kernel, **options, **layout),
        vx.fold(y, size, kernel, **options, **layout),
    ), shape


def convolution(rng):
    groups, channels, filters = pick(rng, 1, 2), pick(rng, 1, 3), pick(rng, 1, 2, 5)
    shape, axes, layout = image(rng, groups * channels)
    kernel, options = window(rng, axes)
    function, weight = pick(
        rng, (vx.conv, (groups * filters, channels)), (vx.conv_transpose, (groups * channels, filters))
    )
    return lambda *x: function(*x, groups=groups, **options, **layout), shape, weight + kernel, (groups * filters,)


def regions(rng):
    shape, axes, layout = image(rng, pick(rng, 1, 3))
    sizes = np.array(shape[1:-1] if layout else shape[2:])[::-1]
    corners = np.sort(rng.uniform(-0.3, 1.3, (3, 2, axes)), 1) * sizes
    boxes = Fixed(np.column_stack([rng.integers(shape[0], size=3), corners.reshape(3, -1)]))
    options = {"aligned": pick(rng, False, True), "sampling_ratio": pick(rng, -1, 2)}
    (function, options), size = pick(rng, (vx.roi_pool, {}), (vx.roi_align, options)), numbers(rng, 1, 3, axes)
    return lambda *x: function(*x, size, **options, **layout), shape, boxes


def reduction(rng):
    shape = tuple(pick(rng, 1, 3, 9, 40) for _ in range(pick(rng, 1, 2, 3)))
    dim = tuple(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist())
    function = pick(rng, vx.sum, vx.mean, vx.amax, vx.argmin)
    return lambda x: (function(x, dim), vx.softmax(x, dim[0])), shape


def normalisation(rng):
    shape = tuple(pick(rng, 3, 9, 40) for _ in range(pick(rng, 2, 3)))
    dim = tuple(sorted(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist()))
    weight = tuple(shape[axis] for axis in dim)
    return lambda x, w, b: vx.layer_norm(x, None, w, b, dim=dim), shape, weight, weight


def products(rng):
    rows, inner, columns = (pick(rng, 1, 2, 7, 33) for _ in range(3))
    inner = pick(rng, inner, 2500)
    return vx.matmul, (2, rows, inner), pick(rng, (inner, columns), (2, inner, columns))


FAMILIES = [pooling, adaptive, resizing, padding, columns, convolution, regions, reduction, normalisation, products]


@pytest.mark.parametrize("seed", range(int(os.environ.get("VOXELITH_SEEDS", 12))))
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for module, name, value in BLOCKINGS:
        if rng.integers(3):
            monkeypatch.setattr(module, name, value)
    monkeypatch.setenv("VOXELITH_TARGET", pick(rng, *runnable_targets()).name)
    monkeypatch.setattr(plan, "_THREAD_CYCLES", 0)
    while True:
        function, *inputs = family(rng)
        sample, dtype = Sample(function, None, tuple(inputs)), pick(rng, np.float32, np.float32, np.float64)
        arrays = make(sample, dtype, seed)
        try:
            graph_of(sample, arrays)
        except vx.ShapeError:  # The window does not fit.
            continue
        run_both_ways(sample, arrays, dtype, pick(rng, guarded_copy, guarded_copy, odd_strides))
        return

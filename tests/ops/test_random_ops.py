"""Random geometries, layouts and blockings, against the references. Small samples never cut an axis into blocks.

A family draws from `rng` what kernels are specialised on, and from `sizes` what they take as arguments. Compiling takes
far longer than running, so one draw of the first serves many of the second.
"""

import itertools
import os
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import scaled
from tests.ops.test_ops import assert_close, by_reference, graph_of, make, odd_strides, run_both_ways
from tests.support.helpers import guarded_copy
from tests.support.samples import Fixed, Sample
from voxelith.backends.common import reducers
from voxelith.backends.cpu.driver import linking
from voxelith.backends.cpu.jit import runnable_targets
from voxelith.backends.cpu.kernels import contraction, copy, elementwise, grid_sample, norm, resample, roi, sweep
from voxelith.backends.cpu.kernels.resample import lowering, unpool
from voxelith.ops import conv
from voxelith.ops.axis_maps import COORDINATES, ROUNDINGS
from voxelith.ops.grid_sample import MODES, PADDING_MODES

pytestmark = pytest.mark.usefixtures("guarded_memory")

BLOCKINGS = [
    (conv, "_MOST_COLUMNS", 0),
    (sweep, "_TASK_ELEMENTS", 100),
    (sweep, "_COLUMNS", (16, 16)),
    (sweep, "LEAST_PAIRED", 1),
    (elementwise, "_LEAST_REPEATING", 1),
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
    (reducers, "_LONGEST_NARROW_SUM", 18),
    (unpool, "_BLOCK_ELEMENTS", 20),
    (roi, "_BLOCK_ELEMENTS", 20),
    (grid_sample, "_RUN", 16),
    (grid_sample, "_MOST_BLOCK_ELEMENTS", 20),
    (grid_sample, "_MOST_NARROW_TERMS", 0),
    (contraction, "_MOST_ROWS", 3),
    (contraction, "_MOST_COLUMNS", 7),
    (contraction, "_LEAST_RUNS", 1),
]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def numbers(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def image(rng, sizes, channels=None):
    """A shape, its number of spatial axes, and its layout."""
    axes = pick(rng, 1, 2, 3)
    shape = [
        pick(sizes, 1, 2),
        channels or pick(rng, 1, 3, 18),
        *numbers(sizes, 1, 6, axes - 1),
        int(sizes.integers(1, 300 // axes**2)),
    ]
    if rng.integers(2):
        return tuple(shape), axes, {}
    return (shape[0], *shape[2:], shape[1]), axes, {"layout": "channels_last"}


def window(rng, sizes, axes):
    kernel, dilation = numbers(rng, 1, 4, axes), numbers(rng, 1, pick(rng, 1, 3), axes)
    pads = [numbers(sizes, 0, (k - 1) * d, 2) for k, d in zip(kernel, dilation, strict=True)]
    stride = numbers(rng, 1, pick(rng, 2, 6), axes)
    return kernel, {"stride": stride, "dilation": dilation, "padding": pick(sizes, pads, pads, "same", "same_lower")}


def pooling(rng, sizes):
    shape, axes, layout = image(rng, sizes)
    kernel, options = window(rng, sizes, axes)
    options |= layout | {"ceil_mode": pick(sizes, False, True, "full")}
    function, more = pick(
        rng,
        (vx.max_pool, {"return_indices": pick(rng, False, True)}),
        (vx.avg_pool, {"count_include_pad": pick(rng, False, True)}),
        (vx.sum_pool, {}),
        (vx.lp_pool, {"norm_type": 2}),
    )
    return lambda x: function(x, kernel_size=kernel, **options, **more), shape


def adaptive(rng, sizes):
    shape, axes, layout = image(rng, sizes)
    size, function = (
        (*numbers(sizes, 1, 4, axes - 1), pick(sizes, 1, 3, 41)),
        pick(rng, vx.adaptive_avg_pool, vx.adaptive_max_pool),
    )
    return lambda x: function(x, size, **layout), shape


def resizing(rng, sizes):
    shape, axes, layout = image(rng, sizes)
    options = pick(
        rng,
        {"size": (*numbers(sizes, 1, 7, axes - 1), int(sizes.integers(1, 99)))},
        {"scale_factor": pick(rng, 1, 1.3, 2)},
    )
    options |= {"mode": pick(rng, "nearest", "linear", "cubic"), "coordinates": pick(sizes, *COORDINATES)}
    options |= {"nearest_mode": pick(sizes, *ROUNDINGS), "exclude_outside": pick(sizes, False, True)}
    return lambda x: vx.resize(x, **options, **layout), shape


def padding(rng, sizes):
    shape, axes, layout = image(rng, sizes)
    pads, mode = (
        [numbers(sizes, 0, 9, 2) for _ in range(axes)],
        pick(rng, "constant", "edge", "reflect", "symmetric", "wrap"),
    )
    return lambda x: vx.pad(x, pads, mode, **layout), shape


def columns(rng, sizes):
    shape, axes, layout = image(rng, sizes, 2)
    (kernel, options), size = window(rng, sizes, axes), shape[1:-1] if layout else shape[2:]
    return lambda x: (
        y := vx.unfold(x, kernel, **options, **layout),
        vx.fold(y, size, kernel, **options, **layout),
    ), shape


def convolution(rng, sizes):
    groups, channels, filters = pick(rng, 1, 2), pick(rng, 1, 3), pick(rng, 1, 2, 5)
    shape, axes, layout = image(rng, sizes, groups * channels)
    kernel, options = window(rng, sizes, axes)
    function, weight = pick(
        rng, (vx.conv, (groups * filters, channels)), (vx.conv_transpose, (groups * channels, filters))
    )
    return lambda *x: function(*x, groups=groups, **options, **layout), shape, weight + kernel, (groups * filters,)


def regions(rng, sizes):
    shape, axes, layout = image(rng, sizes, pick(rng, 1, 3))
    lengths = np.array(shape[1:-1] if layout else shape[2:])[::-1]
    corners = np.sort(sizes.uniform(-0.3, 1.3, (3, 2, axes)), 1) * lengths
    boxes = Fixed(np.column_stack([sizes.integers(shape[0], size=3), corners.reshape(3, -1)]))
    options = {"aligned": pick(rng, False, True), "sampling_ratio": pick(rng, -1, 2)}
    (function, options), size = pick(rng, (vx.roi_pool, {}), (vx.roi_align, options)), numbers(rng, 1, 3, axes)
    return lambda *x: function(*x, size, **options, **layout), shape, boxes


def sampling(rng, sizes):
    axes = pick(rng, 2, 3)
    shape, outputs = (pick(sizes, 1, 2), pick(rng, 1, 3), *numbers(sizes, 1, 9, axes)), numbers(sizes, 1, 7, axes)
    modes = pick(rng, *MODES[: 5 - axes]), pick(rng, *PADDING_MODES), pick(rng, False, True)
    # Sixty-fourths are exact in every dtype, so the kernels and the reference choose the same cells.
    grid = shape[0], *outputs, axes
    return lambda *x: vx.grid_sample(*x, *modes), shape, lambda values: values.integers(-100, 101, grid) / 64


def reduction(rng, sizes):
    shape = tuple(pick(sizes, 1, 3, 9, 40, *numbers(sizes, 2, 50, 2)) for _ in range(pick(rng, 1, 2, 3)))
    dim = tuple(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist())
    function = pick(rng, vx.sum, vx.mean, vx.amax, vx.argmin)
    # A lone sum that cancels has no relative accuracy, in the reference either.
    return lambda x: (function(x, dim), vx.softmax(x, dim[0])), lambda values: values.uniform(0.5, 8, shape)


def normalisation(rng, sizes):
    shape = tuple(pick(sizes, 3, 9, 40, *numbers(sizes, 3, 50, 2)) for _ in range(pick(rng, 2, 3)))
    dim = tuple(sorted(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist()))
    weight = tuple(shape[axis] for axis in dim)
    return lambda x, w, b: vx.layer_norm(x, None, w, b, dim=dim), shape, weight, weight


def products(rng, sizes):
    rows, inner, columns = (pick(sizes, 1, 2, 7, 33, *numbers(sizes, 2, 50, 2)) for _ in range(3))
    inner = pick(rng, inner, 2500)
    return vx.matmul, (2, rows, inner), pick(rng, (inner, columns), (2, inner, columns))


def box(rng, sizes):
    return (*numbers(sizes, 1, 5, rng.integers(4)), int(sizes.integers(1, 70)))


def arithmetic(rng, sizes):
    shape = box(rng, sizes)
    first, second = (tuple(pick(rng, size, size, 1) for size in shape[pick(rng, 0, 0, 1) :]) for _ in range(2))
    binary = pick(rng, vx.add, vx.subtract, vx.multiply, vx.maximum, lambda a, b: vx.where(a > b, a, -b))
    unary = pick(rng, vx.relu, vx.abs, vx.sigmoid, vx.tanh, vx.gelu, vx.softplus, vx.elu)
    return lambda a, b: binary(unary(a), b), first, second


def moving(rng, sizes):
    shape = box(rng, sizes)
    axis, order, count = int(rng.integers(len(shape))), rng.permutation(len(shape)).tolist(), pick(rng, 2, 3)
    cuts = tuple(slice(pick(rng, None, 1, -2), None, pick(rng, 1, 1, 2, 3, -1)) for _ in shape)
    return pick(
        rng,
        lambda x: vx.transpose(x, order),
        lambda x: vx.reshape(vx.transpose(x, order), -1),
        lambda x: vx.slice(x, *([getattr(cut, name) for cut in cuts] for name in ("start", "stop", "step"))),
        lambda x: vx.concat([x] * count, axis),
        lambda x: vx.repeat(x, count, axis),
        lambda x: vx.tile(x, count),
    ), shape


FAMILIES = [pooling, adaptive, resizing, padding, columns, convolution, regions, reduction, normalisation, products]
FAMILIES += [arithmetic, moving, sampling]
SEEDS = int(os.environ.get("VOXELITH_SEEDS", scaled(12, 16)))
CONFIGURATIONS = scaled(1, 240)  # for each family and seed


def configurations(family, seed, dtype):
    sizes = np.random.default_rng([seed, 1])
    while True:
        function, *inputs = family(np.random.default_rng([seed, 2]), sizes)
        arrays = make(sample := Sample(function, None, tuple(inputs)), dtype, sizes)
        with suppress(vx.ShapeError):  # The window does not fit.
            yield sample, arrays, graph_of(sample, arrays)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.one_in(4)
def test_family(family, seed, monkeypatch, record_property):
    record_property("configurations", CONFIGURATIONS)
    rng = np.random.default_rng(seed)
    for module, name, value in BLOCKINGS:
        if rng.integers(3):
            monkeypatch.setattr(module, name, value)
    monkeypatch.setenv("VOXELITH_TARGET", pick(rng, *runnable_targets()).name)
    monkeypatch.setattr(linking, "JOINING_CYCLES", 1e-9)
    monkeypatch.setattr(linking, "WAKING_CYCLES", 1e-9)
    dtype, layout = pick(rng, np.float32, np.float32, np.float64), pick(rng, guarded_copy, guarded_copy, odd_strides)
    drawn = itertools.islice(configurations(family, seed, dtype), CONFIGURATIONS)
    for number, (sample, arrays, graph) in enumerate(drawn):
        if number % 60 == 0:  # Gradients have many more kernels.
            run_both_ways(sample, arrays, dtype, layout)
        else:
            given = [guarded_copy(x, at_end=number % 2) if layout is guarded_copy else layout(x) for x in arrays]
            assert_close(graph(*given), by_reference(graph._ir, arrays), dtype)


def test_samples_far_into_a_long_box_keep_their_precision():
    box = Fixed(np.array([[0, 1.3, 8887.7]]))
    sample = Sample(partial(vx.roi_align, output_size=7, sampling_ratio=3), None, ((1, 1, 9000), box))
    run_both_ways(sample, make(sample, np.float32), np.float32)

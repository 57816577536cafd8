"""The registry's harness, and random geometries, on the CUDA back end."""

import os

import ml_dtypes
import numpy as np
import pytest

import voxelith as vx
from tests.backends.cuda.on_gpu import channels_last, dense, fetch, run_both_ways, some, unaligned
from tests.ops.test_grid_sample import SAMPLING_MODES, wild_sample
from tests.ops.test_ops import ALL, assert_close, graph_of, make, odd_strides, sources
from tests.ops.test_random_ops import FAMILIES, pick
from tests.support.samples import SAMPLES, Sample
from voxelith.backends.cuda import kernel, resample, sweep
from voxelith.backends.cuda.compiling import is_interpreted
from voxelith.ops import conv

pytestmark = pytest.mark.usefixtures("gpu")

NAMES = list(ALL)
HALVES = (np.float16, np.float16 if is_interpreted() else ml_dtypes.bfloat16)
BLOCKINGS = [
    (conv, "_MOST_COLUMNS", 0),
    (kernel, "_NARROW_LIMIT", 0),
    (sweep, "BOX_ELEMENTS", 256),
    (sweep, "_LEAST_STEPS", 1),
    (resample, "_MOST_TERMS_AT_ONCE", 4),
]


@pytest.mark.parametrize("name", NAMES)
def test_against_the_references_and_the_cpu(name):
    arrays = make(sample := ALL[name], np.float32)
    outputs, seeds, gradients = run_both_ways(sample, arrays, np.float32)
    on_cpu, pullback = vx.vjp(graph_of(sample, arrays), *arrays)
    assert_close(outputs, on_cpu, np.float32, slack=2)
    assert_close(gradients, [pullback(tuple(seeds))[index] for index in sources(sample)], np.float32, slack=4)


@pytest.mark.parametrize("name", some(NAMES, 5))
def test_float64_at_odd_strides(name, gpu):
    run_both_ways(ALL[name], make(ALL[name], np.float64), np.float64, lambda x: gpu.upload(odd_strides(x)))


@pytest.mark.parametrize("name", some(NAMES[::-1], 5))
def test_halves_with_channels_last(name):
    dtype = HALVES[NAMES.index(name) % 2]
    run_both_ways(ALL[name], make(ALL[name], dtype), dtype, channels_last)


@pytest.mark.parametrize("name", some(NAMES, 3))
def test_integers(name):
    dtypes = (np.int16, np.uint8, np.int64, np.int32) if (sample := ALL[name]).integers else (np.int16,)
    dtype = dtypes[NAMES.index(name) % len(dtypes)]
    dtype = np.int8 if dtype == np.uint8 and sample in SAMPLES["clip"] else dtype
    run_both_ways(sample, make(sample, dtype), dtype, unaligned)


@pytest.mark.parametrize("name", NAMES)
def test_empty_batch(name):
    arrays = [x[:0] if index in ALL[name].batched else x for index, x in enumerate(make(ALL[name], np.float32))]
    run_both_ways(ALL[name], arrays, np.float32)


@pytest.mark.parametrize("seed", some(range(int(os.environ.get("VOXELITH_SEEDS", 9))), 3))
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for module, name, value in BLOCKINGS:
        if rng.integers(2):
            monkeypatch.setattr(module, name, value)
    while True:
        function, *inputs = family(rng, rng)
        sample, dtype = Sample(function, None, tuple(inputs)), pick(rng, np.float32, np.float32, np.float64)
        arrays = make(sample, dtype, seed)
        try:
            graph_of(sample, arrays)
        except vx.ShapeError:  # The window does not fit.
            continue
        run_both_ways(sample, arrays, dtype, pick(rng, dense, channels_last, unaligned))
        return


@pytest.mark.parametrize(
    "function",
    [
        vx.relu,
        vx.gelu,
        vx.tanh,
        vx.exp,
        vx.abs,
        vx.amax,
        vx.argmax,
        lambda x: vx.max_pool(x, 2),
        lambda x: vx.divide(1, x),
    ],
)
def test_special_values_as_on_the_cpu(function):
    x = np.float32([[[0, -0.0, 1e-42, -1e-42, np.inf, -np.inf, -np.inf, -np.inf, 3e38, np.nan, 88, -104]]])
    np.testing.assert_allclose(fetch(function(dense(x)))[0], function(x), rtol=1e-6)


def test_a_norm_keeps_its_digits_beside_a_large_mean(rng):
    x = (1e4 + rng.standard_normal((1, 2, 20, 30, 40))).astype(np.float32)
    assert_close(fetch(vx.instance_norm(dense(x))), vx.instance_norm(x.astype(float)), np.float32)


def test_linear_resizing_keeps_a_constant_to_the_bit(rng):
    levels = rng.standard_normal((2, 5, 1, 1, 1), np.float32)
    (y,) = fetch(vx.resize(dense(np.broadcast_to(levels, (2, 5, 3, 4, 5))), (7, 6, 11), mode="linear"))
    assert (y == levels).all()


@pytest.mark.parametrize("options", some(SAMPLING_MODES, 2), ids=str)
def test_wild_coordinates_as_on_the_cpu(options, rng):
    x, grid = wild_sample(rng, options[0])
    y, pullback = vx.vjp(lambda *arrays: vx.grid_sample(*arrays, *options[1:]), x, grid)
    found, on_gpu = vx.vjp(lambda *arrays: vx.grid_sample(*arrays, *options[1:]), dense(x), dense(grid))
    dy = rng.standard_normal(y.shape, np.float32)
    assert_close(fetch([found, *on_gpu(dense(dy))]), [y, *pullback(dy)], np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_in_fixed_point_keep_each_cell_s_own_digits_and_infinities(dtype):
    limits, inf = np.finfo(dtype), np.inf
    terms = [[limits.max / 3, -limits.max / 7], [limits.tiny * 1e9, limits.tiny * 3e9], [1 / 3, 1e-5], [0, 0]]
    terms = np.array([*terms, [inf, 1], [-inf, -inf], [inf, -inf], [np.nan, inf]], dtype)
    grid = np.stack(np.meshgrid([0, 0], np.linspace(-1, 1, len(terms))), -1)[None].astype(dtype)
    x = np.zeros((1, 1, len(terms), 1), dtype)
    _, pullback = vx.vjp(lambda x: vx.grid_sample(x, grid, "nearest", align_corners=True), dense(x))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(fetch(pullback(dense(terms[None, None])))[0].ravel(), terms.sum(1), limits.eps)


def test_a_single_sample(rng):
    arrays = [rng.standard_normal((1, 3, 4, 5), np.float32), np.float32([[[[0.3, -0.4]]]])]
    run_both_ways(Sample(vx.grid_sample, None, (None, None)), arrays, np.float32)


def test_bad_boxes_are_refused_in_main_memory_and_give_nan_on_the_gpu():
    x, boxes = np.ones((1, 1, 4, 4), np.float32), np.float32([[0, 0, 0, 2, 2], [3, 0, 0, 2, 2], [0, np.inf, 0, 2, 2]])
    with pytest.raises(vx.ArgumentError):
        vx.roi_align(dense(x), boxes, 1)
    np.testing.assert_array_equal(fetch(vx.roi_align(dense(x), dense(boxes), 1))[0].ravel(), [1, np.nan, np.nan])

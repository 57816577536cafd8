"""What the documentation promises of convolution, through the public interface."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import voxelith as vx
from tests.support.helpers import compiled_conv, kernels, normal, reference_conv, relative_error, steps
from voxelith.backends.cpu import schedule as kernel
from voxelith.backends.cpu.kernels.conv.layer import TransposedAxis
from voxelith.backends.cpu.kernels.conv.transforms import STRIDED_TRANSFORMS, TRANSFORMS, transposed_transforms

# Layers for which the cost model chooses each Winograd scheme: channels, size, and how its description ends.
FEW, MANY = (6, (12, 13, 64), ")"), (64, (12, 13, 11), "channels last")
each_scheme = pytest.mark.parametrize(("channels", "size", "ending"), [FEW, MANY], ids=["rows", "channels"])


def winograd_steps(run, x):
    return [step for step in kernels(run, x) if step.startswith("Winograd")]


@pytest.mark.parametrize(
    "transform", [t for options in (*TRANSFORMS.values(), STRIDED_TRANSFORMS) for t in options], ids=str
)
def test_transforms_are_exact_in_fractions(transform):
    a, g, b = (np.array(matrix, Fraction) for matrix in transform.matrices)
    for tap, position in np.ndindex(transform.taps, transform.points):
        meets = [position == i * transform.stride + tap for i in range(transform.outputs)]
        assert list(a @ (g[transform.weight_numbers, tap] * b[:, position])) == meets


@pytest.mark.parametrize(("stride", "taps"), [(1, 2), (1, 3), (2, 2), (2, 3), (2, 4)])
def test_transposed_transforms_are_exact_in_fractions(stride, taps):
    for lead in range(taps - stride, taps):
        for transform in transposed_transforms(TransposedAxis(stride, taps, lead)):
            a, g, b = (np.array(matrix, Fraction) for matrix in transform.matrices)
            for tap, position in np.ndindex(taps, transform.inputs):
                meets = [output + lead == position * stride + tap for output in range(transform.outputs)]
                assert list(a @ (g[transform.weight_numbers, tap] * b[:, position])) == meets


@pytest.mark.parametrize("stride", [2, (1, 2, 2)])
def test_a_strided_layer_keeps_the_promises_in_winograd_form(rng, stride):
    x, w = np.maximum(normal(rng, 1, 64, 23, 31, 32), 0), normal(rng, 128, 64, 3, 3, 3)
    runs = [compiled_conv(w, padding=1, stride=stride, threads=threads) for threads in (1, 3)]
    assert "in phases" in winograd_steps(runs[0], x)[0]
    assert relative_error(runs[0](x), reference_conv(x, w, padding=1, stride=stride)) < 1e-5
    x[0, 1, 0, 0, 0], x[0, 2, 7, 6, 5], x[0, 0, -1, -1, -1] = np.nan, np.inf, -np.inf
    np.testing.assert_allclose(runs[0](x), reference_conv(x, w, padding=1, stride=stride), atol=1e-3, equal_nan=True)
    assert runs[0](x).tobytes() == runs[1](x).tobytes()


@pytest.mark.parametrize("algorithm", ["auto", "direct"])
@pytest.mark.parametrize(
    ("channels", "filters", "k", "size"),
    [(21, 21, 3, (12, 12, 32)), (512, 32, 3, (8, 8, 8)), (32, 32, 5, (10, 10, 10)), (256, 4, 7, (7, 7, 16))],
)
def test_error_on_network_layers(rng, channels, filters, k, size, algorithm):
    x, w = np.maximum(normal(rng, 1, channels, *size), 0), normal(rng, filters, channels, k, k, k)
    y = compiled_conv(w, padding="same", algorithm=algorithm)(x)
    assert relative_error(y, reference_conv(x, w, padding="same")) < 1e-5


@each_scheme
def test_winograd_error_at_a_voxel_is_bounded_by_its_tile(rng, channels, size, ending):
    x, w = normal(rng, 1, channels, *size), normal(rng, channels, channels, 3, 3, 3)
    x *= np.where(rng.random(size) < 0.002, 1e6, 1)
    run = compiled_conv(w, padding=1)
    assert winograd_steps(run, x)[0].endswith(ending)
    # A tile that holds a voxel reads at most four voxels to either side of it.
    nearby = sliding_window_view(np.pad(np.abs(x[0]).max(0), 4), (9, 9, 9)).max((3, 4, 5))
    bound = 1e-4 * np.abs(w).sum((1, 2, 3, 4)).reshape(-1, 1, 1, 1) * nearby
    assert (np.abs(run(x) - reference_conv(x, w, padding=1))[0] < bound).all()


@each_scheme
def test_whole_numbers_stay_exact(rng, channels, size, ending):
    x = rng.integers(0, 256, (1, channels, *size)).astype(np.float32)
    w = rng.integers(-9, 10, (channels, channels, 3, 3, 3)).astype(np.float32)
    want = reference_conv(x, w, padding=1)
    assert np.array_equal(vx.conv(x, w, padding=1), want)
    assert np.array_equal(compiled_conv(w, padding=1)(x), want)
    # The same eager call, on the same array, with weights that now allow Winograd; and then with it ruled out.
    w /= 4
    assert relative_error(vx.conv(x, w, padding=1), want / 4) < 1e-5
    assert np.array_equal(vx.conv(x, w, padding=1, algorithm="direct"), want / 4)
    graph = vx.Graph(vx.conv(vx.input("x"), w, padding=1))
    assert np.array_equal(vx.compile(graph, algorithm="direct")(x), want / 4)
    assert np.array_equal(vx.predict(graph, x[0], algorithm="direct"), want[0] / 4)


@pytest.mark.parametrize(("channels", "groups", "is_winograd"), [(4, 1, False), (8, 2, False), (5, 1, True)])
def test_few_channels_a_group_go_direct(rng, channels, groups, is_winograd):
    run = compiled_conv(normal(rng, 16, channels // groups, 3, 3, 3), padding=1, groups=groups)
    assert bool(winograd_steps(run, np.empty((1, channels, 64, 64, 64), np.float32))) == is_winograd


@pytest.mark.parametrize(("size", "is_winograd"), [(16, False), (128, True)])
def test_a_volume_too_small_for_its_dilation_goes_direct(rng, every_target, size, is_winograd):
    run = compiled_conv(normal(rng, 30, 30, 3, 3, 3), padding=16, dilation=16)
    assert bool(winograd_steps(run, np.empty((1, 30, size, size, size), np.float32))) == is_winograd


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_a_pointwise_layer_is_one_matrix_product(rng, layout):
    x, w = normal(rng, 2, 32, 32, 32, 32), normal(rng, 32, 32, 1, 1, 1)
    run = compiled_conv(w, layout=layout)
    assert [step.split(",")[0] for step in steps(run, x)] == ["matrix product"]
    assert relative_error(run(x), reference_conv(x, w, layout=layout)) < 1e-6


@pytest.mark.parametrize("activation", [None, vx.relu, vx.elu, vx.sigmoid])
@each_scheme
def test_nan_and_infinity_reach_what_they_reach_directly(rng, channels, size, ending, activation):
    x, w, b = normal(rng, 2, channels, *size), normal(rng, channels, channels, 3, 3, 3), normal(rng, channels)
    x[0, 1, 0, 0, 0], x[0, 2, 7, 6, 5], x[1, 0, -1, -1, -1], x[1, 3, 4, 4, 4] = np.nan, np.inf, -np.inf, np.nan
    y = vx.conv(vx.input("x"), w, b, padding=1)
    run = vx.compile(vx.Graph(activation(y) if activation else y))
    assert winograd_steps(run, x)[0].endswith(ending)
    want = reference_conv(x, w, b, padding=1)
    want = activation(want) if activation else want
    np.testing.assert_allclose(run(x), want, atol=1e-3, equal_nan=True)
    assert np.isfinite(run(np.ones_like(x))).all()


@each_scheme
def test_large_inputs_that_overflow_a_transform_still_give_their_sums(rng, channels, size, ending):
    x, w = 3e38 * np.sign(normal(rng, 1, channels, *size)), 1e-4 * normal(rng, channels, channels, 3, 3, 3)
    assert relative_error(compiled_conv(w, padding=1)(x), reference_conv(x, w, padding=1)) < 1e-5


def test_a_nan_weight_spoils_only_its_filter(rng):
    x, w = normal(rng, 1, 8, 12, 12, 32), normal(rng, 8, 8, 3, 3, 3)
    w[3, 0, 0, 0, 0] = np.nan
    np.testing.assert_allclose(vx.conv(x, w), reference_conv(x, w), atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("algorithm", ["auto", "direct"])
@each_scheme
def test_results_are_the_same_bits_for_any_thread_count(rng, channels, size, ending, algorithm):
    x, w = normal(rng, 2, channels, *size), normal(rng, channels, channels, 3, 3, 3)
    x[1, 0, 5, 5, 5] = np.nan
    results = [compiled_conv(w, padding=1, threads=n, algorithm=algorithm)(x).tobytes() for n in (1, 1, 2, 3, 64)]
    assert len(set(results)) == 1


def test_denormals_are_flushed_inside_and_not_outside(every_target):
    tiny = np.full((1, 1, 40), 1e-40, np.float32)
    assert not compiled_conv(np.ones((1, 1, 1), np.float32), threads=1)(tiny).any()
    assert (tiny * np.float32(2)).view(np.int32).all()


def test_a_new_size_needs_no_new_kernel(rng):
    run = compiled_conv(normal(rng, 6, 6, 3, 3, 3), padding=1)
    run(normal(rng, 1, 6, 16, 16, 64))
    compiled = kernel.compile_schedule.cache_info().misses
    run(normal(rng, 2, 6, 19, 23, 127))
    assert kernel.compile_schedule.cache_info().misses == compiled

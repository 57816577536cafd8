"""Each convolution kernel at sizes that fill several tiles, and whole networks."""

import ml_dtypes
import numpy as np
import pytest

import voxelith as vx
from tests.backends.cuda.on_gpu import channels_last, dense, fetch, needs_hardware, run_both_ways, some
from tests.ops.test_ops import make
from tests.ops.test_random_ops import numbers, pick
from tests.support import small_networks
from tests.support.helpers import normal, reference_conv, relative_error
from tests.support.samples import Sample
from voxelith.backends.cuda import kernel
from voxelith.backends.cuda.compiling import is_interpreted
from voxelith.backends.cuda.conv import blocks, weight_gradient
from voxelith.ops import conv

pytestmark = pytest.mark.usefixtures("gpu")

DTYPES = [np.float16, np.float32] + [ml_dtypes.bfloat16] * (not is_interpreted())
# Groups, and the channels and filters of each.
WIDTHS = [
    (1, 1, 5),
    (1, 5, 5),
    (1, 8, 16),
    (1, 21, 21),
    (1, 32, 40),
    (1, 16, 130),
    (2, 3, 5),
    (2, 8, 8),
    (8, 1, 1),
    (5, 1, 2),
]


@pytest.mark.parametrize("seed", some(range(120), 3))
def test_random_layers(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for module, name, value in [
        (blocks, "_LEAST_PROGRAMS", 0),
        (kernel, "_NARROW_LIMIT", pick(rng, 0, 1 << 30, 1 << 30)),
        (weight_gradient, "LONGEST_SUM", 128),
        (conv, "_MOST_COLUMNS", 0),
    ]:
        monkeypatch.setattr(module, name, value)
    (groups, channels, filters), axes = WIDTHS[seed % len(WIDTHS)], pick(rng, 2, 3, 3)
    stride, dilation = pick(rng, (1, 1), (1, 1), (1, 2), (2, 1), (numbers(rng, 1, 2, axes), numbers(rng, 1, 2, axes)))
    taps, dtype = pick(rng, (3,) * axes, (3,) * axes, numbers(rng, 1, 3, axes)), pick(rng, *DTYPES)
    size = (pick(rng, 7, 8), *numbers(rng, 5, 6, axes - 2), pick(rng, 5, 8))
    transposes = not rng.integers(4)
    options = {
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "padding": [numbers(rng, 0, 2, 2) for _ in taps],
    }
    weight = (groups * channels, filters) if transposes else (groups * filters, channels)
    sample = Sample(
        lambda *x: (vx.conv_transpose if transposes else vx.conv)(*x, **options),
        None,
        ((pick(rng, 1, 2), groups * channels, *size), weight + taps, (groups * filters,)),
    )
    run_both_ways(sample, make(sample, dtype, seed), dtype, pick(rng, dense, channels_last))


@pytest.mark.parametrize("channels", [3, 8])
def test_the_output_stage_and_what_reads_padded_channels(rng, channels):
    def network(x, w, scale):
        y = vx.conv(x, w, padding=1)
        z = vx.gelu(vx.conv(vx.exp(y * 0.01), w, padding=1) * scale + y)
        pooled = vx.max_pool(1 / (vx.instance_norm(z) + 9), 2)
        return vx.conv(vx.concat([pooled, vx.conv(z, w, stride=2, padding=1)], 1), vx.concat([w, w], 1)), vx.softmax(
            z, 1
        )

    arrays = (
        normal(rng, 2, channels, 6, 6, 8),
        normal(rng, channels, channels, 3, 3, 3) / 9,
        normal(rng, channels, 1, 1, 1),
    )
    run_both_ways(Sample(network, None, (None,) * 3), arrays, np.float32)


def test_an_infinity_reaches_only_its_own_windows(rng, monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_PROGRAMS", 0)
    x, w = normal(rng, 1, 5, 8, 6, 6), np.abs(normal(rng, 5, 5, 3, 3, 3))
    x[0, 1, 2, 2, 2], x[0, 4, 7, 5, 5] = np.inf, np.uint32(0x7FFFFFFF).view(np.float32)
    y = vx.input("x")
    for _ in range(2):
        y = vx.conv(y, w, padding=1)
    got, want = vx.compile(vx.Graph(y), device="cuda", algorithm="tf32")(x), vx.Graph(y)(x)
    assert np.array_equal(np.isnan(got), np.isnan(want)) and np.array_equal(np.isinf(got), np.isinf(want))


@pytest.mark.parametrize("is_constant", [False, True])
def test_float32_is_exact_unless_tf32_is_asked_for_and_that_rounds_to_nearest(rng, is_constant):
    x, w = rng.uniform(1, 2, (1, 16, 6, 8, 8)).astype("f"), rng.uniform(1, 2, (16, 16, 3, 3, 3)).astype("f")

    def run(algorithm):
        graph = vx.Graph(vx.conv(vx.input("x"), w, algorithm=algorithm))
        return vx.compile(graph, device="cuda")(x) if is_constant else fetch(graph(dense(x)))[0]

    want = reference_conv(x, w)
    assert relative_error(run("auto"), want) < 1e-6
    assert 2e-6 < relative_error(run("tf32"), want) < 5e-5  # Cutting digits off would give 7e-4.


def _unet_step(graph, x, place):
    y, pullback = vx.vjp(graph, place(x))
    weights = vx.grad(vx.Graph(vx.mean(graph.outputs[0] * graph.outputs[0])))(place(x))
    return [y, *pullback(y), *weights.values()]


@pytest.mark.parametrize("width", [4, 5])
def test_a_unet_forward_and_backward_against_the_cpu(rng, width):
    graph, x = small_networks.unet(rng, norm=True, width=width), normal(rng, 1, 1, 8, 8, 12)
    found = fetch(_unet_step(graph, x, dense))
    for got, want in zip(found, _unet_step(graph, x, np.asarray), strict=True):
        assert relative_error(got, want) < 2e-5
    assert relative_error(vx.compile(graph, device="cuda")(x), found[0]) < 1e-6


@needs_hardware
@pytest.mark.parametrize("width", [5, 32])
def test_large_gradients_are_right_and_repeat_to_the_bit(rng, width):
    graph, x = small_networks.unet(rng, norm=True, width=width), normal(rng, 1, 1, 32, 48, 64)
    first, second = (fetch(_unet_step(graph, x, dense)) for _ in range(2))
    for got, again, want in zip(first, second, _unet_step(graph, x, np.asarray), strict=True):
        assert np.array_equal(got, again)
        assert relative_error(got, want) < 5e-3  # A few activations fall on the other side of zero.


def test_padded_channels_have_no_depthwise_weights(rng):
    """In the interpreter, a load of those would pass the end of the weights' memory."""
    x, first, second = vx.input("x"), normal(rng, 5, 3, 1, 1, 1), normal(rng, 5, 1, 3, 3, 3)
    graph, data = vx.Graph(vx.conv(vx.relu(vx.conv(x, first)), second, groups=5, padding=1)), normal(rng, 1, 3, 4, 4, 4)
    assert relative_error(vx.compile(graph, device="cuda")(data), graph(data)) < 1e-6

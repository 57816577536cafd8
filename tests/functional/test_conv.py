"""`vx.conv`: its arguments, its edges and its errors."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import voxelith as vx
from tests.support.helpers import compiled_conv, guarded_copy, normal, reference_conv, relative_error


def random_case(rng):
    axes, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 3]))
    kernel, stride, dilation = (rng.choice(options, axes) for options in ([1, 2, 3, 3], [1, 1, 1, 2, 3], [1, 1, 2, 3]))
    size = (kernel - 1) * dilation + rng.integers(1, 14, axes)
    channels, filters = rng.choice([1, 3, 6, 17], 2)
    x, w = normal(rng, 2, groups * channels, *size), normal(rng, groups * filters, channels, *kernel)
    pads = rng.integers(0, 4, (axes, 2)).tolist()
    options = {"stride": stride.tolist(), "dilation": dilation.tolist(), "groups": groups, "padding": pads}
    return x, w, normal(rng, groups * filters), options


@pytest.mark.parametrize("seed", range(12))
def test_the_reference_agrees_with_that_of_onnx(seed):
    *arrays, options = random_case(np.random.default_rng(seed))
    pads = np.transpose(options["padding"]).ravel().tolist()
    attributes = {"strides": options["stride"], "dilations": options["dilation"], "group": options["groups"]}
    node = helper.make_node("Conv", list("xwb"), ["y"], pads=pads, **attributes)
    (want,) = ReferenceEvaluator(node).run(None, {n: a.astype(np.float64) for n, a in zip("xwb", arrays, strict=True)})
    assert relative_error(reference_conv(*arrays, **options), want) < 1e-12


@pytest.mark.parametrize("seed", range(40))
def test_random_calls(seed):
    rng = np.random.default_rng(seed)
    x, w, b, options = random_case(rng)
    if seed % 3 == 0:
        x, options["layout"] = np.moveaxis(x, 1, -1).copy(), "channels_last"
    if seed % 4 == 0:
        options["padding"] = str(rng.choice(["same", "same_lower", "valid"]))
    y = vx.conv(x, w, b, **options) if seed % 2 else compiled_conv(w, b, **options)(x)
    assert y.dtype == np.float32 and y.flags.c_contiguous and y.flags.writeable
    assert relative_error(y, reference_conv(x, w, b, **options)) < 1e-5


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda a: np.flip(np.flip(a).copy()),
        lambda a: np.repeat(a, 2, -1)[..., ::2],
        lambda a: np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1),
        lambda a: a.astype(">f4"),
        lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
        guarded_copy,
    ],
    ids=["fortran", "reversed", "spaced", "channels last", "big-endian", "unaligned, read-only", "guarded"],
)
def test_any_memory_layout(rng, disguise):
    x, w = normal(rng, 2, 6, 9, 10, 35), normal(rng, 7, 6, 3, 3, 3)
    assert relative_error(vx.conv(disguise(x), disguise(w), padding=1), reference_conv(x, w, padding=1)) < 1e-5


def test_a_broadcast_input(rng):
    x, w = np.broadcast_to(normal(rng, 1, 1, 9, 1), (2, 3, 9, 20)), normal(rng, 4, 3, 3, 3)
    assert relative_error(vx.conv(x, w), reference_conv(x, w)) < 1e-5


def test_float64_stays_float64(rng):
    x, w = rng.standard_normal((1, 8, 9, 9, 20)), rng.standard_normal((8, 8, 3, 3, 3))
    assert relative_error(vx.conv(x, w), reference_conv(x, w)) < 1e-14


@pytest.mark.parametrize(
    ("size", "taps", "stride", "padding", "want"),
    [
        (4, 2, 1, "same", [3, 5, 7, 4]),
        (4, 2, 1, "same_lower", [1, 3, 5, 7]),
        (6, 3, 2, "same", [6, 12, 11]),
        (6, 3, 2, "same_lower", [3, 9, 15]),
        (3, 1, 1, [(2, 1)], [0, 0, 1, 2, 3, 0]),
        (3, 1, 2**40, 0, [1]),
    ],
)
@pytest.mark.parametrize("axis", [2, 3, 4])
def test_padding_by_hand(size, taps, stride, padding, want, axis):
    def along(values, rest):
        return [values if index == axis else rest for index in (2, 3, 4)]

    x = np.arange(1, size + 1, dtype=np.float32).reshape(1, 1, *along(size, 1))
    padding = along(padding[0], 0) if isinstance(padding, list) else padding
    y = vx.conv(x, np.ones((1, 1, *along(taps, 1)), np.float32), stride=along(stride, 1), padding=padding)
    assert y.ravel().tolist() == want


def test_same_padding_counts_the_dilation(rng):
    x, w = normal(rng, 1, 1, 22, 27), normal(rng, 1, 1, 3, 3)
    assert np.array_equal(vx.conv(x, w, padding="same", dilation=2), vx.conv(x, w, padding=2, dilation=2))


def test_a_flat_pair_is_one_number_for_each_axis(rng):
    assert vx.conv(normal(rng, 1, 1, 5, 5), normal(rng, 1, 1, 1, 1), padding=(1, 2)).shape == (1, 1, 7, 9)


@pytest.mark.parametrize(
    ("x", "w", "padding"),
    [
        ((0, 3, 5, 5), (2, 3, 3, 3), 0),
        ((1, 3, 5), (0, 3, 1), 0),
        ((1, 0, 5), (2, 0, 3), 0),
        ((1, 6, 0, 9), (6, 6, 3, 3), 2),
    ],
    ids=["no batch", "no filters", "no channels", "only padding"],
)
def test_empty_operands(rng, x, w, padding):
    arrays = normal(rng, *x), normal(rng, *w), normal(rng, w[0])
    np.testing.assert_allclose(vx.conv(*arrays, padding=padding), reference_conv(*arrays, padding=padding))


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"stride": 0}, vx.ArgumentError, "stride must be a whole number from 1 .* not 0"),
        ({"stride": 1.5}, vx.ArgumentError, "stride .* not 1.5"),
        ({"stride": ()}, vx.ArgumentError, "stride"),
        ({"stride": (1, 1, 1)}, vx.ShapeError, "one stride for each of its 2 spatial axes, but was given 3"),
        ({"dilation": 2**70}, vx.ArgumentError, "dilation"),
        ({"dilation": 4}, vx.ShapeError, "height of at least 9 .* 'x' has 8"),
        ({"padding": -1}, vx.ArgumentError, "padding .* not -1"),
        ({"padding": "full"}, vx.ArgumentError, "'same_lower' .* not 'full'"),
        ({"padding": [(1, 2, 3), 1]}, vx.ArgumentError, "padding"),
        ({"padding": 2**40}, vx.OutOfMemoryError, "no memory holds that"),
        ({"padding": 2**21}, vx.OutOfMemoryError, "GB of memory"),
        ({"groups": 2}, vx.ShapeError, r"takes 8 input channel\(s\) \(2 groups\), but 'x' has 4"),
        ({"groups": 4, "weight": np.ones((6, 1, 3, 3), "f")}, vx.ShapeError, "the 6 filters of 'weight' into 4 groups"),
        ({"layout": "NHWC"}, vx.ArgumentError, "layout"),
        ({"algorithm": "fft"}, vx.ArgumentError, "algorithm"),
        ({"bias": np.ones(5, "f")}, vx.ShapeError, "6 filters, but its bias has 5"),
        ({"weight": np.ones((6, 4, 3), "f")}, vx.ShapeError, "'x' has 4 axes and 'weight' has 3"),
        ({"weight": np.ones((6, 4, 0, 3), "f")}, vx.ShapeError, "its height is 0"),
        ({"weight": np.ones((6, 4, 3, 3), complex)}, vx.DTypeError, "weight must be .* real numbers"),
        ({"x": "scan.nii"}, vx.DTypeError, "array of real numbers"),
        ({"x": np.ma.ones((1, 4, 8, 8), "f")}, vx.DTypeError, "masked"),
    ],
)
def test_bad_arguments(change, kind, words):
    with pytest.raises(kind, match=words):
        vx.conv(**{"x": np.ones((1, 4, 8, 8), "f"), "weight": np.ones((6, 4, 3, 3), "f"), **change})

"""Faults that other libraries have had. Each test gives the right answer for a known case, then for its whole kind."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import guarded_copy

pytestmark = pytest.mark.usefixtures("guarded_memory")
each_rank = pytest.mark.parametrize("axes", [1, 2, 3])
POOLS = [vx.max_pool, vx.avg_pool, vx.sum_pool, lambda x, *a, **o: vx.lp_pool(x, 1, *a, **o)]


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def line(values, axes, along):
    """The values along one of several spatial axes."""
    return np.array(values, np.float32).reshape(1, 1, *(-1 if axis == along else 1 for axis in range(axes)))


def only(value, axes, along, rest=1):
    return tuple(value if axis == along else rest for axis in range(axes))


def every_line():
    return [(axes, along) for axes in (1, 2, 3) for along in range(axes)]


@pytest.mark.parametrize("pool", POOLS)
def test_ceil_mode_drops_a_window_that_begins_after_the_input(rng, pool):
    assert pool(ones(1, 2, 3, 6, 5), 3, stride=3, padding=1, ceil_mode=True).shape == (1, 2, 2, 3, 2)
    x = rng.random((4, 4, 12, 12), np.float32)
    np.testing.assert_array_equal(pool(x, 1, stride=2, ceil_mode=True), x[..., ::2, ::2])
    assert pool(vx.input("x", x.shape), 1, stride=2, ceil_mode=True).shape == (4, 4, 6, 6)


def test_ceil_mode_counts_windows_by_the_rule():
    for size, kernel, stride, dilation, before, after in product(
        range(1, 7), (1, 2, 3), (1, 2, 4), (1, 2), *[range(3)] * 2
    ):
        span = (kernel - 1) * dilation + 1
        full = -((span - size - before - after) // stride) + 1
        if max(before, after) < span and full > 0:
            options = {"stride": stride, "dilation": dilation, "padding": [(before, after)]}
            assert vx.pool_output_size(size, kernel, ceil_mode="full", **options) == full
            dropped = (full - 1) * stride >= size + before
            assert vx.pool_output_size(size, kernel, ceil_mode=True, **options) == full - dropped


@pytest.mark.parametrize(("axes", "along"), every_line())
def test_an_average_never_counts_the_overhang(axes, along):
    y = vx.avg_pool(line([1, 2, 3, 4, 5], axes, along), only(2, axes, along), ceil_mode=True)
    assert y.ravel().tolist() == [1.5, 3.5, 5]


@each_rank
def test_one_sided_padding_stays_on_its_axis(axes):
    x = ones(1, 1, *[2] * axes)
    y = vx.avg_pool(x, 2, stride=1, padding=[(0, 1)] * axes)
    np.testing.assert_array_equal(y[0, 0], 0.5 ** np.indices([2] * axes).sum(0))
    for along in range(axes):
        y = vx.avg_pool(x, 2, stride=1, padding=only((0, 1), axes, along, rest=0))
        np.testing.assert_array_equal(y, line([1, 0.5], axes, along))


def test_same_padding_counts_the_dilation():
    x = ones(1, 1, 22, 27)
    y = vx.conv(x, ones(1, 1, 3, 3), padding="same", dilation=2)
    np.testing.assert_array_equal(y, vx.conv(x, ones(1, 1, 3, 3), padding=2, dilation=2))
    np.testing.assert_array_equal(y, vx.sum_pool(x, 3, stride=1, padding="same", dilation=2))
    assert y.shape == x.shape and vx.unfold(x, 3, padding="same", dilation=2).shape == (1, 9, 22 * 27)


@pytest.mark.parametrize(("axes", "along"), every_line())
def test_same_padding_counts_the_stride_and_puts_the_odd_cell_on_its_side(axes, along):
    for size, kernel, stride, upper, lower in [
        (4, 2, 1, [3, 5, 7, 4], [1, 3, 5, 7]),
        (6, 3, 2, [6, 12, 11], [3, 9, 15]),
    ]:
        x, w, strides = (
            line(range(1, size + 1), axes, along),
            line([1] * kernel, axes, along),
            only(stride, axes, along),
        )
        for padding, want in (("same", upper), ("same_lower", lower)):
            assert vx.conv(x, w, stride=strides, padding=padding).ravel().tolist() == want
            assert vx.sum_pool(x, w.shape[2:], stride=strides, padding=padding).ravel().tolist() == want


@each_rank
def test_padding_is_checked_against_the_dilated_kernel(axes):
    x = np.arange(5**axes, dtype=np.float32).reshape(1, 1, *[5] * axes)
    largest = np.ix_(*[[2, 3, 4, 3, 4]] * axes)
    np.testing.assert_array_equal(vx.max_pool(x, 3, stride=1, padding=2, dilation=2)[0, 0], x[0, 0][largest])


@each_rank
@pytest.mark.parametrize("tiny", [0, 1000])
def test_output_padding_is_computed(axes, tiny, monkeypatch):
    monkeypatch.setattr(vx.ops.conv, "_MOST_COLUMNS", tiny)
    w = np.arange(1, 3**axes + 1, dtype=np.float32).reshape(1, 1, *[3] * axes)
    y = vx.conv_transpose(ones(1, 1, *[1] * axes), w, stride=2, padding=1, output_padding=1)
    np.testing.assert_array_equal(y, w[..., *[slice(1, None)] * axes])
    assert axes != 2 or y[0, 0].tolist() == [[5, 6], [8, 9]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_nan_wins_a_maximum_wherever_it_is(dtype):
    assert np.isnan(vx.max_pool(np.full((1, 1, 4, 4, 4), np.nan, dtype), 2)).all()
    x = np.full((8, 1, 8), np.inf, dtype)
    x[range(8), 0, range(8)] = np.nan
    x = x.reshape(8, 1, 2, 2, 2)
    whole = [[n, 0, 0, 0, 1, 1, 1] for n in range(8)]
    padded = np.pad(x, [(0, 0), (0, 0), (0, 0), (0, 0), (0, 2)])
    for y in (vx.max_pool(padded, 2)[..., 0], vx.global_max_pool(x), vx.roi_pool(x, whole, 1), vx.amax(x, (2, 3, 4))):
        assert np.isnan(y).all()
    assert vx.max_pool(padded, (2, 2, 3), return_indices=True)[1].ravel().tolist() == [0, 1, 4, 5, 8, 9, 12, 13]
    assert vx.argmin(x, (1, 2, 3, 4)).tolist() == list(range(8))


@each_rank
@pytest.mark.parametrize("size", [2, 4])
def test_a_window_of_minus_infinity_has_an_index(axes, size):
    x = guarded_copy(np.full((1, 1, *[size] * axes), -np.inf, np.float32))
    y, indices = vx.max_pool(x, 2, return_indices=True)
    corners = np.arange(x.size).reshape(x.shape)[..., *[slice(None, None, 2)] * axes]
    assert (y == -np.inf).all() and np.array_equal(indices, corners)
    for function in (
        lambda x: vx.max_pool(x, 2),
        lambda x: vx.roi_pool(x, [[0] * (axes + 1) + [size - 1] * axes], size // 2),
    ):
        y, pullback = vx.vjp(function, x)
        assert (y == -np.inf).all()
        assert np.flatnonzero(pullback(np.ones_like(y))[0]).tolist() == corners.ravel().tolist()


def test_a_window_that_misses_the_input():
    options = {"kernel_size": 2, "dilation": 2, "padding": 1}
    y, indices = vx.max_pool(ones(1, 1, 1), return_indices=True, **options)
    assert (y.item(), indices.item()) == (-np.inf, -1)
    assert vx.avg_pool(ones(1, 1, 1), count_include_pad=False, **options).item() == 0
    assert vx.grad(lambda x: vx.max_pool(x, **options))(guarded_copy(ones(1, 1, 1), at_end=False)).item() == 0
    assert vx.max_pool(ones(1, 1, 2), 1, stride=2, ceil_mode="full").ravel().tolist() == [1, np.finfo("f").min]


@pytest.mark.parametrize("pool", POOLS)
def test_huge_windows_are_refused_or_computed(pool):
    x = ones(1, 1, 1, 1, 1, dtype=float)
    with pytest.raises(vx.ShapeError, match="536870912"):
        pool(x, 536870912, dilation=1879048192, stride=1, ceil_mode=True)
    with pytest.raises(vx.VoxelithError, match=str(2**48)):
        pool(x, 2**48, dilation=2**48, padding="same")
    y, pullback = vx.vjp(lambda x: pool(x, 2**40 + 1, stride=2**45, padding=2**39), x)
    assert y.shape == x.shape and y.item() == pytest.approx(pullback(x)[0].item()) and y.item() > 0


def test_lp_pooling_takes_absolute_values(rng):
    x = rng.standard_normal((2, 8, 8, 8), np.float32)
    np.testing.assert_allclose(vx.lp_pool(x, 2.3, 1), np.abs(x), rtol=2e-7)
    np.testing.assert_array_equal(vx.lp_pool(x, np.inf, 2), vx.max_pool(np.abs(x), 2))
    np.testing.assert_allclose(vx.global_lp_pool(1e3 * x, 20), 1e3 * vx.global_lp_pool(x, 20), rtol=1e-6)
    assert not vx.grad(lambda x: vx.sum(vx.lp_pool(x, 2.3, 2)))(0 * x).any()


NORMS = {
    "batch": (lambda x: vx.batch_norm(x, training=True), (0, 2, 3)),
    "instance": (vx.instance_norm, (2, 3)),
    "group": (lambda x: vx.group_norm(x, 1), (1, 2, 3)),
    "layer": (lambda x: vx.layer_norm(x, dim=1), (1,)),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("dtype", "mean", "tolerance"), [(ml_dtypes.bfloat16, 5, 2e-2), (np.float32, 1000, 1e-6), (np.float64, 1e6, 1e-8)]
)
def test_a_large_mean_does_not_cancel(rng, name, dtype, mean, tolerance):
    norm, axes = NORMS[name]
    x = rng.normal(mean, 0.1, (2, 64, 32, 32)).astype(dtype)
    wide = x.astype(float)
    want = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)
    for array in (x, np.asfortranarray(x)):
        assert np.abs(norm(array).astype(float) - want).max() < tolerance
    np.testing.assert_allclose(vx.var(x, axes).astype(float), wide.var(axes, ddof=1), rtol=tolerance)


@pytest.mark.parametrize("name", NORMS)
def test_norms_of_an_empty_batch(name):
    y, pullback = vx.vjp(NORMS[name][0], ones(0, 3, 10, 10, 10))
    assert y.shape == pullback(y)[0].shape == (0, 3, 10, 10, 10)


def test_an_empty_batch_leaves_running_statistics_and_gives_zero_gradients():
    old = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
    (y, *new), pullback = vx.vjp(lambda x, w: vx.batch_norm(x, *old, w, training=True), ones(0, 3, 10, 10, 10), ones(3))
    assert np.array_equal(new, old) and pullback((y, None, None))[1].tolist() == [0, 0, 0]


def test_strides_are_read_as_they_are():
    x = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2).transpose(0, 2, 3, 1)
    for array in (x, np.asfortranarray(x), x.astype(">f4")):
        assert vx.Graph(vx.input("x"))(array).ravel().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
        assert vx.reshape(array, -1).tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_roi_align_samples_at_the_half_pixel():
    x = np.add.outer(10 * np.arange(6), np.arange(6)).astype(np.float32)
    want = np.add.outer(5 * np.arange(4), [8.25, 8.75, 9.25, 9.75])
    y = vx.roi_align(x[None, None], [[0, 1, 1, 3, 3]], 4, sampling_ratio=1, aligned=True)
    np.testing.assert_array_equal(y[0, 0], want)
    volume = np.add.outer(100 * np.arange(6, dtype=np.float32), x)[None, None]
    y = vx.roi_align(volume, [[0, 1, 1, 2, 3, 3, 4]], (2, 4, 4), sampling_ratio=1, aligned=True)
    np.testing.assert_array_equal(y[0, 0], [want + 200, want + 300])


@each_rank
def test_max_mode_interpolates_first(axes):
    x, box = ones(1, 1, *[4] * axes), [[0, *[1] * axes, *[3] * axes]]
    assert vx.roi_align(x, box, 1, sampling_ratio=1, aligned=True, mode="max").item() == 1
    assert vx.roi_align(x, box, 1, sampling_ratio=1, aligned=True, mode="max_corner").item() == 0.5**axes


@each_rank
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_resize_writes_all_of_its_output(axes, mode):
    for size, corners in product([(2, 1, 3)[:axes], (1, 19, 2)[-axes:]], (False, True)):
        y = vx.resize(ones(1, 1, *[1] * axes), size, mode=mode, align_corners=corners)
        assert y.shape[2:] == size and (y == 1).all()


def test_partial_inference_keeps_what_is_known_of_the_weight():
    x, w = vx.input("data", (1, None, None, None)), vx.input("weight", None)
    kernel = vx.cast(w, "float16")
    graph = vx.Graph(vx.conv(vx.cast(x, "float16"), kernel, stride=2, padding=3))
    shapes = graph.infer_shapes({"cast_1": (64, None, 7, 7)})
    assert (shapes["weight"], shapes.outputs) == ((64, None, 7, 7), [(1, 64, None, None)])


@pytest.mark.parametrize("batch", [0, None])
def test_zero_is_a_size(batch):
    for middle in (100, -1):
        y = vx.expand_dims(vx.reshape(vx.input("x", (batch, 10, 10, 3)), (None, middle, 3)), 2)
        assert y.shape == (batch, 100, 1, 3) and vx.Graph(y).infer_shapes().outputs == [y.shape]
        assert vx.Graph(y)(ones(0, 10, 10, 3)).shape == (0, 100, 1, 3)


@pytest.mark.parametrize(("scale", "outputs", "inputs"), [(1.1, 11, 10), (2.2, 11, 5), (1 / 3, 1, 3), (0.7, 7, 10)])
def test_a_scale_is_the_fraction_that_it_is_written_as(scale, outputs, inputs):
    x = np.arange(300).reshape(1, 1, -1)
    for mode, offset in (("nearest", 0), ("nearest-exact", 1)):
        y = vx.resize(x, scale_factor=scale, mode=mode).ravel()
        assert np.array_equal(y, (2 * np.arange(len(y)) + offset) * inputs // (2 * outputs))


@pytest.mark.parametrize(
    ("function", "array", "want"),
    [
        (lambda x: x * 2 == 0.2, np.float16([0.1, 0.3]), [True, False]),
        (lambda x: vx.cast(vx.relu(x) + x, "float32"), np.array([True, False]), [1, 0]),
        (lambda x: vx.erf(x) < 1, np.float32([0, 4.5]), [True, False]),
    ],
)
def test_arithmetic_on_constants_follows_the_dtypes_as_kernels_do(function, array, want):
    x, constant = vx.input("x", array.shape, array.dtype), vx.Value(vx.ir.constant(array))
    assert vx.compile(vx.Graph(function(x)))(array).tolist() == want
    assert vx.compile(vx.Graph(function(constant)))().tolist() == want

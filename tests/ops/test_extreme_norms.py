"""Lp pooling and norms are finite, and not zero, wherever their true result is, and so are their gradients.

Each is homogeneous: data times 2^n gives the result times a known power of two. So PyTorch's float64, on ordinary data,
tells what extreme data must give. Large powers are held against decimal arithmetic.
"""

from decimal import Context, Decimal, localcontext
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import voxelith as vx
from tests.ops.test_halves import onnx_node
from tests.support.helpers import least_budget, work_budget

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 3e-6, "float64": 1e-12}
# A dtype, and a power of two that takes ordinary numbers near an end of its range or of their squares'.
EXTREMES = [
    *(("float16", n) for n in (11, -10)),
    *(("bfloat16", n) for n in (120, -115)),
    *(("float32", n) for n in (122, 70, -70, -115)),
    *(("float64", n) for n in (1018, 600, 0, -600, -1000)),
]
each_extreme = pytest.mark.parametrize(("dtype", "exponent"), EXTREMES)
SHAPE = (2, 4, 5, 6)


def assert_close(got, want, dtype):
    assert got.dtype.name == dtype and got.shape == want.shape and np.isfinite(want).all()
    least = float(ml_dtypes.finfo(got.dtype).smallest_subnormal)
    np.testing.assert_allclose(got.astype(float), want, 0, TOLERANCES[dtype] * abs(want).max() + least)


def check_homogeneous(rng, make, theirs, degree, dtype, exponent, shape=SHAPE):
    """`make` gives our function for an array. Doubling its input multiplies its result by 2^degree."""
    x = np.ldexp(rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape), exponent).astype(dtype)
    ordinary = torch.tensor(np.ldexp(x.astype(float), -exponent), requires_grad=True)
    want = theirs(ordinary)
    (dx,) = torch.autograd.grad(
        want, ordinary, torch.tensor((dy := rng.normal(size=want.shape).astype(dtype)).astype(float))
    )
    y, pullback = vx.vjp(ours := make(x), x)
    for got in (y, ours(x)):
        assert_close(got, np.ldexp(want.detach().numpy(), degree * exponent), dtype)
    assert_close(pullback(dy)[0], np.ldexp(dx.numpy(), (degree - 1) * exponent), dtype)


@each_extreme
@pytest.mark.parametrize("p", [2, 3, 2.5, 12])
@pytest.mark.one_in(4)
def test_lp_pooling(rng, p, dtype, exponent):
    ours = partial(vx.lp_pool, norm_type=p, kernel_size=3, stride=(1, 2), padding=1)
    check_homogeneous(
        rng, lambda _: ours, lambda x: F.lp_pool2d(F.pad(x.abs(), [1] * 4), p, 3, (1, 2)), 1, dtype, exponent
    )
    ours = partial(vx.global_lp_pool, norm_type=p)
    check_homogeneous(rng, lambda _: ours, lambda x: x.norm(p, (2, 3), keepdim=True), 1, dtype, exponent)


def exact_lp(window, p, absolute):
    """The norm of a window, and its gradient."""
    with localcontext(Context(prec=40, Emax=10**9, Emin=-(10**9))):
        terms, p = [Decimal(float(x)) for x in window], Decimal(p)
        total = sum((abs(x) if absolute else x) ** p for x in terms)
        y = (abs(total) ** (1 / p)).copy_sign(total)
        slopes = [abs(x / y) ** (p - 1) * (-1 if x < 0 and (absolute or p % 2 == 0) else 1) if y else 0 for x in terms]
    return float(y), np.array(slopes, float)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("p", "absolute"), [(2, True), (7, False), (8, False), (100, True), (101, False), (5000.5, True)]
)
@pytest.mark.one_in(4)
def test_windows_of_all_sizes_side_by_side(rng, p, absolute, dtype):
    """No one scale would suit a whole channel. The last window's rows cancel under an odd power."""
    top = np.finfo(dtype).maxexp - 4
    windows = [np.ldexp(rng.uniform(-2, 2, 4), n) for n in (top, top // 2, 0, -top // 2, 10 - top)]
    windows = np.array([*windows, np.ldexp(1.5, [top, -top, 0, top]), [0] * 4, [2, -2, 2, 2]], dtype)
    want, slopes = map(np.array, zip(*(exact_lp(window, p, absolute) for window in windows), strict=True))
    options, tolerance = {"norm_type": p, "absolute": absolute}, TOLERANCES[dtype]
    for pool, shape in [
        (partial(vx.lp_pool, kernel_size=2, **options), (1, 1, -1, 2)),
        (partial(vx.global_lp_pool, **options), (1, -1, 2, 2)),
    ]:
        y, pullback = vx.vjp(pool, windows.reshape(shape))
        np.testing.assert_allclose(y.ravel(), want, rtol=tolerance)
        np.testing.assert_allclose(pullback(np.ones_like(y))[0].reshape(-1, 4), slopes, atol=5 * tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("p", [2, 9, 9.5])
def test_special_values_in_lp_pooling(p, dtype):
    least = np.finfo(dtype).smallest_subnormal
    x = np.array([[np.inf, 1], [np.inf, -np.inf], [np.nan, 0], [np.inf, np.nan], [0, 0], [0, -least]], dtype)
    for y in (vx.lp_pool(x.reshape(1, 1, -1), p, 2), vx.global_lp_pool(x[None], p)):
        np.testing.assert_array_equal(y.ravel(), [np.inf, np.inf, np.nan, np.nan, 0, least])
    assert np.isnan(vx.lp_pool(np.array([[[1, -1, 1, 1]]], dtype), 9.5, 2, absolute=False)).tolist() == [
        [[True, False]]
    ]


def test_large_powers_of_integers():
    assert vx.lp_pool(np.int16([[[30000, -30000, 0, 7]]]), 500, 2).ravel().tolist() == pytest.approx(
        [30000 * 2**0.002, 7]
    )


@each_extreme
@pytest.mark.parametrize(
    ("kind", "attributes", "theirs", "degree"),
    [
        ("ReduceL2", {}, lambda x: x.norm().reshape(1, 1, 1, 1), 1),
        ("LpNormalization", {"p": 1}, partial(F.normalize, p=1, dim=-1), 0),
        ("LpNormalization", {"p": 2}, partial(F.normalize, p=2, dim=-1), 0),
    ],
    ids=["ReduceL2", "L1 normalization", "L2 normalization"],
)
def test_onnx_norms(rng, tmp_path, kind, attributes, theirs, degree, dtype, exponent):
    def make(x):
        return onnx_node(tmp_path / "net.onnx", kind, [x], attributes)

    # A normalisation's result is finite even where the norm that it divides by is not.
    check_homogeneous(rng, make, theirs, degree, dtype, exponent, SHAPE if degree else (3, 5000))


@each_extreme
def test_rms_norm(rng, tmp_path, dtype, exponent):
    x, weight = np.ldexp(rng.uniform(-2, 2, SHAPE), exponent).astype(dtype), np.full(SHAPE[-1], 2, dtype)
    graph = onnx_node(tmp_path / "net.onnx", "RMSNormalization", [x, weight], {"epsilon": 0.0, "axis": 2})
    want = 2 * F.rms_norm(torch.tensor(np.ldexp(x.astype(float), -exponent)), SHAPE[2:], eps=0)
    assert_close(graph(x, weight), want.numpy(), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_log_sum_exp(tmp_path, dtype):
    top, inf = np.finfo(dtype).max, np.inf
    x = np.array(
        [[1000, 1000], [-1000, -1000], [0, -60], [top, -top], [-inf, 3], [-inf, -inf], [inf, inf], [np.nan, 0]], dtype
    )
    graph = onnx_node(tmp_path / "net.onnx", "ReduceLogSumExp", [x], {"axes": [1], "keepdims": 0}, opset=13)
    y, pullback = vx.vjp(graph, x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, np.logaddexp(*x.astype(float).T), rtol=TOLERANCES[dtype])
    want = [[0.5, 0.5], [0.5, 0.5], [1, np.exp(-60)], [1, 0], [0, 1]]
    np.testing.assert_allclose(pullback(np.ones_like(y))[0][:5], want, rtol=TOLERANCES[dtype])


NORMS = {
    "instance": (vx.instance_norm, lambda x: F.instance_norm(x, eps=1e-300)),
    "group": (partial(vx.group_norm, num_groups=2), lambda x: F.group_norm(x, 2, eps=1e-300)),
    "layer": (vx.layer_norm, lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-300)),
    "batch": (partial(vx.batch_norm, training=True), lambda x: F.batch_norm(x, None, None, training=True, eps=1e-300)),
}


@each_extreme
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.one_in(4)
def test_norms(rng, name, dtype, exponent):
    """Beside huge data the default eps is nothing."""
    ours, theirs = NORMS[name]
    check_homogeneous(rng, lambda _: partial(ours, eps=1e-5 if exponent > 0 else 0), theirs, 0, dtype, exponent)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 2, 40), (1, 1, 600_000)])
def test_a_norm_across_the_whole_range(dtype, shape):
    """The distance from the mean is more than the largest float. Long lines are summed in parts."""
    info, pattern = np.finfo(dtype), np.resize([1.0, 1, 1, -1], shape)
    want = (pattern - 0.5) / 0.75**0.5
    for size, eps in ((info.max, 1e-5), (info.smallest_subnormal, 0)):
        assert_close(vx.instance_norm(pattern.astype(dtype) * size, eps=eps), want, dtype)
    y, pullback = vx.vjp(vx.instance_norm, pattern.astype(dtype) * info.max, np.ones(shape[1], dtype))
    dx, by_weight = pullback(y)
    assert np.isfinite(dx).all()
    assert_close(by_weight, np.full(shape[1], float(shape[2])), dtype)


@pytest.mark.parametrize("channels", [6, 32])
@pytest.mark.parametrize(("size", "eps"), [(1e19, 1e-5), (3e38, 1e-5), (1e-34, 0)])
def test_a_norm_that_is_fused_into_convolutions(rng, channels, size, eps):
    pattern = rng.choice([1, 1, 1, -1], (1, channels, 26, 26, 26)) * rng.uniform(0.9, 1, (26, 26, 26))
    first = np.float32(0.99) * np.eye(channels, dtype=np.float32).reshape(channels, channels, 1, 1, 1)
    second = rng.standard_normal((channels, channels, 3, 3, 3), np.float32)
    graph = vx.Graph(vx.conv(vx.instance_norm(vx.conv(vx.input("x"), first), eps=eps), second, padding=1))
    want = F.conv3d(F.instance_norm(torch.tensor(pattern), eps=1e-300), torch.tensor(second).double(), padding=1)
    assert_close(vx.compile(graph)((pattern * size).astype(np.float32)), want.numpy(), "float32")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_huge_constant_has_only_eps_for_its_variance(dtype):
    y, pullback = vx.vjp(partial(vx.layer_norm, eps=0.25), np.full(3, np.finfo(dtype).max / 1.1, dtype))
    assert y.tolist() == [0, 0, 0] and vx.layer_norm(np.ones(3, dtype), eps=1e-100).tolist() == [0, 0, 0]
    assert_close(pullback(np.array([3, 0, 0], dtype))[0], np.array([4.0, -2, -2]), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_statistics_near_the_largest_float(dtype):
    top = np.finfo(dtype).max
    x = np.resize([1, -1], (1, 1, 1000)).astype(dtype) * np.sqrt(top) / 2
    variance, pullback = vx.vjp(partial(vx.var, correction=0), x)
    assert_close(variance, np.array(float(top) / 4), dtype)
    assert_close(pullback(np.ones((), dtype))[0], x.astype(float) / 500, dtype)
    zero = np.zeros(1, dtype)
    assert_close(vx.batch_norm(x, zero, zero, training=True, convention="onnx")[2], np.array([float(top) / 40]), dtype)
    y = vx.batch_norm(np.array([[top], [0]], dtype), np.array([top / 2], dtype), np.array([top], dtype))
    assert_close(y, np.array([[0.5], [-0.5]]) * float(top) ** 0.5, dtype)


def test_the_statistics_of_onnx_layer_normalization(tmp_path):
    x = np.float32([[3e30, -1e30]])
    graph = onnx_node(tmp_path / "net.onnx", "LayerNormalization", [x, x[0]], {}, outputs=3)
    _, mean, inverse_deviation = graph(x, np.ones(2, np.float32))
    np.testing.assert_allclose([mean.item(), inverse_deviation.item()], [1e30, 5e-31], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float64", 1e300), ("float64", 1e-300)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / vx.global_lp_pool(x, 2),
        lambda x: x / vx.global_lp_pool(x, 40),
        lambda x: x / vx.lp_pool(x, 40, 3, stride=1, padding=1),
        partial(vx.instance_norm, eps=0),
    ],
    ids=["global L2", "global L40", "windows", "instance norm"],
)
@pytest.mark.one_in(4)
def test_in_tiles(rng, function, dtype, size):
    gains = np.linspace(1, 2, 8, dtype=dtype).reshape(1, 8, 1, 1, 1)
    graph = vx.Graph(vx.sum(function(vx.input("x", (1, 1, None, None, None), dtype) * gains), 1, True))
    volume, plans = rng.uniform(1, 2, (20, 24, 28)).astype(dtype), []
    memory = max(least_budget(vx.predict, graph, volume), 4 * volume.nbytes)
    tiled = vx.predict(graph, volume * size, memory=work_budget(memory), on_plan=plans.append)
    assert not plans[0].is_whole
    assert_close(tiled, vx.predict(graph, volume).astype(float), dtype)

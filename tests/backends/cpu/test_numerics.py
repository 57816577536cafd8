"""Elementary functions over their whole range, conversions between dtypes, and the promotion rule."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch

import voxelith as vx
from voxelith.ir import REGISTRY

BFLOAT16 = ml_dtypes.bfloat16
INTEGERS = [np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64]
FLOATS = [np.float16, BFLOAT16, np.float32, np.float64]


def whole_range(dtype):
    info = np.finfo(dtype)
    ends = [np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, 0.5, 1.5, 2.5, 2.0**info.nmant - 0.5]
    sizes = np.concatenate([np.geomspace(1e-37, 1e37, 2000), np.linspace(0, 8, 2001), np.linspace(0, 800, 8000), ends])
    return np.concatenate([sizes, -sizes]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name", ["relu", "elu", "sigmoid", "tanh", "softplus", "exp", "log", "sqrt", "erf", "silu", "mish", "gelu"]
)
def test_functions_are_within_four_places(every_target, name, dtype):
    x, info = whole_range(dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        want = REGISTRY[name]().function(x.astype(np.float64)).astype(dtype)
        # A gate that underflows takes x with it.
        # GELU's tail is as sensitive to x as exp(-x² / 2) is, here and in the reference.
        least = 2 * info.tiny * (1000 if name in ("silu", "mish", "gelu") else 1)
        places = 4 + ((1 + (dtype == np.float64)) * np.clip(x, -40, 0) ** 2 if name == "gelu" else 0)
        got = getattr(vx, name)(x)
        close = np.abs(got - want) <= places * info.eps * np.abs(want) + least
    assert (close | (got == want) | (np.isnan(got) & np.isnan(want))).all(), x[~close][:5]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_exact(every_target, dtype):
    x = whole_range(dtype)
    for ours, theirs in [(vx.round, np.rint), (vx.floor, np.floor), (vx.ceil, np.ceil), (vx.abs, np.abs)]:
        np.testing.assert_array_equal(ours(x), theirs(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers(every_target, dtype):
    values = np.array([0, 1e-30, 0.3, 0.5, 1, 2, 3, 7, 10.5, 63, 64, 101, 1e30, np.inf, np.nan], dtype)
    values = np.concatenate([values, -values])
    with np.errstate(all="ignore"):
        want = (values.astype(float)[:, None] ** values).astype(dtype)
    np.testing.assert_allclose(vx.power(values[:, None], values), want, rtol=max(np.finfo(dtype).eps, 2e-13))
    whole = np.arange(11, dtype=dtype)
    np.testing.assert_array_equal(vx.power(whole[:5, None], whole), whole[:5, None] ** whole)
    assert vx.power([[2], [-1], [1]], [-3, 0, 5, 62]).tolist() == [[0, 1, 32, 2**62], [-1, 1, -1, 1], [1] * 4]


@pytest.mark.parametrize("half", [np.float16, BFLOAT16])
def test_halves_convert_exactly_and_round_once(every_target, half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(invalid="ignore", over="ignore"):
        np.testing.assert_array_equal(vx.cast(every, "float32"), every.astype(np.float32))
        steps = np.unique(every[np.isfinite(every)].astype(float))
        middles = (steps[1:] + steps[:-1]) / 2
        np.testing.assert_array_equal(vx.cast(middles.astype("f"), half), middles.astype("f").astype(half))
    for dtype in (np.float32, np.float64):
        for direction, want in ((np.inf, steps[1:]), (-np.inf, steps[:-1])):
            np.testing.assert_array_equal(vx.cast(np.nextafter(middles.astype(dtype), dtype(direction)), half), want)
        beyond = np.array([np.inf, np.finfo(dtype).min, np.nan], dtype)
        np.testing.assert_array_equal(vx.cast(beyond, half).astype(float), [np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("integer", INTEGERS)
def test_floats_saturate_as_integers(every_target, integer):
    info = np.iinfo(integer)
    for dtype in (np.float32, np.float64):
        x = np.array([np.nan, np.inf, -np.inf, 1e30, info.max + 1, 2.9, -0.9, 100], dtype)
        assert vx.cast(x, integer).tolist() == [0, info.max, info.min, info.max, info.max, 2, 0, 100]
        ends = np.array([info.min, info.max, 7], integer)
        np.testing.assert_array_equal(vx.cast(ends, dtype), ends.astype(dtype))
    assert vx.cast(np.array([0, -0.0, 0.1, np.nan]), bool).tolist() == [False, False, True, True]


def test_promotion_is_pytorchs():
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    for first, second in product(names, [*names, True, 1, 0.5]):
        operands = (
            [vx.input("b", (2,), second), torch.ones(2, dtype=getattr(torch, second))]
            if second in names
            else [second] * 2
        )
        ours, theirs = vx.input("a", (2,), first), torch.ones(2, dtype=getattr(torch, first))
        assert f"torch.{(ours * operands[0]).dtype}" == str((theirs * operands[1]).dtype)
        assert f"torch.{(ours / operands[0]).dtype}" == str((theirs / operands[1]).dtype)


def test_mixed_operands_lose_nothing_on_the_way(rng):
    scan = rng.integers(60000, size=(1, 1, 9, 40)).astype(np.uint16)
    y = vx.conv(scan, np.array([[[[1, -1]]]], np.float32))
    assert y.dtype == np.float32 and np.array_equal(y, -np.diff(scan.astype(int)))
    assert vx.multiply(np.float16([1e-3]), 1e6).item() == np.float16(np.float32(np.float16(1e-3)) * 1e6)
    assert vx.sum(np.ones(70000, np.float16)[:3000]).item() == 3000 and vx.mean(np.ones(70000, np.float16)).item() == 1
    assert vx.add(np.float32([1]), np.float64(0.5)).dtype == np.float32
    assert vx.add(np.uint8([200]), np.int8([-100])).tolist() == [100]
    assert vx.add(np.array([True, True]), np.array([True, False])).view(np.uint8).tolist() == [1, 1]


def test_comparisons_are_exact():
    assert vx.greater(np.uint8([0, 255]), -1).all() and vx.less(np.uint8([0, 255]), 300).all()
    assert vx.equal(np.int32([2**24 + 1]), np.float32([2**24])).tolist() == [False]
    assert vx.equal(np.float16([0.1]), 0.1).all() and vx.equal(np.float32([0.1]), 0.1).all()
    assert vx.not_equal(np.float32([np.nan]), np.nan).all()


def test_numbers_that_compare_equal_are_not_mistaken_for_each_other():
    x = np.int32([3])
    assert [vx.multiply(x, number).dtype for number in (1, 1.0, True)] == [np.int32, np.float32, np.int32]
    assert [vx.divide(x, zero).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_softmax_of_extreme_scores():
    x = np.array([[1e30, 1e30, -1e30], [-np.inf, 0, -np.inf], [0, np.nan, 0]], np.float32)
    np.testing.assert_array_equal(vx.softmax(x, 1), [[0.5, 0.5, 0], [0, 1, 0], [np.nan] * 3])
    assert vx.log_softmax(np.float32([0, -1000]), 0).tolist() == [0, -1000]


def test_labels_take_the_first_of_a_tie_or_the_first_nan():
    scores = np.array([[1, 2, 2], [-np.inf] * 3, [1, np.nan, np.nan], [np.nan, 5, 0]], np.float32).T
    assert vx.predict(vx.Graph(vx.input("x", (1, 3, None))), scores, "labels").tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("function", [vx.silu, vx.mish, vx.gelu, lambda x: vx.gelu(x, "tanh")])
def test_gated_activations_have_their_limits_as_gradients(function, dtype):
    x = np.array([-np.inf, np.finfo(dtype).min, np.finfo(dtype).max, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(vx.vjp(function, x)[1](np.ones_like(x))[0], [0, 0, 1, 1, np.nan])


def test_infinity_reaches_only_what_reads_it():
    x = np.float32([[[1, np.inf, 3, 4]]])
    np.testing.assert_array_equal(vx.resize(x, 7, mode="linear", align_corners=True)[0, 0, [0, 4, 5]], [1, 3, 3.5])
    assert vx.roi_align(x, [[0, 0, 1]], 1, sampling_ratio=1, aligned=True).item() == 1
    assert vx.conv_transpose(x, np.float32([[[1, 2]]]), stride=3)[0, 0, :6].tolist() == [1, 2, 0, np.inf, np.inf, 0]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_wide_integers_are_centred_before_they_are_rounded(dtype):
    x = np.arange(2**30, 2**30 + 3, dtype=dtype).reshape(1, 1, 3)
    np.testing.assert_allclose(vx.instance_norm(x, eps=0).ravel(), np.array([-1, 0, 1]) * 1.5**0.5, rtol=1e-7)
    assert vx.var(x).item() == 1


def test_intermediate_values_do_not_overflow():
    _, pullback = vx.vjp(vx.multiply, np.float16([300, -300]), np.float16(1).reshape(1))
    assert pullback(np.float16([300, 300]))[1].tolist() == [0]
    x = np.float32([[[3000, 4000]]])
    want = (x / (x.astype(float) ** 12).sum() ** (1 / 12)) ** 11
    np.testing.assert_allclose(vx.grad(lambda x: vx.lp_pool(x, 12, 2))(x), want, rtol=2e-6)
    assert vx.var(np.pad(np.float32([3e19]), (0, 999))).item() == pytest.approx(9e35)
    assert vx.lp_pool(np.int8([[[-128, 1]]]), np.inf, 2).item() == 128

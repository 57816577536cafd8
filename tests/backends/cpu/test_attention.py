"""The fused attention kernel, between guard pages, and the pass that finds its pattern."""

import numpy as np
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import scaled
from tests.support.helpers import guarded_copy, normal, plan_of, relative_error, steps
from voxelith.ops.attention import Attention
from voxelith.ops.classes import Softmax

pytestmark = pytest.mark.usefixtures("guarded_memory")

attend = vx.scaled_dot_product_attention


def softmax(x):
    with np.errstate(invalid="ignore"):
        return Softmax(-1).reference(x)[0]


def is_fused(function, *arrays):
    inputs = [vx.input(f"x{index}", x.shape, x.dtype) for index, x in enumerate(arrays)]
    launches = steps(vx.compile(vx.Graph(function(*inputs), inputs)), *arrays)
    return any("attention" in each for each in launches) and not any("softmax" in each for each in launches)


def run(function, *arrays, threads=None):
    inputs = [vx.input(f"x{index}", x.shape, x.dtype) for index, x in enumerate(arrays)]
    return vx.compile(vx.Graph(function(*inputs), inputs), threads)(*map(guarded_copy, arrays))


@pytest.mark.parametrize(("features", "outputs"), [(1, 1), (8, 8), (21, 37), (64, 64)])
def test_any_numbers_of_queries_and_keys(every_target, rng, features, outputs):
    for queries, keys in [(8, 8), (13, 343), (37, 385), (25, 1201)]:
        arrays = normal(rng, 3, queries, features), normal(rng, 3, keys, features), normal(rng, 3, keys, outputs)
        assert is_fused(attend, *arrays)
        assert relative_error(run(attend, *arrays), Attention().reference(*arrays)[0]) < 2e-6


@pytest.mark.parametrize("seed", range(scaled(2, 20)))
def test_random_sizes(seed, record_property):
    rng = np.random.default_rng(seed)
    (features, outputs), is_causal = rng.integers(1, 70, 2), bool(seed % 2)
    record_property("configurations", count := scaled(3, 100))
    for batch, queries, keys in rng.integers((1, 8, 8), (4, 80, 900), (count, 3)):
        arrays = [normal(rng, batch, *shape) for shape in ((queries, features), (keys, features), (keys, outputs))]
        got = attend(*map(guarded_copy, arrays), is_causal=is_causal)
        assert relative_error(got, Attention(is_causal).reference(*arrays)[0]) < 2e-6


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shape", [(50, 900), (2, 1, 1, 900), (3, 50, 1), (2, 3, 50, 900)])
def test_masks_that_hide_whole_blocks_and_whole_rows(rng, shape, is_causal):
    arrays = normal(rng, 2, 3, 50, 8), normal(rng, 2, 3, 900, 8), normal(rng, 2, 3, 900, 8)
    allowed = rng.random(shape) < 0.5
    allowed[..., ::2, : shape[-1] // 2] = allowed[..., 1::7, :] = False
    for mask in (allowed, np.asfortranarray(np.where(allowed, normal(rng, *shape), -np.inf))):
        (want,) = Attention(is_causal).reference(*arrays, mask)
        assert is_fused(lambda *inputs: attend(*inputs, is_causal=is_causal), *arrays, mask)
        assert relative_error(attend(*arrays, mask, is_causal=is_causal), want) < 2e-6


def test_the_scores_of_shifted_windows_with_a_bias_and_a_mask(rng):
    """As in a Swin transformer, the two enter under different shapes."""

    def windows(q, k, v, bias, mask, softmax=lambda x: vx.softmax(x, -1), turn=vx.transpose, reshape=vx.reshape):
        scores = reshape(q @ turn(k, -1, -2) / 3 + bias, (2, 4, 3, 27, 27)) + mask
        return softmax(reshape(scores, (8, 3, 27, 27))) @ v

    arrays = *(normal(rng, 8, 3, 27, 9) for _ in range(3)), normal(rng, 3, 27, 27), normal(rng, 4, 1, 27, 27)
    want = windows(*(x.astype(float) for x in arrays), softmax, np.swapaxes, np.reshape)
    assert is_fused(windows, *arrays)
    assert relative_error(run(windows, *arrays), want) < 2e-6


def test_scores_that_are_read_twice_are_stored(rng):
    def with_weights(q, k, v):
        weights = vx.softmax(q @ k, -1)
        return weights @ v + vx.amax(weights, -1, True)

    q, k, v = (normal(rng, 2, 16, 16) for _ in range(3))
    weights = softmax(q.astype(float) @ k)
    assert not is_fused(with_weights, q, k, v)
    assert relative_error(run(with_weights, q, k, v), weights @ v + weights.max(-1, keepdims=True)) < 2e-6


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("operand", range(4))
def test_what_is_not_finite_reaches_what_it_reaches_in_a_softmax(rng, operand, odd):
    def plain(q, k, v, bias):
        return vx.softmax(q @ k + bias, -1) @ v

    q, k, v, bias = arrays = (
        normal(rng, 2, 20, 8),
        normal(rng, 2, 8, 800),
        normal(rng, 2, 800, 8),
        normal(rng, 2, 20, 800),
    )
    arrays[operand][0, 5, 3] = odd
    bias[1, 7] = -np.inf
    with np.errstate(invalid="ignore"):
        want = softmax(q.astype(float) @ k + bias) @ v
    np.testing.assert_allclose(run(plain, *arrays), want, rtol=1e-4, atol=1e-5)


def test_a_rising_run_of_scores_keeps_its_accuracy(rng):
    q, k = np.ones((8, 1), np.float32), np.linspace(-300, 0, 200_000, dtype=np.float32)[:, None]
    v = 1 + rng.random((200_000, 3), np.float32)
    assert relative_error(attend(q, k, v), Attention().reference(q, k, v)[0]) < 1e-6


def test_any_number_of_threads_gives_the_same_bits(rng):
    arrays = [normal(rng, 2, 700, 16) for _ in range(3)]
    np.testing.assert_array_equal(run(attend, *arrays, threads=1), run(attend, *arrays, threads=3))


def test_the_largest_values_do_not_overflow():
    q, k, v = np.zeros((8, 4), np.float32), np.zeros((1000, 4), np.float32), np.full((1000, 4), 3e38, np.float32)
    np.testing.assert_allclose(attend(q, k, v), v[:8], rtol=1e-5)


def test_memory_does_not_grow_with_the_square_of_the_tokens(rng):
    """The mask brings a batch axis of its own."""
    arrays = *(normal(rng, 2000, 8) for _ in range(3)), rng.random((2, 1, 2000)) < 0.9
    inputs = [vx.input(f"x{index}", x.shape, x.dtype) for index, x in enumerate(arrays)]
    compiled = vx.compile(vx.Graph(attend(*inputs, is_causal=True), inputs))
    assert relative_error(compiled(*arrays), Attention(True).reference(*arrays)[0]) < 2e-6
    assert sum(plan_of(compiled, *arrays).region_bytes) < 2 << 20


def test_saved_attention_of_halves_does_not_round_its_scores(rng, tmp_path):
    x, array = vx.input("x", (2, 20, 16), "float16"), (200 * normal(rng, 2, 20, 16)).astype(np.float16)
    (graph := vx.Graph(attend(x, x, x))).save(tmp_path / "model.onnx")
    np.testing.assert_array_equal(vx.load(tmp_path / "model.onnx")(array), graph(array))

"""What convolutions take on from their neighbours: that they do, and that the numbers stay."""

import os

import numpy as np
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import scaled
from tests.support.helpers import by_reference, guarded_copy, normal, plan_of, relative_error, steps
from tests.support.layered_networks import conv, up
from tests.support.random_networks import networks
from voxelith.backends.cpu.kernels.conv import lowering
from voxelith.functional.values import build
from voxelith.ops.joining import Gather
from voxelith.passes import long_kernels, norms
from voxelith.plan import tensor

pytestmark = pytest.mark.usefixtures("guarded_memory")

ROUNDS = int(os.environ.get("VOXELITH_ROUNDS", 1))


@pytest.fixture(autouse=True)
def _small_volumes_count_as_large(monkeypatch):
    monkeypatch.setattr(norms, "_LEAST_VOXELS", 8)
    monkeypatch.setattr(lowering, "_LEAST_MOMENT_VOXELS", 8)
    monkeypatch.setattr(tensor, "_STREAMED_BYTES", 1 << 15)


def batch_norm(rng, x):
    mean, weight, bias = normal(rng, 3, x.shape[1])
    return vx.batch_norm(x, mean, rng.uniform(0.5, 2, x.shape[1]).astype(np.float32), weight, bias)


def checked(y, *arrays, tolerance=1e-5):
    """The steps, once the results have been compared."""
    run = vx.compile(graph := vx.Graph(y))
    got = run(*map(guarded_copy, arrays))
    with np.errstate(all="ignore"):
        for ours, want in zip(got if isinstance(got, tuple) else [got], by_reference(graph, *arrays), strict=True):
            assert np.array_equal(np.isnan(ours), np.isnan(want)), steps(run, *arrays)
            assert relative_error(np.nan_to_num(ours), np.nan_to_num(want)) < tolerance, steps(run, *arrays)
    return steps(run, *arrays)


def volume(rng, *shape):
    return vx.input("x", shape), normal(rng, *shape)


def test_batch_norm_residual_activation_and_padding_join_one_kernel(rng):
    x, array = volume(rng, 2, 6, 8, 8, 32)
    (step,) = checked(vx.relu(batch_norm(rng, conv(rng, vx.pad(x, 1), 6, padding=0)) + x), array)
    assert step.endswith(" + subtract, multiply, add, add, relu")


@pytest.mark.parametrize(
    "norm", [vx.instance_norm, lambda x: vx.group_norm(x, 2), lambda x: vx.batch_norm(x, training=True)]
)
def test_a_norm_between_convolutions_makes_no_pass_of_its_own(rng, norm):
    x, array = volume(rng, 2, 6, 8, 8, 64)
    found = checked(conv(rng, vx.leaky_relu(norm(conv(rng, x, 6))), 6), array)
    assert found[0].endswith("+ moments") and found[-1].startswith("multiply_add, multiply_add, leaky_relu + Winograd")
    assert not {"statistics", "normalize"} & set(found)


def test_moments_survive_a_large_mean(rng):
    x, array = volume(rng, 1, 1, 8, 8, 32)
    y = vx.instance_norm(vx.conv(x, np.ones((1, 1, 1, 1, 1), np.float32)))
    assert checked(y, array + 10000, tolerance=1e-6)[0].endswith("+ moments")


@pytest.mark.parametrize("channels", [6, 32])
def test_moments_are_the_same_bits_for_any_thread_count(rng, channels):
    x, array = volume(rng, 2, channels, 20, 24, 28)
    graph = vx.Graph(vx.var(conv(rng, vx.instance_norm(conv(rng, x, channels)), 3, 1), (2, 3, 4)))
    assert len({vx.compile(graph, threads=count)(array).tobytes() for count in (1, 2, 7)}) == 1


def test_a_concatenation_is_written_in_place(rng):
    x, array = volume(rng, 1, 6, 8, 8, 64)
    skip = vx.relu(conv(rng, x, 6))
    assert "copy" not in checked(conv(rng, vx.concat([skip, up(rng, vx.max_pool(skip, 2), 5)], 1), 3), array)


@pytest.mark.parametrize(
    "head", [lambda y: vx.softmax(y, 1), lambda y: vx.argmax(y, 1), lambda y: vx.argmax(y, 1, True)]
)
def test_scores_never_reach_memory(rng, every_target, head):
    x, array = volume(rng, 2, 5, 4, 9, 41)
    array[1, 2, 3, 4, 5] = np.nan
    y = head(conv(rng, x, 104, 1))
    assert len(checked(y, array)) == 1
    assert plan_of(vx.compile(vx.Graph(y)), array).region_bytes[0] == 0


@pytest.mark.parametrize(("rows", "inner"), [(2, 40), (20, 513), (3, 1601)])
@pytest.mark.parametrize("is_left", [False, True])
def test_a_products_constant_is_packed_once(rng, rows, inner, is_left):
    array, weight = normal(rng, rows, inner), normal(rng, inner, 37)
    array = array.T.copy() if is_left else array
    x = vx.input("x", array.shape)
    run = vx.compile(vx.Graph(vx.matmul(weight.T, x) if is_left else x @ weight))
    assert (
        relative_error(run(array), weight.T.astype(float) @ array if is_left else array.astype(float) @ weight) < 1e-6
    )
    assert [step[:14] for step in steps(run, array) if step != "copy"] == ["matrix product"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("rows", "inner", "columns"), [(8, 1, 8), (23, 77, 45), (9, 1100, 17)])
def test_a_batch_of_products_reads_its_operands_where_they_lie(every_target, rng, rows, inner, columns, dtype):
    left, right = (
        normal(rng, 5, rows, inner + 2).astype(dtype)[::2, :, 2:],
        normal(rng, 3, inner, columns).astype(dtype),
    )
    run = vx.compile(vx.Graph(vx.input("a", dtype=dtype) @ vx.input("b", dtype=dtype)))
    assert relative_error(run(left, right), left.astype(float) @ right) < 5 * np.finfo(dtype).eps
    assert steps(run, left, right) == ["pack the weights", "matrix product, channels last"]


def test_a_prologue_reaches_every_part_of_a_long_sum(rng):
    x, array = volume(rng, 1, 1100, 2, 3, 5)
    checked(conv(rng, vx.relu(batch_norm(rng, x)), 16, 1), np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1))


def test_a_table_that_is_gathered_from_constants_takes_no_launch(rng):
    x, table = (
        vx.input("x", (300, 20)),
        build(Gather(0, tuple(map(int, rng.integers(50, size=300))), (300,)), x=normal(rng, 50, 20)),
    )
    assert checked(x + table, normal(rng, 300, 20)) == ["add"]


@pytest.mark.parametrize("activation", [vx.relu, vx.gelu])
@pytest.mark.parametrize("scales", [(15,), (2, 1, 1, 1, 15), (31, 1, 15), (41, 1)], ids=str)
def test_a_large_chain_on_few_channels_last_takes_operands_of_any_shape(rng, activation, scales):
    """Those that are the same along a row become tables, so that vectors can run across its voxels."""
    arrays = normal(rng, 2, 29, 31, 41, 15), normal(rng, *scales), normal(rng, 15)
    x, scale, shift = inputs = [vx.input(name, array.shape) for name, array in zip("xyz", arrays, strict=True)]
    run = vx.compile(vx.Graph(activation(x * scale + shift), inputs))
    assert steps(run, *arrays).count("copy") == {(15,): 2, (2, 1, 1, 1, 15): 2}.get(scales, 0)
    assert (
        relative_error(run(*arrays), by_reference(vx.Graph(activation(x * scale + shift), inputs), *arrays)[0]) < 1e-6
    )


def test_labels_break_ties_as_numpy_does():
    weight = np.array([0, 1, 1, np.inf, -np.inf], np.float32).reshape(5, 1, 1)
    graph, x = vx.Graph(vx.conv(vx.input("x", (1, 1, None)), weight[:3])), np.array([1, 0, -1], np.float32)
    assert vx.predict(graph, x, "labels").tolist() == [1, 0, 0]
    assert vx.predict(vx.Graph(vx.conv(graph.inputs[0], weight)), x, "labels").tolist() == [3, 3, 4]


def test_an_input_is_never_overwritten(rng):
    x, array = volume(rng, 1, 3, 40)
    y = vx.max_pool(x, 1)
    checked([vx.exp(y) + y[..., ::-1], vx.tanh(y[:, 1:]), vx.instance_norm(vx.exp(x)), x], array)


def test_pieces_of_a_long_kernel_keep_the_precision_of_its_result(rng, monkeypatch):
    monkeypatch.setattr(long_kernels, "_LEAST_VOXELS", 8)
    array, weight = normal(rng, 2, 8, 9, 20).astype(np.float16), normal(rng, 8, 8, 7, 7).astype(np.float16)
    checked(vx.conv(vx.input("x", array.shape, array.dtype), weight, normal(rng, 8), padding=3), array)


def test_a_denormal_number_still_guards_a_division(rng):
    x, array = volume(rng, 1, 3, 40)
    y = vx.relu(conv(rng, x, 3))
    checked([y / (y + 1e-40), conv(rng, vx.log(vx.maximum(x, 1e-40)), 3, 1)], array)


def random_network(rng, x):
    def pick(*options):
        return options[rng.integers(len(options))]

    def width():
        return pick(1, 3, 6, 16, 20, 32)

    def pointwise(y):
        per_channel = normal(rng, y.shape[1])
        return pick(
            lambda: y,
            lambda: pick(vx.relu, vx.gelu, vx.leaky_relu, vx.sigmoid)(y),
            lambda: vx.relu(batch_norm(rng, y)),
            lambda: vx.leaky_relu(vx.instance_norm(y, per_channel, per_channel, eps=0.1)),
            lambda: vx.group_norm(y, pick(1, y.shape[1], y.shape[1] // 2 if y.shape[1] in (6, 20) else 1), eps=0.1),
            lambda: vx.prelu(y, per_channel),
            lambda: vx.where(y > 0, y, 0.0),
            lambda: y * vx.sigmoid(vx.global_avg_pool(y)),
        )()

    def block(y):
        channels, stride = y.shape[1], pick(2, 2, 3)
        return pick(
            lambda: conv(rng, y, width(), pick(1, 3, 3, 5), dilation=pick(1, 1, 2)),
            lambda: conv(rng, y, channels, pick(2, 3, 7), groups=channels),
            lambda: conv(rng, vx.pad(y, 1), width(), padding=0),
            lambda: y + conv(rng, pointwise(y), channels),
            lambda: conv(rng, y, channels, 1) + pointwise(conv(rng, y, channels)),
            lambda: vx.concat([y, pointwise(conv(rng, y, width())), *[y] * pick(0, 0, 1)], 1),
            lambda: up(rng, pointwise(conv(rng, y, width(), stride=stride)), width(), stride + pick(0, 1, 2), stride),
        )()

    y = x
    for _ in range(rng.integers(2, 5)):
        y = pointwise(block(y))
    return pick(lambda: y, lambda: vx.softmax(conv(rng, y, 5, 1), 1), lambda: [y, conv(rng, y, 2)])()


@pytest.mark.parametrize("seed", range(scaled(30, 300) * ROUNDS))
@pytest.mark.one_in(4)
def test_random_networks(seed, random_kernels):
    random_kernels(rng := np.random.default_rng(seed))
    sizes = [*rng.integers(3, 9, rng.integers(3)).tolist(), int(rng.integers(5, 40))]
    x, array = volume(rng, int(rng.integers(1, 3)), int(rng.choice([1, 5, 16])), *sizes)
    y = random_network(rng, x)
    checked(y, array, tolerance=2e-5)
    if seed % 3 == 0:
        array[-1].flat[rng.integers(array[0].size)] = np.nan
        checked(y, array, tolerance=2e-5)


@pytest.mark.parametrize("seed", range(scaled(3, 700) * ROUNDS))
def test_random_networks_of_pooling_resizing_and_views(seed):
    rng = np.random.default_rng(seed)
    least = int(rng.integers(8, 200))
    for graph, valid in networks(rng, 100):
        if width := valid["x"][2].sizes.above(least):
            array = normal(rng, int(rng.integers(1, 3)), 2, width)
            # A norm of a softmax's sum is zero throughout, which leaves nothing to compare.
            if np.abs(by_reference(graph, array)[0]).max(initial=0) > 1e-9:
                checked(graph.outputs, array)
                return
    pytest.fail("no network that was drawn has a result")

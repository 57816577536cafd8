"""Tensors stored in 16 bits: near the exact result, and the exact result itself where 16 bits would not do."""

import os
import warnings

import numpy as np
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import scaled
from tests.support.helpers import by_reference, guarded_copy, normal, plan_of, relative_error
from tests.support.layered_networks import conv, layered_network
from voxelith.backends.cpu.memory import storage
from voxelith.runtime import compiling

ROUNDS = int(os.environ.get("VOXELITH_ROUNDS", 1))

pytestmark = pytest.mark.filterwarnings("error::voxelith.PrecisionWarning")


@pytest.fixture(autouse=True)
def _small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(storage, "_LEAST_ELEMENTS", 1)


def chain(rng, shape, channels=8, norm=lambda x: x):
    y = vx.input("x", shape)
    for _ in range(3):
        y = vx.relu(norm(vx.conv(y, normal(rng, channels, y.shape[1], 3, 3, 3) / 9, padding=1)))
    return vx.Graph(vx.conv(y, normal(rng, 2, channels, 1, 1, 1)))


def check_random_network(seed, random_kernels):
    random_kernels(rng := np.random.default_rng([seed, 2]))
    graph, array = layered_network(rng)
    with warnings.catch_warnings(action="ignore", category=vx.PrecisionWarning):
        first, *others = (vx.compile(graph, count, precision="half")(guarded_copy(array)) for count in (1, 2, 7))
    assert relative_error(first, by_reference(graph, array)[0]) < 5e-3
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("seed", range(ROUNDS * scaled(10, 150)))
@pytest.mark.one_in(4)
def test_random_networks_in_place(seed, memory_at_any_price, random_kernels):
    check_random_network(seed, random_kernels)


@pytest.mark.parametrize("seed", [1001, 1002])
@pytest.mark.one_in(2)
def test_random_networks_on_every_target(seed, every_target, guarded_memory, random_kernels):
    check_random_network(seed, random_kernels)


def test_tensors_take_half_the_memory_and_kernels_keep_their_stages(rng):
    graph, array = chain(rng, (1, 1, 200, 190, 180), 16, vx.instance_norm), np.empty((1, 1, 200, 190, 180), "f")
    exact, half = (plan_of(vx.compile(graph, precision=each), array) for each in ("exact", "half"))
    result = 2 * array.nbytes  # It stays in float32.
    assert half.memory.tensors - result < 0.51 * (exact.memory.tensors - result)
    assert any("relu + Winograd" in x.description and x.description.endswith("moments") for x in half.launches)


@pytest.mark.parametrize("value", [3e6, -3e6, np.inf, np.nan])
@pytest.mark.parametrize("channels", [5, 32])
def test_one_value_past_the_range_gives_the_exact_result(rng, memory_at_any_price, value, channels):
    graph, array = chain(rng, (1, 1, 24, 9, 21), channels), normal(rng, 1, 1, 24, 9, 21)
    run = vx.compile(graph, precision="half")
    before = run(array)
    spoilt = array.copy()
    spoilt[0, 0, -1, -1, -1] = value
    with pytest.warns(vx.PrecisionWarning, match="exact precision instead"):
        assert np.array_equal(run(spoilt), vx.compile(graph)(spoilt), equal_nan=True)
    assert np.array_equal(run(array), before) and 1e-5 < relative_error(before, vx.compile(graph)(array)) < 2e-3


@pytest.mark.parametrize("layer", range(4))
def test_each_layer_of_a_pipeline_has_its_own_check(rng, memory_at_any_price, layer):
    y, array = vx.input("x", (1, 1, 24, 9, 21)), normal(rng, 1, 1, 24, 9, 21)
    for index, filters in enumerate((32, 24, 16, 4)):
        scale = np.float32({layer: 1e6, layer + 1: 1e-6}.get(index, 1) / y.shape[1] ** 0.5)
        y = vx.relu(vx.conv(y, scale * normal(rng, filters, y.shape[1], 1, 1, 1)))
    graph = vx.Graph(conv(rng, y, 2))
    with pytest.warns(vx.PrecisionWarning):
        assert np.array_equal(vx.compile(graph, precision="half")(array), vx.compile(graph)(array))


@pytest.mark.parametrize(
    "tail",
    [
        lambda rng, y: conv(rng, vx.instance_norm(vx.max_pool(y + 2000, 2)), 2),
        lambda _, y: vx.log(vx.resize(vx.sigmoid(10 * y), scale_factor=2)),
    ],
    ids=["norm of a pool", "logarithm"],
)
def test_what_leads_to_other_ops_than_convolutions_keeps_its_digits(rng, tail):
    x, array = vx.input("x", (1, 1, 16, 16, 16)), normal(rng, 1, 1, 16, 16, 16)
    graph = vx.Graph(tail(rng, conv(rng, x, 8)))
    assert relative_error(vx.compile(graph, precision="half")(array), vx.compile(graph)(array)) < 1e-5


def test_tiny_values_give_the_exact_result(rng):
    graph, array = chain(rng, (1, 1, 8, 9, 21)), 1e-7 * normal(rng, 1, 1, 8, 9, 21)
    with pytest.warns(vx.PrecisionWarning):
        assert np.array_equal(vx.compile(graph, precision="half")(array), vx.compile(graph)(array))


@pytest.mark.parametrize(("mean", "deviation", "eps"), [(2000, 1, 1e-5), (40, 1, 1e-5), (0.1, 1e-4, 1e-12)])
def test_a_norm_of_values_that_are_nearly_alike_is_exact(rng, mean, deviation, eps):
    x, array = vx.input("x", (1, 1, 24, 30, 32)), mean + deviation * normal(rng, 1, 1, 24, 30, 32)
    graph = vx.Graph(conv(rng, vx.instance_norm(vx.conv(x, np.ones((8, 1, 1, 1, 1), np.float32)), eps=eps), 2))
    with pytest.warns(vx.PrecisionWarning):
        assert np.array_equal(vx.compile(graph, precision="half")(array), vx.compile(graph)(array))


def test_a_norm_makes_zeros_of_a_blank_input(rng):
    y = vx.conv(vx.input("x"), normal(rng, 8, 1, 3, 3, 3), normal(rng, 8) / 20, padding=1)
    graph = vx.Graph(vx.conv(vx.instance_norm(y), normal(rng, 2, 8, 1, 1, 1)))
    assert not vx.compile(graph, precision="half")(np.zeros((1, 1, 24, 30, 32), np.float32)).any()


def test_a_plan_from_the_disk_can_give_up(rng, monkeypatch, tmp_path):
    monkeypatch.setenv("VOXELITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "_LEAST_STORED_NODES", 0)
    graph, array = chain(rng, (1, 1, 8, 9, 21)), normal(rng, 1, 1, 8, 9, 21)
    first = vx.compile(graph, precision="half")(array)
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "compile_plan", None)
        assert np.array_equal((run := vx.compile(graph, precision="half"))(array), first)
    with pytest.warns(vx.PrecisionWarning):
        assert np.array_equal(run(1e6 * array), vx.compile(graph)(1e6 * array))


def test_refusals(rng):
    graph = chain(rng, (1, 1, 8, 9, 21))
    with pytest.raises(vx.ArgumentError, match=r"precision.*'exact'.*'half'"):
        vx.compile(graph, precision="float16")
    with pytest.raises(vx.ArgumentError, match="for inference"):
        vx.compile(graph, training=True, precision="half")

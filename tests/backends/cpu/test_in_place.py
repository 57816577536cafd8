"""Layers that write over their inputs, and tensors that are never stored: the same numbers, in less memory."""

import os

import numpy as np
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import scaled
from tests.support.helpers import by_reference, guarded_copy, normal, plan_of, relative_error
from tests.support.layered_networks import conv, layered_network, up
from voxelith.backends.cpu.memory import planning
from voxelith.plan.building import PlanDraft
from voxelith.runtime import compiling

ROUNDS = int(os.environ.get("VOXELITH_ROUNDS", 1))


def run_apart(monkeypatch, graph, array, **options):
    """The same launches, with no tensor over another that is still alive."""
    with monkeypatch.context() as patch:
        patch.setattr(PlanDraft, "_overlays", lambda *_: [])
        return vx.compile(graph, **options)(array)


def run_whole(monkeypatch, graph, array, **options):
    with monkeypatch.context() as patch:
        patch.setattr(planning, "PRICES", planning.Prices(0))
        return run_apart(monkeypatch, graph, array, **options)


def assert_right(got, graph, array):
    with np.errstate(all="ignore"):
        assert_near(got, by_reference(graph, array)[0])


def assert_near(got, want):
    assert np.array_equal(np.isnan(got), np.isnan(want))
    assert relative_error(np.nan_to_num(got), np.nan_to_num(want).astype(float)) < 2e-5


@pytest.mark.parametrize("seed", range(ROUNDS * scaled(16, 150)))
@pytest.mark.one_in(4)
def test_random_networks_in_place_equal_those_out_of_place(seed, monkeypatch, memory_at_any_price, random_kernels):
    random_kernels(rng := np.random.default_rng(seed))
    graph, array = layered_network(rng)
    assert_right(vx.compile(graph)(array), graph, array)
    spoilt = array.copy()
    spoilt[-1].flat[rng.integers(array[0].size)] = np.nan
    for x in map(guarded_copy, [array, spoilt]):
        apart = run_apart(monkeypatch, graph, x, threads=1)
        # The reference of a linear resize spreads a NaN over its whole axis.
        assert_near(apart, run_whole(monkeypatch, graph, x, algorithm="direct"))
        for threads in (1, 2, 7):
            assert np.array_equal(vx.compile(graph, threads=threads)(x), apart, equal_nan=True)


@pytest.mark.parametrize("seed", range(ROUNDS * scaled(4, 60)))
@pytest.mark.one_in(4)
def test_slabs_change_no_bit_of_direct_layers(seed, monkeypatch, memory_at_any_price, random_kernels):
    random_kernels(rng := np.random.default_rng([seed, 1]))
    graph, array = layered_network(rng, has_means=False)
    whole = run_whole(monkeypatch, graph, array, algorithm="direct")
    assert np.array_equal(vx.compile(graph, algorithm="direct")(array), whole)


@pytest.mark.parametrize("norm", [vx.instance_norm, lambda x: x], ids=["norms", "plain"])
@pytest.mark.parametrize("weights", [lambda w: w, np.sign], ids=["fractions", "whole numbers"])
def test_weights_that_vary_are_repaired_slab_by_slab(rng, memory_at_any_price, norm, weights):
    y, array = vx.input("x", (1, 1, 48, 8, 32)), normal(rng, 1, 1, 48, 8, 32)
    for channels in (1, 8, 8):
        y = vx.relu(norm(vx.conv(y, weights(normal(rng, 8, channels, 3, 3, 3) / 8), padding=1)))
    graph = vx.Graph(conv(rng, y, 2, 1))
    assert_right(graph(array), graph, array)
    array[0, 0, [2, 45], 3, 3] = np.nan
    assert_right(graph(array), graph, array)


def tensors_at_peak(y, shape, channels, precision="exact"):
    """The plan's memory for tensors, in units of a tensor with so many channels. It is planned at the usual prices."""
    plan = plan_of(vx.compile(vx.Graph(y), precision=precision), np.empty(shape, np.float32))
    return plan.memory.tensors / (4 * channels * np.prod(shape[2:]))


@pytest.mark.parametrize("norm", [vx.instance_norm, lambda x: x], ids=["norms", "plain"])
@pytest.mark.parametrize(("precision", "tensors"), [("exact", 1.25), ("half", 0.65)])
def test_a_dilated_chain_takes_about_one_tensor(rng, norm, precision, tensors):
    y = vx.input("x", shape := (1, 1, 250, 231, 240))
    for dilation in (1, 2, 4, 8, 16, 8, 1):
        y = vx.relu(norm(conv(rng, y, 15, dilation=dilation)))
    assert tensors_at_peak(conv(rng, y, 3, 1), shape, 15, precision) < tensors


def test_a_residual_is_added_in_place_and_the_wide_tensor_is_never_stored(rng):
    y = conv(rng, vx.input("x", shape := (1, 1, 150, 131, 140)), 32)
    for _ in range(3):
        y = y + conv(rng, vx.relu(conv(rng, vx.relu(conv(rng, y, 32)), 128, 1)), 32, 1)
    assert tensors_at_peak(conv(rng, y, 2, 1), shape, 32) < 1.5


@pytest.mark.parametrize("upsampled", [lambda rng, x: up(rng, x, 32), lambda _, x: vx.resize(x, scale_factor=2)])
def test_a_u_nets_concatenation_is_never_stored(rng, upsampled, every_target):
    def block(x, filters, **options):
        return vx.relu(
            vx.instance_norm(conv(rng, vx.relu(vx.instance_norm(conv(rng, x, filters, **options))), filters))
        )

    skip = block(vx.input("x", shape := (1, 1, 200, 160, 144)), 32)
    y = block(vx.concat([skip, upsampled(rng, block(skip, 64, stride=2))], 1), 32)
    assert tensors_at_peak(conv(rng, y, 2, 1), shape, 32) < 1.7


def test_a_first_layer_is_computed_again_in_place_of_being_kept(rng, memory_at_any_price):
    first = vx.relu(vx.instance_norm(conv(rng, vx.input("x", shape := (1, 1, 96, 12, 32)), 16)))
    inner = vx.instance_norm(conv(rng, vx.instance_norm(conv(rng, first, 16)), 16))
    graph, array = vx.Graph(y := conv(rng, inner + first, 2)), normal(rng, *shape)
    assert tensors_at_peak(y, shape, 16) < 1.7
    assert_right(vx.compile(graph)(array), graph, array)


def test_weights_are_packed_on_each_run_only_where_the_volume_dwarfs_that(rng):
    y = conv(rng, vx.input("x", (1, 1, "d", "h", "w")), 256, stride=8)
    for _ in range(6):
        y = conv(rng, y, 256)
    run = vx.compile(vx.Graph(y))
    small, large = (np.empty((1, 1, size, size, size), np.float32) for size in (128, 480))
    assert plan_of(run, large).memory.constants < 1 << 20 and plan_of(run, small).memory.constants > 50 << 20


def test_a_plan_in_slabs_comes_back_from_the_disk(rng, monkeypatch, memory_at_any_price, tmp_path):
    monkeypatch.setenv("VOXELITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "_LEAST_STORED_NODES", 0)
    graph, array = layered_network(rng)
    first = vx.compile(graph)(array)
    monkeypatch.setattr(compiling, "compile_plan", None)
    assert np.array_equal(vx.compile(graph)(array), first)

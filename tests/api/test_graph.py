"""Building, calling and compiling graphs, and the memory behind them."""

import gc
import multiprocessing
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import (
    by_reference,
    compiled_conv,
    kernels,
    launches,
    normal,
    plan_of,
    reference_conv,
    relative_error,
    steps,
)
from tests.support.systems import needs_fork


def chain(rng, layers, channels=6, classes=3):
    y = vx.input("x")
    for index in range(layers):
        y = vx.relu(vx.conv(y, normal(rng, channels, channels if index else 1, 3, 3, 3) / 8, padding=1))
    return vx.Graph(vx.conv(y, normal(rng, classes, channels, 1, 1, 1)))


def test_inputs_by_position_or_name(rng):
    x, w = normal(rng, 1, 2, 9), normal(rng, 3, 2, 3)
    image, weight = vx.input("image"), vx.input("weight")
    graph = vx.Graph(vx.conv(image, weight), inputs=[weight, image])
    assert [value.name for value in graph.inputs] == ["weight", "image"] and not graph.parameters
    for run in (graph, vx.compile(graph)):
        for y in (run(w, x), run(w, image=x), run(image=x, weight=w)):
            assert np.array_equal(y, vx.conv(x, w))
        for arguments, named in [((w,), {}), ((w, x, x), {}), ((w,), {"weight": w}), ((w, x), {"mask": x})]:
            with pytest.raises(vx.ArgumentError, match="inputs are 'weight', 'image'"):
                run(*arguments, **named)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: vx.Graph(np.ones(3)), "not ndarray"),
        (lambda: vx.Graph([]), "needs an output"),
        (lambda: vx.Graph([vx.input("x"), vx.input("x")]), "'x' is used twice"),
        (lambda: vx.Graph(vx.relu(vx.input("x")), inputs=[]), "depend on 'x'"),
        (lambda: vx.input("x", (1, -1)), "a size must be a whole number"),
        (lambda: vx.compile("model.onnx"), "takes a graph"),
        (lambda: vx.compile(vx.Graph(vx.input("x")), threads=0), "threads"),
        (lambda: vx.compile(vx.Graph(vx.input("x")), device="gpu"), "device must be 'cpu' or 'cuda'"),
        (lambda: vx.Graph(vx.input("x")).infer_shapes({"y": ()}), "no value called 'y'"),
    ],
)
def test_misuse(build, words):
    with pytest.raises(vx.ArgumentError, match=words):
        build()


def test_listing():
    graph = vx.Graph(vx.elu(vx.conv(vx.input("x", (1, 2, "w")), np.ones((4, 2, 3), "f"), groups=1), 0.5))
    assert str(graph).splitlines() == [
        "input x: float32 (1, 2, w)",
        "parameter parameter_0: float32 (4, 2, 3)",
        "conv_0: float32 (1, 4, w - 2) = conv(x, parameter_0)",
        "elu_0: float32 (1, 4, w - 2) = elu(conv_0, alpha=0.5)",
        "return elu_0",
    ]


def test_compile_takes_a_snapshot_and_a_graph_does_not(rng):
    x, graph = normal(rng, 1, 1, 8, 8, 32), chain(rng, 2)
    run, before = vx.compile(graph), graph(x)
    graph.parameters["parameter_1"] *= 2
    graph.parameters["parameter_2"] = graph.parameters["parameter_2"] * 3
    assert relative_error(run(x), before) < 1e-5
    assert relative_error(graph(x), 6 * before) < 1e-5


def test_a_replaced_parameter_reaches_graphs_built_on_top(rng):
    graph = chain(rng, 1)
    graph.parameters["parameter_1"] = np.zeros((3, 6, 1, 1, 1), np.float32)
    assert not vx.Graph(vx.relu(graph.outputs[0]))(normal(rng, 1, 1, 3, 3, 3)).any()
    with pytest.raises(vx.ArgumentError, match=r"is float32 \(3, 6, 1, 1, 1\), and cannot become float64 \(3\)"):
        graph.parameters["parameter_1"] = np.zeros(3)


def test_a_graph_that_has_run_still_pickles(rng):
    graph, x = chain(rng, 1), normal(rng, 1, 1, 3, 3, 3)
    want = graph(x)
    assert np.array_equal(pickle.loads(pickle.dumps(graph))(x), want)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("axes", [1, 3])
def test_weights_that_another_convolution_computes(rng, layout, axes):
    seed, x = normal(rng, 2, *[3] * (axes + 1)), normal(rng, 1, 3, *[9] * axes)
    weight = vx.conv(vx.input("seed"), normal(rng, 3, 3, *[1] * axes), layout=layout)
    graph = vx.Graph(vx.conv(vx.input("x"), weight))
    assert relative_error(graph(x, seed), by_reference(graph, x, seed)[0]) < 1e-5


def test_an_activation_is_fused_unless_its_input_is_needed(rng):
    x = normal(rng, 1, 2, 40)
    y = vx.conv(vx.input("x"), normal(rng, 3, 2, 3))
    assert steps(vx.compile(vx.Graph(vx.relu(y))), x) == ["direct + relu"]
    both = vx.compile(vx.Graph([y, vx.relu(y)]))
    assert steps(both, x) == ["direct", "relu"]
    raw, rectified = both(x)
    assert raw.min() < 0 and np.array_equal(rectified, np.maximum(raw, 0))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.one_in(4)
def test_random_branching_graphs(seed):
    rng = np.random.default_rng(seed)
    values = [vx.input("x", (None, 6, None, None, None))]
    for _ in range(9):
        source = values[rng.integers(max(len(values) - 3, 0), len(values))]
        k, channels = int(rng.choice([1, 3])), source.shape[1]
        weight = normal(rng, int(rng.choice([6, 32])), channels, k, k, k) / np.float32(np.sqrt(channels * k**3))
        options = [vx.conv(source, weight, padding="same")] * 3 + [vx.relu(source), vx.softmax(source, 1)]
        values.append(options[rng.integers(5)])
    graph = vx.Graph([values[-1], *(values[i] for i in rng.integers(len(values), size=3))])
    run = vx.compile(graph)
    for size in [(5, 6, 7), (4, 9, 48), (5, 6, 7)]:
        x = normal(rng, 1, 6, *size)
        results = run(x)
        for got, want in zip(results, by_reference(graph, x), strict=True):
            assert got.flags.c_contiguous and relative_error(got, want) < 1e-5
        assert not any(np.shares_memory(a, b) for a, b in combinations([x, *results], 2))


@pytest.mark.parametrize("layers", [4, 5])
def test_a_chain_needs_the_memory_of_two_layers(rng, layers):
    x = np.empty((1, 1, 64, 64, 64), np.float32)
    plan = plan_of(vx.compile(chain(rng, layers)), x)
    assert 2 * 6 * x.nbytes <= sum(plan.region_bytes) < 2.2 * 6 * x.nbytes  # Rows are padded.


@pytest.mark.parametrize("order", ["C", "F"])
def test_few_channels_stay_in_rows_whatever_the_order_of_the_input(rng, every_target, whole_layers, order):
    found = kernels(vx.compile(chain(rng, 4, channels=5)), np.empty((1, 1, 128, 128, 128), np.float32, order))
    assert found == ["copy"] * (order == "F") + ["direct", *["Winograd F(4,3) × F(4,3)"] * 3, "matrix product"]


def test_a_chain_of_wide_layers_changes_layout_at_most_once_each_way(rng, every_target, whole_layers):
    found = kernels(vx.compile(chain(rng, 6, channels=64)), np.empty((1, 1, 48, 48, 48), np.float32))
    assert found.count("copy") <= 2 and sum(s.startswith("Winograd") and s.endswith("last") for s in found) == 5


def test_a_result_is_never_overwritten_while_any_view_of_it_lives(rng):
    run, x = vx.compile(chain(rng, 3)), normal(rng, 1, 1, 40, 40, 64)
    y = run(x)
    address, want = y.ctypes.data, y.copy()
    view = np.asarray(memoryview(y[0, 2].T))
    del y
    gc.collect()
    later = run(-x)
    assert np.array_equal(view, want[0, 2].T) and later.ctypes.data != address
    del view
    assert run(x).ctypes.data == address
    kept = later.copy()
    del run
    gc.collect()
    assert np.array_equal(later, kept)


def test_one_compiled_graph_serves_many_threads(rng):
    run = vx.compile(chain(rng, 3))
    inputs = [normal(rng, 1, 1, 20, 20 + index % 3, 64) for index in range(24)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(run, inputs))
    assert all(np.array_equal(y, run(x)) for x, y in zip(inputs, results, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@needs_fork
def test_a_forked_child_has_its_own_threads_and_memory(rng):
    x, w = normal(rng, 1, 6, 40, 40, 64), normal(rng, 6, 6, 3, 3, 3)
    run = compiled_conv(w, threads=2)
    y = run(x)
    want = y.copy()

    def child():
        y[...] = 0
        assert np.array_equal(run(x), want)
        assert relative_error(vx.conv(x, w, stride=3), reference_conv(x, w, stride=3)) < 1e-5

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0 and np.array_equal(y, want)


def test_a_deep_graph_pickles():
    y = vx.input("x")
    for _ in range(1200):
        y = y + 1
    graph = vx.Graph(y)
    assert str(pickle.loads(pickle.dumps(graph))) == str(graph)


def test_a_compiled_graph_holds_only_its_snapshot(rng):
    graph, x = vx.Graph(vx.conv(vx.input("x"), normal(rng, 3, 2, 3))), normal(rng, 1, 2, 9)
    run, want, original = vx.compile(graph), graph(x), weakref.ref(graph.parameters["parameter_0"])
    del graph
    gc.collect()
    assert original() is None and np.array_equal(run(x), want)


@pytest.mark.parametrize("shape", [(1, 5, 128, 128, 128), (1, 32, 64, 64, 64), (1, 256, 16, 16, 16), (4, 64, 128, 128)])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_a_layer_has_a_task_for_each_of_64_threads(rng, shape, kernel, stride):
    weight = normal(rng, shape[1], shape[1], *[kernel] * len(shape[2:]))
    graph = vx.Graph(vx.conv(vx.input("x", shape), weight, stride=stride, padding="same"))
    found = [x for x in launches(vx.compile(graph, threads=64), np.empty(shape, np.float32)) if x.multiply_adds]
    assert min(launch.tasks for launch in found) >= (64 if shape[2] > 16 else 40)

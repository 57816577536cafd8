"""Every operator through a file, into Voxelith again and into ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import voxelith as vx
from tests.ops.test_ops import ALL, assert_close, graph_of, listed, make
from tests.support.helpers import normal
from voxelith import nn
from voxelith.formats.onnx import writing

SAVED = {name: sample for name, sample in ALL.items() if not name.startswith("labels")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def in_onnx_runtime(path, arrays):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {x.name: array for x, array in zip(session.get_inputs(), arrays, strict=True)})


@pytest.mark.parametrize("name", SAVED)
def test_operator(name, path):
    sample = SAVED[name]
    for dtype in (np.float32, np.int32) if sample.integers else (np.float32,):
        arrays = make(sample, dtype)
        graph = graph_of(sample, arrays)
        graph.save(path)
        onnx.checker.check_model(path, full_check=True)
        loaded, want = vx.load(path), listed(graph(*arrays))
        for side in ("inputs", "outputs"):
            before, after = ([(x.name, x.shape, x.dtype) for x in getattr(g, side)] for g in (graph, loaded))
            assert before == after
        if name == "batch_norm-1":  # Its float64 statistics are rounded to the data's dtype.
            assert_close(loaded(*arrays), want, np.float32)
        else:
            assert all(np.array_equal(a, b) for a, b in zip(listed(loaded(*arrays)), want, strict=True))
        if not any(node.domain for node in onnx.load(path).graph.node):
            try:
                assert_close(in_onnx_runtime(path, arrays), want, np.float32)
            except NoKernel:
                assert dtype != np.float32 or any(x.dtype == np.float64 for x in arrays)


def test_layers_keep_their_names_state_and_behaviour_in_training(rng, path):
    layers = (
        nn.Conv(3, 3, bias="position", algorithm="direct"),
        nn.BatchNorm(momentum=0.3),
        nn.Dropout(0.2),
        nn.Flatten(),
    )
    graph = vx.Graph(nn.Sequential(*layers, nn.Linear(2, name="head"))(vx.input("image", ("n", 2, 5, 6))))
    graph.save(path)
    loaded, x = vx.load(path), normal(rng, 4, 2, 5, 6)
    assert "algorithm=direct" in str(loaded)
    assert_close(in_onnx_runtime(path, [x]), graph(x), np.float32)
    assert np.array_equal(*(vx.compile(g, training=True)(x) for g in (graph, loaded)))
    for kind in ("parameters", "state"):
        before, after = getattr(graph, kind), getattr(loaded, kind)
        assert set(before) == set(after) and all(np.array_equal(before[name], after[name]) for name in before)


def test_a_loaded_graph_saves_to_the_same_graph(path):
    x = vx.input("x", ("n", 2, "h", "w"))
    small = nn.Sequential(nn.Conv(4, 3, stride=2), nn.GroupNorm(2, affine=False), vx.silu)(x)
    vx.Graph(vx.resize(small, (x.shape[2] // 2 * 2, x.shape[3]), mode="linear")).save(path)
    once = vx.load(path)
    assert once(np.ones((1, 2, 9, 7), np.float32)).shape == (1, 4, 8, 7)
    once.save(path)
    assert str(vx.load(path).infer_shapes().outputs) == str(once.infer_shapes().outputs) == "[(n, 4, 2 * (h // 2), w)]"


def test_inputs_parameters_and_repeats_as_outputs(rng, path):
    x, unused = vx.input("x", (2,)), vx.input("unused", ())
    y = x * np.array(3, np.float32) + np.arange(2)
    vx.Graph([y, x, y], [unused, x]).save(path)
    loaded = vx.load(path)
    assert [result.tolist() for result in loaded(np.float32(0), np.ones(2, np.float32))] == [[3, 4], [1, 1], [3, 4]]
    assert len(loaded.parameters) == 2


def test_large_weights_go_to_a_file_beside(rng, path, monkeypatch):
    monkeypatch.setattr(writing, "_MOST_INLINE_BYTES", 1000)
    graph, x = vx.Graph(vx.linear(vx.input("x", (1, 30)), normal(rng, 30, 40).T, normal(rng, 40))), normal(rng, 1, 30)
    graph.save(path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["net.onnx", "net.onnx.data"]
    assert np.array_equal(vx.load(path)(x), graph(x))
    assert_close(in_onnx_runtime(path, [x]), graph(x), np.float32)


def test_what_cannot_be_saved_leaves_the_old_file(path):
    path.write_bytes(b"old")
    for y, words in [
        (vx.tile(vx.input("x"), 2), "give the inputs a rank"),
        (nn.Conv(2, 3)(vx.input("x")), "no values"),
    ]:
        with pytest.raises(vx.ShapeError, match=words):
            vx.Graph(y).save(path)
    assert path.read_bytes() == b"old" and len(list(path.parent.iterdir())) == 1


@pytest.mark.parametrize(
    ("options", "version", "words"),
    [({}, 2, "newer Voxelith"), ({"out": [1]}, 1, "no argument 'out'"), ({"kernel_size": -1}, 1, "kernel_size must")],
)
def test_our_own_operators_are_versioned_and_checked(path, options, version, words):
    vx.Graph(vx.unfold(vx.input("x", (1, 1, 9)), 3)).save(path)
    model = onnx.load(path)
    stored = next(attribute for attribute in model.graph.node[0].attribute if attribute.name == "options")
    stored.s = json.dumps(json.loads(stored.s) | options).encode()
    model.opset_import[1].version = version
    onnx.save(model, path)
    with pytest.raises(vx.ModelError, match=words):
        vx.load(path)


def test_a_path_is_needed():
    for call in (vx.load, vx.Graph(vx.input("x", (1,))).save):
        with pytest.raises(vx.ArgumentError, match="a file's path, not NoneType"):
            call(None)

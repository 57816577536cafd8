import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import voxelith as vx
from tests.support.helpers import normal, onnx_model, relative_error, small_network
from tests.support.systems import make_link


@pytest.fixture
def load(tmp_path):
    def save_and_load(model, **options):
        onnx.save(model, tmp_path / "model.onnx", **options)
        return vx.load(tmp_path / "model.onnx")

    return save_and_load


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"pads": [0, 1, 2, 3, 0, 1], "strides": [2, 1, 3], "dilations": [1, 2, 1], "kernel_shape": [3, 2, 3]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID"},
    ],
)
def test_every_supported_op_agrees_with_the_onnx_reference(rng, load, attributes):
    nodes = [
        helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(normal(rng, 6))),
        helper.make_node("Conv", ["x", "w", "b"], ["c"], group=2, **attributes),
        helper.make_node("Elu", ["c"], ["d"], alpha=0.5),
        helper.make_node("LeakyRelu", ["d"], ["e"]),
        helper.make_node("Conv", ["e", "v", ""], ["f"]),
        helper.make_node("Relu", ["f"], ["g"]),
        helper.make_node("Sigmoid", ["g"], ["h"]),
        helper.make_node("Softmax", ["h"], ["i"], axis=1),
        helper.make_node("Identity", ["i"], ["y"]),
    ]
    model = onnx_model(nodes, {"w": normal(rng, 6, 2, 3, 2, 3) / 6, "v": normal(rng, 3, 6, 1, 1, 1)}, None)
    x = normal(rng, 2, 4, 7, 8, 9)
    assert load(model).outputs[0].name == "y"
    assert relative_error(load(model)(x), ReferenceEvaluator(model).run(None, {"x": x})[0]) < 1e-5


def test_names_and_declared_shapes_carry_over(rng, load):
    graph = load(small_network(rng))
    assert [x.name for x in graph.inputs] == ["x"] and list(graph.parameters) == ["w1", "b1", "w2"]
    assert str(graph.infer_shapes()["y"]) == "(n, 3, d, h, w)"
    assert graph.infer_shapes({"x": (1, 1, 5, 6, 7)}).outputs == [(1, 3, 5, 6, 7)]


def test_a_repeated_placeholder_does_not_tie_sizes_together(rng, load):
    graph = load(onnx_model([helper.make_node("Relu", ["x"], ["y"])], {}, ("None", "None", "?", -1, 0)))
    assert graph(normal(rng, 1, 2, 3, 4, 5)).shape == (1, 2, 3, 4, 5)


def test_weights_listed_as_inputs_are_parameters_unless_absent(rng, load):
    model = small_network(rng)
    for name in ("w2", "w1"):
        model.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    del model.graph.initializer[2]
    assert [x.name for x in load(model).inputs] == ["x", "w2"]


def test_nodes_out_of_order_and_external_data(rng, load):
    model, x = small_network(rng), normal(rng, 1, 1, 4, 5, 6)
    want = load(model)(x)
    model.graph.node.reverse()
    assert np.array_equal(load(model, save_as_external_data=True, size_threshold=0, location="weights")(x), want)


def test_all_unsupported_ops_are_named_at_once(load):
    kinds = [("Sin", ""), ("LSTM", ""), ("Sin", ""), ("Relu", "vendor")]
    nodes = [helper.make_node(kind, ["x"], [f"y{i}"], domain=domain) for i, (kind, domain) in enumerate(kinds)]
    with pytest.raises(vx.ModelError, match=r"lacks: LSTM, Sin, vendor\.Relu\."):
        load(onnx_model(nodes, {}))


def _set_input(node, index, name):
    node.input[index] = name


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda g: _set_input(g.node[1], 0, "nowhere"), "nothing computes 'nowhere'"),
        (lambda g: _set_input(g.node[0], 0, "y"), "cycle"),
        (lambda g: _set_input(g.node[0], 1, ""), "leaves out an input"),
        (lambda g: _set_input(g.node[2], 1, "w1"), "takes 1 input channel"),
        (lambda g: g.node[1].input.append("x"), "cannot take 2 inputs"),
        (lambda g: g.initializer[0].dims.append(2**40), "damaged"),
        (lambda g: g.node[2].attribute.append(helper.make_attribute("strides", [0, 1, 1])), "stride"),
        (lambda g: g.node[2].attribute.append(helper.make_attribute("kernel_shape", [3, 3, 3])), "declares a kernel"),
    ],
)
def test_inconsistent_models(rng, load, damage, words):
    model = small_network(rng)
    damage(model.graph)
    with pytest.raises(vx.ModelError, match=words):
        load(model)


def test_an_old_softmax_joins_the_later_axes(rng, load):
    x = normal(rng, 2, 3, 4, 5, 6)
    y = load(onnx_model([helper.make_node("Softmax", ["x"], ["y"], axis=2)], {}, ("n", 3, "d", "h", "w"), opset=11))(x)
    assert relative_error(y, np.exp(x) / np.exp(x).sum((2, 3, 4), keepdims=True)) < 1e-6


def test_a_file_cut_anywhere_is_refused(rng, tmp_path):
    whole, path = small_network(rng).SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(vx.ModelError, match=r"cut\.onnx"):
            vx.load(path)


def test_changed_bytes_load_or_are_refused(rng, tmp_path):
    whole, path, refused = small_network(rng).SerializeToString(), tmp_path / "changed.onnx", 0
    for _ in range(500):
        changed = bytearray(whole)
        changed[rng.integers(-150, 150)] = rng.integers(256)
        path.write_bytes(changed)
        try:
            vx.load(path)
        except vx.ModelError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    "entry",
    [
        {"location": "../outside"},
        {"location": "{folder}/outside"},
        {"location": "link"},
        {"location": "linked/outside"},
        {"location": "absent"},
        {"location": "inside", "offset": "4000"},
        {"location": "inside", "offset": "-1"},
        {"location": "inside", "length": str(2**50)},
        {"location": "inside", "length": "8"},
    ],
    ids=str,
)
def test_external_data_must_lie_in_a_file_in_the_models_folder(rng, tmp_path, entry):
    model, folder = small_network(rng), tmp_path / "model"
    folder.mkdir()
    tensor = model.graph.initializer[0]
    for path in (tmp_path / "outside", folder / "inside"):
        path.write_bytes(tensor.raw_data)
    make_link(folder / "link", tmp_path / "outside")
    make_link(folder / "linked", tmp_path)
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entry.items():
        tensor.external_data.add(key=key, value=value.format(folder=tmp_path))
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(vx.ModelError, match=r"external data|damaged"):
        vx.load(folder / "net.onnx")


@pytest.mark.parametrize("op", ["ConstantOfShape", "Range", "Tile", "Expand"])
def test_a_huge_constant_takes_no_memory_to_open(load, op):
    arrays = {
        "zero": np.array(0),
        "one": np.array(1),
        "ones": np.array([1]),
        "n": np.array(2**44),
        "ns": np.array([2**44]),
    }
    inputs = {"ConstantOfShape": ["ns"], "Range": ["zero", "n", "one"]}.get(op, ["ones", "ns"])
    with pytest.raises((vx.ModelError, vx.OutOfMemoryError)):
        load(onnx_model([helper.make_node(op, inputs, ["y"])], arrays, (1,)))(np.ones(1, np.float32))


@pytest.mark.parametrize("shape", [(5,), (None,)])
@pytest.mark.parametrize(("start", "want"), [(-2, [3, 2, 1, 0]), (-5, [0]), (-9, [0]), (-(2**63), [0])])
def test_a_backward_slice_from_before_the_beginning_takes_the_first_element(load, shape, start, want):
    bounds = {name: np.array([n]) for name, n in {"start": start, "end": -(2**63), "axis": 0, "step": -1}.items()}
    graph = load(onnx_model([helper.make_node("Slice", ["x", *bounds], ["y"])], bounds, shape))
    assert graph(np.arange(5, dtype=np.float32)).tolist() == want


def test_squeezing_an_empty_list_of_axes_squeezes_all(load):
    model = onnx_model([helper.make_node("Squeeze", ["x", "axes"], ["y"])], {"axes": np.zeros(0, int)}, (1, 3, 1))
    assert load(model).outputs[0].shape == (3,)


@pytest.mark.parametrize(
    ("targets", "other"),
    [
        ([(1, 2, -1), (1, 2, -1, 4, 4)], (1, 2, 8, 8, 8)),
        ([(-1, 4, 4, 4)], (1, 2, 8, 8, 8)),
        ([(1, 2, 2, 2, 2, 2, 2, 2)], (1, 2, 2, 4, 8)),
    ],
)
def test_a_freed_size_is_refused_where_a_reshape_would_scramble_it(rng, tmp_path, targets, other):
    names = ["x", *"a" * (len(targets) - 1), "y"]
    nodes = [helper.make_node("Reshape", [names[i], f"to{i}"], [names[i + 1]]) for i in range(len(targets))]
    x, arrays = normal(rng, 1, 2, 4, 4, 4), {f"to{i}": np.array(target) for i, target in enumerate(targets)}
    onnx.save(onnx_model(nodes, arrays, x.shape), tmp_path / "net.onnx")
    graph = vx.load(tmp_path / "net.onnx", any_size=True)
    assert np.array_equal(graph(x), x.reshape(targets[-1]))
    with pytest.raises(vx.ShapeError):
        graph(normal(rng, *other))


def test_a_name_that_no_file_can_have_is_refused():
    with pytest.raises(vx.ModelError, match="Cannot read"):
        vx.load("a\0.onnx")

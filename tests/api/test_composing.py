"""Graphs that are called on graph values."""

import pickle

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import voxelith as vx
from voxelith import nn

pytestmark = pytest.mark.usefixtures("here")

SHAPE = ("n", 2, "d", "h", "w")


def network(seed=0, *layers):
    net = nn.Sequential(nn.Conv(3, 3, padding=1), *layers, vx.relu, nn.Conv(2, 1))
    return vx.Graph(net(vx.input("image", SHAPE)).named("logits"), seed=seed)


def reloaded(graph, name="saved.onnx"):
    graph.save(name)
    return vx.load(name)


def close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 2, 4, 6, 8), np.float32)


@pytest.mark.parametrize("opened", [lambda graph: graph, reloaded], ids=["built", "loaded"])
def test_a_wrapped_graph_runs_and_is_saved(opened, x):
    inner = opened(network())
    listing, expected = str(inner), vx.softmax(inner(2 * x - 1), 1)
    outer = vx.Graph(vx.softmax(inner(2 * vx.input("scan", SHAPE) - 1), 1))
    assert list(outer.parameters) == list(inner.parameters) and str(inner) == listing
    for graph in (outer, vx.compile(outer), reloaded(outer), pickle.loads(pickle.dumps(outer))):
        close(graph(scan=x), expected)
    close(onnxruntime.InferenceSession("saved.onnx").run(None, {"scan": x})[0], expected)


def test_two_files_with_the_same_names(x):
    first, second = (reloaded(network(seed)) for seed in (1, 2))
    both = vx.Graph(second(first(vx.input("image", SHAPE))))
    assert list(both.parameters) == [*first.parameters, *(f"{name}:2" for name in second.parameters)]
    assert both.parameters["conv_0.weight:2"] is second.parameters["conv_0.weight"]
    again = vx.Graph(both(vx.input("image", SHAPE)))
    assert list(again.parameters) == list(reloaded(both).parameters) == list(both.parameters)
    for graph in (both, again, reloaded(both)):
        close(graph(x), second(first(x)))
    close(vx.predict(both, x[0]), second(first(x))[0])
    assert list(vx.Graph(second(vx.input("image", SHAPE))).parameters) == list(second.parameters)


@pytest.mark.parametrize("name", ["logits", "relu_0", "conv_0.weight"])
def test_an_outer_name_wins(name, x):
    inner = reloaded(network())
    outer = vx.Graph(inner(vx.input(name, SHAPE)).named("conv_0"))
    assert (outer.inputs[0].name, outer.outputs[0].name) == (name, "conv_0")
    close(reloaded(outer)(**{name: x}), inner(x))


def test_new_layers_take_other_numbers():
    inner = network()
    outer = vx.Graph(nn.Sequential(nn.Conv(2, 1), inner)(vx.input("image", SHAPE)))
    assert list(outer.parameters) == ["conv_2.weight", "conv_2.bias", *inner.parameters]


def test_a_graph_that_is_called_twice_shares_its_weights(x):
    layers = nn.Sequential(nn.Conv(2, 3, padding=1), nn.BatchNorm(), vx.tanh)
    image = vx.input("image", SHAPE)
    plain = vx.Graph(vx.mean(layers(layers(image)) ** 2))
    inner = reloaded(vx.Graph(layers(image)))
    composed = vx.Graph(vx.mean(inner(inner(image)) ** 2))
    (expected, wanted), (value, gradients) = (vx.value_and_grad(graph)(x) for graph in (plain, composed))
    close(value, expected)
    assert list(gradients) == list(wanted) == list(inner.parameters) and list(composed.state) == list(plain.state)
    for name in wanted:
        close(gradients[name], wanted[name])
    for name in plain.state:
        close(inner.state[name], plain.state[name])


def test_training_changes_what_the_inner_graph_computes_and_saves(x):
    inner, labels = reloaded(network(0, nn.BatchNorm())), (x[:, 0] > 0).astype(np.uint8)
    before = nn.cross_entropy(inner(x), labels)
    loss = vx.Graph(nn.cross_entropy(inner(vx.input("image", SHAPE)), vx.input("labels", dtype="uint8")))
    step, optimiser = vx.value_and_grad(loss), nn.AdamW(loss.parameters, lr=0.05)
    for _ in range(40):
        optimiser.step(step(image=x, labels=labels)[1])
    assert nn.cross_entropy(inner(x), labels) < before / 2
    close(nn.cross_entropy(reloaded(inner)(x), labels), loss(image=x, labels=labels))


def test_dropout_follows_the_outer_graph_s_mode():
    inner, ones = reloaded(vx.Graph(nn.Dropout(0.5)(vx.input("x", (None,))))), np.ones(200, np.float32)
    value = vx.input("x", (None,))
    outer = vx.Graph([inner(value), inner(value)])
    assert_array_equal(outer(ones), [ones, ones])
    first, second = vx.compile(outer, training=True)(ones)
    assert set(first) == set(second) == {0, 2} and (first != second).any()


def test_a_traced_function_may_call_a_graph(x):
    inner = network()
    (y, pullback), (expected, own) = vx.vjp(lambda value: inner(value), x), vx.vjp(inner, x)
    close(y, expected)
    close(pullback(y), own(y))


def test_arguments_by_name_and_arrays_among_them():
    a, b, data = vx.input("a", ("n",)), vx.input("b", ("n",)), np.float32([1, 2])
    inner, value = vx.Graph([a - b, b], [a, b]), vx.input("b")
    assert_array_equal(vx.Graph(inner(b=value, a=data))(np.float32([5, 7])), [[-4, -5], [5, 7]])
    assert_array_equal(vx.Graph(inner(value, b=data)[0])(np.float32([5, 7])), [4, 5])
    with pytest.raises(vx.ArgumentError, match="got 1 by position"):
        inner(value)


def test_weights_that_have_no_shape_yet(x):
    inner = vx.Graph(nn.Conv(3, 1)(vx.input("image")))
    close(vx.Graph(inner(vx.input("image", SHAPE)))(x), inner(x))


@pytest.mark.parametrize("shape", [("w", "h"), (None, None), (4, 6), None], ids=str)
def test_named_sizes_belong_to_the_call(shape):
    value = vx.input("x", ("h", "w"))
    inner, data = vx.Graph(vx.reshape(value, value.shape[::-1])), np.arange(24, dtype=np.float32).reshape(4, 6)
    outer_value = vx.input("x", shape)
    outer = vx.Graph([inner(outer_value), inner(outer_value[1:, 1:])])
    for graph in (outer, reloaded(outer)):
        for actual, expected in zip(graph(data), (data.reshape(6, 4), data[1:, 1:].reshape(5, 3)), strict=True):
            assert_array_equal(actual, expected)


def test_arithmetic_on_named_sizes(x):
    image = vx.input("image", SHAPE)
    _, _, d, h, w = image.shape
    inner = vx.Graph(vx.resize(image, ((d + 1) // 2, 2 * h - 1, w + d)))
    outer = vx.Graph(inner(vx.input("scan")[..., 1:, :, 2:]))
    for graph in (outer, reloaded(outer), vx.Graph(outer(vx.input("scan")))):
        assert_array_equal(graph(x), inner(x[..., 1:, :, 2:]))


@pytest.mark.parametrize(
    ("shape", "words"),
    [((1, 3, 8), r"\(1, 3, 8\)\.\n.*axis 1"), ((1, 2), "rank 3"), ((1, 2, 9), "any_size=True")],
)
def test_a_wrong_shape_is_refused_at_the_call(shape, words):
    inner = vx.Graph(vx.relu(vx.input("image", (None, 2, 8))))
    with pytest.raises(vx.ShapeError, match=rf"(?s)input 'image' has the shape \(\?, 2, 8\), but it got .*{words}"):
        inner(vx.input("scan", shape))


@pytest.mark.parametrize("declared", [(3, 3), ("n", "n")])
def test_a_shape_that_is_not_known_yet_is_checked_later(declared):
    outer = vx.Graph(vx.Graph(vx.relu(vx.input("square", declared)))(vx.input("x")))
    assert outer(np.ones((3, 3), np.float32)).shape == (3, 3)
    with pytest.raises(vx.ShapeError, match="input square"):
        outer(np.ones((3, 4), np.float32))


@pytest.mark.parametrize(("dtype", "words"), [("float64", "float64"), (None, "not known")])
def test_a_wrong_dtype_is_refused(dtype, words):
    with pytest.raises(vx.DTypeError, match=rf"input 'image' is float32, but it got .*{words}"):
        network()(vx.input("scan", SHAPE, dtype))

"""`vjp`, `grad` and `value_and_grad` on whole graphs and functions; and dropout's modes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import voxelith as vx
from tests.support.helpers import launches, normal, relative_error, steps


def test_a_u_net_matches_pytorch_in_float64(rng):
    shapes = [(8, 2, 3, 3, 3), (8,), (16, 8, 3, 3, 3), (16, 8, 2, 2, 2), (8, 16, 3, 3, 3), (3, 8, 1, 1, 1)]
    weights, x = [normal(rng, *shape) / 4 for shape in shapes], normal(rng, 2, 2, 12, 16, 20)
    target = np.eye(3, dtype=np.float32)[rng.integers(3, size=(2, 12, 16, 20))].transpose(0, 4, 1, 2, 3)

    def loss(image, truth, w, conv, up, norm, pool, cat, gelu, log_softmax, mean):
        skip = gelu(norm(conv(image, w[0], padding=1), weight=w[1]))
        deep = up(gelu(conv(pool(skip, 2), w[2], padding=1)), w[3], stride=2)
        joined = gelu(conv(cat([skip, deep], 1), w[4], padding=1) + skip)
        return -mean(log_softmax(conv(joined, w[5]), 1) * truth)

    image, truth = vx.input("image", (None, 2, "d", "h", "w")), vx.input("truth")
    ours = vx.conv, vx.conv_transpose, vx.instance_norm, vx.max_pool, vx.concat, vx.gelu, vx.log_softmax, vx.mean
    graph = vx.Graph(loss(image, truth, weights, *ours))
    value, gradients = vx.value_and_grad(graph)(x, truth=target)

    tensors = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in weights]
    theirs = F.conv3d, F.conv_transpose3d, F.instance_norm, F.max_pool3d, torch.cat, F.gelu, F.log_softmax, torch.mean
    want = loss(torch.tensor(x).double(), torch.tensor(target), tensors, *theirs)
    assert value == pytest.approx(want.item(), rel=1e-5) and list(gradients) == list(graph.parameters)
    for got, dw in zip(gradients.values(), torch.autograd.grad(want, tensors), strict=True):
        assert relative_error(got, dw.numpy()) < 1e-5
    for threads in (1, 3):
        again = vx.grad(graph, threads=threads)(x, target)
        assert all(np.array_equal(again[name], gradients[name]) for name in gradients)


def test_a_step_reads_the_parameters_as_they_are():
    x = vx.input("x")
    y = x * np.float32([1, 2])
    graph = vx.Graph([vx.sum(y * y), y])
    (name,), step = graph.parameters, vx.value_and_grad(graph, wrt=[*graph.parameters, "x"])
    for w in ([1, 2], [3, 4]):
        graph.parameters[name][:] = w
        (value, passed), gradients = step(np.float32([1, 1]))
        assert (value, passed.tolist()) == (np.square(w).sum(), w)
        assert gradients[name].tolist() == [2 * n for n in w] and gradients["x"].tolist() == [2 * n * n for n in w]


def test_a_function_is_traced_with_what_it_closes_over_now():
    state = {}
    gradient = vx.grad(lambda a, b: vx.sum(a * b * state["array"] * state["number"]), wrt=(1, 0))
    for state["array"], state["number"] in [(np.float32([2]), 3), (np.float32([5]), 3), (np.float32([5]), 7)]:
        scale = state["array"].item() * state["number"]
        assert [g.item() for g in gradient(np.float32([1]), np.float32([2]))] == [scale, 2 * scale]


def test_a_pullback_keeps_its_own_copies():
    x = np.float32([1, 2])
    y, pullback = vx.vjp(lambda x: vx.exp(x * x), x)
    want = 2 * x * y
    x[:], y[:] = 0, 0
    for _ in range(2):
        np.testing.assert_allclose(pullback(np.ones(2))[0], want, rtol=1e-6)


def test_arguments_that_are_unused_returned_or_not_floats():
    (same, _), pullback = vx.vjp(lambda a, b, c: (a, a + c), np.float32([1]), np.float64([1, 2]), np.int8([3]))
    a, b, c = pullback((same, None))
    assert (a.tolist(), b.tolist(), c) == ([1], [0, 0], None)


def test_long_sums_of_a_weight_gradient_keep_their_accuracy(rng):
    x = rng.random((1, 1, 128, 128, 128), np.float32) + 1
    dw = vx.grad(lambda w, x: vx.sum(vx.conv(x, w) * 0.1))(np.ones((1, 1, 1, 1, 2), np.float32), x)
    want = [x[..., :-1].sum(dtype=float) * 0.1, x[..., 1:].sum(dtype=float) * 0.1]
    np.testing.assert_allclose(dw.ravel(), want, rtol=2e-7)


@pytest.mark.parametrize("terms", [512, 513, 2048, 4096, 8192, 50_000])
def test_a_product_of_like_terms_and_its_gradient_keep_their_accuracy(terms):
    tenths, ones = np.full((terms, 16), 0.1, np.float32), np.ones((terms, 16), np.float32)
    _, pullback = vx.vjp(vx.linear, ones, np.eye(16, dtype=np.float32))
    for sums in (vx.matmul(tenths.T, ones), pullback(tenths)[1]):
        assert relative_error(sums, np.full((16, 16), terms / 10)) < 1e-5


def test_a_transposed_convolution_multiplies_each_tap_once(rng):
    x, w = normal(rng, 1, 2, 5, 6, 7), normal(rng, 2, 3, 3, 4, 2)
    run = vx.compile(vx.Graph(vx.conv_transpose(vx.input("x"), w, stride=2)))
    (step,) = launches(run, x)
    assert step.multiply_adds == 2 * 3 * (3 * 4 * 2) * (6 * 7 * 7)  # The overhang makes one more window where taps > 2.


def test_chains_and_activations_are_fused(rng):
    x = vx.input("x")
    y = vx.relu(vx.group_norm(vx.sigmoid(x * 2 + 1) * x, 2))
    assert steps(vx.compile(vx.Graph(y)), normal(rng, 2, 4, 9)) == ["multiply, add, sigmoid, multiply", "normalize"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: vx.grad(vx.relu)(x), vx.ShapeError, r"one number, .* shape \(3,\)"),
        (lambda x: vx.grad(vx.argmax)(x), vx.DTypeError, "int64"),
        (lambda x: vx.grad(vx.sum, wrt=1)(x), vx.ArgumentError, "wrt is 1"),
        (lambda x: vx.grad(vx.Graph(vx.input("x")), wrt="w"), vx.ArgumentError, "'w'"),
        (lambda x: vx.vjp(vx.relu, x)[1](x[:2]), vx.ShapeError, r"\(3,\), not \(2,\)"),
        (lambda x: vx.vjp(lambda _: 1.0, x), vx.ArgumentError, "must return"),
        (lambda x: vx.vjp(np.sort, x), vx.DTypeError, "only Voxelith's operators"),
        (lambda x: vx.vjp(lambda x: x if x > 0 else -x, x), vx.ArgumentError, "vx.where"),
        (lambda x: vx.grad(vx.grad(vx.sum))(x), vx.ArgumentError, "nested"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones(3, np.float32))


def test_dropout_on_arrays():
    x = np.ones((400, 500), np.float32)
    y = vx.dropout(x, 0.2)
    assert set(np.unique(y)) == {0, 1.25} and abs((y == 0).mean() - 0.2) < 0.006
    assert abs(np.corrcoef(y[:, 1:].ravel(), y[:, :-1].ravel())[0, 1]) < 0.015
    assert not np.array_equal(*(vx.dropout(x[0]) for _ in range(2)))
    assert np.array_equal(vx.dropout(x, seed=1), vx.dropout(np.asfortranarray(x), seed=1))
    assert not vx.dropout(x, 1).any() and (vx.dropout(x, 0) == 1).all()
    y, pullback = vx.vjp(vx.dropout, x)
    assert not y.all() and np.array_equal(pullback(x)[0], y)


def test_dropout_in_a_graph_follows_its_mode_and_seed():
    x, value = np.ones(500, np.float32), vx.input("x")
    graph = vx.Graph([vx.dropout(value), vx.dropout(value)])
    assert all(y.all() for y in (*graph(x), *vx.compile(graph)(x), *vx.vjp(graph, x)[0]))
    first, second, other = (vx.compile(graph, training=True, seed=seed) for seed in (4, 4, 5))
    masks = [*first(x), *first(x), *other(x)]
    assert np.array_equal(masks[:4], [*second(x), *second(x)]) and len(np.unique(masks, axis=0)) == 6


def test_values_compare_element_by_element():
    gradient = vx.grad(lambda x: vx.sum(vx.where(x == 0, 5.0, x) + x * (x != 1)))
    assert gradient(np.float32([0, 1, 2])).tolist() == [1, 1, 2]

import numpy as np
import pytest
import torch
from torch.nn import functional

import voxelith as vx
from tests.support.helpers import normal, relative_error
from voxelith import nn


def tensors(graph):
    return {
        name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in graph.parameters.items()
    }


def test_convolution_norm_and_pool_forwards_and_backwards(rng):
    net = nn.Sequential(nn.Conv(2, 3, padding=2, dilation=2, name="conv"), nn.BatchNorm(name="norm"), nn.MaxPool(2))
    graph, x = vx.Graph(vx.mean(net(vx.input("x", (3, 1, 7, 7, 7))) ** 3)), normal(rng, 3, 1, 7, 7, 7)
    loss, gradients = vx.value_and_grad(graph)(x)

    p, mean, variance = tensors(graph), torch.zeros(2).double(), torch.ones(2).double()
    y = functional.conv3d(torch.tensor(x).double(), p["conv.weight"], p["conv.bias"], padding=2, dilation=2)
    y = functional.batch_norm(y, mean, variance, p["norm.weight"], p["norm.bias"], training=True)
    (want := (functional.max_pool3d(y, 2) ** 3).mean()).backward()
    assert list(gradients) == ["conv.weight", "conv.bias", "norm.weight", "norm.bias"]
    np.testing.assert_allclose(loss, want.item(), 1e-5)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, p[name].grad, 1e-4, 1e-5)
    np.testing.assert_allclose(graph.state["norm.running_mean"], mean, 1e-5)
    np.testing.assert_allclose(graph.state["norm.running_var"], variance, 1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: nn.Conv(6, (1, 3, 2), stride=2, groups=2), lambda: torch.nn.Conv3d(4, 6, (1, 3, 2), 2, groups=2)),
        (lambda: nn.ConvTranspose(6, 3, stride=2, groups=2), lambda: torch.nn.ConvTranspose3d(4, 6, 3, 2, groups=2)),
        (lambda: nn.Linear(3), lambda: torch.nn.Linear(7, 3)),
        (lambda: nn.BatchNorm(), lambda: torch.nn.BatchNorm3d(4)),
        (lambda: nn.InstanceNorm(affine=True), lambda: torch.nn.InstanceNorm3d(4, affine=True)),
        (lambda: nn.GroupNorm(2), lambda: torch.nn.GroupNorm(2, 4)),
        (lambda: nn.LayerNorm((6, 7)), lambda: torch.nn.LayerNorm((6, 7))),
        (lambda: nn.AvgPool(2), lambda: torch.nn.AvgPool3d(2)),
        (lambda: nn.SumPool(2), lambda: torch.nn.AvgPool3d(2, divisor_override=1)),
        (lambda: nn.LpPool(2, 2), lambda: torch.nn.LPPool3d(2, 2)),
        (lambda: nn.AdaptiveMaxPool(3), lambda: torch.nn.AdaptiveMaxPool3d(3)),
        (lambda: nn.AdaptiveAvgPool(3), lambda: torch.nn.AdaptiveAvgPool3d(3)),
        (nn.GlobalMaxPool, lambda: torch.nn.AdaptiveMaxPool3d(1)),
        (nn.GlobalAvgPool, lambda: torch.nn.AdaptiveAvgPool3d(1)),
        (lambda: nn.Upsample(scale_factor=2), lambda: torch.nn.Upsample(scale_factor=2)),
        (nn.Dropout, torch.nn.Dropout),
        (nn.Flatten, torch.nn.Flatten),
    ],
)
def test_a_layer_takes_pytorchs_weights(rng, ours, theirs):
    x, module = normal(rng, 2, 4, 5, 6, 7), theirs().eval()
    graph = vx.Graph(nn.Sequential(ours())(vx.input("x", x.shape)))
    assert [name.split(".")[1] for name in graph.parameters] == [name for name, _ in module.named_parameters()]
    for name, parameter in zip(graph.parameters, module.parameters(), strict=True):
        graph.parameters[name] = parameter.data.normal_().numpy()
    assert relative_error(graph(x), module(torch.tensor(x)).detach().numpy()) < 1e-5


@pytest.mark.parametrize(("layer", "operator"), [(nn.Conv, vx.conv), (nn.ConvTranspose, vx.conv_transpose)])
@pytest.mark.parametrize("bias", ["channel", "position"])
def test_several_inputs_are_summed(rng, layer, operator, bias):
    a, b = normal(rng, 2, 3, 5, 6), normal(rng, 2, 1, 5, 6)
    graph = vx.Graph(layer(4, 3, bias=bias, name="c")(vx.input("a", a.shape), vx.input("b", (None, 1, None, None))))
    p, y = graph.parameters, graph(a, b)
    assert p["c.bias"].shape == ((4,) if bias == "channel" else y.shape[1:])
    shift = p["c.bias"][:, None, None] if bias == "channel" else p["c.bias"]
    assert relative_error(y, operator(a, p["c.weight"]) + operator(b, p["c.weight_1"]) + shift) < 1e-6
    assert graph.infer_shapes()["b"] == b.shape


def test_a_shared_layer_has_one_weight_and_the_sum_of_the_gradients(rng):
    layer, x = nn.Conv(2, 3, padding=1, bias=False, name="c"), normal(rng, 1, 2, 9)
    graph = vx.Graph(vx.sum(layer(layer(vx.input("x", x.shape)))))
    (weight,) = tensors(graph).values()
    functional.conv1d(
        functional.conv1d(torch.tensor(x).double(), weight, padding=1), weight, padding=1
    ).sum().backward()
    assert relative_error(vx.grad(graph)(x)["c.weight"], weight.grad.numpy()) < 1e-5
    assert vx.Graph(layer(vx.input("other"))).parameters["c.weight"] is graph.parameters["c.weight"]
    with pytest.raises(vx.ShapeError, match="takes 2 input channel"):
        layer(vx.input("wide", (1, 3, 9)))


def test_weights_wait_for_their_shapes(rng):
    def build(shape):
        return vx.Graph(nn.Sequential(nn.Conv(4, 3), vx.relu, nn.Flatten(), nn.Linear(2))(vx.input("x", shape)))

    late, x = build(None), normal(rng, 2, 3, 6, 5)
    assert late.infer_shapes({"x": x.shape})["linear_0.weight"] == (2, 48)
    with pytest.raises(vx.ShapeError, match="no values yet"):
        late.parameters["conv_0.weight"]
    assert np.array_equal(vx.compile(late)(x), build(x.shape)(x))
    assert late.parameters["conv_0.weight"].shape == (4, 3, 3, 3)


def test_seeds():
    def weight(seed, **options):
        return next(
            iter(vx.Graph(nn.Conv(8, 3, **options)(vx.input("x", (1, 4, 9, 9))), seed=seed).parameters.values())
        )

    assert np.array_equal(weight(1), weight(1)) and not np.array_equal(weight(1), weight(2))
    assert not np.array_equal(weight(1, name="a"), weight(1, name="b"))
    assert not np.array_equal(weight(None), weight(None))
    assert 0.9 / 6 < np.abs(weight(0)).max() <= 1 / 6
    x = vx.input("x", (1, 4, 9))
    a, b = (vx.Graph(nn.Conv(8, 3, seed=5, name=str(n))(x), seed=n).parameters[f"{n}.weight"] for n in (1, 2))
    assert np.array_equal(a, b)


def test_only_training_updates_the_state(rng):
    graph, x = vx.Graph(nn.BatchNorm(momentum=0.5, name="n")(vx.input("x", (None, 2, 50)))), normal(rng, 4, 2, 50) + 3
    assert relative_error(graph(x), x) < 1e-5 and relative_error(vx.compile(graph)(x), x) < 1e-5
    vx.vjp(graph, x)
    assert not graph.state["n.running_mean"].any()
    train = vx.compile(graph, training=True)
    for step, share in [(train, 0.5), (train, 0.75), (lambda x: vx.vjp(graph, x, training=True)[0], 0.875)]:
        assert abs(step(x).mean()) < 1e-5
        np.testing.assert_allclose(graph.state["n.running_mean"], share * x.mean((0, 2)), 1e-5)
    np.testing.assert_allclose(graph(x), vx.batch_norm(x, *graph.state.values()), 1e-5, 1e-6)


def test_a_shared_norm_updates_its_state_once_for_each_use(rng):
    norm, x = nn.BatchNorm(momentum=0.5, name="n"), normal(rng, 4, 2, 50)
    value = vx.input("x", x.shape)
    graph = vx.Graph(norm(value) + norm(value + 8))
    vx.compile(graph, training=True)(x)
    np.testing.assert_allclose(graph.state["n.running_mean"], 0.75 * x.mean((0, 2)) + 4, 1e-5)


def test_a_layer_computes_on_arrays(rng):
    layer, x = nn.Conv(2, 3, name="c"), normal(rng, 1, 3, 8)
    assert np.array_equal(layer(x), vx.conv(x, *vx.Graph(layer(vx.input("x"))).parameters.values()))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nn.Conv(0, 3), "out_channels"),
        (lambda: nn.Conv(3, 3, groups=2), "2 groups"),
        (lambda: nn.Conv(3, 3, bias="voxel"), "bias"),
        (lambda: nn.Sequential(nn.Flatten), "layers and functions"),
        (lambda: nn.Linear(2)(vx.input("a"), vx.input("b")), "one input"),
        (lambda: nn.Flatten()(), "needs an input"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(vx.ArgumentError, match=words):
        call()


def test_the_listing():
    net = nn.Sequential(nn.Conv(2, 3, bias=False), nn.BatchNorm(affine=False, name="norm"), vx.relu)
    assert str(vx.Graph(net(vx.input("x", (None, 1, "w"))))).splitlines() == [
        "input x: float32 (?, 1, w)",
        "parameter conv_0.weight: float32 (2, 1, 3)",
        "state norm.running_mean: float32 (2)",
        "state norm.running_var: float32 (2)",
        "conv_0: float32 (?, 2, w - 2) = conv(x, conv_0.weight)",
        "norm: float32 (?, 2, w - 2) = batch_norm(conv_0, norm.running_mean, norm.running_var, training=None)",
        "sequential_0: float32 (?, 2, w - 2) = relu(norm)",
        "return sequential_0",
    ]


def test_a_slice_of_a_sequence_shares_its_weights(rng):
    net, x = nn.Sequential(nn.Conv(2, 1), vx.relu, nn.Conv(3, 1, name="last")), normal(rng, 1, 2, 4)
    np.testing.assert_allclose(net(x), net[2:](net[:2](x)), atol=1e-6)


def test_what_a_layer_takes_and_gives_is_checked():
    x = vx.input("x", (1, 2, 4))
    assert len(nn.Sequential(lambda y: [y + 1, y + 2])(x)) == 2
    for result in (None, np.ones(3), []):
        with pytest.raises(vx.ArgumentError, match="must give graph values"):
            nn.Sequential(lambda _, result=result: result)(x)
    with pytest.raises(vx.ArgumentError, match="not None"):
        nn.Conv(2, 1)(x, None)

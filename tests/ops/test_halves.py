"""Whatever an operator, a layer or a model's node is made of, it computes halves in float32 and rounds once.

So its result is within half a step of the one that it gives for the same numbers in float32. A second rounding on the
way shows as a larger error, and any intermediate value that is never rounded cannot overflow.
"""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import voxelith as vx
from tests.formats.test_mxnet import symbol
from tests.ops.test_ops import ALL, cotangents, graph_of, listed, make, sources
from voxelith import nn
from voxelith.shapes.dtypes import is_half
from voxelith.torch import accelerate

HALVES = (np.float16, ml_dtypes.bfloat16)
each_half = pytest.mark.parametrize("half", HALVES)
CONV_THEN_ELU = "conv-9"  # This sample calls two operators, and each rounds.
# As in PyTorch, the gradients of these single ops start from their result, which is rounded.
FROM_THE_RESULT = {"exp", "log_softmax", "power", "sigmoid", "softmax", "sqrt", "tanh"}


def widened(arrays):
    return [x.astype(np.float32) if is_half(x.dtype) else x for x in arrays]


def assert_rounded_once(got, want):
    for y, wide in zip(listed(got), listed(want), strict=True):
        if is_half(y.dtype):
            info = ml_dtypes.finfo(y.dtype)
            y, wide = (np.maximum(a.astype(float), float(info.min)) for a in (y, wide))  # for an empty window
            step = float(info.eps) * 2 ** np.floor(np.log2(np.maximum(abs(wide), float(info.tiny))))
            noise = 4e-6 * abs(wide).max(initial=0, where=wide > float(info.min))
            assert (abs(y - wide) / (step / 2 + noise)).max(initial=0) <= 1


def check(function, wide_function, arrays, differentiated=None):
    """Checks the results, and the gradients by those arrays."""
    got, pullback = vx.vjp(function, *arrays)
    want, wide_pullback = vx.vjp(wide_function, *widened(arrays))
    assert_rounded_once(got, want)
    assert_rounded_once(function(*arrays), want)
    seeds = cotangents(listed(got))
    gradients, wanted = pullback(tuple(seeds)), wide_pullback(tuple(widened(seeds)))
    for index in range(len(arrays)) if differentiated is None else differentiated:
        assert_rounded_once(gradients[index], wanted[index])
    return got


def draw(rng, half, *shapes):
    return [(2 * rng.standard_normal(shape)).astype(half) for shape in shapes]


@pytest.mark.parametrize("name", [name for name in ALL if name != CONV_THEN_ELU])
@pytest.mark.one_in(4)
def test_every_operator(name):
    arrays = make(sample := ALL[name], HALVES[list(ALL).index(name) % 2])
    differentiated = () if name.split("-")[0] in FROM_THE_RESULT else sources(sample)
    check(graph_of(sample, arrays), graph_of(sample, widened(arrays)), arrays, differentiated)


@pytest.mark.parametrize("rows", [1, 9])
def test_a_bias_brings_a_product_back_into_range(rows):
    x, weight = np.full((rows, 2), 200, np.float16), np.full((8, 2), 200, np.float16)
    assert (vx.linear(x, weight, np.full(8, -60000, np.float16)) == 20000).all()


def test_the_parts_of_a_gradient_are_added_before_they_are_rounded():
    x = np.float16([1])
    _, pullback = vx.vjp(lambda x: (x * 300, x * -299.5), x)
    assert pullback((np.float16([300]), np.float16([300])))[0].tolist() == [150]


def test_integers_beside_halves_are_not_rounded_first():
    x = np.int32([[-100_000, 3]])
    assert vx.prelu(x, np.float16([0.25])).tolist() == [[np.float16(-25000), 3]]
    assert vx.linear(x, np.float16([[0.25, 0]])).item() == np.float16(-25000)


ANY = (3, 4, 19)
NODES = [
    *((kind, [ANY], {}) for kind in ("HardSigmoid", "HardSwish", "Selu", "Softsign", "Reciprocal", "GlobalLpPool")),
    *((kind, [ANY], {"alpha": 0.7}) for kind in ("Celu", "Swish")),
    *((kind, [(4, 1), (19,), ANY], {}) for kind in ("Sum", "Mean", "Max", "Min")),
    ("Sum", [(19,)] * 40, {}),
    *((f"Reduce{kind}", [ANY], {}) for kind in ("L1", "L2", "LogSumExp", "SumSquare", "Mean")),
    *(("LpNormalization", [ANY], {"p": p, "axis": 1}) for p in (1, 2)),
    ("LpPool", [ANY], {"p": 5, "kernel_shape": [3]}),
    ("PRelu", [ANY, (19,)], {}),
    ("Gemm", [(9, 5), (5, 8), (8,)], {}),
    ("Gemm", [(9, 5), (8, 5), (9, 1)], {"alpha": 0.3, "beta": 1.7, "transB": 1}),
    ("Gemm", [(5, 9), (5, 8)], {"alpha": 0.3, "transA": 1}),
    ("MatMul", [(3, 1, 4, 5), (2, 5, 6)], {}),
    ("Einsum", [(4, 5), (5, 6), (6, 7)], {"equation": "ij,jk,kl->il"}),
    ("Einsum", [ANY, (19, 6)], {"equation": "ijk,kl->il"}),
    ("LayerNormalization", [ANY, (19,), (1, 19)], {"axis": 1}),
    ("RMSNormalization", [ANY, (19,)], {}),
]


def onnx_node(path, kind, arrays, attributes, opset=24, outputs=1):
    """Returns the graph of one node, whose inputs are like these arrays."""
    names = [f"x{index}" for index in range(len(arrays))]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(names, arrays, strict=True)
    ]
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(kind, names, results, **attributes)
    graph = helper.make_graph([node], kind, inputs, list(map(helper.make_empty_tensor_value_info, results)))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), path)
    return vx.load(path)


@each_half
@pytest.mark.parametrize(("kind", "shapes", "attributes"), NODES, ids=[node[0] for node in NODES])
@pytest.mark.one_in(4)
def test_onnx_nodes(rng, tmp_path, kind, shapes, attributes, half):
    arrays = draw(rng, half, *shapes)
    graphs = [onnx_node(tmp_path / "net.onnx", kind, given, attributes) for given in (arrays, widened(arrays))]
    assert check(*graphs, arrays).dtype == half
    graphs[0].save(tmp_path / "saved.onnx")
    assert_rounded_once(vx.load(tmp_path / "saved.onnx")(*arrays), graphs[1](*widened(arrays)))


@pytest.mark.parametrize(
    ("kind", "value", "want"),
    [
        ("ReduceL2", 1, 40**1.5 * 2**0.5),
        ("ReduceL2", 2**-14, 40**1.5 * 2**-13.5),
        ("ReduceSumSquare", 2**-14, 128000 / 2**28),
    ],
)
def test_squares_outside_the_range_of_float16(tmp_path, kind, value, want):
    x = np.full((80, 40, 40), value, np.float16)
    assert onnx_node(tmp_path / "net.onnx", kind, [x], {})(x).item() == np.float16(want)


@pytest.mark.parametrize(
    ("op", "attributes", "shapes", "declares"),
    [
        ("Activation", {"act_type": "softsign"}, [ANY], True),
        ("Activation", {"act_type": "log_sigmoid"}, [ANY], True),
        ("LeakyReLU", {"act_type": "selu"}, [ANY], True),
        ("add_n", {}, [(19,)] * 40, True),
        ("softmax", {"temperature": 0.3}, [ANY], False),
        ("log_softmax", {"temperature": 1e-3}, [ANY], False),
        ("FullyConnected", {"num_hidden": 5}, [ANY, (5, 76), (5,)], False),
    ],
)
def test_mxnet_nodes(rng, tmp_path, op, attributes, shapes, declares):
    """A symbol need not declare its inputs' dtypes."""

    def load(dtype_number):
        content = symbol(op, attributes, [f"x{index}" for index in range(len(shapes))])
        for variable in content["nodes"][:-1] if declares else ():
            variable["attrs"] = {"__dtype__": str(dtype_number)}
        (tmp_path / "net-symbol.json").write_text(json.dumps(content))
        return vx.load(tmp_path / "net-symbol.json")

    assert check(load(2), load(0), draw(rng, np.float16, *shapes)).dtype == np.float16


@each_half
@pytest.mark.parametrize(
    ("make_layer", "inputs"),
    [
        (lambda: nn.Conv(3, 3), 3),
        (lambda: nn.Conv(3, 3, bias="position"), 1),
        (lambda: nn.ConvTranspose(3, 2, stride=2, bias="position"), 2),
        (lambda: nn.Linear(5), 1),
    ],
)
def test_layers(rng, make_layer, inputs, half):
    def graph_for(dtype):
        return vx.Graph(make_layer()(*(vx.input(f"x{index}", ANY, dtype) for index in range(inputs))))

    graph, wide = graph_for(half), graph_for(np.float32)
    for (name, array), wide_name in zip(graph.parameters.items(), list(wide.parameters), strict=True):
        assert array.dtype == half and name == wide_name
        wide.parameters[name] = array.astype(np.float32)
    assert check(graph, wide, draw(rng, half, *[ANY] * inputs)).dtype == half


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.dice_loss])
def test_losses_over_more_voxels_than_float16_counts(rng, loss):
    (logits,), labels = draw(rng, np.float16, (1, 2, 200_000)), rng.integers(2, size=(1, 200_000))
    got = check(loss, loss, [logits, labels], [0])
    assert got == loss(logits.astype(np.float32), labels)


@pytest.mark.parametrize(
    "make_module",
    [
        lambda: torch.nn.BatchNorm2d(4).eval(),
        lambda: torch.nn.BatchNorm2d(4),
        lambda: torch.nn.GroupNorm(2, 4),
        lambda: torch.nn.InstanceNorm2d(4, affine=True),
        lambda: torch.nn.AvgPool2d(3),
        lambda: torch.nn.Upsample(scale_factor=2, mode="bilinear"),
    ],
)
def test_the_bridge_near_the_top_of_float16(rng, make_module):
    x = torch.tensor(rng.uniform(-30000, 60000, (2, 4, 6, 7))).half()
    found = []
    for module, given in ((accelerate(make_module().half()), x), (make_module().double(), x.double())):
        y = module(given.requires_grad_())
        (dx,) = torch.autograd.grad(y, given, (torch.arange(y.numel()).view(y.shape) % 7 * 1000).to(y.dtype))
        found.append([y.detach().numpy(), dx.numpy()])
        x = x.detach()
    assert_rounded_once(*found)

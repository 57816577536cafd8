"""Attention, and the Einsum and ScatterND with which exporters write it and its masks."""

import numpy as np
import onnx
import pytest
import torch
from monai.networks import nets
from onnx import helper, numpy_helper

import voxelith as vx
from tests.support.helpers import normal, relative_error


@pytest.fixture
def load(tmp_path):
    def one_node(op_type, shapes=(), constants=(), **attributes):
        inputs = [helper.make_tensor_value_info(f"x{index}", 1, shape) for index, shape in enumerate(shapes)]
        weights = [numpy_helper.from_array(np.asarray(x), f"c{index}") for index, x in enumerate(constants)]
        node = helper.make_node(op_type, [x.name for x in (*inputs, *weights)], ["y"], **attributes)
        graph = helper.make_graph([node], "test", inputs, [helper.make_tensor_value_info("y", 1, None)], weights)
        onnx.save(helper.make_model(graph), tmp_path / "model.onnx")
        return vx.load(tmp_path / "model.onnx")

    return one_node


@pytest.mark.parametrize("declares_sizes", [True, False])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("blxd,blyd->blxy", [(2, 3, 9, 4), (2, 3, 10, 4)]),
        ("bcdhw,bkdhw->kbc", [(2, 3, 4, 5, 6), (2, 7, 4, 5, 6)]),
        ("bqc,bcdhw->bqdhw", [(2, 3, 4), (2, 4, 5, 6, 7)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ij,ij->ij", [(3, 4), (1, 4)]),
        ("ij,ij->", [(3, 1), (1, 3)]),
        ("bchw,bchw->bc", [(1, 2, 4, 1), (1, 2, 1, 4)]),
        ("ij,jk->ik", [(2, 1), (3, 2)]),
        ("bc,bcd->bd", [(2, 3), (2, 1, 2)]),
        ("ij,kl->", [(2, 3), (4, 5)]),
        (",ij", [(), (2, 3)]),
        ("b a, B b", [(2, 3), (4, 2)]),
        ("ij,jk,kl,j->li", [(2, 3), (3, 4), (4, 5), (3,)]),
        ("...ij,j...k", [(5, 1, 2, 3), (3, 6, 4)]),
        ("i...j->j...", [(2, 3, 4, 5)]),
        ("ijk,jl->kil", [(2, 0, 3), (0, 4)]),
    ],
)
def test_einsum_is_numpys(rng, load, tmp_path, equation, shapes, declares_sizes):
    graph = load("Einsum", [shape if declares_sizes else [None] * len(shape) for shape in shapes], equation=equation)
    graph.save(tmp_path / "saved.onnx")
    arrays = [normal(rng, *shape) for shape in shapes]
    want = np.einsum(equation, *(np.asarray(x, float) for x in arrays))
    for each in (graph, vx.load(tmp_path / "saved.onnx")):
        np.testing.assert_allclose(each(*arrays), want.astype(np.float32), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("equation", "words"),
    [
        ("ij->i", "1 terms, for 2 inputs"),
        ("ijk,jk", "'ijk' .* does not fit 2 axes"),
        ("i,jk", "'i' .* does not fit 2 axes"),
        ("i1,jk", "'i1'"),
        ("ii,jk", "no diagonals"),
        ("ij,jk->iz", "'z', which no input has"),
        ("ij,kj", "3.*4"),
    ],
)
def test_a_bad_equation_is_named(load, equation, words):
    with pytest.raises(vx.ModelError, match=words):
        load("Einsum", [(2, 3), (3, 4)], equation=equation)


@pytest.mark.parametrize("declared", [[(1, 2, 3, 4), (1, 4, 3, 2)], [[None] * 4] * 2, ["bdhw", "bwhd"]])
def test_each_summed_axis_must_agree(rng, load, declared):
    with pytest.raises(vx.ShapeError, match=r"4.*2|2.*4"):
        load("Einsum", declared, equation="bdhw,bdhw->b")(normal(rng, 1, 2, 3, 4), normal(rng, 1, 4, 3, 2))


def test_scatter_fills_a_constant(load):
    zeros, rows = np.zeros((3, 2), np.float32), np.float32([[1, 2], [3, 4]])
    assert load("ScatterND", constants=[zeros, [[-1], [0]], rows])().tolist() == [[3, 4], [0, 0], [1, 2]]
    with pytest.raises(vx.ModelError, match="index outside"):
        load("ScatterND", constants=[zeros, [[3], [0]], rows])
    with pytest.raises(vx.ModelError, match="cannot put"):
        load("ScatterND", constants=[zeros, [[0]], rows])
    with pytest.raises(vx.ModelError, match="'x0' must be a constant"):
        load("ScatterND", [(3, 2)], [[[1], [0]], rows])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "size"),
    [
        (lambda: nets.UNETR(1, 2, (32, 32, 32), feature_size=4, hidden_size=32, mlp_dim=48, num_heads=2), 32),
        (lambda: nets.SwinUNETR(in_channels=1, out_channels=2, feature_size=12), 64),
    ],
    ids=["UNETR", "SwinUNETR"],
)
def test_monais_transformers(rng, tmp_path, build, size):
    torch.manual_seed(0)
    module, x = build().eval(), normal(rng, 1, 1, size, size, size)
    torch.onnx.export(module, (torch.tensor(x),), tmp_path / "net.onnx", dynamo=False, opset_version=17)
    assert relative_error(vx.load(tmp_path / "net.onnx")(x), module(torch.tensor(x)).detach().numpy()) < 2e-5


def test_a_mask_that_onnx_would_pad_is_not_broadcast(load):
    with pytest.raises(vx.ModelError, match="shorter than the keys"):
        load("Attention", [(1, 2, 9, 4), (1, 2, 11, 4), (1, 2, 11, 4), (9, 1)])

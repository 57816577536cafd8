"""The onnx package's own node tests, through the backend interface, for every operator that Voxelith lists."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import voxelith as vx
from voxelith.formats import onnx as backend

# docs/models.md gives the reasons. All of these are refused.
REFUSED = (
    r"(FLOAT8|FLOAT6|FLOAT4|INT4|INT2|e8m0|_string|identity_(sequence|opt)|test_if_(seq|opt))",
    r"attention.*(past|softcap|qk_matmul|padded_kv|nonpad|window(?!_default))",
    r"mod_.*float",
    r"einsum_.*diagonal",
    r"scatter(nd|_elements).*_mean",
    r"resize_.*(antialias|crop_and_resize|not_larger|not_smaller)",
    r"reduce_(max|min|log_sum_exp)_empty_set",
    r"training_dropout(_default)?_mask",
    r"maxpool_with_argmax_2d_precomputed_strides",
)
# These run, and give another result.
DIFFERENT = r"training_dropout(_default)?$|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    return [
        case for case in every if len(nodes := case.model.graph.node) == 1 and nodes[0].op_type in backend.OPERATORS
    ]


def arrays(tensors):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in tensors]


def is_refused(case):
    return any(re.search(pattern, case.name) for pattern in REFUSED)


def check(case):
    for inputs, outputs in case.data_sets:
        for got, want in zip(backend.run_model(case.model, arrays(inputs)), arrays(outputs), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol  # as onnx's runner has it
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize("operator", backend.OPERATORS)
def test_operator(cases, operator):
    for case in (case for case in cases if case.model.graph.node[0].op_type == operator):
        if is_refused(case):
            with pytest.raises(vx.VoxelithError):
                check(case)
        elif not re.search(DIFFERENT, case.name):
            check(case)


def test_the_docs_give_the_operators_and_the_count(cases):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")
    assert [name for name in backend.OPERATORS if not re.search(rf"\b{name}\b", page)] == []
    passed, total, version = re.search(r"([\d,]+) of the ([\d,]+) node tests of onnx (\d+\.\d+)", page).groups()
    if not onnx.__version__.startswith(version):
        pytest.skip(f"the count is for onnx {version}")
    excluded = sum(is_refused(case) or bool(re.search(DIFFERENT, case.name)) for case in cases)
    assert (passed, total) == (f"{len(cases) - excluded:,}", f"{len(cases):,}")


def test_the_rest_of_the_interface():
    x = np.arange(6, dtype=np.float32)
    node = helper.make_node("Reshape", ["x", "shape"], ["y"])
    assert backend.run_node(node, [x, np.array([2, 3])])["y"].shape == (2, 3)
    declared = [helper.make_tensor_value_info(*info) for info in [("x", 1, [6]), ("shape", 7, [2]), ("y", 1, None)]]
    model = helper.make_model(helper.make_graph([node], "test", declared[:2], declared[2:]))
    prepared = backend.prepare(model)
    for shape in [(2, 3), (3, 2), (2, 3)]:
        assert prepared.run({"x": x, "shape": np.array(shape)})[0].shape == shape
    assert backend.is_compatible(model) and backend.supports_device("CPU") and not backend.supports_device("CUDA:0")
    model.graph.node[0].op_type = "Det"
    assert not backend.is_compatible(model)

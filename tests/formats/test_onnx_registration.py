"""Registration networks as PyTorch exports them: sampling, grids made from sizes, and assignments by index."""

from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn
from torch.nn import functional

import voxelith as vx
from tests.ops.test_grid_sample import SAMPLING_MODES
from tests.support.helpers import normal, onnx_model, relative_error
from voxelith.ops.axis_maps import COORDINATES

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = (8, 12, 16)


def cell_numbers(sizes):
    return torch.stack(torch.meshgrid(*map(torch.arange, sizes), indexing="ij"))[None].float()


class Registration(nn.Module):
    """A U-Net predicts a flow from two volumes, and the first is warped by it. `grid` says how the grid is made."""

    def __init__(self, grid):
        super().__init__()
        self.grid, self.first = grid, nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.LeakyReLU(0.2))
        self.inner = nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(4, 4, 3, padding=1), nn.Upsample(scale_factor=2))
        self.last = nn.Conv3d(8, 3, 3, padding=1)
        self.register_buffer("cells", cell_numbers(SIZES))

    def forward(self, moving, fixed):
        skip = self.first(torch.cat([moving, fixed], 1))
        flow = self.last(torch.cat([skip, self.inner(skip)], 1))
        if self.grid == "affine":
            matrices = flow.mean((2, 3, 4))[..., None] + torch.eye(3, 4)
            grid = functional.affine_grid(matrices, moving.shape, align_corners=True)
        else:
            places = flow + (self.cells if self.grid == "stored" else cell_numbers(flow.shape[2:]))
            for axis in range(3):
                places[:, axis] = places[:, axis] * 2 / (flow.shape[2 + axis] - 1) - 1
            grid = places.permute(0, 2, 3, 4, 1)[..., [2, 1, 0]]
        return functional.grid_sample(moving, grid, align_corners=True), flow


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def in_onnx_runtime(path, *arrays):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {x.name: array for x, array in zip(session.get_inputs(), arrays, strict=True)})[0]


@pytest.mark.parametrize(
    ("grid", "is_dynamic", "dynamo"),
    [
        *product(["stored", "affine"], [False], [False, True]),
        *product(["computed"], [False, True], [False, True]),
        ("affine", True, False),
    ],
)
@pytest.mark.one_in(4)
def test_exported_networks_match_pytorch(grid, is_dynamic, dynamo, rng, path):
    torch.manual_seed(0)
    module, options = Registration(grid).eval(), {}
    if is_dynamic and dynamo:
        options["dynamic_shapes"] = [dict.fromkeys((0, 2, 3, 4), torch.export.Dim.DYNAMIC)] * 2
    elif is_dynamic:
        options["dynamic_axes"] = {name: {0: "n", 2: "d", 3: "h", 4: "w"} for name in ("moving", "fixed")}
    example = torch.zeros(2, 1, *SIZES), torch.zeros(2, 1, *SIZES)
    torch.onnx.export(
        module, example, path, dynamo=dynamo, opset_version=20, input_names=["moving", "fixed"], **options
    )
    graph = vx.load(path)
    graph.save(path)
    for shape in [(2, 1, *SIZES), *[(1, 1, 6, 20, 10), (3, 1, 2, 2, 4)] * is_dynamic]:
        volumes = normal(rng, *shape), normal(rng, *shape)
        wanted = [y.detach().numpy() for y in module(*map(torch.tensor, volumes))]
        for results in (graph(*volumes), vx.load(path)(*volumes), [in_onnx_runtime(path, *volumes)]):
            assert all(relative_error(y, want) < 1e-5 for y, want in zip(results, wanted, strict=False))


@pytest.mark.parametrize("options", SAMPLING_MODES, ids=str)
def test_sampling_is_saved_as_onnx_runtime_runs_it(options, rng, path):
    axes, *options = options
    arrays = normal(rng, 2, 3, *(5, 6, 7)[:axes]), normal(rng, 2, *[6] * axes, axes)
    inputs = [vx.input(name, array.shape) for name, array in zip("xg", arrays, strict=True)]
    (graph := vx.Graph(vx.grid_sample(*inputs, *options), inputs)).save(path)
    assert np.array_equal(vx.load(path)(*arrays), graph(*arrays))
    assert relative_error(in_onnx_runtime(path, *arrays), graph(*arrays)) < 1e-5


def load(path, nodes, weights, shape, opset=18):
    model = onnx_model(nodes, {name: np.asarray(array) for name, array in weights.items()}, shape, opset)
    model.ir_version = 10
    onnx.save(model, path)
    return vx.load(path)


@pytest.mark.parametrize(("opset", "mode"), [(16, None), (16, "bicubic"), (19, "nearest"), (20, None), (21, "cubic")])
def test_each_opset_s_names_for_the_modes(opset, mode, rng, path):
    node, x = helper.make_node("GridSample", ["x", "grid"], ["y"], mode=mode), normal(rng, 1, 2, 5, 6)
    graph = load(path, [node], {"grid": normal(rng, 1, 4, 9, 2)}, x.shape, opset)
    assert relative_error(graph(x), in_onnx_runtime(path, x)) < 1e-5


@pytest.mark.parametrize("coordinates", COORDINATES[:-1])
@pytest.mark.parametrize("attributes", [{}, {"cubic_coeff_a": -0.5, "exclude_outside": 1}])
def test_cubic_resize_as_in_onnx_runtime(coordinates, attributes, rng, path):
    attributes = attributes | {"mode": "cubic", "coordinate_transformation_mode": coordinates}
    node, x = helper.make_node("Resize", ["x", "", "scales"], ["y"], **attributes), normal(rng, 1, 2, 9, 7)
    graph = load(path, [node], {"scales": np.float32([1, 1, 0.75, 2.5])}, ("n", 2, "h", "w"), 19)
    want = in_onnx_runtime(path, x)
    graph.save(path)
    assert all(relative_error(y, want) < 1e-5 for y in (graph(x), vx.load(path)(x), in_onnx_runtime(path, x)))


@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [("int64", 0, 1), ("int32", 2, 3), ("int64", 9, -2), ("float32", 0, 1), ("float32", 1, 0.75)],
)
def test_a_range_up_to_a_size(dtype, start, step, path):
    nodes = [
        helper.make_node("Size", ["x"], ["size"]),
        helper.make_node("Cast", ["size"], ["limit"], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))),
        helper.make_node("Range", ["start", "limit", "step"], ["y"]),
    ]
    graph = load(path, nodes, {"start": np.array(start, dtype), "step": np.array(step, dtype)}, ("n",))
    for size in (1, 7, 12):
        y = graph(np.zeros(size, np.float32))
        assert y.dtype == dtype and y.tolist() == np.arange(start, size, step).tolist()


def scatter(path, op_type, indices, shape=(3, 5, 4), **attributes):
    indices = np.asarray(indices)
    sizes = indices.shape if op_type == "ScatterElements" else indices.shape[:-1] + (3, 5, 4)[indices.shape[-1] :]
    weights = {"indices": indices, "updates": np.arange(np.prod(sizes), dtype=np.float32).reshape(sizes)}
    return load(path, [helper.make_node(op_type, ["x", *weights], ["y"], **attributes)], weights, shape)


@pytest.mark.parametrize(
    ("op_type", "indices", "attributes"),
    [
        ("ScatterND", [1], {}),
        ("ScatterND", [[-2], [-1]], {}),
        ("ScatterND", [[0, 3], [1, 3], [2, 3]], {}),
        ("ScatterND", np.moveaxis(np.mgrid[1:3, 0:1, 1:4], 0, -1), {}),
        ("ScatterElements", np.full((3, 1, 4), -1), {"axis": 1}),
        ("ScatterElements", np.broadcast_to([1, 2], (3, 5, 2)), {"axis": -1}),
    ],
)
def test_assignments_to_a_box(op_type, indices, attributes, rng, path):
    graph, x = scatter(path, op_type, indices, **attributes), normal(rng, 3, 5, 4)
    assert np.array_equal(graph(x), in_onnx_runtime(path, x))


@pytest.mark.parametrize(
    ("op_type", "indices", "attributes"),
    [
        ("ScatterND", [[0], [2]], {}),
        ("ScatterND", [[-1], [0]], {}),
        ("ScatterND", [[0, 0], [1, 1]], {}),
        ("ScatterND", np.mgrid[0:2, 0:2].T, {}),
        ("ScatterND", [[1]], {"reduction": "add"}),
        ("ScatterElements", np.full((2, 1, 4), 1), {"axis": 1}),
        ("ScatterElements", np.broadcast_to([0, 1, 2, 3], (3, 1, 4)), {"axis": 1}),
    ],
)
def test_other_assignments_to_data_are_refused(op_type, indices, attributes, path):
    with pytest.raises(vx.ModelError, match="only overwrite a box"):
        scatter(path, op_type, indices, **attributes)


def test_an_assignment_beyond_an_open_size_is_an_error(rng, path):
    graph = scatter(path, "ScatterND", [[1], [2]], ("n", 5, 4))
    assert graph(normal(rng, 4, 5, 4)).shape == (4, 5, 4)
    with pytest.raises(vx.ShapeError):
        graph(normal(rng, 2, 5, 4))

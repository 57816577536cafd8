"""What the registry's harness does not ask of `grid_sample` and of cubic resizing."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import voxelith as vx
from tests.ops.test_ops import assert_close, run_both_ways
from tests.support.helpers import least_budget, normal, relative_error, sparse_zeros, work_budget
from tests.support.samples import Sample
from voxelith import ir, passes
from voxelith.backends.cpu.kernels import grid_sample
from voxelith.inference.tiling.rules import rule_of
from voxelith.ops.axis_maps import COORDINATES
from voxelith.ops.grid_sample import MODES, PADDING_MODES

pytestmark = pytest.mark.usefixtures("guarded_memory")

# The number of spatial axes, and the arguments that follow the grid.
SAMPLING_MODES = [
    (axes, *options) for axes in (2, 3) for options in product(MODES[: 5 - axes], PADDING_MODES, (False, True))
]
each_mode = pytest.mark.parametrize("options", SAMPLING_MODES, ids=str)


def wild_sample(rng, axes):
    """Return x, and a grid with every mix of ordinary coordinates and others."""
    coordinates = [0.3125, -0.875, np.nan, np.inf, -np.inf, 3e38, -1e10, 4097.25]
    grid = np.float32(list(product(coordinates, repeat=axes)))
    return normal(rng, 1, 2, *(3, 4, 5)[:axes]), grid.reshape(1, *[len(coordinates)] * axes, axes)


@each_mode
@pytest.mark.one_in(4)
def test_short_axes_and_ties_as_in_pytorch(options, rng):
    """Eighths fall exactly on centres, edges and mirrors, where rounding and the one-sided slope are conventions."""
    axes, *options = options
    for sizes in [(1, 2, 4), (2, 1, 3), (5, 4, 1)]:
        x, grid = rng.standard_normal((2, 2, *sizes[-axes:])), rng.integers(-42, 43, (2, *[7] * axes, axes)) / 8
        y, pullback = vx.vjp(lambda *arrays: vx.grid_sample(*arrays, *options), x, grid)
        tensors, dy = [torch.tensor(array, requires_grad=True) for array in (x, grid)], rng.standard_normal(y.shape)
        theirs = F.grid_sample(*tensors, *options)
        gradients = torch.autograd.grad(theirs, tensors, torch.tensor(dy))
        assert_close([y, *pullback(dy)], [t.detach().numpy() for t in (theirs, *gradients)], np.float64, slack=100)


@each_mode
@pytest.mark.one_in(4)
def test_wild_coordinates_stay_in_bounds(options, rng):
    sample = Sample(lambda *arrays: vx.grid_sample(*arrays, *options[1:]), None, (None, None))
    x, grid = wild_sample(rng, options[0])
    (y,), _, (dx, dgrid) = run_both_ways(sample, [x, grid], np.float32)
    is_lost = (~np.isfinite(grid) if "reflection" in options else np.isnan(grid)).any(-1)
    assert (np.isnan(y) == is_lost[:, None]).all() and np.isfinite(dx).all()
    assert (np.isnan(dgrid) == is_lost[..., None] & ("nearest" not in options)).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_constant_stays_one_and_an_infinite_cell_does_not_spread(mode, rng):
    x, grid = np.full((1, 1, 9, 17), 0.1, np.float32), normal(rng, 1, 20, 20, 2)
    assert (vx.grid_sample(x, grid, mode, "border") == x.flat[0]).all()
    x[0, 0, 4, 5], x[0, 0, 0, 9] = np.inf, np.nan
    identity = np.float32(np.stack(np.meshgrid(np.linspace(-1, 1, 17), np.linspace(-1, 1, 9)), -1))[None]
    np.testing.assert_array_equal(vx.grid_sample(x, identity, mode, align_corners=True), x)


def test_the_nearest_cell_keeps_labels_exact():
    labels = np.int64([[[[2**62 + 1, 7]]]])
    y = vx.grid_sample(labels, np.float32([[[[-0.5, 0], [0.5, 0], [2, 0], [np.nan, 0]]]]), "nearest")
    assert y.dtype == np.int64 and y.ravel().tolist() == [2**62 + 1, 7, 0, 0]


def test_a_half_volume_is_sampled_at_its_grid_s_precision(rng):
    x, grid = normal(rng, 1, 1, 2, 200).astype(np.float16), rng.uniform(-1, 1, (1, 5, 9, 2)).astype(np.float32)
    (y,), _, (_, dgrid) = run_both_ways(Sample(vx.grid_sample, None, (None, None)), [x, grid], np.float16)
    assert (y.dtype, dgrid.dtype) == (np.float16, np.float32)


def test_samples_at_the_far_end_of_a_long_axis():
    x = sparse_zeros((1, 1, 2, 2**32 + 1), np.float32)
    x[0, 0, 1, -2:] = [4, 8]
    grid = np.array([[[[1, 1], [1 - 0.25 * 2**-31, 1]]]])
    assert vx.grid_sample(x, grid, align_corners=True).ravel().tolist() == [8, 7]
    assert vx.grid_sample(x, grid[:, :, :1].astype(np.float32), align_corners=True).item() == 8


def test_many_samples_of_one_cell_add_up_without_drift():
    grid = np.zeros((1, 1000, 1000, 2), np.float32)
    y, pullback = vx.vjp(lambda x: vx.grid_sample(x, grid), np.ones((1, 1, 1, 1), np.float32))
    assert pullback(np.full_like(y, 0.1))[0].item() == pytest.approx(1e5, rel=1e-6)


@pytest.mark.parametrize("is_smooth", [False, True])
def test_gradients_have_the_same_bits_for_any_threads_and_blocks(is_smooth, rng, monkeypatch):
    x, weights, grid = normal(rng, 2, 3, 20, 21, 22), normal(rng, 2, 3, 19, 23, 25), normal(rng, 2, 19, 23, 25, 3)
    if is_smooth:
        grid = grid / 20 + F.affine_grid(torch.eye(3, 4).repeat(2, 1, 1), weights.shape, False).numpy()
    found = []
    for threads, most in [(1, 10**9), (2, 10**9), (1, 3000), (2, 700)]:
        monkeypatch.setattr(grid_sample, "_MOST_BLOCK_ELEMENTS", most)
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        inputs = [vx.input("x", x.shape), vx.input("grid", grid.shape)]
        y, pullback = vx.vjp(vx.Graph(vx.grid_sample(*inputs), inputs), x, grid)
        found.append([y, *pullback(weights)])
    assert all(np.array_equal(a, b) for results in found[1:] for a, b in zip(results, found[0], strict=True))


def test_shapes_flow_between_the_input_the_grid_and_the_result():
    x, grid = vx.input("x", ("n", 3, None, None, None)), vx.input("grid", (None, "d", "h", 7, None))
    assert str(vx.grid_sample(x, grid).shape) == "(n, 3, d, h, 7)"
    y = vx.grid_sample(x := vx.input("x"), grid := vx.input("grid"))
    types = ir.infer_types(vx.Graph(y)._ir, {y._value: vx.input("y", (2, 3, 4, 5))._value.type})
    assert (types[x._value].shape, types[grid._value].shape) == ((2, 3, None, None), (2, 4, 5, 2))


def test_a_tile_needs_its_own_part_of_the_grid_and_all_of_the_input():
    x, flow = vx.input("x", (1, 2, 9, 9)), vx.input("flow", (1, 2, 20, 30))
    graph = vx.Graph(y := vx.grid_sample(x, vx.transpose(vx.avg_pool(flow, 3, stride=1), (0, 2, 3, 1))))
    fields = passes.receptive_fields(graph._ir, y._value)
    assert fields[x._value][2:] == (None, None) and [field.size for field in fields[flow._value][2:]] == [3, 3]
    rule = rule_of(y._value.node, lambda _: True)
    assert rule.free == {0, 1, 2, 3} and set(rule.links[0]) == {0, 1}
    assert {axis: link.axis for axis, link in rule.links[1].items()} == {0: 0, 1: 2, 2: 3}


def warped(x, rng):
    flow = vx.tanh(vx.conv(vx.relu(vx.conv(x, normal(rng, 48, 1, 3, 3), padding=1)), normal(rng, 2, 48, 3, 3) / 99))
    return vx.grid_sample(vx.avg_pool(x, 16), vx.transpose(flow, (0, 2, 3, 1)), padding_mode="reflection")


def enlarged(x, rng):
    y = vx.resize(vx.conv(x, normal(rng, 24, 1, 3, 3)), scale_factor=(1.7, 2), mode="cubic", exclude_outside=True)
    return vx.conv(y, normal(rng, 1, 24, 3, 3))


@pytest.mark.parametrize("network", [warped, enlarged])
@pytest.mark.one_in(2)
def test_tiles_give_the_whole_result(network, rng, tmp_path):
    graph, image, plans = vx.Graph(network(vx.input("x", (1, 1, 400, 400)), rng)), normal(rng, 1, 400, 400), []
    memory = work_budget(least_budget(vx.predict, graph, image) + (1 << 20))
    tiled = vx.predict(graph, image, memory=memory, scratch=tmp_path, on_plan=plans.append)
    assert not plans[-1].is_whole and relative_error(tiled, graph(image[None])[0]) < 1e-5


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(("scale", "coefficient"), [(2, -0.75), (3, -0.5), (0.5, -0.75), (1.5, -0.75), (1, -1), (2, 0)])
def test_the_field_of_a_cubic_resize_is_what_its_outputs_read(coordinates, scale, coefficient):
    resize = partial(vx.resize, scale_factor=scale, mode="cubic", coordinates=coordinates, cubic_coeff_a=coefficient)
    y = resize(x := vx.input("x", (1, 1, 48)))
    field = passes.receptive_fields(vx.Graph(y)._ir, y._value)[x._value][2]
    cells, outputs = np.nonzero(resize(np.eye(48)[:, None])[:, 0])
    offsets = cells - np.floor(outputs * float(field.stride) + 1e-9)
    assert field.halo[0] >= -offsets.min() and field.halo[1] >= offsets.max()
    if coordinates != "align_corners":  # Its extremes are at the borders, where the cells beyond count as read.
        assert field.halo == (-offsets.min(), offsets.max())

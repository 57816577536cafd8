"""What a training plan saves: sums in one pass, norms that are computed again, and gradients that are known to be 0."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import voxelith as vx
from tests.support.bridge import assert_as_pytorch
from tests.support.helpers import by_reference, normal, relative_error, steps, thorough
from voxelith import passes
from voxelith.runtime.forward_backward import ForwardBackward
from voxelith.shapes import TensorType
from voxelith.torch import accelerate

pytestmark = pytest.mark.usefixtures("guarded_memory")

SIZE = (25, 26, 27)  # Norms over fewer voxels are left whole.


@pytest.fixture
def plans(monkeypatch):
    found, make = [], ForwardBackward.__init__
    monkeypatch.setattr(ForwardBackward, "__init__", lambda self, *a: make(self, *a) or found.append(self.plan))
    torch.manual_seed(0)
    return found


def shifted(norm):
    """With these weights no result is near 0, where rounding could put it on the other side of a ReLU."""
    norm.weight.data.uniform_(0.05, 0.1)
    norm.bias.data[::2], norm.bias.data[1::2] = 1, -1
    return norm


BLOCKS = {
    "instance": lambda: (
        shifted(nn.InstanceNorm3d(20, affine=True)),
        nn.LeakyReLU(0.1, True),
        nn.Conv3d(20, 17, 3, 1, 1),
    ),
    "group": lambda: (shifted(nn.GroupNorm(5, 20)), nn.ReLU(), nn.Conv3d(20, 32, 3, 1, (1, 0, 2), groups=2)),
    "batch": lambda: (shifted(nn.BatchNorm3d(20)), nn.PReLU(20), nn.Conv3d(20, 16, 3, 2, 1)),
    "costly": lambda: (nn.InstanceNorm3d(20), nn.GELU(), nn.Conv3d(20, 16, 1)),
}


@pytest.mark.parametrize("name", ["instance", "group", *map(thorough, ["batch", "costly"])])
@pytest.mark.one_in(2)
def test_a_norm_between_two_layers(plans, name):
    assert_as_pytorch(nn.Sequential(nn.Conv3d(2, 20, 3, padding=1), *BLOCKS[name]()), torch.randn(2, 2, *SIZE))
    (plan,) = plans
    backward = [launch.description for launch in plan.launches[plan.pause :]]
    assert "sums" in backward and (name != "instance" or any("leaky_relu + weight gradient" in d for d in backward))
    kept = [
        b for b in plan.buffers if b.lifetime.start < plan.pause < b.lifetime.stop and b.tensor.shape[1:] == (20, *SIZE)
    ]
    assert len(kept) <= 1 + (name == "costly")


def test_a_value_that_is_not_finite_passes_through_a_recomputed_norm(plans):
    module = nn.Sequential(nn.Conv3d(2, 20, 1), *BLOCKS["instance"]())
    x, dy, found = torch.randn(1, 2, *SIZE), torch.randn(1, 17, *SIZE), []
    dy[0, 3, 9, 9, 9] = torch.inf
    for each in (accelerate(copy.deepcopy(module)), module):
        each(x).backward(dy)
        found.append(each[3].weight.grad)
    assert found[0][3].isinf().all()
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("after", "is_zero"),
    [
        (vx.instance_norm, True),
        (lambda y: vx.batch_norm(y, training=True), True),
        (lambda y: vx.group_norm(y, 6), True),
        (lambda y: vx.group_norm(y, 3), False),
        (lambda y: vx.layer_norm(y, dim=1), False),
        (lambda y: vx.instance_norm(vx.reshape(y, (2, 5, 6, 7))), False),
        (lambda y: vx.instance_norm(y) + y, False),
    ],
)
def test_only_a_bias_that_a_norm_cancels_has_a_gradient_of_zero(rng, after, is_zero):
    x, w, b = (
        normal(rng, *shape).astype(float if not is_zero else "f") for shape in ((2, 3, 5, 7), (6, 3, 1, 1), (6,))
    )

    def loss(b):
        return vx.sum(vx.sigmoid(after(vx.conv(x, w, b)) + 1))

    by_differences = [(loss(b + 1e-4 * step) - loss(b - 1e-4 * step)) / 2e-4 for step in np.eye(6, dtype=b.dtype)]
    got = vx.grad(loss)(b)
    assert not got.any() if is_zero else relative_error(got, np.array(by_differences)) < 1e-5


@pytest.mark.parametrize("shape", [(3, 5, 40, 41), (1, 2, 900, 901)])
def test_sums_of_one_tensor_share_a_pass_unless_one_needs_the_other(rng, shape):
    def moments(x, y):
        total = x.sum((2, 3), keepdims=True) if isinstance(x, np.ndarray) else vx.sum(x, (2, 3), True)
        add = (lambda z: z.sum((2, 3))) if isinstance(x, np.ndarray) else (lambda z: vx.sum(z, (2, 3)))
        return [total + add(x * y + 2)[..., None, None], add(y * x * x), add((x - total) * x)]

    arrays = [rng.random(shape, "f") for _ in range(2)]
    run = vx.compile(vx.Graph(moments(vx.input("x"), vx.input("y"))))
    for got, want in zip(run(*arrays), moments(*(x.astype(float) for x in arrays)), strict=True):
        assert relative_error(got, want) < 1e-6
    assert "sums" in steps(run, *arrays)
    graph = passes.expand(passes.specialise(run._ir, [TensorType(x.shape, x.dtype) for x in arrays]))
    fused = passes.fuse(graph, passes.FusionRules(sums=True)).graph
    for got, want in zip(*(by_reference(SimpleNamespace(_ir=each), *arrays) for each in (fused, graph)), strict=True):
        assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize(("size", "window"), [((6, 8, 10), 2), ((7, 9, 11), (1, 2, 3)), ((9, 10), 4)])
def test_max_pooling_with_the_channels_last(rng, size, window):
    x = np.moveaxis(rng.integers(4, size=(2, *size, 11)).astype("f"), -1, 1)  # The first of equal values wins.
    y, pullback = vx.vjp(lambda x: vx.max_pool(x, window), x)
    dy, tensor = np.moveaxis(normal(rng, 2, *y.shape[2:], 11), -1, 1), torch.tensor(x, requires_grad=True)
    getattr(nn.functional, f"max_pool{len(size)}d")(tensor, window).backward(torch.tensor(dy))
    assert np.array_equal(pullback(dy)[0], tensor.grad)

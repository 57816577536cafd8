"""Norms multiply whatever varies by up to 1 / sqrt(eps), so on a blank input no layer may add noise."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import voxelith as vx
from tests.support.helpers import by_reference, normal, relative_error, steps, thorough, work_budget
from voxelith.backends.cpu.jit import host_target
from voxelith.torch import accelerate

SIZE = (1, 1, 18, 21, 27)  # No tile divides it.


def network(mode="reflect", channels=16, kernel=3, dilation=1, norm=None, between=()):
    torch.manual_seed(0)
    layers, padding = [], {"padding": dilation * (kernel // 2), "padding_mode": mode} if mode else {}
    for index in range(4):
        layers.append(nn.Conv3d(channels if index else 1, channels, kernel, dilation=dilation, **padding))
        layers += [(norm or nn.InstanceNorm3d)(channels, affine=True), nn.LeakyReLU(), *(between if index == 1 else ())]
        nn.init.normal_(layers[-2 - len(between) * (index == 1)].bias, 0, 0.3)
    return nn.Sequential(*layers, nn.Conv3d(channels, 4, 1))


NETWORKS = {
    "reflect": network,
    "upsampled": lambda: network(between=[nn.AvgPool3d(2), nn.Upsample(scale_factor=2, mode="trilinear")]),
    "zeros": lambda: network("zeros"),
    "valid": lambda: network(None),
    "circular and wide": lambda: network("circular", channels=40),
    "replicate and dilated": lambda: network("replicate", channels=7, dilation=2),
    "five taps": lambda: network(channels=8, kernel=5),
    "seven taps": lambda: network(channels=6, kernel=7),
    "batch norm": lambda: network(norm=nn.BatchNorm3d),
}


def blank_inputs():
    dot, step = torch.full(SIZE, -1.0), torch.full(SIZE, -1.0)
    dot[..., 9, 9, 9], step[..., :9, :, :] = 0, 2
    noise = torch.randn(SIZE, generator=torch.Generator().manual_seed(1))
    return {"0": torch.zeros(SIZE), "1.7": torch.full(SIZE, 1.7), "near": 0.7 + 1e-3 * noise, "dot": dot, "step": step}


def result_and_gradient(module, x):
    y = module(x := x.clone().requires_grad_())
    seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(2))
    return [each.detach().numpy() for each in (y, *torch.autograd.grad(y, x, seed.to(y.dtype)))]


@pytest.mark.parametrize("name", [*list(NETWORKS)[:2], *map(thorough, list(NETWORKS)[2:])])
@pytest.mark.one_in(2)
def test_a_network_is_about_as_close_to_float64_as_pytorch(name):
    module = NETWORKS[name]()
    fast, exact = accelerate(copy.deepcopy(module)), copy.deepcopy(module).double()
    for kind, x in blank_inputs().items():
        runs = result_and_gradient(fast, x), result_and_gradient(module, x), result_and_gradient(exact, x.double())
        # On the other inputs, the gradients' errors are those of a few activations on the other side of zero.
        for ours, theirs, want in list(zip(*runs, strict=True))[: 2 if x.min() == x.max() else 1]:
            assert relative_error(ours, want) < max(3 * relative_error(theirs, want), 1e-5), kind


def residual_network(rng, x):
    """The norms read sums, and no convolution directly."""

    def conv(x):
        return vx.conv(x, normal(rng, 12, x.shape[1], 3, 3, 3) / 9, normal(rng, 12))

    y = conv(x)
    for _ in range(3):
        y = y[:, :, 1:-1, 1:-1, 1:-1] + conv(vx.leaky_relu(vx.instance_norm(y, normal(rng, 12), normal(rng, 12))))
    return y


@pytest.mark.thorough
def test_compiled_eager_and_tiled_runs_add_no_noise():
    x = np.full((1, 1, 37, 38, 43), -0.8, np.float32)
    graph = vx.Graph(residual_network(np.random.default_rng(0), vx.input("x", (1, 1, None, None, None))))
    run, plans, (want,) = vx.compile(graph), [], by_reference(graph, x[..., :9, :9, :9])
    assert any("Winograd" in step for step in steps(run, x))
    tiled = vx.predict(graph, x[0], memory=work_budget(5_000_000), on_plan=plans.append)[None]
    assert not plans[0].is_whole
    for y in (run(x), residual_network(np.random.default_rng(0), x), tiled):
        assert relative_error(y, np.broadcast_to(want, y.shape)) < 1e-5


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("size", [(10, 14, 46), (13, 5, 71), (3, 7, 9)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.skipif(host_target().name == "sse", reason="it needs FMA instructions")
def test_linear_resizing_keeps_a_constant_to_the_bit(rng, layout, size, dtype):
    levels = rng.standard_normal((20, 19, 1, 1, 1)).astype(dtype)
    x = np.broadcast_to(levels, (20, 19, 5, 7, 23))
    if layout == "channels_last":
        levels, x = np.moveaxis(levels, 1, -1), np.moveaxis(x, 1, -1)
    for align_corners in (False, True):
        assert (vx.resize(x.copy(), size, mode="linear", align_corners=align_corners, layout=layout) == levels).all()


@pytest.mark.parametrize("size", [19, 20, 21, 22])
@pytest.mark.parametrize(("kernel", "padding", "extra"), [(3, 1, 0), (4, 3, 1), (4, 2, 0)])
def test_a_transposed_layer_gives_a_constant_in_each_phase(rng, size, kernel, padding, extra):
    """No output of these reads padding, though a last window that lacks a phase would."""
    weight, x = normal(rng, 64, 32, *[kernel] * 3), np.moveaxis(np.full((1, *[size] * 3, 64), 3.7, np.float32), -1, 1)
    run = vx.compile(
        vx.Graph(vx.conv_transpose(vx.input("x"), weight, stride=2, padding=padding, output_padding=extra))
    )
    assert any("Winograd" in step for step in steps(run, x))
    for phase in np.ndindex(2, 2, 2):
        assert not np.ptp(run(x)[(..., *(slice(start, None, 2) for start in phase))], axis=(2, 3, 4)).any()

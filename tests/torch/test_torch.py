"""An accelerated module behaves as the plain one does."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as f
from torch.utils.checkpoint import checkpoint

import voxelith as vx
from tests.support.bridge import assert_as_pytorch, loss_of, one_step
from tests.support.systems import needs_fork
from voxelith.passes import recomputing
from voxelith.runtime.cpu_runner import PausableRun
from voxelith.torch import accelerate, explain, roi_align, roi_pool
from voxelith.torch.translations import layers

pytestmark = pytest.mark.filterwarnings("error::voxelith.FallbackWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(2, 2, 4, 6, 8)


def network():
    return nn.Sequential(nn.Conv3d(2, 8, 3, padding=1), nn.BatchNorm3d(8), nn.ReLU(True), nn.Conv3d(8, 3, 3, padding=1))


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_one_gradient_behind_a_frozen_backbone():
    """The result leaves with its region after the forward pass, so the backward pass must have nothing there."""
    frozen = nn.Conv3d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv3d(16, 16, 3, padding=1), nn.ReLU()
    module, x = (
        nn.Sequential(*frozen, nn.Conv3d(16, 4, 3, padding=1)).requires_grad_(False),
        torch.randn(1, 1, *[48] * 3),
    )
    weight = module[-1].weight.requires_grad_(True)
    want, got = (torch.autograd.grad(m(x).square().mean(), weight) for m in (module, accelerate(copy.copy(module))))
    assert_close(got, want)


class After(nn.Module):
    """A function of a convolution's result, and of the module's input."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Conv3d(2, 4, 1), nn.Conv3d(4, 2, 1), function
        self.norm = nn.BatchNorm3d(4)

    def forward(self, x):
        return self.function(self, self.first(x), x)


TAKEN = {
    "activations": lambda m, y, x: (
        f.gelu(y, approximate="tanh") + f.elu(y, 0.5) * f.silu(y) - f.mish(y) / 2,
        torch.sigmoid(y).sqrt().log(),
        f.leaky_relu(-y, 0.3).tanh().abs() ** 2,
        1 - f.prelu(y, m.first.bias).exp(),
    ),
    "pools": lambda m, y, x: (
        f.max_pool3d(y, 3, 2, 1, ceil_mode=True),
        f.avg_pool3d(y, [2], count_include_pad=False),
        f.adaptive_avg_pool3d(y, (None, 4, 3)),
        f.adaptive_max_pool3d(y, 2),
        f.max_pool2d(y[0], 2),
        f.avg_pool2d(y[0, 0], 2),
    ),
    "resizing": lambda m, y, x: (
        f.interpolate(y, scale_factor=2.0),
        f.interpolate(y, (2, 18, 8), mode="nearest-exact"),
        f.interpolate(y, 5, mode="trilinear", align_corners=True),
        f.interpolate(y, scale_factor=1.5, mode="trilinear"),
        f.interpolate(y, 3, mode="area"),
        f.interpolate(y[:, 0], (7, 11), mode="bicubic"),
    ),
    "sampling": lambda m, y, x: (
        f.grid_sample(y, y[:, :3].permute(0, 2, 3, 4, 1), padding_mode="border", align_corners=True),
        f.grid_sample(y[:, 0], y[:, 1, :, :, :2], "bicubic", align_corners=False),
        torch.grid_sampler_3d(y, y[..., :3], 0, 2, False),
    ),
    "padding": lambda m, y, x: (
        f.pad(y, (1, 2, 0, 3), value=2.0),
        *(f.pad(y, (1, 2, 0, 3, 2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    ),
    "moving": lambda m, y, x: (
        torch.stack([torch.cat([y, x], -4).permute(0, 2, 3, 4, 1).flatten(1, 2)[:, 1::2, None].transpose(0, 1)] * 2, -1)
        .repeat(2, 1, 1, 1, 1, 1)
        .squeeze(2)
        .contiguous()
    ),
    "norms": lambda m, y, x: (
        f.group_norm(y, 2, m.first.bias),
        f.layer_norm(y, (6, 8)),
        f.instance_norm(y, bias=m.first.bias),
        y.softmax(1),
        f.log_softmax(y, dim=-1),
        y.mean((2, 3), keepdim=True).expand_as(y) * y.sum(),
    ),
    "products": lambda m, y, x: (
        f.linear(y.transpose(1, -1), m.second.weight.flatten(1), m.second.bias),
        y @ y.swapaxes(-1, -2),
        torch.bmm(y[0, 0], y[1, 1].transpose(1, 2)),
        y[0, 0, 0].t().mm(x[0, 0, 0]),
        torch.einsum("bcdhw,bedhw->bce", y, x),
        y[..., :6] + torch.einsum("ncdhw->ncdwh", y[..., :6]) * torch.einsum("ncdhw->cndhw", y).sum() * y.mean(),
        torch.einsum("...hw,...hv", [y[:, :2], x]),
    ),
    "attention": lambda m, y, x: (
        f.scaled_dot_product_attention(y[0], y[1], y[0] * 2),
        f.scaled_dot_product_attention(y[0], y[1], y[0], is_causal=True, scale=0.3),
        f.scaled_dot_product_attention(y[0], y[1], y[0], x[0, 0, :, :, :6]),
    ),
    "pieces": lambda m, y, x: (
        m.second(torch.cat(y.chunk(2, 1)[::-1], 1)),
        *(part * 2 for part in (*y.split([1, 5], -2), *torch.split(y, 3, dim=4), *y.unbind(-4), *torch.unbind(y))),
        torch.roll(y, (1, -2, 0, 9), (2, -1, 0, 2)) + y.roll(3, 1) * y.flip(2, 3) - torch.flip(y, dims=[-1]),
        y.narrow(-1, -3, 2) * y.narrow(4, 1, 2),
    ),
    "work before a layer, and beside one": lambda m, y, x: (
        m.second(torch.as_tensor(x.repeat(1, 2, 1, 1, 1) / 2).sigmoid()) * m.second.bias.exp().view(2, 1, 1, 1)
    ),
    "a norm used twice": lambda m, y, x: m.norm(m.norm(y).relu()),
    "dropout": lambda m, y, x: (f.dropout(y, 0.3), f.dropout3d(y * 2, 0.5, inplace=True), f.dropout(y * 3, 0.5, False)),
    "in place": lambda m, y, x: (y * 2, y.clone().add_(1), f.dropout(y, 0.1, False).relu_().mul(3), y + 1),
    "convolutions": lambda m, y, x: (
        f.conv3d(y[0], m.second.weight, padding="same"),
        f.conv_transpose3d(x, m.second.weight, None, 2, 0, 1),
        f.conv1d(y.flatten(2), y[0, :, :2, 0, :1], None, [2], [3], groups=2),
    ),
}


def edits_a_view(m, y, x):
    y[:, :2].mul_(2)
    y[:, 3] = x[:, 0]
    return m.second(y)


def edits_between_two_readers(m, y, x):
    other = x.sin()
    before = y[:, :2] + other
    other.add_(1)
    return before, m.first(other.clone())


def edits_what_a_layer_read_through_a_copy(m, y, x):
    held = x.cumsum(1)
    copies = f.pad(held, (0, 1)), held.flip(2), held.transpose(2, 3).contiguous(), torch.cat([held])
    results = [f.conv3d(each, m.first.weight.expand(4, 2, 3, 3, 3)) for each in copies]
    return *results, held.relu_()


def changes_modes(m, y, x):
    with torch.no_grad():
        fixed = m.second(y)
    return m.second(y * 2) * fixed


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, dy):
        return 2 * dy


MIXED = {
    "edits a view": edits_a_view,
    "edits between two readers": edits_between_two_readers,
    "edits what a layer read through a copy": edits_what_a_layer_read_through_a_copy,
    "changes modes": changes_modes,
    "own function": lambda m, y, x: m.second(Doubled.apply(y.relu())) + m.second(y.detach()),
    "arguments": lambda m, y, x: (
        torch.add(y, y, alpha=2),
        f.avg_pool3d(y, 2, divisor_override=3),
        y.softmax(1, torch.float64),
    ),
    "rounded positions": lambda m, y, x: (f.interpolate(y, 7), f.interpolate(y, scale_factor=1.3, mode="trilinear")),
    "branches on data": lambda m, y, x: m.second(y) if y.sum() > 0 else m.second(-y)[x > 0],
    "tuples": lambda m, y, x: m.second(y) * y.max(1, keepdim=True)[0],
    "edits a piece": lambda m, y, x: (y.detach().chunk(2, 1)[1].mul_(2), m.second(y.detach()), x.unbind(1)[0])[1:],
    "tensors from numbers": lambda m, y, x: y * torch.as_tensor([2.0]) + torch.as_tensor(x.shape[0] / 2),
}


@pytest.mark.parametrize("name", TAKEN | MIXED)
def test_a_function_gives_pytorchs_values_and_gradients(name, x):
    fast = assert_as_pytorch(After((TAKEN | MIXED)[name]), x)
    coverage = explain(fast, x.requires_grad_())
    assert coverage.convolutions and (name in MIXED or not coverage.left), str(coverage)


def test_attention_whose_scores_would_be_stored_stays_in_pytorch(monkeypatch, x):
    monkeypatch.setattr(layers, "_MOST_STORED_SCORES", 100)
    fast = accelerate(After(lambda m, y, x: f.scaled_dot_product_attention(*[y[0]] * 3)))
    assert "so many scores" in str(explain(fast, x))
    with torch.no_grad():
        assert not explain(fast, x).left


def test_a_type_check_of_torchscripts_ends_no_region(x):
    def function(m, y, x):
        return m.second(y) if torch.jit.isinstance(y, torch.Tensor) and not torch.jit.isinstance(y, int) else y

    coverage = explain(assert_as_pytorch(After(function), x), x)
    assert (coverage.regions, coverage.convolutions) == (1, 2)
    assert_as_pytorch(After(lambda m, y, x: y * 2 if torch.jit.isinstance([y], list[torch.Tensor]) else y), x)


def test_work_that_leads_to_no_layer_stays_in_pytorch(x):
    coverage = explain(accelerate(After(lambda m, y, x: m.second(y + (x[:, :1] * 2 + 1).cos()))), x)
    assert (coverage.regions, [each.operation for each in coverage.left]) == (1, ["mul", "add", "cos"])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_modes_layouts_and_sizes(x, layout):
    module = network().to(memory_format=layout)
    fast = accelerate(copy.deepcopy(module))
    for training, part in [(True, x), (False, x), (True, x[:1]), (True, x[..., 1:, 3:]), (True, x[..., 2:, ::2])]:
        part = part.contiguous(memory_format=layout)
        got, want = (one_step(each.train(training), part) for each in (fast, module))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        assert got[0][0].stride()[1:] == want[0][0].stride()[1:]
    assert explain(fast, part.requires_grad_()).regions == 1


def test_the_twin_shares_all_and_the_original_stays(x):
    fast = accelerate(module := network())
    assert isinstance(fast, nn.Sequential) and list(fast.state_dict()) == list(module.state_dict())
    assert fast[0] is module[0] and fast.eval() is fast and not module.training
    assert explain(module, x).regions == 0
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), accelerate(fast)):
        assert explain(other, x).convolutions == 2 and torch.equal(other(x), fast(x))
    assert copy.deepcopy(fast)[0] is not module[0]
    assert_close(torch.jit.trace(fast, x)(x), module(x))
    for wrong, words in ((len, "nn.Module"), (torch.compile(module), "itself"), (torch.jit.script(module), "class")):
        with pytest.raises(vx.ArgumentError, match=words):
            accelerate(wrong)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_change_of_the_weights_is_missed(x, mode):
    with mode():
        fast = accelerate(module := nn.Sequential(nn.Conv3d(2, 32, 1), nn.Conv3d(32, 32, 3)))
        for change in (
            lambda: None,
            lambda: fast.load_state_dict({name: torch.randn_like(w) / 30 for name, w in fast.state_dict().items()}),
            lambda: fast[1].weight.data.mul_(-2),
            lambda: fast[1].weight.data.numpy().__setitem__((5, 6, 1, 1, 1), 9),
            lambda: setattr(fast[1], "weight", nn.Parameter(torch.randn(32, 32, 3, 3, 3) / 30)),
            lambda: fast.append(nn.ReLU()),
        ):
            change()
            assert_close(fast(x), module(x))


def test_an_unused_output_gives_its_parameters_no_gradient(x):
    fast = accelerate(After(lambda m, y, x: [m.norm(y), m.second(y)]))
    fast(x)[0].sum().backward()
    assert fast.second.weight.grad is None and fast.norm.weight.grad is not None


def test_outputs_may_be_edited_and_kept(x):
    module = After(lambda m, y, x: (m.second(y), m.second(y.sigmoid()).tanh()))
    fast, found = accelerate(copy.deepcopy(module)), []
    for each in (fast, module):
        (first, second), later = each(x), each(x + 1)
        loss = loss_of((first.relu_().mul(2), second, later))
        loss.backward(retain_graph=True)
        (2 * loss).backward()
        found.append([first, second, each.first.weight.grad, each.second.bias.grad])
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        y = each(x)[0]
        with torch.no_grad():
            each.second.weight.mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    assert_close(*found)


def test_the_gradient_by_what_a_hook_keeps(x):
    module, kept = network(), []
    module[2].register_forward_hook(lambda *call: kept.append(call[2]))
    assert_close(*(torch.autograd.grad(each(x).square().sum(), kept.pop()) for each in (accelerate(module), module)))


def test_the_gradient_by_a_shortcut_or_a_hooked_tensor(x):
    kept = []

    def shortcut(m, y, x):
        out = 2 * y
        out += (skip := m.norm(y))
        kept.append(skip)
        return m.second(out.relu())

    def hooked(m, y, x):
        z = m.second(y)
        y.register_hook(lambda gradient: 3 * gradient)
        return z + y[:, :2]

    module = After(shortcut)
    for each in (module, accelerate(module)):
        y = each(x)
        kept[-1].retain_grad()
        loss_of(y).backward()
    assert_close(kept[1].grad, kept[0].grad)
    assert_as_pytorch(After(hooked), x)


def test_an_unused_output_with_an_infinite_derivative(x):
    module = After(lambda m, y, x: (m.second(y), (300 * y).softmax(1).log()))
    got, want = (torch.autograd.grad(each(x)[0].sum(), module.first.weight) for each in (accelerate(module), module))
    assert_close(got, want)


def test_a_view_of_running_statistics_sees_their_update(x):
    def function(m, y, x):
        mean = m.norm.running_mean.view(1, -1, 1, 1, 1)
        return m.norm(y) - mean

    assert_as_pytorch(After(function), x)


def test_other_kinds_of_derivative_are_never_dropped(x):
    fast = accelerate(module := network().eval())
    with pytest.raises(vx.ArgumentError, match="no second derivatives"):
        torch.autograd.grad(fast(x.clone().requires_grad_()).sum(), module[0].weight, create_graph=True)
    with torch.no_grad(), forward_ad.dual_level(), pytest.warns(vx.FallbackWarning):
        assert_close(*(forward_ad.unpack_dual(each(forward_ad.make_dual(x, x))).tangent for each in (fast, module)))


def test_slices_late_hooks_and_a_wrapped_forward(x):
    fast = accelerate(module := network())
    assert_close(fast(x), module(x))
    assert_close(fast[:2](x), module[:2](x))
    assert explain(fast[:2], x).convolutions == 1
    fast[0].register_forward_hook(lambda layer, inputs, y: y.abs())
    assert_close(fast(x), module(x))
    forward = fast.forward
    fast.forward = lambda x: -forward(x)
    assert_close(fast(x), -module(x))


def test_a_first_layer_is_computed_again_and_not_kept(monkeypatch, x):
    monkeypatch.setattr(recomputing, "_LEAST_ELEMENTS", 0)
    for after in (nn.ReLU(True), nn.GELU(), nn.InstanceNorm3d(8)):
        assert_as_pytorch(nn.Sequential(nn.Conv3d(2, 8, 3, padding=1), after, nn.Conv3d(8, 3, 1)), x)


def test_autocast(x):
    module = network()
    fast, exact = accelerate(copy.deepcopy(module)), one_step(copy.deepcopy(module), x)
    with torch.autocast("cpu"):
        (y,), gradients, _ = one_step(fast, x)
        assert y.dtype == module(x).dtype == torch.bfloat16 and explain(fast, x).convolutions == 2
    assert fast(x).dtype == gradients[1].dtype == torch.float32
    assert (y - exact[0][0]).norm() < 0.02 * y.norm() and (gradients[1] - exact[1][1]).norm() < 0.1 * exact[1][1].norm()


@needs_fork
def test_threads_and_forked_workers(monkeypatch):
    counts, start, threads = [], PausableRun.__init__, torch.get_num_threads()
    monkeypatch.setattr(PausableRun, "__init__", lambda *a: counts.append(a[1].plan.threads) or start(*a))
    fast, data = accelerate(network().eval()), torch.randn(2, 2, 20, 20, 20)
    for count in (3, threads):
        torch.set_num_threads(count)
        want = fast(data)
    assert counts == [3, threads]
    collate = {"collate_fn": lambda items: fast(torch.stack(items)).detach(), "multiprocessing_context": "fork"}
    (got,) = torch.utils.data.DataLoader(data, 2, num_workers=1, timeout=120, **collate)
    assert torch.equal(got, want)


def test_a_convolution_that_is_left_behind_warns(x):
    class Untraceable(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x

    for module, given, words in [
        (After(lambda m, y, x: checkpoint(m.second, y, use_reentrant=False)), x, "checkpoint"),
        (nn.Sequential(nn.Conv3d(2, 2, 1), Untraceable(), nn.Conv3d(2, 2, 1)), x, "Dynamo could not trace"),
        (nn.Sequential(nn.Conv3d(2, 2, 1, dtype=torch.complex64)), x + 0j, "conv3d in 0 stays.*complex64"),
    ]:
        with pytest.warns(vx.FallbackWarning, match=words):
            y = accelerate(module)(given)
        y.abs().sum().backward()
        assert_close(y, module(given))


def test_pytorchs_own_errors_remain(x):
    with pytest.raises(RuntimeError, match="to have 2 channels"), pytest.warns(vx.FallbackWarning):
        accelerate(network())(x[:, :1])


@pytest.mark.thorough
def test_the_back_end_is_found_by_name():
    code = """
import torch
module, x = torch.nn.Sequential(torch.nn.Conv3d(8, 8, 3)), torch.randint(9, (1, 8, 9, 9, 9)).float()
compiled = torch.compile(module, backend="voxelith", options={"algorithm": "direct"})
torch.testing.assert_close(compiled(x), module(x), rtol=1e-4, atol=1e-4)
import voxelith.torch
print(voxelith.torch.explain(compiled, x).convolutions)
"""
    environment = {"PATH": "", "HOME": "/nonexistent"}  # No compiler.
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment).stdout == b"1\n"


@pytest.mark.parametrize("spatial", [(7, 8), (6, 7, 8)])
@pytest.mark.parametrize(("op", "options"), [(roi_pool, (0.9,)), (roi_align, (0.9, 2, True))])
def test_regions_of_interest(spatial, op, options):
    rank, x = len(spatial), torch.randn(2, 2, *spatial, dtype=torch.float64, requires_grad=True)
    boxes = torch.tensor([[1, *[0.5] * rank, *[4.2] * rank], [0, *[2] * rank, *[5] * rank]])
    names = dict(zip(("spatial_scale", "sampling_ratio", "aligned"), options, strict=False))
    assert np.array_equal(op(x, boxes, 2, *options).detach(), getattr(vx, op.__name__)(x.detach(), boxes, 2, **names))
    torch.library.opcheck(getattr(torch.ops.voxelith, op.__name__).default, (x, boxes, [2] * rank, *options))
    assert torch.autograd.gradcheck(lambda x: op(x, boxes, 2, *options), x, fast_mode=True)

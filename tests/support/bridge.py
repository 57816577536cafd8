"""Holding an accelerated module against PyTorch. Both are judged by PyTorch in float64."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from voxelith.torch import accelerate, explain


def distance(got, want):
    assert got.shape == want.shape
    return float((got.detach().double() - want.detach()).norm())


def without_kinks(module):
    """Replace the ReLUs and max pools, at which one input that rounds the other way changes all gradients before it."""
    for parent in list(module.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, torch.nn.ReLU | torch.nn.LeakyReLU):
                setattr(parent, name, torch.nn.ELU(inplace=layer.inplace))
            elif isinstance(layer, torch.nn.MaxPool3d):
                setattr(parent, name, torch.nn.AvgPool3d(layer.kernel_size, layer.stride))
    return module


def loss_of(outputs):
    return sum((y * torch.linspace(-1, 2, y.numel()).view(y.shape)).square().mean() for y in tree_leaves(outputs))


def one_step(module, *inputs):
    """The outputs, the gradients and the buffers."""
    module.zero_grad()
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    outputs = module(*inputs)
    loss_of(outputs).backward()
    return tree_leaves(outputs), [x.grad for x in (*inputs, *module.parameters())], list(module.buffers())


def assert_as_pytorch(module, *inputs, slack=2e-5):
    """No tensor is further from float64 than `slack` of its size, beyond three times PyTorch's own error.

    A gradient that is zero in truth, as a bias's before a norm is, has the size of the rounding in the others.
    """
    fast = accelerate(copy.deepcopy(module))
    runs = [one_step(fast, *inputs), one_step(copy.deepcopy(module), *inputs)]
    runs.append(one_step(copy.deepcopy(module).double(), *(x.double() for x in inputs)))
    for ours, theirs, exact in zip(*runs, strict=True):
        assert [x is None for x in ours] == [x is None for x in theirs]
        triples = [each for each in zip(ours, theirs, exact, strict=True) if each[0] is not None]
        floor = 0.01 * max((float(want.detach().double().norm()) for *_, want in triples), default=0)
        for got, peer, want in triples:
            size = max(float(want.detach().double().norm()), floor)
            assert got.dtype == peer.dtype and distance(got, want) <= 3 * distance(peer, want) + slack * size
    return fast


def assert_all_convolutions_taken(fast, *inputs):
    calls, plain = [], type(fast)._plain
    layers = (layer for layer in plain.modules() if isinstance(layer, torch.nn.modules.conv._ConvNd))
    hooks = [layer.register_forward_hook(lambda *_: calls.append(1)) for layer in layers]
    plain(*inputs)
    for hook in hooks:
        hook.remove()
    coverage = explain(fast, *(x.detach().requires_grad_() for x in inputs))
    assert coverage.convolutions == len(calls) > 0, str(coverage)
    return coverage


def losses_of_training(module, x, steps=20):
    torch.manual_seed(2)
    optimiser, losses = torch.optim.SGD(module.parameters(), 0.003, 0.9), []
    for _ in range(steps):
        optimiser.zero_grad()
        (loss := loss_of(module(x.detach().requires_grad_()))).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def assert_same_training(fast, x):
    start = copy.deepcopy(fast.state_dict())
    want = losses_of_training(type(fast)._plain, x)
    fast.load_state_dict(start)
    torch.testing.assert_close(losses_of_training(fast, x), want, rtol=1e-3, atol=0)
    assert want[-1] < want[0]

"""Losses and optimisers against PyTorch's and MONAI's, and training without either."""

import numpy as np
import pytest
import torch
from monai.losses import DiceLoss

import voxelith as vx
from tests.support.helpers import normal
from voxelith import nn


def assert_same_loss(ours, theirs, logits, labels):
    value, gradient = vx.value_and_grad(ours)(logits, labels)
    x = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    (want := theirs(x, torch.tensor(labels).long())).backward()
    np.testing.assert_allclose([value, ours(logits, labels)], want.item(), 1e-6)
    np.testing.assert_allclose(gradient, x.grad, 1e-4, 1e-8)


@pytest.mark.parametrize("spatial", [(), (5, 6), (3, 4, 5)])
@pytest.mark.parametrize("weight", [None, (0.5, 0, 2, 1)])
@pytest.mark.parametrize(("dtype", "ignored"), [("u1", 255), ("i8", -100), ("i2", 2)])
def test_cross_entropy(rng, spatial, weight, dtype, ignored):
    logits, labels = 20 * normal(rng, 7, 4, *spatial), rng.choice([0, 1, 2, 3, ignored], (7, *spatial)).astype(dtype)
    theirs = torch.nn.CrossEntropyLoss(weight and torch.tensor(weight).double(), ignore_index=ignored)
    assert_same_loss(lambda x, y: nn.cross_entropy(x, y, weight=weight, ignore_index=ignored), theirs, logits, labels)


@pytest.mark.parametrize("options", [{}, {"include_background": False}, {"batch": True}])
def test_dice(rng, options):
    logits, labels = normal(rng, 2, 4, 3, 4, 5), rng.integers(0, 3, (2, 3, 4, 5))
    theirs = DiceLoss(to_onehot_y=True, softmax=True, **options)
    assert_same_loss(lambda x, y: nn.dice_loss(x, y, **options), lambda x, y: theirs(x, y[:, None]), logits, labels)
    partly = np.concatenate([labels[:, :2], np.full_like(labels[:, 2:], -100)], 1)
    assert nn.dice_loss(logits, partly) == pytest.approx(nn.dice_loss(logits[:, :, :2], labels[:, :2]))


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.dice_loss])
def test_labels_that_do_not_fit(rng, loss):
    logits, labels = normal(rng, 2, 3, 4, 4), np.zeros((2, 4, 4), int)
    assert np.isnan(loss(logits, labels + 3)) and np.isnan(loss(logits, labels - 1))
    with pytest.raises(vx.DTypeError, match="whole numbers"):
        loss(logits, labels.astype("f"))
    for wrong in (labels[:, None], labels[:1], labels[..., :1]):
        with pytest.raises(vx.ShapeError, match="labels"):
            loss(logits, wrong)
    with pytest.raises(vx.ShapeError, match="known number of classes"):
        loss(vx.input("x"), labels)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.99, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3}),
    ],
)
def test_optimisers(rng, name, options):
    parameters = {"w": normal(rng, 3, 4), "scalar": np.ones((), "f")}
    tensors = {key: torch.tensor(value, requires_grad=True) for key, value in parameters.items()}
    ours, theirs = getattr(nn, name)(parameters, **options), getattr(torch.optim, name)(tensors.values(), **options)
    for _ in range(10):
        gradients = {key: normal(rng, *value.shape) for key, value in parameters.items()}
        for key, tensor in tensors.items():
            tensor.grad = torch.tensor(gradients[key])
        ours.step(gradients)
        theirs.step()
    for key, value in parameters.items():
        assert value.dtype == np.float32 and np.allclose(value, tensors[key].detach(), 1e-5, 1e-6)


def test_a_refused_step_changes_nothing():
    optimiser = nn.AdamW(parameters := {"a": np.ones(2), "b": np.ones(3)})
    for wrong, error in (({"b": np.ones(1)}, vx.ShapeError), ({"c": np.ones(1)}, vx.ArgumentError)):
        with pytest.raises(error):
            optimiser.step({"a": np.ones(2), **wrong})
    assert parameters["a"].tolist() == [1, 1] and not optimiser.state


def test_training_from_one_seed_repeats_to_the_bit(rng):
    images = normal(rng, 2, 1, 26, 26, 26)
    labels = (images[:, 0] > 0).astype(np.uint8)

    def train(threads):
        blocks = [(nn.Conv(16, 3, padding=1), norm, vx.relu) for norm in (nn.BatchNorm(), nn.InstanceNorm())]
        logits = nn.Sequential(*blocks[0], nn.Dropout(0.1), *blocks[1], nn.Conv(2, 1))(vx.input("x", images.shape))
        truth = vx.input("labels", dtype="uint8")
        loss = vx.Graph(nn.cross_entropy(logits, truth) + nn.dice_loss(logits, truth), seed=3)
        step, optimiser, values = vx.value_and_grad(loss, threads=threads, seed=4), nn.AdamW(loss.parameters, 0.02), []
        for _ in range(15):
            value, gradients = step(x=images, labels=labels)
            optimiser.step(gradients)
            values.append(value)
        assert values[-1] < values[0] / 2
        return [array.tobytes() for array in (*loss.parameters.values(), *loss.state.values())]

    assert train(1) == train(3)

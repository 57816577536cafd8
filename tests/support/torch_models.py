"""Small PyTorch networks as ONNX files, with PyTorch's own results for comparison."""

import warnings

import numpy as np
import torch


def exported(module, name, *shapes, free=True):
    """Save a module for inputs of these shapes. If `free`, its batch and spatial sizes may be any."""
    names = [f"x{number}" for number in range(len(shapes))]
    axes = {
        x: {axis: f"n{axis}" for axis in range(len(shape)) if axis != 1} for x, shape in zip(names, shapes, strict=True)
    }
    with warnings.catch_warnings(action="ignore"):
        examples = tuple(torch.zeros(shape) for shape in shapes)
        torch.onnx.export(
            module.eval(), examples, name, input_names=names, dynamic_axes=axes if free else None, dynamo=False
        )
    return module


def by_torch(module, *volumes):
    """Return the module's result for volumes with their channels first, and no batch."""
    with torch.no_grad():
        return module(*(torch.tensor(np.array(x, np.float32)[None]) for x in volumes))[0].numpy()


def seeded(*layers):
    module, generator = torch.nn.Sequential(*layers), torch.Generator().manual_seed(0)
    for weight in module.parameters():
        weight.data = (
            torch.randn(weight.shape, generator=generator) * weight[0].numel() ** -0.5 * (0.1 + (weight.ndim > 1))
        )
    return module.eval()


def assert_labels(found, scores, margin=1e-4):
    """Each label is the arg-max of the scores, or has a score that only rounding sets apart from the highest."""
    assert found.shape == scores.shape[1:] and len(np.unique(found)) > 1
    own = np.take_along_axis(scores, np.asarray(found, np.intp)[None], 0)[0]
    assert (scores.max(0) - own).max() <= margin * abs(scores).max()

"""Converts PyTorch tensors to NumPy arrays and back, sharing their memory."""

from typing import Any

import torch

from voxelith.runtime.arrays import as_array, result_converter
from voxelith.shapes.dtypes import Array

_like_tensor = result_converter([torch.empty(0, device="cpu")])


def array_of(tensor: torch.Tensor) -> Array:
    with torch._C.DisableTorchFunction():
        return as_array(tensor.detach().resolve_neg(), "A tensor")


def tensor_of(array: Any) -> torch.Tensor:
    return _like_tensor(array)

"""Tensors as arrays and back, with no copy."""

from typing import Any

import torch

from voxelith.ir import Array
from voxelith.runtime import as_array, result_converter

_like_tensor = result_converter([torch.empty(0, device="cpu")])


def array_of(tensor: torch.Tensor) -> Array:
    with torch._C.DisableTorchFunction():
        return as_array(tensor.detach().resolve_neg(), "A tensor")


def tensor_of(array: Any) -> torch.Tensor:
    return _like_tensor(array)

"""The CUDA back end: kernels written in Triton's language, and the choice among them.

Only `gpu` and `compiling` import PyTorch and Triton, and only `open_gpu` imports those.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from voxelith.backends.cuda.arrays import DeviceArray, as_device_array, is_on_gpu
from voxelith.errors import extra

if TYPE_CHECKING:
    from voxelith.backends.cuda.gpu import Gpu

__all__ = ["DeviceArray", "as_device_array", "is_on_gpu", "open_gpu"]


def open_gpu(index: int | None = None) -> Gpu:
    """Return the GPU with this number, or by default PyTorch's current one."""
    with extra("cuda"):
        from voxelith.backends.cuda.gpu import find_gpu
    return find_gpu(index)

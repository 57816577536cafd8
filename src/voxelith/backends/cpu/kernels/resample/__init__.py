"""The window kernel, which computes pooling and resizing, and the kernel for the gradient of max pooling."""

from voxelith.backends.cpu.kernels.resample.lowering import add_resample
from voxelith.backends.cpu.kernels.resample.unpool import add_unpool, keeps_layout

__all__ = ["add_resample", "add_unpool", "keeps_layout"]

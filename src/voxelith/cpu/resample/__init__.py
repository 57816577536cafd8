"""The window generator, under pooling and resizing; and the gradient of max pooling."""

from voxelith.cpu.resample.lowering import add_resample
from voxelith.cpu.resample.unpool import add_unpool

__all__ = ["add_resample", "add_unpool"]

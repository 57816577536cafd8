"""The operators, one family a file: shape and dtype relations, and a NumPy reference."""

from voxelith.ops.activation import Activation, Elu, LeakyRelu, Relu, Sigmoid
from voxelith.ops.classes import Labels, Softmax
from voxelith.ops.conv import Conv
from voxelith.ops.fused import Fused
from voxelith.ops.window import Window

__all__ = ["Activation", "Conv", "Elu", "Fused", "Labels", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Window"]

"""Kernels for a convolution's weight gradient. Each sums at most 256 terms in float32, and those sums in float64.

`ChannelGradient` has vectors along the filters, and a Winograd form. `DepthwiseGradient` is for one channel a group.
Whatever suits neither is a contraction.
"""

from voxelith.backends.cpu.kernels.gradients.lowering import GradientLowering

__all__ = ["GradientLowering"]

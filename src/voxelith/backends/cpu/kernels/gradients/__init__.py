"""Kernels for a convolution's weight gradient. Each sums at most 256 terms in float32, and those sums in float64.

`ChannelGradient` has vectors along the filters, and a Winograd form. `UnpackedGradient` has them too, for layers
that use each element only a few times. `DepthwiseGradient` is for one channel a group, with vectors along the width.
Whatever suits none is a contraction.
"""

from voxelith.backends.cpu.kernels.gradients.lowering import GradientLowering

__all__ = ["GradientLowering"]

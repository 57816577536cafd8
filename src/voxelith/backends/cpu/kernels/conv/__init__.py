"""Convolution kernels.

|          | vectors along the width (few channels) | vectors along the filters (many channels) |
| direct   | `DirectRows`                           | `DirectChannels`                          |
| Winograd | `WinogradRows`, on depth and height    | `WinogradChannels`, on all three axes     |

`Depthwise` is for one channel a group, and `transposing_direct` has direct kernels that change the layout.
"""

from voxelith.backends.cpu.kernels.conv.fused_chains import BoundChain
from voxelith.backends.cpu.kernels.conv.launches import ConvOperands
from voxelith.backends.cpu.kernels.conv.lowering import ConvLowering

__all__ = ["BoundChain", "ConvLowering", "ConvOperands"]

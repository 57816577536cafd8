"""Convolution kernels.

|          | vectors along the width (few channels) | vectors along the filters (many channels) |
| direct   | `DirectRows`                           | `DirectChannels`                          |
| Winograd | `WinogradRows`, on depth and height    | `WinogradChannels`, on all three axes     |

`Depthwise` is for one channel a group, and `turning_rows` has direct kernels that change the layout.
"""

from voxelith.backends.cpu.kernels.conv.fused_chains import BoundChain
from voxelith.backends.cpu.kernels.conv.lowering import ConvLowering
from voxelith.backends.cpu.kernels.conv.step import ConvTensors

__all__ = ["BoundChain", "ConvLowering", "ConvTensors"]

"""Convolution kernels.

|          | vectors along the width (few channels) | vectors along the filters (many channels) |
| direct   | `DirectRows`                           | `DirectChannels`                          |
| Winograd | `WinogradRows`, on depth and height    | `WinogradChannels`, on all three axes     |

`Depthwise` is for one channel a group, and `turning_rows` has direct kernels that change the layout.
"""

from voxelith.cpu.conv.lowering import ConvLowering
from voxelith.cpu.conv.stages import BoundStage
from voxelith.cpu.conv.step import ConvTensors

__all__ = ["BoundStage", "ConvLowering", "ConvTensors"]

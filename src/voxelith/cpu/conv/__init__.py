"""Convolution kernels.

|          | vectors along the width (few channels) | vectors along the filters (many channels) |
| direct   | `DirectRows`                           | `DirectChannels`                          |
| Winograd | `WinogradRows`, on depth and height    | `WinogradChannels`, on all three axes     |
"""

from voxelith.cpu.conv.lowering import ConvLowering

__all__ = ["ConvLowering"]

"""Layers, losses and optimisers.

A layer is called on graph values or arrays, works out the shapes of its weights, and can be called again.
"""

from voxelith.nn.convolution import Conv, ConvTranspose, Linear
from voxelith.nn.layer import Layer, Sequential
from voxelith.nn.losses import cross_entropy, dice_loss
from voxelith.nn.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm
from voxelith.nn.optimisers import SGD, AdamW
from voxelith.nn.plain import (
    AdaptiveAvgPool,
    AdaptiveMaxPool,
    AvgPool,
    Dropout,
    Flatten,
    GlobalAvgPool,
    GlobalMaxPool,
    LpPool,
    MaxPool,
    SumPool,
    Upsample,
)

__all__ = [
    "SGD",
    "AdamW",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "Layer",
    "LayerNorm",
    "Linear",
    "LpPool",
    "MaxPool",
    "Sequential",
    "SumPool",
    "Upsample",
    "cross_entropy",
    "dice_loss",
]

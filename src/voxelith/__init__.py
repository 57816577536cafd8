"""Convolutional networks on volumes, on generated CPU kernels."""

from importlib.metadata import version

from voxelith.api.graph import Compiled, Graph, Shapes, compile, load
from voxelith.api.operators import conv, elu, leaky_relu, relu, sigmoid, softmax
from voxelith.api.pipeline import predict_file
from voxelith.api.predict import predict
from voxelith.api.values import Value, input
from voxelith.errors import (
    ArgumentError,
    DTypeError,
    ModelError,
    OutOfMemoryError,
    OutputError,
    ShapeError,
    VolumeError,
    VoxelithError,
)

__version__ = version("voxelith")

__all__ = [
    "ArgumentError",
    "Compiled",
    "DTypeError",
    "Graph",
    "ModelError",
    "OutOfMemoryError",
    "OutputError",
    "ShapeError",
    "Shapes",
    "Value",
    "VolumeError",
    "VoxelithError",
    "compile",
    "conv",
    "elu",
    "input",
    "leaky_relu",
    "load",
    "predict",
    "predict_file",
    "relu",
    "sigmoid",
    "softmax",
]

"""ONNX models. This module is also a backend in the sense of `onnx.backend`."""

from voxelith.formats.onnx.backend import Backend
from voxelith.formats.onnx.reading import OPERATORS

is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node

__all__ = ["OPERATORS", "Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

"""Dimensions and the solver: relations between sizes, solved in any direction, each fact with its origin."""

from voxelith.shapes.dims import Dim
from voxelith.shapes.equations import Condition
from voxelith.shapes.size_sets import SizeSet
from voxelith.shapes.solver import Operand, Solver
from voxelith.shapes.types import Shape, Size, TensorType, format_shape

__all__ = ["Condition", "Dim", "Operand", "Shape", "Size", "SizeSet", "Solver", "TensorType", "format_shape"]

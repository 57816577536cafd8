"""Sizes, dtypes and the shape solver, which solves relations between sizes in any direction.

The solver remembers where each size came from, for error messages. It is loaded on first use, so that a program that
needs only dtypes and tensor types starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from voxelith.shapes.dims import Dim
from voxelith.shapes.types import Shape, Size, TensorType, format_shape

__all__ = ["Dim", "Operand", "Shape", "Size", "SizeCondition", "SizeSet", "Solver", "TensorType", "format_shape"]

if TYPE_CHECKING:
    from voxelith.shapes.equations import SizeCondition
    from voxelith.shapes.size_sets import SizeSet
    from voxelith.shapes.solver import Operand, Solver
else:
    _LAZY_MODULES = {"SizeCondition": "equations", "Operand": "solver", "SizeSet": "size_sets", "Solver": "solver"}

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)

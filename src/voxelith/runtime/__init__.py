"""Order, memory and execution."""

from voxelith.runtime.arrays import AnyArray, as_array, as_operand, result_converter
from voxelith.runtime.executable import Executable, Progress, random_key
from voxelith.runtime.memory import MemoryPool

__all__ = [
    "AnyArray",
    "Executable",
    "MemoryPool",
    "Progress",
    "as_array",
    "as_operand",
    "random_key",
    "result_converter",
]

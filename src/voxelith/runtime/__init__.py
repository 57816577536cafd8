"""Order, memory and execution."""

from voxelith.runtime.arrays import AnyArray, as_array, as_operand, result_converter
from voxelith.runtime.executable import Executable, Progress, random_key
from voxelith.runtime.memory import Pool

__all__ = ["AnyArray", "Executable", "Pool", "Progress", "as_array", "as_operand", "random_key", "result_converter"]

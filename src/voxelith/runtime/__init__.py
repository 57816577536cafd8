"""Order, memory and execution."""

from voxelith.runtime.arrays import as_array, result_converter
from voxelith.runtime.executable import Executable, Progress, random_key

__all__ = ["Executable", "Progress", "as_array", "random_key", "result_converter"]

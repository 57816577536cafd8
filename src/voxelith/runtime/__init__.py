"""Order, memory and execution."""

from voxelith.runtime.arrays import as_array, result_converter
from voxelith.runtime.executable import Executable, Progress, random_key
from voxelith.runtime.memory import Pool

__all__ = ["Executable", "Pool", "Progress", "as_array", "random_key", "result_converter"]

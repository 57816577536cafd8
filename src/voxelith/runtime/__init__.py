"""Order, memory and execution."""

from voxelith.runtime.arrays import as_array
from voxelith.runtime.executable import Executable, Progress

__all__ = ["Executable", "Progress", "as_array"]

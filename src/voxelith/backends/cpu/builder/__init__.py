"""The vector builder: the only package that writes LLVM IR. Kernels see loops, pointers, integers and vectors.

`with k.loop(n)` emits a loop, and Python's `for` unrolls one. Every integer is 64 bits wide. A kernel is

    void kernel(int64 *arguments, void *scratch, int64 *next_task)

and each thread that calls it takes tasks from the shared counter until none is left. It calls nothing outside itself.
"""

from voxelith.backends.cpu.builder.function import Builder
from voxelith.backends.cpu.builder.pointers import Pointer
from voxelith.backends.cpu.builder.scalars import Condition, Index, Int, Variable
from voxelith.backends.cpu.builder.vectors import Vector

__all__ = ["Builder", "Condition", "Index", "Int", "Pointer", "Variable", "Vector"]

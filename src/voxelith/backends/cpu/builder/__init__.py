"""The vector builder: the only package that writes LLVM IR. Kernels see loops, pointers, integers and vectors.

`with k.loop(n)` emits a loop, and Python's `for` unrolls one. Every integer is 64 bits wide. A kernel is

    void kernel(int64 *arguments, void *scratch, int64 *next_task)

and each thread that calls it takes tasks from the shared counter until none is left. It calls nothing outside itself.

`Builder` is a stack of classes, each in a module with the values that it makes: `emitter` (text), `scalars` (integers
and control flow), `vectors` and `pointers`. A value's `k` is the builder that made it.
"""

from voxelith.backends.cpu.builder.pointers import Builder, Pointer
from voxelith.backends.cpu.builder.scalars import Condition, Index, Int, Variable
from voxelith.backends.cpu.builder.vectors import Vector

__all__ = ["Builder", "Condition", "Index", "Int", "Pointer", "Variable", "Vector"]

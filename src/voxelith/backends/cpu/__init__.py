"""The CPU back end.

`lowering` turns a graph into a plan, from the generators in `kernels`, which write LLVM IR through `builder`. `jit`
compiles that, and `driver` runs the plan. Running a stored plan needs only those last two, so this imports nothing.
"""

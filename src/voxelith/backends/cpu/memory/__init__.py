"""Decides how a plan's producers use memory, and then gives them their launches.

- `storage` chooses the tensors that half precision keeps in 16 bits.
- `pipelines` joins a producer with those whose results are never stored whole, and takes them through slabs together.
- `cuts` lists the ways to cut a pipeline into slabs, so that its result can be written over an input.
- `planning` chooses among all these by the cost model, and `launching` carries the choice out.
"""

from voxelith.backends.cpu.memory.launching import add_producers

__all__ = ["add_producers"]

"""A graph made ready for inputs of one shape and layout: kernels compiled, weights packed, memory laid out."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np

from voxelith.cpu import Frame, Program, Tensor, lower
from voxelith.cpu.targets import CACHE_LINE
from voxelith.cpu.tensor import round_up
from voxelith.errors import OutOfMemoryError
from voxelith.ir import Array, Graph, Value
from voxelith.runtime.memory import Pool
from voxelith.runtime.planner import plan_memory
from voxelith.shapes import TensorType

# Called after each step with the share of the work that is done, from 0 to 1.
Progress: TypeAlias = Callable[[float], None]

_ADDRESSABLE_BYTES = 1 << 56
_SCRATCH = -1  # its region


class Plan:
    def __init__(
        self, graph: Graph, types: Mapping[Value, TensorType], known: Mapping[Value, Tensor], program: Program
    ) -> None:
        """`known` has the graph's inputs and parameters. Those without data are passed to `run`, in this order."""
        tensors = dict(known)
        for y in (y for node in graph.nodes for y in node.outputs):
            tensors[y] = Tensor.dense(cast(tuple[int, ...], types[y].shape), np.dtype(types[y].dtype))
            if tensors[y].nbytes > _ADDRESSABLE_BYTES:
                raise OutOfMemoryError(f"{graph.names[y]!r} would have shape {tensors[y].shape}: no memory holds that.")
        self._results = lower(program, graph, tensors)
        self.program = program
        self._arguments = [tensor for tensor in known.values() if tensor.data is None]
        self.memory = plan_memory(program, self._arguments, self._results)
        self._scratch_bytes = round_up(max((step.scratch_bytes for step in program.steps), default=0), CACHE_LINE)

    def run(self, arguments: Sequence[Array], pool: Pool, progress: Progress | None = None) -> list[Array]:
        threads, steps = self.program.threads, self.program.steps
        blocks = [pool.take(region, size) for region, size in enumerate(self.memory.region_bytes)]
        scratch = pool.take(_SCRATCH, threads * self._scratch_bytes)
        arrays = dict(zip(self._arguments, arguments, strict=True))
        for tensor, (region, offset) in self.memory.places.items():
            arrays[tensor] = _view(blocks[region].bytes[offset:], tensor)
        frame = Frame(arrays, [scratch.bytes[thread * self._scratch_bytes :] for thread in range(threads)])

        done, total = 0.0, sum(step.cycles for step in steps)
        for step in steps:
            step.run(frame)
            done += step.cycles
            if progress:
                progress(min(done / total, 1))

        pool.give_back(0, blocks[0])
        pool.give_back(_SCRATCH, scratch)
        return [_view(pool.lend(i, blocks[i], y.nbytes), y) for i, y in enumerate(self._results, start=1)]


def _view(memory: Array, tensor: Tensor) -> Array:
    return np.ndarray(tensor.shape, tensor.dtype, memory, strides=tensor.byte_strides if tensor.size else None)

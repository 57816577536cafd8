"""A graph made ready for a GPU, and for inputs of one shape and layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxelith.backends import cpu, cuda
from voxelith.backends.cuda import DeviceArray
from voxelith.ir import Graph
from voxelith.plan.allocation import plan_memory
from voxelith.plan.tensor import Tensor
from voxelith.runtime.memory import MemoryPool, view
from voxelith.runtime.plan import Progress, Timings
from voxelith.shapes.dtypes import Array

if TYPE_CHECKING:
    from voxelith.backends.cuda.gpu import Gpu


def on_gpu(x: Array | DeviceArray) -> Tensor:
    """As an argument will lie there. One from main memory loses its gaps on the way."""
    return x.tensor() if isinstance(x, DeviceArray) else Tensor.dense(x.shape, x.dtype, Tensor.like(x).order)


class GpuPlan:
    """As `Plan`. The results stay on the GPU if any argument is there."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Tensor], out: Tensor | None, program: cuda.PlanBuilder, gpu: Gpu
    ) -> None:
        given = [out] if out else []
        self._results = [Tensor.dense(y.shape, y.dtype) for y in graph.outputs[len(given) :]]
        cuda.lower(program, graph, inputs, [*given, *self._results])
        self.program, self._gpu, self._has_out = program, gpu, bool(out)
        self.arguments = [*(tensor for tensor in inputs if not tensor.is_constant), *given]
        self.memory = plan_memory(program.steps, self.arguments, self._results, results_grow=False)
        self._constants: dict[Tensor, DeviceArray] | None = None
        self._streams: set[int] = set()  # that have used the constants

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.region_bytes)

    @property
    def waiting_bytes(self) -> int:
        """Of a run's arguments and results, which are being copied while the next run computes."""
        return sum(x.nbytes for x in self.arguments) + sum(self.memory.region_bytes[1:])

    def run(
        self,
        arguments: Sequence[Any],
        pool: MemoryPool,
        progress: Progress | None = None,
        timings: Timings | None = None,
    ) -> list[Any]:
        return self.start(arguments, pool, progress)()

    def start(
        self,
        arguments: Sequence[Any],
        pool: MemoryPool,
        progress: Progress | None = None,
        timings: Timings | None = None,
    ) -> Callable[[], list[Any]]:
        """Queues the work. What it returns gives the results, and waits only if they must leave the GPU."""
        gpu, given = self._gpu, dict(zip(self.arguments, arguments, strict=True))
        for tensor, check in self.program.checks:
            if tensor.is_constant or isinstance(given.get(tensor.owner), np.ndarray):
                check(tensor.within(None if tensor.is_constant else _laid_out(given[tensor.owner], tensor.owner)))
        resident = [x for x in arguments if isinstance(x, DeviceArray)]
        streams = {x.stream for x in resident}
        with gpu.working(streams) as stream:
            uploads = {
                x: gpu.upload(_laid_out(array, x)) for x, array in given.items() if isinstance(array, np.ndarray)
            }
            addresses = {x: array.address for x, array in (self._ready(stream) | given | uploads).items()}
            blocks = [gpu.allocate(size) for size in self.memory.region_bytes]
            starts = [block.data_ptr() for block in blocks]
            addresses |= {x: starts[region] + offset for x, (region, offset) in self.memory.places.items()}
            frame = cuda.Frame(addresses, gpu.kernels, stream)
            for step in self.program.steps:
                step.run(frame)
            gpu.outlast(list(uploads.values()), [x for x in resident if x.is_lent])
            results = [gpu.array(block, y) for block, y in zip(blocks[1:], self._results, strict=True)]
            if resident:
                for result in results:
                    result.stream = resident[0].stream if len(streams) == 1 else None
                return lambda: [arguments[-1], *results] if self._has_out else results
            mark = gpu.mark()

        def finish() -> list[Array]:
            fetched = []
            for region, (y, result) in enumerate(zip(self._results, results, strict=True), start=1):
                memory = pool.lend(region, pool.take(region, y.nbytes), y.nbytes)
                fetched.append(gpu.download(result, view(memory, y), mark))
            if progress:
                progress(1)
            return fetched

        return finish

    def _ready(self, stream: int) -> dict[Tensor, DeviceArray]:
        """The first run compiles the kernels and uploads the constants."""
        if self._constants is None:
            self._gpu.load(self.program.codes, cpu.default_threads())
            self._constants = {x: self._gpu.constant(x) for x in self.program.constants}
        if stream not in self._streams:
            self._gpu.outlast(list(self._constants.values()))
            self._streams.add(stream)
        return self._constants


def _laid_out(array: Array, like: Tensor) -> Array:
    if Tensor.like(array).is_laid_out_as(like):
        return array
    copy = view(np.empty(like.nbytes, np.uint8), like)
    copy[...] = array
    return copy

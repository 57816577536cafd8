"""Runs a plan on a GPU, by queueing its launches on a stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxelith.backends.cpu.driver.linking import Progress, Timings
from voxelith.backends.cuda import DeviceArray
from voxelith.plan.data import Address, Launch, Plan, Role
from voxelith.plan.tensor import Tensor
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array
from voxelith.system.cores import default_threads

if TYPE_CHECKING:
    from voxelith.backends.cuda.driver import Launcher
    from voxelith.backends.cuda.gpu import Gpu


def on_gpu(x: Array | DeviceArray) -> Tensor:
    """Return the tensor that an argument will be on the GPU. One from main memory loses its gaps on the way."""
    return x.tensor() if isinstance(x, DeviceArray) else Tensor.dense(x.shape, x.dtype, Tensor.like(x).order)


class _BoundLaunch:
    """A launch with its loaded kernel, and with its addresses apart from its numbers."""

    def __init__(self, launch: Launch, kernel: Launcher) -> None:
        self._kernel, self._programs, arguments = kernel, launch.tasks, launch.arguments.values()
        self._numbers = [0 if isinstance(x, Address) else x for x in arguments]
        self._slots = [(slot, *x) for slot, x in enumerate(arguments) if isinstance(x, Address)]

    def __call__(self, addresses: dict[int, int], stream: int) -> None:
        numbers = self._numbers.copy()
        for slot, buffer, offset in self._slots:
            numbers[slot] = addresses[buffer] + offset
        self._kernel(self._programs, stream, numbers)


class GpuRunner:
    """It has `CpuRunner`'s interface. The results stay on the GPU if any argument is there."""

    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self.plan, self._gpu, self._argument_numbers = plan, gpu, plan.numbers(Role.ARGUMENT)
        allocated = (number for role in (Role.RESULT, Role.TEMPORARY) for number in plan.numbers(role))
        self._places = [(number, plan.buffers[number].region, plan.buffers[number].offset) for number in allocated]
        self._loaded: tuple[list[_BoundLaunch], dict[int, DeviceArray]] | None = None
        self._streams: set[int] = set()  # those that have used the constants

    def start(
        self,
        arguments: Sequence[Any],
        pool: MemoryPool,
        progress: Progress | None = None,
        timings: Timings | None = None,
    ) -> Callable[[], list[Any]]:
        """Queue the work, and return a function that gives the results. That waits only if they must leave the GPU."""
        plan, gpu, given = self.plan, self._gpu, dict(zip(self.plan.arguments, arguments, strict=True))
        for tensor, check in plan.checks:
            if tensor.is_constant or isinstance(given.get(tensor.owner), np.ndarray):
                check(tensor.within(None if tensor.is_constant else _laid_out(given[tensor.owner], tensor.owner)))
        resident = [x for x in arguments if isinstance(x, DeviceArray)]
        streams = {x.stream for x in resident}
        with gpu.working(streams) as stream:
            uploads = {x: gpu.upload(_laid_out(y, x)) for x, y in given.items() if isinstance(y, np.ndarray)}
            launches, constants = self._load(stream)
            arrays = constants | dict(zip(self._argument_numbers, (given | uploads).values(), strict=True))
            blocks = [gpu.allocate(size) for size in plan.region_bytes]
            starts = [block.data_ptr() for block in blocks]
            addresses = {number: array.address for number, array in arrays.items()}
            addresses |= {number: starts[region] + offset for number, region, offset in self._places}
            for launch in launches:
                launch(addresses, stream)
            gpu.keep_until_done(list(uploads.values()), [x for x in resident if x.is_lent])
            results = [gpu.array(block, y) for block, y in zip(blocks[1:], plan.results, strict=True)]
            if resident:
                for result in results:
                    result.stream = resident[0].stream if len(streams) == 1 else None
                return lambda: results
            mark = gpu.mark()

        def finish() -> list[Array]:
            fetched = []
            for region, (y, result) in enumerate(zip(plan.results, results, strict=True), start=1):
                memory = pool.lend(region, pool.take(region, y.nbytes), y.nbytes)
                fetched.append(gpu.download(result, y.over(memory), mark))
            if progress:
                progress(1)
            return fetched

        return finish

    def _load(self, stream: int) -> tuple[list[_BoundLaunch], dict[int, DeviceArray]]:
        """Return the launches and the constants. The first run compiles the kernels and uploads the constants."""
        plan, gpu = self.plan, self._gpu
        if self._loaded is None:
            codes = [kernel.code.get() for kernel in plan.kernels]
            gpu.load(codes, default_threads())
            launches = [_BoundLaunch(launch, gpu.kernels[codes[launch.kernel]]) for launch in plan.launches]
            self._loaded = launches, {n: gpu.constant(plan.buffers[n].tensor) for n in plan.numbers(Role.CONSTANT)}
        if stream not in self._streams:
            gpu.keep_until_done(list(self._loaded[1].values()))
            self._streams.add(stream)
        return self._loaded


def _laid_out(array: Array, like: Tensor) -> Array:
    if Tensor.like(array).is_laid_out_as(like):
        return array
    copy = like.over(np.empty(like.nbytes, np.uint8))
    copy[...] = array
    return copy

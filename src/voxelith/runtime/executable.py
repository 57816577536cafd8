"""A graph that can be run on inputs of any shape that it accepts. Each new shape gets a plan, and plans are kept."""

import math
import secrets
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np

from voxelith import passes
from voxelith.arguments import flag, one_of, whole_number
from voxelith.backends import cpu
from voxelith.backends.common.constants import Packed
from voxelith.backends.cuda import DeviceArray
from voxelith.errors import ArgumentError, DeviceError, OutOfMemoryError
from voxelith.ir import Graph, Value
from voxelith.ops.conv import ALGORITHMS
from voxelith.ops.dropout import parse_seed, scramble
from voxelith.ops.elementwise import Cast
from voxelith.runtime.arrays import AnyArray
from voxelith.runtime.devices import AnyPlan, CompileOptions, gpu_of, parse_device
from voxelith.runtime.gpu_plan import on_gpu
from voxelith.runtime.memory import LARGE_MODEL_BYTES, MemoryPool, check_available, release_heap
from voxelith.runtime.plan import Progress, Timings
from voxelith.runtime.plans import Plans
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import UINT64, Array, DType

__all__ = ["Executable", "Progress", "check_threads", "copy_as", "random_key"]

_MOST_PLANS = 32


def random_key(seed: int | None, run: int = 0) -> Array:
    """What dropout draws on in one run. With no seed, it cannot be repeated."""
    start = np.array([secrets.randbits(64) if seed is None else seed], UINT64)
    return scramble(scramble(start) + np.uint64(run)).reshape(())


def check_threads(where: str, threads: object) -> None:
    if threads is not None and whole_number(where, "threads", threads, 1) > cpu.MOST_THREADS:
        raise ArgumentError(f"{where}: threads must be at most {cpu.MOST_THREADS}, not {threads}.")


class Executable:
    """`parameters` are built in, and must not change while it lives. Without them, they follow the inputs on each call.

    Without a `pool`, nothing of a run outlives it. `transform` is a pass for the graph once its types are
    known. For `updated` see `passes.set_mode`. Any number of threads may call it. Without a `device`, it runs where
    its arguments are.
    """

    def __init__(
        self,
        graph: Graph,
        parameters: Sequence[Array] | None = None,
        threads: int | None = None,
        algorithm: str = "auto",
        *,
        device: str | None = None,
        training: bool = False,
        updated: Sequence[int] = (),
        seed: int | None = None,
        pool: MemoryPool | None = None,
        transform: Callable[[Graph], Graph] | None = None,
    ) -> None:
        check_threads("compile", threads)
        self._graph, self._transform, self._threads = graph, transform, threads
        self._algorithm = one_of("compile", "algorithm", algorithm, ALGORITHMS)
        self._training, self._seed = flag("compile", "training", training), parse_seed("compile", seed)
        self._constants = [cpu.Tensor.like(parameter, constant=True) for parameter in parameters or ()]
        self._pool, self._updated = pool, updated
        self._device, self._gpu = device, None if device is None else parse_device("compile", device)
        self._runs = count()
        self._plans = Plans(_MOST_PLANS)

    def plan(self, arguments: Sequence[AnyArray], out: AnyArray | None = None) -> AnyPlan:
        arrays = [*arguments, *([] if out is None else [out])]
        if (gpu := gpu_of(arrays)) is not None and self._device == "cpu":
            raise DeviceError(
                'The graph was compiled for the CPU, but an input is on a GPU: compile it with device="cuda".'
            )
        gpu = self._gpu if gpu is None else gpu
        machine = (cpu.host_target().name, self._thread_count) if gpu is None else gpu
        layouts = [(x.shape, x.strides, x.dtype, x.is_aligned if isinstance(x, DeviceArray) else None) for x in arrays]
        if (plan := self._plans.get(key := (machine, out is None, *layouts))) is None:
            plan = self._plans.add(key, partial(self._new_plan, arguments, out, CompileOptions(self._algorithm, gpu)))
            if len(self._plans) == 1 and sum(constant.nbytes for constant in self._constants) > LARGE_MODEL_BYTES:
                release_heap()
        return plan

    @property
    def _thread_count(self) -> int:
        return int(self._threads or cpu.default_threads())

    def _new_plan(
        self, arguments: Sequence[AnyArray], out: AnyArray | None, method: CompileOptions, packed: Packed
    ) -> AnyPlan:
        describe: Callable[[Any], cpu.Tensor] = cpu.Tensor.like if method.gpu is None else on_gpu
        tensors = [*map(describe, arguments), *self._constants]
        graph = passes.specialise(self._graph, [TensorType(tensor.shape, tensor.dtype) for tensor in tensors])
        for y in graph.outputs[out is not None :] if gpu_of(arguments) is None else ():
            check_available(
                math.prod(y.shape) * y.dtype.itemsize, f"{y.node.op.name if y.node else 'The graph'} gives {y.type}"
            )
        return self._lower(graph, tensors, None if out is None else describe(out), method, packed)

    def outline(self, constants: Sequence[Array | None]) -> AnyPlan:
        """A plan that compiles nothing, for a specialised graph. Its inputs are constants, or else dense arguments."""
        tensors = [
            cpu.Tensor.dense(x.shape, x.dtype) if data is None else cpu.Tensor.like(data, constant=True)
            for x, data in zip(self._graph.inputs, constants, strict=True)
        ]
        return self._lower(self._graph, tensors, None, CompileOptions(self._algorithm, self._gpu), {}, compiles=False)

    def _lower(
        self,
        graph: Graph,
        tensors: Sequence[cpu.Tensor],
        out: cpu.Tensor | None,
        method: CompileOptions,
        packed: Packed,
        compiles: bool = True,
    ) -> AnyPlan:
        graph = passes.set_mode(graph, self._training, self._updated)
        graph = self._transform(graph) if self._transform else graph
        keys = [cpu.Tensor.dense((), UINT64) for _ in graph.inputs[len(tensors) :]]
        try:
            return method.plan(graph, [*tensors, *keys], out, self._thread_count, packed, compiles)
        except MemoryError as error:
            raise OutOfMemoryError(f"The system refused the memory for a plan's tables: {error}") from error

    def run(
        self,
        arguments: Sequence[AnyArray],
        progress: Progress | None = None,
        out: AnyArray | None = None,
        timings: Timings | None = None,
    ) -> list[Any]:
        """`out` receives the first result. It must have that one's type, share no memory with an argument, and be on
        the GPU if the work is.
        """
        plan, given = self.plan(arguments, out), [] if out is None else [out]
        keys = [random_key(self._seed, next(self._runs)) for _ in plan.arguments[len(arguments) + len(given) :]]
        arrays: list[Any] = [*arguments, *keys, *given]
        return plan.run(arrays, self._pool or MemoryPool(), progress, timings)


@cache
def copy_as(dtype: DType) -> Executable:
    """Copies an array into this dtype, on the device that it is on."""
    x = Value("x", TensorType(None))
    return Executable(Graph([Cast(dtype)(x)], [x]))

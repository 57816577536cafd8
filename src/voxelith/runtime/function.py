"""A graph as a function of arrays. For each new shape or layout of them it is specialised, and gets a plan."""

import math
import secrets
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np

from voxelith import passes
from voxelith.arguments import ALGORITHMS, flag, one_of
from voxelith.backends.cpu import jit
from voxelith.backends.cuda import DeviceArray
from voxelith.errors import ArgumentError, DeviceError, HalfRangeError, OutOfMemoryError
from voxelith.ir import Graph, Value
from voxelith.ops.dropout import parse_seed, scramble
from voxelith.ops.elementwise import Cast
from voxelith.passes.verification import verified
from voxelith.plan.tensor import Tensor
from voxelith.runtime.arrays import AnyArray, gpu_of
from voxelith.runtime.budget import LARGE_MODEL_BYTES
from voxelith.runtime.compiling import PlanRequest
from voxelith.runtime.gpu_runner import on_gpu
from voxelith.runtime.options import CompileOptions, check_threads, parse_device, parse_precision
from voxelith.runtime.plan_cache import PlanCache, Runner
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import UINT64, Array, DType
from voxelith.system.cores import default_threads
from voxelith.system.memory import MemoryBlock, release_heap

_MOST_PLANS = 32
_DOUBTFUL_BYTES = 1 << 30


def random_key(seed: int | None, run: int = 0) -> Array:
    """Return what dropout draws on in one run. With no seed, it cannot be repeated."""
    start = np.array([secrets.randbits(64) if seed is None else seed], UINT64)
    return scramble(scramble(start) + np.uint64(run)).reshape(())


class GraphFunction:
    """A graph that any number of threads may call.

    Without a `device`, it runs where its arguments are.

    `parameters` are built in, and must not change while it lives. Without them, they follow the inputs on each call.
    Without a `pool`, no memory of a run outlives it. `transform` is a pass for the graph once its types are known. For
    `updated`, see `passes.set_mode`.
    """

    def __init__(
        self,
        graph: Graph,
        parameters: Sequence[Array] | None = None,
        threads: int | None = None,
        algorithm: str = "auto",
        *,
        precision: str = "exact",
        device: str | None = None,
        training: bool = False,
        updated: Sequence[int] = (),
        seed: int | None = None,
        pool: MemoryPool | None = None,
        transform: Callable[[Graph], Graph] | None = None,
    ) -> None:
        check_threads("compile", threads)
        self._graph, self._threads, self._pool = graph, threads, pool
        self._algorithm = one_of("compile", "algorithm", algorithm, ALGORITHMS)
        self._precision = parse_precision("compile", precision)
        set_mode = partial(passes.set_mode, training=flag("compile", "training", training), updated=updated)
        self._passes: list[Callable[[Graph], Graph]] = [set_mode, *filter(None, [transform])]
        self._seed, self._runs, self._plans = parse_seed("compile", seed), count(), PlanCache(_MOST_PLANS)
        self._constants = list(map(Tensor.given, parameters or ()))
        self._device, self._gpu = device, None if device is None else parse_device("compile", device)
        if training and self._precision != "exact":
            raise ArgumentError("compile: half precision is for inference, and not for training.")

    def runner(self, arguments: Sequence[AnyArray], out: AnyArray | None = None) -> Runner:
        arrays = [*arguments, *([] if out is None else [out])]
        if (gpu := gpu_of(arrays)) is not None and self._device == "cpu":
            raise DeviceError(
                'The graph was compiled for the CPU, but an input is on a GPU: compile it with device="cuda".'
            )
        gpu = self._gpu if gpu is None else gpu
        threads = int(self._threads or default_threads()) if gpu is None else 1
        layouts = [(x.shape, x.strides, x.dtype, x.is_aligned if isinstance(x, DeviceArray) else None) for x in arrays]
        key = jit.host_target().name if gpu is None else gpu, threads, out is None, *layouts
        if (runner := self._plans.find(key)) is None:
            runner = self._plans.runner(
                self._request(arguments, out, CompileOptions(threads, self._algorithm, gpu, self._precision)), key
            )
            if len(self._plans) == 1 and sum(constant.nbytes for constant in self._constants) > LARGE_MODEL_BYTES:
                release_heap()
        return runner

    def _request(self, arguments: Sequence[AnyArray], out: AnyArray | None, options: CompileOptions) -> PlanRequest:
        describe: Callable[[Any], Tensor] = Tensor.like if options.gpu is None else on_gpu
        tensors = [*map(describe, arguments), *self._constants]
        graph = verified(passes.specialise(self._graph, [TensorType(x.shape, x.dtype) for x in tensors]))
        for y in graph.outputs[out is not None :] if gpu_of(arguments) is None else ():
            _check_available(y)
        for apply_pass in self._passes:
            graph = verified(apply_pass(graph))
        keys = [Tensor.dense((), UINT64) for _ in graph.inputs[len(tensors) :]]
        return PlanRequest(graph, [*tensors, *keys], options, None if out is None else describe(out))

    def run(self, arguments: Sequence[AnyArray], out: AnyArray | None = None) -> list[Any]:
        """Return the results. The first goes to `out`, if that is given.

        `out` must have that result's type, share no memory with an argument, and be on the GPU if the work is.
        """
        runner, given = self.runner(arguments, out), [] if out is None else [out]
        keys = [random_key(self._seed, next(self._runs)) for _ in runner.plan.arguments[len(arguments) + len(given) :]]
        arrays: list[Any] = [*arguments, *keys, *given]
        try:
            return [*given, *runner.start(arrays, self._pool or MemoryPool())()]
        except HalfRangeError as error:
            raise OutOfMemoryError(f"{error} An exact run would not fit in the free memory.") from None


def _check_available(y: Value) -> None:
    """Refuse a result that no memory holds before any work is spent on it. Untouched memory is free to ask for."""
    if (size := math.prod(y.shape) * y.dtype.itemsize) >= _DOUBTFUL_BYTES:
        try:
            MemoryBlock(size)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{y.node.op.name if y.node else 'The graph'} gives {y.type}. {error} "
                "For a result that must go to disk, pass a memory map as out."
            ) from None


@cache
def copy_as(dtype: DType) -> GraphFunction:
    """Return a function that copies an array into this dtype, on the device that it is on."""
    x = Value("x", TensorType(None))
    return GraphFunction(Graph([Cast(dtype)(x)], [x]))

"""A graph that can be run on inputs of any shape that it accepts. Each new shape gets a plan, and plans are kept."""

import math
import secrets
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any

import numpy as np

from voxelith import cpu, passes
from voxelith.errors import ArgumentError, OutOfMemoryError
from voxelith.ir import Array, Graph
from voxelith.ops.arguments import flag, one_of, whole_number
from voxelith.ops.conv import ALGORITHMS
from voxelith.ops.dropout import parse_seed, scramble
from voxelith.runtime.memory import LARGE_MODEL_BYTES, Pool, check_available, release_heap
from voxelith.runtime.plan import Plan, Progress, Timings
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import UINT64

__all__ = ["Executable", "Progress", "check_threads", "random_key"]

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
    known. For `updated` see `passes.set_mode`. Any number of threads may call it.
    """

    def __init__(
        self,
        graph: Graph,
        parameters: Sequence[Array] | None = None,
        threads: int | None = None,
        algorithm: str = "auto",
        *,
        training: bool = False,
        updated: Sequence[int] = (),
        seed: int | None = None,
        pool: Pool | None = None,
        transform: Callable[[Graph], Graph] | None = None,
    ) -> None:
        check_threads("compile", threads)
        self._graph, self._transform, self._threads = graph, transform, threads
        self._algorithm = one_of("compile", "algorithm", algorithm, ALGORITHMS)
        self._training, self._seed = flag("compile", "training", training), parse_seed("compile", seed)
        self._constants = [cpu.Tensor.like(parameter, constant=True) for parameter in parameters or ()]
        self._pool, self._updated = pool, updated
        self._runs = count()
        self._packed: dict[Hashable, Any] = {}
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, arguments: Sequence[Array], out: Array | None = None) -> Plan:
        target, threads = cpu.host_target(), int(self._threads or cpu.default_threads())
        layouts = [(array.shape, array.strides, array.dtype) for array in arguments]
        key = (target.name, threads, None if out is None else out.strides, *layouts)
        if (plan := self._plans.get(key)) is None:
            plan = self._new_plan(arguments, out, cpu.Program(target, threads, self._algorithm, self._packed))
            if not self._plans and sum(constant.nbytes for constant in self._constants) > LARGE_MODEL_BYTES:
                release_heap()
            self._plans = dict([*list(self._plans.items())[1 - _MOST_PLANS :], (key, plan)])
        return plan

    def _new_plan(self, arguments: Sequence[Array], out: Array | None, program: cpu.Program) -> Plan:
        tensors = [*map(cpu.Tensor.like, arguments), *self._constants]
        graph = passes.specialise(self._graph, [TensorType(tensor.shape, tensor.dtype) for tensor in tensors])
        for y in graph.outputs[out is not None :]:
            check_available(
                math.prod(y.shape) * y.dtype.itemsize, f"{y.node.op.name if y.node else 'The graph'} gives {y.type}"
            )
        return self._lower(graph, tensors, out, program)

    def outline(self, constants: Sequence[Array | None]) -> Plan:
        """A plan that compiles nothing, for a specialised graph. Its inputs are constants, or else dense arguments."""
        program = cpu.Program(cpu.host_target(), self._threads or cpu.default_threads(), self._algorithm, {}, False)
        tensors = [
            cpu.Tensor.dense(x.shape, x.dtype) if data is None else cpu.Tensor.like(data, constant=True)
            for x, data in zip(self._graph.inputs, constants, strict=True)
        ]
        return self._lower(self._graph, tensors, None, program)

    def _lower(self, graph: Graph, tensors: Sequence[cpu.Tensor], out: Array | None, program: cpu.Program) -> Plan:
        graph = passes.set_mode(graph, self._training, self._updated)
        graph = passes.expand(self._transform(graph) if self._transform else graph)
        graph = passes.fuse(graph, self._algorithm)
        keys = [cpu.Tensor.dense((), UINT64) for _ in graph.inputs[len(tensors) :]]
        try:
            return Plan(graph, [*tensors, *keys], None if out is None else cpu.Tensor.like(out), program)
        except MemoryError as error:
            raise OutOfMemoryError(f"The system refused the memory for a plan's tables: {error}") from error

    def run(
        self,
        arguments: Sequence[Array],
        progress: Progress | None = None,
        out: Array | None = None,
        timings: Timings | None = None,
    ) -> list[Array]:
        """`out` receives the first result. It must have that one's type, and share no memory with an argument."""
        plan, given = self.plan(arguments, out), [] if out is None else [out]
        keys = [random_key(self._seed, next(self._runs)) for _ in plan.arguments[len(arguments) + len(given) :]]
        return plan.run([*arguments, *keys, *given], self._pool or Pool(), progress, timings)

"""A graph that can be run on inputs of any shape that it accepts. Each new shape gets a plan, and plans are kept."""

from collections.abc import Hashable, Sequence

import numpy as np

from voxelith import cpu
from voxelith.errors import ArgumentError
from voxelith.ir import Array, Graph, infer_types
from voxelith.ops.arguments import one_of, whole_number
from voxelith.ops.conv import ALGORITHMS
from voxelith.passes import fuse_activations
from voxelith.runtime.memory import Pool
from voxelith.runtime.plan import Plan, Progress
from voxelith.shapes import TensorType

__all__ = ["Executable", "Progress"]

_MOST_PLANS = 32


class Executable:
    """With `parameters`, a copy of them is built in and memory is kept from run to run.

    Without, they follow the inputs on each call, and nothing of a run outlives it. Either kind is thread-safe.
    """

    def __init__(
        self, graph: Graph, parameters: Sequence[Array] | None, threads: int | None = None, algorithm: str = "auto"
    ) -> None:
        if threads is not None and whole_number("compile", "threads", threads, 1) > cpu.MOST_THREADS:
            raise ArgumentError(f"compile: threads must be at most {cpu.MOST_THREADS}, not {threads}.")
        self._threads = threads
        self._algorithm = one_of("compile", "algorithm", algorithm, ALGORITHMS)
        self._source, self._graph = graph, fuse_activations(graph, cpu.FUSION_HEADS)
        self._constants = [cpu.Tensor.like(np.array(p, order="C"), constant=True) for p in parameters or ()]
        self._pool = None if parameters is None else Pool()
        self._packed: dict[Hashable, Array] = {}
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, arguments: Sequence[Array]) -> Plan:
        target, threads = cpu.host_target(), int(self._threads or cpu.default_threads())
        key = (target.name, threads, *((array.shape, array.strides, array.dtype) for array in arguments))
        if (plan := self._plans.get(key)) is None:
            graph, tensors = self._graph, [*map(cpu.Tensor.like, arguments), *self._constants]
            known = dict(zip([*self._source.inputs, *self._source.parameters], tensors, strict=True))
            given = {value: TensorType(tensor.shape, tensor.dtype) for value, tensor in known.items()}
            # Errors should speak of the user's graph, and passes keep the names of the values that remain.
            by_name = {self._source.names[value]: found for value, found in infer_types(self._source, given).items()}
            types = {value: by_name[name] for value, name in graph.names.items()}
            plan = Plan(graph, types, known, cpu.Program(target, threads, self._algorithm, self._packed))
            self._plans = dict([*list(self._plans.items())[1 - _MOST_PLANS :], (key, plan)])
        return plan

    def run(self, arguments: Sequence[Array], progress: Progress | None = None) -> list[Array]:
        return self.plan(arguments).run(arguments, self._pool or Pool(), progress)

"""Plans for many graphs over one set of weights, such as the tiles of a network. They share what is packed."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from voxelith import cpu, passes
from voxelith.ir import Array, Graph
from voxelith.runtime.plan import Plan

_MOST_PLANS = 64
_PACKING_COPIES = 2  # of one layer's packed weights, while they are made


class Family:
    def __init__(self, threads: int, algorithm: str) -> None:
        self.threads, self._algorithm = threads, algorithm
        self._packed: dict[Hashable, Any] = {}
        self._constants: dict[int, cpu.Tensor] = {}
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, graph: Graph, orders: Sequence[Sequence[int] | None], constants: Sequence[Array]) -> Plan:
        """Of a specialised graph. Its inputs are dense arrays with their axes in these orders, and then the constants.

        Kernels are compiled when they first run, so a plan that is only asked for its size costs little.
        """
        if (plan := self._plans.get(key := (graph.structure(), *orders, *map(id, constants)))) is None:
            tensors = [cpu.Tensor.unaligned(x.shape, x.dtype, o) for x, o in zip(graph.inputs, orders, strict=False)]
            tensors += (self._constants.setdefault(id(x), cpu.Tensor.like(x, constant=True)) for x in constants)
            program = cpu.Program(cpu.host_target(), self.threads, self._algorithm, self._packed, compiles=False)
            plan = Plan(passes.fuse(passes.expand(graph), self._algorithm), tensors, None, program)
            self._plans = dict([*list(self._plans.items())[1 - _MOST_PLANS :], (key, plan)])
        return plan


def working_bytes(plans: Iterable[Plan]) -> int:
    """Of running these in turn on one pool, arguments included. Each block grows to the largest that is asked of it."""
    blocks: dict[Hashable, int] = {}
    for plan in plans:
        sizes = [*enumerate(plan.memory.region_bytes), ("scratch", plan.peak_bytes - sum(plan.memory.region_bytes))]
        for name, size in [*sizes, *((-1 - i, x.nbytes) for i, x in enumerate(plan.arguments))]:
            blocks[name] = max(blocks.get(name, 0), size)
    return sum(blocks.values())


def packed_bytes(plans: Iterable[Plan]) -> int:
    sizes = {key: size for plan in plans for key, size in plan.program.packed_bytes.items()}
    return sum(sizes.values()) + _PACKING_COPIES * max(sizes.values(), default=0)

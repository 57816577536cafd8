"""Plans for many graphs over one set of weights, such as the tiles of a network. They share what is packed."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial

from voxelith.ir import Graph
from voxelith.plan.tensor import Tensor
from voxelith.runtime.devices import AnyPlan, CompileOptions
from voxelith.runtime.plans import Plans
from voxelith.shapes.dtypes import Array

_MOST_PLANS = 64
_PACKING_COPIES = 2  # of one layer's packed weights, while they are made


class Family:
    def __init__(self, threads: int, method: CompileOptions) -> None:
        self.threads, self._method = threads, method
        self._constants: dict[int, Tensor] = {}
        self._plans = Plans(_MOST_PLANS)

    def plan(self, graph: Graph, orders: Sequence[Sequence[int] | None], constants: Sequence[Array]) -> AnyPlan:
        """Of a specialised graph. Its inputs are dense arrays with their axes in these orders, and then the constants.

        Kernels are compiled when they first run, so a plan that is only asked for its size costs little.
        """
        if (plan := self._plans.get(key := (graph.structure(), *orders, *map(id, constants)))) is None:
            dense = Tensor.unaligned if self._method.gpu is None else Tensor.dense
            tensors = [dense(x.shape, x.dtype, order) for x, order in zip(graph.inputs, orders, strict=False)]
            tensors += (self._constants.setdefault(id(x), Tensor.like(x, constant=True)) for x in constants)
            plan = self._plans.add(key, partial(self._method.plan, graph, tensors, None, self.threads, compiles=False))
        return plan


def working_bytes(plans: Iterable[AnyPlan], overlaps: bool = True) -> int:
    """Of running these in turn on one pool, arguments included. Each block grows to the largest that is asked of it."""
    blocks: dict[Hashable, int] = {}
    for plan in plans:
        sizes = [*enumerate(plan.memory.region_bytes), ("scratch", plan.peak_bytes - sum(plan.memory.region_bytes))]
        sizes.append(("waiting", plan.waiting_bytes * overlaps))
        for name, size in [*sizes, *((-1 - i, x.nbytes) for i, x in enumerate(plan.arguments))]:
            blocks[name] = max(blocks.get(name, 0), size)
    return sum(blocks.values())


def packed_bytes(plans: Iterable[AnyPlan]) -> int:
    sizes = {key: size for plan in plans for key, size in plan.program.packed_bytes.items()}
    return sum(sizes.values()) + _PACKING_COPIES * max(sizes.values(), default=0)

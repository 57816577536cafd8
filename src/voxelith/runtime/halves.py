"""A graph and its gradients as one plan on the CPU, which pauses between them.

So what the first half leaves for the second is laid out and placed like any other tensor, and is never copied.
"""

from collections.abc import Sequence

from voxelith import passes
from voxelith.ir import Graph, Value
from voxelith.ops.elementwise import Cast
from voxelith.plan.tensor import Tensor
from voxelith.runtime.devices import CompileOptions
from voxelith.runtime.memory import MemoryPool, release_heap
from voxelith.runtime.plan import Plan, Run
from voxelith.shapes.dtypes import Array


class Halves:
    """Of a specialised graph. `seeded` numbers the outputs that have cotangents, which are in C order, and `sources`
    the inputs that get gradients. The second half reads the arguments numbered in `kept`.
    """

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[Array],
        sources: Sequence[int],
        seeded: Sequence[int],
        threads: int,
        algorithm: str,
    ) -> None:
        graph = passes.expand_to_differentiate(graph)
        cotangents = [Value(None, y.type) if index in seeded else None for index, y in enumerate(graph.outputs)]
        gradients = passes.differentiate_leanly(graph, cotangents, [graph.inputs[index] for index in sources])
        seeds = [seed for seed in cotangents if seed is not None]
        # The caller may edit a result, so the second half must read another tensor. If it reads none, this is fused.
        results = [Cast(y.dtype)(y) for y in graph.outputs]
        self._inputs, self._seeds = (
            list(map(Tensor.like, arguments)),
            [Tensor.unaligned(y.shape, y.dtype) for y in seeds],
        )
        whole = Graph([*results, *gradients], [*graph.inputs, *seeds])
        plan = CompileOptions(algorithm).plan(
            whole, [*self._inputs, *self._seeds], None, threads, {}, leading=len(results)
        )
        assert isinstance(plan, Plan)
        self.plan, steps = plan, plan.program.steps
        self._results, self._gradients = plan.results[: len(results)], plan.results[len(results) :]

        touched = [{tensor.owner for tensor in step.tensors} for step in steps]
        pause = max((index + 1 for index, owners in enumerate(touched) if owners & set(self._results)), default=0)
        assert all(owners.isdisjoint(self._seeds) for owners in touched[:pause])
        self._first, self._second, later = steps[:pause], steps[pause:], set[Tensor]().union(*touched[pause:])
        self.kept = [index for index, x in enumerate(self._inputs) if x in later]
        release_heap(collects=False)  # of what compiling left

    def forward(self, arguments: Sequence[Array], pool: MemoryPool) -> tuple[list[Array], Run]:
        run = Run(self.plan, pool)
        run.advance(self._first, dict(zip(self._inputs, arguments, strict=True)))
        return run.hand_over(self._results), run

    def backward(self, run: Run, kept: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        """It uses the run up."""
        tensors = [*(self._inputs[index] for index in self.kept), *self._seeds]
        run.advance(self._second, dict(zip(tensors, [*kept, *cotangents], strict=True)))
        return run.finish(self._gradients)

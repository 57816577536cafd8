"""A graph and its gradients as one plan on the CPU, which pauses between the forward and the backward pass.

So what the forward pass leaves for the backward pass is laid out and placed like any other tensor, and is never copied.
"""

from collections.abc import Sequence

from voxelith import passes
from voxelith.ir import Graph, Value
from voxelith.ops.elementwise import Cast
from voxelith.passes.verification import verified
from voxelith.plan.data import Role
from voxelith.plan.tensor import Tensor
from voxelith.runtime.compiling import PlanRequest
from voxelith.runtime.cpu_runner import CpuRunner, PausableRun
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import PlanCache
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array
from voxelith.system.memory import release_heap


class ForwardBackward:
    """The two passes of a specialised graph.

    `seeded` numbers the outputs that have cotangents, which are in C order, and `sources` the inputs that get
    gradients. The backward pass reads the arguments that `kept` numbers.
    """

    def __init__(
        self,
        plans: PlanCache,
        graph: Graph,
        arguments: Sequence[Array],
        sources: Sequence[int],
        seeded: Sequence[int],
        options: CompileOptions,
    ) -> None:
        graph = passes.expand_to_differentiate(graph)
        cotangents = [Value(None, y.type) if index in seeded else None for index, y in enumerate(graph.outputs)]
        gradients = passes.differentiate_with_recomputing(graph, cotangents, [graph.inputs[index] for index in sources])
        seeds = [seed for seed in cotangents if seed is not None]
        # The caller may edit a result, so the backward pass must read another tensor. If it reads none, this is fused.
        results = [Cast(y.dtype)(y) for y in graph.outputs]
        whole = verified(Graph([*results, *gradients], [*graph.inputs, *seeds]), "Differentiation")
        inputs = [*map(Tensor.like, arguments), *(Tensor.unaligned(y.shape, y.dtype) for y in seeds)]
        runner = plans.runner(PlanRequest(whole, inputs, options, leading=len(results), pauses=True))
        assert isinstance(runner, CpuRunner)
        self._runner, self.plan = runner, runner.plan
        self._arguments, self._results, self._seeds = len(arguments), len(results), len(seeds)

        lifetimes = [self.plan.buffers[number].lifetime for number in self.plan.numbers(Role.ARGUMENT)]
        assert all(lifetime.start >= self.plan.pause for lifetime in lifetimes[len(arguments) :] if lifetime)
        self.kept = [index for index in range(len(arguments)) if lifetimes[index].stop > self.plan.pause]
        runner.linked.get()
        release_heap(collects=False)  # Compiling leaves much of it unused.

    def forward(self, arguments: Sequence[Array], pool: MemoryPool) -> tuple[list[Array], PausableRun]:
        """Return the results, and the paused run that `backward` goes on with."""
        run = PausableRun(self._runner, pool)
        run.advance([*arguments, *[None] * self._seeds], self.plan.pause)
        return run.hand_over(self._results), run

    def backward(self, run: PausableRun, kept: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        """Return the gradients. This uses the run up."""
        given = dict(zip(self.kept, kept, strict=True))
        run.advance([*map(given.get, range(self._arguments)), *cotangents], len(self.plan.launches))
        return run.finish()

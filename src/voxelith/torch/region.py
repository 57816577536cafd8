"""A Voxelith graph as a function of tensors, which autograd can differentiate."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from voxelith import ir, passes
from voxelith.ir import Array
from voxelith.runtime import Executable, Pool
from voxelith.runtime.halves import Halves
from voxelith.torch.tensors import array_of, tensor_of


class Region:
    """Weights are inputs like any other, and are read at every call.

    The graph gives each result with its axes in memory's order, one of `orders`. Any further outputs are new values
    for the inputs numbered in `updated`. `pools` are for calls without gradients and with them.
    """

    def __init__(
        self,
        graph: ir.Graph,
        orders: Sequence[Sequence[int]],
        updated: Sequence[int],
        algorithm: str,
        pools: Mapping[bool, Pool],
    ) -> None:
        self.__name__ = "region"  # for the code that torch.fx writes
        self._graph = passes.specialise(graph, [x.type for x in graph.inputs])
        self.orders, self.updated, self._algorithm, self.pools = orders, updated, algorithm, pools
        self.depends = [self._ancestors(y) for y in self._graph.outputs[: len(orders)]]
        self._executables: dict[int, Executable] = {}
        self._halves: dict[Hashable, Halves] = {}

    def _ancestors(self, y: ir.Value) -> set[int]:
        used = set(ir.Graph([y]).inputs)
        return {index for index, x in enumerate(self._graph.inputs) if x in used and index not in self.updated}

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _Differentiable.apply(self, *tensors)  # type: ignore[no-untyped-call]
        arrays, threads = list(map(array_of, tensors)), torch.get_num_threads()
        if threads not in self._executables:
            self._executables[threads] = Executable(self._graph, None, threads, self._algorithm, pool=self.pools[False])
        return self.deliver(arrays, self._executables[threads].run(arrays))

    def halves(self, arrays: Sequence[Array], sources: tuple[int, ...]) -> Halves:
        threads = torch.get_num_threads()
        if (key := (threads, sources, *((x.shape, x.strides, x.dtype) for x in arrays))) not in self._halves:
            assert [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in self._graph.inputs]
            self._halves[key] = Halves(self._graph, arrays, sources, len(self.orders), threads, self._algorithm)
        return self._halves[key]

    def deliver(self, arrays: Sequence[Array], results: Sequence[Array]) -> tuple[torch.Tensor, ...]:
        for index, new in zip(self.updated, results[len(self.orders) :], strict=True):
            arrays[index][...] = new
        return tuple(tensor_of(y.transpose(np.argsort(order))) for y, order in zip(results, self.orders, strict=False))


class _Differentiable(torch.autograd.Function):
    """The second half overwrites what the first left for it. So under `retain_graph`, a later one repeats the first."""

    @staticmethod
    def forward(ctx: Any, region: Region, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arrays = list(map(array_of, tensors))
        ctx.region, ctx.sources = region, tuple(i for i, needs in enumerate(ctx.needs_input_grad[1:]) if needs)
        ctx.halves = region.halves(arrays, ctx.sources)
        results, ctx.run = ctx.halves.forward(arrays, region.pools[True])
        outputs = region.deliver(arrays, results)
        ctx.save_for_backward(*(tensors[index] for index in ctx.halves.kept))
        ctx.inputs, ctx.versions = [x.detach() for x in tensors], _versions(tensors)
        ctx.types = [(y.shape, y.dtype) for y in results]
        ctx.set_materialize_grads(False)
        fixed = (y for y, inputs in zip(outputs, region.depends, strict=True) if inputs.isdisjoint(ctx.sources))
        ctx.mark_non_differentiable(*fixed)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        region, saved, inputs = ctx.region, ctx.saved_tensors, ctx.inputs
        if inputs is None:
            raise RuntimeError("Trying to backward through the graph a second time: specify retain_graph=True.")
        run, ctx.run = ctx.run, None
        if run is None:
            if _versions(inputs) != ctx.versions:
                raise RuntimeError(
                    "A tensor that a second backward pass needs has been modified by an inplace operation."
                )
            _, run = ctx.halves.forward(list(map(array_of, inputs)), region.pools[True])
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.inputs = None
        # Hooks on saved tensors may hand them back in another layout.
        kept = [
            x if x.stride() == inputs[i].stride() else inputs[i] for i, x in zip(ctx.halves.kept, saved, strict=True)
        ]
        cotangents = [
            np.zeros(*kind) if dy is None else array_of(dy.permute(list(order)).contiguous())
            for dy, order, kind in zip(given, region.orders, ctx.types, strict=False)
        ]
        found = dict(zip(ctx.sources, ctx.halves.backward(run, list(map(array_of, kept)), cotangents), strict=True))
        # An optimiser leaves a parameter alone only if its gradient is None.
        reached = set[int]().union(*(own for own, dy in zip(region.depends, given, strict=True) if dy is not None))
        return None, *(tensor_of(found[i]) if i in found and i in reached else None for i in range(len(inputs)))


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [x._version for x in tensors if not x.is_inference()]

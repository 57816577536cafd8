"""A Voxelith graph as a function of tensors, which autograd can differentiate."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from voxelith import ir, passes
from voxelith.errors import ArgumentError
from voxelith.runtime.forward_backward import ForwardBackward
from voxelith.runtime.function import GraphFunction
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import PlanCache
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array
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
        precision: str,
        pools: Mapping[bool, MemoryPool],
    ) -> None:
        self.__name__ = "region"  # for the code that torch.fx writes
        self._graph = passes.specialise(graph, [x.type for x in graph.inputs])
        self.orders, self.updated, self._algorithm, self.pools = orders, updated, algorithm, pools
        self._precision = precision  # of the calls without gradients
        self.depends = [self._ancestors(y) for y in self._graph.outputs[: len(orders)]]
        self._functions: dict[int, GraphFunction] = {}
        self._trained: dict[Hashable, ForwardBackward] = {}
        self._plans = PlanCache()

    def _ancestors(self, y: ir.Value) -> set[int]:
        used = set(ir.Graph([y]).inputs)
        return {index for index, x in enumerate(self._graph.inputs) if x in used and index not in self.updated}

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _Differentiable.apply(self, *tensors)  # type: ignore[no-untyped-call]
        arrays, threads = list(map(array_of, tensors)), torch.get_num_threads()
        if threads not in self._functions:
            self._functions[threads] = GraphFunction(
                self._graph, None, threads, self._algorithm, precision=self._precision, pool=self.pools[False]
            )
        return self.deliver(arrays, self._functions[threads].run(arrays))

    def forward_backward(
        self, arrays: Sequence[Array], sources: tuple[int, ...], seeded: tuple[int, ...]
    ) -> ForwardBackward:
        threads = torch.get_num_threads()
        if (key := (threads, sources, seeded, *((x.shape, x.strides, x.dtype) for x in arrays))) not in self._trained:
            assert [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in self._graph.inputs]
            self._trained[key] = ForwardBackward(
                self._plans, self._graph, arrays, sources, seeded, CompileOptions(threads, self._algorithm)
            )
        return self._trained[key]

    def deliver(self, arrays: Sequence[Array], results: Sequence[Array]) -> tuple[torch.Tensor, ...]:
        for index, new in zip(self.updated, results[len(self.orders) :], strict=True):
            arrays[index][...] = new
        return tuple(tensor_of(y.transpose(np.argsort(order))) for y, order in zip(results, self.orders, strict=False))


class _Differentiable(torch.autograd.Function):
    """A backward pass overwrites what the forward pass left for it. So `retain_graph` makes later ones repeat it."""

    @staticmethod
    def forward(ctx: Any, region: Region, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arrays = list(map(array_of, tensors))
        ctx.region, ctx.sources = region, tuple(i for i, needs in enumerate(ctx.needs_input_grad[1:]) if needs)
        ctx.passes = region.forward_backward(arrays, ctx.sources, tuple(range(len(region.orders))))
        results, ctx.run = ctx.passes.forward(arrays, region.pools[True])
        outputs = region.deliver(arrays, results)
        ctx.save_for_backward(*(tensors[index] for index in ctx.passes.kept))
        ctx.inputs, ctx.versions = [x.detach() for x in tensors], _versions(tensors)
        ctx.types = [(y.shape, y.dtype) for y in results]
        ctx.set_materialize_grads(False)
        fixed = (y for y, inputs in zip(outputs, region.depends, strict=True) if inputs.isdisjoint(ctx.sources))
        ctx.mark_non_differentiable(*fixed)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ArgumentError("Voxelith has no second derivatives: use create_graph=True with the plain module.")
        region, saved, inputs, run = ctx.region, ctx.saved_tensors, ctx.inputs, ctx.run
        if inputs is None:
            raise RuntimeError("Trying to backward through the graph a second time: specify retain_graph=True.")
        ctx.run = None
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.inputs = None
        cotangents = [
            np.zeros(*kind) if dy is None else array_of(dy.permute(list(order)).contiguous())
            for dy, order, kind in zip(given, region.orders, ctx.types, strict=False)
        ]
        seeded = tuple(index for index, dy in enumerate(given) if dy is not None)

        def from_the_start() -> list[Array]:
            if _versions(inputs) != ctx.versions:
                raise RuntimeError("A tensor that this backward pass needs has been modified by an inplace operation.")
            again = region.forward_backward(arrays := list(map(array_of, inputs)), ctx.sources, seeded)
            _, run = again.forward(arrays, region.pools[True])
            return again.backward(run, [arrays[i] for i in again.kept], [cotangents[i] for i in seeded])

        if run is None:
            gradients = from_the_start()
        else:
            # Hooks on saved tensors may hand them back in another layout.
            pairs = zip(saved, (inputs[index] for index in ctx.passes.kept), strict=True)
            kept = [array_of(x if x.stride() == original.stride() else original) for x, original in pairs]
            gradients = ctx.passes.backward(run, kept, cotangents)
            # The zeros that stand for an unused result may have met an infinite derivative.
            if len(seeded) < len(given) and not all(np.isfinite(gradient).all() for gradient in gradients):
                gradients = from_the_start()
        # An optimiser leaves a parameter alone only if its gradient is None.
        reached = set[int]().union(*(region.depends[index] for index in seeded))
        found = {index: tensor_of(dx) for index, dx in zip(ctx.sources, gradients, strict=True) if index in reached}
        return None, *map(found.get, range(len(inputs)))


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [x._version for x in tensors if not x.is_inference()]

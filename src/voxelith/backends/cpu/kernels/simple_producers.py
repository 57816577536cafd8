"""The producers of copies, chains, pooling and resizing. A slab of one of these is the same op on smaller tensors."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from voxelith.backends.common.chains import formula_of
from voxelith.backends.common.reducers import as_reduction, window_reducer
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.kernels.elementwise import add_chain
from voxelith.backends.cpu.kernels.resample import add_resample
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.producers import PLANE_AXIS, Producer, Slab, SlabAdder
from voxelith.ops.axis_maps import Interpolation, Sliding
from voxelith.ops.fused import Chain
from voxelith.ops.resample import MaxResample, Resample
from voxelith.plan.tensor import Tensor


def add_copy_producer(builder: PlanBuilder, x: Tensor, y: Tensor) -> None:
    if y.size and x.place != y.place:
        builder.add_producer(CopyProducer((x.broadcast(y.shape),), y))


def add_chain_producer(builder: PlanBuilder, chain: Chain, inputs: Sequence[Tensor], y: Tensor) -> None:
    ranked = [x.with_unit_axes(0, len(y.shape) - len(x.shape)) if len(x.shape) < len(y.shape) else x for x in inputs]
    builder.add_producer(_ChainProducer(tuple(ranked), y, chain))


def add_resample_producer(
    builder: PlanBuilder, op: Resample | MaxResample, x: Tensor, y: Tensor | None, found: Tensor | None = None
) -> None:
    reducer = window_reducer(op, x, locates=found is not None)
    if y and not found and reducer.kind != "norm" and not as_reduction(reducer, op.maps):
        builder.add_producer(_ResampleProducer((x,), y, op))
    else:
        add_resample(builder, op, x, y, found)


class _SimpleProducer(Producer[PlanBuilder]):
    def cycles(self, builder: PlanBuilder, planes: range | None = None) -> float:
        return builder.traffic(*self.sources, self.result) * self.share(planes)

    def launches(self, builder: PlanBuilder, slabs: Sequence[Slab]) -> AbstractContextManager[SlabAdder]:
        return nullcontext(partial(self._add, builder))

    @abstractmethod
    def _add(self, builder: PlanBuilder, slab: Slab | None, sources: Sequence[Tensor], y: Tensor) -> None: ...


class CopyProducer(_SimpleProducer):
    def _add(self, builder: PlanBuilder, slab: Slab | None, sources: Sequence[Tensor], y: Tensor) -> None:
        add_copy(builder, sources[0], y)


@dataclass(frozen=True, eq=False)
class _ChainProducer(_SimpleProducer):
    chain: Chain

    is_elementwise = True

    def cycles(self, builder: PlanBuilder, planes: range | None = None) -> float:
        vectors = self.result.size * self.share(planes) / builder.target.lanes(self.result.dtype)
        operations = formula_of(self.chain, self.sources)[0].operations
        return max(super().cycles(builder, planes), vectors * operations / builder.target.fmas_per_cycle)

    def _add(self, builder: PlanBuilder, slab: Slab | None, sources: Sequence[Tensor], y: Tensor) -> None:
        add_chain(builder, self.chain, sources, y)


@dataclass(frozen=True, eq=False)
class _ResampleProducer(_SimpleProducer):
    op: Resample | MaxResample

    @property
    def can_be_cut(self) -> bool:
        maps = self.op.maps
        is_local = super().can_be_cut and not maps[0] and isinstance(maps[PLANE_AXIS], Sliding | Interpolation | None)
        return is_local and all(self.reads(range(end, end + 1))[0] for end in (0, self.result.shape[PLANE_AXIS] - 1))

    def reads(self, planes: range) -> list[range]:
        if (along := self.op.maps[PLANE_AXIS]) is None:
            return [planes]
        first, stop = along.sources(np.array([planes.start]), np.array([planes.stop]))
        return [range(max(int(first[0]), 0), min(int(stop[0]), along.inputs))]

    def _add(self, builder: PlanBuilder, slab: Slab | None, sources: Sequence[Tensor], y: Tensor) -> None:
        maps = list(self.op.maps)
        if slab and (along := maps[PLANE_AXIS]):
            maps[PLANE_AXIS] = along.part(self.reads(slab.planes)[0], slab.planes)
        add_resample(builder, replace(self.op, maps=tuple(maps)), sources[0], y)

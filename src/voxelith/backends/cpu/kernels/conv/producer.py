"""A convolution as a producer. A slab of it is a smaller convolution, whose padding is what is left of the layer's.

A sub-grid of a dilated one is a convolution that is not dilated along that axis.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from voxelith.backends.cpu.kernels.conv.choice import Choice, packing_cycles
from voxelith.backends.cpu.kernels.conv.launches import ConvLaunches, ConvOperands
from voxelith.backends.cpu.kernels.conv.layer import Extent, Layer
from voxelith.backends.cpu.kernels.conv.winograd import WinogradSchedule
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.producers import PLANE_AXIS, Producer, Slab, SlabAdder
from voxelith.plan.tensor import Tensor
from voxelith.shapes.rounding import ceil_div


def as_3d(x: Tensor) -> Tensor:
    """Return a view as (n, c, z, y, x), with unit axes for those that a 1-D or 2-D tensor lacks."""
    return x.with_unit_axes(2, 5 - len(x.shape))


@dataclass(frozen=True, eq=False)
class ConvProducer(Producer[PlanBuilder]):
    """Its sources are its input, and then its epilogue's whole operands."""

    choice: Choice
    extent: Extent
    others: ConvOperands

    is_convolution = True

    @property
    def _layer(self) -> Layer:
        return self.choice.best.layer

    @property
    def _axis(self) -> int:
        """The axis of the planes, among the three that kernels see."""
        return 5 - len(self.result.shape)

    @property
    def operands(self) -> Sequence[Tensor]:
        o = self.others
        tabled = (x for chain in (o.prologue, o.epilogue) if chain for x in chain.tabled)
        return [o.weights, *filter(None, [o.bias]), *tabled, *(o.moments or ())]

    @cached_property
    def can_be_cut(self) -> bool:
        ends = (0, self.result.shape[PLANE_AXIS] - 1)
        return super().can_be_cut and all(self.reads(range(end, end + 1))[0] for end in ends)

    @cached_property
    def alignment(self) -> int:
        best, phases = self.choice.best, self._layer.phases[self._axis]
        if not isinstance(best, WinogradSchedule):
            return phases
        return math.lcm(phases, best.transforms[self._axis].outputs) * self._layer.dilation[self._axis]

    @property
    def sub_grids(self) -> int:
        axis, extent = self._axis, self.extent
        dilation, keeps_size = self._layer.dilation[axis], extent.input[axis] == extent.output[axis]
        is_closed = keeps_size and self._layer.stride[axis] == 1 and extent.pad_before[axis] % dilation == 0
        return dilation if is_closed and dilation < extent.output[axis] and not self.ties_strides else 1

    @property
    def ties_strides(self) -> bool:
        return len(self.sources) > 1

    @property
    def spare_weight_bytes(self) -> int:
        best, weights = self.choice.best, self.others.weights
        is_kept = weights.is_constant and not self.others.repacks
        return max(best.packed_weights - weights.size, 0) * best.dtype.itemsize * is_kept

    def with_weights_repacked(self) -> "ConvProducer":
        return replace(self, others=replace(self.others, repacks=True))

    def repeated(self) -> "ConvProducer":
        if not self._layer.moments:
            return self
        choice = self.choice.for_layer(replace(self._layer, moments=False))
        return replace(self, choice=choice, others=replace(self.others, moments=None))

    def reads(self, planes: range) -> list[range]:
        if planes.step > 1:
            return [planes]
        first, stop = self._padded_reads(planes)
        return [range(max(first, 0), min(stop, self.extent.input[self._axis])), *[planes] * len(self.sources[1:])]

    def _padded_reads(self, planes: range) -> tuple[int, int]:
        layer, axis = self._layer, self._axis
        first, last = (at // layer.phases[axis] * layer.stride[axis] for at in (planes[0], planes[-1]))
        pad = self.extent.pad_before[axis]
        return first - pad, last - pad + (layer.kernel[axis] - 1) * layer.dilation[axis] + 1

    def _extent_of(self, samples: int, planes: range) -> Extent:
        axis, extent, reads = self._axis, self.extent, self.reads(planes)[0]
        pad = extent.pad_before[axis] // planes.step if planes.step > 1 else reads.start - self._padded_reads(planes)[0]
        own = len(reads), ceil_div(len(planes), self._layer.phases[axis]), pad
        sizes = extent.input, extent.output, extent.pad_before
        return Extent(samples, *(_with(each, axis, size) for each, size in zip(sizes, own, strict=True)))

    @cached_property
    def _on_sub_grids(self) -> Choice:
        return self.choice.for_layer(replace(self._layer, dilation=_with(self._layer.dilation, self._axis, 1)))

    def cycles(self, builder: PlanBuilder, planes: range | None = None) -> float:
        best, share = self.choice.best, self.share(planes)
        if planes is None:
            return self.choice.cycles + self.others.repacks * packing_cycles(best)
        own = self._on_sub_grids.best if planes.step > 1 else best
        if isinstance(best, WinogradSchedule) and isinstance(own, WinogradSchedule):
            tiles = own.tilings(self._extent_of(1, planes))[self._axis].tiles
            share = tiles / best.tilings(self.extent)[self._axis].tiles
        return self.cycles(builder) * share

    @contextmanager
    def launches(self, builder: PlanBuilder, slabs: Sequence[Slab]) -> Iterator[SlabAdder]:
        choice = self._on_sub_grids if slabs and slabs[0].planes.step > 1 else self.choice
        x, *whole = (source.dtype for source in self.sources)
        layer, y = choice.best.layer, self.result.dtype
        epilogue = layer.epilogue and replace(layer.epilogue, formula=layer.epilogue.formula.stored_as(y))
        choice = choice.for_layer(replace(layer, source=x, result=y, whole=tuple(whole), epilogue=epilogue))
        each = sum(slab.samples == slabs[0].samples for slab in slabs) or 1
        launches = ConvLaunches(builder, choice, self.extent, self.others, each)

        def add(slab: Slab | None, sources: Sequence[Tensor], y: Tensor) -> None:
            extent = self._extent_of(len(slab.samples), slab.planes) if slab else self.extent
            launches.add(
                extent, slab.samples if slab else range(extent.batch), as_3d(sources[0]), as_3d(y), sources[1:]
            )

        yield add
        launches.finish(self.result)


def _with(sizes: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])

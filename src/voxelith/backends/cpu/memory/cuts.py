"""The ways to cut a pipeline into slabs, with the time that each adds and the memory that it saves.

A result can lie over an input that nothing reads later, if each slab lands only on planes that no slab still needs.
So the result lags behind by a slab and the layer's reach. Going up through the planes, it begins below the input;
going down, above it. A series of layers goes up and down in turn, within one tensor and one lag.

At a large dilation, a slab of whole tiles is much of the tensor. Each sub-grid of planes is then a slab, and the result
lags by one plane: a sub-grid lands on the one before it. The first has none to land on, so it waits aside.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from voxelith.backends.cpu.memory.pipelines import Computation, Pipeline, Slide, buffer_tensors, room_for, walk
from voxelith.backends.cpu.memory.work import has_planes_outermost
from voxelith.backends.cpu.plan_builder import CpuProducer, PlanBuilder
from voxelith.backends.cpu.producers import PLANE_AXIS, Slab
from voxelith.plan.allocation import Overlay
from voxelith.plan.tensor import CACHE_LINE, Tensor
from voxelith.shapes.rounding import ceil_div, round_up

_SLAB_COUNTS = (3, 6, 10, 16, 24)
_SLAB_CYCLES = 750_000  # What threads lose in one more launch, waiting for the last task and refilling their caches.


class Cut(NamedTuple):
    """One way to run a pipeline. Its bytes and cycles are in addition to those of its producer alone and whole."""

    extra_bytes: int
    extra_cycles: float
    slabs: Sequence[Slab] = ()  # in rising order. With none, the producer runs whole.
    over: Tensor | None = None  # the input that the result lies over
    buffer_bytes: int = 0  # among the extra bytes

    @property
    def is_by_sub_grids(self) -> bool:
        return bool(self.slabs) and self.slabs[0].planes.step > 1


def cuts(builder: PlanBuilder, pipeline: Pipeline, spent: Collection[Tensor], is_stored: bool) -> list[Cut]:
    """List the cuts of a pipeline whose result may lie over any of the `spent` tensors.

    If the result is not stored, the producer runs only for its moments.
    """
    producer, found = pipeline.producer, []
    if is_stored and len(pipeline.members) == 1:
        shared = max((each.shared_bytes for each in exact_overlays(producer) if each.earlier in spent), default=0)
        found.append(Cut(-shared, 0))
        if shared or not spent or not producer.can_be_cut:
            return found
        found += _sub_grid_cut(builder, producer) if producer.sources[0].owner in spent else []
    return found + [_cut(builder, pipeline, slabs, spent, is_stored) for slabs in _slabs(producer)]


def exact_overlays(producer: CpuProducer) -> list[Overlay]:
    """List the sources that an elementwise producer can write over as they lie, which needs no cut."""
    y, owners = producer.result, [x.owner for x in producer.sources]
    alike = (x for x in producer.sources if _lies_as(x, y) and owners.count(x.owner) == 1)
    return [Overlay(x.owner, y.owner, 0) for x in alike] if producer.is_elementwise else []


def _lies_as(x: Tensor, y: Tensor) -> bool:
    """Tell whether each element of x is as far into its owner as the same element of y is."""
    return (x.shape, x.offset, x.dtype.itemsize) == (y.shape, y.offset, y.dtype.itemsize) and x.is_laid_out_as(y)


def _slabs(producer: CpuProducer) -> Iterator[list[Slab]]:
    samples, _, planes = producer.result.shape[: PLANE_AXIS + 1]
    sizes = ((max(samples // count, 1), ceil_div(planes * samples, count)) for count in _SLAB_COUNTS)
    for together, thickness in dict.fromkeys((n, min(round_up(t, producer.alignment), planes)) for n, t in sizes):
        yield [
            Slab(range(sample, min(sample + together, samples)), range(plane, min(plane + thickness, planes)))
            for sample in range(0, samples, together)
            for plane in range(0, planes, thickness)
        ]


def _cut(
    builder: PlanBuilder, pipeline: Pipeline, slabs: list[Slab], spent: Collection[Tensor], is_stored: bool
) -> Cut:
    events, y = walk(pipeline, slabs), pipeline.producer.result
    rooms = [*buffer_tensors(events).values(), *([] if is_stored else [room_for(y.owner, slabs)])]
    overlays = (Overlay(x, y.owner, nearest_shift(events, x, is_rising=True)) for x in spent)
    best = max(overlays, key=lambda overlay: overlay.shared_bytes, default=None)
    buffers, shared = sum(room.nbytes for room in rooms), best.shared_bytes if best else 0
    cycles = sum(_cycles(builder, event) for event in events) - pipeline.producer.cycles(builder)
    return Cut(buffers - shared, cycles, slabs, best.earlier if best and shared else None, buffers)


def _cycles(builder: PlanBuilder, event: Computation | Slide) -> float:
    if isinstance(event, Slide):
        return 2 * builder.traffic(event.kept.of(event.buffer.whole))
    producer, (samples, planes) = event.pipeline.producer, event.slab
    return (
        producer.cycles(builder, planes) * len(samples) / producer.result.shape[0]
        + _SLAB_CYCLES * producer.is_convolution
    )


def _sub_grid_cut(builder: PlanBuilder, producer: CpuProducer) -> list[Cut]:
    (x, *_), y, count = producer.sources, producer.result, producer.sub_grids
    if count == 1 or y.base or not has_planes_outermost(y) or y.byte_strides[PLANE_AXIS] % CACHE_LINE:
        return []
    if not _lies_as(x, y) or y.strides[0] < y.shape[PLANE_AXIS] * y.strides[PLANE_AXIS]:
        return []
    slabs = [Slab(range(y.shape[0]), range(first, y.shape[PLANE_AXIS], count)) for first in range(count)]
    if y.shape[0] > 1:  # A sample's first plane would land on the last of the sample before.
        slabs = [slab._replace(samples=range(n, n + 1)) for n in range(y.shape[0]) for slab in slabs]
    aside = room_for(y, slabs)
    cycles = sum(producer.cycles(builder, slab.planes) / y.shape[0] + _SLAB_CYCLES for slab in slabs) - producer.cycles(
        builder
    )
    extra_bytes = aside.nbytes + y.byte_strides[PLANE_AXIS] - y.nbytes
    return [Cut(extra_bytes, cycles + 2 * y.shape[0] * builder.traffic(aside), slabs, x.owner)]


def nearest_shift(events: Sequence[Computation | Slide], earlier: Tensor, is_rising: bool) -> int:
    """Return the shift nearest to the input's own place at which no slab of the result lands on what is still read.

    A rising pipeline may also have any lower shift, and a falling one any higher.
    """
    sign, front, bound = 1 if is_rising else -1, -math.inf, math.inf  # These two count in the pipeline's direction.
    for event in (event for event in events if isinstance(event, Computation)):
        pipeline = event.pipeline
        if event.target is None:
            front = max(front, *(sign * end for end in _span(event.slab.of(pipeline.producer.result))))
        for x, planes in zip(pipeline.producer.sources, event.reads, strict=True):
            if x.owner is earlier:
                bound = min(bound, *(sign * end - front for end in _span(Slab(event.slab.samples, planes).of(x))))
    level = 0 if is_rising else pipeline.producer.result.owner.nbytes - earlier.nbytes  # The last pipeline is the root.
    return sign * int(min(bound, level) // CACHE_LINE) * CACHE_LINE


def _span(x: Tensor) -> tuple[int, int]:
    """Return the start and the stop of a view's bytes within its owner."""
    start = x.offset * x.dtype.itemsize - x.bytes_before
    return start, start + x.nbytes

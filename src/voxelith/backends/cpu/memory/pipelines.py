"""A pipeline is a producer together with the producers that make its sources, slab by slab, just before it reads them.

Such a source exists only as a buffer of a few planes. Where one slab reads planes that the last one read too, the
buffer slides: those planes are copied to its other end. So nothing is computed twice within a pipeline.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from voxelith.backends.cpu.plan_builder import CpuProducer, PendingProducer
from voxelith.backends.cpu.producers import PLANE_AXIS, Slab
from voxelith.plan.tensor import Tensor
from voxelith.shapes.rounding import round_up


@dataclass(frozen=True, eq=False)
class PlaneBuffer:
    """One reader's view of a tensor that is never stored whole, and the pipelines that write it."""

    whole: Tensor
    writers: tuple[Pipeline, ...]

    @cached_property
    def alignment(self) -> int:
        return math.lcm(*(writer.producer.alignment for writer in self.writers))


@dataclass(frozen=True, eq=False)
class Pipeline:
    producer: CpuProducer
    layer: str | None
    buffers: tuple[PlaneBuffer | None, ...]  # for each source, unless it is stored whole

    @staticmethod
    def of(pending: PendingProducer, pipelined: Mapping[Tensor, Sequence[PendingProducer]]) -> Pipeline:
        def buffer(owner: Tensor) -> PlaneBuffer | None:
            return (
                PlaneBuffer(owner, tuple(Pipeline.of(each, pipelined) for each in pipelined[owner]))
                if owner in pipelined
                else None
            )

        return Pipeline(*pending, tuple(buffer(x.owner) for x in pending.producer.sources))

    @cached_property
    def members(self) -> list[Pipeline]:
        """All the pipelines within it, and last itself."""
        return [*(each for w in self.buffers if w for writer in w.writers for each in writer.members), self]

    @cached_property
    def stored_sources(self) -> list[Tensor]:
        return [x for each in self.members for x, w in zip(each.producer.sources, each.buffers, strict=True) if not w]


class Computation(NamedTuple):
    """One slab of one producer of a pipeline. A `target` is the buffer that it writes."""

    pipeline: Pipeline
    slab: Slab
    reads: Sequence[range]
    target: PlaneBuffer | None
    held: Mapping[PlaneBuffer, Slab]  # what each buffer holds meanwhile


class Slide(NamedTuple):
    """Moves the `kept` planes of a buffer that has begun at one plane, and will begin at another."""

    buffer: PlaneBuffer
    kept: Slab
    old_start: int
    new_start: int


def walk(root: Pipeline, slabs: Sequence[Slab]) -> list[Computation | Slide]:
    """Return all that happens, in order, for a pipeline to compute these slabs of its result."""
    held: dict[PlaneBuffer, Slab] = {}

    def compute(pipeline: Pipeline, slab: Slab, target: PlaneBuffer | None) -> Iterator[Computation | Slide]:
        reads = pipeline.producer.reads(slab.planes)
        for buffer, planes in zip(pipeline.buffers, reads, strict=True):
            yield from fill(buffer, Slab(slab.samples, planes)) if buffer else ()
        yield Computation(pipeline, slab, reads, target, dict(held))

    def fill(buffer: PlaneBuffer, wanted: Slab) -> Iterator[Computation | Slide]:
        old = held[buffer].planes if buffer in held and held[buffer].samples == wanted.samples else range(0)
        start, stop, multiple = wanted.planes.start, wanted.planes.stop, buffer.alignment
        # Only what is yet to be computed must be aligned. What is known beyond the wanted planes may be dropped.
        start = start if start in old else start // multiple * multiple
        stop = stop if stop - 1 in old else min(round_up(stop, multiple), buffer.whole.shape[PLANE_AXIS])
        kept = range(max(start, old.start), min(stop, old.stop))
        if kept == range(start, stop):
            return
        if kept and start != old.start:
            yield Slide(buffer, Slab(wanted.samples, kept), old.start, start)
        held[buffer] = Slab(wanted.samples, range(start, stop))
        for missing in filter(
            None, [range(start, kept.start), range(kept.stop, stop)] if kept else [range(start, stop)]
        ):
            for writer in buffer.writers:
                yield from compute(writer, Slab(wanted.samples, missing), buffer)

    return [event for slab in slabs for event in compute(root, slab, None)]


def buffer_tensors(events: Sequence[Computation | Slide]) -> dict[PlaneBuffer, Tensor]:
    """Return a tensor for each buffer, with room for the most that it holds."""
    held = [
        (event.target, event.held[event.target]) for event in events if isinstance(event, Computation) and event.target
    ]
    buffers = dict.fromkeys(buffer for buffer, _ in held)
    return {buffer: room_for(buffer.whole, [slab for own, slab in held if own is buffer]) for buffer in buffers}


def room_for(whole: Tensor, slabs: Sequence[Slab]) -> Tensor:
    """Return a new tensor with the strides of a whole one, which has room for any one of these slabs of it."""
    samples, planes = (max(map(len, ranges)) for ranges in zip(*slabs, strict=True))
    return Tensor((samples, whole.shape[1], planes, *whole.shape[PLANE_AXIS + 1 :]), whole.strides, whole.dtype)


def in_room(room: Tensor, x: Tensor, slab: Slab, start: int) -> Tensor:
    """Return where a slab of x, which is a view of a whole tensor, lies in a room that begins at the plane `start`."""
    shape = len(slab.samples), x.shape[1], len(slab.planes), *x.shape[PLANE_AXIS + 1 :]
    return room.view(shape, room.strides, x.offset + (slab.planes.start - start) * room.strides[PLANE_AXIS])

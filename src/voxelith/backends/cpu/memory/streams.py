"""A stream is a step together with the steps that make its sources, slab by slab, just before it reads them.

Such a source exists only as a window of a few planes. Where one slab reads planes that the last one read too, the
window slides: those planes are copied to its other end. So nothing is computed twice within a stream.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from voxelith.backends.cpu.plan_builder import CpuStep, PendingStep
from voxelith.backends.cpu.steps import PLANE_AXIS, Slab
from voxelith.plan.tensor import Tensor
from voxelith.shapes.rounding import round_up


@dataclass(frozen=True, eq=False)
class Window:
    """One reader's view of a tensor that is never stored whole, and the streams that write it."""

    whole: Tensor
    writers: tuple[Stream, ...]

    @cached_property
    def alignment(self) -> int:
        return math.lcm(*(writer.step.alignment for writer in self.writers))


@dataclass(frozen=True, eq=False)
class Stream:
    step: CpuStep
    layer: str | None
    windows: tuple[Window | None, ...]  # for each source, unless it is stored whole

    @staticmethod
    def of(pending: PendingStep, streamed: Mapping[Tensor, Sequence[PendingStep]]) -> Stream:
        def window(owner: Tensor) -> Window | None:
            return (
                Window(owner, tuple(Stream.of(each, streamed) for each in streamed[owner]))
                if owner in streamed
                else None
            )

        return Stream(*pending, tuple(window(x.owner) for x in pending.step.sources))

    @cached_property
    def members(self) -> list[Stream]:
        """All the streams within it, and last itself."""
        return [*(each for w in self.windows if w for writer in w.writers for each in writer.members), self]

    @cached_property
    def stored_sources(self) -> list[Tensor]:
        return [x for each in self.members for x, w in zip(each.step.sources, each.windows, strict=True) if not w]


class Computation(NamedTuple):
    """One slab of one step of a stream. A `target` is the window that it writes."""

    stream: Stream
    slab: Slab
    reads: Sequence[range]
    target: Window | None
    held: Mapping[Window, Slab]  # what each window holds meanwhile


class Slide(NamedTuple):
    """Moves the `kept` planes of a window that has begun at one plane, and will begin at another."""

    window: Window
    kept: Slab
    old_start: int
    new_start: int


def walk(root: Stream, slabs: Sequence[Slab]) -> list[Computation | Slide]:
    """Return all that happens, in order, for a stream to compute these slabs of its result."""
    held: dict[Window, Slab] = {}

    def compute(stream: Stream, slab: Slab, target: Window | None) -> Iterator[Computation | Slide]:
        reads = stream.step.reads(slab.planes)
        for window, planes in zip(stream.windows, reads, strict=True):
            yield from fill(window, Slab(slab.samples, planes)) if window else ()
        yield Computation(stream, slab, reads, target, dict(held))

    def fill(window: Window, wanted: Slab) -> Iterator[Computation | Slide]:
        old = held[window].planes if window in held and held[window].samples == wanted.samples else range(0)
        start, stop, multiple = wanted.planes.start, wanted.planes.stop, window.alignment
        # Only what is yet to be computed must be aligned. What is known beyond the wanted planes may be dropped.
        start = start if start in old else start // multiple * multiple
        stop = stop if stop - 1 in old else min(round_up(stop, multiple), window.whole.shape[PLANE_AXIS])
        kept = range(max(start, old.start), min(stop, old.stop))
        if kept == range(start, stop):
            return
        if kept and start != old.start:
            yield Slide(window, Slab(wanted.samples, kept), old.start, start)
        held[window] = Slab(wanted.samples, range(start, stop))
        for missing in filter(
            None, [range(start, kept.start), range(kept.stop, stop)] if kept else [range(start, stop)]
        ):
            for writer in window.writers:
                yield from compute(writer, Slab(wanted.samples, missing), window)

    return [event for slab in slabs for event in compute(root, slab, None)]


def window_tensors(events: Sequence[Computation | Slide]) -> dict[Window, Tensor]:
    """Return a tensor for each window, with room for the most that it holds."""
    held = [
        (event.target, event.held[event.target]) for event in events if isinstance(event, Computation) and event.target
    ]
    windows = dict.fromkeys(window for window, _ in held)
    return {window: room_for(window.whole, [slab for own, slab in held if own is window]) for window in windows}


def room_for(whole: Tensor, slabs: Sequence[Slab]) -> Tensor:
    """Return a new tensor with the strides of a whole one, which has room for any one of these slabs of it."""
    samples, planes = (max(map(len, ranges)) for ranges in zip(*slabs, strict=True))
    return Tensor((samples, whole.shape[1], planes, *whole.shape[PLANE_AXIS + 1 :]), whole.strides, whole.dtype)


def in_room(room: Tensor, x: Tensor, slab: Slab, start: int) -> Tensor:
    """Return where a slab of x, which is a view of a whole tensor, lies in a room that begins at the plane `start`."""
    shape = len(slab.samples), x.shape[1], len(slab.planes), *x.shape[PLANE_AXIS + 1 :]
    return room.view(shape, room.strides, x.offset + (slab.planes.start - start) * room.strides[PLANE_AXIS])

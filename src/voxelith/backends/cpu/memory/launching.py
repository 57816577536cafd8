"""Gives a plan's producers their launches, in the slabs and with the overlays that were planned."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.memory.cuts import exact_overlays, nearest_shift
from voxelith.backends.cpu.memory.pipelines import Computation, Pipeline, Slide, buffer_tensors, in_room, room_for, walk
from voxelith.backends.cpu.memory.planning import Run, plan_runs
from voxelith.backends.cpu.memory.storage import add_range_check, in_half_precision
from voxelith.backends.cpu.memory.work import Work
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.producers import PLANE_AXIS, Slab, SlabAdder
from voxelith.plan.allocation import Overlay
from voxelith.plan.tensor import CACHE_LINE, Tensor
from voxelith.shapes.dtypes import STORED_HALF


def add_producers(
    builder: PlanBuilder, arguments: Sequence[Tensor], results: Sequence[Tensor], may_pipeline: bool, is_lean: bool
) -> None:
    """Plan the memory of all that the builder has been given, and turn its producers into launches."""
    work = Work([(entry,) for entry in builder.take_work()], frozenset(x.owner for x in (*arguments, *results)))
    runs = plan_runs(builder, in_half_precision(work) if builder.is_half else work, results, may_pipeline, is_lean)
    courses = _courses([run for run in runs if isinstance(run, Run)])
    for run in runs:
        if not isinstance(run, Run):
            builder.put_back(run)
            continue
        slabs, overlays = courses[run.pipeline]
        with builder.overlaying(overlays):
            _add_run(builder, run, slabs)


class _Course(NamedTuple):
    slabs: Sequence[Slab]  # in the order in which they run
    overlays: Sequence[Overlay]


class _Place(NamedTuple):
    """Where a tensor begins within its cluster, and the ends of the cluster."""

    start: int
    low: int
    high: int


def _courses(runs: Sequence[Run]) -> dict[Pipeline, _Course]:
    """Choose each pipeline's direction, so that each cluster of overlaid tensors stays short.

    A cluster is built from its last tensor, which lies at the top. That leaves the bottom free for a plan's result.
    """
    courses, places, lengths = {}, dict[Tensor, _Place](), _least_lengths(runs)
    for run in reversed(runs):
        pipeline, slabs, x, y = run.pipeline, run.cut.slabs, run.cut.over, run.pipeline.producer.result.owner
        place = places.get(y, _Place(0, min(y.nbytes - lengths[y], 0) // CACHE_LINE * CACHE_LINE, y.nbytes))
        if x is None:
            courses[pipeline] = _Course(slabs, overlays := [] if slabs else exact_overlays(pipeline.producer))
            places |= {overlay.earlier: place for overlay in overlays}
            continue
        falling, rising = (_input_place(run, x, place, is_rising) for is_rising in (False, True))
        is_rising = y in places and rising.high - rising.low < falling.high - falling.low
        places[x] = rising if is_rising else falling
        courses[pipeline] = _Course(slabs if is_rising else slabs[::-1], [Overlay(x, y, place.start - places[x].start)])
    return courses


def _least_lengths(runs: Sequence[Run]) -> dict[Tensor, int]:
    """Return for each result the most bytes that any pipeline needs, in the cluster that leads up to it."""
    lengths: dict[Tensor, int] = {}
    for pipeline, cut, _ in runs:
        y, x = pipeline.producer.result.owner, cut.over
        if x is None:
            earlier = [] if cut.slabs else [overlay.earlier for overlay in exact_overlays(pipeline.producer)]
            lengths[y] = max(y.nbytes, *(lengths.get(each, 0) for each in earlier), 0)
        else:
            lengths[y] = max(lengths.get(x, 0), x.nbytes + y.nbytes + cut.extra_bytes - cut.buffer_bytes)
    return lengths


def _input_place(run: Run, x: Tensor, place: _Place, is_rising: bool) -> _Place:
    """Return the place of the input that a run's result lies over, given the result's."""
    slabs, y = run.cut.slabs, run.pipeline.producer.result.owner
    if run.cut.is_by_sub_grids:
        start = place.start + y.byte_strides[PLANE_AXIS] * (1 if is_rising else -1)
        bottom, top, aside = min(start, place.start), max(start, place.start) + x.nbytes, room_for(y, slabs).nbytes
        return _Place(start, min(bottom, place.low), max(top + aside * (bottom - place.low < aside), place.high))
    # The input goes to the far end of the cluster, which leaves the most room for the next lag.
    start = place.start - nearest_shift(walk(run.pipeline, slabs if is_rising else slabs[::-1]), x, is_rising)
    start = max(start, (place.high - x.nbytes) // CACHE_LINE * CACHE_LINE) if is_rising else min(start, place.low)
    return _Place(start, min(start, place.low), max(start + x.nbytes, place.high))


def _add_run(builder: PlanBuilder, run: Run, slabs: Sequence[Slab]) -> None:
    root, events = run.pipeline, walk(run.pipeline, slabs)
    with ExitStack() as stack:
        adders = {}
        for pipeline in root.members:
            own = [event.slab for event in events if isinstance(event, Computation) and event.pipeline is pipeline]
            adders[pipeline] = stack.enter_context(_launches(builder, pipeline, own))
        if not slabs:
            adders[root](None, root.producer.sources, root.producer.result)
        elif run.cut.is_by_sub_grids:
            _add_sub_grids(builder, root, slabs, adders[root])
        else:
            _add_events(builder, events, adders, None if run.is_stored else room_for(root.producer.result.owner, slabs))


@contextmanager
def _launches(builder: PlanBuilder, pipeline: Pipeline, slabs: Sequence[Slab]) -> Iterator[SlabAdder]:
    """Do as `Producer.launches`, under the producer's name, and with a check of what it stores in 16 bits."""
    peak = builder.new_flag() if pipeline.producer.result.dtype == STORED_HALF else None

    def add(slab: Slab | None, sources: Sequence[Tensor], y: Tensor) -> None:
        with builder.layer(pipeline.layer), builder.recording_peak(peak):
            add_slab(slab, sources, y)

    with builder.layer(pipeline.layer):
        with builder.recording_peak(peak), pipeline.producer.launches(builder, slabs) as add_slab:
            yield add
        if peak:
            add_range_check(builder, peak)


def _add_sub_grids(builder: PlanBuilder, pipeline: Pipeline, slabs: Sequence[Slab], add: SlabAdder) -> None:
    (x,), y, count = pipeline.producer.sources, pipeline.producer.result, pipeline.producer.sub_grids
    room = room_for(y, slabs)
    for first, *others in (slabs[start : start + count] for start in range(0, len(slabs), count)):
        add(first, [first.of(x)], aside := in_room(room, y, first, first.planes.start))
        for slab in others:
            add(slab, [slab.of(x)], slab.of(y))
        add_copy(builder, aside, first.of(y))


def _add_events(
    builder: PlanBuilder,
    events: Sequence[Computation | Slide],
    adders: Mapping[Pipeline, SlabAdder],
    discarded: Tensor | None,
) -> None:
    """Add the launches of a pipeline's walk. If its result is not stored, every slab of that goes to `discarded`."""
    rooms = buffer_tensors(events)
    for event in events:
        if isinstance(event, Slide):
            _add_slide(builder, event, rooms[event.buffer])
            continue
        pipeline, slab, reads, target, held = event
        tensors = zip(
            (*pipeline.producer.sources, pipeline.producer.result),
            (*pipeline.buffers, target),
            (*reads, slab.planes),
            strict=True,
        )
        *sources, y = (
            in_room(rooms[w], x, Slab(slab.samples, planes), held[w].planes.start)
            if w
            else Slab(slab.samples, planes).of(x)
            for x, w, planes in tensors
        )
        if discarded and not target:
            y = in_room(discarded, pipeline.producer.result, slab, slab.planes.start)
        adders[pipeline](slab, sources, y)


def _add_slide(builder: PlanBuilder, slide: Slide, room: Tensor) -> None:
    """Move a buffer's planes, in pieces that are too short to land on themselves."""
    buffer, (samples, planes), old, new = slide
    pieces = [planes[first : first + abs(new - old)] for first in range(0, len(planes), abs(new - old))]
    for piece in pieces if new > old else reversed(pieces):
        add_copy(builder, *(in_room(room, buffer.whole, Slab(samples, piece), start) for start in (old, new)))

"""Gives a plan's steps their launches, in the slabs and with the overlaps that were planned."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.memory.cuts import exact_overlaps, nearest_shift
from voxelith.backends.cpu.memory.planning import Run, plan_runs
from voxelith.backends.cpu.memory.storage import add_range_check, in_half_precision
from voxelith.backends.cpu.memory.streams import Computation, Slide, Stream, in_room, room_for, walk, window_tensors
from voxelith.backends.cpu.memory.work import Work
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.steps import PLANE_AXIS, Slab, SlabAdder
from voxelith.plan.allocation import Overlap
from voxelith.plan.tensor import CACHE_LINE, Tensor
from voxelith.shapes.dtypes import STORED_HALF


def add_steps(
    builder: PlanBuilder, arguments: Sequence[Tensor], results: Sequence[Tensor], may_stream: bool, is_lean: bool
) -> None:
    """Plan the memory of all that the builder has been given, and turn its steps into launches."""
    work = Work([(entry,) for entry in builder.take_work()], frozenset(x.owner for x in (*arguments, *results)))
    runs = plan_runs(builder, in_half_precision(work) if builder.is_half else work, results, may_stream, is_lean)
    courses = _courses([run for run in runs if isinstance(run, Run)])
    for run in runs:
        if not isinstance(run, Run):
            builder.put_back(run)
            continue
        slabs, overlaps = courses[run.stream]
        with builder.overlapping(overlaps):
            _add_run(builder, run, slabs)


class _Course(NamedTuple):
    slabs: Sequence[Slab]  # in the order in which they run
    overlaps: Sequence[Overlap]


class _Place(NamedTuple):
    """Where a tensor begins within its cluster, and the ends of the cluster."""

    start: int
    low: int
    high: int


def _courses(runs: Sequence[Run]) -> dict[Stream, _Course]:
    """Choose each stream's direction, so that each cluster of overlapping tensors stays short.

    A cluster is built from its last tensor, which lies at the top. That leaves the bottom free for a plan's result.
    """
    courses, places, lengths = {}, dict[Tensor, _Place](), _least_lengths(runs)
    for run in reversed(runs):
        stream, slabs, x, y = run.stream, run.cut.slabs, run.cut.over, run.stream.step.result.owner
        place = places.get(y, _Place(0, min(y.nbytes - lengths[y], 0) // CACHE_LINE * CACHE_LINE, y.nbytes))
        if x is None:
            courses[stream] = _Course(slabs, overlaps := [] if slabs else exact_overlaps(stream.step))
            places |= {overlap.earlier: place for overlap in overlaps}
            continue
        falling, rising = (_input_place(run, x, place, is_rising) for is_rising in (False, True))
        is_rising = y in places and rising.high - rising.low < falling.high - falling.low
        places[x] = rising if is_rising else falling
        courses[stream] = _Course(slabs if is_rising else slabs[::-1], [Overlap(x, y, place.start - places[x].start)])
    return courses


def _least_lengths(runs: Sequence[Run]) -> dict[Tensor, int]:
    """Return for each result the most bytes that any stream needs, in the cluster that leads up to it."""
    lengths: dict[Tensor, int] = {}
    for stream, cut, _ in runs:
        y, x = stream.step.result.owner, cut.over
        if x is None:
            earlier = [] if cut.slabs else [overlap.earlier for overlap in exact_overlaps(stream.step)]
            lengths[y] = max(y.nbytes, *(lengths.get(each, 0) for each in earlier), 0)
        else:
            lengths[y] = max(lengths.get(x, 0), x.nbytes + y.nbytes + cut.extra_bytes - cut.window_bytes)
    return lengths


def _input_place(run: Run, x: Tensor, place: _Place, is_rising: bool) -> _Place:
    """Return the place of the input that a run's result lies over, given the result's."""
    slabs, y = run.cut.slabs, run.stream.step.result.owner
    if run.cut.is_by_sub_grids:
        start = place.start + y.byte_strides[PLANE_AXIS] * (1 if is_rising else -1)
        bottom, top, aside = min(start, place.start), max(start, place.start) + x.nbytes, room_for(y, slabs).nbytes
        return _Place(start, min(bottom, place.low), max(top + aside * (bottom - place.low < aside), place.high))
    # The input goes to the far end of the cluster, which leaves the most room for the next lag.
    start = place.start - nearest_shift(walk(run.stream, slabs if is_rising else slabs[::-1]), x, is_rising)
    start = max(start, (place.high - x.nbytes) // CACHE_LINE * CACHE_LINE) if is_rising else min(start, place.low)
    return _Place(start, min(start, place.low), max(start + x.nbytes, place.high))


def _add_run(builder: PlanBuilder, run: Run, slabs: Sequence[Slab]) -> None:
    root, events = run.stream, walk(run.stream, slabs)
    with ExitStack() as stack:
        adders = {}
        for stream in root.members:
            own = [event.slab for event in events if isinstance(event, Computation) and event.stream is stream]
            adders[stream] = stack.enter_context(_launches(builder, stream, own))
        if not slabs:
            adders[root](None, root.step.sources, root.step.result)
        elif run.cut.is_by_sub_grids:
            _add_sub_grids(builder, root, slabs, adders[root])
        else:
            _add_events(builder, events, adders, None if run.is_stored else room_for(root.step.result.owner, slabs))


@contextmanager
def _launches(builder: PlanBuilder, stream: Stream, slabs: Sequence[Slab]) -> Iterator[SlabAdder]:
    """Do as `Step.launches`, under the step's name, and with a check of what it stores in 16 bits."""
    peak = builder.new_flag() if stream.step.result.dtype == STORED_HALF else None

    def add(slab: Slab | None, sources: Sequence[Tensor], y: Tensor) -> None:
        with builder.layer(stream.layer), builder.recording_peak(peak):
            add_slab(slab, sources, y)

    with builder.layer(stream.layer):
        with builder.recording_peak(peak), stream.step.launches(builder, slabs) as add_slab:
            yield add
        if peak:
            add_range_check(builder, peak)


def _add_sub_grids(builder: PlanBuilder, stream: Stream, slabs: Sequence[Slab], add: SlabAdder) -> None:
    (x,), y, count = stream.step.sources, stream.step.result, stream.step.sub_grids
    room = room_for(y, slabs)
    for first, *others in (slabs[start : start + count] for start in range(0, len(slabs), count)):
        add(first, [first.of(x)], aside := in_room(room, y, first, first.planes.start))
        for slab in others:
            add(slab, [slab.of(x)], slab.of(y))
        add_copy(builder, aside, first.of(y))


def _add_events(
    builder: PlanBuilder,
    events: Sequence[Computation | Slide],
    adders: Mapping[Stream, SlabAdder],
    discarded: Tensor | None,
) -> None:
    """Add the launches of a stream's walk. If its result is not stored, every slab of that goes to `discarded`."""
    rooms = window_tensors(events)
    for event in events:
        if isinstance(event, Slide):
            _add_slide(builder, event, rooms[event.window])
            continue
        stream, slab, reads, target, held = event
        tensors = zip(
            (*stream.step.sources, stream.step.result), (*stream.windows, target), (*reads, slab.planes), strict=True
        )
        *sources, y = (
            in_room(rooms[w], x, Slab(slab.samples, planes), held[w].planes.start)
            if w
            else Slab(slab.samples, planes).of(x)
            for x, w, planes in tensors
        )
        if discarded and not target:
            y = in_room(discarded, stream.step.result, slab, slab.planes.start)
        adders[stream](slab, sources, y)


def _add_slide(builder: PlanBuilder, slide: Slide, room: Tensor) -> None:
    """Move a window's planes, in pieces that are too short to land on themselves."""
    window, (samples, planes), old, new = slide
    pieces = [planes[first : first + abs(new - old)] for first in range(0, len(planes), abs(new - old))]
    for piece in pieces if new > old else reversed(pieces):
        add_copy(builder, *(in_room(room, window.whole, Slab(samples, piece), start) for start in (old, new)))

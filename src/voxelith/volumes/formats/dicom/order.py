"""Sorts a stack's frames by position, and those at one position by time.

Scanners record time in many different tags. The most trusted one that tells the frames apart gives their order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from pydicom.valuerep import DA, TM

from voxelith.errors import VolumeError
from voxelith.volumes.formats.dicom.frames import SAME_PLACE, DicomFrame, file_names, files_of
from voxelith.volumes.stored import Reading

Plane = list[DicomFrame]  # the frames at one position
_Key = Callable[[DicomFrame], list[float]]  # It gives no numbers for a frame that lacks its tags.

_TIME_INDICES = ("TemporalPositionIndex", "TemporalPositionIdentifier", "TimeSlotVector", "TimeSliceVector")
_PHASES = (
    "TemporalPositionTimeOffset",
    "NominalPercentageOfCardiacPhase",
    "NominalCardiacTriggerDelayTime",
    "NominalPercentageOfRespiratoryPhase",
    "NominalRespiratoryTriggerDelayTime",
)
_KINDS = ("EchoNumbers", "EchoTime", "EffectiveEchoTime", "EnergyWindowVector", "RRIntervalVector")
_COUNTERS = ("ReferencedSegmentNumber", "ImageIndex", "AcquisitionNumber")
DISTINGUISHING = (*_TIME_INDICES, *_PHASES, "TriggerTime", "FrameReferenceTime", *_KINDS, *_COUNTERS)
_SHORTEST_PHASE = 5  # ms. Trigger times that lie closer are one phase of different heartbeats.
_DAY = 86400  # s
_CLOCKS = {  # the tags that time a frame, with the seconds in the unit of each
    "TemporalPositionTimeOffset": 1,
    "NominalCardiacTriggerDelayTime": 1e-3,
    "TriggerTime": 1e-3,
    "FrameReferenceTime": 1e-3,
}
_UNEVEN = 0.05  # of a time step, by which rounding and the scanner's clock may vary it
_JITTER = 0.02  # of a pixel, by which rounding may move a slice between time points


def sorted_planes(stack: Sequence[DicomFrame], reading: Reading, notes: list[str]) -> list[Plane]:
    """Return the planes along the normal. All have equally many frames, which are in the order of time."""
    if any(frame.position is None for frame in stack):
        return [[frame] for frame in _by_number(stack, reading)]
    planes = planes_of(stack)
    if not are_equally_full(planes):
        raise _unequal_planes(planes, reading)
    if len(planes[0]) == 1:
        return planes
    for plane in planes:
        _check_coincide(plane, planes, reading)
    key = _time_key(planes, reading)
    for kind in _KINDS:
        if 1 < (count := len({frame.tags.number(kind) for frame in planes[0]})) < len(planes[0]):
            notes.append(
                f"has {count} values of {kind} at each of several times, and --frame counts them all together. "
                f"{_series_option(reading, kind, planes[0][0])} keeps one"
            )
            break
    return [sorted(plane, key=key) for plane in planes]


def planes_of(stack: Sequence[DicomFrame]) -> list[Plane]:
    """Group the frames by their position along the normal, in rising order."""
    first = stack[0]
    heights = np.array([frame.position for frame in stack]) @ first.normal
    tolerance = max(SAME_PLACE, _JITTER * min(first.pixel_spacing or [0]) * first.has_distance)
    planes: list[Plane] = []
    start = -np.inf
    for index in np.argsort(heights, kind="stable"):
        if heights[index] - start > tolerance:
            planes.append([])
            start = heights[index]
        planes[-1].append(stack[index])
    return planes


def are_equally_full(planes: Sequence[Plane]) -> bool:
    return len({len(plane) for plane in planes}) == 1


def _by_number(stack: Sequence[DicomFrame], reading: Reading) -> list[DicomFrame]:
    """Order frames that have no positions. Separate files are stacked only if the user gives their spacing."""
    unplaced = file_names(frame for frame in stack if frame.position is None)
    cause = f"has slices that do not say where they lie, so they make no volume: {unplaced}"
    if any(frame.position is not None for frame in stack):
        raise VolumeError(cause)
    if not _tells_apart(instance_order, [list(stack)]):
        raise VolumeError(f"{cause}. They have no InstanceNumber of their own to be ordered by, either")
    if not reading.input_spacing and (len(files_of(stack)) > 1 or len(stack) == 1):
        raise VolumeError(f"{cause}. --input-spacing stacks them by their InstanceNumber")
    normal = stack[0].normal
    ordered = enumerate(sorted(stack, key=instance_order))
    return [replace(frame, position=k * normal, has_distance=False, is_anatomical=False) for k, frame in ordered]


def time_step(plane: Plane) -> float | None:
    """Return the seconds between a plane's frames, if the most trusted tag that times them spaces them evenly."""
    if len(plane) < 2 or any(len({frame.tags.number(kind) for frame in plane}) > 1 for kind in _KINDS):
        return None
    clocks = [(_tag(keyword), [seconds]) for keyword, seconds in _CLOCKS.items()] + [(acquisition_time, [_DAY, 1])]
    for key, seconds in clocks:
        readings = list(map(key, plane))
        if all(len(reading) == len(seconds) for reading in readings):
            steps = np.diff(readings, axis=0) @ seconds
            if steps.min() >= _SHORTEST_PHASE / 1e3:
                return float(steps.mean()) if np.ptp(steps) <= _UNEVEN * steps.mean() else None
    return None


def _tag(keyword: str) -> _Key:
    return lambda frame: frame.tags.numbers(keyword)


def instance_order(frame: DicomFrame) -> list[float]:
    """Return a key that sorts by InstanceNumber, then by the part of a concatenation, and then by frame."""
    tags = frame.tags
    return [
        *map(tags.integer, ("InstanceNumber", "ConcatenationFrameOffsetNumber", "InConcatenationNumber")),
        frame.index,
    ]


def acquisition_time(frame: DicomFrame) -> list[float]:
    """Return the day, which is 0 if it is not known, and the second of that day."""
    tags = frame.tags
    stamp = tags.text("FrameAcquisitionDateTime") or tags.text("AcquisitionDateTime")
    date, time = stamp[:8], stamp[8:].replace("-", "+").partition("+")[0]  # The time zone is the same throughout.
    if not time:
        date, time = tags.text("AcquisitionDate"), tags.text("AcquisitionTime")
    try:
        day, clock = DA(date), TM(time.replace(":", ""))
    except ValueError:
        return []
    if not clock:
        return []
    return [
        day.toordinal() if day else 0,
        3600 * clock.hour + 60 * clock.minute + clock.second + clock.microsecond / 1e6,
    ]


def _tells_apart(key: _Key, planes: Sequence[Plane], least_difference: float = 0) -> bool:
    """Tell whether the key gives each frame of a plane a value of its own, in every plane."""
    for plane in planes:
        values = sorted(map(key, plane))
        if not all(values) or any(a == b or b[0] - a[0] < least_difference for a, b in pairwise(values)):
            return False
    return True


def _may_pass_midnight(plane: Plane) -> bool:
    """Tell whether a plane's times may wrap at midnight. Anonymisers remove dates, or make them all the same."""
    (first_day, first), *_, (last_day, last) = sorted(map(acquisition_time, plane))
    return first_day == last_day and last - first > _DAY / 2


def _time_key(planes: Sequence[Plane], reading: Reading) -> _Key:
    """Return the most trusted key that tells apart the frames at every position."""
    for keyword in _TIME_INDICES:
        if _tells_apart(key := _tag(keyword), planes):
            _check_same_times(planes, keyword, reading)
            return key
    for key in map(_tag, _PHASES):
        if _tells_apart(key, planes):
            return key
    if _tells_apart(key := _tag("TriggerTime"), planes, _SHORTEST_PHASE):
        return key
    for key in map(_tag, ("FrameReferenceTime", *_KINDS)):
        if _tells_apart(key, planes):
            return key
    if _tells_apart(acquisition_time, planes) and not any(map(_may_pass_midnight, planes)):
        return acquisition_time
    for key in (*map(_tag, ("TriggerTime", "DimensionIndexValues", *_COUNTERS)), instance_order, _tag("ContentTime")):
        if _tells_apart(key, planes):
            return key
    plane = next((plane for plane in planes if not _tells_apart(instance_order, [plane])), planes[0])
    raise VolumeError(
        f"has different images at one position, and no tag gives their order in time: {file_names(plane)}. "
        "Put each scan into a folder of its own"
    )


def _check_same_times(planes: Sequence[Plane], keyword: str, reading: Reading) -> None:
    """Raise unless every position has the same time points, or the tag simply numbers all frames consecutively."""
    first, *others = [{frame.tags.number(keyword) for frame in plane} for plane in planes]
    for plane, times in zip(planes[1:], others, strict=True):
        if times != first and not times.isdisjoint(first):
            raise VolumeError(
                f"has positions with different values of {keyword}, so some images are missing: "
                f"{file_names(planes[0])} against {file_names(plane)}{_subset_advice(planes, reading)}"
            )


def _check_coincide(plane: Plane, planes: Sequence[Plane], reading: Reading) -> None:
    shift = np.ptp(np.array([frame.position for frame in plane]), axis=0).max()
    if shift > min(plane[0].pixel_spacing or [1]) / 2:
        raise VolumeError(
            f"has images in one plane that lie {shift:.4g} mm apart, so they are not time points of one slice: "
            f"{file_names(plane)}{_subset_advice(planes, reading)}"
        )


def _unequal_planes(planes: Sequence[Plane], reading: Reading) -> VolumeError:
    counts = Counter(map(len, planes))
    usual = counts.most_common(1)[0][0]
    odd = next(plane for plane in planes if len(plane) != usual)
    return VolumeError(
        f"has from {min(counts)} to {max(counts)} images at a position, so some are missing or extra. Most positions "
        f"have {usual}, but one has {len(odd)}: {file_names(odd)}{_subset_advice(planes, reading)}"
    )


def _subset_advice(planes: Sequence[Plane], reading: Reading) -> str:
    """Return a sentence on how to read a part of the stack that has one frame at each position, if a tag marks one."""
    frames = [frame for plane in planes for frame in plane]
    for keyword in (*DISTINGUISHING, "InstanceNumber"):
        values = Counter(frame.tags.number(keyword) for frame in frames)
        value, count = values.most_common(1)[0]
        if count > 1 and _tells_apart(_tag(keyword), planes):
            example = next(frame for frame in frames if frame.tags.number(keyword) == value)
            return f". {_series_option(reading, keyword, example)} reads only the images with that value"
    return ". No tag tells them apart for --series, so move those that do not belong out of the folder"


def _series_option(reading: Reading, keyword: str, frame: DicomFrame) -> str:
    """Return the --series option that keeps only the frames with this frame's value of a tag."""
    value = np.format_float_positional(frame.tags.numbers(keyword)[0], trim="-")
    return f"--series {reading.series or frame.tags.text('SeriesNumber') or 0}:{keyword}={value}"

"""Drops the images of a stack that were exported twice, by comparing their tags and then their values."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from voxelith.volumes.arrays.scratch import Scratch
from voxelith.volumes.formats.dicom.frames import DicomFrame, file_names
from voxelith.volumes.formats.dicom.order import (
    DISTINGUISHING,
    Plane,
    acquisition_time,
    are_equally_full,
    instance_order,
    planes_of,
)
from voxelith.volumes.formats.dicom.values import ValueMap, read_values


def without_copies(stack: Sequence[DicomFrame], scratch: Scratch, notes: list[str]) -> Sequence[DicomFrame]:
    """Drop each frame that has the position, the time and the values of an earlier one, whatever its UID.

    Blank slices of two time points are equal too, and only their InstanceNumber may differ. So equal frames are kept
    if that is what gives every position the same number of frames.
    """
    planes = planes_of(stack) if all(frame.position is not None for frame in stack) else [list(stack)]
    identities = {
        frame: (k, *acquisition_time(frame), *map(frame.tags.text, (*DISTINGUISHING, "DimensionIndexValues")))
        + (() if frame.position is not None else tuple(instance_order(frame)))
        for k, plane in enumerate(planes)
        if len(plane) > 1
        for frame in plane
    }
    counts = Counter(identities.values())
    suspects = {frame: ValueMap.of(frame, []) for frame, identity in identities.items() if counts[identity] > 1}
    if not suspects:
        return stack
    contents = {
        frame: (identities[frame], hashlib.sha256(values.astype(float).tobytes()).digest())
        for frame, values in read_values(suspects, scratch)
    }

    def distinct(numbered: bool) -> list[Plane]:
        def key(frame: DicomFrame) -> object:
            return (contents[frame], *instance_order(frame) * numbered) if frame in contents else frame

        return [list({key(frame): frame for frame in reversed(plane)}.values()) for plane in planes]

    fewest = distinct(numbered=False)
    if any(len(plane) > 1 for plane in fewest):
        fewest = next(filter(are_equally_full, (distinct(numbered=True), planes)), fewest)
    kept = {frame for plane in fewest for frame in plane}
    if copies := [frame for frame in stack if frame not in kept]:
        notes.append(f"is read without the copies of other images in {file_names(copies)}")
    return [frame for frame in stack if frame in kept]

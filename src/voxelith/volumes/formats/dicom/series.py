"""Groups frames into stacks, which are the candidates for a volume, and chooses one as --series says.

A series is usually one stack. It is several if its frames differ in size, orientation, pixel spacing or image type,
as a localiser does from the scan beside it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import Array
from voxelith.volumes.formats.dicom.folder import FolderContents, quoted
from voxelith.volumes.formats.dicom.frames import DicomFrame, file_names, files_of, frames_of
from voxelith.volumes.formats.dicom.header import DicomFile
from voxelith.volumes.stored import choose_image

_LAYOUT = ("Rows", "Columns", "SamplesPerPixel", "SeriesInstanceUID", "ImageType")
_SAME_STEP = 1e-3  # mm, between the steps from pixel to pixel in two frames
_FILTER = re.compile(r"(.*):([A-Z][A-Za-z]+)=(-?\d+(?:\.\d+)?)")


class Stack(NamedTuple):
    """Frames that belong together, as `choose_image` takes them."""

    names: list[str]
    description: str
    frames: list[DicomFrame]


def choose_stack(found: FolderContents, series: str | int | None, notes: list[str]) -> list[DicomFrame]:
    """Return the frames that `series` names. An ending such as `:EchoNumbers=2` keeps only those with that value."""
    name = None if series is None else str(series)
    stacks, parts = _stacks_and_parts([frame for file in found.images for frame in frames_of(file)])
    condition = _FILTER.fullmatch(name or "")
    if condition and not any(name in stack.names for stack in stacks):
        frames = _frames_named(stacks, parts, condition[1] or None, notes)
        kept = [frame for frame in frames if frame.tags.number(condition[2]) == float(condition[3])]
        if not kept:
            raise VolumeError(f"has no image with {condition[2]} {condition[3]} in that series")
    else:
        kept = _frames_named(stacks, parts, name, notes)
    _check_concatenations(files_of(kept), found, notes)
    return kept


def _frames_named(
    stacks: Sequence[Stack], parts: Sequence[Stack], name: str | None, notes: list[str]
) -> list[DicomFrame]:
    for part in parts:
        if name == part.names[0]:
            return part.frames
    matching = [stack for stack in stacks if name is None or name in stack.names]
    localisers = [stack for stack in matching if all(frame.is_localiser for frame in stack.frames)]
    scans = [stack for stack in matching if stack not in localisers]
    if len(scans) == 1 and localisers and all(name != stack.names[0] for stack in localisers):
        names = file_names(frame for stack in localisers for frame in stack.frames)
        notes.append(f"is read without its localisers, in {names}. --series {localisers[0].names[0]} picks the first")
        return scans[0].frames
    return choose_image(stacks, name, "series")


def _stacks_and_parts(frames: Sequence[DicomFrame]) -> tuple[list[Stack], list[Stack]]:
    """Return the stacks, and the parts, in which each multi-frame file stands alone.

    The parts of series 3 are called 3.1, 3.2 and so on, from the one with most files. A stack that is a part has its
    name. Any other is called 3 if it is the only one, and otherwise 3-1, 3-2 and so on.
    """
    by_number: dict[str, list[DicomFrame]] = defaultdict(list)
    for frame in frames:
        by_number[frame.tags.text("SeriesNumber") or "0"].append(frame)
    stacks, parts = [], []
    for number in sorted(by_number, key=lambda number: number.zfill(12)):
        groups = list(_alike(by_number[number]))
        own_parts = [part for group in groups for part in _split(group, _multi_frame_file)]
        own_parts.sort(key=lambda part: (-len(files_of(part)), part[0].file.path))
        names = {tuple(part): f"{number}.{index}" for index, part in enumerate(own_parts, start=1)}
        if len(own_parts) > 1:
            parts += [_described(list(part), name, number) for part, name in names.items()]
        own_stacks = [stack for group in groups for stack in _split(group, _standalone_key)]
        own_stacks.sort(key=lambda stack: (-len(files_of(stack)), stack[0].file.path))
        for index, stack in enumerate(own_stacks, start=1):
            name = names.get(tuple(stack), f"{number}-{index}") if len(own_stacks) > 1 else number
            stacks.append(_described(stack, name, number))
    return stacks, parts


def _described(frames: list[DicomFrame], name: str, number: str) -> Stack:
    description, identifier = (frames[0].tags.text(keyword) for keyword in ("SeriesDescription", "SeriesInstanceUID"))
    summary = f"{description or 'no description'}, {len(frames)} slice(s), from {frames[0].file.name!r}"
    return Stack([name, number, description, identifier], summary, frames)


def _split(frames: Sequence[DicomFrame], key: Callable[[DicomFrame], object]) -> list[list[DicomFrame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def _alike(frames: Sequence[DicomFrame]) -> Iterator[list[DicomFrame]]:
    """Yield the groups of frames that have one layout, and pixels of one size and direction."""
    for same_layout in _split(frames, _layout_key):
        groups: list[tuple[Array, list[DicomFrame]]] = []
        for frame in same_layout:
            steps = frame.directions * (frame.pixel_spacing or 1)
            group = next((group for first, group in groups if abs(steps - first).max() <= _SAME_STEP), [])
            if not group:
                groups.append((steps, group))
            group.append(frame)
        yield from (group for _, group in groups)


def _layout_key(frame: DicomFrame) -> object:
    return *map(frame.tags.text, _LAYOUT), frame.has_palette


def _multi_frame_file(frame: DicomFrame) -> DicomFile | None:
    return frame.file if frame.file.frame_count > 1 else None


def _standalone_key(frame: DicomFrame) -> object:
    """Return a key that sets apart the volumes that no other file can add to: dose grids and unplaced cine loops."""
    is_whole = "DoseGridScaling" in frame.tags or not (frame.is_anatomical or "ImagePositionVolume" in frame.tags)
    return (frame.tags.text("ConcatenationUID") or _multi_frame_file(frame)) if is_whole else None


def _check_concatenations(chosen: Sequence[DicomFile], found: FolderContents, notes: list[str]) -> None:
    """Check that no part is missing from a concatenation, which is one multi-frame image cut into several files."""
    for identifier, file in {file.tags.text("ConcatenationUID"): file for file in chosen}.items():
        if not identifier:
            continue
        present = [other for other in found.images if other.tags.text("ConcatenationUID") == identifier]
        numbers = {other.tags.integer("InConcatenationNumber") for other in present} - {0}
        total = max([file.tags.integer("InConcatenationTotalNumber"), 2, *numbers])
        if numbers and len(numbers) < total:
            names = quoted(other.name for other in present)
            cause = f"has only {len(numbers)} of the {total} or more parts of a concatenation: {names}"
            if found.is_folder:
                raise VolumeError(f"{cause}. Put all parts into the folder")
            notes.append(f"{cause}. To read all, name their folder")

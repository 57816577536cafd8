"""Reads a DICOM series or a multi-frame file as a volume, going by its tags.

A slice in a file of its own and a frame of a multi-frame file are treated alike, whatever their SOP class:

    folder    finds the files, and names those that are left out
    header    reads a file's header with pydicom, and `tags` takes from it what is needed
    frames    gives each frame its tags and its position
    series    groups the frames into stacks, and chooses one
    copies    drops the frames that were exported twice
    order     sorts a stack by position and time
    grid      finds the stack's affine, and fills gaps
    decoding  gives each frame's stored numbers
    values    turns those into what they mean, with `tables` for lookup tables and palettes
"""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from voxelith.errors import VolumeError, VolumeWarning
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.pieces import copy_pieces, write_box
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats.dicom.copies import without_copies
from voxelith.volumes.formats.dicom.folder import scan_files
from voxelith.volumes.formats.dicom.frames import DicomFrame, file_names, files_of
from voxelith.volumes.formats.dicom.grid import SliceGrid, grid_of, interpolated
from voxelith.volumes.formats.dicom.order import sorted_planes, time_step
from voxelith.volumes.formats.dicom.series import choose_stack
from voxelith.volumes.formats.dicom.values import ValueMap, read_values
from voxelith.volumes.stored import Reading, Stored


def read(path: Path, reading: Reading, room: MemoryOrScratch) -> Stored:
    """Read a folder or a multi-frame file as an array of (column, row, slice, time, colour)."""
    found = scan_files(path)
    notes: list[str] = []  # what the user should know, each as the end of a sentence about the volume
    stack = choose_stack(found, reading.series, notes)
    _check_is_volume(stack, path, notes)
    left_out = found.left_out_of(files_of(stack))
    try:
        planes = sorted_planes(without_copies(stack, room.scratch, notes), reading, notes)
        grid = grid_of([plane[0] for plane in planes], reading, notes)
    except VolumeError as error:
        if not left_out:
            raise
        raise VolumeError(f"{error}. It {left_out}") from error  # Those files may be the missing slices.
    voxels = _read_voxels(planes, grid, room, notes)
    file_notes = [note for file in files_of(stack) for note in file.notes]
    for note in dict.fromkeys(filter(None, [left_out, *notes, *file_notes])):
        warnings.warn(f"The volume {str(path)!r} {note}.", VolumeWarning, stacklevel=2)
    files = files_of(sorted((frame for plane in planes for frame in plane), key=lambda frame: frame.file.path))
    paths, step = [file.path for file in files], time_step(planes[0]) if reading.frame == "all" else None
    return Stored(voxels.transpose(3, 2, 1, 0, 4), "ijk?c", grid.geometry, files=paths, time_step=step)


def _check_is_volume(stack: Sequence[DicomFrame], path: Path, notes: list[str]) -> None:
    for file in files_of(stack):
        if file.fault:
            raise file.error(file.fault)
    if "MOSAIC" in stack[0].tags.texts("ImageType"):
        raise VolumeError(f"is a series of mosaics: {file_names(stack)}. Convert it to NIfTI first, as with dcm2niix")
    if not path.is_dir() and stack[0].file.frame_count == 1:
        if not stack[0].file.frame_tags:
            raise VolumeError("is one slice. Name the folder of its series")
        notes.append("is one slice. If its series has more, name their folder")  # An enhanced file may be all there is.


def _read_voxels(
    planes: Sequence[Sequence[DicomFrame]], grid: SliceGrid, room: MemoryOrScratch, notes: list[str]
) -> Array:
    """Return an array of (time, slice, row, column, colour). One frame at a time is in memory beside it."""
    cells = {frame: (time, k) for k, plane in enumerate(planes) for time, frame in enumerate(plane)}
    maps = {frame: ValueMap.of(frame, notes) for frame in cells}
    dtype = np.result_type(*{value_map.dtype for value_map in maps.values()})
    voxels = None
    for frame, values in read_values(maps, room.scratch):
        if voxels is None:  # Only now, so that a header that declares too much fails before the memory is taken.
            voxels = room.array((len(planes[0]), len(planes), *values.shape), dtype)
        if not np.can_cast(values.dtype, voxels.dtype):  # A compressed frame has more bits than its file declares.
            narrow, voxels = voxels, room.array(voxels.shape, np.result_type(voxels.dtype, values.dtype))
            copy_pieces(narrow, voxels)
        box = (*(range(index, index + 1) for index in cells[frame]), *map(range, values.shape))
        write_box(voxels, box, values[None, None])
    assert voxels is not None
    return voxels if grid.is_even else interpolated(voxels, grid.places, room)

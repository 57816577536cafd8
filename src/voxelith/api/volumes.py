"""Reading and writing volumes."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from voxelith.arguments import AnyPath, as_path, flag, listed
from voxelith.errors import ArgumentError
from voxelith.runtime.budget import Budget
from voxelith.system.files import check_absent
from voxelith.system.locks import locked
from voxelith.volumes.arrays.scratch import MemoryOrScratch, Scratch
from voxelith.volumes.reading import read_case
from voxelith.volumes.stored import Reading
from voxelith.volumes.volume import Volume
from voxelith.volumes.writing import write_file


def read_volume(source: AnyPath | Sequence[AnyPath], **options: Any) -> Volume:
    """Read a file, a Zarr or DICOM folder, or several of these as channels.

    What memory does not hold is read as it is sliced.

    `series`, `frame`, `channel`, `input_axes`, `input_spacing`, `input_orient` and `fill_gaps` settle what a file
    leaves open.
    """
    reading, others = split_reading(options)
    for name in others:
        raise ArgumentError(f"read_volume has no option {name!r}.")
    with Scratch() as scratch:  # Its arrays outlive the block.
        return read_case(as_paths("read_volume", source), reading, MemoryOrScratch(scratch, Budget.now(None).holds))


def write_volume(destination: AnyPath, volume: Any, *, overwrite: bool = False) -> None:
    """Write a `Volume` or an array in the format that the name ends in. The file appears whole or not at all."""
    path = as_path("write_volume", destination)
    if not flag("write_volume", "overwrite", overwrite):
        check_absent(path)
    with locked(path):
        write_file(path, volume if isinstance(volume, Volume) else Volume(volume), overwrite)


def as_paths(where: str, given: object) -> list[Path]:
    return [as_path(where, path) for path in listed(given)]


def split_reading(options: Mapping[str, Any]) -> tuple[Reading, dict[str, Any]]:
    """Return the options for reading, and then all the others."""
    names = {field.name for field in fields(Reading)}
    own = {name: value for name, value in options.items() if name in names}
    return Reading(**own), {name: value for name, value in options.items() if name not in names}

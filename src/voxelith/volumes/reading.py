"""Reads the files of one case into a volume.

The module of each file's format gives the array as it is stored, and `as_volume` picks its axes. Several files must lie
on one grid, and become the channels. For a network with several inputs, those are the channels of each input in turn.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path

from voxelith.errors import ArgumentError, VolumeError, VoxelithError
from voxelith.system.files import is_zarr
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats import COMPANIONS, DICOM, FORMATS, ZARR, Format, extension_of, is_zarr_name
from voxelith.volumes.formats.dicom_signature import begins_like_dicom
from voxelith.volumes.joining import check_inputs, stacked
from voxelith.volumes.stored import Reading, as_volume
from voxelith.volumes.volume import Volume


def read_case(
    paths: Sequence[Path],
    reading: Reading,
    room: MemoryOrScratch,
    channels: int | tuple[int | None, ...] | None = None,
) -> Volume:
    """Read one file, or several as channels.

    `channels` is how many the network takes, if that is known. For a network with several inputs it is a tuple, with a
    count or None for each.
    """
    if not paths:
        raise ArgumentError("A volume needs a file, and none is named.")
    inputs = channels if isinstance(channels, tuple) else (channels,)
    expected = _expected_channels(len(paths), inputs)
    volumes = [_read_one(path, reading, room, count) for path, count in zip(paths, expected, strict=True)]
    names = [repr(str(path)) for path in paths]
    if len(inputs) > 1 and reading.channel != "each":
        check_inputs(names, volumes, inputs)
    return volumes[0] if len(paths) == 1 else stacked(names, volumes)


def _expected_channels(files: int, inputs: Sequence[int | None]) -> Sequence[int | None]:
    """Return how many channels each of so many files should have, with None where that is open."""
    total = None if None in inputs else sum(filter(None, inputs))
    if files == len(inputs):
        return inputs
    return [total] if files == 1 else [1 if files == total else None] * files


def _read_one(path: Path, reading: Reading, room: MemoryOrScratch, channels: int | None) -> Volume:
    module = _format_of(path).load()
    with _naming_file(path):
        stored = module.read(path, reading, room)
        volume = as_volume(stored, reading, channels)
    volume.files = stored.files or [path]
    return volume


def is_dicom(path: Path) -> bool:
    return begins_like_dicom(path) or path.suffix.lower() == ".dcm"


def _format_of(path: Path) -> Format:
    try:
        if path.is_dir():
            is_unfinished = path.suffix == ".partial" and (path / "run.json").is_file()
            return ZARR if is_zarr(path) or is_zarr_name(path) or is_unfinished else DICOM
        if (is_dicom(path), extension := extension_of(path)) == (True, None):
            return DICOM
    except OSError as error:
        raise VolumeError(f"Cannot read the volume {str(path)!r}: {error.strerror}.") from error
    if extension:
        return FORMATS[extension]
    for ending, format_ in COMPANIONS.items():
        if path.name.lower().endswith(ending):
            return format_
    raise VolumeError(
        f"The volume {str(path)!r} is not NIfTI, MGZ, NRRD, MHA, TIFF, Zarr, .npy, HDF5 or DICOM, by its name."
    )


@contextmanager
def _naming_file(path: Path) -> Iterator[None]:
    """Name the file in whatever a reader raises. A reader's own errors are the end of a sentence about the file.

    Only a compressed stream that is cut off or invalid proves damage. Any other exception may as well come from a
    feature that a library lacks, or from a fault of ours.
    """
    subject = f"The volume {str(path)!r}"
    try:
        yield
    except VolumeError as error:
        raise VolumeError(f"{subject} {str(error).rstrip('.')}.") from error
    except VoxelithError:
        raise
    except MemoryError as error:
        raise VolumeError(f"{subject} declares more voxels than memory can hold.") from error
    except (EOFError, zlib.error, BadGzipFile) as error:
        raise VolumeError(f"{subject} is truncated or damaged: {_one_line(error)}.") from error
    except Exception as error:  # Each library has exceptions of its own.
        if isinstance(error, OSError) and error.errno:
            raise VolumeError(f"Cannot read {str(error.filename or path)!r}: {error.strerror}.") from error
        raise VolumeError(f"{subject} could not be read: {_one_line(error)} ({type(error).__name__}).") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")

"""Reads the files of one case into a volume.

The module of each file's format gives the array as it is stored, and `as_volume` picks its axes. Several files must lie
on one grid, and become the channels. For a network with several inputs, those are the channels of each input in turn.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from gzip import BadGzipFile
from itertools import product
from pathlib import Path

import numpy as np

from voxelith.errors import ArgumentError, VolumeError, VoxelithError
from voxelith.system.files import is_zarr
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.arrays.views import Stacked, arranged
from voxelith.volumes.formats import COMPANIONS, DICOM, FORMATS, ZARR, Format, extension_of, is_zarr_name
from voxelith.volumes.formats.dicom_signature import begins_like_dicom
from voxelith.volumes.stored import Reading, as_volume
from voxelith.volumes.volume import Volume, describe, frames_and_channels, in_order_of

_GRID_TOLERANCE = 0.05  # in voxels: how far apart two grids may lie, and still count as one
_STEP_TOLERANCE = 1e-3  # the share by which two time steps may differ, and still count as one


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
    if len(inputs) > 1 and reading.channel != "each":
        _check_inputs(paths, [frames_and_channels(volume.data.shape)[1] for volume in volumes], inputs)
    return volumes[0] if len(paths) == 1 else _stacked(paths, volumes)


def _expected_channels(files: int, inputs: Sequence[int | None]) -> Sequence[int | None]:
    """Return how many channels each of so many files should have, with None where that is open."""
    total = None if None in inputs else sum(filter(None, inputs))
    if files == len(inputs):
        return inputs
    return [total] if files == 1 else [1 if files == total else None] * files


def _check_inputs(paths: Sequence[Path], counts: Sequence[int], inputs: Sequence[int | None]) -> None:
    """Raise unless files with these counts of channels fit a network's inputs."""
    if len(counts) == len(inputs):
        fits = all(wanted in (None, count) for wanted, count in zip(inputs, counts, strict=True))
    else:
        # Only one input of an open count can take the channels that are left over.
        spare = sum(counts) - sum(wanted or 1 for wanted in inputs)
        fits = (len(counts) == 1 or max(counts) == 1) and (spare == 0 or (spare > 0 and inputs.count(None) == 1))
    if not fits:
        takes = " and ".join(str(wanted or "any number of") for wanted in inputs)
        have = ", and ".join(f"{str(path)!r} has {count}" for path, count in zip(paths, counts, strict=True))
        raise VolumeError(
            f"The network takes {len(inputs)} inputs, with {takes} channel(s), but {have}. Name one file for each "
            "input in that order, one file for each channel, or one file with all the channels."
        )


def _stacked(paths: Sequence[Path], volumes: Sequence[Volume]) -> Volume:
    """Join the files' volumes along the channels, on the grid of the first."""
    (first, *later), time_step = volumes, _common_time_step(paths, volumes)
    aligned = [
        first,
        *(_on_grid_of(first, other, paths[0], path) for other, path in zip(later, paths[1:], strict=True)),
    ]
    data = Stacked([channel for volume in aligned for channel in volume.channels])
    names = [name for volume in volumes for name in volume.channel_names or [""] * len(volume.channels)]
    case = Volume(
        arranged(data, [1, 0, 2, 3, 4]) if first.is_series else data,
        first.geometry,
        time_step=time_step,
        channel_names=names if any(names) else None,
    )
    case.files = [file for volume in volumes for file in volume.files]
    return case


def _common_time_step(paths: Sequence[Path], volumes: Sequence[Volume]) -> float | None:
    """Return the time step of the files that state one. Raise unless all have the same time points."""
    counts = [frames_and_channels(volume.data.shape)[0] for volume in volumes]
    steps = [volume.time_step for volume in volumes if volume.time_step]
    if len(set(counts)) > 1 or not all(math.isclose(step, steps[0], rel_tol=_STEP_TOLERANCE) for step in steps):
        have = (
            f"{str(path)!r} has {count}" + (f" that are {volume.time_step:.4g} s apart" if volume.time_step else "")
            for path, count, volume in zip(paths, counts, volumes, strict=True)
        )
        raise VolumeError(f"The files of a case must have the same time points, but {', and '.join(have)}.")
    return steps[0] if steps else None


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


def _on_grid_of(first: Volume, other: Volume, first_path: Path, path: Path) -> Volume:
    """Return `other` with its axes turned to match those of `first`. Raise if the two grids then differ."""
    if first.orientation and other.orientation:
        turned = other.turned(*other.geometry.turn_to(first.orientation))
    else:
        turned = in_order_of(other, first.geometry.axis_names)
    own, wanted = turned.geometry, first.geometry
    corners = np.array([[*corner, 1] for corner in product(*((0, size - 1) for size in first.grid))]).T
    if own.is_anatomical and wanted.is_anatomical:
        distance = abs(np.linalg.solve(wanted.affine, own.affine) @ corners - corners).max()
    else:
        distance = (abs(own.spacing / wanted.spacing - 1) * first.grid).max() * (own.has_spacing and wanted.has_spacing)
    if turned.grid != first.grid or distance > _GRID_TOLERANCE:
        grids = (f"{str(p)!r} has {describe(v.grid, v.geometry)}" for p, v in ((first_path, first), (path, other)))
        apart = f" Their voxels lie up to {distance:.3g} voxels apart." * (turned.grid == first.grid)
        raise VolumeError(f"The files of a case must be on one grid, but {', and '.join(grids)}.{apart}")
    return turned

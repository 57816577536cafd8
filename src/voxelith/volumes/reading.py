"""Reads the files of one case into a volume.

The module of each file's format gives the array as it is stored, and `as_volume` picks its axes. Several files must lie
on one grid, and become the channels.
"""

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
from voxelith.volumes.arrays.views import Stacked
from voxelith.volumes.formats import COMPANIONS, DICOM, FORMATS, ZARR, Format, extension_of, is_zarr_name
from voxelith.volumes.formats.dicom_signature import begins_like_dicom
from voxelith.volumes.stored import Reading, as_volume
from voxelith.volumes.volume import Volume, describe, in_order_of

_GRID_TOLERANCE = 0.05  # in voxels: how far apart two grids may lie, and still count as one


def read_case(paths: Sequence[Path], reading: Reading, room: MemoryOrScratch, channels: int | None = None) -> Volume:
    """Read one file, or several as channels. `channels` is how many the network takes, if that is known."""
    if not paths:
        raise ArgumentError("A volume needs a file, and none is named.")
    if len(paths) == 1:
        return _read_one(paths[0], reading, room, channels)
    first, *later = volumes = [_read_one(path, reading, room, 1 if channels == len(paths) else None) for path in paths]
    aligned = [
        first,
        *(_on_grid_of(first, other, paths[0], path) for other, path in zip(later, paths[1:], strict=True)),
    ]
    case = first.like(Stacked([channel for volume in aligned for channel in volume.channels]))
    case.files = [file for volume in volumes for file in volume.files]
    return case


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
        raise VolumeError(f"The channels of a case must be on one grid, but {', and '.join(grids)}.{apart}")
    return turned

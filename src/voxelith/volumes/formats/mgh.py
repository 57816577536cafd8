"""FreeSurfer's MGH and MGZ files, through nibabel. They lay out their voxels as NIfTI does."""

from pathlib import Path
from typing import Any

import numpy as np
from nibabel.freesurfer.mghformat import MGHHeader, MGHImage, header_dtype
from nibabel.openers import ImageOpener

from voxelith.errors import OutputError, VolumeError
from voxelith.storage.pieces import pieces
from voxelith.storage.scratch import Room
from voxelith.volumes.formats.nifti import read_voxels, write_voxels
from voxelith.volumes.geometry import Geometry
from voxelith.volumes.stored import Reading, Stored
from voxelith.volumes.volume import Volume

_INTEGERS = (np.uint8, np.int16, np.int32)


def read(path: Path, _: Reading, room: Room) -> Stored:
    with ImageOpener(str(path)) as stream:
        start = stream.read(header_dtype.itemsize)
        header: Any = MGHHeader(start.ljust(header_dtype.itemsize, b"\0"), check=False)
        if header["version"] != 1:
            raise VolumeError("is not an MGH or MGZ file")
        voxels = read_voxels(path, stream if path.suffix.lower() == ".mgz" else None, header, room)
    is_placed = np.frombuffer(start, header_dtype)["goodRASFlag"][0] > 0
    return Stored(voxels, "ijk?"[: voxels.ndim], Geometry.of_world(header.get_affine()) if is_placed else Geometry())


def write(path: Path, volume: Volume) -> None:
    shape, dtype = (*volume.grid, *(channels for channels in volume.data.shape[:-3] if channels > 1)), _dtype(volume)
    header: Any = MGHImage(np.broadcast_to(np.zeros((), dtype), shape), volume.geometry.affine).header
    with ImageOpener(str(path), "wb") as stream:
        header.writehdr_to(stream.fobj)
        stream.write(bytes(header.get_data_offset() - stream.tell()))
        write_voxels(stream, header, volume.data)
        header.writeftr_to(stream.fobj)


def _dtype(volume: Volume) -> Any:
    """FreeSurfer has one type of float, and three of whole numbers."""
    if volume.data.dtype.kind not in "bui":
        return np.float32
    if volume.data.dtype in _INTEGERS:
        return volume.data.dtype
    ends = [int(end) for _, piece in pieces(volume.data) for end in (piece.min(), piece.max())]
    for dtype in _INTEGERS:
        if np.iinfo(dtype).min <= min(ends) and max(ends) <= np.iinfo(dtype).max:
            return dtype
    raise OutputError(f"An MGZ file cannot hold whole numbers from {min(ends)} to {max(ends)}.")

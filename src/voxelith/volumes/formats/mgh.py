"""Reads and writes FreeSurfer's MGH and MGZ files through nibabel. They lay out their voxels as NIfTI does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.freesurfer.mghformat import MGHHeader, MGHImage, data_type_codes, header_dtype
from nibabel.openers import ImageOpener

from voxelith.errors import OutputError, VolumeError
from voxelith.shapes.dtypes import DType
from voxelith.volumes.arrays.pieces import pieces
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats import payload
from voxelith.volumes.formats.nifti import open_unpacked, read_voxels, write_voxels
from voxelith.volumes.geometry import Geometry
from voxelith.volumes.stored import Reading, Stored
from voxelith.volumes.volume import Volume

_INTEGERS = (np.uint8, np.int16, np.int32)
_VERSION_BITS = 0xFF  # Newer files keep an intent, such as labels or a warp, in the bits above these.


def read(path: Path, _: Reading, room: MemoryOrScratch) -> Stored:
    with open_unpacked(path) as stream:
        start = stream.read(header_dtype.itemsize)
        header: Any = MGHHeader(start.ljust(header_dtype.itemsize, b"\0"), check=False)
        if header["version"] & _VERSION_BITS != 1:
            raise VolumeError("is not an MGH or MGZ file")
        if (code := int(header["type"])) not in data_type_codes.value_set():
            raise VolumeError(f"has voxels of FreeSurfer's type {code}, which nibabel does not read")
        voxels = read_voxels(path, stream, header, room)
    is_placed = np.frombuffer(start, header_dtype)["goodRASFlag"][0] > 0
    return Stored(voxels, "ijk?"[: voxels.ndim], Geometry.of_world(header.get_affine()) if is_placed else Geometry())


def writing_bytes(shape: Sequence[int], dtype: DType) -> int:
    return payload.streaming_bytes(shape, dtype)


def write(path: Path, volume: Volume) -> None:
    shape, dtype = (*volume.grid, *(channels for channels in volume.data.shape[:-3] if channels > 1)), _dtype(volume)
    header: Any = MGHImage(np.broadcast_to(np.zeros((), dtype), shape), volume.geometry.affine).header
    with ImageOpener(str(path), "wb") as stream:
        header.writehdr_to(stream.fobj)
        stream.write(bytes(header.get_data_offset() - stream.tell()))
        write_voxels(stream, header, volume.data)
        header.writeftr_to(stream.fobj)


def _dtype(volume: Volume) -> Any:
    """Return the dtype to write. FreeSurfer has one type of float, and three of integers."""
    if volume.data.dtype.kind not in "bui":
        return np.float32
    if volume.data.dtype in _INTEGERS:
        return volume.data.dtype
    ends = [int(end) for _, piece in pieces(volume.data) for end in (piece.min(), piece.max())]
    for dtype in _INTEGERS:
        if np.iinfo(dtype).min <= min(ends) and max(ends) <= np.iinfo(dtype).max:
            return dtype
    raise OutputError(f"An MGZ file cannot hold whole numbers from {min(ends)} to {max(ends)}.")

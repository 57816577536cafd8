"""Reads and writes FreeSurfer's MGH and MGZ files through nibabel. They lay out their voxels as NIfTI does."""

import math
from collections.abc import Sequence
from io import BufferedIOBase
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
from voxelith.volumes.time_steps import in_seconds
from voxelith.volumes.volume import Volume

_INTEGERS = (np.uint8, np.int16, np.int32)
_TIME_DTYPE = np.dtype(">f4")
_VERSION_BITS = 0xFF  # Newer files keep an intent, such as labels or a warp, in the bits above these.


def read(path: Path, reading: Reading, room: MemoryOrScratch) -> Stored:
    with open_unpacked(path) as stream:
        start = stream.read(header_dtype.itemsize)
        header: Any = MGHHeader(start.ljust(header_dtype.itemsize, b"\0"), check=False)
        if header["version"] & _VERSION_BITS != 1:
            raise VolumeError("is not an MGH or MGZ file")
        if (code := int(header["type"])) not in data_type_codes.value_set():
            raise VolumeError(f"has voxels of FreeSurfer's type {code}, which nibabel does not read")
        voxels = read_voxels(path, stream, header, room)
        time_step = _repetition_time(stream, header) if reading.frame == "all" and voxels.ndim > 3 else None
    is_placed = np.frombuffer(start, header_dtype)["goodRASFlag"][0] > 0
    geometry = Geometry.of_world(header.get_affine()) if is_placed else Geometry()
    return Stored(voxels, "ijk?"[: voxels.ndim], geometry, time_step=time_step)


def _repetition_time(stream: BufferedIOBase, header: Any) -> float | None:
    """Return the seconds between frames. They follow the voxels, in milliseconds, unless the file ends there."""
    stream.seek(header.get_footer_offset())
    field = stream.read(_TIME_DTYPE.itemsize).ljust(_TIME_DTYPE.itemsize, b"\0")
    return in_seconds(str(np.frombuffer(field, _TIME_DTYPE)[0]), "ms")


def writing_bytes(shape: Sequence[int], dtype: DType) -> int:
    return payload.streaming_bytes(shape, dtype)


def write(path: Path, volume: Volume) -> None:
    count = math.prod(volume.data.shape[:-3])  # of frames or of channels, which share the fourth axis
    shape, dtype = (*volume.grid, *[count] * (count > 1)), _dtype(volume)
    header: Any = MGHImage(np.broadcast_to(np.zeros((), dtype), shape), volume.geometry.affine).header
    header["tr"] = 1e3 * (volume.time_step or 0)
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

"""Reads and writes NumPy's .npy files, which have no geometry."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import DType
from voxelith.volumes.arrays.pieces import in_order
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats import payload, widened
from voxelith.volumes.stored import Reading, Stored, check_grid
from voxelith.volumes.volume import Volume


def read(path: Path, _: Reading, room: MemoryOrScratch) -> Stored:
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise VolumeError("is not a NumPy file")
        is_first_version = file.read(2) == bytes([1, 0])
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        try:
            shape, is_fortran, dtype = read_header(file)
        except ValueError as error:
            raise VolumeError(f"has a header that NumPy refuses: {str(error).splitlines()[0]}") from error
        check_grid(shape, dtype)
        voxels = payload.plain_voxels(path, file.tell(), shape[::-1] if is_fortran else shape, dtype, room)
    return Stored(voxels.T if is_fortran else voxels)


def writing_bytes(shape: Sequence[int], dtype: DType) -> int:
    return payload.streaming_bytes(shape, dtype)


def write(path: Path, volume: Volume) -> None:
    data = volume.data
    dtype = widened(data.dtype) if data.dtype.kind == "V" else data.dtype
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": data.shape})
        for piece in in_order(data, range(len(data.shape))):
            file.write(piece.astype(dtype, copy=False).tobytes())

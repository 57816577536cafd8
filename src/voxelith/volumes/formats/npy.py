"""NumPy's own files. They have no geometry."""

from pathlib import Path

import numpy as np

from voxelith.errors import VolumeError
from voxelith.storage.pieces import in_order
from voxelith.storage.scratch import Room
from voxelith.volumes.formats import widened
from voxelith.volumes.stored import Reading, Stored
from voxelith.volumes.volume import Volume


def read(path: Path, _: Reading, room: Room) -> Stored:
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise VolumeError("is not a NumPy file")
    mapped = np.lib.format.open_memmap(path, "r")
    return Stored(np.array(mapped) if room.holds(mapped.nbytes) else mapped)


def write(path: Path, volume: Volume) -> None:
    data = volume.data
    dtype = widened(data.dtype) if data.dtype.kind == "V" else data.dtype
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": data.shape})
        for piece in in_order(data, range(len(data.shape))):
            file.write(piece.astype(dtype, copy=False).tobytes())

"""Voxels that follow a header, plain or deflated. No more memory is taken than the file has voxels for."""

import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from voxelith.errors import VolumeError
from voxelith.ir import Array
from voxelith.shapes.dtypes import DType
from voxelith.storage.scratch import Room

_PIECE_BYTES = 4 << 20


def check_held(declared: int, held: int) -> None:
    if held < declared:
        raise VolumeError(
            f"is truncated or damaged: its header declares {declared:,} bytes of voxels, and it holds {max(held, 0):,}"
        )


def check_streamed(declared: int, pieces: Iterator[bytes]) -> None:
    check_held(declared, sum(map(len, pieces)))


def plain_voxels(path: Path, offset: int, shape: Sequence[int], dtype: DType, room: Room) -> Array:
    """In C order. They are mapped if memory does not hold them."""
    check_held(size := math.prod(shape) * dtype.itemsize, path.stat().st_size - offset)
    if room.holds(size):
        return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)
    return np.memmap(path, dtype, "r", offset, tuple(shape))


def streamed_voxels(pieces: Iterator[bytes], shape: Sequence[int], dtype: DType, room: Room) -> Array:
    """If memory does not hold them, they are mapped from a scratch file."""
    if not room.holds(size := math.prod(shape) * dtype.itemsize):
        return np.memmap(room.scratch.write(_exactly(size, pieces)), dtype, "r", shape=tuple(shape))
    voxels, start = np.empty(size, np.uint8), 0  # Its pages are taken only as they are filled.
    for piece in _exactly(size, pieces):
        voxels[start : (start := start + len(piece))] = np.frombuffer(piece, np.uint8)
    return voxels.view(dtype).reshape(shape)


def _exactly(size: int, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """It reads on to the end, since only that verifies a checksum."""
    held = 0
    for piece in pieces:
        yield piece[: max(size - held, 0)]
        held += len(piece)
    check_held(size, held)


def rest_of(stream: Any) -> Iterator[bytes]:
    return iter(lambda: stream.read(_PIECE_BYTES), b"")


def inflated(file: IO[bytes]) -> Iterator[bytes]:
    """From here on, in zlib's or gzip's wrapping."""
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
    while not unpacker.eof:
        packed = unpacker.unconsumed_tail or file.read(_PIECE_BYTES)
        if not (piece := unpacker.decompress(packed, _PIECE_BYTES)) and not packed:
            raise EOFError("the compressed voxels end too soon")
        yield piece

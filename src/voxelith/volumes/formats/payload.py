"""Voxels that follow a header, plain or compressed. No more memory is taken than the file has voxels for."""

import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.pieces import PIECE_ELEMENTS
from voxelith.volumes.arrays.scratch import MemoryOrScratch

_PIECE_BYTES, _PACKED_BYTES = 4 << 20, 1 << 17
READING_BYTES = 2 * _PIECE_BYTES  # what reading a stream takes: a piece, and the one before it
GZIP_MAGIC = b"\x1f\x8b"


def damaged(evidence: object) -> VolumeError:
    """Return the error for a file that provably breaks its format's rules."""
    return VolumeError(f"is truncated or damaged: {evidence}")


def check_held(declared: int, held: int, holder: str = "it") -> None:
    if held < declared:
        raise damaged(f"its header declares {declared:,} bytes of voxels, and {holder} holds {max(held, 0):,}")


def check_streamed(declared: int, pieces: Iterator[bytes]) -> None:
    check_held(declared, sum(map(len, pieces)))


def plain_voxels(path: Path, offset: int, shape: Sequence[int], dtype: DType, room: MemoryOrScratch) -> Array:
    """Return a file's uncompressed voxels in C order. They are mapped if memory does not hold them."""
    check_held(size := math.prod(shape) * dtype.itemsize, path.stat().st_size - offset, repr(path.name))
    if room.holds(size):
        return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)
    return np.memmap(path, dtype, "r", offset, tuple(shape))


def streamed_voxels(pieces: Iterator[bytes], shape: Sequence[int], dtype: DType, room: MemoryOrScratch) -> Array:
    """Gather a stream of voxels in memory or, if that does not hold them, in a mapped scratch file."""
    if not room.holds(size := math.prod(shape) * dtype.itemsize):
        return room.scratch.gathered(exactly(size, pieces), shape, dtype)
    voxels, start = np.empty(size, np.uint8), 0  # Its pages are taken only as they are filled.
    for piece in exactly(size, pieces):
        voxels[start : (start := start + len(piece))] = np.frombuffer(piece, np.uint8)
    return voxels.view(dtype).reshape(shape)


def streaming_bytes(shape: Sequence[int], dtype: DType) -> int:
    """Return what writing voxels in pieces takes: each is converted, put in the file's order and compressed."""
    return 3 * min(math.prod(shape), PIECE_ELEMENTS) * max(dtype.itemsize, 4)


def exactly(size: int, pieces: Iterator[bytes], skipped: int = 0, holder: str = "it") -> Iterator[bytes]:
    """Yield `size` bytes after the `skipped` ones. This reads on to the end, since only that verifies a checksum."""
    held = -skipped
    for piece in pieces:
        yield piece[max(-held, 0) : max(size - held, 0)]
        held += len(piece)
    check_held(size, held, holder)


def rest_of(stream: Any) -> Iterator[bytes]:
    return iter(lambda: stream.read(_PIECE_BYTES), b"")


def inflated(file: IO[bytes]) -> Iterator[bytes]:
    """Decompress a zlib stream, or any number of gzip members, from the file's position.

    Unlike the gzip module, this ignores whatever follows the last member, as ITK does.
    """
    packed = b""
    while True:
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
        while not unpacker.eof:
            packed = packed or file.read(_PACKED_BYTES)
            if not (piece := unpacker.decompress(packed, _PIECE_BYTES)) and not packed:
                raise EOFError("the compressed voxels end too soon")
            packed = unpacker.unconsumed_tail
            yield piece
        packed = unpacker.unused_data + file.read(len(GZIP_MAGIC))
        if not packed.startswith(GZIP_MAGIC):
            return

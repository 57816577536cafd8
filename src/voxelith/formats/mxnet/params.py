"""The parser for MXNet's .params files, which hold a list of arrays and then their names.

The format is little-endian, with no padding. Every count is checked against the bytes that are left.
"""

import math
import struct
from typing import Any

import numpy as np

from voxelith.errors import ModelError
from voxelith.shapes.dtypes import Array, parse_dtype
from voxelith.shapes.limits import MOST_AXES

DTYPES = dict(enumerate(["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]))
DTYPES |= {8: "int16", 9: "uint16", 10: "uint32", 11: "uint64", 12: "bfloat16"}

_LIST_MAGIC = 0x112
# An array begins with the magic number of its version, or in the oldest files with its rank.
# Version 1 has no storage field, and from version 3 on rank 0 is a scalar.
_VERSIONS = {0xF993FAC8: 1, 0xF993FAC9: 2, 0xF993FACA: 3}


def parse_params(data: bytes) -> dict[str, Array]:
    """Return the arrays by name, without the prefix 'arg:' or 'aux:'. Uninitialised arrays are left out."""
    stream = _ByteReader(data)
    if len(data) < 24 or stream.numbers("QQ")[0] != _LIST_MAGIC:
        raise ModelError("it is not an MXNet .params file.")
    arrays = [_read_array(stream) for _ in range(stream.count())]
    names = [bytes(stream.take(stream.count())).decode() for _ in range(stream.count())]
    if len(names) != len(arrays):
        raise ModelError(f"it has {len(arrays)} arrays and {len(names)} names.")
    if stream.left:
        raise ModelError(f"it has {stream.left} bytes after its last name.")
    named = dict(zip((name[4:] if name[:4] in ("arg:", "aux:") else name for name in names), arrays, strict=True))
    if len(named) < len(names):
        raise ModelError("it has two arrays of one name.")
    return {name: array for name, array in named.items() if array is not None}


class _ByteReader:
    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    @property
    def left(self) -> int:
        return len(self._rest)

    def take(self, size: int) -> memoryview:
        if size > self.left:
            raise ModelError(f"it is truncated or damaged: {size} bytes should follow where {self.left} are left.")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def count(self) -> int:
        return int(self.numbers("Q")[0])


def _read_array(stream: _ByteReader) -> Array | None:
    """Read the next array, or return None if it was saved uninitialised."""
    (first,) = stream.numbers("I")
    version = _VERSIONS.get(first, 0)
    if version >= 2 and stream.numbers("i") != (0,):
        raise ModelError("it has a sparse array, which Voxelith lacks.")
    rank = stream.numbers("i")[0] if version else first
    if rank == (-1 if version == 3 else 0):
        return None
    if not 0 <= rank <= MOST_AXES:
        raise ModelError(f"it is damaged: an array has {rank} axes.")
    shape = stream.numbers(f"{rank}{'q' if version else 'I'}")
    if version == 3 and -1 in shape:
        return None
    *_, code = stream.numbers("3i")  # The dtype's code follows the device, which is ignored.
    if code not in DTYPES or min(shape, default=0) < 0:
        raise ModelError(f"it is damaged: an array has the shape {shape} and the dtype code {code}.")
    dtype = parse_dtype("an array", DTYPES[code])
    array = np.frombuffer(stream.take(math.prod(shape) * dtype.itemsize), np.uint8 if code == 7 else dtype)
    return array.reshape(shape).astype(dtype)

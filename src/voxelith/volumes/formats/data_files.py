"""Reads the voxels of an NRRD or MetaImage file, which follow its text header or lie in other files.

Each of the five encodings is decoded in pieces, so a volume that memory does not hold can be read too.
"""

import bz2
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Literal

import numpy as np

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats import payload

Encoding = Literal["raw", "text", "hex", "deflate", "bzip2"]

_LONGEST_LINE = 1 << 20
_TEXT_BYTES = 1 << 18  # how much text is parsed at once. As Python objects it takes up to twenty times as much.


@dataclass(frozen=True)
class DataFiles:
    """Files that each hold an equal share of the voxels, from byte `start` on.

    In each, `skipped_lines` come first and then `skipped_bytes`, which in a compressed file are decompressed ones.
    If `skipped_bytes` is negative, the voxels are the file's last bytes.
    """

    paths: Sequence[Path]
    encoding: Encoding
    start: int = 0
    skipped_lines: int = 0
    skipped_bytes: int = 0

    def read(self, shape: Sequence[int], dtype: DType, room: MemoryOrScratch) -> Array:
        """Return the voxels in C order. They are mapped if memory does not hold them."""
        size = math.prod(shape) * dtype.itemsize
        if self.encoding != "raw" or len(self.paths) > 1:
            return payload.streamed_voxels(self.pieces(size, dtype), shape, dtype, room)
        with self.paths[0].open("rb") as file:
            return payload.plain_voxels(self.paths[0], self._seek(file, size), shape, dtype, room)

    def pieces(self, size: int, dtype: DType) -> Iterator[bytes]:
        """Yield the `size` bytes of all the voxels, decoded."""
        share = size // len(self.paths)
        for path in self.paths:
            with path.open("rb") as file:
                skipped = self.skipped_bytes if self._is_compressed else 0
                if skipped < 0:  # Only decompressing tells where the end is.
                    skipped = max(sum(map(len, self._decoded(file, share, dtype))) - share, 0)
                yield from payload.exactly(share, self._decoded(file, share, dtype), skipped, repr(path.name))

    @property
    def _is_compressed(self) -> bool:
        return self.encoding in ("deflate", "bzip2")

    def _seek(self, file: IO[bytes], size: int) -> int:
        """Go to the first encoded byte, and return its offset."""
        end = file.seek(0, 2)
        file.seek(self.start)
        for _ in islice(file, self.skipped_lines):
            pass
        if self._is_compressed:
            return file.tell()
        if self.skipped_bytes >= 0:
            return file.seek(self.skipped_bytes, 1)
        if self.encoding != "raw":
            raise VolumeError(f"counts its voxels from the end of the file, which {self.encoding} does not allow")
        return file.seek(max(end - size, file.tell()))

    def _decoded(self, file: IO[bytes], size: int, dtype: DType) -> Iterator[bytes]:
        self._seek(file, size)
        match self.encoding:
            case "raw":
                return payload.rest_of(file)
            case "text":
                return _from_text(file, size // dtype.itemsize, dtype)
            case "hex":
                return _from_hex(file, size)
            case "deflate":
                return payload.inflated(file)
            case "bzip2":
                return _from_bzip2(file)


def header_lines(path: Path) -> Iterator[tuple[str, int]]:
    """Yield each line of a file, stripped, with the offset at which it ends."""
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            yield line.decode("utf-8-sig", "surrogateescape").strip(), file.tell()


def find_data_files(header: Path, names: Iterable[str], count: int) -> list[Path]:
    """Return the `count` files that a header names, which are relative to its folder."""
    paths = []
    for name in names:
        paths.append(header.parent / name)
        if not paths[-1].is_file():
            raise VolumeError(f"keeps voxels in {str(paths[-1])!r}, and there is no such file")
    if len(paths) != count:
        raise VolumeError(f"names {len(paths)} data file(s), and its sizes call for {count}")
    return paths


def numbered_names(pattern: str, first: int, last: int, step: int) -> Iterator[str]:
    """Yield the names that a printf pattern gives the numbers from `first` to `last`, both included."""
    return (pattern % number for number in range(first, last + (1 if step > 0 else -1), step))


def _from_text(file: IO[bytes], count: int, dtype: DType) -> Iterator[bytes]:
    unfinished = b""
    while count and (text := unfinished + (more := file.read(_TEXT_BYTES))):
        words = text.replace(b",", b" ").split()
        unfinished = words.pop() if more and words and text.endswith(words[-1]) else b""
        yield _numbers(words[:count], dtype).tobytes()
        count -= min(len(words), count)


def _numbers(words: list[bytes], dtype: DType) -> Array:
    """Parse words as numbers of this dtype.

    Integers may be written as 1.0 or 1e+06 too. Plain digits are parsed by `int`, since a float would lose some.
    """
    try:
        parsed = [int(word) if dtype.kind != "f" and word.lstrip(b"+-").isdigit() else float(word) for word in words]
        with np.errstate(over="ignore"):
            values = np.array(parsed, dtype)
        if dtype.kind != "f" and values.tolist() != parsed:
            raise ValueError("some are fractions")
    except (ValueError, OverflowError) as error:
        raise payload.damaged(f"not all its text is numbers of the type {dtype.name}: {error}") from error
    return values


def _from_hex(file: IO[bytes], size: int) -> Iterator[bytes]:
    digits = b""
    while size and (text := file.read(_TEXT_BYTES)):
        digits += b"".join(text.split())
        count = min(len(digits) // 2, size)
        try:
            yield bytes.fromhex(digits[: 2 * count].decode())
        except ValueError as error:
            raise payload.damaged("not all its voxels are hexadecimal digits") from error
        digits, size = digits[2 * count :], size - count


def _from_bzip2(file: IO[bytes]) -> Iterator[bytes]:
    try:
        yield from payload.rest_of(bz2.BZ2File(file))
    except OSError as error:
        if error.errno:  # The system's errors have a number, and the decompressor's have none.
            raise
        raise payload.damaged(f"bzip2 cannot decompress it ({error})") from error

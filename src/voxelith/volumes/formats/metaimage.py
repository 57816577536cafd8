"""Parses a MetaImage header for what ITK does not tell: where the voxels are, and how they are encoded."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from voxelith.errors import VolumeError
from voxelith.volumes.formats.data_files import DataFiles, Encoding, find_data_files, header_lines, numbered_names

_LIST = re.compile(r"LIST(?:\s+(\d+)D?)?", re.IGNORECASE)  # with the number of axes in each file
_NUMBERED = re.compile(r"(.*%\d*[di].*?)((?:\s+-?\d+){0,3})")  # a pattern, then the first number, the last and the step


@dataclass(frozen=True)
class MetaImageHeader:
    """The `fields` of a header of `length` bytes. `listed` has the names of any data files that follow them."""

    path: Path
    fields: Mapping[str, str]
    length: int
    listed: Sequence[str]

    @property
    def byte_order(self) -> str:
        return ">" if self._flag("BinaryDataByteOrderMSB", self._flag("ElementByteOrderMSB", False)) else "<"

    @property
    def has_intensity_function(self) -> bool:
        slope = float(self.fields.get("ElementToIntensityFunctionSlope", 1))
        return (slope, float(self.fields.get("ElementToIntensityFunctionOffset", 0))) != (1, 0)

    def data_files(self, sizes: Sequence[int]) -> DataFiles:
        """Find the voxels of an image with these sizes, the fastest axis first."""
        encoding: Encoding = "raw" if self._flag("BinaryData", True) else "text"
        encoding = "deflate" if self._flag("CompressedData", False) else encoding
        name, skipped = self.fields["ElementDataFile"], int(self.fields.get("HeaderSize", 0))
        if name.upper() == "LOCAL":
            paths, start = [self.path], self.length
        elif not (self.path.parent / name).exists() and (packed := self.path.parent / f"{name}.gz").is_file():
            paths, start, encoding = [packed], 0, "deflate"  # ITK finds a data file that was compressed later.
        else:
            paths, start = find_data_files(self.path, *self._names(name, sizes)), 0
        return DataFiles(paths, encoding, skipped if skipped > 0 else start, skipped_bytes=min(skipped, 0))

    def _names(self, field: str, sizes: Sequence[int]) -> tuple[Iterable[str], int]:
        """Return the data files' names, and how many there must be. Like ITK, this ignores any further ones."""
        if listing := _LIST.fullmatch(field):
            rank = int(listing[1] or 0)
            count = math.prod(sizes[rank if 0 < rank <= len(sizes) else -1 :])
            return self.listed[:count], count
        if numbered := _NUMBERED.fullmatch(field):
            given = list(map(int, numbered[2].split())) or [1]
            first, last, step = [*given, *(given[0] + sizes[-1] - 1, 1)[len(given) - 1 :]]
            return islice(numbered_names(numbered[1], first, last, step), sizes[-1]), sizes[-1]
        return [field], 1

    def _flag(self, name: str, default: bool) -> bool:
        return self.fields[name][:1] in ("T", "t", "1") if name in self.fields else default


def read_header(path: Path) -> MetaImageHeader:
    fields, lines = {}, header_lines(path)
    for line, end in lines:
        if not line:
            continue
        if not (field := re.fullmatch(r"(.*?)\s*[=:]\s*(.*)", line)):
            break
        fields[field[1]] = field[2]
        if field[1] == "ElementDataFile":
            return MetaImageHeader(
                path, fields, end, [name for name, _ in lines if name] if _LIST.fullmatch(field[2]) else []
            )
    raise VolumeError("is not a MetaImage file, or its header is cut off before ElementDataFile")

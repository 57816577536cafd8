"""Reads NRRD files, as teem.sourceforge.net/nrrd/format.html defines them.

ITK is not asked about the header: it refuses an axis of time beside a 3-D space, knows no units, and makes up what a
file leaves out. Voxels are indexed as ITK indexes them, (i, j, k) with any other axes after those.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats import payload
from voxelith.volumes.formats.data_files import DataFiles, Encoding, find_data_files, header_lines, numbered_names
from voxelith.volumes.geometry import Geometry, millimetres
from voxelith.volumes.stored import Stored, check_grid
from voxelith.volumes.time_steps import in_seconds

TIME_UNIT_KEY = "TimeUnits"  # ITK writes no units, so a series gets a key for its unit of time.
_ENCODINGS: dict[str, Encoding] = {
    **{"raw": "raw", "txt": "text", "text": "text", "ascii": "text", "hex": "hex"},
    **{"gz": "deflate", "gzip": "deflate", "bz2": "bzip2", "bzip2": "bzip2"},
}
_TYPES = {
    name: np.dtype(code)
    for code, names in {
        "i1": "signed char, int8",
        "u1": "uchar, unsigned char, uint8",
        "i2": "short, short int, signed short, signed short int, int16",
        "u2": "ushort, unsigned short, unsigned short int, uint16",
        "i4": "int, signed int, int32",
        "u4": "uint, unsigned int, uint32",
        "i8": "longlong, long long, long long int, signed long long, signed long long int, int64",
        "u8": "ulonglong, unsigned long long, unsigned long long int, uint64",
        "f4": "float",
        "f8": "double",
    }.items()
    for name in names.split(", ")
}
_SPATIAL_KINDS = ("domain", "space", "none", "???")
_ANATOMICAL_SPACE = re.compile(r"(r|l)(?:ight|eft)?[-_ ]?(a|p)(?:nterior|osterior)?[-_ ]?s")
_QUOTED, _COORDINATE = r'"(.*?)"', r"[^(),\s]+"
_LIST = re.compile(r"LIST(?:\s+(\d+))?")  # with the number of axes in each file
_NUMBERED = re.compile(r"(.*%\d*d\S*)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(?:\s+(\d+))?")  # first, last, step, and axes


@dataclass(frozen=True)
class NrrdHeader:
    """A header's `fields`, named in lower case without spaces. `listed` has the names of any data files after them."""

    path: Path
    fields: Mapping[str, str]
    length: int  # in bytes
    listed: Sequence[str]
    time_unit: str | None

    @property
    def sizes(self) -> list[int]:
        """The length of each axis, the fastest first."""
        sizes = list(map(int, self._required("sizes").split()))
        if len(sizes) != int(self._required("dimension")):
            raise payload.damaged(f"its dimension is {self.fields['dimension']}, and it has {len(sizes)} sizes")
        return sizes

    @property
    def encoding(self) -> Encoding:
        if (name := self._required("encoding").lower()) not in _ENCODINGS:
            raise VolumeError(f"has the encoding {name!r}. Save it as raw, text, hex, gzip or bzip2")
        return _ENCODINGS[name]

    @property
    def dtype(self) -> DType:
        if (dtype := _TYPES.get(self._required("type").lower().removesuffix("_t"))) is None:
            raise VolumeError(f"is not a grid of real numbers: it has the type {self.fields['type']!r}")
        if dtype.itemsize == 1 or self.encoding == "text":
            return dtype
        if (endian := self._required("endian").lower()) not in ("little", "big"):
            raise payload.damaged(f"its endian is {endian!r}, neither little nor big")
        return dtype.newbyteorder("<" if endian == "little" else ">")

    def per_axis(self, name: str, item: str, default: str) -> list[str]:
        """Split a field that has one item for each axis, by a regular expression for an item."""
        rank = len(self.sizes)
        items = re.findall(item, self.fields[name].lower()) if name in self.fields else [default] * rank
        if len(items) != rank:
            raise payload.damaged(f"it has {rank} axes, and {len(items)} entries in the field {name!r}")
        return items

    def data_files(self, sizes: Sequence[int]) -> DataFiles:
        """Find the voxels of an image with these sizes."""
        skips = int(self.fields.get("lineskip", 0)), int(self.fields.get("byteskip", 0))
        if "datafile" not in self.fields:
            return DataFiles([self.path], self.encoding, self.length, *skips)
        return DataFiles(
            find_data_files(self.path, *self._names(self.fields["datafile"], sizes)), self.encoding, 0, *skips
        )

    def _names(self, field: str, sizes: Sequence[int]) -> tuple[Iterable[str], int]:
        """Return the data files' names, and how many there must be."""
        if listing := _LIST.fullmatch(field):
            names, rank = iter(self.listed), listing[1]
        elif numbered := _NUMBERED.fullmatch(field):
            names, rank = numbered_names(numbered[1], *map(int, numbered.group(2, 3, 4))), numbered[5]
        else:
            return [field], 1
        if rank and int(rank) >= len(sizes):  # Each file is a slab, so their number must divide the slowest axis.
            slabs = list(islice(names, sizes[-1] + 1))
            return slabs, len(slabs) if slabs and sizes[-1] % len(slabs) == 0 else sizes[-1]
        return names, math.prod(sizes[int(rank or -1) :])

    def _required(self, name: str) -> str:
        if name not in self.fields:
            raise payload.damaged(f"its header lacks the field {name!r}")
        return self.fields[name]


def read_header(path: Path) -> NrrdHeader:
    lines, fields, listed, time_unit = header_lines(path), {}, [], None
    magic, end = next(lines, ("", 0))
    if not magic.startswith("NRRD"):
        raise VolumeError("is not an NRRD file")
    for line, end in lines:  # noqa: B007
        if not line:
            break
        if field := re.fullmatch(r"([A-Za-z ]+):(?!=)\s*(.*)", line):  # Others are comments, or key:=value.
            fields[field[1].lower().replace(" ", "")] = field[2]
        elif line.startswith(f"{TIME_UNIT_KEY}:="):
            time_unit = line.partition("=")[2]
        if _LIST.fullmatch(fields.get("datafile", "")):
            listed = [name for name, _ in lines if name]
    return NrrdHeader(path, fields, end, listed, time_unit)


def read(path: Path, room: MemoryOrScratch) -> Stored:
    header = read_header(path)
    sizes, dtype = header.sizes, header.dtype
    check_grid(tuple(sizes), dtype)
    kinds = header.per_axis("kinds", r"\S+", "domain")
    directions = header.per_axis("spacedirections", r"\(.*?\)|none", "")
    domain = [axis for axis, kind in enumerate(kinds) if kind in _SPATIAL_KINDS]
    domain += [axis for axis, kind in enumerate(kinds) if kind == "time"]  # A video's frames are its depth.
    spatial = sorted([axis for axis in domain if directions[axis] != "none"][:3])
    others = sorted(set(range(len(sizes))) - set(spatial), key=lambda axis: (axis not in domain, axis))
    letters = "".join({"time": "t", "list": "?"}.get(kinds[axis], "?" if axis in domain else "c") for axis in others)

    data = header.data_files(sizes)
    array = data.read(sizes[::-1], dtype, room).T.transpose(*spatial, *others)
    array = np.expand_dims(array, list(range(len(spatial), 3)))
    geometry = _geometry(header, spatial, [directions[axis] for axis in spatial])
    time = next((others[letters.index(letter)] for letter in "t?" if letter in letters), None)
    time_step = None if time is None else _time_step(header, time, directions[time])
    return Stored(array, "ijk" + letters, geometry, files=list(dict.fromkeys([path, *data.paths])), time_step=time_step)


def _time_step(header: NrrdHeader, axis: int, direction: str) -> float | None:
    """Return the seconds along an axis, from the fourth coordinate of its direction or else from its spacing."""
    steps = header.fields.get("spacings", "").split()[axis:]
    units = re.findall(_QUOTED, header.fields.get("units", ""))[axis:]
    if len(coordinates := re.findall(_COORDINATE, direction)) == 4:
        steps, units = coordinates[3:], re.findall(_QUOTED, header.fields.get("spaceunits", ""))[3:]
    return in_seconds(steps[0], next(iter(units), None) or header.time_unit) if steps else None


def _geometry(header: NrrdHeader, spatial: Sequence[int], directions: Sequence[str]) -> Geometry:
    """Take the space's directions and origin, or else only the spacings."""
    if not spatial or "spacedirections" not in header.fields:
        spacings, names = header.per_axis("spacings", r"\S+", "nan"), header.per_axis("units", _QUOTED, "")
        steps = [*(abs(float(spacings[axis])) for axis in spatial), 1, 1, 1][:3]
        return Geometry.of_spacing(np.multiply(steps, _units([names[axis] for axis in spatial])).tolist())
    affine = np.eye(4)
    affine[:3, : len(spatial)] = np.transpose(list(map(_vector, directions)))
    affine[:3, 3] = _vector(header.fields.get("spaceorigin", "none"))
    if len(spatial) == 2 and (area := np.linalg.norm(normal := np.cross(*affine[:3, :2].T))):
        affine[:3, 2] = normal / area * (np.sign(normal[2]) or 1)  # A 2-D image is one unit thick.
    units = _units(re.findall(_QUOTED, header.fields.get("spaceunits", header.fields.get("units", ""))))
    affine = np.diag([*units, 1]) @ affine
    if sides := _ANATOMICAL_SPACE.match(header.fields.get("space", "").lower()):
        return Geometry.of_world(np.diag([1 if sides[1] == "r" else -1, 1 if sides[2] == "a" else -1, 1, 1]) @ affine)
    return replace(Geometry.of_world(affine), is_anatomical=False)


def _vector(text: str) -> Array:
    """Parse a vector, and keep or pad it to three coordinates. A fourth one is time."""
    return np.array([*map(float, re.findall(_COORDINATE, text.lower().replace("none", ""))), 0, 0, 0][:3])


def _units(names: Sequence[str]) -> list[float]:
    """Return the millimetres in the unit of each of three axes. One that names no length has that of another."""
    known = [*map(millimetres, names), None, None, None][:3]
    return [unit or next(filter(None, known), 1) for unit in known]

"""TIFF stacks, through tifffile: plain ones, ImageJ's, OME's and BigTIFF."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from voxelith.errors import VolumeError
from voxelith.ir import Array
from voxelith.storage.pieces import read_box, write_box
from voxelith.storage.scratch import Room
from voxelith.volumes.formats import payload, widened
from voxelith.volumes.geometry import Geometry, millimetres
from voxelith.volumes.stored import Reading, Stored, choose
from voxelith.volumes.volume import Volume

_GEOMETRY_TAG, _GEOMETRY_KEY = 65333, "voxelith"  # from the range that is free for any use
_LETTERS = {"X": "x", "Y": "y", "Z": "z", "T": "t", "C": "c", "S": "c"}
_IMAGEJ_DTYPES = ("uint8", "uint16", "float32")
_CLASSIC_BYTES = 2**32 - 2**28
_MOST_COMPRESSION = 1 << 15  # about the best that any of TIFF's codecs does on a blank page


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """tifffile logs what it cannot make sense of, and goes on with fewer pages, or with zeros."""
    faults: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        text = record.getMessage().partition("> ")[2] or record.getMessage()
        faults.extend([text] * any(word in text for word in ("offset", "missing", "corrupt", "invalid page")))
        return False

    logging.getLogger("tifffile").addFilter(note)
    try:
        yield
    finally:
        logging.getLogger("tifffile").removeFilter(note)
    if faults:
        raise VolumeError(f"is truncated or damaged: {faults[0]}")


def read(path: Path, reading: Reading, room: Room) -> Stored:
    with _refusing_damage(), tifffile.TiffFile(path) as file:
        # A stack that was written a page at a time calls each page an image.
        is_paged = len(file.series) > 1 and all(each.kind == "shaped" and each.ndim == 2 for each in file.series)
    with _refusing_damage(), tifffile.TiffFile(path, **({"is_shaped": False} if is_paged else {})) as file:  # type: ignore[arg-type]
        volumes = [(n, each) for n, each in enumerate(file.series) if each.ndim > 2] or list(enumerate(file.series))
        images = [((str(n), each.name), f"{each.dtype} {each.shape}", (n, each)) for n, each in volumes]
        if not images:
            raise VolumeError("holds no image")
        index, series = choose(images, reading.series, "images")
        axes = "".join(_LETTERS.get(letter, "?") for letter in series.axes)
        is_named = series.kind != "shaped" or "?" not in axes or ("c" in axes and series.shape[axes.index("c")] > 1)
        array, geometry = _voxels(path, series, room), _own_geometry(file)
        if geometry and axes == "cyx":  # tifffile drops a depth of 1. In another's file, those may be slices.
            array, axes = array[:, None], "czyx"
        return Stored(array, axes if is_named else None, geometry, _steps(file, index))


def _voxels(path: Path, series: Any, room: Room) -> Array:
    if series.dataoffset is not None:
        dtype = series.dtype.newbyteorder(series.parent.byteorder)
        return payload.plain_voxels(path, series.dataoffset, series.shape, dtype, room)
    pages, first = list(series), series.keyframe
    if None in pages:
        raise VolumeError(f"lacks {pages.count(None)} of its {len(pages)} pages")
    for page in pages:
        held = sum(page.databytecounts)
        payload.check_held(
            first.size * first.bitspersample // 8, held * (_MOST_COMPRESSION if first.compression > 1 else 1)
        )
        payload.check_held(
            max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))), page.parent.filehandle.size
        )
    payload.check_held(series.nbytes, len(pages) * first.nbytes)
    array = room.array((len(pages), first.size), series.dtype)
    for index, page in enumerate(pages):
        write_box(array, (range(index, index + 1), range(first.size)), page.asarray().reshape(1, -1))
    return array.reshape(series.shape)


def _steps(file: Any, index: int) -> dict[str, float]:
    """In millimetres. Other files' resolutions are for printing."""
    sizes: dict[str, Any]
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")[index].attrib
        sizes = {axis: pixels.get(f"PhysicalSize{axis}") for axis in "XYZ"}
        units = {axis: millimetres(pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "XYZ"}
    elif notes := file.imagej_metadata:
        sizes = dict(zip("XY", (1 / (count or math.nan) for count in file.pages.first.resolution), strict=True))
        sizes["Z"] = abs(notes.get("spacing", 1))
        names = {axis: str(notes.get(f"{axis.lower()}unit", notes.get("unit"))) for axis in "XYZ"}
        units = {axis: millimetres(name.replace("\\u00B5", "u")) for axis, name in names.items()}
    else:
        return {}
    return {axis.lower(): float(size) * unit for axis, size in sizes.items() if size and (unit := units[axis])}


def _own_geometry(file: Any) -> Geometry | None:
    text = file.pages.first.tags.valueof(_GEOMETRY_TAG)
    is_own = isinstance(text, str) and text.startswith(f'{{"{_GEOMETRY_KEY}"')
    return Geometry.of_record(json.loads(text)[_GEOMETRY_KEY]) if is_own else None


def write(path: Path, volume: Volume) -> None:
    """For ImageJ, unless the name, the dtype or the size calls for OME."""
    geometry, dtype, channels = volume.geometry, widened(volume.data.dtype), volume.channels
    is_big = ".btf" in path.suffixes or math.prod(volume.data.shape) * dtype.itemsize > _CLASSIC_BYTES
    is_ome = ".ome" in path.suffixes or is_big or dtype.name not in _IMAGEJ_DTYPES
    z, y, x = (geometry.spacing * (1 if geometry.unit == "mm" else 1e3)).tolist()
    depth, height, width = volume.grid
    options: dict[str, Any]
    if is_ome:
        dtype = np.dtype(np.float64) if dtype.itemsize == 8 else dtype  # OME has no whole numbers of 64 bits.
        planes = [(channel, k) for channel in channels for k in range(depth)]
        options = {"ome": True, "bigtiff": is_big, "shape": (len(channels), depth, height, width)}
        sizes = {f"PhysicalSize{axis}": step for axis, step in zip("ZYX", (z, y, x), strict=True)}
        notes = {"axes": "CZYX"} | (
            sizes | {f"{key}Unit": geometry.unit for key in sizes} if geometry.has_spacing else {}
        )
    else:
        planes = [(channel, k) for k in range(depth) for channel in channels]
        # Without an axis of samples, a width of 1 would be taken for it.
        options = {"imagej": True, "resolution": (1 / x, 1 / y), "shape": (depth, len(channels), height, width, 1)}
        unit = {"unit": geometry.unit.replace("µm", "micron")} if geometry.has_spacing else {}
        notes = {"axes": "ZCYXS", "spacing": z, **unit}
    tag = (_GEOMETRY_TAG, "s", 0, json.dumps({_GEOMETRY_KEY: geometry.as_record()}), True)
    pages = (
        read_box(channel, (range(k, k + 1), range(height), range(width)))[0].astype(dtype) for channel, k in planes
    )
    tifffile.imwrite(path, pages, dtype=dtype, photometric="minisblack", metadata=notes, extratags=[tag], **options)

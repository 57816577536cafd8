"""Reads and writes TIFF stacks through tifffile: plain TIFF, ImageJ's, OME-TIFF and BigTIFF."""

import json
import logging
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.pieces import read_box, write_box
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.axis_names import USUAL_NAMES
from voxelith.volumes.formats import imagej, ome_tiff, payload, widened
from voxelith.volumes.geometry import Geometry
from voxelith.volumes.stored import Reading, Stored, choose_image
from voxelith.volumes.volume import Volume, frames_and_channels, in_order_of

_GEOMETRY_TAG, _GEOMETRY_KEY = 65333, "voxelith"  # The tag is in TIFF's range for private use.
_LETTERS = {"X": "x", "Y": "y", "Z": "z", "T": "t", "C": "c", "S": "c"}
_IMAGEJ_DTYPES = ("uint8", "uint16", "float32")
_CLASSIC_BYTES = 2**32 - 2**28
_PAGE_BYTES = 2048  # at most, for a page's entries in the table of pages and in the XML, as those are built
_MOST_COMPRESSION = 1 << 15  # about the best that any of TIFF's codecs does on a blank page


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """Raise an error for damage that tifffile only logs. It would go on with fewer pages, or with zeros."""
    faults: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        text = record.getMessage().partition("> ")[2] or record.getMessage()
        faults.extend([text] * any(word in text for word in ("offset", "missing", "corrupt", "invalid page")))
        return False

    logging.getLogger("tifffile").addFilter(note)
    try:
        yield
    except struct.error as error:  # It unpacks each part of the structure from as many bytes as were left to read.
        raise payload.damaged("it ends within its table of pages") from error
    except Exception as error:
        if not faults:
            raise
        raise payload.damaged(faults[0]) from error
    finally:
        logging.getLogger("tifffile").removeFilter(note)
    if faults:
        raise payload.damaged(faults[0])


def read(path: Path, reading: Reading, room: MemoryOrScratch) -> Stored:
    if (dataset := _find_dataset(path)) and dataset.images:
        return _read_ome(path, dataset, reading, room)
    with _refusing_damage():
        with tifffile.TiffFile(path) as file:
            # A stack that was written a page at a time calls each page an image.
            is_paged = len(file.series) > 1 and all(each.kind == "shaped" and each.ndim == 2 for each in file.series)
        with tifffile.TiffFile(path, **({"is_shaped": False} if is_paged else {})) as file:  # type: ignore[arg-type]
            stored = _read_series(file, _choose_series(file, reading.series), room)
    return replace(stored, steps=ome_tiff.steps(dataset.root)) if dataset else stored


def is_companion(path: Path) -> bool:
    return (dataset := _find_dataset(path)) is not None and dataset.is_companion(path)


def _find_dataset(path: Path) -> ome_tiff.OmeDataset | None:
    with _refusing_damage():
        return ome_tiff.find_dataset(path)


def _read_ome(path: Path, dataset: ome_tiff.OmeDataset, reading: Reading, room: MemoryOrScratch) -> Stored:
    image = dataset.choose(path, reading.series)
    for part in sorted(set(image.files) - {path}):
        _check_part(part)
    # tifffile would prefer other descriptions to the XML, and by Micro-Manager's it would join all positions.
    options: dict[str, Any] = {"omexml": dataset.xml_of(image), "is_shaped": False, "is_mmstack": False}
    with _refusing_damage(), tifffile.TiffFile(image.files[0], **options) as file:
        # Where the XML does not fit the pages, tifffile goes by those. That can be right only for a file on its own.
        series = _choose_series(file, None)
        if series.kind != "ome" and (len(dataset.images) > 1 or len(set(image.files)) > 1):
            raise VolumeError(f"has OME metadata for {image}, which does not fit its pages of {series.keyframe.shape}")
        stored = _read_series(file, series, room)
    steps, files = ome_tiff.steps(image.element), sorted({dataset.path, *image.files})
    if stored.geometry:  # Other programs' positions are those of the microscope's stage.
        stored = replace(stored, geometry=stored.geometry.with_origin(image.first_position))
    stored = replace(stored, time_step=image.time_step, channel_names=image.channel_names)
    # A writer that spreads an image over several files can be trusted to name its axes.
    return replace(stored, steps=steps, files=files, may_misname_depth=len(files) == 1)


def _check_part(path: Path) -> None:
    """Raise with the name of a bad file of a set. tifffile would only lack its pages."""
    try:
        with _refusing_damage(), tifffile.TiffFile(path) as file:
            len(file.pages)
    except (VolumeError, tifffile.TiffFileError) as error:
        fault = error if isinstance(error, VolumeError) else f"could not be read: {error}"
        raise VolumeError(f"has planes in {str(path)!r}, which {fault}") from error


def _choose_series(file: Any, name: object) -> Any:
    numbered = list(enumerate(file.series))
    if not (volumes := [(n, each) for n, each in numbered if each.ndim > 2] or numbered):
        raise VolumeError("holds no image")
    return choose_image(
        [((str(n), each.name), f"{each.dtype} {each.shape}", each) for n, each in volumes], name, "images"
    )


def _read_series(file: Any, series: Any, room: MemoryOrScratch) -> Stored:
    axes = "".join(_LETTERS.get(letter, "?") for letter in series.axes)
    is_named = series.kind != "shaped" or "?" not in axes or ("c" in axes and series.shape[axes.index("c")] > 1)
    array, geometry = _voxels(series, room), _own_geometry(file)
    # tifffile drops a depth of 1. In other files, c or t may stand for slices.
    if geometry and axes in ("cyx", "tyx", "tcyx"):
        array, axes = array[..., None, :, :], axes.replace("yx", "zyx")
    metadata = file.imagej_metadata or {}
    steps = imagej.steps(metadata, file.pages.first) if metadata else {}  # Other files' resolutions are for printing.
    values, origins = imagej.calibrated(array, metadata, series.keyframe), imagej.origins(metadata, steps)
    if geometry:
        first = imagej.origins(metadata, dict(zip(USUAL_NAMES, geometry.spacing.tolist(), strict=True)))
        geometry = geometry.with_origin([first.get(axis, 0) for axis in USUAL_NAMES])
    named, time_step = axes if is_named else None, imagej.time_step(metadata)
    return Stored(values, named, geometry, steps, origins, may_misname_depth=True, time_step=time_step)


def _voxels(series: Any, room: MemoryOrScratch) -> Array:
    first = series.keyframe
    if series.dataoffset is not None and not series.is_multifile:
        dtype = series.dtype.newbyteorder(first.parent.byteorder)
        return payload.plain_voxels(Path(first.parent.filehandle.path), series.dataoffset, series.shape, dtype, room)
    pages = list(series)
    if None in pages:
        raise VolumeError(f"lacks {pages.count(None)} of its {len(pages)} pages")
    for page in pages:
        _check_page(page, first)
    payload.check_held(series.nbytes, len(pages) * first.nbytes)
    array = room.array((len(pages), first.size), series.dtype)
    handles = tifffile.FileCache()  # A set may have more files than can be open at once.
    for index, page in enumerate(pages):
        handles.open(page.parent.filehandle)
        write_box(array, (range(index, index + 1), range(first.size)), page.asarray().reshape(1, -1))
        handles.close(page.parent.filehandle)
    return array.reshape(series.shape)


def _check_page(page: Any, first: Any) -> None:
    """Raise unless the page is like the first and its file holds it, before any memory is taken for it."""
    name, own = repr(page.parent.filename), page.keyframe
    if (own.shape, own.dtype) != (first.shape, first.dtype):
        raise VolumeError(f"has planes of {first.dtype} {first.shape}, but those in {name} are {own.dtype} {own.shape}")
    most = sum(page.databytecounts) * (_MOST_COMPRESSION if own.compression > 1 else 1)
    payload.check_held(own.size * own.bitspersample // 8, most, f"a page of {name}")
    end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    payload.check_held(end, page.parent.filehandle.size, name)


def _own_geometry(file: Any) -> Geometry | None:
    """Return the geometry that Voxelith stored in the file, if it wrote the file."""
    text = file.pages.first.tags.valueof(_GEOMETRY_TAG)
    is_own = isinstance(text, str) and text.startswith(f'{{"{_GEOMETRY_KEY}"')
    return Geometry.of_record(json.loads(text)[_GEOMETRY_KEY]) if is_own else None


def writing_bytes(shape: Sequence[int], dtype: DType) -> int:
    """Return the memory that writing takes: a plane is gathered, converted and handed to the library, which lists all.

    Any of the three axes may turn out to be z.
    """
    plane = max(math.prod(sides) for sides in combinations(shape[-3:], 2))
    return 3 * plane * max(dtype.itemsize, 4) + _PAGE_BYTES * math.prod(shape[:-3]) * max(shape[-3:])


def write(path: Path, volume: Volume) -> None:
    """Write ImageJ's format, or OME-TIFF if the name, the dtype or the size calls for it.

    Both have the axes z, y and x, after any time and channels.
    """
    volume = in_order_of(volume, USUAL_NAMES)
    geometry, dtype = volume.geometry, widened(volume.data.dtype)
    (frames, channels), (depth, height, width) = frames_and_channels(volume.data.shape), volume.grid
    is_big = ".btf" in path.suffixes or math.prod(volume.data.shape) * dtype.itemsize > _CLASSIC_BYTES
    is_ome = ".ome" in path.suffixes or is_big or dtype.name not in _IMAGEJ_DTYPES
    options: dict[str, Any]
    planes: Iterator[tuple[int, int, int]]  # the time, the channel and the slice of each page
    if is_ome:
        dtype = np.dtype(np.float64) if dtype.itemsize == 8 else dtype  # OME has no whole numbers of 64 bits.
        planes = product(range(frames), range(channels), range(depth))
        shape = (frames, channels, depth, height, width)
        options = {"ome": True, "bigtiff": is_big, "shape": shape, "metadata": ome_tiff.metadata_for(volume)}
    else:
        planes = ((t, c, k) for t, k, c in product(range(frames), range(depth), range(channels)))
        # Without an axis of samples, a width of 1 would be taken for it.
        options = imagej.options_for(geometry, volume.time_step) | {
            "shape": (frames, depth, channels, height, width, 1)
        }
    tag = (_GEOMETRY_TAG, "s", 0, json.dumps({_GEOMETRY_KEY: geometry.as_record()}), True)
    pages = (_plane(volume, place).astype(dtype) for place in planes)
    tifffile.imwrite(path, pages, dtype=dtype, photometric="minisblack", extratags=[tag], **options)
    if is_ome and volume.channel_names:
        ome_tiff.name_channels(path, volume.channel_names)


def _plane(volume: Volume, place: tuple[int, int, int]) -> Array:
    """Read the plane at a time, a channel and a slice."""
    box = (*(range(index, index + 1) for index in place), *map(range, volume.grid[1:]))
    return read_box(volume.data, box[-len(volume.data.shape) :]).reshape(volume.grid[1:])

"""Reads and writes Zarr arrays and OME-Zarr images in folders. An array is read only as it is sliced."""

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import zarr
from zarr.codecs import ZstdCodec
from zarr.errors import ZarrUserWarning

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import DType
from voxelith.system.files import is_zarr, move, write_whole
from voxelith.volumes.arrays.pieces import PIECE_ELEMENTS, copy_pieces
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.axis_names import USUAL_NAMES, named_axes
from voxelith.volumes.formats import ome_zarr, pyramid
from voxelith.volumes.formats.zarr_store import ReadingStore
from voxelith.volumes.geometry import Geometry
from voxelith.volumes.stored import Reading, Stored, choose_image
from voxelith.volumes.time_steps import in_seconds
from voxelith.volumes.volume import Volume

OWN_KEY, _TIME_STEP_KEY = "voxelith", "voxelith_time_step"
_CHUNK_EDGES, _MANY_VOXELS = (64, 128), 1 << 31  # The larger keeps a teravoxel to half a million files.
_AXIS_ATTRIBUTES = ("_ARRAY_DIMENSIONS", "axis_names")  # in which version 2 arrays name their axes
_DEEPEST = 4  # how many levels of nested groups are searched


def read(path: Path, reading: Reading, _: MemoryOrScratch) -> Stored:
    if any((folder / "run.json").is_file() and folder.suffix == ".partial" for folder in (path, path.parent)):
        raise VolumeError("is the unfinished output of a run. Start that again to finish it")
    node = _open(path)
    if isinstance(node, zarr.Group) and (reading.series is not None or not ome_zarr.multiscales(node)):
        with warnings.catch_warnings(action="ignore", category=ZarrUserWarning):  # It warns of each foreign file.
            found = list(_images(node))
        if not found:
            raise VolumeError("is a Zarr group with no array of three or more axes")
        node = choose_image([((item.path,), _summary(item), item) for item in found], reading.series, "images")
    stored = _read_array(node, path / node.path) if isinstance(node, zarr.Array) else _finest_level(node)
    if OWN_KEY not in node.attrs:
        return stored
    geometry = Geometry.of_record(node.attrs[OWN_KEY])
    if geometry.is_anatomical:  # Otherwise the record has the same origin as the translation.
        geometry = geometry.with_origin([stored.origins.get(axis, 0) for axis in stored.axes or "zyx"][-3:])
    time_step = stored.time_step or in_seconds(node.attrs.get(_TIME_STEP_KEY), "s")
    return replace(stored, geometry=geometry, time_step=time_step)


def _open(folder: Path) -> Any:
    if not is_zarr(folder):
        raise VolumeError("is not a Zarr array or group: it has no zarr.json, .zarray or .zgroup")
    try:
        # Consolidated metadata is a copy, which may be out of date and would bypass the store's corrections.
        return zarr.open(ReadingStore(folder.absolute(), read_only=True), mode="r", use_consolidated=False)
    except json.JSONDecodeError as error:
        raise VolumeError(f"is a damaged Zarr array: its metadata is not JSON ({error})") from error


def _images(group: Any, depth: int = 0) -> Iterator[Any]:
    for _, item in sorted(group.members()):
        if item.ndim >= 3 if isinstance(item, zarr.Array) else ome_zarr.multiscales(item):
            yield item
        elif isinstance(item, zarr.Group) and depth < _DEEPEST:
            yield from _images(item, depth + 1)


def _summary(item: Any) -> str:
    return f"{item.dtype} {item.shape}" if isinstance(item, zarr.Array) else "OME-Zarr"


def _finest_level(group: Any) -> Stored:
    image = ome_zarr.multiscales(group)[0]
    level = image["datasets"][0]
    if not isinstance(array := group.get(level["path"]), zarr.Array):
        raise VolumeError(f"is an OME-Zarr image whose array {level['path']!r} is missing")
    return ome_zarr.read_level(array, group, image, level)


def _read_array(array: Any, folder: Path) -> Stored:
    """Return an array with its axes. If it is a level of an OME-Zarr image, the group around it describes it."""
    if is_zarr(parent := (folder := folder.resolve()).parent):
        for image in ome_zarr.multiscales(group := _open(parent)):
            for level in image["datasets"]:
                if level["path"] == folder.name:
                    return ome_zarr.read_level(array, group, image, level)
    candidates = [getattr(array.metadata, "dimension_names", None), *map(array.attrs.get, _AXIS_ATTRIBUTES)]
    names = next((each for each in candidates if isinstance(each, list | tuple) and len(each) == array.ndim), None)
    return Stored(array, named_axes(names))


def chunks_for(shape: tuple[int, ...], spatial: int) -> tuple[int, ...]:
    edge = _CHUNK_EDGES[math.prod(shape[len(shape) - spatial :]) >= _MANY_VOXELS]
    return tuple(min(n, edge) if axis >= len(shape) - spatial else 1 for axis, n in enumerate(shape))


def create(folder: Path, shape: tuple[int, ...], dtype: DType, chunks: tuple[int, ...]) -> Any:
    options: dict[str, Any] = {"dimension_names": tuple("tczyx"[-len(shape) :]) if len(shape) in (3, 4, 5) else None}
    codec = ZstdCodec(level=1, checksum=True)
    return zarr.create_array(
        folder, shape=shape, dtype=dtype, chunks=chunks, compressors=codec, zarr_format=3, **options
    )


def writing_bytes(shape: Sequence[int], dtype: DType) -> int:
    """Return the memory that writing takes.

    A piece of one chunk or more is gathered, cut up and encoded. For a pyramid, it is decoded and averaged in floats.
    """
    piece = min(max(math.prod(chunks_for(tuple(shape), 3)), PIECE_ELEMENTS), math.prod(shape))
    return piece * (5 * dtype.itemsize + 12)


def write(folder: Path, volume: Volume, is_ome: bool, finished: Path | None = None) -> None:
    """Write the volume into a new folder. A `finished` array that holds the voxels already is moved there.

    That move is the last step, so a run that stops earlier still has its array.
    """
    place, shape = folder / "0" if is_ome else folder, tuple(volume.data.shape)
    if finished:
        array = zarr.open_array(finished, mode="r")
    else:
        copy_pieces(volume.data, array := create(place, shape, volume.data.dtype, chunks_for(shape, 3)))
    _describe(finished or place, volume, volume.geometry)
    if is_ome:
        _write_image(folder, volume, array)
    if finished:
        move(finished, place)


def _write_image(folder: Path, volume: Volume, array: Any) -> None:
    """Write all of an OME-Zarr image but its finest level, whose voxels `array` has."""
    geometries = [volume.geometry]
    for index, level in enumerate(pyramid.coarser_levels(volume), start=1):
        # With chunks of one shape throughout, each is decoded once.
        chunks, place = tuple(map(min, array.chunks, level.shape)), folder / str(index)
        finer, array = array, create(place, level.shape, array.dtype, chunks)
        pyramid.fill_level(finer, array, level.factors, volume.label_names is not None)
        _describe(place, volume, level.geometry)
        geometries.append(level.geometry)
    attributes = {"ome": ome_zarr.metadata_for(volume, geometries, array), OWN_KEY: volume.geometry.as_record()}
    zarr.create_group(folder, zarr_format=3, attributes=attributes)


def is_own_image(group: Any) -> bool:
    """Tell whether a group is an OME-Zarr image that Voxelith wrote, and holds nothing but that image's levels."""
    levels = [level["path"] for image in ome_zarr.multiscales(group)[:1] for level in image["datasets"]]
    return OWN_KEY in group.attrs and bool(levels) and set(group) == set(group.array_keys()) == set(levels)


def _describe(folder: Path, volume: Volume, geometry: Geometry) -> None:
    """Give the array in a folder its geometry, its time step and the names of its axes.

    This rewrites its metadata, since the library names axes only as it creates an array.
    """
    timing = {_TIME_STEP_KEY: volume.time_step} if volume.time_step else {}
    metadata = json.loads((folder / "zarr.json").read_bytes())
    metadata["attributes"] = {**metadata.get("attributes", {}), OWN_KEY: geometry.as_record(), **timing}
    metadata["dimension_names"] = ["t", "c", *(volume.geometry.axis_names or USUAL_NAMES)][-len(metadata["shape"]) :]
    write_whole(folder / "zarr.json", json.dumps(metadata, indent=2).encode())

"""Zarr arrays and OME-Zarr images, in folders. They are read as they are sliced."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import zarr
from zarr.codecs import ZstdCodec

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import DType
from voxelith.storage.pieces import copy_pieces
from voxelith.storage.scratch import Room
from voxelith.volumes.geometry import Geometry, millimetres
from voxelith.volumes.labels import colour
from voxelith.volumes.stored import Reading, Stored, choose, named_axes
from voxelith.volumes.volume import Volume

OWN_KEY = "voxelith"
_CHUNK_EDGES, _MANY_VOXELS = (64, 128), 1 << 31  # The larger keeps a teravoxel to half a million files.
_DEEPEST = 4  # groups within groups
_ROLES = {"time": "t", "channel": "c"}


def read(path: Path, reading: Reading, _: Room) -> Stored:
    if any((folder / "run.json").is_file() and folder.suffix == ".partial" for folder in (path, path.parent)):
        raise VolumeError("is the unfinished output of a run. Start that again to finish it")
    try:
        node = zarr.open(path.absolute(), mode="r")
    except Exception as error:  # Zarr's checks of its metadata raise errors of many kinds.
        raise VolumeError(f"is a damaged Zarr array: {error}") from error
    if isinstance(node, zarr.Group) and (reading.series is not None or not _multiscale(node)):
        if not (found := list(_images(node))):
            raise VolumeError("is a Zarr group with no array of three or more axes")
        node = choose([((item.path,), _summary(item), item) for item in found], reading.series, "images")
    own = Geometry.of_record(node.attrs[OWN_KEY]) if OWN_KEY in node.attrs else None
    if isinstance(node, zarr.Array):
        names = getattr(node.metadata, "dimension_names", None) or node.attrs.get("_ARRAY_DIMENSIONS")
        return Stored(node, named_axes(names), own)
    return _finest_level(node, own)


def _multiscale(group: Any) -> Any:
    return next(iter(group.attrs.get("ome", group.attrs).get("multiscales", ())), None)


def _images(group: Any, depth: int = 0) -> Iterator[Any]:
    for _, item in sorted(group.members()):
        if item.ndim >= 3 if isinstance(item, zarr.Array) else _multiscale(item):
            yield item
        elif isinstance(item, zarr.Group) and depth < _DEEPEST:
            yield from _images(item, depth + 1)


def _summary(item: Any) -> str:
    return f"{item.dtype} {item.shape}" if isinstance(item, zarr.Array) else "OME-Zarr"


def _finest_level(group: Any, own: Geometry | None) -> Stored:
    image = _multiscale(group)
    level = image["datasets"][0]
    array = group[level["path"]]
    axes: list[Any] = [
        {"name": axis} if isinstance(axis, str) else axis for axis in image.get("axes", "tczyx"[-array.ndim :])
    ]
    letters = named_axes([_ROLES.get(axis.get("type"), axis["name"]) for axis in axes])
    scale, origin = [1.0] * array.ndim, [0.0] * array.ndim
    for step in (*level.get("coordinateTransformations", ()), *image.get("coordinateTransformations", ())):
        factors, shifts = step.get("scale", [1] * array.ndim), step.get("translation", [0] * array.ndim)
        scale = [size * factor for size, factor in zip(scale, factors, strict=True)]
        origin = [at * factor + shift for at, factor, shift in zip(origin, factors, shifts, strict=True)]
    units = [millimetres(axis.get("unit")) for axis in axes]
    has_unit = sum(map(bool, units)) == 3

    def by_letter(lengths: list[float]) -> dict[str, float]:
        named = zip(letters or "?" * (array.ndim - 3) + "zyx", lengths, units, strict=True)
        return {letter: length * (unit if has_unit and unit else 1) for letter, length, unit in named}

    return Stored(array, letters, own, by_letter(scale), by_letter(origin), has_unit)


def chunks_for(shape: tuple[int, ...], spatial: int) -> tuple[int, ...]:
    edge = _CHUNK_EDGES[math.prod(shape[len(shape) - spatial :]) >= _MANY_VOXELS]
    return tuple(min(n, edge) if axis >= len(shape) - spatial else 1 for axis, n in enumerate(shape))


def create(folder: Path, shape: tuple[int, ...], dtype: DType, chunks: tuple[int, ...]) -> Any:
    options: dict[str, Any] = {"dimension_names": tuple("czyx"[-len(shape) :]) if len(shape) in (3, 4) else None}
    codec = ZstdCodec(level=1, checksum=True)
    return zarr.create_array(
        folder, shape=shape, dtype=dtype, chunks=chunks, compressors=codec, zarr_format=3, **options
    )


def write(folder: Path, volume: Volume, is_ome: bool, finished: Path | None = None) -> None:
    """Into a new folder. A `finished` array that holds the voxels already is moved there."""
    own: dict[str, Any] = {OWN_KEY: volume.geometry.as_record()}
    if is_ome:
        zarr.create_group(folder, zarr_format=3, attributes={"ome": _ome(volume), **own})
    place, shape = folder / "0" if is_ome else folder, tuple(volume.data.shape)
    array = (
        zarr.open_array(finished, mode="r+")
        if finished
        else create(place, shape, volume.data.dtype, chunks_for(shape, 3))
    )
    array.update_attributes(own)
    if finished:
        finished.rename(place)
    else:
        copy_pieces(volume.data, array)


def _ome(volume: Volume) -> Mapping[str, Any]:
    """Version 0.5, with one level. It has no place for a rotation, which is in Voxelith's own attribute."""
    geometry, lead = volume.geometry, len(volume.data.shape) - 3
    unit, factor = ("millimeter", 1) if geometry.unit == "mm" else ("micrometer", 1e3)
    space = [{"name": name, "type": "space", **({"unit": unit} if geometry.has_spacing else {})} for name in "zyx"]
    steps = [{"type": "scale", "scale": [1.0] * lead + (geometry.spacing * factor).tolist()}]
    if not geometry.is_anatomical and geometry.affine[:3, 3].any():
        steps.append({"type": "translation", "translation": [0.0] * lead + (geometry.affine[:3, 3] * factor).tolist()})
    image = {
        "name": "image" if volume.label_names is None else "labels",
        "axes": [{"name": "c", "type": "channel"}] * lead + space,
        "datasets": [{"path": "0", "coordinateTransformations": steps}],
    }
    if not (names := volume.label_names):
        return {"version": "0.5", "multiscales": [image]}
    colours = [{"label-value": value, "rgba": [*colour(value), 255 if value else 0]} for value in names]
    properties = [{"label-value": value, "name": name or f"Label {value}"} for value, name in names.items()]
    return {"version": "0.5", "multiscales": [image], "image-label": {"colors": colours, "properties": properties}}

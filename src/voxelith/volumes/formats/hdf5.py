"""Reads HDF5 datasets through h5py. A dataset stays in its file, and is read as it is sliced."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from voxelith.errors import VolumeError
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.axis_names import named_axes
from voxelith.volumes.geometry import millimetres
from voxelith.volumes.stored import Reading, Stored, choose_image

# The attributes in which programs name a dataset's axes. The first is HDF5's own, which h5py shows as `dims`.
_AXIS_ATTRIBUTES = (
    *("DIMENSION_LABELS", "_ARRAY_DIMENSIONS", "dimension_names", "dimension_order", "dims"),
    *("axes", "axis_names", "axis_order", "axistags"),
)


def read(path: Path, reading: Reading, _: MemoryOrScratch) -> Stored:
    found: list[Any] = []
    h5py.File(path, "r").visititems(lambda _, item: found.append(item))
    datasets = [item for item in found if isinstance(item, h5py.Dataset)]
    volumes = [item for item in datasets if item.ndim >= 3] or [item for item in datasets if _axes(item)]
    if not volumes:
        raise VolumeError("holds no dataset of three or more axes")
    images = [((item.name[1:], item.name), f"{item.dtype} {item.shape}", item) for item in volumes]
    dataset = choose_image(images, reading.series, "datasets")
    if len(tags := _axis_tags(dataset)) not in (0, dataset.ndim) and not reading.input_axes:
        raise VolumeError(
            f"has the shape {dataset.shape}, and its axistags name {len(tags)} axes. --input-axes says what they are"
        )
    return Stored(dataset, _axes(dataset), steps=_steps(dataset))


def _axis_tags(dataset: Any) -> list[dict[str, Any]]:
    """Return ilastik's description of each axis, if there is one."""
    return _json(dataset, "axistags").get("axes", [])


def _axes(dataset: Any) -> str | None:
    fitting = (names for names in _listed_names(dataset) if len(names) == dataset.ndim)
    return next(filter(None, map(named_axes, fitting)), None)


def _listed_names(dataset: Any) -> Iterator[list[str]]:
    """Yield each list of names that a dataset has for its axes: ilastik's, the attributes', and netCDF's scales'."""
    yield [tag["key"] for tag in _axis_tags(dataset)]
    yield from (_names(dataset.attrs[name]) for name in _AXIS_ATTRIBUTES if name in dataset.attrs)
    yield [scale.name.rpartition("/")[2] for axis in dataset.dims for scale in axis.values()[:1]]


def _names(attribute: Any) -> list[str]:
    """Split an array of names, a text such as "z,y,x", or one such as "zyx"."""
    names = list(map(_text, np.ravel(attribute)))
    if len(names) != 1:
        return names
    words = "".join(letter if letter.isalnum() else " " for letter in names[0]).split()
    return words if len(words) > 1 else list("".join(words))


def _steps(dataset: Any) -> dict[str, float]:
    """Return the spacing in millimetres, from Fiji's attribute or else from ilastik's."""
    if micrometres := list(np.ravel(dataset.attrs.get("element_size_um", ())))[:3]:
        return {axis: float(step) / 1e3 for axis, step in zip("zyx"[-len(micrometres) :], micrometres, strict=True)}
    tags = _axis_tags(dataset)
    units = {axis: millimetres(name) for axis, name in _json(dataset, "axis_units").items()} if tags else {}
    return {tag["key"]: tag.get("resolution", 0) * unit for tag in tags if (unit := units.get(tag["key"]))}


def _json(dataset: Any, name: str) -> dict[str, Any]:
    """Return an attribute that holds a JSON object, or an empty one if it is absent or of another kind."""
    text = "".join(map(_text, np.ravel(dataset.attrs.get(name, ""))))
    try:
        return json.loads(text) if text.lstrip().startswith("{") else {}
    except ValueError as error:
        raise VolumeError(f"has an attribute {name!r} that is not valid JSON: {error}") from error


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

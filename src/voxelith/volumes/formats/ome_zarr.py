"""Parses and builds OME-Zarr's metadata. Versions 0.1 to 0.5 are read, and 0.5 is written."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from voxelith.errors import VolumeError, VolumeWarning
from voxelith.volumes.arrays.pieces import Sliceable
from voxelith.volumes.axis_names import USUAL_NAMES, named_axes
from voxelith.volumes.geometry import Geometry, millimetres
from voxelith.volumes.labels import colour
from voxelith.volumes.statistics import value_range
from voxelith.volumes.stored import Stored
from voxelith.volumes.time_steps import in_seconds
from voxelith.volumes.volume import Volume

_ROLES = {"time": "t", "channel": "c"}
_MOST_PIECES = 64  # of each channel, that are read to find its range


def multiscales(group: Any) -> list[Any]:
    """Return the descriptions of the pyramids in a group. Each lists its levels as `datasets`, the finest first."""
    return list(group.attrs.get("ome", group.attrs).get("multiscales", ()))


def read_level(array: Any, group: Any, image: Mapping[str, Any], level: Mapping[str, Any]) -> Stored:
    """Give an array the axes, spacing and origin that it has as this level of this pyramid in a group."""
    if "coordinateSystems" in image and "axes" not in image:
        raise VolumeError("is OME-Zarr of a version after 0.5, which Voxelith does not read")
    listed = image.get("axes") or "tczyx"[-array.ndim :]  # Before version 0.3 the axes were always these.
    axes: list[Any] = [{"name": axis} if isinstance(axis, str) else axis for axis in listed]
    if len(axes) != array.ndim:
        raise VolumeError(f"names {len(axes)} axes, and its array has the shape {array.shape}")
    letters = _letters(axes)
    transformations = [step for owner in (level, image) for step in owner.get("coordinateTransformations", ())]
    scale, origin = _placement(transformations, array.ndim)
    spatial = {letter: axis for axis, letter in enumerate(letters) if letter in USUAL_NAMES}
    units = {letter: millimetres(axes[axis].get("unit")) for letter, axis in spatial.items()}
    has_unit = all(units.values())
    factors = {letter: unit if unit and has_unit else 1 for letter, unit in units.items()}
    steps = {letter: scale[axis] * factors[letter] for letter, axis in spatial.items()}
    origins = {letter: origin[axis] * factors[letter] for letter, axis in spatial.items()}
    thickness = min(factors.values(), default=1)  # A 2-D image is one unit thick, as in ImageJ and ITK.
    names = {letter: axes[axis]["name"] for letter, axis in spatial.items()}
    time = letters.find("t")
    time_unit = axes[time].get("unit") if time >= 0 else None
    return Stored(
        array,
        letters,
        None,
        steps,
        origins,
        has_unit,
        axis_names=names,
        thickness=thickness,
        time_step=in_seconds(scale[time], time_unit) if time_unit else None,
        channel_names=_channel_names(group),
    )


def _channel_names(group: Any) -> list[str]:
    """Return the channels' labels. They are among the hints for viewers, so a fault in those stops no reading."""
    try:
        return [str(channel.get("label") or "") for channel in group.attrs.get("ome", group.attrs)["omero"]["channels"]]
    except (KeyError, TypeError, AttributeError):
        return []


def _letters(axes: Sequence[Mapping[str, Any]]) -> str:
    """Return a letter for each axis, by its type and then its name. Failing those, the spatial axes are the last."""
    names = [_ROLES.get(axis.get("type", ""), axis["name"]) for axis in axes]
    spatial = [n for n, axis in enumerate(axes) if axis.get("type") == "space"]
    if len(spatial) in (2, 3):
        letters = [name if name in _ROLES.values() else "?" for name in names]
        found = named_axes(names[n] for n in spatial) or "?"
        for n, letter in zip(spatial, found if set(found) <= set(USUAL_NAMES) else "zyx"[-len(spatial) :], strict=True):
            letters[n] = letter
        return "".join(letters)
    return named_axes(names) or "zyx"[-len(axes) :].rjust(len(axes), "?")


def _placement(transformations: Sequence[Mapping[str, Any]], rank: int) -> tuple[list[float], list[float]]:
    """Compose transformations into a scale and an origin for each axis. A scale of 0 is an unknown one."""
    scale, origin = [1.0] * rank, [0.0] * rank
    for step in transformations:
        if step.get("type") != "identity" and len(step.get("scale", step.get("translation", ()))) != rank:
            message = f"The OME-Zarr transformation {step} has no number for each axis, so the spacing is unknown."
            warnings.warn(message, VolumeWarning, stacklevel=2)
            return [0.0] * rank, origin
        factors, shifts = step.get("scale", [1] * rank), step.get("translation", [0] * rank)
        scale = [size * factor for size, factor in zip(scale, factors, strict=True)]
        origin = [at * factor + shift for at, factor, shift in zip(origin, factors, shifts, strict=True)]
    return scale, origin


def metadata_for(volume: Volume, levels: Sequence[Geometry], coarsest: Sliceable) -> Mapping[str, Any]:
    """Return the metadata of an image whose levels have these geometries. It has no place for a rotation.

    `coarsest` has the voxels of the last level.
    """
    geometry = volume.geometry
    unit = {"unit": "millimeter" if geometry.unit == "mm" else "micrometer"} if geometry.has_spacing else {}
    axes = [
        {"name": "t", "type": "time", **({"unit": "second"} if volume.time_step else {})},
        {"name": "c", "type": "channel"},
        *({"name": name, "type": "space", **unit} for name in geometry.axis_names or USUAL_NAMES),
    ]
    image = {
        "name": "image" if volume.label_names is None else "labels",
        "axes": axes[-len(volume.data.shape) :],
        "datasets": [
            {"path": str(index), "coordinateTransformations": _transformations(volume, level)}
            for index, level in enumerate(levels)
        ],
    }
    metadata: dict[str, Any] = {"version": "0.5", "multiscales": [image]}
    if names := volume.label_names:
        colours = [{"label-value": value, "rgba": [*colour(value), 255 if value else 0]} for value in names]
        properties = [{"label-value": value, "name": name or f"Label {value}"} for value, name in names.items()]
        metadata["image-label"] = {"colors": colours, "properties": properties}
    if volume.channel_names:
        metadata["omero"] = {"channels": _channels(volume.channel_names, Volume(coarsest).channels)}
    return metadata


def _transformations(volume: Volume, level: Geometry) -> list[dict[str, Any]]:
    """Return a level's scale and any translation, in the unit of the finest level."""
    rank, factor = len(volume.data.shape), volume.geometry.units_per_millimetre
    scale = [volume.time_step or 1.0, 1.0, *(level.spacing * factor).tolist()][-rank:]
    translation = [0.0, 0.0, *(level.origin * factor).tolist()][-rank:]
    shift = [{"type": "translation", "translation": translation}] if any(translation) else []
    return [{"type": "scale", "scale": scale}, *shift]


def _channels(names: Sequence[str], channels: Sequence[Sliceable]) -> list[dict[str, Any]]:
    """Describe the channels. A name cannot stand alone: each also needs a colour, and a range of values to show."""
    described = []
    for index, (name, channel) in enumerate(zip(names, channels, strict=True)):
        found = value_range(channel, _MOST_PIECES)
        low = found.low if found.low <= found.high else 0  # It may have no finite value.
        high = found.high if found.high > low else low + 1
        tint = bytes(colour(index + 1)).hex().upper() if len(names) > 1 else "FFFFFF"
        window = {"min": low, "max": high, "start": low, "end": high}
        described.append({"label": name, "color": tint, "window": window, "active": True})
    return described

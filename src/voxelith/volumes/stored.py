"""Makes a volume of an array as a file stores it.

Each axis gets a letter, from the file or from the user's options. The letters decide which axes are spatial, which is
time and which the channels. Where that stays ambiguous, the error names the option that settles it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from voxelith.arguments import flag
from voxelith.errors import ArgumentError, VolumeError
from voxelith.shapes.dtypes import DType, is_supported
from voxelith.shapes.limits import LONGEST_AXIS, MOST_ELEMENTS
from voxelith.volumes.arrays.pieces import Sliceable
from voxelith.volumes.arrays.views import Stacked, arranged, converted, layers
from voxelith.volumes.axis_names import USUAL_NAMES
from voxelith.volumes.geometry import Geometry, parse_orientation
from voxelith.volumes.options import number, numbers, parse_spacing
from voxelith.volumes.volume import Volume

_Item = TypeVar("_Item")
_SPATIAL = "zyxijk"
_MOST_LISTED = 12
_MOST_CHANNELS = 1 << 16


@dataclass(frozen=True)
class Reading:
    """The user's options for reading a volume. They settle what a file leaves open or gets wrong."""

    series: str | int | None = None  # which of the images in a file or folder
    frame: int | str | None = None  # which time point, or "all" for a series
    channel: int | Sequence[int] | str | None = None  # which channels, or "each" for all of them, to be run in turn
    input_axes: str | None = None  # a letter for each stored axis: t, c, and z, y, x or y, x or i, j, k
    input_spacing: float | Sequence[float] | str | None = None
    input_orient: str | None = None
    fill_gaps: bool = False  # whether to interpolate unevenly spaced slices onto an even grid

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, parse(name, value))


def _parse_frame(name: str, value: object) -> Any:
    if isinstance(value, str) and value.lower() == "all":
        return "all"
    return number(name, value, int, "an index from 0, or all", lambda index: index >= 0)


def _parse_channel(name: str, value: object) -> Any:
    if isinstance(value, str) and value.lower() == "each":
        return "each"
    return numbers(name, value, int, "indices from 0, or each", lambda index: index >= 0)


def _parse_axes(name: str, value: object) -> str:
    letters = value.lower() if isinstance(value, str) else ""
    spatial = set(letters) - set("tc")
    if len(set(letters)) != len(letters) or spatial not in (set("zyx"), set("yx"), set("ijk")):
        raise ArgumentError(
            f"{name} takes z, y and x, with any t and c, in the file's order, as in czyx, not {value!r}. "
            "A 2-D image has no z."
        )
    return letters


_PARSERS: dict[str, Any] = {
    "series": lambda _, value: str(value),
    "frame": _parse_frame,
    "channel": _parse_channel,
    "input_axes": _parse_axes,
    "input_spacing": parse_spacing,
    "input_orient": parse_orientation,
    "fill_gaps": partial(flag, "reading"),
}


@dataclass(frozen=True)
class Stored:
    """An array as a file stores it, with what the file says of its axes.

    `axes` has a letter for each axis, as `input_axes` has, or ? where the file does not say. Without a `geometry`,
    `steps` and `origins` give the known spacing and origin by letter, in millimetres if `has_unit`.
    """

    array: Sliceable
    axes: str | None = None
    geometry: Geometry | None = None
    steps: Mapping[str, float] = field(default_factory=dict)
    origins: Mapping[str, float] = field(default_factory=dict)
    has_unit: bool = True
    files: Sequence[Path] = ()  # all the files that were read, if that is not just the one that was named
    axis_names: Mapping[str, str] = field(default_factory=dict)  # by letter, if the file has other names for z, y and x
    thickness: float | None = None  # the step along the axis that a 2-D image lacks
    may_misname_depth: bool = False  # TIFF writers call a third axis channels or time unless they are told otherwise
    time_step: float | None = None  # in seconds, along the axis that the file calls time or would have it on
    channel_names: Sequence[str] = ()  # along the axis that the file calls channels


def choose_image(images: Sequence[tuple[Sequence[str], str, _Item]], series: object, what: str) -> _Item:
    """Return the one image that `series` names, or raise an error that lists the choices.

    Each entry of `images` is (names, description, image). Its first name is the one to show, and wins over other
    entries' later names. `what` is the plural that the message calls them by.
    """
    found = [image for image in images if series is None or series == image[0][0]]
    found = found or [image for image in images if series in image[0]]
    if len(found) == 1:
        return found[0][2]
    listing = "; ".join(f"{names[0]!r} ({text})" for names, text, _ in (found or images)[:_MOST_LISTED])
    listing += "; and more" * (len(found or images) > _MOST_LISTED)
    cause = f"holds {len(found)} {what}" if found else f"has none named {series!r} among its {what}"
    raise VolumeError(f"{cause}. --series picks one of: {listing}")


def check_grid(shape: tuple[int, ...], dtype: DType) -> None:
    if not is_supported(dtype) or min(shape, default=1) < 1:
        raise VolumeError(f"is not a grid of real numbers: it holds {dtype} {shape}")
    if math.prod(shape) > MOST_ELEMENTS or max(shape, default=0) > LONGEST_AXIS:
        raise VolumeError(f"has the shape {shape}, and the limits are 2^48 on an axis and 2^56 elements")


def as_volume(stored: Stored, reading: Reading, channels: int | None) -> Volume:
    """Pick the time points and the channels of a stored array, and return them as a volume.

    Where no option says what an unnamed axis is, it is taken for channels. That is an error if the network takes
    another number of `channels`.
    """
    shape, dtype = tuple(stored.array.shape), stored.array.dtype
    check_grid(shape, dtype)
    letters = _axis_letters(stored, reading, channels)
    spatial = [axis for axis, letter in enumerate(letters) if letter in _SPATIAL]
    time, channel = _time_and_channel(shape, letters, reading, channels)
    frame = reading.frame if isinstance(reading.frame, int) else 0
    if frame >= (frames := 1 if time is None else shape[time]):
        raise VolumeError(f"has {frames} time point(s), counted from 0, so there is no --frame {frame}")
    is_series = reading.frame == "all" and time is not None
    fixed = {} if time is None or is_series else {time: frame}
    data = arranged(stored.array, [channel, *[time] * is_series, *[None] * (3 - len(spatial)), *spatial], fixed=fixed)
    chosen = _chosen_channels(reading, data.shape[0])
    if len(chosen) == 1:
        data = arranged(data, [*[None] * is_series, *range(1, len(data.shape))], fixed={0: chosen[0]})
    elif isinstance(reading.channel, tuple):
        data = Stacked(list(map(layers(data).__getitem__, chosen)))
    if is_series:
        data = arranged(data, [1, 0, 2, 3, 4])
    return Volume(
        converted(data, dtype.newbyteorder("=")),
        _geometry(stored, letters, reading),
        time_step=stored.time_step if is_series and _is_files_axis(stored, time, "t?") else None,
        channel_names=_channel_names(stored, channel, chosen),
    )


def _chosen_channels(reading: Reading, count: int) -> Sequence[int]:
    chosen = reading.channel if isinstance(reading.channel, tuple) else range(count)
    if len(chosen) > _MOST_CHANNELS:
        raise VolumeError(f"has {len(chosen):,} channels, and the limit is {_MOST_CHANNELS:,}. --channel picks some")
    if max(chosen) >= count:
        raise VolumeError(f"has {count} channel(s), counted from 0, so there is no --channel {max(chosen)}")
    return chosen


def _is_files_axis(stored: Stored, axis: int | None, letters: str) -> bool:
    """Tell whether this is the axis that the file gives the first of these letters that it uses.

    What a file says of its time or its channels holds for no other axis, whatever --input-axes makes of that.
    """
    own = stored.axes or ""
    return axis == next((own.index(letter) for letter in letters if letter in own), -1)


def _channel_names(stored: Stored, axis: int | None, chosen: Sequence[int]) -> list[str] | None:
    count = 1 if axis is None else stored.array.shape[axis]
    if len(stored.channel_names) != count or not (axis is None or _is_files_axis(stored, axis, "c")):
        return None
    names = [stored.channel_names[index] for index in chosen]
    return names if any(names) else None


def _axis_letters(stored: Stored, reading: Reading, channels: int | None) -> str:
    """Return a letter for each stored axis. If the file names no depth, an unnamed axis or time may become it."""
    shape = tuple(stored.array.shape)
    if given := reading.input_axes:
        if len(given) > len(shape) or any(size > 1 for size in shape[len(given) :]):
            raise VolumeError(f"has the shape {shape}, which --input-axes {given} does not fit")
        places = ([letter in _SPATIAL for letter in each[: len(given)]] for each in (given, stored.axes or given))
        if stored.geometry and len(set(map(tuple, places))) > 1:
            raise VolumeError(f"has the axes {stored.axes}: --input-axes cannot move those that its geometry describes")
        return given.ljust(len(shape), "?")
    letters = stored.axes or _default_letters(shape)
    if reading.frame == "all" and letters == "??zyx" and min(shape[:2]) > 1:  # This is how a series is written.
        return "tczyx"
    if sum(letter in _SPATIAL for letter in letters) == 3:
        return letters
    others = [axis for axis, letter in enumerate(letters) if letter not in _SPATIAL and shape[axis] > 1]
    depths = [axis for axis in others if letters[axis] == "?"]
    if not depths and _has_no_depth({letters[axis]: shape[axis] for axis in others}, reading, channels):
        return letters
    if not depths and (reading.frame is None or stored.may_misname_depth):  # A video's frames are its depth.
        depths = [axis for axis in others if letters[axis] == "t"]
    if len(depths) == 1:
        return letters[: depths[0]] + ("k" if letters[depths[0]] == "t" else "z") + letters[depths[0] + 1 :]
    if depths or (others and stored.may_misname_depth):
        raise VolumeError(
            f"has the shape {shape} and calls its axes {letters}, so it has no depth. "
            f"--input-axes says what they are, as in {'tczyx'[-len(shape) :]}, or without z for a 2-D image"
            + f". The network takes {channels} channel(s), and --channel each runs it on each"
            * (channels == 1)
        )
    return letters


def _has_no_depth(sizes: Mapping[str, int], reading: Reading, channels: int | None) -> bool:
    """Tell whether the options or the network bear out a file whose only other axes are time and channels."""
    if "t" in sizes:
        return reading.frame == "all"
    return "c" in sizes and (reading.channel == "each" or channels == sizes["c"])


def _default_letters(shape: tuple[int, ...]) -> str:
    """Return the letters for an array that names no axes.

    The spatial ones are last, but for trailing axes of length 1.
    """
    if len(shape) < 2:
        raise VolumeError(f"has the shape {shape}, and a volume needs three axes, or two for one slice")
    if len(shape) == 2:
        return "yx"
    rank = len(shape)
    while rank > 3 and shape[rank - 1] == 1 and any(size > 1 for size in shape[: rank - 3]):
        rank -= 1
    return ("?" * (rank - 3) + "zyx").ljust(len(shape), "?")


def _time_and_channel(
    shape: tuple[int, ...], letters: str, reading: Reading, channels: int | None
) -> tuple[int | None, int | None]:
    """Return the time axis and the channel axis, with None for one that the array lacks."""
    others = [(letter, axis) for axis, letter in enumerate(letters) if letter not in _SPATIAL and shape[axis] > 1]
    roles = dict(others)
    if len(roles) < len(others) or len(roles) > 2:
        raise VolumeError(
            f"has the shape {shape}, and does not say which axis is time and which the channels. "
            "--input-axes says so, as in tczyx"
        )
    if (unnamed := roles.pop("?", None)) is not None:
        is_time = "c" in roles or ("t" not in roles and reading.frame is not None)
        if not roles and not is_time and not reading.channel and channels not in (None, shape[unnamed]):
            raise VolumeError(
                f"has the shape {shape}, whose axis of {shape[unnamed]} may be time or channels, and the network takes "
                f"{channels} channel(s). --frame N picks a time point and --frame all takes them in turn, --channel N "
                "and --channel each do so for channels, and --input-axes says what each axis is"
            )
        roles["t" if is_time else "c"] = unnamed
    if "t" in roles and reading.frame is None:
        raise VolumeError(
            f"has {shape[roles['t']]} time points, in the shape {shape}. --frame N picks one, --frame all takes "
            "them in turn, and --input-axes with a c for that axis makes them channels"
        )
    return roles.get("t"), roles.get("c")


def _geometry(stored: Stored, letters: str, reading: Reading) -> Geometry:
    present = [letter for letter in letters if letter in _SPATIAL]
    absent = [letter for letter in USUAL_NAMES if letter not in present][: 3 - len(present)]
    spatial = absent + present
    steps = [stored.steps.get(axis, stored.thickness if axis in absent else None) for axis in spatial]
    origins = [stored.origins.get(axis, 0) for axis in spatial]
    geometry = stored.geometry or Geometry.of_spacing(steps, origins, stored.has_unit)
    if set(spatial) == set(USUAL_NAMES) and (reading.input_axes or stored.axes) and "i" not in (stored.axes or ""):
        geometry = replace(geometry, axis_names=tuple(stored.axis_names.get(letter, letter) for letter in spatial))
    geometry = replace(geometry, is_scan="i" in letters + (stored.axes or ""))
    if isinstance(reading.input_spacing, tuple):
        geometry = geometry.with_spacing(reading.input_spacing)
    return geometry.with_orientation(reading.input_orient) if reading.input_orient else geometry

"""How a network is meant to be used: its input's preparation, its windows, and what its scores mean."""

from __future__ import annotations

import json
import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from voxelith.arguments import flag, is_sequence, listed
from voxelith.errors import ArgumentError, ModelError
from voxelith.formats.metadata import SETTINGS
from voxelith.volumes.arrays.resampling import INTERPOLATIONS
from voxelith.volumes.arrays.windows import BLENDS, NnunetWindows, SlidingWindows
from voxelith.volumes.geometry import parse_orientation
from voxelith.volumes.options import number, numbers, parse_spacing, per_axis
from voxelith.volumes.scaling import Scale

OUTPUTS, ACTIVATIONS = ("raw", "probabilities", "labels"), ("softmax", "sigmoid")
LAYOUTS, RESTORES = ("channels_first", "channels_last"), ("labels", "scores")
DTYPES = ("uint8", "uint16", "uint32", "int8", "int16", "int32", "float16", "float32", "float64")
CONVENTIONS, COARSE_AXES = ("nnunet", "nnunet-tiff"), ("auto", "always", "never")
_VERSION = 3
_SINCE_VERSION_2 = {"crop", "layout", "slice_axis", "restore", "largest_component", "fill_holes", "unscale", "dtype"}
_SINCE_VERSION_3 = {"convention", "coarse_axis", "largest_of"}
FOR_ALL_STAGES = ("nan", "orient", "mirror", "overlap", "blend")  # A change to these applies to the whole of a cascade.
_OVERLAP, _BLEND = 0.25, "constant"
_LARGEST_SIZE, _LARGEST_LABEL = 2**48, 2**32 - 1


@dataclass(frozen=True, repr=False, kw_only=True)
class Settings:
    """The settings with which a network is meant to be used. None leaves a setting out.

    Each setting also takes the text of its command-line flag, so `size="256,256,128"` will do.
    """

    nan: float | None = None  # the value that takes the place of NaN and infinities
    orient: str | None = None
    spacing: float | Sequence[float] | str | None = None  # in millimetres
    size: int | Sequence[int] | None = None
    interpolation: str | None = None
    fill: float | None = None  # the value of the voxels that `size` pads with
    scale: str | Sequence[str] | None = None  # one rule, or one for each channel
    axes: str | None = None
    window: int | Sequence[int] | None = None
    overlap: float | Sequence[float] | None = None
    blend: str | None = None
    mirror: bool | Sequence[int] | None = None
    output: str | None = None
    output_name: str | int | None = None  # the name or index of one among a network's several outputs
    activation: str | None = None
    threshold: float | None = None
    label_values: Sequence[int] | None = None  # the value to write for each label, from label 0 on
    label_names: Sequence[str] | Mapping[int, str] | None = None  # for each label from 0, or by the value written
    crop: str | None = None
    layout: str | None = None  # of the network's own tensors
    slice_axis: str | int | None = None  # along which a 2-D network's slices follow each other
    restore: str | None = None  # what is brought back to the input's grid after resampling
    largest_component: bool | None = None
    fill_holes: bool | None = None
    unscale: bool | None = None
    dtype: Any = None  # of the result
    convention: str | None = None  # the tool whose reading, resampling and windows are reproduced
    coarse_axis: str | None = None  # when nnU-Net's resampling takes the nearest slice along the coarsest axis
    largest_of: Sequence[int | Sequence[int] | str] | None = None  # groups of values that keep their largest component

    def __post_init__(self) -> None:
        for name, value in self.as_dict().items():
            is_cleared = isinstance(value, str) and value.lower() == "none"
            object.__setattr__(self, name, None if is_cleared else _PARSERS[name](name, value))

    def as_dict(self) -> dict[str, Any]:
        """Return the settings that are set, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def overridden(self, **changes: Any) -> Settings:
        """Return a copy with these changes. A value of None changes nothing, and "none" leaves a setting out."""
        for name in (name for name in changes if name not in _PARSERS):
            raise ArgumentError(f"There is no option {name!r}. The settings are {', '.join(_PARSERS)}.")
        kept, changes = self.as_dict(), {name: value for name, value in changes.items() if value is not None}
        new = Settings(**changes)
        if "window" in changes and new.window is None:
            kept |= {"overlap": None, "blend": None}
        if "output" in changes and (new.output or "raw") != (self.output or "raw"):  # The dtype suited the old one.
            kept["dtype"] = None
        count = len(self.label_values or new.label_values or ())
        pairs = list(zip(self.label_values or range(count), new.label_values or range(count), strict=False))
        if "label_values" in changes and isinstance(names := self.label_names, Mapping):  # Names stay with their class.
            kept["label_names"] = {value: names[old] for old, value in pairs if old in names} if count else names
        if "label_values" in changes and self.largest_of:  # So do the groups.
            groups: Any = self.largest_of
            kept["largest_of"] = [[dict(pairs).get(value, value) for value in group] for group in groups]
        return Settings(**kept | changes)

    @property
    def _is_flat(self) -> bool:
        """Whether the spacing or the size has two numbers, which are for the slices of a 2-D network."""
        return 2 in (len(listed(self.spacing)), len(listed(self.size)))

    def _windows(self, size: Sequence[int]) -> SlidingWindows:
        """Return the sliding windows that the settings describe. Without a `window`, they have this size."""
        rank = len(size)

        def per_axis(name: str, given: Any) -> tuple[Any, ...]:
            if isinstance(given, tuple) and len(given) != rank:
                raise ArgumentError(f"{name} needs one number, or one for each of {rank} axes, not {given}.")
            return given if isinstance(given, tuple) else (given,) * rank

        axes = self.mirror if isinstance(self.mirror, tuple) else range(rank * bool(self.mirror))
        if not all(-rank <= axis < rank for axis in axes):
            raise ArgumentError(f"mirror counts the spatial axes from 0 to {rank - 1}, not {self.mirror}.")
        overlap = per_axis("overlap", _OVERLAP if self.overlap is None else self.overlap)
        if self.window is None and (set(overlap), self.blend or _BLEND) != ({_OVERLAP}, _BLEND):
            raise ArgumentError("overlap and blend are for sliding windows, so give a window too.")
        mirror = tuple(sorted({axis % rank for axis in axes}))
        kind = NnunetWindows if self.convention else SlidingWindows
        return kind(per_axis("window", self.window or tuple(size)), overlap, self.blend or _BLEND, mirror)

    def _labels(self, count: int) -> dict[int, str]:
        """Return the values that a network's labels are written as, each with its name or an empty string."""
        values, names = self.label_values or range(count), self.label_names or {}
        for name, given in {"label_values": values, "label_names": names}.items():
            if not isinstance(given, Mapping) and len(given) != count:
                raise ArgumentError(
                    f"{name} has {len(given)} entries, but there are {count} labels, counting the background."
                )
        groups: Any = self.largest_of or ()
        if unknown := sorted(set().union(*groups) - set(values)):
            raise ArgumentError(f"largest_of names the value {unknown[0]}, which no label is written as.")
        if isinstance(names, Mapping):
            if unknown := sorted(set(names) - set(values)):
                raise ArgumentError(f"label_names names the value {unknown[0]}, which no label is written as.")
            return {value: names.get(value, "") for value in sorted(values)}
        joined: dict[int, dict[str, None]] = {value: {} for value in sorted(values)}
        for value, name in zip(values, names, strict=True):
            joined[value][name] = None
        return {value: " + ".join(filter(None, own)) for value, own in joined.items()}

    def _as_metadata(self) -> dict[str, str]:
        """Return them in the earliest version that can hold them, so that earlier releases open what they can run."""
        own = self.as_dict()
        version = 2 if _SINCE_VERSION_2 & own.keys() or isinstance(self.scale, tuple) or self._is_flat else 1
        version = 3 if _SINCE_VERSION_3 & own.keys() or {"rgb", "zscore:nonzero"} & {*listed(self.scale)} else version
        return {SETTINGS: json.dumps({"version": version, **own})} if own else {}

    @staticmethod
    def _of_metadata(metadata: Mapping[str, str]) -> Settings:
        try:
            stored = json.loads(metadata.get(SETTINGS, f'{{"version": {_VERSION}}}'))
            if (version := stored.pop("version")) > _VERSION:
                raise ModelError(f"a newer Voxelith saved its settings, in version {version}.")
            return Settings().overridden(**stored)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ModelError(f"its settings, under {SETTINGS!r}, are damaged: {error}") from error

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in self.as_dict().items())})"


def _choice(choices: Sequence[str], name: str, value: object) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value


def _axes(name: str, value: object) -> str:
    if not isinstance(value, str) or sorted(value.lower()) != list("ijk"):
        raise ArgumentError(f"{name} takes the letters i, j and k in some order, as in kji, not {value!r}.")
    return value.lower()


def _scale(_: str, value: Any) -> str | tuple[str, ...] | None:
    rules = tuple(
        "none" if str(rule).lower() == "none" else str(Scale.parse(rule)) for rule in listed(value) or [value]
    )
    return None if set(rules) == {"none"} else rules if len(rules) > 1 else rules[0]


def _layout(name: str, value: object) -> str:
    text = str(value).replace("-", "_")
    return _choice(
        LAYOUTS, name, text if text in LAYOUTS else f"channels_{text}" if text in ("first", "last") else value
    )


def _slice_axis(name: str, value: object) -> str:
    if (text := str(value).lower()) not in tuple("ijkzyx012"):
        raise ArgumentError(f"{name} takes i, j or k, which are the axes 0, 1 and 2, or z, y or x, not {value!r}.")
    return "ijk"[int(text)] if text.isdecimal() else text


def _switch(name: str, value: object) -> bool | None:
    return flag("settings", name, value) or None


def _dtype(name: str, value: Any) -> str:
    is_numpys = isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.number))
    return _choice(DTYPES, name, np.dtype(value).name if is_numpys else value)


def _one_or_each(name: str, value: object, **how: Any) -> Any:
    found = numbers(name, value, **how)
    return found if len(found) > 1 or is_sequence(value) else found[0]


def _mirror(name: str, value: Any) -> bool | tuple[int, ...]:
    if isinstance(value, bool | np.bool_) or (isinstance(value, str) and value == "all"):
        return bool(value)
    if is_sequence(value) and not len(value):
        return False
    return numbers(name, value, int, "all, or the numbers of axes", lambda _: True)


def _output_name(name: str, value: object) -> str | int:
    return value if isinstance(value, str) else number(name, value, int, "a name or an index", lambda index: index >= 0)


def _label_names(name: str, value: Any) -> tuple[str, ...] | dict[int, str]:
    if not isinstance(value, Mapping) and not is_sequence(value):
        raise ArgumentError(f"{name} takes a list of names, or a mapping from values to names, not {value!r}.")
    for text in value.values() if isinstance(value, Mapping) else value:
        if not isinstance(text, str) or any(
            unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") for letter in text
        ):
            raise ArgumentError(f"{name}: a name must be one line of text, not {text!r}.")
    if isinstance(value, Mapping):
        return {number(name, key, int, "whole numbers as keys", _is_label): str(text) for key, text in value.items()}
    return tuple(map(str, value))


def _groups(name: str, value: object) -> tuple[tuple[int, ...], ...] | None:
    if list(map(str, groups := listed(value))) == ["none"]:
        return None
    return (
        tuple(numbers(name, group, int, "groups of label values, such as 1,2", _is_label) for group in groups) or None
    )


def _is_label(value: int) -> bool:
    return 0 <= value <= _LARGEST_LABEL


_SIZES: dict[str, Any] = {"kind": int, "wanted": "whole numbers from 1", "accepts": lambda n: 1 <= n <= _LARGEST_SIZE}
_finite = partial(number, kind=float, wanted="a finite number", accepts=math.isfinite)
_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "nan": _finite,
    "orient": parse_orientation,
    "spacing": partial(parse_spacing, may_be_flat=True),
    "size": partial(per_axis, may_be_flat=True, **_SIZES),
    "interpolation": partial(_choice, INTERPOLATIONS),
    "fill": _finite,
    "scale": _scale,
    "axes": _axes,
    "window": partial(_one_or_each, **_SIZES),
    "overlap": partial(
        _one_or_each, kind=float, wanted="shares of the window, from 0 to below 1", accepts=lambda n: 0 <= n < 1
    ),
    "blend": partial(_choice, BLENDS),
    "mirror": _mirror,
    "output": partial(_choice, OUTPUTS),
    "output_name": _output_name,
    "activation": partial(_choice, ACTIVATIONS),
    "threshold": partial(
        number, kind=float, wanted="a probability between 0 and 1", accepts=lambda share: 0 < share < 1
    ),
    "label_values": partial(numbers, kind=int, wanted="whole numbers from 0 to 2^32 − 1", accepts=_is_label),
    "label_names": _label_names,
    "crop": partial(_choice, ["nonzero"]),
    "layout": _layout,
    "slice_axis": _slice_axis,
    "restore": partial(_choice, RESTORES),
    "largest_component": _switch,
    "fill_holes": _switch,
    "unscale": _switch,
    "dtype": _dtype,
    "convention": partial(_choice, CONVENTIONS),
    "coarse_axis": partial(_choice, COARSE_AXES),
    "largest_of": _groups,
}

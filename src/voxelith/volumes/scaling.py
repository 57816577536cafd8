"""Bringing a scan's values into the range that a network was trained on, each channel by itself."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from voxelith.errors import ArgumentError, VolumeError, VolumeWarning
from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.boxes import Box
from voxelith.volumes.arrays.pieces import Mapped, Sliceable
from voxelith.volumes.statistics import Range, mean_and_deviation, percentiles, value_range

SCALES = "minmax, zscore, percentile:LOW,HIGH, percentile:LOW,HIGH,clip, window:LOW,HIGH or window:LOW,HIGH,MEAN,STD"
_COUNTS = {"minmax": (0,), "zscore": (0,), "percentile": (2,), "window": (2, 4)}


@dataclass(frozen=True)
class Scale:
    kind: str
    numbers: tuple[float, ...]
    clips: bool

    @staticmethod
    def parse(text: object) -> Scale:
        kind, _, rest = str(text).lower().replace(" ", "").partition(":")
        words = rest.split(",") if rest else []
        clips = kind == "percentile" and words[-1:] == ["clip"]
        with suppress(ValueError):
            numbers = tuple(map(float, words[: len(words) - clips]))
            low, high, _, deviation = (*numbers, *(0, 1, 0, 1)[len(numbers) :])[:4]
            is_valid = low < high and deviation > 0 and all(map(math.isfinite, numbers))
            if len(numbers) in _COUNTS.get(kind, ()) and is_valid and (kind != "percentile" or 0 <= low < high <= 100):
                return Scale(kind, numbers, clips or kind == "window")
        raise ArgumentError(f"scale takes {SCALES}, with LOW below HIGH, not {text!r}.")

    def __str__(self) -> str:
        words = [repr(number).removesuffix(".0") for number in self.numbers]
        return f"{self.kind}:{','.join(words + ['clip'] * (self.clips and self.kind == 'percentile'))}".rstrip(":")


@dataclass(frozen=True)
class _Map:
    """Takes x to (clip(x × factor) − zero) / unit."""

    zero: float
    unit: float
    limits: tuple[float, ...] | None = None
    factor: float = 1

    def __call__(self, piece: Array) -> Array:
        values = piece.astype(float)
        if self.factor != 1:
            values *= self.factor
        if self.limits:
            np.clip(values, *self.limits, out=values)
        return np.divide(np.subtract(values, self.zero, out=values), self.unit, out=values)


def scaled(data: Sliceable, channels: Sequence[Sliceable], scale: Scale, dtype: DType) -> tuple[Sliceable, list[Range]]:
    """Return the scaled data and each channel's new range."""
    maps, ranges = [], []
    for index, channel in enumerate(channels):
        which, known = f"channel {index} of the volume" if len(channels) > 1 else "the volume", value_range(channel)
        if known.not_finite:
            raise VolumeError(
                f"Scaling needs finite values, but {which} has {known.not_finite:,} voxel(s) that are NaN or infinite. "
                "--nan VALUE replaces them."
            )
        maps.append(_fitted(scale, channel, known, which))
        low, high = maps[-1](np.array([known.low, known.high])).tolist()
        ranges.append(replace(known, low=low, high=high))
        if known.low == known.high:
            message = f"Every voxel of {which} is {known.low:g}, so --scale {scale} makes them all {low:g}."
            warnings.warn(message, VolumeWarning, stacklevel=2)
    return Mapped(data, partial(_apply, maps, dtype), dtype), ranges


def _fitted(scale: Scale, channel: Sliceable, known: Range, which: str) -> _Map:
    if scale.kind == "window":
        low, high, *moments = scale.numbers
        zero, unit = moments or (low, high - low)
        return _Map(zero, unit, (low, high))
    if known.low == known.high:
        return _Map(known.low, 1)
    if math.isinf(known.high - known.low):  # No difference of halves overflows, and halving is exact.
        halves = Mapped(channel, lambda piece, _: piece / 2, float)
        return replace(_fitted(scale, halves, Range(known.low / 2, known.high / 2), which), factor=0.5)
    if scale.kind == "zscore":
        return _Map(*mean_and_deviation(channel, known))
    low, high = percentiles(channel, scale.numbers) if scale.numbers else (known.low, known.high)
    if low == high:
        raise VolumeError(
            f"--scale {scale} needs a range, but both percentiles of {which} are {low:g}. --scale minmax takes the "
            "whole range, and --scale window:LOW,HIGH a fixed one."
        )
    return _Map(low, high - low, (low, high) if scale.clips else None)


def _apply(maps: Sequence[_Map], dtype: DType, piece: Array, box: Box) -> Array:
    if piece.ndim == 3:
        return maps[0](piece).astype(dtype, copy=False)
    result = np.empty_like(piece, dtype)
    for into, channel, index in zip(result, piece, box[0], strict=True):
        into[...] = maps[index](channel)
    return result

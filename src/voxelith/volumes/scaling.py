"""Bringing a scan's values into the range that a network was trained on, each channel by itself."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from voxelith.backends.cpu.kernels.volumes.intensities import IntensityMap, rescale
from voxelith.errors import ArgumentError, VolumeError, VolumeWarning
from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.boxes import Box, shape_of
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, View, empty_in_order, read_piece
from voxelith.volumes.statistics import Range, percentiles, value_range

SCALES = (
    "minmax, zscore, zscore:nonzero, percentile:LOW,HIGH, percentile:LOW,HIGH,clip, window:LOW,HIGH, "
    "window:LOW,HIGH,MEAN,STD or rgb"
)
_COUNTS = {"minmax": (0,), "zscore": (0,), "rgb": (0,), "percentile": (2,), "window": (2, 4)}
_ROUNDING = 1e-12  # of a variance that is the difference of two squares


@dataclass(frozen=True)
class Scale:
    kind: str
    numbers: tuple[float, ...]
    clips: bool
    is_masked: bool = False  # whether only the voxels count that are not 0, or that such voxels enclose

    @staticmethod
    def parse(text: object) -> Scale:
        kind, _, rest = str(text).lower().replace(" ", "").partition(":")
        if (kind, rest) == ("zscore", "nonzero"):
            return Scale(kind, (), False, True)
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
        words = [repr(number).removesuffix(".0") for number in self.numbers] + ["nonzero"] * self.is_masked
        return f"{self.kind}:{','.join(words + ['clip'] * (self.clips and self.kind == 'percentile'))}".rstrip(":")


class Rescaled(View):
    """A volume with a map applied to each channel."""

    def __init__(self, data: Sliceable, maps: Sequence[IntensityMap], dtype: DType, threads: int) -> None:
        super().__init__([data], data.shape, dtype)
        self._maps, self._threads = maps, threads

    def read(self, box: Box) -> Array:
        self.read_into(box, piece := empty_in_order(shape_of(box), self.dtype, self.order))
        return piece

    def read_into(self, box: Box, into: Array) -> None:
        if into.dtype != self.dtype:
            return super().read_into(box, into)
        piece = read_piece(self.sources[0], box)
        for x, index, y in zip(piece, box[0], into, strict=True) if len(box) > 3 else [(piece, 0, into)]:
            rescale(x, self._maps[index], y, self._threads)


def fit(scale: Scale | None, channel: Sliceable, which: str, threads: int, share: float) -> tuple[IntensityMap, Range]:
    """Return the map that a rule gives for a channel, and the channel's new range. `which` names it in messages.

    A masked rule counts only a `share` of the voxels. All others are 0.
    """
    known = value_range(channel, threads=threads)
    if scale is None:
        return IntensityMap(), known
    if known.not_finite:
        raise VolumeError(
            f"Scaling needs finite values, but {which} has {known.not_finite:,} voxel(s) that are NaN or infinite. "
            "--nan VALUE replaces them."
        )
    if scale.kind == "rgb" and not 0 <= known.low <= known.high <= 255:
        raise VolumeError(f"--scale rgb is for values from 0 to 255, and {which} has {known.low:g} to {known.high:g}.")
    if scale.is_masked and 0 < share < 1:  # Zeros add nothing to the sum of the values, or to that of their squares.
        mean = known.mean / share
        variance = (known.deviation**2 - mean**2 * share * (1 - share)) / share
        is_even = variance <= _ROUNDING * mean**2
        found = IntensityMap(mean, math.inf if is_even else math.sqrt(variance))
        return found, Range(found(known.low), found(known.high))
    found = _map_for(scale, channel, known, which)
    if known.low == known.high:
        message = f"Every voxel of {which} is {known.low:g}, so --scale {scale} makes them all {found(known.low):g}."
        warnings.warn(message, VolumeWarning, stacklevel=2)
    return found, Range(found(known.low), found(known.high))


def _map_for(scale: Scale, channel: Sliceable, known: Range, which: str) -> IntensityMap:
    if scale.kind == "window":
        low, high, *moments = scale.numbers
        zero, unit = moments or (low, high - low)
        return IntensityMap(zero, unit, low, high)
    if scale.kind == "rgb":
        return IntensityMap(0, 255)
    if known.low == known.high:
        return IntensityMap(known.low)
    if math.isinf(known.high - known.low):  # No difference of halves overflows, and halving is exact.
        halves = Mapped(channel, lambda piece, _: piece / 2, float)
        return replace(_map_for(scale, halves, value_range(halves), which), factor=0.5)
    if scale.kind == "zscore":
        return IntensityMap(known.mean, known.deviation)
    low, high = percentiles(channel, scale.numbers) if scale.numbers else (known.low, known.high)
    if low == high:
        raise VolumeError(
            f"--scale {scale} needs a range, but both percentiles of {which} are {low:g}. --scale minmax takes the "
            "whole range, and --scale window:LOW,HIGH a fixed one."
        )
    return IntensityMap(low, high - low, *((low, high) if scale.clips else ()))

"""The steps that change a volume's values, each voxel by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from voxelith.backends.cpu.kernels.volumes.intensities import IntensityMap
from voxelith.errors import ArgumentError, DTypeError, OutputError, ShapeError, VolumeError
from voxelith.inference.recipe.cropping import Mask, enclosed_nonzero
from voxelith.inference.recipe.step import Applied, Context, Step
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, Array, DType, is_float
from voxelith.volumes.arrays.boxes import Box
from voxelith.volumes.arrays.pieces import Mapped, piece_bytes
from voxelith.volumes.arrays.views import Stacked
from voxelith.volumes.scaling import Rescaled, Scale, fit
from voxelith.volumes.statistics import statistics_bytes, value_range
from voxelith.volumes.volume import Volume


@dataclass(frozen=True)
class ReplaceNan(Step):
    """Puts a value in place of NaN and infinities."""

    value: float

    def apply(self, volume: Volume, context: Context) -> Applied:
        data = volume.data
        return Applied(volume.like(Mapped(data, self._finite, data.dtype)) if is_float(data.dtype) else volume)

    def _finite(self, piece: Array, _: Box) -> Array:
        return np.where(np.isfinite(piece), piece, piece.dtype.type(self.value))


@dataclass(frozen=True)
class Rescale(Step):
    """Scales each channel by its rule, or all by a single one. If it `is_undone`, results get the old range back."""

    rules: tuple[Scale | None, ...]
    is_undone: bool = False

    def apply(self, volume: Volume, context: Context) -> Applied:
        channels, dtype = volume.channels, FLOAT64 if context.dtype == FLOAT64 else FLOAT32
        rules, maps, ranges = self.for_each(len(channels)), [IntensityMap()] * len(channels), None
        are_masked = [bool(rule and rule.is_masked) for rule in rules]
        mask = enclosed_nonzero(volume, context) if any(are_masked) else None
        if not context.note(piece_bytes(volume.data) + statistics_bytes(volume.data)):
            share = 1 if mask is None else value_range(mask, threads=context.threads).mean
            names = [f"channel {n} of the volume" for n in range(len(channels))] if channels[1:] else ["the volume"]
            fitted = [fit(*each, context.threads, share) for each in zip(rules, channels, names, strict=True)]
            maps, ranges = [mapping for mapping, _ in fitted], [found for _, found in fitted]
            if any(max(-found.low, found.high) > float(np.finfo(dtype).max) for found in ranges):
                raise VolumeError(f"The scaled volume has values too large for the network's {dtype}.")
        undo = partial(_unscaled, maps, context.threads) if self.is_undone else None
        scaled = volume.like(Rescaled(volume.data, maps, dtype, context.threads))
        if mask is not None:
            masked = Mask(mask).apply(scaled, context).volume
            each = [(masked if is_masked else scaled).channels[n] for n, is_masked in enumerate(are_masked)]
            scaled, ranges = masked if all(are_masked) else volume.like(Stacked(each)), None
        return Applied(scaled, undo, ranges=ranges)

    def for_each(self, channels: int) -> tuple[Scale | None, ...]:
        if len(self.rules) not in (1, channels):
            raise ArgumentError(
                f"--scale has {len(self.rules)} rules, and the volume has {channels} channel(s). Give one rule for "
                "all channels, or one for each."
            )
        return self.rules * (channels // len(self.rules))


def _unscaled(maps: Sequence[IntensityMap], threads: int, result: Volume) -> Volume:
    if len(maps) not in (1, count := len(result.channels)):
        raise ShapeError(
            f"--unscale gives each channel of the result the range of the same channel of the input, but the input has "
            f"{len(maps)} channels and the result {count}."
        )
    inverses = [mapping.inverse() for mapping in maps] * (count // len(maps))
    return result.like(Rescaled(result.data, inverses, FLOAT64 if result.data.dtype == FLOAT64 else FLOAT32, threads))


@dataclass(frozen=True)
class Convert(Step):
    """Gives a result its dtype. Values are rounded to the nearest whole number and clipped, but labels must fit."""

    dtype: DType

    def apply(self, volume: Volume, context: Context) -> Applied:
        if names := volume.label_names:
            if is_float(self.dtype):
                raise DTypeError(f"Labels are whole numbers, so --dtype cannot be {self.dtype}.")
            if max(names) > np.iinfo(self.dtype).max:
                raise DTypeError(f"The labels go up to {max(names)}, which --dtype {self.dtype} cannot hold.")
        view = Mapped(volume.data, self._converted, self.dtype)
        view.working_bytes += statistics_bytes(view)
        return Applied(volume.like(view, names))

    def _converted(self, piece: Array, _: Box) -> Array:
        if is_float(self.dtype):
            with np.errstate(over="ignore"):
                converted = piece.astype(self.dtype)
            if (np.isinf(converted) & np.isfinite(piece)).any():
                raise OutputError(f"The result has values too large for --dtype {self.dtype}.")
            return converted
        values, limits = np.rint(piece.astype(float)), np.iinfo(self.dtype)
        if np.isnan(values).any():
            raise OutputError(f"The result has NaN, which --dtype {self.dtype} cannot hold.")
        return np.clip(values, limits.min, limits.max, out=values).astype(self.dtype)

"""Makes a recipe from a model's settings, and applies its first half for a caller."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from voxelith.api.settings import Settings
from voxelith.arguments import listed
from voxelith.errors import ArgumentError, ShapeError
from voxelith.inference.recipe.cleaning import Clean, KeepLargestOf, Relabel
from voxelith.inference.recipe.cropping import CropToNonzero
from voxelith.inference.recipe.intensities import Convert, ReplaceNan, Rescale
from voxelith.inference.recipe.nnunet import ReadAsNnunet, Resize
from voxelith.inference.recipe.prepared import Prepared
from voxelith.inference.recipe.resampling import Resample
from voxelith.inference.recipe.step import Context, Step
from voxelith.inference.recipe.turning import ChooseSlices, OrderAxes, Orient
from voxelith.runtime.budget import Budget
from voxelith.system.cores import default_threads
from voxelith.volumes.arrays.scratch import MemoryOrScratch, Scratch
from voxelith.volumes.scaling import Scale
from voxelith.volumes.volume import Volume


@dataclass(frozen=True)
class Recipe:
    """The steps `before` a network are undone on its result. Then come those `for_labels`, and those `after` all."""

    before: tuple[Step, ...] = ()
    for_labels: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()

    @staticmethod
    def of(settings: Settings, in_slices: bool = False) -> Recipe:
        """Return the recipe that the settings describe, for a 3-D network or one that runs `in_slices`."""
        own: Any = settings  # They are parsed, which their public types do not show.
        slices = ChooseSlices(own.slice_axis) if in_slices or settings._is_flat else None
        nan = None if own.nan is None else ReplaceNan(own.nan)
        crop, interpolation = own.crop and CropToNonzero(), own.interpolation or "linear"
        rescale = own.scale and Rescale(tuple(map(_rule, listed(own.scale))), bool(own.unscale) and _is_raw(settings))
        order = OrderAxes(own.axes or "ijk", slices if in_slices else None) if own.axes or in_slices else None
        before: list[Step | None]
        if own.convention:  # nnU-Net scales before it resamples.
            reading = ReadAsNnunet(own.orient, own.convention == "nnunet-tiff")
            resize = own.spacing and Resize(own.spacing, interpolation, own.coarse_axis or "auto", reading, slices)
            pad = own.size and Resample(None, own.size, fill=own.fill or 0, slices=slices)
            before = [reading, nan, slices, crop, rescale, resize, pad, order]
        else:
            resample = Resample(own.spacing, own.size, interpolation, own.fill or 0, bool(own.scale), slices)
            turn = own.orient and Orient(own.orient)
            before = [nan, turn, slices, crop, (own.spacing or own.size) and resample, rescale, order]
        cleaning, background = (bool(own.largest_component), bool(own.fill_holes)), (own.label_values or [0])[0]
        for_labels: list[Step | None] = [
            own.label_values and Relabel(own.label_values),
            own.largest_of and KeepLargestOf(own.largest_of, background),
            Clean(background, *cleaning) if any(cleaning) else None,
        ]
        after = [own.dtype and Convert(np.dtype(own.dtype))]
        return Recipe(*(tuple(filter(None, steps)) for steps in (before, for_labels, after)))


def _rule(text: str) -> Scale | None:
    return None if text == "none" else Scale.parse(text)


def _is_raw(settings: Settings) -> bool:
    return settings.output in (None, "raw")


def prepare(volume: Any, settings: Settings | None = None, **overrides: Any) -> Prepared:
    """Return a `Volume` or an array as a network with these settings would be fed it.

    The result's `restore` is the way back.
    """
    if not isinstance(settings, Settings | None):
        raise ArgumentError(f"prepare takes a vx.Settings, such as a graph's, not {type(settings).__name__}.")
    recipe = Recipe.of((settings or Settings()).overridden(**overrides))
    if len((source := volume if isinstance(volume, Volume) else Volume(volume)).data.shape) > 4:
        raise ShapeError("prepare takes one time point of a series, such as one of its `frames`.")
    room = MemoryOrScratch(Scratch(), Budget.now(None).holds)
    return Prepared(source, recipe.before, Context(room, default_threads()))

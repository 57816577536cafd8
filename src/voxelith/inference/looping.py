"""Runs each time point of a series, or each channel of a volume, as a case of its own, and joins the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from voxelith.errors import ArgumentError, ShapeError
from voxelith.inference.case import Case, Computing, Prediction, Result
from voxelith.inference.execution import Execution
from voxelith.inference.networks import Networks
from voxelith.inference.recipe.intensities import Rescale
from voxelith.inference.recipe.recipes import Recipe
from voxelith.inference.scores_table import ScoresTable
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.pieces import Sliceable, axis_order, copy_pieces, is_mapped, piece_bytes
from voxelith.volumes.volume import Volume


def case_for(
    networks: Networks, source: Volume, execution: Execution, mask: Sliceable | None, **options: Any
) -> Case | Loop:
    """Return what runs a volume. The options are those of `Case`."""
    is_each = execution.options.reading.channel == "each"
    if is_each and networks.channels not in (None, 1):
        raise ShapeError(f"--channel each is for a network of one channel, and this one takes {networks.channels}.")

    def make_case(volume: Volume, recipe: Recipe) -> Case:
        return Case(networks, volume, execution, mask, recipe=recipe, **options)

    axes = ("frame",) * source.is_series + ("channel",) * (is_each and len(source.channels) > 1)
    return Loop(source, axes, make_case, networks.recipe, execution) if axes else make_case(source, networks.recipe)


class Loop:
    """Stands in for a `Case`, and runs one for each place along the `axes`, which are "frame", "channel" or both.

    The results for a volume's channels follow each other as the channels of one result.
    """

    is_direct = False  # So no caller has a way of `computing` for it, and those arguments are always None.

    def __init__(
        self,
        source: Volume,
        axes: tuple[str, ...],
        make_case: Callable[[Volume, Recipe], Case],
        recipe: Recipe,
        execution: Execution,
    ) -> None:
        if execution.options.is_spread:
            raise ArgumentError("Workers do not loop over time points or channels: pick one with --frame or --channel.")
        self.source, self.axes, self._frames = source, axes, source.frames
        self._make_case, self._recipe, self._execution = make_case, recipe, execution
        self._counts = len(self._frames), len(source.channels) if "channel" in axes else 1
        self._first = self._case(0, 0)
        self._parts = _parts(self._first.outline)
        blanks = [np.broadcast_to(np.zeros((), x.data.dtype), (*self._counts, *x.data.shape)) for x in self._parts]
        self._blanks, self.outline = blanks, self._joined(blanks)

    def check_memory(self, delivering: int, computing: Computing | None = None) -> None:
        held = sum(array.nbytes for array in self._blanks if self._execution.room.holds(array.nbytes))
        self._first.check_memory(max(delivering, piece_bytes(self.source.data)), held=held)

    def run(self, computing: Computing | None = None) -> Prediction:
        joined = self._joined(arrays := list(map(self._new_array, self._blanks)))
        for number, (frame, channel) in enumerate(np.ndindex(self._counts)):
            with self._execution.part(number, math.prod(self._counts)):
                found = self._case(frame, channel).run()
                for array, part, first in zip(arrays, _parts(found), self._parts, strict=True):
                    _check_alike(part, first)
                    copy_pieces(part.data, array[frame, channel, ...])
                if found.labels and not number:  # A report has the ranges of the first part.
                    joined.fed._ranges = found.fed.ranges
                del found, part  # Their memory serves the next part.
        return joined

    def _case(self, frame: int, channel: int) -> Case:
        volume, recipe = self._frames[frame], self._recipe
        if "channel" in self.axes:
            names = volume.channel_names and [volume.channel_names[channel]]
            volume = Volume(volume.channels[channel], volume.geometry, channel_names=names)
            recipe = _for_channel(recipe, channel, self._counts[1])
        return self._make_case(volume, recipe)

    def _new_array(self, like: Array) -> Array:
        """Return room for all parts, with the voxels of each in the order in which the source has them."""
        if self._first.is_table:
            return np.empty(like.shape, like.dtype)
        spatial = (like.ndim - 3 + axis for axis in axis_order(self._frames[0].channels[0]))
        array = self._execution.room.array(like.shape, like.dtype, [*range(like.ndim - 3), *spatial])
        if not is_mapped(array):
            array.fill(0)  # A budget sees only memory that has been touched.
        return array

    def _joined(self, arrays: Sequence[Array]) -> Prediction:
        """Return the prediction for all parts, from arrays that have an axis for the frame and one for the channel."""
        joined, (_, labels, fed) = list(map(self._join, self._parts, arrays)), self._first.outline
        return Prediction(joined[0], joined[-1] if labels and isinstance(joined[-1], Volume) else None, fed)

    def _join(self, part: Result, array: Array) -> Result:
        if isinstance(part, ScoresTable):
            kept: Any = tuple(slice(None) if name in self.axes else 0 for name in ("frame", "channel"))
            return replace(part, data=array[kept], axes=self.axes + part.axes)
        data, names = array.reshape(len(array), -1, *part.grid), part.channel_names
        if "channel" in self.axes:
            count = len(part.channels)
            pairs = product(self.source.channel_names or (), names if count > 1 and names else map(str, range(count)))
            names = [channel if count == 1 else f"{channel} {own}".strip() for channel, own in pairs] or None
        if self.source.is_series:
            return Volume(data, part.geometry, part.label_names, time_step=self.source.time_step, channel_names=names)
        return Volume(data[0], part.geometry, part.label_names, channel_names=names)


def _parts(prediction: Prediction) -> list[Result]:
    """Return the result, and then the labels if they are wanted beside it."""
    result, labels, _ = prediction
    return [result, labels] if labels and labels is not result else [result]


def _for_channel(recipe: Recipe, channel: int, count: int) -> Recipe:
    """Return the recipe with only this channel's rule for scaling."""
    steps = (replace(s, rules=(s.for_each(count)[channel],)) if isinstance(s, Rescale) else s for s in recipe.before)
    return replace(recipe, before=tuple(steps))


def _check_alike(part: Result, first: Result) -> None:
    places = [each.geometry.affine.tolist() if isinstance(each, Volume) else None for each in (part, first)]
    if places[0] != places[1] or part.data.shape != first.data.shape:
        raise ShapeError(
            "The results of the time points or channels lie on different grids, since each is cropped by itself and "
            "the network changes the grid. Leave --crop out."
        )

"""The steps that finish a volume of labels."""

from dataclasses import dataclass

import numpy as np

from voxelith.inference.recipe.step import Applied, Context, Step
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Box
from voxelith.volumes.arrays.pieces import Mapped, piece_bytes, size_in_bytes
from voxelith.volumes.volume import Volume


@dataclass(frozen=True)
class Relabel(Step):
    """Writes label n as `values[n]`."""

    values: tuple[int, ...]

    def apply(self, volume: Volume, context: Context) -> Applied:
        view = Mapped(volume.data, self._looked_up, np.min_scalar_type(max(self.values)))
        return Applied(volume.like(view, volume.label_names))

    def _looked_up(self, piece: Array, _: Box) -> Array:
        return np.array(self.values, np.min_scalar_type(max(self.values)))[piece]


@dataclass(frozen=True)
class Clean(Step):
    """Keeps only each label's largest connected component, and then fills each label's holes."""

    background: int
    keeps_largest: bool
    fills_holes: bool

    def apply(self, volume: Volume, context: Context) -> Applied:
        from voxelith.volumes import components  # Its library is slow to import.

        labels = volume.data
        cleaners = {components.largest_components: self.keeps_largest, components.filled_holes: self.fills_holes}
        for clean in filter(cleaners.get, cleaners):
            working = piece_bytes(labels) + components.cleaning_bytes(labels.shape, labels.dtype)
            if not context.note(working, size_in_bytes(labels)):
                labels = clean(labels, self.background, context.room)
        return Applied(volume.like(labels, volume.label_names))

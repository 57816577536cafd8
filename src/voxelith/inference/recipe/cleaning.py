"""The steps that finish a volume of labels."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from voxelith.inference.recipe.step import Applied, Context, Step
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Box
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, piece_bytes, read_box, size_in_bytes
from voxelith.volumes.statistics import statistics_bytes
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


@dataclass(frozen=True)
class KeepLargestOf(Step):
    """Takes each group of labels in turn as one region, and keeps only its largest connected components."""

    groups: tuple[tuple[int, ...], ...]
    background: int

    def apply(self, volume: Volume, context: Context) -> Applied:
        from voxelith.volumes import components  # Its library is slow to import.

        labels = volume.data
        for numbers in self._rounds():
            regions = Mapped(labels, partial(_regions, numbers), np.min_scalar_type(max(numbers.values())))
            regions.working_bytes += statistics_bytes(labels)
            working = piece_bytes(regions) + components.cleaning_bytes(regions.shape, regions.dtype)
            if not context.note(working, size_in_bytes(regions)):
                kept = components.largest_components(regions, 0, context.room, keeps_ties=True)
                labels = Mapped(labels, partial(self._without_strays, numbers, kept), labels.dtype)
            labels = context.computed(labels, even_on_disk=True)
        return Applied(volume.like(labels, volume.label_names))

    def _rounds(self) -> list[dict[int, int]]:
        """Give each label its group's number. Neighbours in the list that share no label are cleaned in one round."""
        rounds: list[dict[int, int]] = [{}]
        for number, group in enumerate(self.groups, start=1):
            if rounds[-1].keys() & set(group):
                rounds.append({})
            rounds[-1] |= dict.fromkeys(group, number)
        return rounds

    def _without_strays(self, numbers: dict[int, int], kept: Sliceable, piece: Array, box: Box) -> Array:
        return np.where(_regions(numbers, piece, box) == read_box(kept, box), piece, piece.dtype.type(self.background))


def _regions(numbers: dict[int, int], piece: Array, _: Box) -> Array:
    values, groups = np.array(sorted(numbers.items())).T
    places = np.searchsorted(values[:-1], piece)
    return groups.astype(np.min_scalar_type(groups.max()))[places] * (values[places] == piece)

"""One volume's way through its preparation and the networks, and back to its own grid."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from voxelith.errors import ShapeError
from voxelith.inference.execution import Execution
from voxelith.inference.networks import Networks
from voxelith.inference.prediction import Prediction
from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.boxes import Box
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, piece_bytes, read_box
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats import file_order
from voxelith.volumes.preparation import Preparation, Prepared, Steps
from voxelith.volumes.statistics import statistics_bytes
from voxelith.volumes.volume import Volume


class Case:
    """One volume's run, whose result has `shape` and `dtype`. Making one checks all that it can, and reads no voxel."""

    def __init__(self, networks: Networks, source: Volume, keeps_grid: bool = True) -> None:
        """Unless it `keeps_grid` or its voxels are moved, the network may give another grid, which has no geometry."""
        settings, self.source = networks.settings, source
        self._preparation = Preparation(source, Steps() if isinstance(source, Prepared) else settings._steps)
        self._is_scaled = bool(settings.scale) and not isinstance(source, Prepared)
        self.prediction = prediction = Prediction(networks, self._preparation.shape, on_grid=True)
        self.is_on_grid = prediction.grid == self._preparation.grid
        if len(prediction.grid) != 3 or (not self.is_on_grid and (keeps_grid or self._preparation.moves_voxels)):
            raise ShapeError(
                f"The network turns a grid of {self._preparation.grid} into {prediction.grid}, so its result cannot "
                "keep the scan's geometry. Use vx.predict on the array instead."
            )
        self.label_names = settings._labels(prediction.rule.label_count(prediction.classes))
        values, dtype = settings.label_values, np.min_scalar_type(max(self.label_names))
        self._values = None if values is None else np.array(values, dtype)
        self.gives_labels = prediction.rule.output == "labels"
        self.shape = (*prediction.shape[:-3], *source.grid) if self.is_on_grid else prediction.shape
        self.dtype = self._values.dtype if self.gives_labels and self._values is not None else prediction.dtype

    @property
    def is_direct(self) -> bool:
        """Whether the network's result is the case's as it stands."""
        return not self._preparation.moves_voxels and not (self.gives_labels and self._values is not None)

    def reserve_memory(
        self, execution: Execution, writer_bytes: int = 0, needs_labels: bool = False
    ) -> Sliceable | None:
        """Tell the execution what preparing the volume and delivering the result will take, before a voxel is read.

        Each view on the way states its own need, and so does the file's writer. If the budget is too small, return an
        unread stand-in for the network's input, with which the caller goes on to the refusal.
        """
        room, prediction = execution.room, self.prediction

        def held(shape: Sequence[int], dtype: DType) -> int:
            return size if room.holds(size := math.prod(shape) * dtype.itemsize) else 0

        fed = self._preparation.in_network_order(self._preparation.unscaled(prediction.input_dtype)).data
        before = piece_bytes(fed) + statistics_bytes(fed)
        kept = held(fed.shape, fed.dtype) * self._preparation.resamples
        computed = np.broadcast_to(np.zeros((), prediction.dtype), prediction.shape)
        result = self.result(Mapped(computed, lambda piece, _: piece, prediction.dtype))  # It is read as a file's is.
        after = piece_bytes(result.data) + writer_bytes
        if needs_labels:
            labels = self.labels(result).data
            reading = max(piece_bytes(labels), piece_bytes(self.source.data)) + statistics_bytes(labels)
            after = max(after, reading) + held(labels.shape, labels.dtype)
        if execution.reserve(before, kept, after + held(prediction.shape, prediction.dtype)):
            return None
        return Mapped(fed, lambda piece, _: piece, prediction.input_dtype) if self._is_scaled else fed

    def prepare(self, room: MemoryOrScratch) -> Prepared:
        return self._preparation.run(room, self.prediction.input_dtype)

    def compute(self, fed: Sliceable, execution: Execution) -> Sliceable:
        """Return the network's result, in a scratch file if memory does not hold it."""
        shape, room = self.prediction.shape, execution.room
        fits = room.holds(self.prediction.nbytes)
        out = None if fits else room.scratch.array(shape, self.prediction.dtype, file_order(len(shape)))
        return execution.compute(self.prediction, fed, out)

    def result(self, computed: Sliceable) -> Volume:
        volume = self._preparation.restore(computed) if self.is_on_grid else Volume(computed)
        return self._named(volume, volume.data) if self.gives_labels else volume

    def labels(self, result: Volume) -> Volume:
        """Return the labels for a result of any kind."""
        if self.gives_labels:
            return result
        from voxelith.inference.scores import LabelsOf  # It needs the compiler.

        labels: Sliceable = LabelsOf(result.data, self.prediction.rule)
        if self._preparation.crops:  # The raw value 0 of what was cropped may be above a threshold.
            seen = self._preparation.restore(np.broadcast_to(np.uint8(1), self._preparation.grid)).data
            labels = Mapped(labels, partial(_masked, seen), labels.dtype)
        return self._named(result, labels)

    def _named(self, like: Volume, labels: Sliceable) -> Volume:
        if self._values is not None:
            labels = Mapped(labels, partial(_looked_up, self._values), self._values.dtype)
        return Volume(labels, like.geometry, self.label_names)


def _masked(mask: Sliceable, piece: Array, box: Box) -> Array:
    return piece * read_box(mask, box)


def _looked_up(values: Any, piece: Array, _: Box) -> Array:
    return values[piece]

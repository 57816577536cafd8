"""What a caller asks of some networks on a volume of one shape, as a job for the tiler."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from voxelith.errors import DTypeError, ShapeError
from voxelith.inference.label_rule import LabelRule
from voxelith.inference.networks import Networks
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.specialised import ArrayType, Built, Specialised
from voxelith.inference.tiling.stage import Job
from voxelith.inference.tiling.whole_or_tiles import plan_exact
from voxelith.inference.tiling.windows import Blending, plan_windows, scores_dtype
from voxelith.shapes import TensorType, format_shape
from voxelith.shapes.dtypes import FLOAT32, is_float

if TYPE_CHECKING:
    from voxelith.ir import Graph


class Prediction:
    """The networks at the size of one volume.

    Making one checks all that the volume's shape allows.

    `batch` is that shape with a batch and a channel axis. The result has `shape` and `dtype`, and its last axes are
    `grid`. `padded` is the size at which the networks run, if that is more than the volume's.
    """

    def __init__(self, networks: Networks, volume: tuple[int, ...], on_grid: bool = False) -> None:
        """If the result must be `on_grid`, a size that the network would round up is padded too."""
        wanted, settings = networks.input_types, networks.settings
        self.batch, *others = (_batch_shape(volume, known) for known in wanted)
        if any(other != self.batch for other in others):
            raise ShapeError("Networks that are averaged must take as many spatial axes as each other.")
        dtypes = [FLOAT32 if known.dtype is None else known.dtype for known in wanted]
        self.input_dtype, size = dtypes[0], self.batch[2:]

        windows = settings._windows([max(n, 1) for n in size])
        if settings.window is None:
            on_grid = on_grid or bool(windows.mirror or others)
            first = networks.at_accepted_size(TensorType(self.batch, dtypes[0]), on_grid)
            windows = replace(windows, size=tuple(max(n, 1) for n in first.input.shape[2:]), slides=False)
        self.windows = windows if windows.slides or windows.mirror or others else None
        if self.windows:
            batch = (*self.batch[:2], *windows.size)
            self._models = [networks.specialised(index, TensorType(batch, dtype)) for index, dtype in enumerate(dtypes)]
            scores = self._window_scores()
        else:
            self._models = [first.changed(f"cropped to {self.batch}", partial(_on_true_size, self.batch))]
            scores = self._models[0].output
        ran_at = tuple(map(max, size, windows.size if self.windows else first.input.shape[2:]))
        self.padded = None if ran_at == size else ran_at
        output, self.classes = settings.output or "raw", scores.shape[1]
        self.rule = LabelRule.of(output, settings.activation, settings.threshold, networks.ending, self.classes)
        if self.windows:
            result = self._finishing(ArrayType((*scores.shape[:2], *[1] * len(size)), scores.dtype)).output
        else:
            self._models = [self._models[0].changed(f"then {self.rule}", partial(_with_rule, self.rule))]
            result = self._models[0].output
        self.grid, self.dtype = scores.shape[2:], result.dtype
        self.shape = self.grid if output == "labels" else (result.shape[1], *self.grid)

    @property
    def weight_bytes(self) -> int:
        return sum(model.weight_bytes for model in self._models)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def take_snapshot(self) -> None:
        built = (model.built.get() for model in self._models)
        self._models = [Specialised.of(graph, [array.copy() for array in constants]) for graph, constants in built]

    def job(self, limits: TilingLimits) -> Job:
        if self.windows:
            return plan_windows(Blending(self._models, self.windows, self._finishing, self.batch, limits), limits)
        return plan_exact(self._models[0], limits)

    def _finishing(self, scores: ArrayType) -> Specialised:
        """Return the graph that applies the rule to scores of this type."""
        rule = self.rule

        def build() -> Built:
            from voxelith import ir

            x = ir.Value(None, TensorType(*scores))
            return _with_rule(rule, ir.Graph([x], [x])), []

        return Specialised.named(self._models[0].name and f"{rule} on {scores}", build)

    def _window_scores(self) -> ArrayType:
        x, shapes = self._models[0].input, [model.output.shape for model in self._models]
        if 0 in self.batch:
            raise ShapeError(f"Sliding windows need a volume with voxels, not one of shape {self.batch[1:]}.")
        if not all(is_float(model.output.dtype) for model in self._models):
            raise DTypeError("Windows, mirroring and averaging blend scores, but the network gives whole numbers.")
        if len(set(shapes)) > 1:
            raise ShapeError(f"Networks that are averaged must give one shape, but these give {shapes}.")
        if shapes[0][2:] != x.shape[2:]:
            raise ShapeError(
                f"Windows, mirroring and averaging need a result on the input's grid, but the network turns "
                f"{x.shape[2:]} into {shapes[0][2:]}. Without them it runs in exact tiles."
            )
        return ArrayType((*shapes[0][:2], *self.batch[2:]), scores_dtype(self._models))


# These two import what they need themselves, since a run whose plan is on disk builds no graph.


def _on_true_size(batch: tuple[int, ...], graph: Graph) -> Graph:
    from voxelith.inference.padding import on_true_size

    return on_true_size(graph, batch)


def _with_rule(rule: LabelRule, graph: Graph) -> Graph:
    from voxelith.inference.scores import apply_rule
    from voxelith.ir import Graph

    return Graph([apply_rule(rule, graph.outputs[0])], graph.inputs)


def _batch_shape(shape: tuple[int, ...], wanted: TensorType) -> tuple[int, ...]:
    rank = 5 if wanted.shape is None else len(wanted.shape)
    if rank < 3 or len(shape) not in (rank - 2, rank - 1):
        raise ShapeError(
            f"The network takes {format_shape(wanted.shape)}, so a volume needs {rank - 2} axes, or {rank - 1} with "
            f"the channels first. This one has shape {shape}."
        )
    batch = (1,) * (rank - len(shape)) + shape
    if wanted.shape and isinstance(wanted.shape[1], int) and wanted.shape[1] != batch[1]:
        raise ShapeError(f"The network takes {wanted.shape[1]} channel(s), but the volume has {batch[1]}.")
    return batch

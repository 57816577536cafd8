"""What a caller asks of some networks on a volume of one shape, as a job for the tiler."""

import math
from dataclasses import replace

from voxelith import ir
from voxelith.errors import DTypeError, ShapeError
from voxelith.inference.networks import Networks
from voxelith.inference.padding import at_accepted_size, on_true_size, specialised
from voxelith.inference.scores import LabelRule
from voxelith.inference.tiling.planner import TilingLimits, plan_exact
from voxelith.inference.tiling.stage import Job
from voxelith.inference.tiling.windows import Blending, plan_windows, scores_dtype
from voxelith.shapes import TensorType, format_shape
from voxelith.shapes.dtypes import FLOAT32, is_float


class Prediction:
    """Making one checks all that the volume's shape allows.

    `batch` is that shape with a batch and a channel axis. The result has `shape` and `dtype`, and its last axes are
    `grid`. `padded` is the size at which the networks run, if that is more than the volume's.
    """

    def __init__(self, networks: Networks, volume: tuple[int, ...], on_grid: bool = False) -> None:
        """If the result must be `on_grid`, a size that the network would round up is padded too."""
        graphs, wanted, settings = networks.graphs, networks.input_types, networks.settings
        self.batch, *others = (_batch_shape(volume, known) for known in wanted)
        if any(other != self.batch for other in others):
            raise ShapeError("Networks that are averaged must take as many spatial axes as each other.")
        dtypes = [FLOAT32 if known.dtype is None else known.dtype for known in wanted]
        self.input_dtype, size = dtypes[0], self.batch[2:]

        windows = settings._windows([max(n, 1) for n in size])
        if settings.window is None:
            on_grid = on_grid or bool(windows.mirror or others)
            first = at_accepted_size(graphs[0], TensorType(self.batch, dtypes[0]), on_grid)
            windows = replace(windows, size=tuple(max(n, 1) for n in first[0].inputs[0].shape[2:]), slides=False)
        self.windows = windows if windows.slides or windows.mirror or others else None
        if self.windows:
            batch = (*self.batch[:2], *windows.size)
            self._models = [specialised(g, TensorType(batch, dtype)) for g, dtype in zip(graphs, dtypes, strict=True)]
            scores = self._window_scores()
        else:
            self._models = [(on_true_size(first[0], self.batch), first[1])]
            (scores,) = self._models[0][0].outputs
        ran_at = tuple(map(max, size, windows.size if self.windows else first[0].inputs[0].shape[2:]))
        self.padded = None if ran_at == size else ran_at
        output, self.classes = settings.output or "raw", scores.shape[1]
        self.rule = LabelRule.of(output, settings.activation, settings.threshold, networks.ending, self.classes)
        self._result = self.rule(scores)
        self.grid, self.dtype = scores.shape[2:], self._result.dtype
        self.shape = self._result.shape[2 if output == "labels" else 1 :]

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for _, constants in self._models for array in constants)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def take_snapshot(self) -> None:
        self._models = [(graph, [array.copy() for array in constants]) for graph, constants in self._models]

    def job(self, limits: TilingLimits) -> Job:
        if self.windows:
            stage = Blending(self._models, self.windows, self.rule, self.batch, limits)
            return plan_windows(stage, [graph for graph, _ in self._models], limits)
        ((graph, constants),) = self._models
        return plan_exact(ir.Graph([self._result], graph.inputs), constants, limits)

    def _window_scores(self) -> ir.Value:
        (x, *_), shapes = self._models[0][0].inputs, [graph.outputs[0].shape for graph, _ in self._models]
        if 0 in self.batch:
            raise ShapeError(f"Sliding windows need a volume with voxels, not one of shape {self.batch[1:]}.")
        if not all(is_float(graph.outputs[0].dtype) for graph, _ in self._models):
            raise DTypeError("Windows, mirroring and averaging blend scores, but the network gives whole numbers.")
        if len(set(shapes)) > 1:
            raise ShapeError(f"Networks that are averaged must give one shape, but these give {shapes}.")
        if shapes[0][2:] != x.shape[2:]:
            raise ShapeError(
                f"Windows, mirroring and averaging need a result on the input's grid, but the network turns "
                f"{x.shape[2:]} into {shapes[0][2:]}. Without them it runs in exact tiles."
            )
        return ir.Value(None, TensorType((*shapes[0][:2], *self.batch[2:]), scores_dtype(self._models)))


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

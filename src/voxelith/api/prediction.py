"""What a caller asks of some networks on a volume of one shape, as a job for the tiler."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from voxelith import ir
from voxelith.api.graph import Graph, check_graph
from voxelith.api.padding import at_accepted_size, on_true_size, specialised
from voxelith.api.window_options import WindowOptions
from voxelith.errors import ArgumentError, DTypeError, ShapeError
from voxelith.ops.activation import Sigmoid
from voxelith.ops.arguments import one_of
from voxelith.ops.classes import Labels, Softmax
from voxelith.ops.elementwise import Cast
from voxelith.ops.views import Expect, Transpose
from voxelith.shapes import TensorType, format_shape
from voxelith.shapes.dtypes import FLOAT32, is_float
from voxelith.tiling.planner import Setting, plan_exact
from voxelith.tiling.stage import Job
from voxelith.tiling.windows import Blending, plan_windows, scores_dtype

OUTPUTS = ("raw", "probabilities", "labels")


class Prediction:
    """Making one checks all that the volume's shape allows.

    `batch` is that shape with a batch and a channel axis. The result has `shape` and `dtype`, and its last axes are
    `grid`. `padded` is the size at which the networks run, if that is more than the volume's.
    """

    def __init__(
        self,
        graphs: Sequence[Graph],
        volume: tuple[int, ...],
        output: str,
        options: WindowOptions,
        on_grid: bool = False,
    ) -> None:
        """If the result must be `on_grid`, a size that the network would round up is padded too."""
        one_of("predict", "output", output, OUTPUTS)
        if not graphs:
            raise ArgumentError("predict needs a network.")
        wanted = [_input_type(check_graph("predict", graph)) for graph in graphs]
        self.batch, *others = (_batch_shape(volume, known) for known in wanted)
        self.are_probabilities = gives_probabilities(graphs[0])
        if any(other != self.batch for other in others):
            raise ShapeError("Networks that are averaged must take as many spatial axes as each other.")
        if any(gives_probabilities(graph) != self.are_probabilities for graph in graphs):
            raise ArgumentError("Networks that are averaged must all end in a softmax or sigmoid, or none may.")
        dtypes = [FLOAT32 if known.dtype is None else known.dtype for known in wanted]
        self.input_dtype, size = dtypes[0], self.batch[2:]

        windows = options.parse([max(n, 1) for n in size])
        if options.window is None:
            if windows != WindowOptions(mirror=options.mirror).parse(windows.size):
                raise ArgumentError("predict: overlap and blend are for sliding windows, so give a window too.")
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
        self._finish = partial(_interpret, output, self.are_probabilities)
        self._result = self._finish(scores)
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

    def job(self, setting: Setting) -> Job:
        if self.windows:
            stage = Blending(self._models, self.windows, self._finish, self.batch, setting)
            return plan_windows(stage, [graph for graph, _ in self._models], setting)
        ((graph, constants),) = self._models
        return plan_exact(ir.Graph([self._result], graph.inputs), constants, setting)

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


def _input_type(graph: Graph) -> TensorType:
    network = graph._ir
    if len(network.inputs) != 1 or len(network.outputs) != 1:
        raise ArgumentError(
            "predict takes a network with one input and one output, "
            f"and this has {len(network.inputs)} and {len(network.outputs)}."
        )
    return ir.infer_types(network, {})[network.inputs[0]]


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


def gives_probabilities(graph: Graph) -> bool:
    (y,) = graph._ir.outputs
    axis = 1
    while y.node and isinstance(op := y.node.op, Cast | Expect | Transpose):  # Exporters put these after a softmax.
        axis = op.order(len(y.type.shape or range(5)))[axis] if isinstance(op, Transpose) else axis
        y = y.node.inputs[0]
    last, rank = y.node.op if y.node else None, len(y.type.shape or range(5))
    return isinstance(last, Sigmoid) or (isinstance(last, Softmax) and not last.log and last.axis % rank == axis)


def _interpret(output: str, are_probabilities: bool, scores: ir.Value) -> ir.Value:
    if output == "labels":
        return Labels(0.5 if are_probabilities else 0.0)(scores)
    if output == "raw" or are_probabilities:
        return scores
    return (Sigmoid() if scores.shape[1] == 1 else Softmax(1))(scores)

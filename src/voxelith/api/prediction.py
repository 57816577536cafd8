"""What a caller asks of some networks on a volume of one shape, as a job for the tiler."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from voxelith import ir, passes
from voxelith.api.graph import Graph, check_graph
from voxelith.errors import ArgumentError, DTypeError, ShapeError
from voxelith.ir import Array
from voxelith.ops.activation import Sigmoid
from voxelith.ops.arguments import axis_numbers, each, finite_number, listed, one_of, whole_number
from voxelith.ops.classes import Labels, Softmax
from voxelith.ops.elementwise import Cast
from voxelith.ops.pad import pad_spatial
from voxelith.ops.slicing import Cut, take
from voxelith.ops.views import Expect, Transpose
from voxelith.passes.rewriting import copy, rewrite
from voxelith.runtime import random_key
from voxelith.shapes import TensorType, format_shape
from voxelith.shapes.dtypes import FLOAT32, is_float
from voxelith.tiling.planner import Setting, plan_exact
from voxelith.tiling.stage import Job
from voxelith.tiling.windows import BLENDS, Blending, Windows, plan_windows, scores_dtype

OUTPUTS = ("raw", "probabilities", "labels")
_MOST_VOXELS = 2**56


@dataclass(frozen=True)
class WindowOptions:
    """As the caller gave them."""

    window: int | Sequence[int] | None = None
    overlap: float | Sequence[float] = 0.25
    blend: str = "constant"
    mirror: bool | int | Sequence[int] = False

    def parse(self, default_size: Sequence[int]) -> Windows:
        rank = len(default_size)

        def per_axis(name: str, given: Any, convert: Any) -> tuple[Any, ...]:
            values = each(given, convert) or (convert(given),) * rank
            if len(values) != rank:
                raise ArgumentError(f"predict: {name} needs one number, or one for each of {rank} axes, not {given}.")
            return values

        given = default_size if self.window is None else self.window
        size = per_axis("window", given, partial(whole_number, "predict", "window", least=1))
        overlap = per_axis("overlap", self.overlap, partial(finite_number, "predict", "overlap"))
        if not all(0 <= share < 1 for share in overlap):
            raise ArgumentError(f"predict: overlap is a share of the window, from 0 to below 1, not {self.overlap}.")
        is_flag = isinstance(self.mirror, bool | np.bool_)
        axes = range(rank * bool(self.mirror)) if is_flag else axis_numbers("predict", "mirror", listed(self.mirror))
        if not all(-rank <= axis < rank for axis in axes):
            raise ArgumentError(f"predict: mirror counts the spatial axes from 0 to {rank - 1}, not {self.mirror}.")
        mirror = tuple(sorted({axis % rank for axis in axes}))
        return Windows(size, overlap, one_of("predict", "blend", self.blend, BLENDS), mirror)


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
        self._output = one_of("predict", "output", output, OUTPUTS)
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
            first = _at_accepted_size(graphs[0], TensorType(self.batch, dtypes[0]), on_grid)
            windows = replace(windows, size=tuple(max(n, 1) for n in first[0].inputs[0].shape[2:]), slides=False)
        self.windows = windows if windows.slides or windows.mirror or others else None
        if self.windows:
            batch = (*self.batch[:2], *windows.size)
            self._models = [_specialised(g, TensorType(batch, dtype)) for g, dtype in zip(graphs, dtypes, strict=True)]
            scores = self._window_scores()
        else:
            self._models = [(_on_true_size(first[0], self.batch), first[1])]
            (scores,) = self._models[0][0].outputs
        ran_at = tuple(map(max, size, windows.size if self.windows else first[0].inputs[0].shape[2:]))
        self.padded = None if ran_at == size else ran_at
        self._result = self._interpret(scores)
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
            finish = partial(_interpret, self._output, self.are_probabilities)
            stage = Blending(self._models, self.windows, finish, self.batch, setting)
            return plan_windows(stage, [graph for graph, _ in self._models], setting)
        ((graph, constants),) = self._models
        return plan_exact(ir.Graph([self._result], graph.inputs), constants, setting)

    def _interpret(self, scores: ir.Value) -> ir.Value:
        return _interpret(self._output, self.are_probabilities, scores)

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


def _specialised(graph: Graph, given: Any) -> tuple[ir.Graph, list[Array]]:
    """With its constants, which are its inputs after the first."""
    if math.prod(given.shape) > _MOST_VOXELS:
        raise ShapeError(f"No machine can run a network on the shape {given.shape[1:]}.")
    constants = graph._arrays([np.broadcast_to(np.zeros((), given.dtype), given.shape)])
    types = [given, *(TensorType(array.shape, array.dtype) for array in constants)]
    special = passes.set_mode(passes.specialise(graph._ir, types), training=False)
    if len(shape := special.outputs[0].shape) < 2 or shape[0] != 1:
        raise ShapeError(f"predict needs one result for one volume, but the network gives {format_shape(shape)}.")
    return special, constants + [random_key(None) for _ in special.inputs[len(types) :]]


def _at_accepted_size(graph: Graph, given: Any, on_grid: bool) -> tuple[ir.Graph, list[Array]]:
    try:
        found = _specialised(graph, given)
    except ShapeError as error:
        channels = {graph._ir.names[graph._ir.inputs[0]]: (*given.shape[:2], *[None] * len(given.shape[2:]))}
        try:
            _, above = graph.valid_sizes(channels).nearest(given.shape)
        except ShapeError:
            raise error from None
        if above in (None, given.shape) or 0 in given.shape:
            raise
        found, on_grid = _specialised(graph, TensorType(above, given.dtype)), True

    # A U-Net with no skip at its finest level accepts an odd size, and gives the next even one.
    (x, *_), (y,) = found[0].inputs, found[0].outputs
    if on_grid and len(x.shape) == len(y.shape) and x.shape[2:] != y.shape[2:]:
        fields = passes.receptive_fields(found[0], y, statistics=False).get(x, ())
        axes = zip(fields[2:], x.shape[2:], y.shape[2:], strict=False)
        if all(n == m or (n < m and field and field.stride == 1) for field, n, m in axes):
            with suppress(ShapeError):
                larger = _specialised(graph, TensorType((*x.shape[:2], *y.shape[2:]), given.dtype))
                return larger if larger[0].outputs[0].shape == y.shape else found
    return found


def _on_true_size(graph: ir.Graph, batch: tuple[int, ...]) -> ir.Graph:
    """Zeros go after the volume, so its corner stays where it is. The outputs that lie over them are cut off."""
    (padded, *constants), (y,) = graph.inputs, graph.outputs
    if padded.shape == batch:
        return graph
    x = ir.Value(padded.name, TensorType(batch, padded.dtype))
    added = [has - size for has, size in zip(padded.shape, batch, strict=True)]
    (result,) = rewrite(graph, copy, {padded: pad_spatial(x, [(0, cells) for cells in added[2:]])})
    fields, cuts = passes.receptive_fields(graph, y, statistics=False).get(padded), []
    for axis in (axis for axis, cells in enumerate(added) if cells):
        if y.shape[axis : axis + 1] == (padded.shape[axis],) and len(y.shape) == len(batch):
            cuts.append(Cut(axis, 0, batch[axis]))
        elif fields and (field := fields[axis]):
            cuts.append(Cut(field.axis, 0, max(y.shape[field.axis] - added[axis] // field.stride, 1)))
        elif len(y.shape) == len(batch):
            cuts.append(Cut(axis, 0, -(-y.shape[axis] * batch[axis] // padded.shape[axis])))
    return ir.Graph([take(result, *cuts)], [x, *constants])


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

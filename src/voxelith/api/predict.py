"""Running a network on one volume."""

import numpy as np
from numpy.typing import ArrayLike

from voxelith import ir
from voxelith.api.graph import Graph, check_graph
from voxelith.api.profile import Profile
from voxelith.errors import ArgumentError, ShapeError, VolumeError
from voxelith.ir import Array
from voxelith.ops.activation import Sigmoid
from voxelith.ops.arguments import one_of
from voxelith.ops.classes import Labels, Softmax
from voxelith.ops.elementwise import Cast
from voxelith.ops.views import Expect, Transpose
from voxelith.runtime import Executable, Progress, as_array
from voxelith.shapes import Size, TensorType, format_shape


def predict(
    graph: Graph,
    volume: ArrayLike,
    output: str = "raw",
    *,
    threads: int | None = None,
    algorithm: str = "auto",
    progress: Progress | None = None,
    profile: Profile | None = None,
) -> Array:
    """Run a network with one input and one output, channels first, on a volume of shape (D, H, W) or (C, D, H, W).

    "raw" returns the network's (classes, D, H, W) as they are. "probabilities" adds a softmax, or a sigmoid for one
    class, unless the network ends in either. "labels" returns the likeliest class as (D, H, W), in the smallest
    unsigned type that fits; one class is thresholded at a probability of a half. 2-D and 1-D networks work alike.

    The volume is converted to the network's dtype and not scaled. `progress` gets the share done, from 0 to 1.
    """
    one_of("predict", "output", output, ("raw", "probabilities", "labels"))
    array = as_array(volume, "The volume")
    classes = result_shape(graph, array.shape)[0]
    (x,), (y,) = graph._ir.inputs, graph._ir.outputs
    wanted = ir.infer_types(graph._ir, {})[x]
    try:
        with np.errstate(over="raise"):
            batch = array.reshape(_batch_shape(array.shape, wanted)).astype(
                np.float32 if wanted.dtype is None else wanted.dtype, copy=False
            )
    except FloatingPointError as error:
        raise VolumeError(f"The volume has values too large for the network's {wanted.dtype}.") from error
    if output != "raw":
        y = _interpret(graph, output, single_class=classes == 1)
    executable = Executable(ir.Graph([y], [x]), graph._arrays([batch]), threads, algorithm)
    (result,) = executable.run([batch], progress, timings=profile._start(threads) if profile else None)
    return np.asarray(result[0, 0] if output == "labels" else result[0])


def result_shape(graph: Graph, volume_shape: tuple[int, ...]) -> tuple[Size, ...]:
    """That of the raw result, channels first. Raises what `predict` would for a volume of this shape."""
    network = check_graph("predict", graph)._ir
    if len(network.inputs) != 1 or len(network.outputs) != 1:
        raise ArgumentError(
            "predict takes a network with one input and one output, "
            f"and this has {len(network.inputs)} and {len(network.outputs)}."
        )
    (x,), (y,) = network.inputs, network.outputs
    batch = _batch_shape(volume_shape, ir.infer_types(network, {})[x])
    shape = ir.infer_types(network, {x: TensorType(batch)})[y].shape
    if shape is None or len(shape) < 2 or shape[0] != 1:
        raise ShapeError(f"predict needs one result for one volume, but the network gives {format_shape(shape)}.")
    return shape[1:]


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


def _interpret(graph: Graph, output: str, single_class: bool) -> ir.Value:
    (scores,) = graph._ir.outputs
    if output == "labels":
        return ir.apply(Labels(0.5 if gives_probabilities(graph) else 0.0), scores).outputs[0]
    if gives_probabilities(graph):
        return scores
    return ir.apply(Sigmoid() if single_class else Softmax(1), scores).outputs[0]

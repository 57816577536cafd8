"""Where each value of a graph lives. Ops that only re-index are views, and results are written in place."""

from collections.abc import Mapping, Sequence

from voxelith.ir import Graph, Node, Value
from voxelith.ops.columns import Patches
from voxelith.ops.roi import Roi
from voxelith.ops.slicing import Slice, ranges
from voxelith.ops.views import Broadcast, Reshape, Transpose, inverse
from voxelith.plan.tensor import Tensor


def as_view(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """Return the node's output if it is a view of its input."""
    match op := node.op:
        case Reshape():
            return inputs[0].reshape(node.outputs[0].shape)
        case Transpose():
            return inputs[0].transpose(op.order(len(inputs[0].shape)))
        case Broadcast():
            return inputs[0].broadcast(node.outputs[0].shape)
        case Slice():
            return inputs[0].slice(ranges(op.cuts, inputs[0].shape))
        case Patches():
            return patches(op, inputs[0])
    return None


def without_launches(node: Node, inputs: Sequence[Tensor]) -> dict[Value, Tensor]:
    """Return the node's outputs if they are a view or all empty, and otherwise nothing."""
    if view := as_view(node, inputs):
        return {node.outputs[0]: view}
    if all(0 in y.shape for y in node.outputs) and not isinstance(node.op, Roi):  # A ROI op must check its boxes.
        return {y: Tensor.dense(y.shape, y.dtype) for y in node.outputs}
    return {}


def destinations(graph: Graph, results: Sequence[Tensor]) -> Mapping[Value, Tensor]:
    """Return the results' tensors, and views of them for the values that a result only rearranges."""
    wanted: dict[Value, Tensor] = {}
    for y, result in zip(graph.outputs, results, strict=True):
        tensor: Tensor | None = result
        while tensor and y.node and y not in wanted:
            wanted[y] = tensor
            if isinstance(op := y.node.op, Transpose):
                tensor = tensor.transpose(inverse(op.order(len(y.shape))))
            elif isinstance(op, Reshape):
                tensor = tensor.reshape(y.node.inputs[0].shape)
            else:
                break
            (y,) = y.node.inputs
    return wanted


def fastest_axis(x: Tensor) -> int | None:
    return next((axis for axis in reversed(x.order) if x.shape[axis] > 1 and x.strides[axis]), None)


def patches(op: Patches, x: Tensor) -> Tensor:
    axes = [(op.window.axis(index), stride) for index, stride in enumerate(x.strides[2:])]
    strides = [*x.strides[:2], *(a.dilation * stride for a, stride in axes), *(a.stride * stride for a, stride in axes)]
    return x.view([*x.shape[:2], *op.kernel, *op.counts(x.shape[2:])], strides)


def layout_model(y: Value, inputs: Sequence[Tensor]) -> Tensor | None:
    """Return the largest input of y's rank, if its layout says something about all of y's axes."""
    peers = [x for x in inputs if len(x.shape) == len(y.shape) and fastest_axis(x) is not None]
    model = max(peers, key=lambda x: x.nbytes // x.dtype.itemsize, default=None)
    if model and any(size > 1 and (model.shape[a] == 1 or not model.strides[a]) for a, size in enumerate(y.shape)):
        return None
    return model

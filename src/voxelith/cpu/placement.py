"""Where each value of a graph lives. Ops that only re-index are views, and results are written in place."""

from collections.abc import Mapping, Sequence

from voxelith.cpu.moving import patches
from voxelith.cpu.targets import CACHE_LINE
from voxelith.cpu.tensor import Tensor, odd_lines, round_up
from voxelith.ir import Graph, Node, Value
from voxelith.ops.columns import Patches
from voxelith.ops.slicing import Slice, ranges
from voxelith.ops.views import Broadcast, Constant, Reshape, Transpose, inverse


def as_view(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """The node's output, if it needs no step."""
    match op := node.op:
        case Constant():
            return Tensor.of(*op.reference(), op.dtype)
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


def destinations(graph: Graph, results: Sequence[Tensor]) -> Mapping[Value, Tensor]:
    """The results' tensors, also as seen by the values that a result is only a rearrangement of."""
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


def working_tensor(like: Tensor, channels_last: bool) -> Tensor:
    """A new tensor in a layout that suits convolutions. All the channels of a row of voxels lie together in both."""
    _, channels, *outer, width = like.shape
    line = CACHE_LINE // like.dtype.itemsize

    def spread(stride: int) -> int:
        return odd_lines(stride, like.dtype) if stride > 16 * line else stride

    if channels_last:
        channel_stride, strides = 1, [width * channels, channels]
    else:
        channel_stride = round_up(width, line) if width > 2 * line else width
        strides = [spread(channels * channel_stride), 1]
    for size in reversed(outer):
        strides.insert(0, spread(size * strides[0]))
    return Tensor(like.shape, (strides[0], channel_stride, *strides[1:]), like.dtype)

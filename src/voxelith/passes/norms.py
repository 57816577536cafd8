"""Splits a norm over large volumes into each channel's moments, arithmetic on those, and an elementwise rescaling.

The moments can then come from the kernel that writes the volume, and the rescaling can go into the one that reads it.
"""

import math
from collections.abc import Callable

from voxelith.ir import Graph, Node, Value, Values, apply
from voxelith.ops.arithmetic import Maximum, Sqrt, where
from voxelith.ops.elementwise import cast
from voxelith.ops.fused import MultiplyAdd
from voxelith.ops.norm import EXTREME_SCALE, RANGE_FACTOR, Normalize
from voxelith.ops.reduce import Mean
from voxelith.ops.views import Reshape, Transpose, broadcast, reshape
from voxelith.passes.rewriting import copy, name_parts, rewrite
from voxelith.shapes.dtypes import FLOAT32, FLOAT64

# Fewer voxels stay in the cache between a norm's two passes, and would not repay the extra launches.
_LEAST_VOXELS = 1 << 14


def split_norms(graph: Graph) -> Graph:
    def split(node: Node, inputs: Values) -> Values:
        if isinstance(node.op, Normalize) and (volume := _volume(node.op, inputs)) and _gains(volume):
            return norm_in_parts(node, inputs)
        return copy(node, inputs)

    if not any(isinstance(node.op, Normalize) for node in graph.nodes):
        return graph
    return Graph(rewrite(graph, joining_reshapes(split)), graph.inputs)


def joining_reshapes(rule: Callable[[Node, Values], Values]) -> Callable[[Node, Values], Values]:
    """Extend a rewrite rule to merge consecutive reshapes. A split norm ends in one, which the next undoes."""

    def joined(node: Node, inputs: Values) -> Values:
        if isinstance(node.op, Reshape) and (first := inputs[0].node) and isinstance(first.op, Reshape):
            return name_parts([reshape(first.inputs[0], node.outputs[0].shape)], first.inputs, node.name)
        return rule(node, inputs)

    return joined


def norm_in_parts(node: Node, inputs: Values) -> Values:
    """Return a norm's outputs, computed by a norm that gives only the moments and by elementwise ops."""
    op = node.op
    assert isinstance(op, Normalize)
    if volume := _volume(op, inputs):
        return name_parts(_by_channels(op, volume, inputs), [volume, *inputs], node.name)
    x, (weight, bias) = inputs[0], op.affine(inputs)
    _, mean, variance = apply(Normalize(op.axes), x).outputs
    y = (x - mean) * ((1 if weight is None else weight) / Sqrt()(variance + op.eps))
    return name_parts([cast(y if bias is None else y + bias, node.outputs[0].dtype), mean, variance], inputs, node.name)


def _gains(volume: Value) -> bool:
    is_written = volume.node is not None and not isinstance(volume.node.op, Reshape | Transpose)
    return is_written and math.prod(volume.shape[2:]) >= _LEAST_VOXELS


def _volume(op: Normalize, inputs: Values) -> Value | None:
    """Return a norm's input as (batch, channels, *spatial), as it was before its channels were grouped.

    Return None unless the norm is of float32, covers all spatial axes, and has a weight and a bias that are constant
    along those.
    """
    x, *affine = inputs
    is_grouped = x.node and isinstance(x.node.op, Reshape) and x.node.inputs[0].shape[2:] == x.shape[3:]
    volume = x.node.inputs[0] if x.node and is_grouped else x
    spatial = range(-len(volume.shape[2:]), 0)
    suits = (
        x.dtype == FLOAT32
        and 0 not in x.shape
        and len(spatial) > 0
        and all(axis + len(x.shape) in op.axes for axis in spatial)
        and all(math.prod(operand.shape[spatial.start :]) == 1 for operand in affine)
    )
    return volume if suits else None


def _by_channels(op: Normalize, volume: Value, inputs: Values) -> Values:
    x, (weight, bias), spatial = inputs[0], op.affine(inputs), len(volume.shape) - 2
    grouped = [*x.shape[:-spatial], *[1] * spatial]
    _, *moments = apply(Normalize(tuple(range(2, 2 + spatial)), eps=op.eps), volume).outputs
    mean, variance = (reshape(moment, grouped) for moment in moments)
    if others := tuple(axis for axis in op.axes if grouped[axis] > 1):
        average = Mean(others, keep_axes=True)
        own, mean = mean, average(mean)
        excess = own - mean  # A group's variance is that within its channels plus that between them.
        variance = average(variance + excess * excess)

    # y = (x * factor + offset) * scale + shift. The offset takes off the mean as float32 holds it, and the shift makes
    # up the rest. The factor is a power of two that keeps the distances and their scale in the range of float32.
    deviation = Sqrt()(variance + op.eps)
    if 0 < op.eps < EXTREME_SCALE**-2:  # A constant volume gives zeros at any finite scale.
        deviation = where(variance > 0, deviation, Maximum()(deviation, 1 / EXTREME_SCALE))
    is_tiny, is_huge = deviation < 1 / EXTREME_SCALE, deviation > EXTREME_SCALE
    factor = cast(where(is_tiny, RANGE_FACTOR, where(is_huge, 1 / RANGE_FACTOR, 1.0)), FLOAT64)
    offset, scale = cast(-mean * factor, FLOAT32), (1 if weight is None else weight) / (deviation * factor)
    shift = (-mean * factor - cast(offset, FLOAT64)) * scale
    factor, offset, scale, shift = (
        reshape(broadcast(cast(value, FLOAT32), grouped), moments[0].shape)
        for value in (factor, offset, scale, shift if bias is None else shift + bias)
    )
    return reshape(MultiplyAdd()(MultiplyAdd()(volume, factor, offset), scale, shift), x.shape), mean, variance

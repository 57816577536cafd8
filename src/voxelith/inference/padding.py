"""A network at a volume's size, or else at the nearest larger one, with the result cropped back."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from voxelith import ir, passes
from voxelith.api.graph import Graph
from voxelith.errors import ShapeError
from voxelith.inference.tiling.specialised import Built
from voxelith.ops.pad import pad_spatial
from voxelith.ops.slicing import Cut, take
from voxelith.passes.rewriting import copy, rewrite
from voxelith.runtime.function import random_key
from voxelith.shapes import TensorType, format_shape
from voxelith.shapes.rounding import ceil_div

_MOST_VOXELS = 2**56


def specialised(graph: Graph, given: Any) -> Built:
    """Return the graph for an input of this type, with its constants."""
    if math.prod(given.shape) > _MOST_VOXELS:
        raise ShapeError(f"No machine can run a network on the shape {given.shape[1:]}.")
    constants = graph._arrays([np.broadcast_to(np.zeros((), given.dtype), given.shape)])
    types = [given, *(TensorType(array.shape, array.dtype) for array in constants)]
    special = passes.set_mode(passes.specialise(graph._ir, types), training=False)
    if len(shape := special.outputs[0].shape) < 2 or shape[0] != 1:
        raise ShapeError(f"One volume must give one result, but the network gives {format_shape(shape)}.")
    return special, constants + [random_key(None) for _ in special.inputs[len(types) :]]


def at_accepted_size(graph: Graph, given: Any, on_grid: bool) -> Built:
    try:
        found = specialised(graph, given)
    except ShapeError as error:
        channels = {graph._ir.names[graph._ir.inputs[0]]: (*given.shape[:2], *[None] * len(given.shape[2:]))}
        try:
            _, above = graph.valid_sizes(channels).nearest(given.shape)
        except ShapeError:
            raise error from None
        if above in (None, given.shape) or 0 in given.shape:
            raise
        found, on_grid = specialised(graph, TensorType(above, given.dtype)), True

    # A U-Net with no skip at its finest level accepts an odd size, and gives the next even one.
    (x, *_), (y,) = found[0].inputs, found[0].outputs
    if on_grid and len(x.shape) == len(y.shape) and x.shape[2:] != y.shape[2:]:
        fields = passes.receptive_fields(found[0], y, statistics=False).get(x, ())
        axes = zip(fields[2:], x.shape[2:], y.shape[2:], strict=False)
        if all(n == m or (n < m and field and field.stride == 1) for field, n, m in axes):
            with suppress(ShapeError):
                larger = specialised(graph, TensorType((*x.shape[:2], *y.shape[2:]), given.dtype))
                return larger if larger[0].outputs[0].shape == y.shape else found
    return found


def on_true_size(graph: ir.Graph, batch: tuple[int, ...]) -> ir.Graph:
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
            cuts.append(Cut(axis, 0, ceil_div(y.shape[axis] * batch[axis], padded.shape[axis])))
    return ir.Graph([take(result, *cuts)], [x, *constants])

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
from voxelith.ops.views import reshape
from voxelith.passes.rewriting import copy, rewrite
from voxelith.runtime.function import random_key
from voxelith.shapes import TensorType, format_shape
from voxelith.shapes.rounding import ceil_div, round_up

_MOST_VOXELS = 2**56


def specialised(graph: Graph, given: Any) -> Built:
    """Return the graph for an input of this type, with its constants."""
    if math.prod(given.shape) > _MOST_VOXELS:
        raise ShapeError(f"The shape {given.shape[1:]} is too large for any machine to run a network on.")
    constants = graph._arrays([np.broadcast_to(np.zeros((), given.dtype), given.shape)])
    types = [given, *(TensorType(array.shape, array.dtype) for array in constants)]
    special = passes.set_mode(passes.specialise(graph._ir, types), training=False)
    if (y := special.outputs[0]).shape == given.shape[:1]:  # A regressor may give a bare number for each volume.
        special = ir.Graph([reshape(y, (*y.shape, 1))], special.inputs)
    if len(shape := special.outputs[0].shape) < 2 or shape[0] != given.shape[0]:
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

    (x, *_), (y,) = found[0].inputs, found[0].outputs
    if on_grid and len(x.shape) == len(y.shape) and x.shape[2:] != y.shape[2:]:
        sizes = list(map(_size_that_is_kept, passes.placements(found[0], y, x)[2:], x.shape[2:], y.shape[2:]))
        if all(sizes):
            with suppress(ShapeError):
                larger = specialised(graph, TensorType((*x.shape[:2], *sizes), given.dtype))
                return larger if list(larger[0].outputs[0].shape[2:]) == sizes else found
    return found


def _size_that_is_kept(placement: passes.Placement | None, size: int, result: int) -> int:
    """Return a size that a network may keep along an axis on which it turns `size` into `result`, or else 0.

    A U-Net with no skip at its finest level accepts an odd size, and gives an even one next to it.
    """
    if size == result or not placement or placement.step != 1:
        return size * (size == result)
    return result if result > size else round_up(size, placement.period) * (size - result < placement.period)


def on_true_size(batch: tuple[int, ...], graph: ir.Graph) -> ir.Graph:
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

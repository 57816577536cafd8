"""Convolution as the product of the unfolded input and the weights, on the tensor cores or in plain FMAs.

With few filters, the loads from the second-level cache take longer than the products. A program then computes a run of
several planes: for three taps, four planes of output need six of input and not twelve.
"""

import math
from dataclasses import replace

from voxelith.backends.common.placement import fastest_axis
from voxelith.backends.cuda.boxes import Place
from voxelith.backends.cuda.conv import blocks
from voxelith.backends.cuda.conv.layer import BATCH, CHANNEL, DEPTH, GROUP, SPATIAL, WIDTH, Epilogue, Layer
from voxelith.backends.cuda.conv.operands import factor_dtype, rounded_to_tf32, weights_as
from voxelith.backends.cuda.conv.unfolded import Unfolded, numbered, pitch_of, row_count, source_of, voxels
from voxelith.backends.cuda.kernel import KernelBuilder, Variables
from voxelith.backends.cuda.layouts import channels_last, vector_lanes
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.tiles import GpuTile, Index, every
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32
from voxelith.shapes.rounding import ceil_div


def add_product(builder: PlanBuilder, layer: Layer, output: Epilogue) -> None:
    dtype = factor_dtype(layer.x, layer.w, layer.y)
    is_tf32, x = layer.allows_tf32 and dtype == FLOAT32, source_of(builder, layer, dtype)
    w = weights_as(builder, layer.w, channels_last(layer.w.shape, dtype, CHANNEL, pitch_of(x, dtype)), is_tf32)
    layer = replace(layer, x=x, w=w)
    size = blocks.for_product(layer, dtype, is_tf32, builder.shared_bytes)
    depth, k = layer.windows[DEPTH], layer.kernel(f"conv_{blocks.precision(dtype, is_tf32)}", *output.tensors)
    counts = [ceil_div(row_count(layer, size.planes), size.rows), layer.groups, ceil_div(layer.filters, size.filters)]
    block, group, filter_block = k.unravel(k.program(), counts)
    filters = numbered(k, filter_block, size.filters, 1)

    has_runs = size.planes > 1
    matrix = Unfolded(k, layer, group, dtype, SPATIAL[has_runs:])
    rows = matrix.rows(block, size.rows, size.planes)
    taps = range(depth.kernel if has_runs else 1)
    totals = Variables([k.vector(0, FLOAT32)] * size.planes, (size.rows, size.filters))
    is_filter = filters < k.number(layer.filters) if layer.filters % size.filters else None
    first_weights = k.offset(w, [(0, group), (1, filters)])
    with k.loop(ceil_div(matrix.columns, size.columns)) as step:
        columns = numbered(k, step, size.columns, 0)
        exist = every(is_filter, columns < matrix.columns if matrix.columns % size.columns else None)
        weights = [k.load(w, first_weights + (columns + tap * matrix.columns), exist, True) for tap in taps]
        sums = list(totals.values)
        for plane in range((size.planes - 1) * depth.stride + len(taps)):
            tile = matrix.load(rows, step, size.columns, plane if has_runs else None)
            tile = rounded_to_tf32(tile) if is_tf32 else tile
            for index, total in enumerate(sums):
                if (tap := plane - index * depth.stride) in taps:
                    factor = weights[tap].stored_as(dtype).broadcast((size.columns, size.filters))
                    sums[index] = tile.dot(factor, total, is_tf32)
        totals.values = sums

    _store(k, layer, output, size, block, group, filter_block, list(totals.values))
    builder.add(k, math.prod(counts), size.warps, size.stages, layer.multiply_adds)


def _store(
    k: KernelBuilder,
    layer: Layer,
    output: Epilogue,
    size: blocks.Blocks,
    block: Index,
    group: Index,
    filter_block: Index,
    sums: list[GpuTile],
) -> None:
    y = layer.y
    turns = fastest_axis(y) != CHANNEL
    where = voxels(k, layer, numbered(k, block, size.rows, turns), size.planes, _vector_along_width(y) if turns else 1)
    indices = {**where, GROUP: group, CHANNEL: numbered(k, filter_block, size.filters, 1 - turns)}
    at = Place(k, y.shape, indices, (BATCH, CHANNEL, DEPTH)[: 2 + (size.planes > 1)])
    for index, total in enumerate(sums):
        plane = at.moved({DEPTH: indices[DEPTH] + layer.windows[DEPTH].shift(k, index)})
        output.store(plane, y, total.transposed() if turns else total)


def _vector_along_width(y: Tensor) -> int:
    return math.gcd(y.shape[WIDTH], vector_lanes(y.dtype)) if y.strides[WIDTH] == 1 else 1

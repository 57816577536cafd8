"""The weight's gradient, which sums over all voxels. Programs take shares of them, and a reduction adds the shares."""

import math
from dataclasses import replace
from itertools import product

from voxelith.backends.common.reducers import SUM
from voxelith.backends.cuda.boxes import Boxes, Place
from voxelith.backends.cuda.conv import blocks
from voxelith.backends.cuda.conv.layer import BATCH, CHANNEL, DEPTH, GROUP, SPATIAL, Layer
from voxelith.backends.cuda.conv.operands import factor_dtype, rounded_to_tf32
from voxelith.backends.cuda.conv.unfolded import Unfolded, numbered, pitch_of, source_of, vector_of, voxels
from voxelith.backends.cuda.kernel import Variables
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.reductions import add_reduction
from voxelith.backends.cuda.sweep import ENOUGH_PROGRAMS
from voxelith.backends.cuda.tiles import every
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32, arithmetic
from voxelith.shapes.rounding import ceil_div

LONGEST_SUM = 4096  # the most terms that are added to one float32 in a row
_LEAST_STEPS = 8  # the fewest loop iterations in a share
_BOX_ELEMENTS, _MOST_UNROLLED = 256, 27
_FILTER = 6  # the axis of the filters, after the input's six axes


def _share_steps(steps: int, programs: int) -> int:
    return min(max(ceil_div(steps, ceil_div(ENOUGH_PROGRAMS, programs)), _LEAST_STEPS), steps)


def add_product_gradient(builder: PlanBuilder, layer: Layer) -> None:
    """Add a weight gradient as a matrix product: the transposed unfolded input times the result's gradient."""
    dtype, dy = factor_dtype(layer.x, layer.y, layer.w), layer.y
    layer, is_tf32 = replace(layer, x=source_of(builder, layer, dtype)), layer.allows_tf32 and dtype == FLOAT32
    size, pitch = blocks.for_weight_gradient(layer, dtype), pitch_of(layer.x, dtype)
    counts = [layer.groups, ceil_div(layer.filters, size.filters), ceil_div(pitch * layer.taps, size.columns)]
    steps = ceil_div(layer.voxels, size.rows)
    share_steps = _share_steps(steps, math.prod(counts))
    shares = Tensor.dense([ceil_div(steps, share_steps), layer.groups, layer.filters, pitch * layer.taps], FLOAT32)

    k = layer.kernel(f"weight_gradient_{blocks.precision(dtype, is_tf32)}", shares)
    share, group, filter_block, block = k.unravel(k.program(), [shares.shape[0], *counts])
    matrix = Unfolded(k, layer, group, dtype)
    turns, chain = vector_of(dy, dy.dtype) == 1, max(LONGEST_SUM // size.rows, 1)
    first = k.number(share_steps) * share
    stop = (first + k.number(share_steps)).at_most(k.number(steps))
    totals = Variables([k.vector(0, FLOAT32)], (size.columns, size.filters))
    with k.loop(k.number(ceil_div(share_steps, chain))) as round_:
        sums, start = Variables([k.vector(0, FLOAT32)], (size.columns, size.filters)), first + round_ * chain
        with k.loop(start, (start + chain).at_most(stop)) as step:
            indices = {GROUP: group, CHANNEL: numbered(k, filter_block, size.filters, 1 - turns)}
            outputs = voxels(k, layer, numbered(k, step, size.rows, turns))
            at = Place(k, dy.shape, {**outputs, **indices}, (BATCH, CHANNEL))
            right = k.load(dy, at.offset(dy), at.inside(dy), keeps_halves=True).stored_as(dtype)
            left = matrix.load(matrix.rows(step, size.rows), block, size.columns).transposed()
            factors = [left, right.transposed() if turns else right]
            left, right = map(rounded_to_tf32, factors) if is_tf32 else factors
            sums.values = [left.dot(right, sums.values[0], is_tf32)]
        totals.values = [totals.values[0] + sums.values[0]]

    own = [share, group, numbered(k, filter_block, size.filters, 1), numbered(k, block, size.columns, 0)]
    Place(k, shares.shape, dict(enumerate(own)), (2, 3)).store(shares, totals.values[0])
    builder.add(k, shares.shape[0] * math.prod(counts), size.warps, size.stages, layer.multiply_adds)
    tap_strides = Tensor.dense([*layer.w.shape[DEPTH:], pitch], FLOAT32).strides[:-1]
    by_weight = shares.view([shares.shape[0], *layer.w.shape], [*shares.strides[:3], 1, *tap_strides])
    add_reduction(builder, SUM, by_weight, [0], layer.w.with_unit_axes(0))


def add_direct_gradient(builder: PlanBuilder, layer: Layer) -> None:
    """Add a weight gradient in plain FMAs.

    A program takes a box of weights and of voxels, and all the taps along the last axes if those are few.
    """
    dw, windows, dtype = layer.w, layer.windows, arithmetic(layer.w.dtype)
    x, y = layer.x, layer.y
    shape = [*x.shape[:DEPTH], *y.shape[DEPTH:], layer.filters]
    dy = y.view(shape, [*y.strides[:CHANNEL], 0, *y.strides[DEPTH:], y.strides[CHANNEL]])
    kept, summed = [GROUP, _FILTER, CHANNEL], [BATCH, *SPATIAL]
    boxes = Boxes.over(dy, _BOX_ELEMENTS)
    unrolled = [axis for axis in SPATIAL if math.prod(dw.shape[axis:]) <= _MOST_UNROLLED]
    counts = [boxes.count(kept), *(dw.shape[axis] for axis in SPATIAL if axis not in unrolled)]
    steps = boxes.count(summed)
    share_steps = min(_share_steps(steps, math.prod(counts)), LONGEST_SUM)
    shares = Tensor.dense([ceil_div(steps, share_steps), *dw.shape], dtype)

    k = layer.kernel("direct_weight_gradient", shares)
    share, line, *own_taps = k.unravel(k.program(), [shares.shape[0], *counts])
    corners, first = boxes.corners(k, line, kept), k.number(share_steps) * share
    all_taps = [(*own_taps, *taps) for taps in product(*(range(dw.shape[axis]) for axis in unrolled))]
    totals = Variables([k.vector(0, dtype)] * len(all_taps), boxes.tile)
    with k.loop(first, (first + k.number(share_steps)).at_most(k.number(steps))) as step:
        at = boxes.place(k, corners | boxes.corners(k, step, summed))
        gradient, inside, sums = at.load(dy).astype(dtype), at.inside(), []
        origins = {axis: window.origin(k, at.indices[axis]) for axis, window in windows.items()}
        offset = k.offset(x, [*((axis, at.indices[axis]) for axis in range(DEPTH)), *origins.items()])
        for taps, total in zip(all_taps, totals.values, strict=True):
            shifts = {axis: windows[axis].shift(k, tap) for axis, tap in zip(SPATIAL, taps, strict=True)}
            exist = (k.index(origins[axis] + shifts[axis]).is_index_into(windows[axis].size(k)) for axis in SPATIAL)
            value = k.load(x, offset + k.offset(x, shifts.items()), every(inside, *exist))
            sums.append(value.astype(dtype).fma(gradient, total))
        totals.values = sums

    at, lanes = boxes.place(k, corners), [index for index, axis in enumerate(boxes.sides) if axis in summed]
    for taps, total in zip(all_taps, totals.values, strict=True):
        offset = k.offset(shares, enumerate([share, *(at.indices[axis] for axis in kept), *taps]))
        k.store(shares, offset, total.reduced("sum", lanes), at.inside())
    builder.add(k, shares.shape[0] * math.prod(counts), boxes.warps(), multiply_adds=layer.multiply_adds)
    add_reduction(builder, SUM, shares, [0], dw.with_unit_axes(0))

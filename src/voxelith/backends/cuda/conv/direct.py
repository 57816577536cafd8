"""Convolution in plain FMAs, in the tensors' own layout: for depthwise layers, small groups and float64.

A thread has a run of outputs along the depth and along the height, which share their inputs.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from voxelith.backends.common.placement import fastest_axis
from voxelith.backends.cuda.boxes import WARP, Boxes
from voxelith.backends.cuda.conv.layer import BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, WIDTH, Epilogue, Layer
from voxelith.backends.cuda.conv.operands import weights_as
from voxelith.backends.cuda.kernel import KernelBuilder, Variables
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.tiles import GpuTile, Index, every
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import arithmetic

_MOST_UNROLLED = 49  # the most taps along the depth and the height that are unrolled
_MOST_GROUPS = 64  # the most in a box. Triton would pass more weights than threads through shared memory.
_THREADS = 4 * WARP
_RUN_AXES = (DEPTH, HEIGHT)
# For each layout: a thread's elements of a box, and the lengths of its runs along the depth and the height.
_WORK_ACROSS_CHANNELS, _WORK_ALONG_WIDTH = (4, 2, 2), (1, 4, 4)


def add_direct(builder: PlanBuilder, layer: Layer, output: Epilogue) -> None:
    y, windows, dtype = layer.y, layer.windows, arithmetic(layer.y.dtype)
    across_channels = fastest_axis(y) in (GROUP, CHANNEL)
    if across_channels and layer.w.size:
        layer = replace(layer, w=weights_as(builder, layer.w, Tensor.dense(layer.w.shape, dtype, [2, 3, 4, 5, 0, 1])))
    per_thread, *most = _WORK_ACROSS_CHANNELS if across_channels else _WORK_ALONG_WIDTH
    unrolls = windows[DEPTH].kernel * windows[HEIGHT].kernel <= _MOST_UNROLLED
    lengths = {axis: windows[axis].run_length(n if unrolls else 1) for axis, n in zip(_RUN_AXES, most, strict=True)}
    shape = [*y.shape[:DEPTH], *(windows[axis].runs(lengths[axis]) for axis in _RUN_AXES), y.shape[WIDTH]]
    boxes = Boxes.over(y, _THREADS * per_thread, most={GROUP: _MOST_GROUPS, CHANNEL: _MOST_GROUPS}, shape=shape)

    k = layer.kernel("depthwise" if layer.channels == 1 < layer.groups else "direct_conv", *output.tensors)
    runs = boxes.own(k)
    firsts = {axis: windows[axis].first(k, runs.indices[axis], lengths[axis]) for axis in _RUN_AXES}
    at = replace(runs.moved(firsts), shape=y.shape, open={*runs.open, *(a for a in _RUN_AXES if lengths[a] > 1)})
    origins = {axis: window.origin(k, at.indices[axis]) for axis, window in windows.items()}
    outputs = list(product(*map(range, lengths.values())))
    totals = Variables([k.vector(0, dtype)] * len(outputs), boxes.tile)
    x_exists = runs.inside(None, [BATCH]), at.inside(layer.x if layer.x.shape[GROUP] > 1 else None, [GROUP])
    w_exists = at.inside(None, [GROUP]), at.inside(None, [CHANNEL])

    def load(channel: Index, steps: Mapping[int, Index]) -> GpuTile:
        cell = {axis: k.index(origins[axis] + windows[axis].shift(k, steps[axis])) for axis in (WIDTH, HEIGHT, DEPTH)}
        exists = every(*x_exists, *(index.is_index_into(windows[axis].size(k)) for axis, index in cell.items()))
        offset = k.offset(layer.x, [(BATCH, at.indices[BATCH]), (GROUP, at.indices[GROUP]), *origins.items()])
        shifts = [(CHANNEL, channel), *((axis, windows[axis].shift(k, step)) for axis, step in steps.items())]
        return k.load(layer.x, offset + k.offset(layer.x, shifts), exists).astype(dtype)

    def weight(channel: Index, taps: Mapping[int, Index]) -> GpuTile:
        offset = k.offset(layer.w, [(0, at.indices[GROUP]), (1, at.indices[CHANNEL]), (2, channel), *taps.items()])
        return k.once(("weight", offset), lambda: k.load(layer.w, offset, every(*w_exists)).astype(dtype))

    for channel, looped in _loops(k, layer, [WIDTH] if unrolls else list(windows)):
        sums = dict(zip(outputs, totals.values, strict=True))
        reads = [
            _reads(layer, axis, lengths[axis]) if unrolls else {looped[axis]: {0: looped[axis]}} for axis in _RUN_AXES
        ]
        for (plane, by_depth), (row, by_height) in product(*(read.items() for read in reads)):
            value = load(channel, {DEPTH: plane, HEIGHT: row, WIDTH: looped[WIDTH]})
            for (i, depth_tap), (j, height_tap) in product(by_depth.items(), by_height.items()):
                taps = {DEPTH: depth_tap, HEIGHT: height_tap, WIDTH: looped[WIDTH]}
                sums[i, j] = value.fma(weight(channel, taps), sums[i, j])
        totals.values = list(sums.values())

    for steps, total in zip(outputs, totals.values, strict=True):
        moved = {axis: firsts[axis] + windows[axis].shift(k, step) for axis, step in zip(_RUN_AXES, steps, strict=True)}
        output.store(at.moved(moved), y, total)
    builder.add(k, boxes.count(), boxes.warps(per_thread), multiply_adds=layer.multiply_adds)


def _loops(k: KernelBuilder, layer: Layer, axes: Sequence[int]) -> Iterator[tuple[Index, dict[int, Index]]]:
    """Emit one loop over the channels and the taps along these axes. Yield the channel and the taps."""
    sizes = [layer.channels, *(layer.windows[axis].kernel for axis in axes)]
    for number in k.each(math.prod(sizes)) if layer.x.size else ():
        channel, *taps = (
            k.unravel(number, sizes, is_fixed=True) if layer.channels > 1 else (0, *k.unravel(number, sizes[1:], True))
        )
        yield channel, dict(zip(axes, taps, strict=True))


def _reads(layer: Layer, axis: int, length: int) -> dict[Index, dict[int, Index]]:
    """Return, for each input of a run, the outputs that read it and the tap by which each does."""
    window, found = layer.windows[axis], dict[Index, dict[int, Index]]()
    for output, tap in product(range(length), range(window.kernel)):
        found.setdefault(output * window.stride + tap, {})[output] = tap
    return found

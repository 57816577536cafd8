"""Puts weights into the form and order in which a kernel reads them.

NumPy can do so for every schedule, and has nothing to compile: it packs constants, once, and few weights. For many that
change from run to run, the schedules with vectors along the filters also have a kernel. It gives the same, but for
places that are never read.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from voxelith.backends.cpu.builder import Builder, Variable
from voxelith.backends.cpu.kernels.blocks import cut, each_block
from voxelith.backends.cpu.kernels.conv.axis_passes import Rows, along
from voxelith.backends.cpu.kernels.conv.layer import RegisterTile
from voxelith.backends.cpu.kernels.conv.product import filter_runs
from voxelith.backends.cpu.kernels.conv.transforms import Transform
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument, section
from voxelith.backends.cpu.targets import Target
from voxelith.plan.tensor import Tensor, aligned_zeros, odd_lines
from voxelith.shapes.dtypes import FLOAT64, INT64, Array, DType
from voxelith.shapes.rounding import ceil_div

_ROW = 128  # elements that the kernel transforms together
_TASK_CHANNELS = 64
_TRANSFORMED_COLUMNS = 1024  # at a time in NumPy, so that the float64 copies stay small


def pack_for_rows(weights: Array, tile: RegisterTile) -> Array:
    """(..., filters, steps) to (..., filters * steps), where each tile of filters is laid out step by step."""
    *outer, filters, steps = weights.shape
    pieces = [
        weights[..., start:stop, :].reshape(*outer, (stop - start) // size, size, steps).swapaxes(-1, -2)
        for start, stop, size in filter_runs(filters, tile)
    ]
    return np.concatenate([piece.reshape(*outer, math.prod(piece.shape[-3:])) for piece in pieces], axis=-1)


def pack_for_channels(weights: Array, width: int) -> Array:
    """(..., steps, filters) to (..., panels, steps, width), with zeros for the filters that the last panel lacks."""
    *outer, steps, filters = weights.shape
    packed = aligned_zeros((*outer, ceil_div(filters, width), steps, width), weights.dtype)
    for panel, start in enumerate(range(0, filters, width)):
        packed[..., panel, :, : filters - start] = weights[..., start : start + width]
    return packed


def transform_weights(weights: Array, transforms: tuple[Transform, ...]) -> Array:
    """Apply G along the leading axes, whose points become one axis; its last entry, for the baseline, sums the taps.

    The arithmetic is in float64, so each weight is rounded only once.
    """
    g = _weight_matrix(transforms)
    columns = weights.reshape(g.shape[1], -1)
    result = aligned_zeros((len(g), columns.shape[1]), weights.dtype)
    for start in range(0, columns.shape[1], _TRANSFORMED_COLUMNS):
        some = slice(start, start + _TRANSFORMED_COLUMNS)
        result[:, some] = g @ columns[:, some]
    return result.reshape(len(g), *weights.shape[len(transforms) :])


@cache
def _weight_matrix(transforms: tuple[Transform, ...]) -> Array:
    matrices: list[Array] = [np.array(transform.matrices[1], FLOAT64) for transform in transforms]
    g = reduce(np.kron, matrices)
    return np.vstack([g, np.ones(g.shape[1])])


def packing_launch(
    target: Target,
    weights: Tensor,
    packed: Tensor,
    width: int,
    places: Sequence[int],
    strides: tuple[int, int],
    transforms: tuple[Transform, ...] = (),
) -> KernelCall:
    """From (groups, filters, channels, z, y, x).

    Each point's [channel][filter of a panel] begins at its place, plus the `strides` of groups and panels.
    """
    groups, filters, channels, *kernel = weights.shape
    schedule = Packing(target, packed.dtype, weights.dtype, width, tuple(kernel), transforms)
    tasks, blocks = cut([groups, filters, channels], [1, width, _TASK_CHANNELS])
    arguments = {"weights": weights, "packed": packed, "places": Tensor.of(places, INT64), "jumps": strides, **blocks}
    return KernelCall(schedule, tasks, arguments, {"rows": len(places) * schedule.pitch * 8 // packed.dtype.itemsize})


@dataclass(frozen=True)
class Packing(Schedule):
    source: DType
    width: int
    kernel: tuple[int, ...]
    transforms: tuple[Transform, ...]

    @property
    def _channels(self) -> int:
        return max(_ROW // self.width, 1)

    @property
    def pitch(self) -> int:
        return odd_lines(self._channels * self.width, FLOAT64)

    def generate(self, k: Builder) -> None:
        w, jumps = TensorArgument.argument(k, "weights", 6, self.source, self.dtype), k.argument_list("jumps", 2)
        points = [t.points for t in self.transforms] or self.kernel
        # Transforms are in float64, so that each weight is rounded only once.
        rows = Rows.dense(section(k, "rows", FLOAT64 if self.transforms else self.dtype), points, self.pitch)
        with each_block(k, 3) as block, k.loop(0, block.counts[2], self._channels) as done:
            group, first_filter, channel = *block.starts[:2], block.starts[2] + done
            count = (block.counts[2] - done).min(self._channels)
            with k.loop(0, self.width, k.lanes) as f, k.loop(count) as c:
                exist, total = k.mask(0, block.counts[1] - f), Variable(k.vector(0, FLOAT64))
                with k.loops(*self.kernel) as tap:
                    values = w.at(group, first_filter + f, channel + c, *tap).load(exist, w.strides[1])
                    (rows.at(*tap) + (c * self.width + f)).store(values)
                    total.value += values.astype(FLOAT64)
                if self.transforms:  # The baseline's weights follow those of the points.
                    (rows.first + (math.prod(points) * self.pitch + c * self.width + f)).store(total.value)
            for axis, transform in enumerate(self.transforms):
                if transform.points > 1:
                    along(axis, transform.weigh, rows, rows, [*points[:axis], *self.kernel[axis:]], count * self.width)
            panel = k.pointer("packed") + (group * jumps[0] + block.numbers[1] * jumps[1] + channel * self.width)
            products = math.prod(points) + bool(self.transforms)
            with k.loop(products) as point, k.loop(0, count * self.width, k.lanes) as column:
                place = panel + (k.pointer("places")[point] + column)
                place.store((rows.first + (point * self.pitch + column)).load())

"""Packs weights that change from run to run, for the kernels with vectors along the filters.

The result is that of the schedule's `pack`, but for places that its kernel never reads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from voxelith.backend.tensor import Tensor, odd_lines
from voxelith.cpu.blocks import cut, each_block
from voxelith.cpu.builder import Builder
from voxelith.cpu.conv.axis_passes import Rows, along
from voxelith.cpu.conv.transforms import Transform
from voxelith.cpu.kernel import Launch, Schedule, View, section
from voxelith.cpu.targets import Target
from voxelith.shapes.dtypes import FLOAT64, INT64, DType

_ROW, _TASK_CHANNELS = 128, 64  # The first is in elements, which are transformed together.


def packing(
    target: Target,
    weights: Tensor,
    packed: Tensor,
    width: int,
    places: Sequence[int],
    strides: tuple[int, int],
    transforms: tuple[Transform, ...] = (),
) -> Launch:
    """From (groups, filters, channels, z, y, x).

    Each point's [channel][filter of a panel] begins at its place, plus the `strides` of groups and panels.
    """
    groups, filters, channels, *kernel = weights.shape
    schedule = Packing(target, packed.dtype, weights.dtype, width, tuple(kernel), transforms)
    tasks, blocks = cut([groups, filters, channels], [1, width, _TASK_CHANNELS])
    arguments = {"weights": weights, "packed": packed, "places": Tensor.of(places, INT64), "jumps": strides, **blocks}
    return Launch(schedule, tasks, arguments, {"rows": len(places) * schedule.pitch * 8 // packed.dtype.itemsize})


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
        w, jumps = View.argument(k, "weights", 6, self.source, self.dtype), k.argument_list("jumps", 2)
        points = [t.points for t in self.transforms] or self.kernel
        # Transforms are in float64, so that each weight is rounded only once.
        rows = Rows.dense(section(k, "rows", FLOAT64 if self.transforms else self.dtype), points, self.pitch)
        with each_block(k, 3) as block, k.loop(0, block.counts[2], self._channels) as done:
            group, first_filter, channel = *block.starts[:2], block.starts[2] + done
            count = (block.counts[2] - done).min(self._channels)
            with k.loop(0, self.width, k.lanes) as f, k.loop(count) as c, k.loops(*self.kernel) as tap:
                values = w.at(group, first_filter + f, channel + c, *tap).load(
                    k.mask(0, block.counts[1] - f), w.strides[1]
                )
                (rows.at(*tap) + (c * self.width + f)).store(values)
            for axis, transform in enumerate(self.transforms):
                if transform.points > 1:
                    along(axis, transform.weigh, rows, rows, [*points[:axis], *self.kernel[axis:]], count * self.width)
            panel = k.pointer("packed") + (group * jumps[0] + block.numbers[1] * jumps[1] + channel * self.width)
            with k.loop(math.prod(points)) as point, k.loop(0, count * self.width, k.lanes) as column:
                place = panel + (k.pointer("places")[point] + column)
                place.store((rows.first + (point * self.pitch + column)).load())

"""Kernels that put weights into the form and order in which a convolution's kernel reads them.

The same kernels serve constant weights, which they pack once, and weights that change from run to run. Every size and
stride is an argument, so a whole network needs few kernels for its direct layers and one for each Winograd transform.

Vectors run along the filters, which are seldom contiguous. So the weights of a few channels at a time are first
transposed into scratch memory, by square register tiles.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.blocks import cut, each_block
from voxelith.backends.cpu.kernels.conv.axis_passes import ScratchRows, along
from voxelith.backends.cpu.kernels.conv.layer import ConvSchedule, PackedLayout
from voxelith.backends.cpu.kernels.conv.transforms import Transform
from voxelith.backends.cpu.kernels.conv.winograd import LARGEST_WEIGHT, WEIGHTS_UNSUITED, WinogradSchedule
from voxelith.backends.cpu.kernels.copy import transposed
from voxelith.backends.cpu.schedule import Arguments, KernelCall, Schedule, TensorArgument, dot, section
from voxelith.plan.tensor import Tensor, odd_lines
from voxelith.shapes.dtypes import FLOAT64, INT64, Array, DType
from voxelith.shapes.rounding import ceil_div, round_up

_TASK_CHANNELS = 64
_TASK_TILES = 16  # Where the filters are contiguous, neighbouring tiles share cache lines and pages.
_TRANSFORMED_VECTORS = 8  # So many go through the transform together. They are neighbours in each slot.
_TILES_AHEAD, _RUNS_AHEAD, _ROWS_AHEAD = 2, 4, 16  # how far the two kinds of loads and the stores prefetch
_SHORTEST_RUN = 4
_LEAST_WHOLE = float(1 << 23)  # Every float32 from here on is a whole number.


def packing_call(schedule: ConvSchedule, layout: PackedLayout, weights: Tensor, packed: Tensor) -> KernelCall:
    """Return the call that packs (groups, filters, channels, z, y, x) weights.

    That of a Winograd schedule also needs a `flag`, which it raises if the weights do not suit Winograd's method.
    """
    groups, filters, channels, *kernel = weights.shape
    tiles = ceil_div(filters, layout.tile_size)
    tasks, blocks = cut([groups, tiles, channels], [1, _TASK_TILES if weights.strides[1] == 1 else 1, _TASK_CHANNELS])
    offsets = np.dot(list(np.ndindex(*kernel)), weights.strides[3:])
    run = _contiguous_run(weights, offsets)
    staged = min(channels, schedule.lanes) * len(offsets) * round_up(layout.tile_size + 1, schedule.lanes)
    sections = {"staged": staged if run else 0}
    arguments: Arguments = {
        "ahead": schedule.lanes * (weights.strides[2] if run == "taps" else _RUNS_AHEAD),
        "taps": len(offsets),
        "tap offsets": Tensor.of(offsets, INT64),
        "taps by offset": Tensor.of(np.argsort(offsets), INT64),
        "weights": weights,
        "packed": packed,
        "filters": filters,
        "tiles": (layout.tile_size, 0) if layout.pads_last_tile else divmod(filters, tiles),
        "steps": (layout.by_group, layout.by_filter, layout.by_channel),
        "starts": Tensor.of(layout.starts, INT64),
        **blocks,
    }
    common = schedule.target, schedule.dtype, weights.dtype, run
    if not isinstance(schedule, WinogradSchedule):
        return KernelCall(TapPacking(*common), tasks, arguments, sections)
    packing = WinogradPacking(*common, schedule.weight_transforms, schedule.baseline_sums)
    rows = schedule.weight_sets * packing.pitch * FLOAT64.itemsize // schedule.dtype.itemsize
    columns = math.prod(kernel[len(schedule.weight_transforms) :])
    # The slots would evict each other's lines from the caches, long before a kernel reads them.
    streams = layout.pads_last_tile and packed.nbytes > schedule.target.cache_bytes
    arguments = {**arguments, "columns": columns, "streams": int(streams)}
    return KernelCall(packing, tasks, arguments, {**sections, "rows": rows})


def _contiguous_run(weights: Tensor, tap_offsets: Array) -> str | None:
    """Return "taps" or "channels" if those are contiguous and worth transposing, and otherwise None."""
    if weights.strides[1] == 1:
        return None
    if len(tap_offsets) >= _SHORTEST_RUN and (np.diff(np.sort(tap_offsets)) == 1).all():
        return "taps"
    return "channels" if weights.shape[2] >= _SHORTEST_RUN and weights.strides[2] == 1 else None


class _Task:
    """A piece of work inside a kernel: one tile of one group's filters, and a run of their channels."""

    def __init__(self, k: Builder, packing: "_Packing", group: Int, tile: Int, channels: tuple[Int, Int]) -> None:
        self._k, self._run, self._group, self.channels = k, packing.run, group, channels
        self.weights = TensorArgument.argument(k, "weights", 6, packing.source, k.dtype)
        size, wider = k.argument_list("tiles", 2)
        self._first_filter, self.size = tile * size + tile.min(wider), size + (tile < wider).as_int()
        self._filters = (k.argument("filters") - self._first_filter).min(self.size)

    def stage(self) -> None:
        """Transpose the weights into scratch memory. The task has no more channels than a vector has lanes."""
        k, (start, stop), taps = self._k, self.channels, self._k.argument("taps")
        offsets, by_offset = k.pointer("tap offsets"), k.pointer("taps by offset")
        with k.loop(0, self.size, k.lanes) as f:
            if self._run == "channels":
                with k.loop(taps) as tap:
                    self._transpose(f, start, offsets[tap], stop - start, lambda i: (start + i, tap))
            else:
                with k.loop(start, stop) as channel, k.loop(0, taps, k.lanes) as first:
                    offset = offsets[by_offset[first]]
                    self._transpose(f, channel, offset, taps - first, lambda i: (channel, by_offset[first + i]))

    def _transpose(self, f: Int, channel: Int, offset: Int, count: Int, owner: Callable[[int], Sequence[Int]]) -> None:
        """Stage up to a vector's worth of contiguous weights of each filter. `owner` gives each's channel and tap."""
        k, last, exist = self._k, self._filters - 1, self._k.mask(0, self._filters - f)
        first = self.weights.at(self._group, self._first_filter, channel) + offset
        rows = [first + (f + i).min(last) * self.weights.strides[1] for i in range(k.lanes)]
        for row in rows:
            (row + k.argument("ahead")).prefetch(2)
        for i, values in enumerate(transposed([row.load(k.mask(0, count)) for row in rows])):
            with k.when(count > i):
                self._staged(f, *owner(i)).store(values.where(exist, 0))

    def _staged(self, f: Int, channel: Int, tap: Index) -> Pointer:
        k = self._k
        row = (channel - self.channels[0]) * k.argument("taps") + tap
        return section(k, "staged") + (row * (self.size.ceil_div(k.lanes) * k.lanes) + f)

    def load(self, f: Int, channel: Int, tap: Index) -> Vector:
        """Load a vector of the tile's filters from `f` on. Those that the layer does not have are zero."""
        if self._run:
            return self._staged(f, channel, tap).load()
        first = self.weights.at(self._group, self._first_filter + f, channel) + self._k.pointer("tap offsets")[tap]
        k, step, values = self._k, self.weights.strides[1], Variable(self._k.vector(0))
        for is_contiguous in k.cases(step.equals(1)):
            if is_contiguous:
                (first + _TILES_AHEAD * self.size).prefetch(2)
            values.value = first.load(k.mask(0, self._filters - f), 1 if is_contiguous else step)
        return values.value

    def place(self, slot: Int, f: Int, channel: Int, column: Index = 0) -> Pointer:
        """Return where `PackedLayout` puts the tile's filters from `f` on."""
        k, starts = self._k, self._k.pointer("starts")
        by_group, by_filter, by_channel = k.argument_list("steps", 3)
        tile: Pointer = k.pointer("packed") + (self._group * by_group + self._first_filter * by_filter)
        row = starts[slot * 2 + 1] + channel * by_channel + column
        return tile + (starts[slot * 2] + row * self.size + f)

    def store(self, values: Vector, slot: Int, f: Int, channel: Int, column: Index = 0) -> None:
        place = self.place(slot, f, channel, column)
        for mask in self._k.masks(0, self.size - f):
            place.store(values, mask)
            (place + _ROWS_AHEAD * self.size).prefetch(2)


@dataclass(frozen=True)
class _Packing(Schedule):
    source: DType
    run: str | None  # what is contiguous in the weights, if they are staged

    @contextmanager
    def each_task(self, k: Builder) -> Iterator[tuple[_Task, Condition]]:
        """Emit the loops over tasks and their pieces. Yield each piece, and whether it is the launch's first."""
        with each_block(k, 3) as block, k.loop(block.starts[1], block.starts[1] + block.counts[1]) as tile:
            (group, _, start), step = block.starts, k.lanes if self.run else _TASK_CHANNELS
            with k.loop(start, stop := start + block.counts[2], step) as channel:
                task = _Task(k, self, group, tile, (channel, (channel + step).min(stop)))
                if self.run:
                    task.stage()
                yield task, (group + tile + channel).equals(0)


@dataclass(frozen=True)
class TapPacking(_Packing):
    """Moves the weights of a direct kernel, with a slot for each tap."""

    def generate(self, k: Builder) -> None:
        with (
            self.each_task(k) as (task, _),
            k.loop(k.argument("taps")) as tap,
            k.loop(*task.channels) as channel,
            k.loop(0, task.size, k.lanes) as f,
        ):
            task.store(task.load(f, channel, tap), tap, f, channel)


@dataclass(frozen=True)
class WinogradPacking(_Packing):
    """Applies G along the leading axes, with a slot for each point, and last those for the sums of the taps.

    The arithmetic is in float64, so each weight is rounded only once. The taps of an axis without a transform are
    columns.
    """

    transforms: tuple[Transform, ...]
    baseline_sums: tuple[int, ...]

    @property
    def pitch(self) -> int:
        return odd_lines(_TRANSFORMED_VECTORS * self.lanes, FLOAT64)

    def generate(self, k: Builder) -> None:
        points, taps = [t.weights for t in self.transforms], [t.taps for t in self.transforms]
        rows, baseline = ScratchRows.dense(section(k, "rows", FLOAT64), points, self.pitch), math.prod(points)
        baselines = math.prod(self.baseline_sums)
        with self.each_task(k) as (task, is_first):
            with k.when(is_first):
                self._refuse_whole_numbers(k, task.weights)
            per_channel = task.size.ceil_div(k.lanes)
            start, stop = (channel * per_channel for channel in task.channels)
            with k.loop(start, stop, _TRANSFORMED_VECTORS) as first, k.loop(k.argument("columns")) as column:
                count = (stop - first).min(_TRANSFORMED_VECTORS)
                with k.loop(count) as c:
                    channel, vector = (first + c).digits(per_channel)
                    magnitude = Variable(k.vector(0))
                    with k.loop(baselines) as number:
                        total, firsts = Variable(k.vector(0, FLOAT64)), number.digits(*self.baseline_sums[1:])
                        with ExitStack() as nest:
                            tap = [
                                nest.enter_context(k.loop(*each))
                                for each in zip(firsts, taps, self.baseline_sums, strict=True)
                            ]
                            leading = dot([k.index(math.prod(taps[a + 1 :])) for a in range(len(taps))], tap)
                            values = task.load(vector * k.lanes, channel, leading * k.argument("columns") + column)
                            (rows.at(*tap) + c * k.lanes).store(values)
                            total.value += values.astype(FLOAT64)
                            magnitude.value += values.abs()
                        (rows.first + ((number + baseline) * self.pitch + c * k.lanes)).store(total.value)
                    with k.when((~(magnitude.value < LARGEST_WEIGHT)).any()):
                        k.pointer("flag")[0] = WEIGHTS_UNSUITED
                for axis, transform in enumerate(self.transforms):
                    if transform.points > 1:
                        along(axis, transform.weigh, rows, rows, [*points[:axis], *taps[axis:]], count * k.lanes)
                self._store(k, task, rows.first, baseline + baselines, first, count, column)

    def _store(self, k: Builder, task: _Task, rows: Pointer, slots: int, first: Int, count: Int, column: Int) -> None:
        """Store the transformed vectors. In panels of whole vectors, those of each slot are one run."""
        per_channel = task.size.ceil_div(k.lanes)
        channel, vector = first.digits(per_channel)
        for streams in k.cases(k.argument("streams") > 0):
            if streams:
                with k.loop(slots) as slot:
                    place = task.place(slot, vector * k.lanes, channel)
                    with k.loop(0, count * k.lanes, k.lanes) as at:
                        (place + at).stream((rows + (slot * self.pitch + at)).load())
            else:
                with k.loop(slots) as slot:
                    own_channel, own_vector = Variable(channel), Variable(vector)
                    with k.loop(count) as c:
                        values = (rows + (slot * self.pitch + c * k.lanes)).load()
                        task.store(values, slot, own_vector.value * k.lanes, own_channel.value, column)
                        is_last = (own_vector.value + 1).equals(per_channel)
                        own_channel.value += is_last.as_int()
                        own_vector.value = is_last.select(k.index(0), own_vector.value + 1)

    def _refuse_whole_numbers(self, k: Builder, weights: TensorArgument) -> None:
        """Raise the flag unless some weight has a fraction. With trained weights the first vector ends the search."""
        groups, _, channels = k.argument_list("size", 3)
        filters = k.argument("filters")
        kernel: list[Index] = [*(t.taps for t in self.transforms), k.argument("columns")]
        sizes = [filters.ceil_div(k.lanes), channels, *map(k.index, kernel[:3])]
        index, fractions = Variable(k.index(0)), Variable(k.index(0))
        with k.loop_while(lambda: fractions.value.equals(0) & (index.value < math.prod(sizes, start=groups))):
            group, vector, *rest = index.value.digits(*sizes)
            first = vector * k.lanes
            values = weights.at(group, first, *rest).load(k.mask(0, filters - first), weights.strides[1]).abs()
            is_rounded = ((values + _LEAST_WHOLE) - _LEAST_WHOLE - values).abs() > 0
            fractions.value = (is_rounded & (values < _LEAST_WHOLE)).any().as_int()
            index.value += 1
        with k.when(fractions.value.equals(0)):
            k.pointer("flag")[0] = WEIGHTS_UNSUITED

"""Winograd on all three axes, with vectors along the channels: the scheme for many channels.

A slot is indexed [tile][channel], so each point is one small matrix product. A task takes some or all of the filters.
Height and width are transformed in registers, and the depth through a small buffer.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product

from voxelith.backends.cpu.builder import Builder, Index, Int, Pointer
from voxelith.backends.cpu.kernels.conv.costs import spill_cycles, step_cycles
from voxelith.backends.cpu.kernels.conv.layer import CHANNEL_AXIS, Extent, Operands, PackedLayout
from voxelith.backends.cpu.kernels.conv.output import OutputStage, output_stage
from voxelith.backends.cpu.kernels.conv.product import Accumulators
from voxelith.backends.cpu.kernels.conv.winograd import TileCursor, WinogradSchedule
from voxelith.backends.cpu.schedule import KernelCall, section
from voxelith.plan.tensor import CACHE_LINE, Tensor, odd_lines
from voxelith.shapes.rounding import ceil_div, even_share, round_up

MOST_TILES = 14  # the most Winograd tiles in a micro-kernel

_LEAST_SLOT_BYTES, _MOST_SLOT_BYTES = 3 << 19, 8 << 20  # what all of one thread's slots may take

# Cycles to move one point of one vector. Dilated tiles share no cache line with the next, and prefetch badly.
_READ_CYCLES, _DILATED_READ_CYCLES, _WRITE_CYCLES = 9, 15, 4
_TILE_CYCLES = 800  # the cycles to find where a tile lies


@dataclass(frozen=True)
class Blocking:
    tiles: int  # in a block
    panels: int  # of filters, in a task


@dataclass(frozen=True)
class _Task:
    """One task's operands, and its share of the filters, inside the kernel."""

    o: Operands
    stage: OutputStage
    group: Int
    first_panel: Int
    stop_panel: Int
    slot: Int  # elements from one slot to the next


@dataclass(frozen=True)
class WinogradChannels(WinogradSchedule):
    vector_axis = CHANNEL_AXIS

    def describe(self) -> str:
        return super().describe() + ", channels last"

    def packed_layout(self) -> PackedLayout:
        """Return the layout [product][group][panel][channel][filter]."""
        layer, by_group = self.layer, self.panels * self.layer.channels * self.panel_width
        starts = [(slot * layer.groups * by_group, 0) for slot in range(self.products)]
        return PackedLayout(self.packed_weights, self.panel_width, True, by_group, layer.channels, 1, starts)

    @property
    def packed_weights(self) -> int:
        return self.products * self.layer.groups * self.panels * self.layer.channels * self.panel_width

    @property
    def _pitch(self) -> int:
        """The elements from one tile to the next in a slot."""
        elements = max(round_up(self.layer.channels, self.lanes), self.panels * self.panel_width)
        return odd_lines(elements, self.dtype) if elements * self.dtype.itemsize % 1024 == 0 else elements

    @property
    def _tile_bytes(self) -> int:
        return self.products * self._pitch * self.dtype.itemsize

    @property
    def _plane_points(self) -> int:
        return self.points // self.transforms[0].points

    @property
    def _tile_width(self) -> int:
        """The columns from one tile to the next."""
        return self.transforms[2].outputs * self.layer.dilation[2]

    def blockings(self, extent: Extent) -> list[Blocking]:
        rows = self.tile.scalars
        # A block larger than the core's own cache pays only where it saves passes over weights that are larger still.
        weight_bytes = self.packed_weights // self.layer.groups * self.dtype.itemsize
        slot_bytes = min(max(weight_bytes // 4, _LEAST_SLOT_BYTES), _MOST_SLOT_BYTES)
        most = min(slot_bytes // self._tile_bytes, self.tile_count(extent) + rows - 1, 8 * rows)
        shares = sorted({even_share(self.panels, limit) for limit in range(1, self.panels + 1)})
        return [Blocking(tiles, panels) for tiles in range(rows, max(most, rows) + 1, rows) for panels in shares]

    @lru_cache(maxsize=4096)  # noqa: B019 - Schedules are small values.
    def _blocking(self, extent: Extent, threads: int) -> Blocking:
        return min(self.blockings(extent), key=partial(self._cycles, extent, threads))

    def cycles(self, extent: Extent) -> float:
        return self._cycles(extent, 1, self._blocking(extent, 1))

    def _cycles(self, extent: Extent, threads: int, blocking: Blocking) -> float:
        layer, points, filters = self.layer, self.points, blocking.panels * self.panel_width
        forward, backward = self.transform_cycles
        read = _READ_CYCLES if layer.dilation[2] == 1 else _DILATED_READ_CYCLES
        transforms = ceil_div(layer.channels, self.lanes) * (forward + read * points)
        transforms += filters / self.lanes * (backward + _WRITE_CYCLES * points) + _TILE_CYCLES
        steps = layer.channels * step_cycles(self.target, self.tile) + self.tile.scalars * self.tile.vectors
        products = self.products * blocking.panels * steps / self.tile.scalars
        weight_bytes = self.products * layer.channels * filters * self.dtype.itemsize
        spills = spill_cycles(self.target, blocking.tiles * self._tile_bytes, weight_bytes)
        blocks = ceil_div(self.tile_count(extent), blocking.tiles) * ceil_div(self.panels, blocking.panels)
        return ceil_div(layer.groups * blocks, threads) * (blocking.tiles * (transforms + products) + spills)

    def input_loads(self, extent: Extent) -> float:
        return self.layer.groups * ceil_div(self.layer.channels, self.lanes) * self.tile_count(extent) * self.points

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> KernelCall:
        # A layer with moments is cut for threads that may not exist, for which split filters would repeat transforms.
        layer, blocking = self.layer, self._blocking(extent, 1 if self.layer.moments else threads)
        parts, slot = ceil_div(self.panels, blocking.panels), odd_lines(blocking.tiles * self._pitch, self.dtype)
        shares, tiles = self.share_tiles(extent, blocking.tiles, layer.groups * parts, threads)
        grid = (layer.groups, shares, parts)
        arguments = {**self.arguments(extent, x, y), **tiles, "grid": grid, "panels": blocking.panels, "slot": slot}
        sections = {
            "slots": (self.products + 1) * slot,
            "halfway": self.points * self.lanes,
            "upcoming": 2 * (blocking.tiles + self.tile.scalars),
        }
        return self.new_launch(math.prod(grid), arguments, sections)

    def generate(self, k: Builder) -> None:
        o, panels = Operands(k, self.layer), k.argument("panels")
        with k.denormals_flushed(), k.tasks() as index:
            group, share, part = index.digits(*k.argument_list("grid", 3)[1:])
            with output_stage(k, self, o, index, group, o.y.strides[4] * self._tile_width) as stage:
                task = _Task(o, stage, group, part * panels, ((part + 1) * panels).min(self.panels), k.argument("slot"))
                self.pipeline(k, share, partial(self._exchange, k, task), partial(self._multiply, k, task))
                stage.raise_flag()

    def _exchange(self, k: Builder, task: _Task, old: TileCursor, new: TileCursor, place: Int) -> None:
        layer, first_filter = self.layer, task.first_panel * self.panel_width
        filters = old.exists.select((task.stop_panel * self.panel_width).min(layer.filters) - first_filter, k.index(0))
        channels = new.exists.select(k.index(layer.channels), k.index(0))
        with k.loop(0, filters.max(channels), k.lanes) as c:
            points = section(k, "slots") + (place * self._pitch + c)
            with k.when(c < filters):
                self._transform_output(k, task, old, points, first_filter + c)
            with k.when(c < channels):
                self._transform_input(k, task, new, points + task.slot, c)

    def _transform_input(self, k: Builder, task: _Task, tile: TileCursor, points: Pointer, channel: Int) -> None:
        layer, o, depth, halfway = self.layer, task.o, self.transforms[0], section(k, "halfway")
        plane = self.input_plane(o, tile)
        prepare = o.input_stage(tile.batch, task.group * layer.channels + channel, lanes_are_channels=True)
        source = o.x.at(tile.batch) + (task.group * layer.channels + channel)
        is_ragged, middle = layer.channels % k.lanes, self.input_position(o, tile, 0, depth.middle_tap)
        existing = k.mask(0, layer.channels - channel) if is_ragged else None
        baseline = plane.baseline(source + o.x.offset(0, 0, middle), existing, middle.within(o.input[0]), prepare)
        (points + self.points * task.slot).store(baseline)
        with k.loop(depth.points) as a:
            z = self.input_position(o, tile, 0, a)
            x = source + o.x.offset(0, 0, z)
            for row, column in product(plane.outer.offsets, plane.inner.offsets[-self.transforms[2].outputs :]):
                (x + o.x.strides[4] * self._tile_width + row + column).prefetch(2)
            for mask in k.masks(0, layer.channels - channel) if is_ragged else [None]:
                for point, value in plane.forward(x, mask, z.within(o.input[0]), prepare, baseline):
                    (halfway + (a * self._plane_points + point) * k.lanes).store(value)
        with k.loop(self._plane_points) as first:
            indices = [first + a * self._plane_points for a in range(depth.points)]
            values = depth.forward([(halfway + index * k.lanes).load() for index in indices])
            for index, value in zip(indices, values, strict=True):
                (points + index * task.slot).store(value)

    def _transform_output(self, k: Builder, task: _Task, tile: TileCursor, points: Pointer, f: Int) -> None:
        layer, o, depth, halfway = self.layer, task.o, self.transforms[0], section(k, "halfway")
        with k.loop(self._plane_points) as first:
            indices = [first + a * self._plane_points for a in range(depth.points)]
            values = depth.backward([(points + index * task.slot).load() for index in indices])
            for index, value in zip(indices, values, strict=False):
                (halfway + index * k.lanes).store(value)
        plane, z, filter_index = self.output_plane(o, tile), tile.corner[0], task.group * layer.filters + f
        lanes: Index = layer.filters - f if layer.filters % k.lanes else k.lanes
        with k.loop((o.output[0] - z).ceil_div(layer.dilation[0]).min(depth.outputs)) as a:
            y = o.y.offset(tile.batch, 0, z + a * layer.dilation[0]) + filter_index
            bias = (o.bias + filter_index).load() + (points + self.points * task.slot).load()
            plane.backward(halfway + a * (self._plane_points * k.lanes), k.lanes, tile, f, y, bias, lanes, task.stage)

    def _list_upcoming(self, k: Builder, task: _Task, first_tile: Int, tiles: Int) -> Pointer:
        """List the offsets in x of the next block's tiles, for prefetching."""
        o, offsets = task.o, section(k, "upcoming")
        with k.loop(tiles + self.tile.scalars) as i:
            later = self.cursor(k, first_tile + tiles + i, 0, k.argument_list("tiles", 3)[2])
            corner = (at - pad for at, pad in zip(later.corner, o.pad_before, strict=True))
            offsets[i] = o.x.offset(later.batch, 0, *corner) + task.group * self.layer.channels
        return offsets

    def _multiply(self, k: Builder, task: _Task, first_tile: Int, tiles: Int) -> None:
        """Multiply each slot by its weights.

        Rows past the last tile may hold anything: no other row depends on them, and they are never read back. Meanwhile
        it prefetches the next panel of weights, the next slot, and for each point a voxel of the next block.
        """
        layer, tile, width, o = self.layer, self.tile, self.panel_width, task.o
        panel_size, line = layer.channels * width, CACHE_LINE // self.dtype.itemsize
        upcoming = self._list_upcoming(k, task, first_tile, tiles)
        with k.loop(self.products) as point, k.loop(task.first_panel, task.stop_panel) as panel:
            weights = o.weights + ((point * layer.groups + task.group) * self.panels + panel) * panel_size
            to_next_point = layer.groups * self.panels + task.first_panel - panel
            next_panel = weights + (panel + 1 < task.stop_panel).select(k.index(1), to_next_point) * panel_size
            place = point.digits(*(t.points for t in self.transforms[1:]))
            voxel = o.x.at(0, 0, *(at * d for at, d in zip(place, layer.dilation, strict=True)))
            fetches_input = panel.equals(task.first_panel) & (place[2] + 1 > layer.kernel[2] - 1)
            with k.loop(0, tiles, tile.scalars) as first:
                rows = section(k, "slots") + (point * task.slot + first * self._pitch)
                part = (first // tile.scalars * line).min(max(width - line, 0)) * layer.channels
                accumulators = Accumulators(k, tile.scalars, tile.vectors)
                with k.loop(0, layer.channels, line) as start:
                    with k.when(fetches_input):
                        for i in range(tile.scalars):
                            (voxel + (upcoming[first + i] + start)).prefetch(2)
                    with k.loop(start, (start + line).min(layer.channels)) as c:
                        (next_panel + (part + c * line)).prefetch(2)
                        (rows + (2 * task.slot + c * tile.scalars)).prefetch(2)
                        accumulators.add(
                            [rows + (task.slot + c) + i * self._pitch for i in range(tile.scalars)],
                            [weights + c * width + j * k.lanes for j in range(tile.vectors)],
                        )
                for i, j, total in accumulators:
                    (rows + (panel - task.first_panel) * width + (i * self._pitch + j * k.lanes)).store(total)

"""Winograd on all three axes, with vectors along the channels: the scheme for many channels.

A task takes a block of tiles, and some or all of the filters, through three stages:

    slots[point + 1][tile][channel] = Bᵀ x, along each axis
    slots[point][tile][filter]      = slots[point + 1] times that point's weights: one small matrix product a point
    y                               = Aᵀ slots, along each axis

Each product overwrites the slot that the one before has finished with.
"""

import math
from dataclasses import dataclass, replace
from itertools import product

from voxelith.cpu.builder import Builder, Int
from voxelith.cpu.conv.layer import CHANNEL_AXIS, ConvSchedule, Extent, Operands
from voxelith.cpu.conv.output import NanWatch
from voxelith.cpu.conv.planes import Side, backward_plane, forward_plane
from voxelith.cpu.conv.product import Accumulators, pack_for_channels, spill_cycles, step_cycles
from voxelith.cpu.conv.winograd import Transform, transform_weights
from voxelith.cpu.kernel import Launch, section
from voxelith.cpu.targets import CACHE_LINE
from voxelith.cpu.tensor import Tensor, ceil_div, even_share, odd_lines, round_up
from voxelith.ir import Array

MOST_TILES = 14  # in a micro-kernel

_LEAST_SLOT_BYTES, _MOST_SLOT_BYTES = 3 << 19, 8 << 20  # what all of one thread's slots may take


@dataclass(frozen=True)
class _Blocking:
    tiles: int  # in a block
    panels: int  # of filters, in a task


@dataclass(frozen=True)
class _Task:
    """Inside the kernel."""

    group: Int
    start: Int  # the first tile
    stop: Int
    first_panel: Int
    stop_panel: Int
    slot: Int  # elements from one slot to the next


@dataclass(frozen=True)
class WinogradChannels(ConvSchedule):
    transforms: tuple[Transform, ...]

    vector_axis = CHANNEL_AXIS

    def describe(self) -> str:
        return "Winograd " + " × ".join(map(str, self.transforms)) + ", channels last"

    def pack(self, weights: Array) -> Array:
        by_panel = pack_for_channels(weights.transpose(3, 4, 5, 0, 2, 1), self._width)
        return transform_weights(by_panel, self.transforms)

    @property
    def packed_weights(self) -> int:
        return self._points * self.layer.groups * self._panels * self.layer.channels * self._width

    @property
    def _points(self) -> int:
        return math.prod(transform.points for transform in self.transforms)

    @property
    def _width(self) -> int:
        """Filters in a panel of weights."""
        return self.tile.vectors * self.lanes

    @property
    def _panels(self) -> int:
        return ceil_div(self.layer.filters, self._width)

    @property
    def _pitch(self) -> int:
        """From one tile to the next in a slot."""
        elements = max(round_up(self.layer.channels, self.lanes), self._panels * self._width)
        return odd_lines(elements, self.dtype) if elements * self.dtype.itemsize % 1024 == 0 else elements

    @property
    def _tile_bytes(self) -> int:
        return self._points * self._pitch * self.dtype.itemsize

    def _tile_count(self, extent: Extent) -> int:
        counts = (t.tile_count(extent.output[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms))
        return extent.batch * math.prod(counts)

    def blockings(self, extent: Extent) -> list[_Blocking]:
        tiles, rows = self._tile_count(extent), self.tile.scalars
        # A block larger than the core's own cache pays only where it saves passes over weights that are larger still.
        weight_bytes = self.packed_weights // self.layer.groups * self.dtype.itemsize
        slot_bytes = min(max(weight_bytes // 4, _LEAST_SLOT_BYTES), _MOST_SLOT_BYTES)
        most = min(slot_bytes // self._tile_bytes, tiles + rows - 1)
        return [
            _Blocking(block, panels)
            for block in range(rows, max(min(most, 16 * rows), rows) + 1, rows)
            for panels in sorted({even_share(self._panels, most) for most in range(1, self._panels + 1)})
        ]

    def _blocking(self, extent: Extent, threads: int) -> _Blocking:
        return min(self.blockings(extent), key=lambda blocking: self._cycles(extent, blocking, threads))

    def cycles(self, extent: Extent) -> float:
        return self._cycles(extent, self._blocking(extent, 1), 1)

    def _cycles(self, extent: Extent, blocking: _Blocking, threads: int) -> float:
        layer, (depth, height, width), points = self.layer, self.transforms, self._points
        filters = blocking.panels * self._width
        forward = sum(t.forward_operations * points // t.points for t in self.transforms)
        backward = depth.backward_operations * height.points * width.points + depth.outputs * (
            height.backward_operations * width.points + width.backward_operations * height.outputs
        )
        transforms = ceil_div(layer.channels, self.lanes) * (forward / 2 + 3 * points)
        transforms += filters / self.lanes * (backward / 2 + 3 * points)
        steps = layer.channels * step_cycles(self.target, self.tile) + self.tile.scalars * self.tile.vectors
        products = points * blocking.panels * steps / self.tile.scalars

        weight_bytes = points * layer.channels * filters * self.dtype.itemsize
        spills = spill_cycles(self.target, blocking.tiles * self._tile_bytes, weight_bytes)
        per_task = blocking.tiles * (transforms + products + 200) + spills
        tasks = (
            layer.groups * ceil_div(self._tile_count(extent), blocking.tiles) * ceil_div(self._panels, blocking.panels)
        )
        return ceil_div(tasks, threads) * per_task

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> Launch:
        layer, blocking, tiles = self.layer, self._blocking(extent, threads), self._tile_count(extent)
        blocks, parts = ceil_div(tiles, blocking.tiles), ceil_div(self._panels, blocking.panels)
        task_blocks = even_share(blocks, blocks * parts * layer.groups // (threads * 16))
        shares = ceil_div(blocks, task_blocks)
        slot = odd_lines(blocking.tiles * self._pitch, self.dtype)
        aligned_groups = layer.groups == 1 or layer.filters % self.lanes == 0
        arguments = {
            **extent.arguments(x, y),
            **{f"tiling {a}": t.tiling(extent.output[a], layer.dilation[a]) for a, t in enumerate(self.transforms)},
            "grid": (shares, parts),
            "blocking": (blocking.tiles, task_blocks * blocking.tiles, blocking.panels, tiles, slot),
            "stream": int(aligned_groups and y.can_stream(CHANNEL_AXIS, self.lanes)),
        }
        sections = {"slots": (self._points + 1) * slot, "halfway": self._points * self.lanes}
        return Launch(self, layer.groups * shares * parts, arguments, sections)

    def generate(self, k: Builder) -> None:
        o, layer = Operands(k), self.layer
        block_tiles, task_tiles, task_panels, all_tiles, slot = k.argument_list("blocking", 5)
        with k.denormals_flushed(), k.tasks() as index:
            group, share, part = index.digits(*k.argument_list("grid", 2))
            start, stop = share * task_tiles, ((share + 1) * task_tiles).min(all_tiles)
            task = _Task(group, start, stop, part * task_panels, ((part + 1) * task_panels).min(self._panels), slot)
            watch = NanWatch(k)
            with k.loop(start, stop + block_tiles, block_tiles) as first:
                with k.loop(block_tiles) as tile:
                    self._exchange(k, o, task, first + tile - block_tiles, first + tile, tile, watch)
                with k.when(first < stop):
                    self._multiply(k, o, task, (stop - first).min(block_tiles))
            watch.raise_flag()

    def _corner(self, k: Builder, tile: Int) -> list[Int]:
        """A tile's first output: (n, z, y, x)."""
        tilings = [k.argument_list(f"tiling {axis}", 3) for axis in range(3)]
        n, *tiles = tile.digits(*(tiling[0] for tiling in tilings))
        return [n, *(t.tile_start(tiles[a], tilings[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms))]

    def _exchange(self, k: Builder, o: Operands, task: _Task, old: Int, new: Int, place: Int, watch: NanWatch) -> None:
        """Tile `old` leaves the slots as tile `new` takes its place, so each cache line is fetched once for both."""
        layer, (depth, height, width), halfway = self.layer, self.transforms, section(k, "halfway")
        plane_points, next_tile = height.points * width.points, width.outputs * layer.dilation[2]
        has_old, has_new = (old - task.start).within(task.stop - task.start), new < task.stop
        old_corner, new_corner = (self._corner(k, tile.max(0).min(task.stop - 1)) for tile in (old, new))
        first_filter = task.first_panel * self._width
        filters = has_old.select((task.stop_panel * self._width).min(layer.filters) - first_filter, k.index(0))
        channels = has_new.select(k.index(layer.channels), k.index(0))

        with k.loop(0, filters.max(channels), k.lanes) as c:
            points = section(k, "slots") + (place * self._pitch + c)
            with k.when(c < filters):
                with k.loop(plane_points) as point:
                    column = [(points + (point + a * plane_points) * task.slot).load() for a in range(depth.points)]
                    for a, value in enumerate(depth.backward(column)):
                        (halfway + (point + a * plane_points) * k.lanes).store(value)
                n, z, *corner = old_corner
                sides = [Side.of_output(o, layer, 1 + a, t, corner[a]) for a, t in enumerate((height, width))]
                f = task.group * layer.filters + first_filter + c
                lanes = filters - c if layer.filters % k.lanes else k.lanes
                with k.loop((o.output[0] - z).ceil_div(layer.dilation[0]).min(depth.outputs)) as a:
                    plane, y = halfway + a * (plane_points * k.lanes), o.y.at(n, 0, z + a * layer.dilation[0]) + f
                    backward_plane(
                        k,
                        plane,
                        k.lanes,
                        y,
                        *sides,
                        lanes,
                        next_tile * o.y.strides[4],
                        layer,
                        (o.bias + f).load(),
                        watch,
                    )
            with k.when(c < channels):
                n, z0, *corner = new_corner
                outer, inner = (Side.of_input(o, layer, 1 + a, t, corner[a]) for a, t in enumerate((height, width)))
                with k.loop(depth.points) as a:
                    z = z0 - o.before[0] + a * layer.dilation[0]
                    x = o.x.at(n, 0, z) + (task.group * layer.channels + c)
                    rows = replace(outer, exist=[exists & z.within(o.input[0]) for exists in outer.exist])
                    for row, column in product(outer.offsets, inner.offsets[-width.outputs :]):
                        (x + o.x.strides[4] * next_tile + row + column).prefetch(2)
                    for mask in k.masks(0, channels - c) if layer.channels % k.lanes else [None]:
                        for point, value in forward_plane(k, x, rows, inner, mask):
                            (halfway + (a * plane_points + point) * k.lanes).store(value)
                with k.loop(plane_points) as point:
                    column = [(halfway + (point + a * plane_points) * k.lanes).load() for a in range(depth.points)]
                    for a, value in enumerate(depth.forward(column)):
                        (points + (point + (a * plane_points + 1)) * task.slot).store(value)

    def _multiply(self, k: Builder, o: Operands, task: _Task, tiles: Int) -> None:
        """Rows past the last tile hold anything: no other row depends on them, and they are never read back."""
        layer, tile = self.layer, self.tile
        panel_size, line = layer.channels * self._width, CACHE_LINE // self.dtype.itemsize
        with k.loop(self._points) as point, k.loop(task.first_panel, task.stop_panel) as panel:
            weights = o.weights + ((point * layer.groups + task.group) * self._panels + panel) * panel_size
            to_next_point = layer.groups * self._panels + task.first_panel - panel
            next_panel = weights + (panel + 1 < task.stop_panel).select(k.index(1), to_next_point) * panel_size
            with k.loop(0, tiles, tile.scalars) as first:
                rows = section(k, "slots") + (point * task.slot + first * self._pitch)
                # Each pass over this panel fetches a part of the next one, and the same rows of the next slot.
                part = (first // tile.scalars * line).min(max(self._width - line, 0)) * layer.channels
                accumulators = Accumulators(k, tile.scalars, tile.vectors)
                with k.loop(layer.channels) as c:
                    (next_panel + (part + c * line)).prefetch(2)
                    (rows + (2 * task.slot + c * tile.scalars)).prefetch(2)
                    accumulators.add(
                        [rows + (task.slot + c) + i * self._pitch for i in range(tile.scalars)],
                        [weights + c * self._width + j * k.lanes for j in range(tile.vectors)],
                    )
                for i, j, total in accumulators:
                    (rows + (panel - task.first_panel) * self._width + (i * self._pitch + j * k.lanes)).store(total)

"""Winograd on all three axes, with vectors along the channels: the scheme for many channels.

A task takes a block of tiles, and some or all of the filters, through three stages:

    slots[point + 1][tile][channel] = Bᵀ x, along each axis
    slots[point][tile][filter]      = slots[point + 1] times that point's weights: one small matrix product a point
    y                               = Aᵀ slots, along each axis

Each product overwrites the slot that the one before has finished with.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from voxelith.cpu.builder import Builder, Int, Pointer
from voxelith.cpu.conv.layer import CHANNEL_AXIS, ConvSchedule, Extent, Operands
from voxelith.cpu.conv.output import NanWatch, can_stream, store
from voxelith.cpu.conv.product import Accumulators, pack_for_channels, step_cycles
from voxelith.cpu.conv.winograd import Transform, transform_weights
from voxelith.cpu.functions import activate
from voxelith.cpu.kernel import Launch, section
from voxelith.cpu.targets import CACHE_LINE, SHARED_CACHE_BYTES_PER_CYCLE
from voxelith.cpu.tensor import aligned_zeros, Tensor, ceil_div, even_share, odd_lines, round_up
from voxelith.ir import Array
import os
X = lambda name, default: type(default)(os.environ.get(name, default))

MOST_TILES = 14  # in a micro-kernel

_MOST_SLOT_BYTES = 8 << 20  # for all of one thread's slots


@dataclass(frozen=True)
class _Blocking:
    tiles: int  # in a block
    panels: int  # of filters, in a task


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

    def _tile_count(self, extent: Extent) -> int:
        counts = (t.tile_count(extent.output[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms))
        return extent.batch * math.prod(counts)

    def _blocking(self, extent: Extent, threads: int) -> _Blocking:
        tiles, rows = self._tile_count(extent), self.tile.scalars
        if X("T", 0):
            return _Blocking(X("T", 0) * rows, even_share(self._panels, ceil_div(self._panels, X("PARTS", 1))))
        most = min(_MOST_SLOT_BYTES // (self._points * self._pitch * self.dtype.itemsize), tiles + rows - 1)
        options = [
            _Blocking(block, panels)
            for block in range(rows, max(min(most, 16 * rows), rows) + 1, rows)
            for panels in sorted({even_share(self._panels, most) for most in range(1, self._panels + 1)})
        ]
        return min(options, key=lambda blocking: self._cycles(extent, blocking, threads))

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

        # Weights pass through the cache once a block. Slots that do not fit beside them leave it and return.
        weight_bytes = points * layer.channels * filters * self.dtype.itemsize
        slot_bytes = points * blocking.tiles * self._pitch * self.dtype.itemsize
        spilled = min(max((slot_bytes + min(weight_bytes, slot_bytes)) / self.target.cache_bytes - 0.8, 0), 1)
        traffic = 0 if slot_bytes + weight_bytes < 0.8 * self.target.cache_bytes else 0.5 * weight_bytes
        traffic += 2 * spilled * points * blocking.tiles * (layer.channels + filters) * self.dtype.itemsize

        per_task = blocking.tiles * (transforms + products + 200) + traffic / SHARED_CACHE_BYTES_PER_CYCLE
        tasks = layer.groups * ceil_div(self._tile_count(extent), blocking.tiles) * ceil_div(self._panels, blocking.panels)
        return ceil_div(tasks, threads) * per_task

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> Launch:
        layer, blocking, tiles = self.layer, self._blocking(extent, threads), self._tile_count(extent)
        blocks, parts = ceil_div(tiles, blocking.tiles), ceil_div(self._panels, blocking.panels)
        slot = odd_lines(blocking.tiles * self._pitch, self.dtype)
        aligned_groups = layer.groups == 1 or layer.filters % self.lanes == 0
        arguments = {
            **extent.arguments(x, y),
            **{f"tiling {a}": t.tiling(extent.output[a], layer.dilation[a]) for a, t in enumerate(self.transforms)},
            "grid": (blocks, parts),
            "blocking": (blocking.tiles, blocking.panels, tiles, slot),
            "zeros": Tensor.like(aligned_zeros([self.lanes], self.dtype), constant=True),
            "stream": int(aligned_groups and can_stream(y, CHANNEL_AXIS, self.lanes)) * X("NT", 1),
        }
        sections = {"slots": (self._points + 1) * slot, "halfway": self._points * self.lanes, "discard": self.lanes}
        return Launch(self, layer.groups * blocks * parts, arguments, sections)

    def generate(self, k: Builder) -> None:
        o, layer, slots = Operands(k), self.layer, section(k, "slots")
        block_tiles, task_panels, all_tiles, slot = k.argument_list("blocking", 4)
        with k.denormals_flushed(), k.tasks() as task:
            group, block, part = task.digits(*k.argument_list("grid", 2))
            first = block * block_tiles
            tiles = (all_tiles - first).min(block_tiles)
            panels = part * task_panels, ((part + 1) * task_panels).min(self._panels)

            with k.loop(tiles) as tile:
                corner = self._corner(k, first + tile)
                with k.loop(0, layer.channels, k.lanes) as c:
                    place = slots + (slot + tile * self._pitch + c)
                    self._transform_input(k, o, corner, group * layer.channels + c, layer.channels - c, place, slot)

            self._multiply(k, o, group, tiles, panels, slot)

            watch = NanWatch(k)
            with k.loop(tiles) as tile:
                corner = self._corner(k, first + tile)
                with k.loop(panels[0] * self._width, (panels[1] * self._width).min(layer.filters), k.lanes) as f:
                    place = slots + (tile * self._pitch + f - panels[0] * self._width)
                    self._transform_output(k, o, corner, group * layer.filters + f, layer.filters - f, place, slot, watch)
            watch.raise_flag()

    def _corner(self, k: Builder, tile: Int) -> list[Int]:
        """A tile's first output: (n, z, y, x)."""
        tilings = [k.argument_list(f"tiling {axis}", 3) for axis in range(3)]
        n, *tiles = tile.digits(*(tiling[0] for tiling in tilings))
        return [n, *(t.tile_start(tiles[a], tilings[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms))]

    def _transform_input(
        self, k: Builder, o: Operands, corner: Sequence[Int], channel: Int, lanes: Int, place: Pointer, slot: Int
    ) -> None:
        """One vector of channels of one tile: each plane in registers, then the depth, through a small buffer."""
        (depth, height, width), halfway, dilation = self.transforms, section(k, "halfway"), self.layer.dilation
        plane_points = height.points * width.points
        n, z0, y0, x0 = corner[0], *(at - pad for at, pad in zip(corner[1:], o.before, strict=True))
        ys, xs = [y0 + i * dilation[1] for i in range(height.points)], [x0 + i * dilation[2] for i in range(width.points)]
        with k.loop(depth.points) as a:
            z = z0 + a * dilation[0]
            for mask in k.masks(0, lanes) if self.layer.channels % k.lanes else [None]:
                rows = []
                for y in ys:
                    row, exists = o.x.at(n, 0, z, y) + channel, z.within(o.input[0]) & y.within(o.input[1])
                    inside = [exists & x.within(o.input[2]) for x in xs]
                    voxels = [i.select(row + o.x.strides[4] * x, k.pointer("zeros")) for i, x in zip(inside, xs, strict=True)]
                    rows.append(width.forward([voxel.load(mask) for voxel in voxels]))
                for w, column in enumerate(zip(*rows, strict=True)):
                    for h, value in enumerate(height.forward(column)):
                        (halfway + (a * plane_points + h * width.points + w) * k.lanes).store(value)
        with k.loop(plane_points) as point:
            planes = [point + a * plane_points for a in range(depth.points)]
            for index, value in zip(planes, depth.forward([(halfway + i * k.lanes).load() for i in planes]), strict=True):
                (place + index * slot).store(value)

    def _multiply(self, k: Builder, o: Operands, group: Int, tiles: Int, panels: tuple[Int, Int], slot: Int) -> None:
        """Rows past the last tile hold anything: no other row depends on them, and they are never read back."""
        layer, tile = self.layer, self.tile
        panel_size = layer.channels * self._width
        line = CACHE_LINE // self.dtype.itemsize
        with k.loop(self._points) as point, k.loop(*panels) as panel:
            weights = o.weights + ((point * layer.groups + group) * self._panels + panel) * panel_size
            is_last = (panel + 1).equals(panels[1])
            upcoming = weights + is_last.select((layer.groups * self._panels - panel + panels[0]) * panel_size, k.index(panel_size))
            with k.loop(0, tiles, tile.scalars) as first:
                rows = section(k, "slots") + (point * slot + first * self._pitch)
                accumulators = Accumulators(k, tile.scalars, tile.vectors)
                lines = ceil_div(self._width, line)
                ahead = upcoming + (first // tile.scalars).min(lines - 1) * (layer.channels * line)
                with k.loop(layer.channels) as c:
                    if X("PFW", 1):
                        (ahead + c * line).prefetch(2)
                    if X("PFV", 1):
                        (rows + (2 * slot + c * tile.scalars)).prefetch(2)
                    accumulators.add(
                        [rows + (slot + c) + i * self._pitch for i in range(tile.scalars)],
                        [weights + c * self._width + j * k.lanes for j in range(tile.vectors)],
                    )
                for i, j, total in accumulators:
                    (rows + (panel - panels[0]) * self._width + (i * self._pitch + j * k.lanes)).store(total)

    def _transform_output(
        self,
        k: Builder,
        o: Operands,
        corner: Sequence[Int],
        filter_index: Int,
        lanes: Int,
        place: Pointer,
        slot: Int,
        watch: NanWatch,
    ) -> None:
        (depth, height, width), halfway, dilation = self.transforms, section(k, "halfway"), self.layer.dilation
        plane_points = height.points * width.points
        n, z0, y0, x0 = corner
        with k.loop(plane_points) as point:
            column = [(place + (point + a * plane_points) * slot).load() for a in range(depth.points)]
            for a, value in enumerate(depth.backward(column)):
                (halfway + (point + a * plane_points) * k.lanes).store(value)
        bias = (o.bias + filter_index).load()
        xs = [x0 + i * dilation[2] for i in range(width.outputs)]
        with k.loop((o.output[0] - z0).ceil_div(dilation[0]).min(depth.outputs)) as a:
            plane = halfway + a * (plane_points * k.lanes)
            columns = [
                height.backward([(plane + (h * width.points + w) * k.lanes).load() for h in range(height.points)])
                for w in range(width.points)
            ]
            for i, values in enumerate(zip(*columns, strict=True)):
                y = y0 + i * dilation[1]
                row = o.y.at(n, 0, z0 + a * dilation[0], y) + filter_index
                inside = [(y < o.output[1]) & (x < o.output[2]) for x in xs]
                voxels = [i.select(row + o.y.strides[4] * x, section(k, "discard")) for i, x in zip(inside, xs, strict=True)]
                sums = watch.mark([value + bias for value in width.backward(values)])
                results = [activate(self.layer.activation, total) for total in sums]
                store(k, voxels, results, lanes if self.layer.filters % k.lanes else k.lanes)

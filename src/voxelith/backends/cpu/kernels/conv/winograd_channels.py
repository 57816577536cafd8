"""Winograd on all three axes, with vectors along the channels: the scheme for many channels.

This module sizes and prices a block of tiles. `winograd_columns` describes the kernel, and emits it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from itertools import product

from voxelith.backends.cpu.builder import Builder
from voxelith.backends.cpu.kernels.conv.costs import spill_cycles, step_cycles
from voxelith.backends.cpu.kernels.conv.layer import CHANNEL_AXIS, Extent, Operands, PackedLayout
from voxelith.backends.cpu.kernels.conv.output import output_stage
from voxelith.backends.cpu.kernels.conv.winograd import WinogradSchedule
from voxelith.backends.cpu.kernels.conv.winograd_columns import ColumnKernel, ColumnLayout
from voxelith.backends.cpu.schedule import KernelCall
from voxelith.plan.tensor import Tensor
from voxelith.shapes.rounding import ceil_div, even_share

MOST_TILES = 14  # the most Winograd tiles in a micro-kernel

_LEAST_SLOT_BYTES, _MOST_SLOT_BYTES = 3 << 19, 8 << 20  # what all of one thread's slots may take


@dataclass(frozen=True)
class Blocking:
    tiles: int  # in a block
    panels: int  # of filters, in a task


@dataclass(frozen=True)
class WinogradChannels(WinogradSchedule):
    vector_axis = CHANNEL_AXIS

    def describe(self) -> str:
        return super().describe() + ", channels last"

    def packed_layout(self) -> PackedLayout:
        """Return the layout [weight set][group][panel][channel][filter]."""
        layer, by_group = self.layer, self.panels * self.layer.channels * self.panel_width
        starts = [(slot * layer.groups * by_group, 0) for slot in range(self.weight_sets)]
        return PackedLayout(self.packed_weights, self.panel_width, True, by_group, layer.channels, 1, starts)

    @property
    def packed_weights(self) -> int:
        return self.weight_sets * self.layer.groups * self.panels * self.layer.channels * self.panel_width

    @cached_property
    def _layout(self) -> ColumnLayout:
        return ColumnLayout(self)

    @cached_property
    def _tile_bytes(self) -> int:
        return self._layout.slot_elements(1, 0) * (self._layout.plane_points + 1) * self.dtype.itemsize

    def _tile_columns(self, extent: Extent, block: float) -> float:
        """Estimate the input columns for each tile. A strip ends with its row or its block, and shares none there."""
        in_row = max(self.tilings(extent)[2].tiles / self.layer.dilation[2], 1)
        strips = 1 - (1 - 1 / in_row) * (1 - 1 / block)
        return self._layout.advance + strips * self._layout.overlap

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
        return min(self.blockings(extent), key=self._pricing(extent, threads))

    def cycles(self, extent: Extent) -> float:
        return self._pricing(extent, 1)(self._blocking(extent, 1))

    def _pricing(self, extent: Extent, threads: int) -> Callable[[Blocking], float]:
        """Return a function that estimates a blocking's cycles. A network asks for tens of thousands of them."""
        layer, points, costs, tile = self.layer, self._layout.plane_points, self.target.costs, self.tile
        read = costs.column_read if layer.dilation[2] == 1 else costs.dilated_column_read
        read *= self._misalignment(layer.channels)
        backward = costs.column_write * points * self.transforms[2].outputs
        backward += costs.column_output * math.prod(t.outputs for t in self.transforms)
        backward = backward * self._misalignment(layer.filters) + costs.stack_point * self.points
        steps = layer.channels * step_cycles(self.target, tile) + tile.scalars * tile.vectors
        tiles, panels, width, vectors = (
            self.tile_count(extent),
            self.panels,
            self.panel_width,
            ceil_div(layer.channels, self.lanes),
        )
        panel_bytes = self.weight_sets * layer.channels * width * self.dtype.itemsize
        columns = cache(partial(self._tile_columns, extent))

        def cycles(blocking: Blocking) -> float:
            forward = read * points * columns(blocking.tiles) + costs.stack_point * self.points
            transforms = vectors * forward + blocking.panels * tile.vectors * backward
            products = self.products * blocking.panels * steps / tile.scalars
            spills = spill_cycles(self.target, blocking.tiles * self._tile_bytes, blocking.panels * panel_bytes)
            blocks = ceil_div(tiles, blocking.tiles) * ceil_div(panels, blocking.panels)
            return ceil_div(layer.groups * blocks, threads) * (blocking.tiles * (transforms + products) + spills)

        return cycles

    def _misalignment(self, channels: int) -> float:
        """Return by what factor a column costs more, since only some voxels start on a whole vector."""
        aligned = math.gcd(self.layer.groups * channels, self.lanes) / self.lanes
        return 1 + self.target.costs.split_vector * (1 - aligned)

    def input_loads(self, extent: Extent) -> float:
        columns = self.tile_count(extent) * self._tile_columns(extent, self.tile.scalars)
        return (
            self.layer.groups
            * ceil_div(self.layer.channels, self.lanes)
            * columns
            * math.prod(t.inputs for t in self.transforms[:2])
        )

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> KernelCall:
        # A layer with moments is cut for threads that may not exist, for which split filters would repeat transforms.
        layer, blocking = self.layer, self._blocking(extent, 1 if self.layer.moments else threads)
        parts, layout = ceil_div(self.panels, blocking.panels), self._layout
        shares, tiles = self.share_tiles(extent, blocking.tiles, layer.groups * parts, threads)
        grid = (layer.groups, shares, parts)
        # What each point of a column is, if all the column's voxels are 1.
        gains = [float(sum(a) * sum(b)) for a, b in product(*(t.matrices[2] for t in self.transforms[:2]))]
        arguments = {
            **self.arguments(extent, x, y),
            **tiles,
            "grid": grid,
            "panels": blocking.panels,
            "slot": layout.slot_stride(blocking.tiles),
            "gains": Tensor.of(gains, self.dtype),
        }
        return self.new_launch(math.prod(grid), arguments, layout.sections(blocking.tiles))

    def generate(self, k: Builder) -> None:
        o, panels = Operands(k, self.layer), k.argument("panels")
        with k.denormals_flushed(), k.tasks() as index:
            group, share, part = index.digits(*k.argument_list("grid", 3)[1:])
            ahead = o.y.strides[4] * (self.transforms[2].outputs * self.layer.dilation[2])
            with output_stage(k, self, o, index, group, ahead) as stage:
                kernel = ColumnKernel(k, self, o, stage, group, part * panels, ((part + 1) * panels).min(self.panels))
                start, stop, block = self.share_range(k, share)
                with k.loop(start, stop, block) as first:
                    kernel.compute(first, (stop - first).min(block))
                stage.raise_flag()

"""The weight gradient of a layer that uses each element too seldom to repay packing it, with vectors along the filters.

Those are layers with few channels, or with one channel in each group. A register tile holds the sums for
some taps of the width, some channels and some vectors of filters, and walks along rows of x and dy where they lie. An
element of x is broadcast, so x may have any layout. In a depthwise layer, the vectors of x run along the groups too.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

from voxelith.backends.cpu.builder import Builder, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.blocks import Block, cut, each_block
from voxelith.backends.cpu.kernels.conv.costs import step_cycles
from voxelith.backends.cpu.kernels.conv.launches import as_matrices
from voxelith.backends.cpu.kernels.conv.layer import Extent, Layer, RegisterTile
from voxelith.backends.cpu.kernels.conv.product import Accumulators, channel_tiles
from voxelith.backends.cpu.kernels.gradients.totals import LONGEST_SUM, store_totals
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument, section
from voxelith.backends.cpu.targets import Target
from voxelith.plan.tensor import Tensor, aligned_zeros, odd_lines
from voxelith.shapes.dtypes import FLOAT64, INT64, DType
from voxelith.shapes.rounding import ceil_div, even_share, round_up

_MOST_SCALARS = 12
_MOST_CHANNELS = 16  # With more, the walks over a piece are so many that it pays to pack it.
_FIELDS = 6  # A listed piece has its offsets in x and dy, its first plane and row of x, and its columns.
_ROW_CYCLES, _TOTAL_CYCLES = 30, 3  # for each piece of a row that a tile walks, and each vector that it adds to totals


def unpacked_tiles(target: Target, dtype: DType, layer: Layer) -> Iterator[tuple[RegisterTile, int]]:
    """Yield the register tiles, each with the number of taps among its scalars."""
    if layer.channels > _MOST_CHANNELS:
        return
    for tile in channel_tiles(target, ceil_div(layer.filters, target.lanes(dtype)), _MOST_SCALARS):
        taps = max(n for n in range(1, tile.scalars + 1) if layer.kernel[2] % n == 0)
        yield RegisterTile(taps * even_share(layer.channels, tile.scalars // taps), tile.vectors), taps


@dataclass(frozen=True)
class UnpackedGradient(Schedule):
    """`layer` has the channels and filters of one task. If it `is_depthwise`, its filters are the groups."""

    layer: Layer
    tile: RegisterTile
    tile_taps: int
    sums: DType
    is_ragged: bool  # Some task has fewer channels or filters.
    is_depthwise: bool

    may_use_winograd = False

    def describe(self) -> str:
        return f"weight gradient, {'depthwise' if self.is_depthwise else 'unpacked'}, channels last"

    @property
    def _tile_channels(self) -> int:
        return self.tile.scalars // self.tile_taps

    @property
    def _panel_width(self) -> int:
        return self.tile.vectors * self.lanes

    @property
    def _voxels_in_sum(self) -> int:
        return LONGEST_SUM

    @property
    def _needs_masks(self) -> bool:
        return self.is_ragged or self.layer.filters % self._panel_width > 0

    @property
    def _pitch(self) -> int:
        return odd_lines(round_up(round_up(self.layer.filters, self._panel_width), self.lanes), FLOAT64)

    @property
    def _totals(self) -> int:
        """The number of totals, in whole tiles and whole vectors."""
        return round_up(round_up(self.layer.channels, self._tile_channels) * self.layer.taps * self._pitch, self.lanes)

    def multiply_adds(self, extent: Extent) -> int:
        """Count the multiply-adds for each pair of a channel and a filter."""
        return extent.voxels * self.layer.taps

    def cycles(self, extent: Extent) -> float:
        """Estimate the cycles for one block of channels and filters."""
        layer, tile, target = self.layer, self.tile, self.target
        walks = layer.taps // self.tile_taps * ceil_div(layer.channels, self._tile_channels)
        walks *= ceil_div(layer.filters, self._panel_width)
        step = (tile.scalars + 1) * tile.vectors * 0.7 if self.is_depthwise else step_cycles(target, tile)
        step += tile.vectors * self._needs_masks  # They take registers from the sums.
        step += _ROW_CYCLES / extent.output[2] * (layer.taps > 1)
        step += _TOTAL_CYCLES * tile.scalars * tile.vectors / min(LONGEST_SUM, extent.voxels)
        # The first walk waits for memory.
        read = (layer.filters if self.is_depthwise else layer.channels) * math.prod(layer.stride) + layer.filters
        return extent.voxels * (walks * step + read * self.dtype.itemsize / target.memory_bytes_per_cycle)

    def launch(self, extent: Extent, x: Tensor, dy: Tensor, sums: Tensor) -> KernelCall:
        """Return the kernel's call. Its operands are as those of `ChannelGradient`."""
        layer, shares = self.layer, sums.shape[0]
        if self.is_depthwise:
            x, dy, sums = (t.transpose([0, 2, 1, *range(3, len(t.shape))]) for t in (x, dy, sums))
        extent, x, dy = as_matrices(layer, extent, x, dy)
        columns = even_share(extent.output[2], self._voxels_in_sum)
        in_row, together = ceil_div(extent.output[2], columns), self._voxels_in_sum // columns
        pieces = extent.batch * extent.output[0] * extent.output[1] * in_row
        sizes, share = [*dy.shape[1:3], sums.shape[3] // layer.taps], ceil_div(pieces, shares)
        tasks, blocks = cut([shares * share, *sizes], [share, 1, layer.filters, layer.channels])
        arguments = {**extent.arguments(x, dy), **blocks, "sums": sums, "pieces": (pieces, in_row, columns, together)}
        arguments["zeros"] = Tensor.like(aligned_zeros([self._panel_width], FLOAT64), constant=True)
        per_word = INT64.itemsize // self.dtype.itemsize
        return KernelCall(
            self, tasks, arguments, {"list": together * _FIELDS * per_word, "totals": self._totals * per_word}
        )

    def generate(self, k: Builder) -> None:
        layer, totals = self.layer, section(k, "totals", FLOAT64)
        pieces, _, _, together = k.argument_list("pieces", 4)
        with k.denormals_flushed(), each_block(k, 4) as block:
            with k.loop(0, self._totals, k.lanes) as at:
                (totals + at).store(k.vector(0, FLOAT64))
            with k.loop(block.starts[0], stop := (block.starts[0] + block.counts[0]).min(pieces), together) as first:
                self._list_pieces(k, first, count := (stop - first).min(together))
                with (
                    k.loop(0, block.counts[2], self._panel_width) as f,
                    k.loop(0, block.counts[3], self._tile_channels) as c,
                    k.loops(*layer.kernel[:2]) as (z, y),
                    k.loop(0, layer.kernel[2], self.tile_taps) as x,
                ):
                    tap = (z * layer.kernel[1] + y) * layer.kernel[2] + x
                    corner = totals + ((c * layer.taps + tap) * self._pitch + f)
                    for i, j, total in self._walk(k, block, count, f, c, (z, y, x)):
                        row = i // self.tile_taps * layer.taps + i % self.tile_taps
                        self._add_to_total(corner + row * self._pitch, j, total.astype(FLOAT64))
            column, rows = block.starts[3] * layer.taps, block.counts[3] * layer.taps
            store_totals(k, block, self.sums, totals, self._pitch, column, rows)

    def _add_to_total(self, row: Pointer, vector: int, value: Vector) -> None:
        place = row + vector * self.lanes
        place.store(place.load() + value)

    def _operands(self, k: Builder) -> tuple[TensorArgument, TensorArgument]:
        x = TensorArgument.argument(k, "x", 6, self.layer.source, self.dtype)
        return x, TensorArgument.argument(k, "y", 6, self.layer.result, self.dtype)

    def _list_pieces(self, k: Builder, first: Int, count: Int) -> None:
        (x, dy), (_, in_row, columns, _) = self._operands(k), k.argument_list("pieces", 4)
        outputs, before = k.argument_list("output", 3), k.argument_list("pad_before", 3)
        with k.loop(count) as index:
            n, *row, piece = (first + index).digits(*outputs[:2], in_row)
            corner = [at * s - pad for at, s, pad in zip(row, self.layer.stride, before, strict=False)]
            offsets, start = (x.offset(n, 0, 0, *corner), dy.offset(n, 0, 0, *row)), piece * columns
            for field, value in enumerate([*offsets, *corner, start, (start + columns).min(outputs[2])]):
                section(k, "list")[index * _FIELDS + field] = value

    def _reach(self, k: Builder, tap: Sequence[Int]) -> tuple[list[Int], list[Int]]:
        """Return a tile's first tap's offset along each axis, and each of its taps' column of x at dy's column 0."""
        reach, step = [t * d for t, d in zip(tap, self.layer.dilation, strict=True)], self.layer.dilation[2]
        return reach, [reach[2] + t * step - k.argument("pad_before[2]") for t in range(self.tile_taps)]

    @contextmanager
    def _each_piece(self, k: Builder, pieces: Int, reach: Sequence[Int]) -> Iterator[tuple[Int, Int, Int, Int]]:
        """Emit a loop over the pieces whose row of x exists. Yield its offset, that of dy's row, and the columns."""
        inputs = k.argument_list("input", 3)
        with k.loop(pieces) as piece:
            x_row, dy_row, z, y, start, stop = (section(k, "list")[piece * _FIELDS + i] for i in range(_FIELDS))
            with k.when((z + reach[0]).within(inputs[0]) & (y + reach[1]).within(inputs[1])):
                yield x_row, dy_row, start, stop

    def _walk(self, k: Builder, block: Block, pieces: Int, f: Int, c: Int, tap: Sequence[Int]) -> Accumulators:
        """Walk along the listed pieces of rows, and return the sums. Their scalars go by channel and then by tap."""
        layer, (x, dy), inputs = self.layer, self._operands(k), k.argument_list("input", 3)
        (_, group, first_filter, first_channel), stride = block.starts, layer.stride[2]
        sums, vectors = Accumulators(k, self.tile.scalars, self.tile.vectors), range(0, self._panel_width, k.lanes)
        masks = [k.mask(0, block.counts[2] - f - j) for j in vectors if self._needs_masks]
        add = sums.add_by_lanes if self.is_depthwise else sums.add
        reach, shifts = self._reach(k, tap)
        # A tile that overhangs the channels repeats the last.
        channels = [first_channel + (c + i).min(block.counts[3] - 1) for i in range(self._tile_channels)]
        places = list(product([first_filter + f] if self.is_depthwise else channels, shifts))
        sources = [x.at(0, group, channel, *reach[:2], shift) for channel, shift in places]
        gradients, zeros = dy.at(0, group, first_filter + f), k.pointer("zeros", layer.source, self.dtype)
        # From the first of these columns of dy up to the second, all the tile's taps meet x and not its padding.
        inner = (0 - shifts[0]).max(0).ceil_div(stride), (inputs[2] - shifts[-1]).max(0).ceil_div(stride)
        x_step, dy_step = x.strides[5] * stride, dy.strides[5]
        with self._each_piece(k, pieces, reach) as (x_row, dy_row, start, stop):
            left = inner[0].max(start).min(stop)
            right = inner[1].max(left).min(stop)
            x_at, dy_at = Variable(x_row + left * x_step), Variable(gradients + (dy_row + left * dy_step))
            with k.loop(left, right):
                add([source + x_at.value for source in sources], [dy_at.value + j for j in vectors], masks)
                x_at.value, dy_at.value = x_at.value + x_step, dy_at.value + dy_step
            with k.loop(start, stop - (right - left)) as edge:
                column = (edge < left).select(edge, edge + (right - left))
                exist = ((column * stride + shift).within(inputs[2]) for _, shift in places)
                own = [e.select(p + (x_row + column * x_step), zeros) for e, p in zip(exist, sources, strict=True)]
                add(own, [gradients + (dy_row + column * dy_step + j) for j in vectors], masks)
        return sums

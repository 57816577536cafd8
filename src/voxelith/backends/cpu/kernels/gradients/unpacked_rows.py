"""The unpacked weight gradient with vectors along the width, for a layer with too few filters to fill a vector.

A register tile holds the sums for some taps of the width and some filters, each spread over the lanes of a vector.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from voxelith.backends.common.reducers import SUM
from voxelith.backends.cpu.builder import Builder, Condition, Int, Pointer, Vector
from voxelith.backends.cpu.kernels.blocks import Block
from voxelith.backends.cpu.kernels.conv.layer import Extent, Layer, RegisterTile
from voxelith.backends.cpu.kernels.conv.product import Accumulators
from voxelith.backends.cpu.kernels.gradients.totals import LONGEST_SUM
from voxelith.backends.cpu.kernels.gradients.unpacked import UnpackedGradient
from voxelith.backends.cpu.kernels.reducers import across_lanes
from voxelith.backends.cpu.targets import Target
from voxelith.shapes.dtypes import FLOAT64, DType
from voxelith.shapes.rounding import ceil_div, even_share

_TAPS, _MOST_FILTERS, _MOST_CHANNELS = 3, 3, 8  # in a tile, in a tile, and in a layer
_STEP_CYCLES, _EDGE_CYCLES = 6, 50  # for each vector of a row, and for its two ends


def row_gradients(target: Target, dtype: DType, layer: Layer) -> Iterator["UnpackedRows"]:
    has_whole_tiles = layer.kernel[2] % _TAPS == 0 and layer.stride[2] == layer.groups == 1
    if has_whole_tiles and layer.channels <= _MOST_CHANNELS and layer.filters < target.lanes(dtype):
        tile = RegisterTile(_TAPS, even_share(layer.filters, _MOST_FILTERS))
        yield UnpackedRows(target, dtype, layer, tile, _TAPS, FLOAT64, False, False)


@dataclass(frozen=True)
class UnpackedRows(UnpackedGradient):
    """Its tile's scalars are taps, and its vectors are filters."""

    def describe(self) -> str:
        return "weight gradient, unpacked rows"

    @property
    def _panel_width(self) -> int:
        return self.tile.vectors

    @property
    def _voxels_in_sum(self) -> int:
        return LONGEST_SUM * self.lanes

    def cycles(self, extent: Extent) -> float:
        layer, width = self.layer, extent.output[2]
        walks = layer.taps // self.tile_taps * layer.channels * ceil_div(layer.filters, self._panel_width)
        return walks * extent.voxels / width * (ceil_div(width, self.lanes) * _STEP_CYCLES + _EDGE_CYCLES)

    def _add_to_total(self, row: Pointer, vector: int, value: Vector) -> None:
        (row + vector).store((row + vector).splat() + across_lanes(SUM, [value])[0], step=0)

    def _walk(self, k: Builder, block: Block, pieces: Int, f: Int, c: Int, tap: Sequence[Int]) -> Accumulators:
        (x, dy), (reach, shifts), width = self._operands(k), self._reach(k, tap), k.argument("input[2]")
        sums, sources = Accumulators(k, self.tile.scalars, self.tile.vectors), x.at(0, 0, c, *reach[:2])
        # A tile that overhangs the filters repeats the last.
        gradients = [dy.at(0, 0, (f + j).min(self.layer.filters - 1)) for j in range(self.tile.vectors)]

        def add(x_at: Int, dy_at: Int, x_masks: Iterable[Condition | None], dy_mask: Condition | None) -> None:
            taps = ((sources + (x_at + shift)).load(mask) for shift, mask in zip(shifts, x_masks, strict=True))
            sums.add_vectors(taps, [(row + dy_at).load(dy_mask) for row in gradients])

        with self._each_piece(k, pieces, reach) as (x_row, dy_row, start, stop):
            # So many whole vectors, from `left` on, meet no padding.
            left = start + (0 - shifts[0] - start).max(0).ceil_div(k.lanes) * k.lanes
            inner = (stop.min(width - shifts[-1]) - left).max(0) // k.lanes * k.lanes
            with k.loop(left, left + inner, k.lanes) as column:
                add(x_row + column, dy_row + column, [None] * len(shifts), None)
            with k.loop(start, stop - inner, k.lanes) as edge:
                # A lane that dy lacks is left out of x too, which may not be finite there.
                column = (edge < left).select(edge, edge + inner)
                masks = (k.mask(0 - shift - column, (width - shift).min(stop) - column) for shift in shifts)
                add(x_row + column, dy_row + column, masks, k.mask(0, stop - column))
        return sums

"""Direct convolution with vectors along the filters. With a 1×1×1 kernel it is the matrix product y = x w.

A tile is a few consecutive output voxels, whichever rows they fall in, so tiny grids waste no lanes. Nothing is
packed: for each tap, each voxel points at its input's channels, or at zeros in the padding.
"""

from dataclasses import dataclass

from voxelith.cpu.builder import Builder, Int, Pointer
from voxelith.cpu.conv.costs import step_cycles
from voxelith.cpu.conv.layer import CHANNEL_AXIS, ConvSchedule, Extent, Operands
from voxelith.cpu.conv.output import OutputStage
from voxelith.cpu.conv.product import (
    LONGEST_CHAIN,
    blocked_sum,
    pack_for_channels,
)
from voxelith.cpu.kernel import Launch, section
from voxelith.cpu.tensor import Tensor, aligned_zeros, ceil_div, even_share, round_up
from voxelith.ir import Array
from voxelith.shapes.dtypes import INT64

MOST_VOXELS = 8  # in a tile: each holds a general register

_BLOCK_TILES = 16
_ENOUGH_TASKS = 256
_FIELDS = 5  # of a voxel's record: its window's corner (z, y, x), that corner's offset in x, its offset in y


@dataclass(frozen=True)
class DirectChannels(ConvSchedule):
    vector_axis = CHANNEL_AXIS

    def describe(self) -> str:
        return "matrix product, channels last" if self.layer.taps == 1 else "direct, channels last"

    def pack(self, weights: Array) -> Array:
        by_tap = weights.transpose(0, 3, 4, 5, 2, 1).reshape(self.layer.groups, -1, self.layer.filters)
        return pack_for_channels(by_tap, self.panel_width)

    @property
    def packed_weights(self) -> int:
        return self.layer.groups * self.panels * self.panel_width * self.layer.channels * self.layer.taps

    def cycles(self, extent: Extent) -> float:
        layer, tile = self.layer, self.tile
        per_tap = layer.channels * step_cycles(self.target, tile) + 4 * tile.scalars
        per_tile = layer.taps * per_tap + 3 * tile.scalars * tile.vectors
        return layer.groups * (ceil_div(extent.voxels, tile.scalars) * self.panels * per_tile + 20 * extent.voxels)

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> Launch:
        voxels = even_share(ceil_div(extent.voxels, self.tile.scalars), _BLOCK_TILES) * self.tile.scalars
        blocks = ceil_div(extent.voxels, voxels)
        panels = even_share(self.panels, self.panels * blocks * self.layer.groups // _ENOUGH_TASKS)
        parts = ceil_div(self.panels, panels)
        arguments = {
            **extent.arguments(x, y),
            "grid": (parts, blocks),
            "block": (voxels, panels),
            "voxels": extent.voxels,
            "zeros": Tensor.like(aligned_zeros([self.layer.channels], x.dtype), constant=True),
            "stream": 0,
        }
        sections = {
            "sums": self.tile.scalars * self.panel_width,
            "voxels": _FIELDS * round_up(voxels, self.tile.scalars) * 8 // self.dtype.itemsize,
        }
        return Launch(self, self.layer.groups * parts * blocks, arguments, sections)

    def generate(self, k: Builder) -> None:
        o, layer, records = Operands(k, self.layer), self.layer, section(k, "voxels")
        most_voxels, most_panels = k.argument_list("block", 2)
        with k.denormals_flushed(), k.tasks() as task:
            group, part, block = task.digits(*k.argument_list("grid", 2))
            count = (k.argument("voxels") - block * most_voxels).min(most_voxels)
            self._list_voxels(k, o, records, block * most_voxels, count)
            with k.loop(part * most_panels, ((part + 1) * most_panels).min(self.panels)) as panel:
                first_filter = group * layer.filters + panel * self.panel_width
                filters = (layer.filters - panel * self.panel_width).min(self.panel_width)
                with k.loop(0, count, self.tile.scalars) as first:
                    tile_records, voxels = (
                        records.to(INT64) + first * _FIELDS,
                        (count - first).min(self.tile.scalars),
                    )
                    stage = OutputStage(k, layer.activation, o.y.strides[4] * self.tile.scalars)
                    with k.when(k.argument("repair") > 0), k.loop(voxels) as i, k.loop(0, filters, k.lanes) as f:
                        place = o.y.pointer + (tile_records[i * _FIELDS + 4] + first_filter + f)
                        stage.note(place.load(k.mask(0, filters - f)))
                    with k.when(stage.must_compute()):
                        self._multiply(k, o, tile_records, group, panel)
                        with k.loop(voxels) as i, k.loop(0, filters, k.lanes) as f:
                            bias = (o.bias + (first_filter + f)).load()
                            total = (section(k, "sums") + (i * self.panel_width + f)).load() + bias
                            place = o.y.pointer + (tile_records[i * _FIELDS + 4] + first_filter + f)
                            stage.store([place], [total], filters - f)

    def _list_voxels(self, k: Builder, o: Operands, records: Pointer, first: Int, count: Int) -> None:
        """A last tile that is not full repeats a voxel."""
        with k.loop(count.ceil_div(self.tile.scalars) * self.tile.scalars) as i:
            n, *position = (first + i.min(count - 1)).digits(*o.output)
            corner = [at * s - pad for at, s, pad in zip(position, self.layer.stride, o.before, strict=True)]
            for field, value in enumerate([*corner, o.x.offset(n, 0, *corner), o.y.offset(n, 0, *position)]):
                records[i * _FIELDS + field] = value

    def _multiply(self, k: Builder, o: Operands, records: Pointer, group: Int, panel: Int) -> None:
        layer, tile = self.layer, self.tile
        x = o.x.pointer + group * layer.channels
        weights = o.weights + (group * self.panels + panel) * (layer.taps * layer.channels * self.panel_width)
        chain = even_share(layer.taps, LONGEST_CHAIN // max(layer.channels, 1))
        with (
            blocked_sum(k, section(k, "sums"), tile, ceil_div(layer.taps, chain)) as (part, accumulators),
            k.loop(part * chain, ((part + 1) * chain).min(layer.taps)) as tap,
        ):
            reach = [t * d for t, d in zip(tap.digits(*layer.kernel[1:]), layer.dilation, strict=True)]
            sources = []
            for i in range(tile.scalars):
                z, y, w = ((records[i * _FIELDS + a] + reach[a]).within(o.input[a]) for a in range(3))
                source = x + (records[i * _FIELDS + 3] + o.x.offset(0, 0, *reach))
                sources.append((z & y & w).select(source, k.pointer("zeros")))
            with k.loop(layer.channels) as c:
                row = weights + (tap * layer.channels + c) * self.panel_width
                accumulators.add([source + c for source in sources], [row + j * k.lanes for j in range(tile.vectors)])

"""`DirectRows` with the channels last in x or in y. Square tiles are transposed in registers, which spares a copy."""

import math
from dataclasses import dataclass

from voxelith.backends.cpu.builder import Builder, Int, Pointer
from voxelith.backends.cpu.kernels.conv.direct_rows import DirectRows, RowBlock
from voxelith.backends.cpu.kernels.conv.layer import CHANNEL_AXIS, Extent, Operands
from voxelith.backends.cpu.kernels.conv.output import OutputStage
from voxelith.backends.cpu.kernels.copy import transposed
from voxelith.shapes.rounding import round_up


@dataclass(frozen=True)
class RowsFromChannels(DirectRows):
    @property
    def source_axis(self) -> int:
        return CHANNEL_AXIS

    def describe(self) -> str:
        return super().describe() + ", from channels last"

    @property
    def _packing_cycles(self) -> float:
        return self.target.costs.transposing_pack * round_up(self.layer.channels, self.lanes) / self.layer.channels

    def _pack_input(self, k: Builder, o: Operands, block: RowBlock) -> None:
        layer, step = self.layer, self.layer.stride[2]
        channel_stride = k.argument_list("packed strides", 3)[0] * layer.kernel[0]
        for row, z, y, x, columns in self._packed_rows(k, o, block):
            width = (z.within(o.input[0]) & y.within(o.input[1])).select(o.input[2], k.index(0))
            with k.loop(0, columns, k.lanes) as column, k.loop(0, layer.channels, k.lanes) as c:
                channel, start = block.group * layer.channels + c, x + column * step
                source = o.x.at(block.n, 0, z, y) + channel
                prepare = o.input_stage(block.n, channel, lanes_are_channels=True)
                channels = (layer.channels - c).min(k.lanes)
                is_inside = (
                    start.within(width) & (start + (k.lanes - 1) * step).within(width) & (channels > k.lanes - 1)
                )
                for is_whole in k.cases(is_inside):
                    voxels = []
                    for at in (start + lane * step for lane in range(k.lanes)):
                        mask = None if is_whole else k.mask(0, at.within(width).select(channels, k.index(0)))
                        (source + o.x.strides[4] * (at + 4 * k.lanes * step)).prefetch(2)
                        voxels.append(prepare((source + o.x.strides[4] * at).load(mask), mask))
                    # Rows for channels that do not exist are stored in the last channel's place, before its own row is.
                    for i, vector in reversed(list(enumerate(transposed(voxels)))):
                        (row + ((c + (i if is_whole else (channels - 1).min(i))) * channel_stride + column)).store(
                            vector
                        )


@dataclass(frozen=True)
class RowsToChannels(DirectRows):
    @property
    def result_axis(self) -> int:
        return CHANNEL_AXIS

    def describe(self) -> str:
        return super().describe() + ", to channels last"

    def cycles(self, extent: Extent) -> float:
        filters = self.layer.groups * math.prod(self.layer.phases) * round_up(self.layer.filters, self.lanes)
        return super().cycles(extent) + self.target.costs.transposing_store * extent.voxels * filters / self.lanes

    @property
    def _gathers_filters(self) -> bool:
        return True

    def _write_gathered(
        self, k: Builder, o: Operands, stage: OutputStage, scores: Pointer, offset: Int, columns: Int
    ) -> None:
        filters, lanes = self.layer.filters, range(k.lanes)
        with k.loop(0, filters, k.lanes) as f:
            voxels = transposed([(scores + (f + i).min(filters - 1) * k.lanes).load() for i in lanes])
            offsets = [offset + f + o.y.strides[4] * i for i in lanes]
            for is_whole in k.cases((columns > k.lanes - 1) & (f + k.lanes <= filters)):
                exist = [] if is_whole else [columns > i for i in lanes]
                for mask in [None] if is_whole else stage.masks(filters - f, may_be_full=True):
                    stage.write(offsets, voxels, mask, exist)

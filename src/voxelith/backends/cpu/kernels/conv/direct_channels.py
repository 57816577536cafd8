"""Direct convolution with vectors along the filters. With a 1×1×1 kernel it is the matrix product y = x w.

A tile is a few consecutive windows, whichever rows they fall in, so tiny grids waste no lanes. Nothing is packed: for
each tap, each window points at its input's channels, or at zeros in the padding. A long sum goes in parts, each of some
taps or of some of one tap's channels, and all of a block's tiles take one part while its weights are in the cache.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import and_

from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable
from voxelith.backends.cpu.kernels.conv.costs import step_cycles
from voxelith.backends.cpu.kernels.conv.layer import (
    CHANNEL_AXIS,
    ConvSchedule,
    Extent,
    Operands,
    PackedLayout,
    each_run,
)
from voxelith.backends.cpu.kernels.conv.output import OutputStage, is_repairing, output_stage
from voxelith.backends.cpu.kernels.conv.product import LONGEST_CHAIN, LONGEST_PRODUCT_CHAIN, Accumulators, taps
from voxelith.backends.cpu.schedule import KernelCall, section
from voxelith.plan.tensor import CACHE_LINE, Tensor, aligned_zeros
from voxelith.shapes.dtypes import INT64, STORED_HALF
from voxelith.shapes.rounding import ceil_div, even_share, round_up

MOST_VOXELS = 8  # the most in a tile, since each takes a general register for its address

_BLOCK_TILES = 16
_ENOUGH_BLOCKS = 256
_MOST_SHORT_CHANNELS = 32  # With so few channels, it pays to skip the bounds checks of windows inside the input.

# The fields of a window's record, which begins with its corner (z, y, x) in the input and its position in y.
_POSITION, _SOURCE, _TARGET, _SAMPLE, _IS_INSIDE, _IS_DUE, _FIELDS = 3, 6, 7, 8, 9, 10, 11


@dataclass(frozen=True)
class _Work:
    """One part of the sums of one tile, inside the kernel."""

    records: Pointer
    windows: Int
    group: Int
    phase: Int
    panel: Int
    part: Int
    sums: Pointer
    is_first_pass: Condition  # over the block's input, which later passes find in the cache
    tile: Int  # its index in the block
    tiles: Int


@dataclass(frozen=True)
class DirectChannels(ConvSchedule):
    vector_axis = CHANNEL_AXIS

    def describe(self) -> str:
        kind = "transposed" if self.layer.transposed else "matrix product" if self.layer.taps == 1 else "direct"
        return f"{kind}, channels last"

    def packed_layout(self) -> PackedLayout:
        """Return the layout [group][phase][panel][place][channel][filter]."""
        layer, per_filter = self.layer, self.layer.channels * self.layer.taps
        by_phase = self.panels * self.panel_width * per_filter
        by_group = math.prod(layer.phases) * by_phase
        starts = [(phase * by_phase, place * layer.channels) for phase, place in layer.tap_places()]
        return PackedLayout(layer.groups * by_group, self.panel_width, True, by_group, per_filter, 1, starts)

    @property
    def packed_weights(self) -> int:
        return self.layer.groups * self.panels * self.panel_width * self.layer.channels * self.layer.products

    @property
    def _is_staged(self) -> bool:
        """Whether the input passes through scratch memory, where a prologue or a conversion takes whole vectors."""
        return bool(self.layer.prologue) or self.layer.source == STORED_HALF

    @property
    def _stages_block(self) -> bool:
        """Whether a block's input is staged once, for all its panels and phases, and not tap by tap for each tile."""
        return self._is_staged and self.layer.taps == 1 and self._parts == 1

    @property
    def _is_short(self) -> bool:
        return self.layer.channels <= _MOST_SHORT_CHANNELS and not self.layer.transposed and not self._is_staged

    @property
    def _staged_pitch(self) -> int:
        return round_up(self.layer.channels, self.lanes)

    @property
    def _streams_weights(self) -> bool:
        return self.packed_weights // self.layer.groups * self.dtype.itemsize > self.target.cache_bytes

    @property
    def _part_channels(self) -> int:
        return even_share(self.layer.channels, LONGEST_PRODUCT_CHAIN)

    @property
    def _channel_parts(self) -> int:
        return ceil_div(self.layer.channels, self._part_channels) or 1

    @property
    def _part_taps(self) -> int:
        if self._channel_parts > 1:
            return 1
        cached = self.target.cache_bytes // (4 * self.panel_width * self.dtype.itemsize)
        return even_share(self.layer.taps, min(cached, LONGEST_CHAIN) // max(self.layer.channels, 1))

    @property
    def _parts(self) -> int:
        return ceil_div(self.layer.taps, self._part_taps) * self._channel_parts

    def cycles(self, extent: Extent) -> float:
        layer, tile = self.layer, self.tile
        per_tap = layer.channels * step_cycles(self.target, tile) + (3 if self._is_short else 5) * tile.scalars
        per_tile = layer.products * per_tap + self.target.costs.channel_store * tile.scalars * tile.vectors * math.prod(
            layer.phases
        )
        return layer.groups * (
            ceil_div(extent.voxels, tile.scalars) * self.panels * per_tile + self.target.costs.window * extent.voxels
        )

    def input_loads(self, extent: Extent) -> float:
        # Each vector is also stored and loaded again, which costs about as much as the input stage.
        layer = self.layer
        passes = 1 if layer.taps == self._parts == 1 else layer.products * self.panels
        return 2 * layer.groups * extent.voxels * passes * ceil_div(layer.channels, self.lanes)

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> KernelCall:
        layer = self.layer
        tiles = ceil_div(extent.voxels, self.tile.scalars)
        most = _BLOCK_TILES if layer.moments else min(tiles * self.panels * layer.groups // (2 * threads), _BLOCK_TILES)
        voxels = even_share(tiles, most) * self.tile.scalars
        blocks = ceil_div(extent.voxels, voxels)
        panels = even_share(self.panels, self.panels * blocks * layer.groups // _ENOUGH_BLOCKS)
        arguments = {
            **self.arguments(extent, x, y),
            "block": (voxels, panels),
            "voxels": extent.voxels,
            "group steps": (layer.channels, layer.filters),  # in x and in y
            "zeros": Tensor.like(aligned_zeros([layer.channels], x.dtype), constant=True),
        }
        sections = {
            "sums": (voxels if self._parts > 1 else self.tile.scalars) * self.panel_width,
            "staged": (voxels if self._stages_block else self.tile.scalars * self._is_staged) * self._staged_pitch,
            "voxels": _FIELDS * round_up(voxels, self.tile.scalars) * 8 // self.dtype.itemsize,
        }
        return self.launch_blocks((ceil_div(self.panels, panels), blocks), threads, arguments, sections)

    def generate(self, k: Builder) -> None:
        o, layer, records = Operands(k, self.layer), self.layer, section(k, "voxels", INT64)
        most_voxels, most_panels = k.argument_list("block", 2)
        rows = self.tile.scalars
        ahead = o.y.strides[4] * (rows * layer.phases[2])
        with (
            each_run(k) as (task, group, *blocks),
            output_stage(k, self, o, task, group, ahead) as stage,
            k.loop(*blocks) as index,
        ):
            part, block = index.digits(k.argument_list("grid", 2)[1])
            count = (k.argument("voxels") - block * most_voxels).min(most_voxels)
            self._list_windows(k, o, records, block * most_voxels, count)
            if self._stages_block:
                self._stage_block(k, o, records, group, count.ceil_div(rows) * rows)
            with (
                k.loop(math.prod(layer.phases)) as phase,
                k.loop(part * most_panels, ((part + 1) * most_panels).min(self.panels)) as panel,
                k.loop(self._parts) as terms,
                k.loop(0, count, rows) as first,
            ):
                sums = section(k, "sums") + (first * self.panel_width if self._parts > 1 else 0)
                windows = (count - first).min(rows)
                order = phase.equals(0) & panel.equals(part * most_panels), first // rows, count.ceil_div(rows)
                work = _Work(records + first * _FIELDS, windows, group, phase, panel, terms, sums, *order)
                self._tile(k, o, stage, work)

    def _list_windows(self, k: Builder, o: Operands, records: Pointer, first: Int, count: Int) -> None:
        """Write a record for each of a block's windows. A last tile that is not full repeats a window."""
        layer, done = self.layer, Variable(k.index(0))
        room = [(o.input[a] - (layer.kernel[a] - 1) * layer.dilation[a]).max(0) for a in range(3)]
        with k.loop_while(lambda: done.value < count):
            n, *start = (first + done.value).digits(*o.output)
            with k.loop(length := (o.output[2] - start[2]).min(count - done.value)) as i:
                at = [*start[:2], start[2] + i]
                corner = [a * s - pad for a, s, pad in zip(at, layer.stride, o.pad_before, strict=True)]
                at = [a * s for a, s in zip(at, layer.phases, strict=True)]
                z, y, x = (begin.within(size) for begin, size in zip(corner, room, strict=True))
                source, is_inside = o.x.offset(n, 0, *corner), (z & y & x).as_int()
                for field, value in enumerate([*corner, *at, source, o.y.offset(n, 0, *at), n, is_inside]):
                    records[(done.value + i) * _FIELDS + field] = value
            done.value += length
        with k.loop(count * _FIELDS, count.ceil_div(self.tile.scalars) * (self.tile.scalars * _FIELDS)) as place:
            records[place] = records[place - _FIELDS]

    def _tile(self, k: Builder, o: Operands, stage: OutputStage, work: _Work) -> None:
        layer, records, shift = self.layer, work.records, work.phase.digits(*self.layer.phases[1:])
        first_filter = work.panel * self.panel_width
        filters = (layer.filters - first_filter).min(self.panel_width)
        channel, start = (
            work.group * step + first_filter for step in (layer.filters, k.argument_list("group steps", 2)[1])
        )

        def outputs() -> Iterator[tuple[Int, Pointer, Int]]:
            with k.loop(work.windows) as i:
                record = records + i * _FIELDS
                z, y, x = (record[_POSITION + a] + shift[a] < o.result[a] for a in range(3))
                with k.when(z & y & x) if layer.transposed else nullcontext():
                    yield i, record, record[_TARGET] + o.y.offset(0, 0, *shift) + start

        with k.when(work.part.equals(0)):
            stage.forget()
            with k.when(is_repairing(k)):
                for _, _, offset in outputs():
                    with k.loop(0, filters, k.lanes) as f:
                        stage.note((o.y.pointer + offset + f).load(k.mask(0, filters - f)))
            records[_IS_DUE] = stage.must_compute().as_int()
        with k.when(records[_IS_DUE] > 0):
            self._multiply(k, o, work, shift)
            with k.when(work.part.equals(self._parts - 1)):
                # If all panels are full, a panel's vectors go through the epilogue side by side.
                together = k.lanes if layer.filters % self.panel_width else self.panel_width
                for i, record, offset in outputs():
                    sample, sums = record[_SAMPLE], work.sums + i * self.panel_width
                    with k.loop(0, filters, together) as first:
                        places = [first + f for f in range(0, together, k.lanes)]
                        totals = [(sums + f).load() + (o.bias + (channel + f)).load() for f in places]
                        lanes = filters - first if layer.filters % k.lanes else k.lanes
                        stage.store(
                            sample, [first_filter + f for f in places], [offset + f for f in places], totals, lanes
                        )

    def _multiply(self, k: Builder, o: Operands, work: _Work, phase: Sequence[Int]) -> None:
        layer, tile, width = self.layer, self.tile, self.panel_width
        windows = [work.records + i * _FIELDS for i in range(tile.scalars)]
        tap_part, channel_part = work.part.digits(self._channel_parts)
        first_tap, first_channel = tap_part * self._part_taps, channel_part * self._part_channels
        count = (layer.channels - first_channel).min(self._part_channels) if self._channel_parts > 1 else layer.channels
        start = work.group * k.argument_list("group steps", 2)[0] + first_channel
        corners = [o.x.pointer + (start + window[_SOURCE]) for window in windows]
        panel = (work.group * math.prod(layer.phases) + work.phase) * self.panels + work.panel
        inside = sum((window[_IS_INSIDE] for window in windows), k.index(0)).equals(tile.scalars)
        stop_tap = (first_tap + self._part_taps).min(layer.taps)
        # The block's tiles share out the prefetching of the weights that follow.
        steps, share = (stop_tap - first_tap) * count, k.index(width).ceil_div(work.tiles)
        weights = o.weights + ((panel * layer.taps + first_tap) * layer.channels + first_channel) * width
        next_part = weights + steps * (work.tile * share + width)
        for is_inside in k.cases(inside) if self._is_short else [False]:
            accumulators = Accumulators(k, tile.scalars, tile.vectors)
            with k.loop(first_tap, stop_tap) as tap:
                place = tap.digits(*layer.kernel[1:])
                uses = [axis.uses(*pair) for axis, *pair in zip(layer.transposed, phase, place, strict=False)]
                with k.when(uses[0] & uses[1] & uses[2]) if uses else nullcontext():
                    reach = [t * d for t, d in zip(place, layer.dilation, strict=True)]
                    offset = o.x.offset(0, 0, *reach)
                    with k.when(work.is_first_pass):
                        self._fetch_next(o, corners, offset)
                    sources = [corner + offset for corner in corners]
                    if self._stages_block:
                        sources = [self._staged(k, work.tile * tile.scalars + i) for i in range(tile.scalars)]
                    elif not is_inside:
                        channels = work.group * layer.channels + first_channel, count
                        sources = self._padded(k, o, windows, sources, channels, reach)
                    for c in taps(k, count):
                        step = (tap - first_tap) * layer.channels + c
                        if self._streams_weights:
                            (next_part + step * share).prefetch(2)
                        row = weights + step * width
                        accumulators.add([x + c for x in sources], [row + j * k.lanes for j in range(tile.vectors)])
            for continues in k.cases(work.part > 0) if self._parts > 1 else [False]:
                for i, j, total in accumulators:
                    sums = work.sums + (i * width + j * k.lanes)
                    sums.store(total + sums.load() if continues else total)

    def _fetch_next(self, o: Operands, corners: Sequence[Pointer], offset: Int) -> None:
        """Prefetch what the next tile will read at this tap, or the next block if that is staged at once."""
        ahead = offset.k.argument_list("block", 2)[0] if self._stages_block else self.tile.scalars
        offset += o.x.strides[4] * (ahead * self.layer.stride[2])
        lines = range(0, min(self.layer.channels, 128), CACHE_LINE // o.x.pointer.stored.itemsize)
        for corner, line in product(corners, lines):
            (corner + offset + line).prefetch(2)

    def _padded(
        self,
        k: Builder,
        o: Operands,
        windows: Sequence[Pointer],
        sources: Sequence[Pointer],
        channels: tuple[Int, Index],
        reach: Sequence[Int],
    ) -> list[Pointer]:
        """Return where each window reads one tap: at zeros if it is padding, and after the prologue if there is one.

        `channels` is the first channel of the part, and their number.
        """
        exist = [_exists(o, window, reach) for window in windows]
        if not self._is_staged:
            return [e.select(source, k.pointer("zeros")) for e, source in zip(exist, sources, strict=True)]
        staged = [self._staged(k, i) for i in range(len(windows))]
        self._stage(k, o, list(zip(windows, exist, sources, staged, strict=True)), *channels)
        return staged

    def _staged(self, k: Builder, window: Index) -> Pointer:
        return section(k, "staged") + window * self._staged_pitch

    def _stage_block(self, k: Builder, o: Operands, records: Pointer, group: Int, windows: Int) -> None:
        start = o.x.pointer + group * k.argument_list("group steps", 2)[0]
        with k.loop(windows) as i:
            window = records + i * _FIELDS
            row = window, _exists(o, window, [0, 0, 0]), start + window[_SOURCE], self._staged(k, i)
            self._stage(k, o, [row], group * self.layer.channels, self.layer.channels)

    def _stage(
        self,
        k: Builder,
        o: Operands,
        rows: Sequence[tuple[Pointer, Condition, Pointer, Pointer]],
        first: Int,
        count: Index,
    ) -> None:
        """Stage some channels. A row is a window, whether it exists, its source and its place in scratch memory."""
        is_full = self.layer.channels % k.lanes == 0 and self._channel_parts == 1
        for is_plain in k.cases(reduce(and_, (exists for _, exists, _, _ in rows))) if is_full else [False]:
            with k.loop(0, count, k.lanes) as c:
                for window, exists, source, place in rows:
                    mask = None if is_plain else k.mask(0, exists.select(count - c, k.index(0)))
                    prepare = o.input_stage(window[_SAMPLE], first + c, lanes_are_channels=True)
                    (place + c).store(prepare((source + c).load(mask), mask))


def _exists(o: Operands, window: Pointer, reach: Sequence[Index]) -> Condition:
    """Tell whether the tap at this reach from a window's corner lies inside the input."""
    return reduce(and_, ((window[axis] + reach[axis]).within(o.input[axis]) for axis in range(3)))

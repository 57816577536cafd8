"""The weight gradient with vectors along the filters. Along an axis with a transform, it is Winograd's

    dw = Gᵀ Σ (A dy) ⊙ (Bᵀ x), summed over the tiles,

the adjoint of the convolution in its weights. Along any other axis, a tile is one output and its points are the taps.
For a block of tiles, each point is then one matrix product: [tile][channel]ᵀ times [tile][filter].
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from voxelith.backends.cpu.builder import Builder, Condition, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.blocks import Block, cut, each_block
from voxelith.backends.cpu.kernels.conv.axis_passes import Linear, ScratchRows, along
from voxelith.backends.cpu.kernels.conv.costs import step_cycles
from voxelith.backends.cpu.kernels.conv.layer import Extent, Layer, RegisterTile
from voxelith.backends.cpu.kernels.conv.product import Accumulators, filter_runs
from voxelith.backends.cpu.kernels.conv.sub_grids import AxisTiles, axis_cursor, axis_tiles
from voxelith.backends.cpu.kernels.conv.transforms import IDENTITY, Transform
from voxelith.backends.cpu.kernels.gradients.totals import LONGEST_SUM, store_totals
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument, section
from voxelith.plan.tensor import CACHE_LINE, Tensor, aligned_zeros, odd_lines
from voxelith.shapes.dtypes import FLOAT64, DType
from voxelith.shapes.rounding import ceil_div, round_up

_AHEAD = 4  # how many voxels ahead to prefetch
_POINT_CYCLES, _TAP_CYCLES, _TILE_CYCLES = 7, 2.5, 60  # The first two are for each vector of a tile.


@dataclass(frozen=True)
class ChannelGradient(Schedule):
    """A weight gradient's kernel, with vectors along the filters.

    `layer` has the channels and filters of one task, and its `source` and `result` are the dtypes of x and dy.
    """

    layer: Layer
    tile: RegisterTile
    transforms: tuple[Transform, ...]  # The identity marks an axis that has none.
    sums: DType
    is_ragged: bool  # Some task has fewer channels or filters.

    def describe(self) -> str:
        winograd = f"Winograd {' × '.join(map(str, self.transforms))}" if self.may_use_winograd else "direct"
        before = f"{self.layer.prologue.formula} + " if self.layer.prologue else ""
        return f"{before}weight gradient, {winograd}, channels last"

    @property
    def may_use_winograd(self) -> bool:
        return set(self.transforms) != {IDENTITY}

    @property
    def direct(self) -> "ChannelGradient":
        return replace(self, transforms=(IDENTITY,) * 3)

    @cached_property
    def _points(self) -> list[int]:
        """The number of points of a tile of x along each axis. A tile of dy has the transforms' own numbers."""
        return [t.points if t != IDENTITY else taps for t, taps in zip(self.transforms, self.layer.kernel, strict=True)]

    @property
    def _block_tiles(self) -> int:
        return self.target.costs.gradient_tiles

    @property
    def _pitches(self) -> tuple[int, int]:
        return round_up(self.layer.channels, self.lanes), round_up(self.layer.filters, self.tile.vectors * self.lanes)

    @property
    def _record(self) -> int:
        """The elements in one point's record, which holds a block's tiles of x, its tiles of dy, and the sums."""
        return odd_lines(self._block_tiles * sum(self._pitches) + self.layer.channels * self._pitches[1], self.dtype)

    @property
    def _steps(self) -> list[int]:
        """The distance between the outputs of a tile, along each axis."""
        return [d if t != IDENTITY else 1 for t, d in zip(self.transforms, self.layer.dilation, strict=True)]

    def _tilings(self, extent: Extent) -> list[AxisTiles]:
        return list(map(axis_tiles, self.transforms, extent.output, self._steps))

    def tile_count(self, extent: Extent) -> int:
        return extent.batch * math.prod(axis.tiles for axis in self._tilings(extent))

    def multiply_adds(self, extent: Extent) -> int:
        """Count the multiply-adds for each pair of a channel and a filter."""
        return self.tile_count(extent) * math.prod(self._points)

    def cycles(self, extent: Extent) -> float:
        """Estimate the cycles for one block of channels and filters."""
        channels, (across, down) = self.layer.channels, (pitch // self.lanes for pitch in self._pitches)
        points, tiles, target = math.prod(self._points), self.tile_count(extent), self.target
        runs = (
            (stop - start) // size * step_cycles(target, RegisterTile(size, self.tile.vectors))
            for start, stop, size in filter_runs(channels, self.tile)
        )
        products = points * down // self.tile.vectors * sum(runs)
        moved = points * across + math.prod(t.points for t in self.transforms) * down
        per_tile = (
            products + moved * (_POINT_CYCLES if self.may_use_winograd else _TAP_CYCLES) + _TILE_CYCLES + 2 * points
        )
        is_cached = points * self._record * self.dtype.itemsize <= target.cache_bytes
        per_block = points * channels * down * (1 if is_cached else 3)
        per_sum = (_POINT_CYCLES * points * self.may_use_winograd + 4 * self.layer.taps) * channels * down
        return (
            tiles * per_tile + ceil_div(tiles, self._block_tiles) * per_block + ceil_div(tiles, LONGEST_SUM) * per_sum
        )

    def launch(self, extent: Extent, x: Tensor, dy: Tensor, sums: Tensor) -> KernelCall:
        """Return the kernel's call.

        x and dy are (n, groups, channels, z, y, x), and `sums` is (shares, groups, filters, channels × taps).
        """
        layer, tiles, shares = self.layer, self.tile_count(extent), sums.shape[0]
        sizes, share = [dy.shape[1], dy.shape[2], x.shape[2]], ceil_div(tiles, shares)
        tasks, blocks = cut([shares * share, *sizes], [share, 1, layer.filters, layer.channels])
        zeros = Tensor.like(aligned_zeros([max(self._pitches)], FLOAT64), constant=True)
        tilings = {f"tiling {axis}": tiling for axis, tiling in enumerate(self._tilings(extent))}
        arguments = {**extent.arguments(x, dy), **blocks, **tilings, "sums": sums, "tiles": tiles, "zeros": zeros}
        sections = {
            "records": math.prod(self._points) * self._record,
            "halfway": math.prod(self._points) * max(self._pitches),
            "totals": layer.channels * layer.taps * self._total_pitch * 8 // self.dtype.itemsize,
        }
        return KernelCall(self, tasks, arguments, sections)

    @property
    def _total_pitch(self) -> int:
        return odd_lines(self._pitches[1], FLOAT64)

    def generate(self, k: Builder) -> None:
        with k.denormals_flushed(), each_block(k, 4) as block:
            start, stop = block.starts[0], (block.starts[0] + block.counts[0]).min(k.argument("tiles"))
            # A share with no tile still has zeros to write.
            with k.loop(start, stop.max(start + 1), LONGEST_SUM) as first:
                with k.loop(first, stop.min(first + LONGEST_SUM).max(first + 1), self._block_tiles) as now:
                    count = (stop - now).min(self._block_tiles)
                    with k.loop(count) as place:
                        self._take_tile(k, block, now + place, place)
                    self._multiply(k, count, now.equals(first))
                self._add_to_totals(k, block, first.equals(start), stop <= first + LONGEST_SUM)

    def _take_tile(self, k: Builder, block: Block, tile: Int, place: Int) -> None:
        layer, (_, group, first_filter, first_channel) = self.layer, block.starts
        tilings = [k.argument_list(f"tiling {axis}", len(AxisTiles._fields)) for axis in range(3)]
        batch, *indices = tile.digits(*(tiling[0] for tiling in tilings))
        corner = [axis.corner for axis in map(axis_cursor, self.transforms, self._steps, indices, tilings)]
        if (step := self._steps[2]) > 1:  # Along the width, sub-grids take turns: their voxels share cache lines.
            corner[2] = indices[2] % step + indices[2] // step * (step * self.transforms[2].outputs)
        origin = [
            at * s - pad for at, s, pad in zip(corner, layer.stride, k.argument_list("pad_before", 3), strict=True)
        ]
        x = TensorArgument.argument(k, "x", 6, layer.source, self.dtype)
        dy = TensorArgument.argument(k, "y", 6, layer.result, self.dtype)
        (across, down), records = self._pitches, section(k, "records")
        self._gather(
            ScratchRows(x.at(batch, group, first_channel), x.strides[3:]),
            _Window(origin, self._points, layer.dilation, k.argument_list("input", 3), block.counts[3], across),
            [t.forward for t in self.transforms],
            ScratchRows.dense(records + place * across, self._points, self._record),
            partial(self._prologue, k, block, batch) if layer.prologue else None,
        )
        outputs = [t.outputs for t in self.transforms]
        self._gather(
            ScratchRows(dy.at(batch, group, first_filter), dy.strides[3:]),
            _Window(corner, outputs, self._steps, k.argument_list("output", 3), block.counts[2], down),
            [t.spread for t in self.transforms],
            ScratchRows.dense(records + (self._block_tiles * across + place * down), self._points, self._record),
        )

    def _prologue(self, k: Builder, block: Block, sample: Int, c: Int) -> Callable[[Vector], Vector]:
        assert self.layer.prologue
        first = block.starts[1] * k.argument("size[3]") + block.starts[3]
        return self.layer.prologue.at(k, "prologue", sample, first + c.min(block.counts[3]), lanes_are_channels=True)

    def _gather(
        self,
        source: ScratchRows,
        window: "_Window",
        functions: Sequence[Linear],
        target: ScratchRows,
        prologue: Callable[[Int], Callable[[Vector], Vector]] | None = None,
    ) -> None:
        """Load a tile and transform it into `target`. What lies outside the tensor is zero, also after a prologue."""
        k, shape = target.first.k, list(window.shape)
        later = [axis for axis in (1, 0) if self.transforms[axis] != IDENTITY]
        halfway = ScratchRows.dense(section(k, "halfway"), self._points, window.pitch) if later else target
        zeros, new = k.pointer("zeros", source.first.stored, self.dtype), self.transforms[2].outputs
        ahead = source.strides[2] * (_AHEAD if self._steps[2] == 1 else 2)
        with k.loops(*shape[:2]) as row:
            z, y = (window.corner[a] + row[a] * window.steps[a] for a in range(2))
            exists = z.within(window.sizes[0]) & y.within(window.sizes[1])
            columns = [window.corner[2] + i * window.steps[2] for i in range(shape[2])]
            exist = [exists & x.within(window.sizes[2]) for x in columns]
            places = [e.select(source.at(z, y, x), zeros) for e, x in zip(exist, columns, strict=True)]
            with k.loop(0, window.pitch, k.lanes) as c:
                for place in places[-new:] if self._steps[2] == 1 else places:
                    (place + (c + ahead)).prefetch(2)
                mask = k.mask(0, window.channels - c) if self._needs_masks else None
                loaded = [(place + c).load(mask) for place in places]
                if prologue:
                    loaded = [v.where(e.lanes(), 0) for v, e in zip(map(prologue(c), loaded), exist, strict=True)]
                for i, value in enumerate(values := functions[2](loaded)):
                    (halfway.at(*row, i) + c).store(value)
        shape[2] = len(values)
        for axis in later:
            along(axis, functions[axis], halfway, target if axis == later[-1] else halfway, shape, window.pitch)
            shape[axis] = self.transforms[axis].points

    @property
    def _needs_masks(self) -> bool:
        return self.is_ragged or self._pitches != (self.layer.channels, self.layer.filters)

    def _sums(self, k: Builder) -> Pointer:
        return section(k, "records") + self._block_tiles * sum(self._pitches)

    def _multiply(self, k: Builder, tiles: Int, starts: Condition) -> None:
        """Add a block's products to each point's sums, and meanwhile prefetch the next point's record."""
        (across, down), vectors, line = self._pitches, self.tile.vectors, CACHE_LINE // self.dtype.itemsize
        records = ScratchRows.dense(section(k, "records"), self._points, self._record)
        with k.loops(*self._points) as point:
            x = records.at(*point)
            # Along an axis with no transform, all taps share one point of dy.
            shared = [0 if t == IDENTITY else i for t, i in zip(self.transforms, point, strict=True)]
            dy, sums = records.at(*shared) + self._block_tiles * across, x + self._block_tiles * (across + down)
            passes = ceil_div(self.layer.channels, self.tile.scalars) * down // (vectors * k.lanes)
            stride, fetched = min(ceil_div(self._record, passes * self._block_tiles), line), Variable(x + self._record)
            for start, stop, size in filter_runs(self.layer.channels, self.tile):
                with k.loop(start, stop, size) as c, k.loop(0, down, vectors * k.lanes) as f:
                    accumulators = Accumulators(k, size, vectors)
                    with k.loop(tiles) as t:
                        if IDENTITY not in self.transforms:
                            fetched.value.prefetch(2)
                            fetched.value += stride
                        accumulators.add(
                            [x + (t * across + c) + i for i in range(size)],
                            [dy + (t * down + f) + j * k.lanes for j in range(vectors)],
                        )
                    for is_first in k.cases(starts):
                        for i, j, total in accumulators:
                            place = sums + (c * down + f) + (i * down + j * k.lanes)
                            place.store(total if is_first else total + place.load())

    def _add_to_totals(self, k: Builder, block: Block, starts: Condition, ends: Condition) -> None:
        """Transform the sums back to taps, and add them to the totals. The last sum also stores those.

        Winograd's form then raises the flag if one of them is not finite.
        """
        layer, pitch = self.layer, self._total_pitch
        with k.loop(0, block.counts[3], k.lanes) as first:
            # If this is the only sum, all channels go through the first few's place, which stays in the cache.
            totals = section(k, "totals", FLOAT64) + (starts & ends).select(k.index(0), first) * (layer.taps * pitch)
            with k.loop(count := (block.counts[3] - first).min(k.lanes)) as c:
                own = ScratchRows.dense(totals + c * (layer.taps * pitch), layer.kernel, pitch)
                rows = self._collected(k, first + c)
                for is_first in k.cases(starts):
                    with k.loops(*layer.kernel) as tap, k.loop(0, self._pitches[1], k.lanes) as f:
                        value, place = (rows.at(*tap) + f).load().astype(FLOAT64), own.at(*tap) + f
                        place.store(value if is_first else value + place.load())
            with k.when(ends):
                column = (block.starts[3] + first) * layer.taps
                probe = store_totals(k, block, self.sums, totals, pitch, column, count * layer.taps)
                if self.may_use_winograd:
                    with k.when(probe.is_nan().any()):
                        k.pointer("flag")[0] = 1

    def _collected(self, k: Builder, channel: Int) -> ScratchRows:
        """Return one channel's sums by tap, after transforming them back."""
        down, shape = self._pitches[1], list(self._points)
        halfway = ScratchRows.dense(section(k, "halfway"), self._points, down)
        rows = ScratchRows.dense(self._sums(k) + channel * down, self._points, self._record)
        for axis, transform in enumerate(self.transforms):
            if transform != IDENTITY:
                along(axis, transform.collect, rows, halfway, shape, down)
                rows, shape[axis] = halfway, transform.taps
        return rows


@dataclass(frozen=True)
class _Window:
    """Where a tile lies in x or in dy. `sizes` are the tensor's spatial sizes."""

    corner: Sequence[Int]
    shape: Sequence[int]
    steps: Sequence[int]
    sizes: Sequence[Int]
    channels: Int
    pitch: int

"""Winograd on depth and height, with vectors along the width: the scheme for few channels.

The width's taps stay direct, as unaligned loads, so no channel is padded and no lane is shuffled. A line is a row of
tiles: 4 × 4 output rows, over a span of the width. A block of lines passes through three stages while it is in cache:

    slots[point + 1][channel][line, column] = Bᵀ x B
    slots[point][filter][line, column]      = the sum over channels and taps of weight * slots[point + 1]
    y                                       = Aᵀ slots A

Each product overwrites the slot that the one before has finished with.
"""

import math
from dataclasses import dataclass

from voxelith.cpu.builder import Builder, Int, Variable
from voxelith.cpu.conv.layer import WIDTH_AXIS, ConvSchedule, Extent, Operands
from voxelith.cpu.conv.output import NanWatch
from voxelith.cpu.conv.planes import Side, backward_plane, forward_plane
from voxelith.cpu.conv.product import Accumulators, filter_runs, pack_for_rows, row_step_cycles, spill_cycles, taps
from voxelith.cpu.conv.winograd import Transform, transform_weights
from voxelith.cpu.kernel import Launch, section
from voxelith.cpu.targets import CACHE_LINE
from voxelith.cpu.tensor import Tensor, ceil_div, even_share, odd_lines, round_up
from voxelith.ir import Array

LONGEST_HALO = 128

_CACHE_SHARE = 0.3  # for the slots; the rest is for the input on its way in
_MOST_BLOCK_VECTORS = 48
_TASKS_PER_THREAD = 16


@dataclass(frozen=True)
class _Blocking:
    span: int  # vectors of output in a line
    pitch: int  # vectors from one line to the next in a slot
    lines: int  # in a block


@dataclass(frozen=True)
class _Task:
    """Inside the kernel."""

    n: Int
    group: Int
    x: Int  # the first output column
    span: Int
    pitch: Int  # in elements
    start: Int  # the first line
    stop: Int


@dataclass(frozen=True)
class WinogradRows(ConvSchedule):
    transforms: tuple[Transform, ...]  # depth, height
    padding: int  # before the width: slots keep the input's alignment, so the taps' offsets depend on it

    vector_axis = WIDTH_AXIS

    def describe(self) -> str:
        return "Winograd " + " × ".join(map(str, self.transforms))

    def pack(self, weights: Array) -> Array:
        layer = self.layer
        points = transform_weights(weights.transpose(3, 4, 0, 1, 2, 5), self.transforms)
        return pack_for_rows(points.swapaxes(0, 1).reshape(layer.groups, self._points, layer.filters, -1), self.tile)

    @property
    def packed_weights(self) -> int:
        return self.layer.groups * self._points * self.layer.filters * self.layer.channels * self.layer.kernel[2]

    @property
    def _points(self) -> int:
        return math.prod(transform.points for transform in self.transforms)

    @property
    def _lead(self) -> int:
        """Vectors of halo before a line's span."""
        return ceil_div(self.padding, self.lanes)

    @property
    def _trail(self) -> int:
        return ceil_div(max((self.layer.kernel[2] - 1) * self.layer.dilation[2] - self.padding, 0), self.lanes)

    @property
    def _capacity(self) -> int:
        """Vectors in one channel of a slot."""
        halo, rows = self._lead + self._trail, max(self.layer.channels, self.layer.filters)
        fitting = int(self.target.cache_bytes * _CACHE_SHARE) // ((self._points + 1) * rows * self.target.vector_bytes)
        return max(min(fitting, _MOST_BLOCK_VECTORS + halo), 2 * self.tile.vectors + 2 * halo) | 1

    @property
    def _slot(self) -> int:
        return odd_lines(max(self.layer.channels, self.layer.filters) * self._capacity * self.lanes, self.dtype)

    def _line_counts(self, extent: Extent) -> list[int]:
        return [t.tile_count(extent.output[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms)]

    def blockings(self, extent: Extent) -> list[_Blocking]:
        halo, width = self._lead + self._trail, ceil_div(extent.output[2], self.lanes)
        all_lines = math.prod(self._line_counts(extent))
        options = []
        for span in sorted({even_share(width, most) for most in range(1, self._capacity - halo + 1)}):
            # Where both halos are padding, one line's trail is the next one's lead.
            shares = span == width and extent.input[2] <= span * self.lanes
            pitch = span + (max(self._lead, self._trail) if shares else halo)
            most_lines = min((self._capacity - span - halo) // pitch + 1, all_lines)
            options += [_Blocking(span, pitch, lines) for lines in range(1, most_lines + 1)]
        return options

    def _blocking(self, extent: Extent) -> _Blocking:
        return min(self.blockings(extent), key=lambda blocking: self._cycles(extent, blocking))

    def cycles(self, extent: Extent) -> float:
        return self._cycles(extent, self._blocking(extent))

    def _cycles(self, extent: Extent, blocking: _Blocking) -> float:
        layer, (depth, height), width = self.layer, self.transforms, ceil_div(extent.output[2], self.lanes)
        spans = ceil_div(width, blocking.span)
        lines = extent.batch * layer.groups * math.prod(self._line_counts(extent))
        vectors = blocking.lines * blocking.span

        forward = depth.forward_operations * height.points + height.forward_operations * depth.points
        backward = depth.backward_operations * height.points + height.backward_operations * depth.outputs
        read = width + (spans - 1) * (self._lead + self._trail) + spans  # A line costs about a vector to set up.
        transforms = layer.channels * read * (forward / 2 + 3 * self._points)
        transforms += layer.filters * (width + spans) * (backward / 2 + 3 * self._points)

        step = row_step_cycles(
            self.target, self.tile, layer.filters, unaligned=0.67 if layer.dilation[2] % self.lanes else 0
        )
        per_vector = self._points * (layer.channels * layer.kernel[2] * step + 2 * layer.filters)
        weight_bytes = self.packed_weights // layer.groups * self.dtype.itemsize
        slot_bytes = (
            self._points
            * max(layer.channels, layer.filters)
            * blocking.lines
            * blocking.pitch
            * self.target.vector_bytes
        )
        per_block = (
            300
            + spill_cycles(self.target, slot_bytes, weight_bytes)
            + round_up(vectors, self.tile.vectors) * per_vector
        )
        return lines * (transforms + spans * per_block / blocking.lines)

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> Launch:
        blocking, lines = self._blocking(extent), math.prod(self._line_counts(extent))
        blocks, spans = ceil_div(lines, blocking.lines), ceil_div(extent.output[2], blocking.span * self.lanes)
        others = extent.batch * self.layer.groups * spans
        task_blocks = even_share(blocks, blocks * others // (threads * _TASKS_PER_THREAD))
        parts = ceil_div(blocks, task_blocks)
        arguments = {
            **extent.arguments(x, y),
            **{
                f"tiling {a}": t.tiling(extent.output[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms)
            },
            "grid": (self.layer.groups, parts, spans),
            "blocking": (blocking.span, blocking.pitch, blocking.lines, task_blocks * blocking.lines, lines),
            "stream": int(y.can_stream(WIDTH_AXIS, self.lanes)),
        }
        sections = {
            "slots": (self._points + 1) * self._slot,
            "places": 2 * blocking.lines * blocking.span * 8 // self.dtype.itemsize,
        }
        return Launch(self, others * parts, arguments, sections)

    def generate(self, k: Builder) -> None:
        o = Operands(k)
        most_span, pitch, block_lines, task_lines, all_lines = k.argument_list("blocking", 5)
        with k.denormals_flushed(), k.tasks() as index:
            n, group, part, column_block = index.digits(*k.argument_list("grid", 3))
            x = column_block * most_span * k.lanes
            span = (o.output[2] - x).ceil_div(k.lanes).min(most_span)
            start, stop = part * task_lines, ((part + 1) * task_lines).min(all_lines)
            task = _Task(n, group, x, span, pitch * k.lanes, start, stop)
            watch = NanWatch(k)
            with k.loop(start, stop + block_lines, block_lines) as first:
                with k.loop(block_lines) as line:
                    self._exchange(k, o, task, first + line - block_lines, first + line, line, watch)
                with k.when(first < stop):
                    lines = (stop - first).min(block_lines)
                    self._list_vectors(k, o, task, first, lines)
                    self._multiply(k, o, task, lines * task.span)
            watch.raise_flag()

    def _corner(self, k: Builder, line: Int) -> list[Int]:
        """A line's first output row: (z, y)."""
        tilings = [k.argument_list(f"tiling {axis}", 3) for axis in range(2)]
        tiles = line.digits(tilings[1][0])
        return [t.tile_start(tiles[a], tilings[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms)]

    def _exchange(self, k: Builder, o: Operands, task: _Task, old: Int, new: Int, place: Int, watch: NanWatch) -> None:
        """Line `old` leaves the slots as line `new` takes its place, so each cache line is fetched once for both."""
        layer = self.layer
        has_old, has_new = (old - task.start).within(task.stop - task.start), new < task.stop
        old_corner, new_corner = (self._corner(k, line.max(0).min(task.stop - 1)) for line in (old, new))
        outputs = [Side.of_output(o, layer, a, t, old_corner[a]) for a, t in enumerate(self.transforms)]
        inputs = [Side.of_input(o, layer, a, t, new_corner[a]) for a, t in enumerate(self.transforms)]

        # Halo vectors that are all padding are written by a task's first block only: products never land on them.
        columns = task.span * k.lanes
        start, stop = k.index(-self._lead * k.lanes), columns + self._trail * k.lanes
        start = has_old.select(start.max(0 - task.x), start)
        stop = has_old.select(stop.min((o.input[2] - task.x).max(columns)), stop)

        slots = section(k, "slots") + (place * task.pitch + self._lead * k.lanes)
        with k.loop(max(layer.channels, layer.filters)) as c, k.loop(start, stop, k.lanes) as column:
            x, points = task.x + column, slots + (c * (self._capacity * k.lanes) + column)
            with k.when(has_old & (c < layer.filters) & column.within(columns)):
                f = task.group * layer.filters + c
                backward_plane(
                    k,
                    points,
                    self._slot,
                    o.y.at(task.n, f) + x,
                    *outputs,
                    o.output[2] - x,
                    o.y.strides[1],
                    layer,
                    (o.bias + f).splat(),
                    watch,
                )
            with k.when(has_new & (c < layer.channels)):
                source = o.x.at(task.n, task.group * layer.channels + c) + x
                for mask in k.masks(0 - x, o.input[2] - x):
                    for point, value in forward_plane(k, source, *inputs, mask):
                        (points + (point + 1) * self._slot).store(value)

    def _list_vectors(self, k: Builder, o: Operands, task: _Task, first: Int, lines: Int) -> None:
        """For each vector of the block: its offset in a slot, and the offset in x of its twin in the next block."""
        places = section(k, "places")
        with k.loop(lines) as line:
            z, y = self._corner(k, (first + lines + line).min(task.stop - 1))
            twin = o.x.offset(task.n, task.group * self.layer.channels, z - o.before[0], y - o.before[1]) + task.x
            with k.loop(task.span) as vector:
                places[2 * (line * task.span + vector)] = line * task.pitch + vector * k.lanes
                places[2 * (line * task.span + vector) + 1] = twin + vector * k.lanes

    def _multiply(self, k: Builder, o: Operands, task: _Task, count: Int) -> None:
        """The products, which also fetch the next block's input: it has one vector for each that they read."""
        layer, vectors, places = self.layer, self.tile.vectors, section(k, "places")
        width, row = layer.kernel[2], self._capacity * k.lanes
        # The passes over a tile's vectors, one for each tile of filters, share the cache lines to fetch.
        passes, line = ceil_div(layer.filters, self.tile.scalars), CACHE_LINE // self.target.vector_bytes
        fetches = ceil_div(ceil_div(vectors, line), passes)
        with k.loop(self._points) as point, k.loop(0, count, vectors) as first:
            slot = section(k, "slots") + (point * self._slot + self._lead * k.lanes)
            # A last tile that is not full repeats a vector.
            targets = [slot + places[2 * (first + j).min(count - 1)] for j in range(vectors)]
            a, b = point.digits(self.transforms[1].points)
            upcoming = o.x.at(0, 0, a * layer.dilation[0], b * layer.dilation[1])
            turn = Variable(first)
            for start, stop, size in filter_runs(layer.filters, self.tile):
                with k.loop(start, stop, size) as f:
                    last = (first + vectors).min(count) - 1
                    twins = [upcoming + places[2 * (turn.value + i * line).min(last) + 1] for i in range(fetches)]
                    turn.value += fetches * line
                    weights = o.weights + ((task.group * self._points + point) * layer.filters + f) * (
                        layer.channels * width
                    )
                    accumulators = Accumulators(k, size, vectors)
                    with k.loop(layer.channels) as c:
                        for twin in twins:
                            (twin + o.x.offset(0, c)).prefetch(2)
                        for tap in taps(k, width):
                            scalars = weights + (c * width + tap) * size
                            offset = c * row + (tap * layer.dilation[2] + (self._slot - self.padding))
                            accumulators.add([scalars + i for i in range(size)], [x + offset for x in targets])
                    for i, j, total in accumulators:
                        (targets[j] + (f + i) * row).store(total)

"""Winograd on depth and height, with vectors along the width: the scheme for few channels.

The width's taps stay direct, as unaligned loads, so no channel is padded and no lane is shuffled. A line is a row of
tiles: 4 × 4 output rows, over a span of the width. A block of lines passes through three stages while it is in cache:

    slots[point + 1][channel][line, column] = Bᵀ x B
    slots[point][filter][line, column]      = the sum over channels and taps of weight * slots[point + 1]
    y                                       = Aᵀ slots A

Each product overwrites the slot that the one before has finished with.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from voxelith.cpu.builder import Builder, Condition, Int, Pointer
from voxelith.cpu.conv.layer import WIDTH_AXIS, ConvSchedule, Extent, Operands
from voxelith.cpu.conv.output import NanWatch, can_stream, store
from voxelith.cpu.conv.product import Accumulators, filter_runs, pack_for_rows, row_step_cycles, taps
from voxelith.cpu.conv.winograd import Transform, transform_weights
from voxelith.cpu.functions import activate
from voxelith.cpu.kernel import Launch, section
from voxelith.cpu.targets import SHARED_CACHE_BYTES_PER_CYCLE
from voxelith.cpu.tensor import aligned_zeros, Tensor, ceil_div, even_share, odd_lines, round_up
from voxelith.ir import Array
import os
X = lambda name, default: type(default)(os.environ.get(name, default))

LONGEST_HALO = 128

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
        fitting = int(self.target.cache_bytes * X("FRAC", 0.45)) // ((self._points + 1) * rows * self.target.vector_bytes)
        return max(min(fitting, X("MOST", _MOST_BLOCK_VECTORS) + halo), 2 * self.tile.vectors + 2 * halo) | 1

    @property
    def _slot(self) -> int:
        return odd_lines(max(self.layer.channels, self.layer.filters) * self._capacity * self.lanes, self.dtype)

    def _line_counts(self, extent: Extent) -> list[int]:
        return [t.tile_count(extent.output[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms)]

    def _blocking(self, extent: Extent) -> _Blocking:
        halo, width = self._lead + self._trail, ceil_div(extent.output[2], self.lanes)
        all_lines = math.prod(self._line_counts(extent))
        options = []
        for span in {even_share(width, most) for most in range(1, self._capacity - halo + 1)}:
            # Where both halos are padding, one line's trail is the next one's lead.
            shares = span == width and extent.input[2] <= span * self.lanes
            pitch = span + (max(self._lead, self._trail) if shares else halo)
            most_lines = min((self._capacity - span - halo) // pitch + 1, all_lines)
            options += [_Blocking(span, pitch, lines) for lines in range(1, most_lines + 1)]
        return min(options, key=lambda blocking: (self._cycles(extent, blocking), blocking.span, blocking.lines))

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

        step = row_step_cycles(self.target, self.tile, layer.filters, unaligned=0.67 if layer.dilation[2] % self.lanes else 0)
        per_vector = self._points * (layer.channels * layer.kernel[2] * step + 2 * layer.filters)
        weight_bytes = self.packed_weights // layer.groups * self.dtype.itemsize
        per_block = 300 + 0.3 * weight_bytes / SHARED_CACHE_BYTES_PER_CYCLE + round_up(vectors, self.tile.vectors) * per_vector
        return lines * (transforms + spans * per_block / blocking.lines)

    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> Launch:
        blocking, lines = self._blocking(extent), math.prod(self._line_counts(extent))
        blocks, spans = ceil_div(lines, blocking.lines), ceil_div(extent.output[2], blocking.span * self.lanes)
        others = extent.batch * self.layer.groups * spans
        task_blocks = even_share(blocks, blocks * others // (threads * _TASKS_PER_THREAD))
        parts = ceil_div(blocks, task_blocks)
        if X("X0", 0): x = x.view(x.shape, (0,x.strides[1],0,0,1))
        if X("Y0", 0): y = y.view(y.shape, (0,0,0,0,1))
        if X("Y0", 0): y = y.view((1,1,1,1,1), (0,0,0,0,1)); 
        arguments = {
            **extent.arguments(x, y),
            **{f"tiling {a}": t.tiling(extent.output[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms)},
            "grid": (self.layer.groups, parts, spans),
            "blocking": (blocking.span, blocking.pitch, blocking.lines, task_blocks * blocking.lines, lines),
            "zeros": Tensor.like(aligned_zeros([self.lanes], self.dtype), constant=True),
            "stream": int(can_stream(y, WIDTH_AXIS, self.lanes)) * X("NT", 1),
        }
        sections = {
            "slots": (self._points + 1) * self._slot,
            "places": 3 * blocking.lines * blocking.span * 8 // self.dtype.itemsize,
            "discard": 512,
        }
        return Launch(self, others * parts, arguments, sections)

    def generate(self, k: Builder) -> None:
        o = Operands(k)
        most_span, pitch, block_lines, task_lines, all_lines = k.argument_list("blocking", 5)
        with k.denormals_flushed(), k.tasks() as index:
            n, group, part, column_block = index.digits(*k.argument_list("grid", 3))
            x = column_block * most_span * k.lanes
            task = _Task(n, group, x, (o.output[2] - x).ceil_div(k.lanes).min(most_span), pitch * k.lanes)
            start, stop = part * task_lines, ((part + 1) * task_lines).min(all_lines)
            watch = NanWatch(k)
            with k.loop(start, stop, block_lines) as first:
                lines = (stop - first).min(block_lines)
                with k.loop(lines) as line:
                    self._transform_input(k, o, task, self._corner(k, first + line), line, first.equals(start))
                self._list_vectors(k, o, task, first, lines, all_lines)
                self._multiply(k, o, task, lines * task.span)
                with k.loop(lines) as line:
                    self._transform_output(k, o, task, self._corner(k, first + line), line, watch)
            watch.raise_flag()

    def _corner(self, k: Builder, line: Int) -> list[Int]:
        """A line's first output row: (z, y)."""
        tilings = [k.argument_list(f"tiling {axis}", 3) for axis in range(2)]
        tiles = line.digits(tilings[1][0])
        return [t.tile_start(tiles[a], tilings[a], self.layer.dilation[a]) for a, t in enumerate(self.transforms)]

    def _transform_input(
        self, k: Builder, o: Operands, task: _Task, corner: Sequence[Int], line: Int, is_first_block: Condition
    ) -> None:
        layer, (depth, height) = self.layer, self.transforms
        zs, ys = ([corner[a] - o.before[a] + i * layer.dilation[a] for i in range(t.points)] for a, t in enumerate(self.transforms))
        rows = [
            [_Row(z.within(o.input[0]) & y.within(o.input[1]), o.x.at(task.n, 0, z, y), k.pointer("zeros")) for y in ys]
            for z in zs
        ]
        # Halo vectors that are all padding are written by a task's first block only: products never land on them.
        everything = 0 - self._lead * k.lanes, (task.span + self._trail) * k.lanes
        start = is_first_block.select(k.index(everything[0]), (0 - task.x).max(everything[0]))
        stop = is_first_block.select(everything[1], (o.input[2] - task.x).max(task.span * k.lanes).min(everything[1]))
        slots = section(k, "slots") + (self._slot + line * task.pitch + self._lead * k.lanes)
        with k.loop(layer.channels) as c, k.loop(start, stop, k.lanes) as column:
            x = task.x + column
            offset = o.x.offset(0, task.group * layer.channels + c) + x
            place = slots + (c * (self._capacity * k.lanes) + column)
            if X("PI", 0):
                for plane in rows:
                    for row in plane: (row.at(offset) + X("PI",0) * k.lanes).prefetch(X("PIL",1))
            for mask in k.masks(0 - x, o.input[2] - x):
                halfway = [height.forward([row.at(offset).load(mask) for row in plane]) for plane in rows]
                for b, column_values in enumerate(zip(*halfway, strict=True)):
                    for a, value in enumerate(depth.forward(column_values)):
                        (place + (a * height.points + b) * self._slot).store(value)
                        if X("PS", 0): (place + ((a * height.points + b) * self._slot + X("PS",0) * k.lanes)).prefetch(1)

    def _list_vectors(self, k: Builder, o: Operands, task: _Task, first: Int, lines: Int, all_lines: Int) -> None:
        """For each vector of the block: its offset in a slot, and where the next block reads x and this one writes y."""
        places = section(k, "places")
        with k.loop(lines) as line:
            z, y = self._corner(k, (first + lines + line).min(all_lines - 1))
            ahead = o.x.offset(task.n, task.group * self.layer.channels, z - o.before[0], y - o.before[1]) + task.x
            output = o.y.offset(task.n, task.group * self.layer.filters, *self._corner(k, first + line)) + task.x
            with k.loop(task.span) as vector:
                for field, start in enumerate([line * task.pitch, ahead, output]):
                    places[3 * (line * task.span + vector) + field] = start + vector * k.lanes

    def _multiply(self, k: Builder, o: Operands, task: _Task, count: Int) -> None:
        layer, vectors, places = self.layer, self.tile.vectors, section(k, "places")
        width, row = layer.kernel[2], self._capacity * k.lanes
        steps = layer.channels * width
        passes = ceil_div(layer.filters, self.tile.scalars)
        share = ceil_div(vectors, passes)
        with k.loop(self._points) as point, k.loop(0, count, vectors) as first:
            # A last tile that is not full repeats a vector.
            slot = section(k, "slots") + (point * self._slot + self._lead * k.lanes)
            targets = [slot + places[3 * (first + j).min(count - 1)] for j in range(vectors)]
            a, b = point.digits(self.transforms[1].points)
            for start, stop, size in filter_runs(layer.filters, self.tile):
                with k.loop(start, stop, size) as f:
                    weights = o.weights + ((task.group * self._points + point) * layer.filters + f) * steps
                    mine = [(first + ((f + size - 1) * passes // layer.filters * share + i).min(vectors - 1)).min(count - 1) for i in range(share)]
                    ahead = [o.x.at(0, 0, a * layer.dilation[0], b * layer.dilation[1]) + places[3 * j + 1] for j in mine]
                    if X("PFO", 0):
                        q = point * 16 // self._points
                        outs = [o.y.at(0, 0, q // 4 * layer.dilation[0], q % 4 * layer.dilation[1]) + places[3 * j + 2] for j in mine]
                    last = first + vectors > count - 1
                    nf = last.select(k.index(0), first + vectors)
                    nexts = [slot + last.select(k.index(2 * self._slot), k.index(self._slot)) + places[3 * (nf + ((f + size - 1) * passes // layer.filters * share + i).min(vectors - 1)).min(count - 1)] for i in range(share)]
                    accumulators = Accumulators(k, size, vectors)
                    with k.loop(layer.channels) as c:
                        if X("PF", 1):
                            for p in ahead:
                                (p + o.x.offset(0, c)).prefetch(X("LV",2))
                        if X("PFO", 0):
                            for p in outs:
                                (p + o.y.offset(0, c)).prefetch(X("LV",2))
                        if X("PA", 0):
                            for x in targets:
                                (x + ((c + X("PA",0)) * row + self._slot)).prefetch(1)
                            (targets[-1] + ((c + X("PA",0)) * row + self._slot + k.lanes)).prefetch(1)
                        if X("PN", 0):
                            for x in nexts:
                                (x + c * row).prefetch(1)
                        if X("PW", 0):
                            (weights + (c * width * size + X("PW",0))).prefetch(1)
                        for tap in taps(k, width):
                            scalars = weights + (c * width + tap) * size
                            offset = c * row + (tap * layer.dilation[2] + (self._slot - self.padding))
                            accumulators.add([scalars + i for i in range(size)], [x + offset for x in targets])
                    for i, j, total in accumulators:
                        (targets[j] + (f + i) * row).store(total)

    def _transform_output(
        self, k: Builder, o: Operands, task: _Task, corner: Sequence[Int], line: Int, watch: NanWatch
    ) -> None:
        layer, (depth, height) = self.layer, self.transforms
        zs, ys = ([corner[a] + i * layer.dilation[a] for i in range(t.outputs)] for a, t in enumerate(self.transforms))
        rows = [
            [_Row((z < o.output[0]) & (y < o.output[1]), o.y.at(task.n, 0, z, y) if not X("Y0",0) else section(k, "discard"), section(k, "discard")) for y in ys]
            for z in zs
        ]
        slots = section(k, "slots") + (line * task.pitch + self._lead * k.lanes)
        with k.loop(layer.filters) as f, k.loop(0, task.span * k.lanes, k.lanes) as column:
            filter_index, x = task.group * layer.filters + f, task.x + column
            place = slots + (f * (self._capacity * k.lanes) + column)
            halfway = [
                depth.backward([(place + (a * height.points + b) * self._slot).load() for a in range(depth.points)])
                for b in range(height.points)
            ]
            bias, offset = (o.bias + filter_index).splat(), o.y.offset(0, filter_index) + x
            for plane, values in zip(rows, zip(*halfway, strict=True), strict=True):
                sums = watch.mark([value + bias for value in height.backward(values)])
                results = [activate(layer.activation, total) for total in sums]
                store(k, [row.at(offset) for row in plane], results, o.output[2] - x)


class _Row:
    """A row of a tensor or, if it does not exist, one vector that stands in for all of it. There is no branch."""

    def __init__(self, exists: Condition, row: Pointer, stand_in: Pointer) -> None:
        self._start = exists.select(row, stand_in)
        self._keep = exists.select(exists.k.index(-1), exists.k.index(0))

    def at(self, offset: Int) -> Pointer:
        return self._start + (offset & self._keep)

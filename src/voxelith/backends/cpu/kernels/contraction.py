"""The contraction generator: sums over every voxel, of a row of one tensor times a shifted row of another.

    result[g, i, c, t] = the sum over n and p of left[n, g, i, p] right[n, g, c, p s + t d - before]

That is a convolution's weight gradient, and with one tap a matrix product. Vectors run along the voxels, so a few
channels fill them as well as many. A run of voxels is packed for a block of rows, then for a few columns (c, t) at a
time, and summed in float32 if the result is; the runs' sums gather in float64, in a fixed order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from voxelith.backends.common.reducers import SUM
from voxelith.backends.cpu.builder import Builder, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.blocks import cut, each_block
from voxelith.backends.cpu.kernels.copy import add_copy, contiguous
from voxelith.backends.cpu.kernels.reductions import add_reduction
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import Arguments, KernelCall, Schedule, TensorArgument, section
from voxelith.ops.conv import WeightGradient
from voxelith.ops.window import Axis
from voxelith.plan.tensor import Tensor, odd_lines
from voxelith.shapes.dtypes import FLOAT64, DType, arithmetic
from voxelith.shapes.rounding import ceil_div, even_share, round_up

_RUN = 1024  # the voxels in a run, which puts at most 256 terms in a lane
_MOST_ROWS, _MOST_COLUMNS = 64, 256
_ENOUGH_TASKS = 128
_LEAST_RUNS = 8  # the fewest runs in a task, if several tasks share the voxels
_TILE_COLUMNS = 4
# A run is packed from pieces of the tensors' rows. A piece's record: its place in the run, its length, its offset in
# the left tensor, its offset in the right one, and the corner (z, y, x) of its first window.
_FIELDS = 7


class _Window(NamedTuple):
    kernel: Sequence[int] = (1, 1, 1)
    stride: Sequence[int] = (1, 1, 1)
    dilation: Sequence[int] = (1, 1, 1)
    before: Sequence[int] = (0, 0, 0)


def add_weight_gradient(builder: PlanBuilder, op: WeightGradient, x: Tensor, dy: Tensor, dw: Tensor) -> None:
    """Add the launches that compute a weight gradient as a contraction. dw must be in C order."""
    missing = 3 - len(op.kernel)
    axes = [Axis()] * missing + [op.window.axis(index) for index in range(len(op.kernel))]
    before = [0] * missing + [pads[0] for pads in op.window.pads(x.shape[2:], op.kernel)]
    window = _Window((1,) * missing + op.kernel, [a.stride for a in axes], [a.dilation for a in axes], before)

    left, right = (contiguous(builder, t).with_unit_axes(2, missing).grouped(1, op.groups) for t in (dy, x))
    _add(builder, "weight gradient", left, right, dw, window)


def add_contraction_of_rows(builder: PlanBuilder, left: Tensor, right: Tensor, y: Tensor) -> None:
    """Add the launches that compute `RowProducts` as a contraction. y must be in C order."""
    rows = (contiguous(builder, t) for t in (left, right))
    left, right = (t.view([1, *t.shape[:2], 1, 1, t.shape[2]], [0, *t.strides[:2], 0, 0, 1]) for t in rows)
    _add(builder, "matrix product", left, right, y, _Window())


def _add(builder: PlanBuilder, description: str, left: Tensor, right: Tensor, y: Tensor, window: _Window) -> None:
    """Add a contraction's launches. `left` and `right` are (n, groups, channels, z, y, x), and contiguous along x."""
    dtype, (batch, groups, rows, *outputs) = arithmetic(y.dtype), left.shape
    columns, voxels = right.shape[2] * math.prod(window.kernel), batch * math.prod(outputs)
    if not voxels:
        return add_copy(builder, Tensor.of(0, y.dtype), y)
    tile_rows = 1 if rows == 1 else 2 if rows == 2 or builder.target.registers < 32 else 4
    block = [
        1,
        round_up(even_share(rows, _MOST_ROWS), tile_rows),
        round_up(even_share(columns, _MOST_COLUMNS), _TILE_COLUMNS),
    ]
    shares = ceil_div(_ENOUGH_TASKS, cut([groups, rows, columns], block)[0])
    share = _RUN * max(ceil_div(voxels, _RUN * shares), _LEAST_RUNS)
    shape = [ceil_div(voxels, share), groups, rows, columns]
    whole = y.view([1, *shape[1:]], Tensor.dense(shape, y.dtype).strides)
    sums = whole if shape[0] == 1 else Tensor.dense(shape, FLOAT64)

    tasks, blocks = cut([voxels, *shape[1:]], [share, *block])
    schedule = Contracting(builder.target, dtype, tile_rows, window.stride[2], left.dtype, right.dtype, sums.dtype)
    pitch = odd_lines(min(voxels, _RUN) + 2 * schedule.lanes, dtype)
    arguments: Arguments = {
        "left": left,
        "right": right,
        "y": sums,
        "outputs": outputs,
        "inputs": right.shape[3:],
        "pitch": pitch,
    }
    wide = 8 // dtype.itemsize  # the elements that one float64 or int64 takes up
    sections = {
        "rows": block[1] * pitch,
        "columns": _TILE_COLUMNS * pitch,
        "totals": (block[1] * block[2] + schedule.lanes) * wide,
        "pieces": _FIELDS * (min(voxels, _RUN) // outputs[2] + 2) * wide,
    }
    launch = KernelCall(schedule, tasks, {**arguments, **blocks, **window._asdict()}, sections)
    builder.add(description, launch, y.size * voxels / schedule.lanes)
    if sums is not whole:
        add_reduction(builder, SUM, sums, [0], whole)


@dataclass(frozen=True)
class Contracting(Schedule):
    tile_rows: int
    stride: int  # along x
    left: DType
    right: DType
    result: DType

    def generate(self, k: Builder) -> None:
        totals, tile = section(k, "totals", FLOAT64), self.tile_rows * _TILE_COLUMNS
        with k.denormals_flushed(), each_block(k, 4) as block:
            (first_voxel, group, first_row, first_column), (voxels, _, rows, columns) = block.starts, block.counts
            row_tiles, column_tiles = rows.ceil_div(self.tile_rows), columns.ceil_div(_TILE_COLUMNS)
            with k.loop(0, row_tiles * column_tiles * tile, k.lanes) as index:
                (totals + index).store(k.vector(0, FLOAT64))
            with k.loop(0, voxels, _RUN) as done:
                length = (voxels - done).min(_RUN)
                pieces = self._list_pieces(k, group, first_voxel + done, length)
                with k.loop(row_tiles * self.tile_rows) as row:  # A tile that is not full repeats a row or a column.
                    self._pack_row(k, row, first_row + row.min(rows - 1), pieces, length)
                with k.loop(column_tiles) as across:
                    with k.loop(_TILE_COLUMNS) as j:
                        column = first_column + (across * _TILE_COLUMNS + j).min(columns - 1)
                        self._pack_column(k, j, column, pieces, length)
                    with k.loop(row_tiles) as down:
                        self._multiply(k, down, length, totals + (down * column_tiles + across) * tile)
            y = TensorArgument.argument(k, "y", 4, self.result).at(block.numbers[0], group, first_row, first_column)
            with k.loop(rows) as row:
                down, i = row.digits(self.tile_rows)
                for column, mask in k.vectors(columns):
                    lanes = k.lane_numbers() + column
                    offsets = (lanes >> _TILE_COLUMNS.bit_length() - 1) * tile + (lanes & _TILE_COLUMNS - 1)
                    total = (totals + (down * column_tiles * tile + i * _TILE_COLUMNS)).gather(offsets, mask)
                    (y + (row * k.argument_list("y.strides", 4)[2] + column)).store(total, mask)

    def _list_pieces(self, k: Builder, group: Int, first: Int, length: Int) -> Int:
        left, right = (TensorArgument.argument(k, name, 6) for name in ("left", "right"))
        outputs, stride, before = (k.argument_list(name, 3) for name in ("outputs", "stride", "before"))
        first_line, records = first // outputs[2], section(k, "pieces")
        count = (first + length - 1) // outputs[2] - first_line + 1
        with k.loop(count) as piece:
            line_start = (first_line + piece) * outputs[2]
            start, stop = line_start.max(first), (line_start + outputs[2]).min(first + length)
            n, *position = [*(first_line + piece).digits(*outputs[:2]), start - line_start]
            corner = [at * s - pad for at, s, pad in zip(position, stride, before, strict=True)]
            offsets = (
                left.offset(n, group, 0, *position[:2]) + position[2],
                right.offset(n, group, 0, *corner[:2]) + corner[2],
            )
            for field, value in enumerate([start - first, stop - start, *offsets, *corner]):
                records[piece * _FIELDS + field] = value
        return count

    def _pack_row(self, k: Builder, slot: Int, row: Int, pieces: Int, length: Int) -> None:
        left = TensorArgument.argument(k, "left", 6, self.left, self.dtype)
        packed = section(k, "rows") + slot * k.argument("pitch")
        with k.loop(pieces) as piece:
            place, count, offset = (section(k, "pieces")[piece * _FIELDS + field] for field in range(3))
            for x, mask in k.vectors(count):
                (packed + (place + x)).store((left.at(0, 0, row) + (offset + x)).load(mask))
        (packed + length).store(k.vector(0))

    def _pack_column(self, k: Builder, slot: Int, column: Int, pieces: Int, length: Int) -> None:
        """Pack a run's voxels for one column.

        Pieces go in whole vectors, and each overwrites the last one's surplus.
        """
        right = TensorArgument.argument(k, "right", 6, self.right, self.dtype)
        packed = section(k, "columns") + slot * k.argument("pitch")
        kernel, dilation, inputs = (k.argument_list(name, 3) for name in ("kernel", "dilation", "inputs"))
        channel, *tap = column.digits(*kernel)
        reach = [t * d for t, d in zip(tap, dilation, strict=True)]
        with k.loop(pieces) as piece:
            place, count, _, offset, *corner = (section(k, "pieces")[piece * _FIELDS + f] for f in range(_FIELDS))
            z, y, x = (at + shift for at, shift in zip(corner, reach, strict=True))
            first, stop = ((bound - x).max(0).ceil_div(self.stride) for bound in (0, inputs[2]))
            stop = (z.within(inputs[0]) & y.within(inputs[1])).select(stop.min(count), k.index(0))
            source = right.at(0, 0, channel, *reach[:2]) + (offset + reach[2])
            with k.loop(0, count, k.lanes) as at:
                value = Variable(k.vector(0))
                with k.when((stop > at) & (first < at + k.lanes)):
                    for whole in k.cases((first <= at) & (at + k.lanes <= stop)):
                        value.value = (source + at * self.stride).load(
                            None if whole else k.mask(first - at, stop - at), self.stride
                        )
                (packed + (place + at)).store(value.value)
        (packed + length).store(k.vector(0))

    def _multiply(self, k: Builder, down: Int, length: Int, totals: Pointer) -> None:
        pitch = k.argument("pitch")
        sums = [Variable(k.vector(0)) for _ in range(self.tile_rows * _TILE_COLUMNS)]
        with k.loop(0, length, k.lanes) as at:
            rows = [
                (section(k, "rows") + ((down * self.tile_rows + i) * pitch + at)).load() for i in range(self.tile_rows)
            ]
            for j in range(_TILE_COLUMNS):
                column = (section(k, "columns") + (pitch * j + at)).load()
                for row, total in zip(rows, sums[j::_TILE_COLUMNS], strict=True):
                    total.value = row.fma(column, total.value)
        for first in range(0, len(sums), k.lanes):
            vectors = [total.value for total in sums[first : first + k.lanes]]
            vectors += [k.vector(0)] * (k.lanes - len(vectors))
            (totals + first).store((totals + first).load() + _sum_each(vectors).astype(FLOAT64))


def _sum_each(vectors: list[Vector]) -> Vector:
    """Return a vector whose lane i is the sum of vector i. Each round adds neighbouring lanes of two vectors."""
    evens, odds = range(0, 2 * len(vectors), 2), range(1, 2 * len(vectors), 2)
    while len(vectors) > 1:
        vectors = [a.shuffle(b, evens) + a.shuffle(b, odds) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]

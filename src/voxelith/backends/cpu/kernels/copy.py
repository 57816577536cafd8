"""Copies from any layout into any other, and from any dtype to any other."""

from dataclasses import dataclass

from voxelith.backends.cpu.builder import Builder, Vector
from voxelith.backends.cpu.kernels.blocks import cut, each_block, fill_block
from voxelith.backends.cpu.kernels.sweep import Lines, Sweep
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument, lane_dtype
from voxelith.plan.tensor import Tensor, merge_axes
from voxelith.shapes.dtypes import DType
from voxelith.shapes.rounding import round_up

_TASK_ELEMENTS = 1 << 16
_TRANSPOSED_ROWS = 1024
_LEAST_TILE_SIDE = 4


def add_copy(builder: PlanBuilder, x: Tensor, y: Tensor) -> None:
    """Add a launch that copies x into y, unless there is nothing to do. x broadcasts to y."""
    if not y.size or x.place == y.place:
        return
    if x.dtype == y.dtype:
        x, y = x.as_bits(), y.as_bits()
    (y, x), _ = merge_axes([y, x.broadcast(y.shape)])
    *outer, last = range(len(y.shape))
    across = next((axis for axis in outer if x.strides[axis] == 1), last)
    if (
        x.strides[last] in (0, 1)
        or y.strides[last] != 1
        or across == last
        or min(y.shape[across], y.shape[last]) < _LEAST_TILE_SIDE
    ):
        return Sweep(builder, {"y": y, "x": x}, dtype=lane_dtype(x.dtype, y.dtype)).add("copy", _copy)

    dtype = lane_dtype(x.dtype, y.dtype)
    lanes, order = builder.target.lanes(dtype), [*(axis for axis in outer if axis != across), across, last]
    x, y = x.transpose(order), y.transpose(order)
    (columns,) = fill_block(y.shape[-1:], _TASK_ELEMENTS // min(y.shape[-2], _TRANSPOSED_ROWS))
    block = fill_block(y.shape[:-1], _TASK_ELEMENTS // columns)
    tasks, blocks = cut(y.shape, [*block[:-1], round_up(block[-1], lanes), columns])
    schedule = Transposing(builder.target, dtype, len(order), x.dtype, y.dtype, y.can_stream(last, lanes))
    builder.add("copy", KernelCall(schedule, tasks, {"x": x, "y": y, **blocks}), builder.traffic(x, y))


def contiguous(builder: PlanBuilder, x: Tensor) -> Tensor:
    """Return x or, if its last axis is not contiguous, a copy in C order."""
    return x if x.is_contiguous_along(-1) else in_c_order(builder, x)


def in_c_order(builder: PlanBuilder, x: Tensor) -> Tensor:
    if x.is_in_c_order:
        return x
    add_copy(builder, x, y := Tensor.dense(x.shape, x.dtype))
    return y


def _copy(lines: Lines) -> None:
    for at in lines.elements():
        at.store("y", at.load("x"))


@dataclass(frozen=True)
class Transposing(Schedule):
    """Copies an x that is contiguous down its columns to a y that is so along its rows, by square register tiles."""

    rank: int
    source: DType
    result: DType
    streams: bool

    def generate(self, k: Builder) -> None:
        whole_x, whole_y = (
            TensorArgument.argument(k, n, self.rank, d) for n, d in (("x", self.source), ("y", self.result))
        )
        with (
            each_block(k, self.rank) as block,
            k.loops(*block.counts[:-2], *(count.ceil_div(k.lanes) for count in block.counts[:-3:-1])) as indices,
        ):
            *outer, across, down = indices
            # A last tile moves back over its neighbour, since a masked store can cost ten plain ones.
            top, left = (
                (at * k.lanes).min((count - k.lanes).max(0)) if may_move else at * k.lanes
                for at, count, may_move in (
                    (down, block.counts[-2], True),
                    (across, block.counts[-1], not self.streams),
                )
            )
            corner = [start + at for start, at in zip(block.starts, [*outer, top, left], strict=True)]
            x, y = whole_x.at(*corner), whole_y.at(*corner)
            rows, columns = (block.counts[-2] - top).min(k.lanes), (block.counts[-1] - left).min(k.lanes)
            for whole in k.cases((rows + columns).equals(2 * k.lanes)):
                # A partial tile repeats its last column. Its surplus rows are stored in the last row's place, before
                # that row is.
                sources = [whole_x.strides[-1] * (j if whole else (columns - 1).min(j)) for j in range(k.lanes)]
                tile = [(x + source).load(None if whole else k.mask(0, rows)) for source in sources]
                for i, vector in reversed(list(enumerate(transposed(tile)))):
                    destination = y + whole_y.strides[-2] * (i if whole else (rows - 1).min(i))
                    if whole and self.streams:
                        destination.stream(vector)
                    else:
                        (destination + 2 * k.lanes).prefetch(1)
                        destination.store(vector, None if whole else k.mask(0, columns))


def transposed(rows: list[Vector]) -> list[Vector]:
    """Transpose a square of vectors.

    Each round swaps the off-diagonal blocks of one size, which exchanges one bit of the row and column indices.
    """
    size = len(rows)
    for bit in (1 << shift for shift in range(size.bit_length() - 1)):
        upper = [size + j - bit if j & bit else j for j in range(size)]
        lower = [size + j if j & bit else j + bit for j in range(size)]
        rows = [rows[i & ~bit].shuffle(rows[i | bit], lower if i & bit else upper) for i in range(size)]
    return rows

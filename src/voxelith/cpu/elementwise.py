"""y = activation(x), or a plain copy, from any layout into any other."""

from dataclasses import dataclass

from voxelith.cpu.builder import Builder, Vector
from voxelith.cpu.functions import activate
from voxelith.cpu.kernel import Launch, Schedule
from voxelith.cpu.program import Program
from voxelith.cpu.targets import Target
from voxelith.cpu.tensor import Tensor
from voxelith.cpu.traversal import cut, each_block, merge_axes
from voxelith.errors import DTypeError
from voxelith.ops import Activation
from voxelith.ops.arguments import FLOATS

_TASK_ELEMENTS = 1 << 16
_TRANSPOSED_ROWS = 1024


def add_map(program: Program, x: Tensor, y: Tensor, activation: Activation | None = None) -> None:
    """`y` must be contiguous along one of its axes."""
    if x.dtype.name not in FLOATS:
        raise DTypeError(f"A graph can pass on {' or '.join(FLOATS)} values, but not {x.dtype}.")
    x, y = merge_axes(x, y)
    rank = len(x.shape)
    across = [axis for axis in range(rank - 1) if x.strides[axis] == 1 and x.shape[axis] > 1]
    schedule: Schedule
    if x.strides[-1] != 1 and across:
        order = [*(axis for axis in range(rank - 1) if axis != across[0]), across[0], rank - 1]
        streams = y.can_stream(rank - 1, program.target.lanes(x.dtype))
        schedule = TransposingMap(program.target, x.dtype, rank, activation, streams)
        tasks, arguments = cut(x.transpose(order), y.transpose(order), _TASK_ELEMENTS, _TRANSPOSED_ROWS)
    else:
        schedule = Map(program.target, x.dtype, rank, activation, strided=x.strides[-1] != 1)
        tasks, arguments = cut(x, y, _TASK_ELEMENTS)
    program.add(
        activation.name if activation else "copy", Launch(schedule, tasks, arguments), copy_cycles(program.target, x)
    )


def copy_cycles(target: Target, x: Tensor) -> float:
    return 2 * x.size * x.dtype.itemsize / target.memory_bytes_per_cycle


@dataclass(frozen=True)
class Map(Schedule):
    rank: int
    activation: Activation | None
    strided: bool  # x's columns are not adjacent

    def generate(self, k: Builder) -> None:
        with each_block(k, self.rank) as block, k.loop(block.rows) as row, k.loop(0, block.columns, k.lanes) as column:
            for mask in k.masks(0, block.columns - column):
                value = block.x.at(row, column).load(mask, block.x.strides[1] if self.strided else 1)
                (block.y.at(row) + column).store(activate(self.activation, value), mask)


@dataclass(frozen=True)
class TransposingMap(Schedule):
    """x is contiguous from row to row, and y from column to column: square tiles turn over in registers."""

    rank: int
    activation: Activation | None
    streams: bool

    def generate(self, k: Builder) -> None:
        with (
            each_block(k, self.rank) as block,
            k.loops(block.columns.ceil_div(k.lanes), block.rows.ceil_div(k.lanes)) as (across, down),
        ):
            row, column = down * k.lanes, across * k.lanes
            rows, columns = (block.rows - row).min(k.lanes), (block.columns - column).min(k.lanes)
            for whole in k.cases((rows + columns).equals(2 * k.lanes)):
                # A partial tile repeats its last column. Its surplus rows land on the last one, before that does.
                sources = [column + (j if whole else (columns - 1).min(j)) for j in range(k.lanes)]
                tile = [(block.x.at(0, j) + row).load(None if whole else k.mask(0, rows)) for j in sources]
                for i, vector in reversed(list(enumerate(_transpose(tile)))):
                    destination = block.y.at(row + (i if whole else (rows - 1).min(i))) + column
                    if whole and self.streams:
                        destination.stream(activate(self.activation, vector))
                    else:
                        (destination + 2 * k.lanes).prefetch(1)
                        destination.store(activate(self.activation, vector), None if whole else k.mask(0, columns))


def _transpose(rows: list[Vector]) -> list[Vector]:
    """Each round swaps the off-diagonal blocks of one size, which exchanges one bit of row and column index."""
    size = len(rows)
    for bit in (1 << shift for shift in range(size.bit_length() - 1)):
        upper = [size + j - bit if j & bit else j for j in range(size)]
        lower = [size + j if j & bit else j + bit for j in range(size)]
        rows = [rows[i & ~bit].shuffle(rows[i | bit], lower if i & bit else upper) for i in range(size)]
    return rows

"""A task's float64 totals of a weight gradient, which are indexed [channel and tap][filter]."""

from voxelith.backends.cpu.builder import Builder, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.blocks import Block
from voxelith.backends.cpu.kernels.copy import transposed
from voxelith.backends.cpu.schedule import TensorArgument
from voxelith.shapes.dtypes import DType

LONGEST_SUM = 256  # the most terms that are summed in float32


def store_totals(k: Builder, block: Block, dtype: DType, totals: Pointer, pitch: int, first: Int, rows: Int) -> Vector:
    """Store some rows of totals, transposed, in the task's filters of "sums", from the column `first` on.

    The block's axes are shares, groups, filters and channels. The result is not finite if some total is not.
    """
    sums, filters = TensorArgument.argument(k, "sums", 4, dtype), block.counts[2]
    corner, probe = sums.at(block.numbers[0], block.starts[1], block.starts[2]) + first, Variable(k.vector(0, dtype))
    with k.loop(0, filters, k.lanes) as f, k.loop(0, rows, k.lanes) as left:
        # A last tile moves back over its neighbour. If it has none, it repeats a row.
        left, exist = left.min((rows - k.lanes).max(0)), k.mask(0, filters - f)
        tile = [(totals + ((left + i).min(rows - 1) * pitch + f)).load().astype(dtype) for i in range(k.lanes)]
        probe.value += sum((row * 0 for row in tile[1:]), tile[0] * 0).where(exist, 0)
        for mask in k.masks(0, rows):
            for i, values in enumerate(transposed(tile)):
                with k.when(f + i < filters):
                    place = corner + ((f + i) * sums.strides[2] + left)
                    (place + 4 * k.lanes).prefetch_to_write()
                    place.store(values, mask)
    return probe.value

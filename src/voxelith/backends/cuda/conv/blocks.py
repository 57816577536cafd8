"""The sizes of a matrix product's tiles. They follow from the layer alone, so results do not change from run to run."""

from dataclasses import dataclass, replace

from voxelith.backends.cuda.boxes import power_above
from voxelith.backends.cuda.conv.layer import DEPTH, Layer
from voxelith.backends.cuda.conv.unfolded import pitch_of, row_count, vector_of
from voxelith.shapes.dtypes import FLOAT32, DType
from voxelith.shapes.rounding import ceil_div, round_up

LEAST_SIDE = 16
_LEAST_PROGRAMS = 128  # about one for each multiprocessor


@dataclass(frozen=True)
class Blocks:
    """A tile's sizes along the unfolded input's rows and columns and along the filters, and its launch options."""

    rows: int
    columns: int
    filters: int
    planes: int = 1
    warps: int = 4
    stages: int = 3


def precision(dtype: DType, is_tf32: bool) -> str:
    return "tf32" if is_tf32 else dtype.name


def _side(size: int, most: int) -> int:
    """Return the longest side of a tile, up to `most`, that wastes little in covering `size`."""
    side = min(max(power_above(size), LEAST_SIDE), most)
    while side > 2 * LEAST_SIDE and round_up(size, side) > 1.15 * round_up(size, side // 2):
        side //= 2
    return side


def for_product(layer: Layer, dtype: DType, is_tf32: bool, shared_bytes: int) -> Blocks:
    is_plain, depth = dtype == FLOAT32 and not is_tf32, layer.windows[DEPTH]
    filters = _side(layer.filters, 64 if is_plain else 128)
    may_share = vector_of(layer.x, dtype) > 1 and depth.kernel <= 3 and not is_plain
    planes = depth.run_length(min(128 // filters, 4)) if may_share else 1
    all_columns = pitch_of(layer.x, dtype) * layer.taps // (depth.kernel if planes > 1 else 1)
    columns = _side(all_columns, max((64 if planes > 1 or is_plain else 128) // dtype.itemsize, LEAST_SIDE))
    size = Blocks(64 if planes > 1 else 128, columns, filters, planes, 8 if filters == 128 else 4)

    def programs() -> int:
        return ceil_div(row_count(layer, size.planes), size.rows) * layer.groups * ceil_div(layer.filters, size.filters)

    for smaller in (
        {"planes": 1},
        {"rows": 64, "warps": 4},
        {"filters": min(filters, 64)},
        {"filters": min(filters, 32)},
    ):
        size = replace(size, **smaller) if programs() < _LEAST_PROGRAMS else size
    taps = depth.kernel if size.planes > 1 else 1
    lines = ((size.planes - 1) * depth.stride + taps) * size.rows + taps * size.filters
    return replace(size, stages=max(min(size.stages, shared_bytes // (lines * size.columns * dtype.itemsize) - 1), 1))


def for_weight_gradient(layer: Layer, dtype: DType) -> Blocks:
    filters = _side(layer.filters, 64)
    return Blocks(
        128 // dtype.itemsize, _side(pitch_of(layer.x, dtype) * layer.taps, 128 if filters <= 32 else 64), filters
    )

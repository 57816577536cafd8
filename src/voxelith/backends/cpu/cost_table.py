"""The constants of the cost model, for each family of cores.

They are rounded least-squares fits to the times of every schedule of some layers, which `make bench CASE=schedules`
measures. Only their proportions matter: an estimate is about 1.3 times the real number of cycles.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Costs:
    """Each is in cycles for one vector, unless it says otherwise. The defaults are those of Xeons with AVX-512."""

    # The micro-kernel.
    vector_load: float = 1.75  # in loads of a scalar, since vectors often come from the second-level cache
    not_overlapped: float = 0.75  # the share of the arithmetic or the loads, whichever is shorter, that is not hidden

    # Direct kernels, with vectors along the width.
    row_pack: float = 3
    row_store: float = 3
    transposing_pack: float = 7
    transposing_store: float = 5  # on top of `row_store`
    depthwise_store: float = 3

    # Direct kernels, with vectors along the channels.
    window: float = 8  # for each window, to list it
    channel_store: float = 3

    # Winograd, with vectors along the width.
    row_point: float = 2  # into its slot, or out of it
    span_start: float = 3  # the vectors' worth of transforms that it costs to start on new rows of memory
    bundle: float = 52  # for four vectors, through the width's transform and back
    row_spill: float = 1  # the share of a block's overflow from the core's own cache that is not hidden
    lanes_overflow: int = 1  # how many times that cache a block of `WinogradLanes` may take

    # Winograd, with vectors along the channels. Dilated columns share no cache line with the next, and prefetch badly.
    column_read: float = 9
    dilated_column_read: float = 13
    column_write: float = 8
    column_output: float = 5
    stack_point: float = 1
    split_vector: float = 0  # what a column's vector costs more if it spans two cache lines, as a share of its cost

    # The tiles in a block of a weight gradient. More tiles pass over the sums less often, but take more of the caches.
    gradient_tiles: int = 32


XEON = Costs()
# The fit is for Zen 3 with AVX2. Other CPUs with AVX2 take it too.
ZEN = Costs(
    vector_load=1.4,
    not_overlapped=0.45,
    row_pack=9,
    row_store=5.5,
    transposing_pack=11,
    transposing_store=1.5,
    depthwise_store=20,
    window=6,
    row_point=0.5,
    span_start=12,
    bundle=43,
    row_spill=0.3,
    lanes_overflow=3,
    column_read=12,
    dilated_column_read=14,
    column_write=4,
    column_output=3,
    stack_point=1.5,
    gradient_tiles=64,
)
# With AVX-512 a vector is a whole cache line, so every unaligned one spans two. The fit is for Zen 5.
ZEN_AVX512 = replace(ZEN, split_vector=1)

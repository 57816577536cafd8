"""How large a tensor and a graph may be: far above real use, so that a damaged file is refused before any work."""

from voxelith.errors import ShapeError

MOST_AXES = 64  # as in NumPy
LONGEST_AXIS = 2**48  # Kernels' 64-bit index arithmetic cannot overflow on a few of these.
MOST_ELEMENTS = 2**56  # No memory holds more, and below it no offset in bytes overflows.
MOST_NODES = 100_000  # in a graph as it is built or read. Gradients and expansions may add more.


def check_rank(subject: str, rank: int) -> None:
    if rank > MOST_AXES:
        raise ShapeError(f"{subject} has {rank:,} axes, and the limit is {MOST_AXES}.")

"""Where Winograd's tiles lie along one axis.

A dilated convolution is an undilated one on each of the interleaved sub-grids, so a tile keeps to one sub-grid, where
neighbouring tiles share input. At a large dilation the sub-grids are short, and rounding each up to whole tiles would
waste much of the work. If the layer pads both ends, they are joined end to end instead. One empty place between two is
the padding of both, and a tile may then run from one into the next:

    apart    a a a a | a . . . | b b b b | b . . . | c c c c | c . . .
    joined   a a a a | a . b b | b b b . | c c c c | c . . .

The first sub-grids may be one voxel longer than the others. Each of the two kinds starts with a new tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from voxelith.backends.cpu.builder import Index, Int
from voxelith.backends.cpu.kernels.conv.transforms import Transform
from voxelith.shapes.rounding import ceil_div, round_up

_NEVER = 1 << 62


class AxisTiles(NamedTuple):
    """A kernel's arguments for one axis. A pitch is the number of places from one sub-grid's start to the next's."""

    tiles: int
    long_tiles: int
    long_grids: int
    long_pitch: int
    short_pitch: int


def can_join(transform: Transform, dilation: int) -> bool:
    """Tell whether joining sub-grids can ever save a tile."""
    return dilation > 1 and transform.taps == 3 and transform.outputs > 2


@lru_cache(maxsize=4096)
def axis_tiles(transform: Transform, size: int, dilation: int, is_padded: bool = False) -> AxisTiles:
    """Lay tiles over so many outputs. `is_padded` says that each sub-grid's first and last tap meet only padding."""

    def lay(grids: int, length: int) -> tuple[int, int]:
        # A tile leaves its sub-grid once at most, so one that is shorter than a tile stays apart.
        joins = is_padded and can_join(transform, dilation) and length > transform.outputs
        pitch = min(round_up(length, transform.outputs), length + 1 if joins else _NEVER)
        return (ceil_div((grids - 1) * pitch + length, transform.outputs) if grids else 0), max(pitch, 1)

    length = ceil_div(size, dilation)
    long_grids = size - (length - 1) * dilation
    long_tiles, long_pitch = lay(long_grids, length)
    short_tiles, short_pitch = lay(dilation - long_grids, length - 1)
    return AxisTiles(long_tiles + short_tiles, long_tiles, long_grids, long_pitch, short_pitch)


@dataclass(frozen=True)
class AxisCursor:
    """A tile along one axis, inside a kernel. Its places count on into the tiles that follow it."""

    corner: Int  # The position of its first output.
    dilation: int
    pitch: Int | None = None
    turn: Int | None = None  # The first place in the next sub-grid, if the tiles can run into one.

    def position(self, place: Index) -> Int:
        """Return the position of the output at a place. That of an empty place lies beyond the axis."""
        return self.corner + self.shift(place) + place * self.dilation

    def shift(self, place: Index) -> Index:
        """Return how far a place lies from where it would be, if its first sub-grid went on for ever."""
        if self.turn is None or self.pitch is None:
            return 0
        return (self.turn > place).select(self.turn.k.index(0), 1 - self.pitch * self.dilation)

    def reach(self, transform: Transform, size: Int) -> Int:
        """Return how many tiles from this one on its places cover. They end with its sub-grid, or within the next."""
        own = (size - self.corner).ceil_div(transform.outputs * self.dilation)
        if self.turn is None or self.pitch is None:
            return own
        return (self.turn < _NEVER).select((self.turn + self.pitch - 1) // transform.outputs, own)


def axis_cursor(transform: Transform, dilation: int, tile: Int, tiles: Sequence[Int]) -> AxisCursor:
    """Locate a tile, given the axis's `AxisTiles`."""
    if dilation == 1:
        return AxisCursor(tile * transform.outputs, 1)
    k, (_, long_tiles, long_grids, long_pitch, short_pitch) = tile.k, tiles
    is_long = tile < long_tiles
    pitch = is_long.select(long_pitch, short_pitch)
    grid, place = (is_long.select(tile, tile - long_tiles) * transform.outputs).digits(pitch)
    grid = is_long.select(grid, grid + long_grids)
    if not can_join(transform, dilation):
        return AxisCursor(grid + place * dilation, dilation)
    runs_on = (pitch % transform.outputs > 0) & (grid + 1 < is_long.select(long_grids, k.index(dilation)))
    return AxisCursor(grid + place * dilation, dilation, pitch, runs_on.select(pitch - place, k.index(_NEVER)))

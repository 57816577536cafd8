"""Statistics of a whole array, taken a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Grid
from voxelith.volumes.arrays.pieces import Sliceable, block_of, pieces, read_piece

_DIGIT_BITS = 16
_WIDE_COPIES = 3  # of a piece, in 64 bits


@dataclass(frozen=True)
class Range:
    """The least and the greatest of an array's finite values."""

    low: float = math.inf
    high: float = -math.inf
    not_finite: int = 0
    is_sampled: bool = False


def statistics_bytes(array: Sliceable) -> int:
    """Return the most that any of these takes beside the piece that it has read."""
    return _WIDE_COPIES * 8 * math.prod(block_of(array))


def value_range(array: Sliceable, most_pieces: float = math.inf) -> Range:
    grid, low, high, not_finite = Grid.regular(array.shape, block_of(array)), math.inf, -math.inf, 0
    is_sampled = len(grid) > most_pieces
    chosen = np.random.default_rng(0).choice(len(grid), int(most_pieces)) if is_sampled else range(len(grid))
    for number in chosen:
        piece = read_piece(array, grid.box(tuple(map(int, np.unravel_index(number, grid.counts)))))
        if not all(map(math.isfinite, ends := (float(piece.min()), float(piece.max())))):
            finite = piece[np.isfinite(piece)].astype(float)
            ends, not_finite = (
                (finite.min(initial=low), finite.max(initial=high)),
                not_finite + piece.size - finite.size,
            )
        low, high = min(low, float(ends[0])), max(high, float(ends[1]))
    return Range(low, high, not_finite, is_sampled)


def mean_and_deviation(array: Sliceable, known: Range) -> tuple[float, float]:
    """Return an array's mean and standard deviation.

    Each piece's squares are about its own mean, so nothing cancels, and in units of the range, so none overflows.
    """
    parts, width = [], known.high - known.low
    for _, piece in pieces(array):
        values = (piece.astype(float) - known.low) / width
        parts.append((values.size, values.mean(), values.var()))
    counts, means, variances = np.transpose(parts)
    mean = np.average(means, weights=counts)
    return known.low + width * mean, width * math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))


def percentiles(array: Sliceable, percents: Sequence[float]) -> list[float]:
    """Exactly, and interpolated as NumPy's are. The values must be finite."""
    places = [percent / 100 * (math.prod(array.shape) - 1) for percent in percents]
    ranked = _ranked(array, {end(place) for place in places for end in (math.floor, math.ceil)})
    ends = ((ranked[math.floor(place)], ranked[math.ceil(place)], place % 1) for place in places)
    return [below + (above - below) * share for below, above, share in ends]


def _ranked(array: Sliceable, ranks: set[int]) -> dict[int, float]:
    """Return the values at these places in sorted order.

    Each pass counts the next digit of the values that have a wanted prefix.
    """
    bits = 8 * array.dtype.itemsize
    width, found = min(bits, _DIGIT_BITS), {rank: (0, rank) for rank in ranks}  # a prefix, and the rank among its own
    for shift in range(bits - width, -1, -width):
        counts = {prefix: np.zeros(1 << width, np.int64) for prefix, _ in found.values()}
        for _, piece in pieces(array):
            keys = _keys(piece.ravel("K")) >> shift
            for prefix, count in counts.items():
                own = keys if shift + width == bits else keys[keys >> width == prefix]
                count += np.bincount((own & (1 << width) - 1).astype(np.intp), minlength=len(count))
        for rank, (prefix, within) in found.items():
            digit = int(np.searchsorted(np.cumsum(counts[prefix]), within, "right"))
            found[rank] = (prefix << width | digit, within - int(counts[prefix][:digit].sum()))
    return {rank: _value(key, array.dtype) for rank, (key, _) in found.items()}


def _keys(values: Array) -> Array:
    """Unsigned numbers in the same order."""
    bits = values.astype(values.dtype.newbyteorder("="), copy=False).view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    if values.dtype.kind in "bu":
        return bits
    return bits ^ sign if values.dtype.kind == "i" else np.where(bits & sign, ~bits, bits ^ sign)


def _value(key: int, dtype: np.dtype) -> float:
    sign = 1 << 8 * dtype.itemsize - 1
    bits = key if dtype.kind in "bu" else key ^ (sign if dtype.kind == "i" or key & sign else 2 * sign - 1)
    return float(np.array(bits, f"u{dtype.itemsize}").view(dtype.newbyteorder("=")))

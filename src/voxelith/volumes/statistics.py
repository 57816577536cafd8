"""Statistics of a whole array, taken a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from voxelith.backends.cpu.kernels.volumes.intensities import Summaries, summarise
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Grid, Index
from voxelith.volumes.arrays.pieces import Sliceable, block_of, pieces, read_piece

_DIGIT_BITS = 16
_NARROWEST = 2.0**-300  # A range whose width has a square that float64 holds with room to spare.
_WIDE_COPIES = 3  # of a piece, in 64 bits


@dataclass(frozen=True)
class Range:
    """The least and the greatest of an array's finite values. Its mean and deviation need all values to be finite."""

    low: float = math.inf
    high: float = -math.inf
    not_finite: int = 0
    is_sampled: bool = False
    mean: float = field(default=math.nan, compare=False, repr=False)
    deviation: float = field(default=math.nan, compare=False, repr=False)


def statistics_bytes(array: Sliceable) -> int:
    """Return the most that any of these takes beside the piece that it has read."""
    return _WIDE_COPIES * 8 * math.prod(block_of(array))


def value_range(array: Sliceable, most_pieces: float = math.inf, threads: int = 1) -> Range:
    """Return the range of an array. It comes from a sample if the array has more than so many pieces."""
    found = _summary(array, threads, most_pieces)
    if found.not_finite or not (width := found.high - found.low) or _NARROWEST < width < 1 / _NARROWEST:
        return found
    # The squares have left the range of float64, so they are taken again in other units.
    factor = _NARROWEST**2 if width > 1 else _NARROWEST**-2
    again = _summary(array, threads, most_pieces, found.low, factor) if math.isfinite(width) else found
    return replace(found, mean=found.low + again.mean / factor, deviation=again.deviation / factor)


def _summary(array: Sliceable, threads: int, most_pieces: float, zero: float = 0, factor: float = 1) -> Range:
    """Return the range, with the mean and deviation of (x − zero) × factor."""
    grid = Grid.regular(array.shape, block_of(array))
    chosen: Iterable[Index] = grid
    if is_sampled := len(grid) > most_pieces:
        numbers = np.random.default_rng(0).choice(len(grid), int(most_pieces))
        chosen = (tuple(map(int, np.unravel_index(number, grid.counts))) for number in numbers)
    total = None
    for index in chosen:
        parts = summarise(read_piece(array, grid.box(index)), threads, zero, factor)
        total = _merged(parts if total is None else Summaries(*map(np.append, parts, total)))
    assert total is not None
    _, low, high, not_finite, mean, variance = map(float, total)
    return Range(low, high, int(not_finite), is_sampled, mean, math.sqrt(max(variance, 0)))


def _merged(parts: Summaries) -> tuple[Any, ...]:
    """Return the figures of all runs as one. The variance is the mean of theirs, plus the variance of their means."""
    shares = parts.counts / (count := parts.counts.sum())
    with np.errstate(all="ignore"):
        mean = parts.means[0] + (shares * (parts.means - parts.means[0])).sum()
        variance = (shares * (parts.variances + (parts.means - mean) ** 2)).sum()
    return count, parts.lows.min(), parts.highs.max(), parts.not_finite.sum(), mean, variance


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

"""Plans the window kernel's last axis: how many outputs a task takes, and the table by which it finds their inputs."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from voxelith.backends.common.interpolation import lighter_first
from voxelith.backends.cpu.kernels.resample.kernel import Columns, Fetch
from voxelith.backends.cpu.kernels.resample.taps import SlidingTaps, as_windows, taps_of
from voxelith.backends.cpu.targets import Target
from voxelith.ops.axis_maps import AxisMap, Entries, Sliding
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import INT32, INT64, Array, DType
from voxelith.shapes.rounding import ceil_div, even_share, round_up

_MOST_UNROLLED = 5
_ROW_ELEMENTS = 1 << 12  # the length of a scratch row, where the windows allow
_LONGEST_ROW = 1 << 18
_MOST_TABLE_ENTRIES = 1 << 21  # Beyond this, another arrangement of the axes is used, if there is one.


@dataclass(frozen=True)
class ColumnPlan:
    columns: Columns
    block: int
    row: int  # the elements that a task's inputs span
    divisor: int
    arguments: dict[str, Any]


def plan_columns(along: AxisMap, channels: int, dtype: DType, target: Target, lanes: int) -> ColumnPlan | None:
    """Return the plan for the map along the last axis, or None if a scratch row or a table would be too long."""
    step = along.stride if isinstance(along, Sliding) else ceil_div(along.inputs, along.outputs)
    block = even_share(along.outputs, max(_ROW_ELEMENTS // max(step * channels, 1), 1 + 3 * (step == 1)))
    if lanes < block < along.outputs:
        block = round_up(block, lanes // math.gcd(lanes, channels))
    if isinstance(along, Sliding):
        return _plan_windows(along, block, channels, dtype, target, lanes)
    windows = as_windows(along)
    entries = windows.outputs * windows.kernel if windows else 2 * max(along.inputs, along.outputs)
    if (windows or channels > 1) and entries * channels > _MOST_TABLE_ENTRIES:
        return None
    targets, sources, weights = lighter_first(along.entries(), dtype) if along.interpolates else along.entries()
    low, high = _ranges(targets // block, sources, ceil_div(along.outputs, block))
    if (row := int((high - low).max()) * channels) > _LONGEST_ROW:
        return None
    relative = Entries(targets, sources - low[targets // block], weights)
    fetch, tables = _tabulate(relative, len(low), block, channels, dtype, target, lanes)
    tables |= {"reach": Tensor.of(np.stack([low, high], 1), INT64), "block vectors": ceil_div(block * channels, lanes)}
    return ColumnPlan(Columns(fetch, channels, None, weights is not None), block, row, 1, tables)


def _plan_windows(
    along: Sliding, block: int, channels: int, dtype: DType, target: Target, lanes: int
) -> ColumnPlan | None:
    reach = (block - 1) * along.stride + along.span
    windows, arguments, divisor = taps_of("columns", along, dtype)
    assert isinstance(windows, SlidingTaps)
    slides = channels == 1 or along.stride == 1
    if reach * channels > _LONGEST_ROW or (not slides and block * channels * along.kernel > _MOST_TABLE_ENTRIES):
        return None
    fetch: Fetch = "slide"
    tables: dict[str, Any] = {}
    if not slides:  # With the padding in the scratch row, every task's windows are like the first's.
        padded = replace(along, inputs=reach, outputs=block, before=0, counted=None)
        fetch, tables = _tabulate(padded.entries(), 1, block, channels, dtype, target, lanes)
    tables |= {**arguments, "span": along.span, "block vectors": 0}
    return ColumnPlan(
        Columns(fetch, channels, windows, unrolled=along.kernel if slides and along.kernel <= _MOST_UNROLLED else 0),
        block,
        reach * channels,
        divisor,
        tables,
    )


class _Table(NamedTuple):
    vectors: Array  # the output vector of each entry
    bases: Array
    entries: Array  # the entry of each term


def _tabulate(
    terms: Entries, blocks: int, block: int, channels: int, dtype: DType, target: Target, lanes: int
) -> tuple[Fetch, dict[str, Any]]:
    """Return the cheapest kind of fetch for these terms, and its tables.

    An entry of the table serves those lanes of an output vector whose n-th terms one fetch can bring.
    """
    ranks = (np.arange(len(terms.targets)) - np.searchsorted(terms.targets, terms.targets)).repeat(channels)
    number, column = np.divmod(terms.targets, block)
    targets, sources = (np.add.outer(at * channels, np.arange(channels)).ravel() for at in (column, terms.sources))
    per_block, most = ceil_div(block * channels, lanes), int(ranks.max(initial=0)) + 1
    vectors, lane = number.repeat(channels) * per_block + targets // lanes, targets % lanes
    taps, groups = np.unique(vectors * most + ranks, return_inverse=True)
    least = _ranges(groups, sources, len(taps))[0][groups]

    def table(bases: Array) -> _Table:
        keys = groups * (_LONGEST_ROW + 2 * lanes) + bases + lanes
        _, firsts, entries = np.unique(keys, return_index=True, return_inverse=True)
        return _Table(vectors[firsts], bases[firsts], entries)

    options: dict[Fetch, tuple[_Table, float]] = {
        "shift": (table(sources - lane), 1),
        "permute": (table(sources - (sources - least) % lanes), 1.2 if target.permutes else lanes),
        "gather": (table(least), lanes / 2),
    }
    fetch = min(options, key=lambda name: len(options[name][0].bases) * options[name][1])
    chosen = options[fetch][0]
    offsets, factors = np.full((len(chosen.bases), lanes), -1), np.zeros((len(chosen.bases), lanes))
    offsets[chosen.entries, lane] = sources - chosen.bases[chosen.entries]
    factors[chosen.entries, lane] = 1 if terms.weights is None else terms.weights.repeat(channels)
    return fetch, {
        "starts": Tensor.of(np.searchsorted(chosen.vectors, np.arange(blocks * per_block + 1)), INT64),
        "bases": Tensor.of(chosen.bases, INT64),
        "offsets": Tensor.of(offsets, INT32),
        "factors": Tensor.of(factors, dtype),
    }


def _ranges(groups: Array, values: Array, count: int) -> tuple[Array, Array]:
    """Return the least value of each group, and one more than the greatest. Both are 0 for an empty group."""
    low, high = np.full(count, np.iinfo(INT64).max), np.zeros(count, INT64)
    np.minimum.at(low, groups, values)
    np.maximum.at(high, groups, values + 1)
    return np.minimum(low, high), high

"""Keeps linear interpolation exact on a constant input.

The rounding of a weighted sum depends on its weights, which differ from one output to the next. In a blank volume that
noise would be all that varies, and the norms of a network would magnify it into a signal.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_

import numpy as np

from voxelith.backends.common.expressions import X
from voxelith.backends.common.reducers import Reducer
from voxelith.ops.axis_maps import AxisMap, Entries
from voxelith.shapes.dtypes import DType


def is_interpolation(reducer: Reducer, maps: Iterable[AxisMap | None]) -> bool:
    return reducer == Reducer("sum", reducer.dtype) and all(along.interpolates for along in maps if along)


def exact_on_constants(total: X, terms: Sequence[X]) -> X:
    """Return the terms' common value where they all agree, and elsewhere `total`, their weighted mean."""
    first, *others = terms
    return first.where(reduce(and_, map(first.equals, others)), total) if others else total


def lighter_first(entries: Entries, dtype: DType) -> Entries:
    """Order and round an interpolation's weights so that two FMAs return a constant c exactly, with no comparison.

    The heavier weight w is rounded to the dtype, which then holds 1 - w exactly. The product (1 - w) c is at most
    c / 2, so it is off by at most a quarter of c's last place, and adding the unrounded w c to it gives c.
    """
    if entries.weights is None:
        return entries
    order = np.lexsort((entries.weights, entries.targets))
    targets, weights = entries.targets[order], entries.weights[order].astype(dtype)
    lighter = np.flatnonzero(targets[:-1] == targets[1:])
    # A weight that would become 0 stays as it is, since 0 times an infinite input is NaN.
    weights[lighter] = np.where(weights[lighter + 1] < 1, 1 - weights[lighter + 1], weights[lighter])
    return Entries(targets, entries.sources[order], weights)

"""Pooling, resizing and their adjoints. Each output gathers its own terms, so nothing is scattered."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from voxelith.backends.common.interpolation import exact_on_constants, is_interpolation
from voxelith.backends.common.reducers import Reducer, as_reduction, choose, window_reducer
from voxelith.backends.cuda.boxes import Boxes, Place
from voxelith.backends.cuda.kernel import KernelBuilder, Variables
from voxelith.backends.cuda.layouts import padded_axis
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.reductions import add_reduction
from voxelith.backends.cuda.tiles import GpuTile, Index, Mask, every
from voxelith.ops.axis_maps import AxisMap, Sliding
from voxelith.ops.columns import OverlapAdd
from voxelith.ops.resample import MaxResample, Resample, Unpool, by_axis, transposed
from voxelith.plan.tensor import Tensor, positions
from voxelith.shapes.dtypes import arithmetic

_BOX_ELEMENTS = 512
_MOST_UNROLLED = 9
_MOST_TERMS_AT_ONCE = 64  # More are reduced one axis at a time.


class _Term(NamedTuple):
    sources: Mapping[int, Index]  # by axis of x
    exists: Mask | None
    weights: Sequence[GpuTile] = ()


_Terms = Callable[[Place, bool], Iterator[_Term]]  # yields the terms along one axis, unrolled or not


def add_resample(
    builder: PlanBuilder, op: Resample | MaxResample, x: Tensor, y: Tensor | None, found: Tensor | None = None
) -> None:
    reducer, result = window_reducer(op, x, locates=found is not None), y or found
    if whole := as_reduction(reducer, op.maps):
        return add_reduction(builder, whole.reducer, x, whole.axes, y, found, whole.divisor)
    assert result
    maps, as_term = by_axis(op.maps), reducer.as_term
    while not found and len(maps) > 1 and math.prod(m.most_terms for m in maps.values()) > _MOST_TERMS_AT_ONCE:
        along = maps.pop(axis := min(maps, key=lambda a: maps[a].outputs / max(maps[a].inputs, 1)))
        between = Tensor.dense([*x.shape[:axis], along.outputs, *x.shape[axis + 1 :]], reducer.dtype, x.order)
        _add_reduction(builder, op.name, replace(reducer, power=None), as_term, x, [between], {axis: along})
        x, as_term = between, replace(reducer, power=None).as_term
    _add_reduction(builder, op.name, reducer, as_term, x, [y, found], maps)


def _add_reduction(
    builder: PlanBuilder,
    name: str,
    reducer: Reducer,
    as_term: Callable[[GpuTile], GpuTile],
    x: Tensor,
    results: Sequence[Tensor | None],
    maps: Mapping[int, AxisMap],
) -> None:
    def term(at: Place, source: Place, exists: Mask | None) -> list[GpuTile]:
        value = as_term(at.k.load(x, source.offset(x), exists))
        return [value, at.k.index(source.offset(numbers)).to(reducer.positions)] if reducer.positions else [value]

    numbers = positions(x.shape, maps)
    interpolates = is_interpolation(reducer, maps.values()) and 2 ** len(maps) <= _MOST_UNROLLED
    _add_gather(builder, name, reducer, x, results, _along_maps(reducer, maps), term, _reaches(maps), interpolates)


def add_unpool(builder: PlanBuilder, op: Unpool, values: Tensor, found: Tensor, y: Tensor) -> None:
    def term(at: Place, source: Place, exists: Mask | None) -> list[GpuTile]:
        winner = at.k.load(found, source.offset(found), exists).to(at.k.index_dtype)
        return [at.k.load(values, source.offset(values), exists).where(winner.equals(at.offset(numbers)), 0)]

    maps, reducer = by_axis(transposed(op.maps)), Reducer("sum", arithmetic(y.dtype))
    numbers = positions(y.shape, maps)
    _add_gather(builder, op.name, reducer, values, [y], _along_maps(reducer, maps), term, [found.nbytes // 8])


def add_overlapping(builder: PlanBuilder, op: OverlapAdd, x: Tensor, y: Tensor) -> None:
    """Add an overlap-add. Cell i has a term from each tap t for which (i - t × dilation) / stride numbers a window."""
    rank, reducer = len(op.size), Reducer("sum", arithmetic(y.dtype))

    def along(index: int) -> tuple[int, _Terms]:
        axis, taps = op.patches.window.axis(index), op.patches.kernel[index]

        def terms(at: Place, unrolls: bool) -> Iterator[_Term]:
            for tap in at.k.each(taps, unrolls):
                distance = at.k.index(at.indices[2 + index]) - at.k.number(axis.dilation) * tap
                window, rest = map(at.k.index, at.k.divmod(distance.at_least(0), axis.stride))
                exists = (distance >= 0) & rest.equals(0) & (window < at.k.number(x.shape[2 + rank + index]))
                yield _Term({2 + index: tap, 2 + rank + index: window}, exists)

        return taps, terms

    def term(at: Place, source: Place, exists: Mask | None) -> list[GpuTile]:
        return [reducer.as_term(at.k.load(x, source.offset(x), exists))]

    reaches = [n for axis in map(op.patches.window.axis, range(rank)) for n in (axis.stride, axis.dilation)]
    _add_gather(builder, op.name, reducer, x, [y], [along(index) for index in range(rank)], term, reaches)


def _reaches(maps: Mapping[int, AxisMap]) -> list[int]:
    windows = (m for m in maps.values() if isinstance(m, Sliding))
    return [m.outputs * m.most_terms for m in maps.values()] + [
        m.outputs * m.stride + m.span + m.before for m in windows
    ]


def _along_maps(reducer: Reducer, maps: Mapping[int, AxisMap]) -> list[tuple[int, _Terms]]:
    def is_regular(along: Sliding) -> bool:
        return along.counts_alike and along.kernel <= along.inputs

    return [
        (
            m.most_terms,
            _sliding(reducer, axis, m) if isinstance(m, Sliding) and is_regular(m) else _listed(reducer, axis, m),
        )
        for axis, m in maps.items()
    ]


def _sliding(reducer: Reducer, axis: int, along: Sliding) -> _Terms:
    def terms(at: Place, unrolls: bool) -> Iterator[_Term]:
        k = at.k
        stride, before, dilation, size = k.once(
            (axis, along), lambda: [k.number(n) for n in (along.stride, along.before, along.dilation, along.inputs)]
        )
        weights = k.once((axis, "weight"), lambda: [k.scalar(1 / along.kernel, reducer.dtype)] if along.counted else [])
        for tap in k.each(along.kernel, unrolls):
            source = stride * at.indices[axis] - before + dilation * tap
            yield _Term({axis: source}, source.is_index_into(size), weights)

    return terms


def _listed(reducer: Reducer, axis: int, along: AxisMap) -> _Terms:
    """Return terms that come from tables: where each output's entries start, and each entry's source and weight."""
    entries = along.entries()
    dtype = np.dtype(np.int32 if max(len(entries.targets), along.inputs) < 2**31 else np.int64)
    starts = Tensor.of(np.searchsorted(entries.targets, np.arange(along.outputs + 1)), dtype)
    sources = Tensor.of([*entries.sources, 0] if len(entries.sources) < 2 else entries.sources, dtype)
    weights = [] if entries.weights is None or not entries.weights.size else [Tensor.of(entries.weights, reducer.dtype)]

    def terms(at: Place, unrolls: bool) -> Iterator[_Term]:
        k, output = at.k, at.indices[axis]
        first, stop = k.once(
            starts.place,
            lambda: [k.load(starts, output + n, at.inside(None, [axis])).to(k.index_dtype) for n in (0, 1)],
        )
        for number in k.each(max(along.most_terms, 1), unrolls):
            exists = (entry := first + number) < stop
            source = k.load(sources, entry, exists).to(k.index_dtype)
            yield _Term({axis: source}, exists, [k.load(table, entry, exists) for table in weights])

    return terms


def _add_gather(
    builder: PlanBuilder,
    name: str,
    reducer: Reducer,
    x: Tensor,
    results: Sequence[Tensor | None],
    axes: Sequence[tuple[int, _Terms]],
    term: Callable[[Place, Place, Mask | None], Sequence[GpuTile]],
    reaches: Sequence[int],
    interpolates: bool = False,
) -> None:
    """Add a launch in which each output reduces its own terms.

    `axes` has, for each axis, the most terms and their generator. `term` loads one term, given the output's place, the
    source's place and its mask.
    """
    written = [y for y in results if y]
    k, boxes = KernelBuilder(name, [x, *written], reaches), Boxes.over(written[0], _BOX_ELEMENTS)
    at, totals = boxes.own(k), Variables(reducer.start(k), boxes.tile)
    inside = at.inside(written[0] if padded_axis(x) == padded_axis(written[0]) else None)
    interpolated: list[GpuTile] = []  # An interpolation's terms are unrolled, and the first always exists.

    def nest(depth: int, outer: _Term) -> None:
        if depth < len(axes):
            for inner in axes[depth][1](at, math.prod(max(n, 1) for n, _ in axes[depth:]) <= _MOST_UNROLLED):
                exists = every(outer.exists, inner.exists)
                nest(depth + 1, _Term({**outer.sources, **inner.sources}, exists, [*outer.weights, *inner.weights]))
            return
        old, new = totals.values, term(at, at.moved(outer.sources), every(outer.exists, inside))
        weight = reduce(mul, outer.weights) if outer.weights else None
        totals.values = choose(outer.exists, reducer.combine(old, new, weight), old)
        if interpolates:
            interpolated.append(new[0].where(outer.exists, interpolated[0]) if interpolated else new[0])

    nest(0, _Term({}, None))
    if interpolates:
        totals.values = [exact_on_constants(totals.values[0], interpolated)]
    for y, value in zip(results, reducer.finish(totals.values), strict=False):
        if y:
            at.store(y, value)
    builder.add(k, boxes.count(), boxes.warps())

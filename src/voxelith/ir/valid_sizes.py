"""Finds which input sizes a graph accepts.

Every unknown size gets a name, and what the solver cannot decide is then a list of conditions on those names. An op may
also branch on a size: a slice is clamped, and a size of 1 broadcasts. Then the solver follows a sample value of one
name, and notes for which other values it would have branched alike, until every size has been covered.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxelith.errors import ShapeError
from voxelith.ir.graph import Graph
from voxelith.ir.inference import Types, solve
from voxelith.ir.node import Value
from voxelith.shapes import Dim, SizeCondition, SizeSet, Solver, TensorType
from voxelith.shapes.dims import Symbol
from voxelith.shapes.size_sets import horizon, satisfying

SPATIAL_LABELS = ("depth", "height", "width")

_LARGE = 1 << 20  # a size that is clear of all special cases
_MOST_SIZES, _MOST_PATHS = 1 << 18, 100


@dataclass(frozen=True)
class AxisSizes:
    """The valid sizes of one axis of an input.

    `size` is an expression in named sizes, which shows which axes are tied together. `sizes` is None if the axis
    follows from others.
    """

    label: str
    size: Dim
    sizes: SizeSet | None

    @property
    def is_spatial(self) -> bool:
        return self.label in SPATIAL_LABELS


@dataclass(frozen=True)
class ValidSizes:
    """The valid sizes of each axis of each input.

    A size outside its set never runs. If `exact`, every combination of sizes from the sets does.
    """

    axes: dict[Value, tuple[AxisSizes, ...] | None]  # None for an unknown rank
    exact: bool


def valid_sizes(graph: Graph, types: Types, given: Mapping[Value, TensorType] = {}) -> ValidSizes:
    """Return the valid sizes if the inputs have these `types`, not their own. `given` fixes sizes of other values."""
    ranked = solve(graph, given, Solver(), types)
    named = {x: _named(graph.names[x], types[x], ranked[x]) for x in graph.inputs}
    found = solve(graph, given, base := Solver(), named)
    types = {x: found[x] for x in graph.inputs}
    sizes = [size for known in types.values() for size in known.shape or () if isinstance(size, Dim)]
    results = {symbol: _search(graph, types, given, base, symbol) for size in sizes for symbol in size.symbols()}
    sets = {Dim.symbol(symbol): accepted for symbol, (accepted, _) in results.items()}

    def describe(label: str, size: Dim) -> AxisSizes:
        return AxisSizes(label, size, sets.get(size) if size.terms else SizeSet.only(size.constant))

    labels = label_axes(graph, types)
    axes = {
        x: None if known.shape is None else tuple(map(describe, labels[x], (Dim.of(n or 0) for n in known.shape)))
        for x, known in types.items()
    }
    samples = {symbol: accepted.below(2 * _LARGE) or 1 for symbol, (accepted, _) in results.items()}
    is_covered = all(whole for _, whole in results.values())
    return ValidSizes(axes, is_covered and _are_independent(graph, types, given, samples))


def label_axes(graph: Graph, types: Types) -> dict[Value, list[str]]:
    """Return a label, such as "depth", for each axis of each input. The first spatial op to meet an axis decides."""
    blank = {x: _named(graph.names[x], TensorType(), types[x]) for x in graph.inputs}
    sizes: Any = {x: known.shape or () for x, known in blank.items()}
    labels: dict[Dim, str] = {}
    samples: dict[Symbol, int] = {}
    for _ in range(2):  # An axis that is cropped before any spatial op reaches one only with a sample size.
        solver = Solver(samples)
        with suppress(ShapeError):
            solve(graph, {}, solver, blank)
        for size in (size for shape in sizes.values() for size in shape if size not in labels):
            symbols = (*size.symbols(), *solver.resolve(size).symbols())
            if found := [solver.labels[symbol] for symbol in symbols if symbol in solver.labels]:
                labels[size] = found[0]
        unlabelled = (size for shape in sizes.values() for size in shape if size not in labels)
        if not (samples := {symbol: _LARGE for size in unlabelled for symbol in solver.resolve(size).symbols()}):
            break
    return {x: _completed([labels.get(size) for size in shape]) for x, shape in sizes.items()}


def _completed(labels: list[str | None]) -> list[str]:
    if sum(label in SPATIAL_LABELS for label in labels) == len(labels) - 2 > 0:
        return [label or ("channels" if axis else "batch") for axis, label in enumerate(labels)]
    return [label or f"axis {axis}" for axis, label in enumerate(labels)]


def _named(name: str, own: TensorType, ranked: TensorType) -> TensorType:
    """Return a type with the rank of `ranked`, and a name for each size that `own` leaves unknown."""
    if ranked.shape is None:
        return ranked
    sizes = enumerate(own.shape or [None] * len(ranked.shape))
    return TensorType(tuple(Dim.symbol(f"{name}[{axis}]") if n is None else n for axis, n in sizes), ranked.dtype)


def _search(graph: Graph, types: Types, given: Types, base: Solver, symbol: Symbol) -> tuple[SizeSet, bool]:
    """Return the values of `symbol` that nothing rules out, and whether the search covered all values."""

    def on_symbol(solver: Solver) -> list[SizeCondition]:
        return [condition for condition in solver.conditions if condition.surplus.symbols() == {symbol}]

    required, accepted = on_symbol(base), SizeSet()
    paths: list[
        tuple[list[SizeCondition], list[SizeCondition]]
    ] = []  # what each branch assumed, and what it then needs
    while len(paths) < _MOST_PATHS:
        start, period = horizon([*required, *(c for path in paths for side in path for c in side)])
        if (count := start + 2 * period) > _MOST_SIZES:
            break
        members = satisfying(required, count)
        uncovered = members.copy()
        for assumed, needed in paths:
            follows = satisfying(assumed, count)
            members &= ~follows | satisfying(needed, count)
            uncovered &= ~follows
        accepted = SizeSet.of(members, period)
        if base.is_complete or not uncovered.any():
            return accepted, True
        solver = Solver({symbol: int(np.argmax(uncovered)) if paths else accepted.below(_LARGE) or 1})
        needed = [SizeCondition(Dim(-1))]
        with suppress(ShapeError):
            solve(graph, given, solver, types)
            needed = on_symbol(solver)
        paths.append((list(dict.fromkeys(solver.assumptions)), needed))
    return accepted, False


def _are_independent(graph: Graph, types: Types, given: Types, samples: dict[Symbol, int]) -> bool:
    try:
        solve(graph, given, solver := Solver(samples), types)
    except ShapeError:
        return False
    symbols = (condition.surplus.symbols() for condition in (*solver.conditions, *solver.assumptions))
    return solver.is_complete and all(len(some) == 1 and some <= samples.keys() for some in symbols)

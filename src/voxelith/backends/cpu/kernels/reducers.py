"""Reductions over the lanes of vectors, and in registers."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import starmap
from operator import and_
from typing import TypeAlias

from voxelith.backends.common.reducers import Reducer, choose
from voxelith.backends.cpu.builder import Builder, Condition, Variable, Vector

State: TypeAlias = Sequence[Vector]


def reduce_terms(reducer: Reducer, terms: Sequence[State], weights: Sequence[Vector] = ()) -> State:
    """Reduce several terms at once, which takes fewer instructions than reducing them one by one."""
    if weights:
        first: State = [terms[0][0] * weights[0]]
        return reduce(
            lambda total, pair: reducer.combine(total, *pair), zip(terms[1:], weights[1:], strict=True), first
        )
    values = [term[0] for term in terms]
    if reducer.kind != "max" or reducer.positions or not values[0].is_float or len(terms) == 1:
        return reduce(reducer.combine, terms)
    pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
    return [reduce(Vector.at_least, values).where(reduce(and_, starmap(Vector.is_ordered_with, pairs)), math.nan)]


def across_lanes(reducer: Reducer, state: State) -> State:
    """Return the reduction of all lanes, in every lane."""
    for partners in _butterflies(state[0].k.lanes):
        state = reducer.combine(state, [x.shuffle(x, partners) for x in state])
    return state


def over_lanes(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    """Do as `across_lanes`, for a plain function of two vectors."""
    return reduce(lambda total, partners: combine(total, total.shuffle(total, partners)), _butterflies(x.k.lanes), x)


def _butterflies(lanes: int) -> list[list[int]]:
    """Return each lane's partner, in each round of a reduction."""
    return [[lane ^ (lanes >> bit + 1) for lane in range(lanes)] for bit in range(lanes.bit_length() - 1)]


class Totals:
    """A reduction in progress, in registers."""

    def __init__(self, k: Builder, reducer: Reducer) -> None:
        self._reducer, self._variables = reducer, list(map(Variable, reducer.start(k)))

    @property
    def state(self) -> State:
        return [variable.value for variable in self._variables]

    def add(self, terms: State, weight: Vector | None = None, mask: Condition | None = None) -> None:
        new = choose(mask, self._reducer.combine(self.state, terms, weight), self.state)
        for variable, value in zip(self._variables, new, strict=True):
            variable.value = value

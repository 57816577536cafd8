"""Reductions and softmax, as sweeps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from voxelith.backends.common.chains import Formula, formula_of
from voxelith.backends.common.functions import exp_of_negative
from voxelith.backends.common.reducers import SUM, Reducer
from voxelith.backends.common.softmax import largest_term, log_of_total, other_term, total_reducer
from voxelith.backends.cpu.builder import Vector
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.kernels.reducers import State
from voxelith.backends.cpu.kernels.sweep import POSITION, Cell, Lines, Place, Sweep
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.ops.classes import Softmax
from voxelith.ops.fused import Sums
from voxelith.plan.tensor import Tensor, positions
from voxelith.shapes.dtypes import DType, arithmetic


def add_reduction(
    builder: PlanBuilder,
    reducer: Reducer,
    x: Tensor,
    axes: Collection[int],
    y: Tensor | None,
    found: Tensor | None = None,
    divisor: int = 1,
    terms: tuple[Formula, Mapping[str, Tensor]] | None = None,
) -> None:
    """Add a reduction, whose result goes to `y` and whose position goes to `found`, where those are given.

    Both have x's axes, the reduced ones at size 1. With `terms`, it reduces the results of a formula on these operands,
    of which x is one.
    """
    formula, operands = terms or (None, {})
    results = {name: tensor for name, tensor in (("y", y), ("found", found)) if tensor}
    where = {POSITION: positions(x.shape, axes)} if reducer.positions else {}
    sweep = Sweep(builder, {"x": x, **operands} | where | results, axes, dtype=x.dtype, may_split=True)
    numbers = {"divisor": float(divisor)}
    last = _Reduce(reducer, divisor != 1, formula=formula, operands=tuple(operands))
    if sweep.is_split:
        shares = {"y": sweep.per_share(reducer.dtype)}
        if reducer.positions:
            shares["found"] = sweep.per_share(reducer.positions)
        finals = {name: sweep.tensors.pop(name) for name in results}
        sweep.add(reducer.kind, replace(last, divides=False, finishes=False), shares=shares)
        parts = dict(zip(("x", "x found"), shares.values(), strict=False))
        finals = {name: tensor.firsts(sweep.reduced) for name, tensor in finals.items()}
        sweep = Sweep(builder, parts | finals, sweep.reduced, dtype=reducer.dtype)
        last = replace(last, makes_terms=False, formula=None)
    sweep.add(reducer.kind, last, numbers)


@dataclass(frozen=True)
class _Reduce:
    reducer: Reducer
    divides: bool = False
    makes_terms: bool = True
    finishes: bool = True
    formula: Formula | None = None
    operands: tuple[str, ...] = ()

    def __call__(self, lines: Lines) -> None:
        def term(at: Place) -> State:
            value = (
                self.formula.evaluate({name: at.load(name) for name in self.operands}) if self.formula else at.load("x")
            )
            value = self.reducer.as_term(value) if self.makes_terms else value
            if not self.reducer.positions:
                return [value]
            return [value, at.load(POSITION if self.makes_terms else "x found").astype(self.reducer.positions)]

        cells = lines.reduce(self.reducer, term)
        for at in lines.once():
            state: State = [at[cell] for cell in cells]
            if self.divides:
                state = [state[0] / lines.k.number("divisor", self.reducer.dtype)]
            for name, value in zip(
                ("y", "found"), self.reducer.finish(state) if self.finishes else state, strict=False
            ):
                if name in lines:
                    at.store(name, value)


def add_sums(builder: PlanBuilder, op: Sums, lead: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Add sums that share one walk, in the order of `lead`, which is an input with the terms' shape."""
    operands, terms = {"x": lead}, []
    for number, (chain, sources) in enumerate(zip(op.chains, op.sources, strict=True)):
        formula, own = formula_of(chain, [inputs[i] for i in sources]) if chain else (None, {"x": inputs[sources[0]]})
        names = {name: "x" if x is lead else f"{name} of {number}" for name, x in own.items()}
        operands |= {names[name]: _for_each_sum(builder, x, results[0]) for name, x in own.items()}
        terms.append((formula, tuple(names.items())))
    totals = {f"sum {number}": y for number, y in enumerate(results)}
    sweep = Sweep(builder, operands | totals, op.axes, dtype=lead.dtype, may_split=True)
    if sweep.is_split:
        finals = {name: sweep.tensors.pop(name).firsts(sweep.reduced) for name in totals}
        shares = {name: sweep.per_share(SUM.dtype) for name in totals}
        sweep.add(op.name, _Sums(tuple(terms)), shares=shares)
        terms = [(None, (("x", f"shares of {name}"),)) for name in totals]
        parts = {f"shares of {name}": x for name, x in shares.items()}
        sweep = Sweep(builder, parts | finals, sweep.reduced, dtype=SUM.dtype)
    sweep.add(op.name, _Sums(tuple(terms)))


def _for_each_sum(builder: PlanBuilder, x: Tensor, sums: Tensor) -> Tensor:
    """Return an operand with a value for each sum, copying it if it has fewer, such as one for each group of channels.

    Such an operand would confine the vectors to one group.
    """
    if not 1 < x.size < sums.size or np.broadcast_shapes(x.shape, sums.shape) != sums.shape:
        return x
    add_copy(builder, x, table := Tensor.dense(sums.shape, x.dtype, sums.order))
    return table


@dataclass(frozen=True)
class _Sums:
    """Each sum has a formula or None, and for each of its operands, its name there and its name in the sweep."""

    terms: tuple[tuple[Formula | None, tuple[tuple[str, str], ...]], ...]

    def __call__(self, lines: Lines) -> None:
        def terms(at: Place) -> State:
            load = cache(at.load)
            operands = ((formula, {name: load(key) for name, key in names}) for formula, names in self.terms)
            return [SUM.as_term(formula.evaluate(own) if formula else own["x"]) for formula, own in operands]

        cells = lines.reduce(SUM, terms, count=len(self.terms))
        for at in lines.once():
            for number, cell in enumerate(cells):
                at.store(f"sum {number}", at[cell])


def add_softmax(builder: PlanBuilder, op: Softmax, x: Tensor, y: Tensor) -> None:
    dtype, axis = arithmetic(y.dtype), op.axis % len(x.shape)
    body = _Softmax(dtype, total_reducer(dtype, x.shape[axis]), op.log, dtype == y.dtype)
    Sweep(builder, {"x": x, "y": y}, [axis], dtype=dtype, is_deep=True).add(op.name, body)


@dataclass(frozen=True)
class _Softmax:
    dtype: DType
    total: Reducer
    log: bool
    y_is_exact: bool  # y has the arithmetic's dtype, so it can hold the exponentials until they are scaled.

    def __call__(self, lines: Lines) -> None:
        (largest,) = lines.reduce(Reducer("max", self.dtype), lambda at: [at.load("x").astype(self.dtype)])

        def below(at: Place) -> Vector:
            return at.load("x").astype(self.dtype) - at[largest]

        if self.log:
            return self._logarithms(lines, below)

        def term(at: Place) -> State:
            power = exp_of_negative(below(at))
            if self.y_is_exact:
                at.store("y", power)
            return [power.astype(self.total.dtype)]

        (total,) = lines.reduce(self.total, term)
        (scale,) = lines.remember(lambda at: [1 / at[total]])
        for at in lines.elements():
            power = at.load("y") if self.y_is_exact else exp_of_negative(below(at))
            at.store("y", power * at[scale].astype(self.dtype))

    def _logarithms(self, lines: Lines, below: Callable[[Place], Vector]) -> None:
        def summed(term: Callable[[Vector], Vector]) -> Cell:
            return lines.reduce(self.total, lambda at: [term(below(at)).astype(self.total.dtype)])[0]

        ones, others = summed(largest_term), summed(other_term)
        (shift,) = lines.remember(lambda at: [log_of_total(at[ones] - 1 + at[others])])
        for at in lines.elements():
            at.store("y", below(at) - at[shift].astype(self.dtype))

"""Normalisation, as one sweep that finds a line's statistics and then applies them, or three if lines are split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from voxelith.backends.common.norms import COEFFICIENTS, norm_dtype, normalized, statistics
from voxelith.backends.common.reducers import SUM
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.kernels.reducers import State
from voxelith.backends.cpu.kernels.reductions import add_reduction
from voxelith.backends.cpu.kernels.sweep import Cell, Lines, Place, Sweep
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.ops.activation import Activation
from voxelith.ops.norm import Normalize
from voxelith.ops.reduce import collapsed
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, DType

_SHORT_RUN = 128
_SUMS = ("sum", "sum of squares")


def add_normalize(
    builder: PlanBuilder,
    op: Normalize,
    activation: Activation | None,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor | None],
    dtype: DType,
) -> None:
    x = inputs[0]
    dtype = norm_dtype(x, dtype)
    named = zip(("weight", "bias", "y", "mean", "variance"), (*op.affine(inputs), *outputs), strict=True)
    tensors = {name: tensor for name, tensor in named if tensor}
    if not x.size:
        for statistic in filter(None, outputs[1:]):
            add_copy(builder, Tensor.of(0, FLOAT64), statistic)
        return
    count = math.prod(x.shape[axis] for axis in op.axes)
    inner = list(takewhile(op.axes.__contains__, (axis for axis in reversed(x.order) if x.shape[axis] > 1)))
    run = math.prod(x.shape[axis] for axis in inner)
    if 1 < run <= _SHORT_RUN and count >= run * _SHORT_RUN:
        return _add_by_parts(builder, op, _Apply(dtype, activation), tensors, x, inner)
    origin = x.firsts(op.axes)
    if x.dtype.itemsize == 8:  # The sums are no wider than the data, so the origin must be near the mean.
        origin = Tensor.dense(origin.shape, FLOAT64, x.order)
        add_reduction(builder, SUM, x, op.axes, origin, divisor=count)

    sweep = Sweep(builder, {"x": x, "origin": origin} | tensors, op.axes, dtype=dtype, may_split=True)
    numbers = {"eps": op.eps, "per element": 1 / count}
    if not sweep.is_split:
        return sweep.add(op.name, _Whole(dtype, activation), numbers)

    sums = {name: sweep.per_share(FLOAT64) for name in _SUMS}
    sweep.add("statistics", _ShareSums(dtype), shares=sums)
    lines = {
        name: t.firsts(sweep.reduced) for name, t in sweep.tensors.items() if name in ("origin", "mean", "variance")
    }
    coefficients = {name: Tensor.dense(lines["origin"].shape, dtype) for name in COEFFICIENTS}
    Sweep(builder, sums | lines | coefficients, sweep.reduced, dtype=FLOAT64).add("statistics", _Totals(dtype), numbers)
    _add_apply(builder, _Apply(dtype, activation), sweep.tensors, coefficients)


def _add_by_parts(
    builder: PlanBuilder, op: Normalize, apply: "_Apply", tensors: dict[str, Tensor], x: Tensor, inner: Sequence[int]
) -> None:
    """Add a norm whose lines interleave in short runs, as groups do when the channels are last.

    Each place in a run gets statistics of its own, which keeps the vectors full. Then those of a run are combined.
    """
    outer = tuple(axis for axis in op.axes if axis not in inner)
    shape = collapsed(x.shape, outer)
    means, variances = (Tensor.dense(shape, FLOAT64, x.order) for _ in range(2))
    add_normalize(builder, Normalize(outer), None, [x], [None, means, variances], apply.dtype)
    coefficients = {name: Tensor.dense(shape, apply.dtype, x.order) for name in COEFFICIENTS}
    operands = {"x": means, "spread": variances, "origin": means.firsts(inner)} | coefficients
    operands |= {name: tensors[name] for name in ("mean", "variance") if name in tensors}
    numbers = {"eps": op.eps, "per element": 1 / math.prod(shape[axis] for axis in inner)}
    Sweep(builder, operands, inner, dtype=FLOAT64).add("statistics", _Combine(apply.dtype), numbers)
    _add_apply(builder, apply, {"x": x} | tensors, coefficients)


def _add_apply(
    builder: PlanBuilder, apply: "_Apply", tensors: dict[str, Tensor], coefficients: dict[str, Tensor]
) -> None:
    if "y" in tensors:
        operands = {name: tensors[name] for name in ("y", "x", "weight", "bias") if name in tensors}
        Sweep(builder, operands | coefficients, dtype=apply.dtype).add(Normalize.name, apply)


@dataclass(frozen=True)
class _Stage:
    dtype: DType
    activation: Activation | None = None

    def sums(self, lines: Lines) -> list[Cell]:
        (origin,) = lines.remember(lambda at: [at.load("origin").astype(FLOAT64)])

        def terms(at: Place) -> State:
            distance = at.load("x").astype(FLOAT64) - at[origin]
            return [distance, distance.fma(distance, at.load("spread")) if "spread" in lines else distance * distance]

        return lines.reduce(SUM, terms, count=2)

    def coefficients(self, lines: Lines, sums: Sequence[Cell], at: Place) -> State:
        numbers = (lines.k.number(name, FLOAT64) for name in ("per element", "eps"))
        moments, found = statistics(at.load("origin"), [at[cell] for cell in sums], self.dtype, *numbers)
        for name, value in zip(("mean", "variance"), moments, strict=True):
            if name in lines:
                at.store(name, value)
        return found

    def apply(self, lines: Lines, at: Place, coefficients: State) -> None:
        operands = {name: at.load(name) for name in ("x", "weight", "bias") if name in lines}
        at.store("y", normalized(operands, coefficients, self.activation))


class _Whole(_Stage):
    def __call__(self, lines: Lines) -> None:
        sums = self.sums(lines)
        cells = lines.remember(lambda at: self.coefficients(lines, sums, at))
        for at in lines.elements() if "y" in lines else ():
            self.apply(lines, at, [at[cell] for cell in cells])


class _ShareSums(_Stage):
    def __call__(self, lines: Lines) -> None:
        sums = self.sums(lines)
        for at in lines.once():
            for name, cell in zip(_SUMS, sums, strict=True):
                at.store(name, at[cell])


class _Totals(_Stage):
    def __call__(self, lines: Lines) -> None:
        sums = lines.reduce(SUM, lambda at: [at.load(name) for name in _SUMS], count=2)
        for at in lines.once():
            for name, value in zip(COEFFICIENTS, self.coefficients(lines, sums, at), strict=True):
                at.store(name, value)


class _Combine(_Stage):
    def __call__(self, lines: Lines) -> None:
        sums = self.sums(lines)
        cells = lines.remember(lambda at: self.coefficients(lines, sums, at))
        for at in lines.elements():
            for name, cell in zip(COEFFICIENTS, cells, strict=True):
                at.store(name, at[cell])


class _Apply(_Stage):
    def __call__(self, lines: Lines) -> None:
        for at in lines.elements():
            self.apply(lines, at, [at.load(name) for name in COEFFICIENTS])

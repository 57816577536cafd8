"""Attention whose scores stay in the first-level cache.

A tile of queries meets the keys a block at a time. Its scores, with vectors along the keys, go through the chain and
the exponential, and at once multiply the block's values. Each query keeps the largest score m that it has seen, and two
sums that are relative to it:

    total = Σ exp(s - m)        output = Σ exp(s - m) v

When a later block raises m, both shrink by exp(old m - new m). The result is output / total.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from voxelith.backends.common.chains import Formula, formula_of
from voxelith.backends.common.functions import quick_exp_of_negative
from voxelith.backends.cpu.builder import Builder, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.blocks import cut, each_block
from voxelith.backends.cpu.kernels.conv.costs import step_cycles
from voxelith.backends.cpu.kernels.conv.layer import RegisterTile
from voxelith.backends.cpu.kernels.conv.product import Accumulators, channel_tiles
from voxelith.backends.cpu.kernels.copy import add_copy, contiguous
from voxelith.backends.cpu.kernels.reducers import over_lanes
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument, section
from voxelith.backends.cpu.targets import Target
from voxelith.ops.attention import FusedAttention
from voxelith.plan.tensor import Tensor, odd_lines
from voxelith.shapes.dtypes import FLOAT32, FLOAT64, INT64, DType
from voxelith.shapes.rounding import ceil_div, even_share, round_up

_QUERIES, _KEYS = 12, 384  # in a tile, and at most in a block. Register tiles of every width divide both.
_SHIFT = -_KEYS.bit_length()  # Weights are scaled by this power of 2, so that no sum of finite values overflows.
_TASK_SCORES = 1 << 16
_SOFTMAX_CYCLES = 12  # for each vector of scores
_SCORES = "x0"  # the scores' name in the formula

Matrix: TypeAlias = tuple[Pointer, Index]  # its first element, and the stride from row to row


class _Operand(NamedTuple):
    """One of the chain's other operands."""

    name: str
    dtype: DType
    varies: bool  # from key to key


def add_attention(builder: PlanBuilder, op: FusedAttention, inputs: Sequence[Tensor], y: Tensor) -> None:
    """Add the launches of a fused attention. y must be in C order."""
    q, k, v, *others = inputs
    (batch, queries, features), keys, outputs = q.shape, k.shape[1], v.shape[1]
    formula, operands = formula_of(op.chain, [Tensor.dense((), FLOAT32), *others]) if op.chain else (None, {})
    operands.pop(_SCORES, None)
    operands = {
        name: _along_keys(builder, x if x.shape else x.broadcast((batch, queries, keys)))
        for name, x in operands.items()
    }
    kinds = (_Operand(name, x.dtype, x.strides[-1] != 0) for name, x in operands.items())
    schedule = Attending(builder.target, FLOAT32, features, outputs, formula, tuple(kinds))

    tiles = even_share(ceil_div(queries, _QUERIES), _TASK_SCORES // (_QUERIES * keys))
    tasks, blocks = cut([batch, queries], [1, tiles * _QUERIES])
    arguments: dict[str, Any] = {
        "q": contiguous(builder, q),
        "k": _with_room(builder, k.transpose([0, 2, 1]), odd_lines(keys + schedule.key_panel, FLOAT32)),
        "v": _with_room(builder, v.transpose([0, 2, 1]), schedule.output_pitch),
        "y": y,
        "keys": (keys, round_up(even_share(keys, _KEYS), schedule.key_panel)),
        **blocks,
    }
    for name, x in operands.items():
        starts = np.tensordot(np.array(x.strides[:-2], INT64), np.indices(x.shape[:-2]), 1).ravel()
        arguments |= {name: x, f"{name} starts": Tensor.of(starts, INT64), f"{name} step": x.strides[-2]}
    sections = {
        "queries": _QUERIES * round_up(features, schedule.lanes),
        "scores": _QUERIES * _KEYS,
        "products": _QUERIES * schedule.output_pitch,
        "largest": _QUERIES * schedule.lanes,
        "factors": _QUERIES * schedule.lanes,
        "totals": 2 * _QUERIES * schedule.lanes,  # in float64, as the outputs are
        "outputs": 2 * _QUERIES * schedule.output_pitch,
    }
    vectors = batch * queries * keys / schedule.lanes
    cycles = vectors * ((features + outputs) / builder.target.fmas_per_cycle + _SOFTMAX_CYCLES)
    description = " + ".join(map(str, filter(None, [op.name, formula])))
    builder.add(
        description,
        KernelCall(schedule, tasks, arguments, sections),
        cycles,
        y.size // outputs * keys * (features + outputs),
    )


def _along_keys(builder: PlanBuilder, x: Tensor) -> Tensor:
    """Return an operand that is contiguous or the same along the keys. A copy leaves out what is only broadcast."""
    repeated = [axis for axis, stride in enumerate(x.strides) if not stride]
    return contiguous(builder, x.firsts(repeated)).broadcast(x.shape)


def _with_room(builder: PlanBuilder, x: Tensor, pitch: int) -> Tensor:
    """Return a copy whose rows have this pitch, so that whole vectors can be read. Their surplus lanes are not used."""
    copy = Tensor.dense((*x.shape[:2], pitch), x.dtype).along(2, range(x.shape[2]))
    add_copy(builder, x, copy)
    return copy


def _register_tile(target: Target, vectors: int) -> RegisterTile:
    """Return the quickest tile for rows of so many vectors, among those that divide a tile of queries."""

    def cycles(tile: RegisterTile) -> float:
        return ceil_div(vectors, tile.vectors) * step_cycles(target, tile) / tile.scalars

    tiles = channel_tiles(target, vectors, _QUERIES)
    return min(
        (RegisterTile(max(n for n in range(1, t.scalars + 1) if _QUERIES % n == 0), t.vectors) for t in tiles),
        key=cycles,
    )


@dataclass(frozen=True)
class Attending(Schedule):
    features: int  # of a query and a key
    outputs: int  # the features of a value
    formula: Formula | None
    operands: tuple[_Operand, ...]

    @property
    def _key_tile(self) -> RegisterTile:
        return _register_tile(self.target, 2)

    @property
    def _value_tile(self) -> RegisterTile:
        return _register_tile(self.target, ceil_div(self.outputs, self.lanes))

    @property
    def key_panel(self) -> int:
        return self._key_tile.vectors * self.lanes

    @property
    def output_pitch(self) -> int:
        return round_up(self.outputs, self._value_tile.vectors * self.lanes)

    def generate(self, k: Builder) -> None:
        keys, most_keys = k.argument_list("keys", 2)
        with k.denormals_flushed(), each_block(k, 2) as block:
            (sample, start), stop = block.starts, block.starts[1] + block.counts[1]
            with k.loop(start, stop, _QUERIES) as first:
                rows = (stop - first).min(_QUERIES)
                self._begin(k, sample, first, rows)
                with k.loop(0, keys, most_keys) as key:
                    count = (keys - key).min(most_keys)
                    self._score(k, TensorArgument.argument(k, "k", 3).at(sample) + key, count)
                    with k.loop(rows) as row:
                        self._weigh(k, row, self._apply_chain(k, row, (sample, first + row, key), count), count)
                    self._add_values(k, TensorArgument.argument(k, "v", 3).at(sample, key), rows, count)
                self._finish(k, TensorArgument.argument(k, "y", 3).at(sample, first), rows)

    def _begin(self, k: Builder, sample: Int, first: Int, rows: Int) -> None:
        """Copy a tile's queries, of which the last is repeated if it is not full, and clear its sums."""
        q, pitch = TensorArgument.argument(k, "q", 3), round_up(self.features, k.lanes)
        with k.loop(_QUERIES) as row:
            for f, mask in k.vectors(self.features):
                (section(k, "queries") + (row * pitch + f)).store(
                    (q.at(sample, first + row.min(rows - 1)) + f).load(mask)
                )
            (section(k, "largest") + row * k.lanes).store(k.vector(-math.inf))
            (section(k, "totals", FLOAT64) + row * k.lanes).store(k.vector(0, FLOAT64))
        with k.loop(0, _QUERIES * self.output_pitch, k.lanes) as place:
            (section(k, "outputs", FLOAT64) + place).store(k.vector(0, FLOAT64))

    def _score(self, k: Builder, keys: Pointer, count: Int) -> None:
        stride, pitch = k.argument_list("k.strides", 3)[1], round_up(self.features, k.lanes)
        left, result = (section(k, "queries"), pitch), (section(k, "scores"), _KEYS)
        _multiply(self._key_tile, left, (keys, stride), result, count, self.features)

    def _apply_chain(self, k: Builder, row: Int, corner: tuple[Int, Int, Int], count: Int) -> Vector:
        """Finish a row of scores, with minus infinity in the lanes past the last key. Return its largest."""
        (sample, query, key), scores, largest = (
            corner,
            section(k, "scores") + row * _KEYS,
            Variable(k.vector(-math.inf)),
        )
        fixed, rows = {}, {}
        for name, dtype, varies in self.operands:
            by_query = k.argument(f"{name} step")
            first = k.pointer(name, dtype) + (k.pointer(f"{name} starts")[sample] + query * by_query)
            if varies:
                rows[name] = first + key, by_query * _QUERIES
            else:
                fixed[name] = first.splat()
        for column, mask in k.vectors(count):
            value = (scores + column).load()
            if self.formula:
                for first, to_next_tile in rows.values():
                    (first + (column + to_next_tile)).prefetch(2)
                varying = {name: (first + column).load(mask) for name, (first, _) in rows.items()}
                value = self.formula.evaluate({_SCORES: value, **fixed, **varying})
            if self.formula or mask is not None:
                (scores + column).store(value := value.where(mask, -math.inf))
            largest.value = largest.value.at_least(value)
        return over_lanes(Vector.at_least, largest.value)

    def _weigh(self, k: Builder, row: Int, largest: Vector, count: Int) -> None:
        """Replace a row of scores by their exponentials, and bring the query's largest score and total up to date."""
        scores, cell, total = section(k, "scores") + row * _KEYS, row * k.lanes, Variable(k.vector(0))
        old = (section(k, "largest") + cell).load()
        (section(k, "largest") + cell).store(largest := largest.at_least(old))
        origin = largest.where(largest > -math.inf, 0)  # While a mask has hidden every key, all weights are 0.
        (section(k, "factors") + cell).store(factor := quick_exp_of_negative(old - origin))
        with k.loop(0, count, k.lanes) as column:
            (scores + column).store(weight := quick_exp_of_negative((scores + column).load() - origin, _SHIFT))
            total.value += weight
        totals = section(k, "totals", FLOAT64) + cell
        totals.store(totals.load().fma(factor.astype(FLOAT64), total.value.astype(FLOAT64)))

    def _add_values(self, k: Builder, values: Pointer, rows: Int, count: Int) -> None:
        pitch = self.output_pitch
        left, result = (section(k, "scores"), _KEYS), (section(k, "products"), pitch)
        _multiply(self._value_tile, left, (values, pitch), result, pitch, count)
        with k.loop(rows) as row, k.loop(0, pitch, k.lanes) as f:
            factor, sums = (
                (section(k, "factors") + row * k.lanes).load(),
                section(k, "outputs", FLOAT64) + (row * pitch + f),
            )
            product = (section(k, "products") + (row * pitch + f)).load()
            sums.store(sums.load().fma(factor.astype(FLOAT64), product.astype(FLOAT64)))

    def _finish(self, k: Builder, y: Pointer, rows: Int) -> None:
        with k.loop(rows) as row:
            total = over_lanes(Vector.__add__, (section(k, "totals", FLOAT64) + row * k.lanes).load())
            for f, mask in k.vectors(self.outputs):
                sums = (section(k, "outputs", FLOAT64) + (row * self.output_pitch + f)).load()
                (y + (row * self.outputs + f)).store(sums / total, mask)


def _multiply(tile: RegisterTile, left: Matrix, right: Matrix, result: Matrix, columns: Index, inner: Index) -> None:
    """Multiply a tile of queries' rows by a matrix, whose columns are rounded up to whole register tiles."""
    k = left[0].k
    with k.loop(0, columns, tile.vectors * k.lanes) as column, k.loop(0, _QUERIES, tile.scalars) as row:
        accumulators, rows = Accumulators(k, tile.scalars, tile.vectors), left[0] + row * left[1]
        with k.loop(inner) as term:
            vectors = right[0] + (term * right[1] + column)
            accumulators.add(
                [rows + term + i * left[1] for i in range(tile.scalars)],
                [vectors + j * k.lanes for j in range(tile.vectors)],
            )
        for i, j, total in accumulators:
            (result[0] + (row * result[1] + column) + (i * result[1] + j * k.lanes)).store(total)

"""Reductions over a whole volume: each tile gives its share, and the shares are combined in a fixed order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxelith.ir import Node, Value, Values, apply
from voxelith.ops.elementwise import widen
from voxelith.ops.lp_norm import LpNorm
from voxelith.ops.norm import Normalize
from voxelith.ops.reduce import Extreme, Mean, Product, Sum
from voxelith.shapes.dtypes import FLOAT64, Array, is_float
from voxelith.volumes.arrays.boxes import Grid

TOTALS = (Normalize, Sum, Mean, Product, Extreme, LpNorm)
COMBINING_BYTES = 48  # for each share: NumPy's temporaries, in float64


@dataclass(frozen=True)
class Total:
    """A value that depends on the whole volume: a reduction's result, or a norm's mean and variance."""

    node: Node

    @property
    def values(self) -> Values:
        return self.node.outputs[isinstance(self.node.op, Normalize) :]

    @property
    def axes(self) -> tuple[int, ...]:
        op = self.node.op
        assert isinstance(op, TOTALS)
        return op.axes if isinstance(op, Normalize) else op.reduced(len(self.node.inputs[0].shape))

    def shares(self, tile: Value) -> Values:
        """Return a tile's share of each of `values`, with the reduced axes at size 1."""
        op = self.node.op
        assert isinstance(op, TOTALS)
        if isinstance(op, Normalize):
            return apply(op, tile, name=self.node.name).outputs[1:]
        if isinstance(op, LpNorm):  # The whole's norm is the norm of the tiles' norms.
            return apply(replace(op, keep_axes=True, dtype=FLOAT64), tile, name=self.node.name).outputs
        x = widen(tile) if is_float(self.values[0].dtype) else tile
        return apply(type(op)(self.axes, True), x, name=self.node.name).outputs

    def grid(self, tiles: Grid) -> Grid:
        """Return the grid of an array of shares, which has a cell for each tile along a reduced axis."""
        axes = enumerate(tiles.edges)
        return Grid(tuple(tuple(range(len(edges))) if axis in self.axes else edges for axis, edges in axes))

    def combine(self, shares: Sequence[Array], tiles: Grid) -> list[Array]:
        op, axes = self.node.op, self.axes
        first, *later = (x.astype(FLOAT64) if is_float(x.dtype) else x for x in shares)
        portions = (np.divide(n, sum(n)) if axis in axes else [1] for axis, n in enumerate(tiles.lengths))
        weights = math.prod(np.ix_(*portions))
        with np.errstate(all="ignore"):
            if isinstance(op, Normalize | Mean):
                # The variance is the mean of the tiles' variances, plus the variance of their means.
                found = [mean := (weights * first).sum(axes, keepdims=True)]
                found += [(weights * (variance + (first - mean) ** 2)).sum(axes) for variance in later]
            else:
                found = list(op.reference(first))
            return [np.reshape(x, y.shape).astype(y.dtype) for x, y in zip(found, self.values, strict=True)]

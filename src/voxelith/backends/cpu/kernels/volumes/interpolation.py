"""Interpolates an array along one axis, from tables of cells and weights."""

import math
from dataclasses import dataclass

import numpy as np

from voxelith.backends.cpu import jit
from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Variable, Vector
from voxelith.backends.cpu.kernels.volumes.calling import TASK_ELEMENTS, call_kernel, with_dense_rows
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument
from voxelith.shapes.dtypes import FLOAT64, INT64, Array, DType
from voxelith.shapes.rounding import ceil_div


@dataclass(frozen=True)
class _Interpolating(Schedule):
    """y[a, o, b] = x₀ + Σ weights[t, o] (xₜ − x₀), where xₜ = x[a, cells[t, o], b].

    Summing differences keeps a constant exactly what it is. Vectors lie along b, or along o if the axis `is_last`.
    """

    stored: DType
    result: DType
    is_last: bool

    def generate(self, k: Builder) -> None:
        x, y = TensorArgument.argument(k, "x", 2, self.stored, FLOAT64), TensorArgument.argument(k, "y", 2, self.result)
        cells, weights = TensorArgument.argument(k, "cells", 1, INT64), TensorArgument.argument(k, "weights", 1)
        (outer, outputs, inner), rows = k.argument_list("shape", 3), k.argument("rows")

        def tap(t: Index, a: Int, o: Int, b: Index, mask: Condition | None) -> tuple[Vector, Vector]:
            if self.is_last:
                return x.at(a).gather((cells.at(t) + o).load(mask), mask), (weights.at(t) + o).load(mask)
            return (x.at(a, cells.at(t)[o]) + b).load(mask), (weights.at(t) + o).splat()

        def interpolate(a: Int, o: Int, b: Index, mask: Condition | None) -> None:
            total = Variable(first := tap(0, a, o, b, mask)[0])
            with k.loop(1, k.argument("taps")) as t:
                value, weight = tap(t, a, o, b, mask)
                total.value += (value - first) * weight
            (y.at(a, o) + b).store(total.value, mask)

        count = outer if self.is_last else outer * outputs
        with k.tasks() as task, k.loop(task * rows, ((task + 1) * rows).min(count)) as row:
            a, o = (row, None) if self.is_last else row.digits(outputs)
            for index, mask in k.vectors(outputs if self.is_last else inner):
                interpolate(a, index if o is None else o, 0 if o is None else index, mask)


def interpolate(x: Array, axis: int, cells: Array, weights: Array, dtype: DType, threads: int) -> Array:
    """Return a new array of this dtype. Both tables have the shape (taps, outputs), and sums are in float64."""
    y = np.empty((*x.shape[:axis], cells.shape[1], *x.shape[axis + 1 :]), dtype)
    outer, outputs, inner = shape = math.prod(x.shape[:axis]), cells.shape[1], math.prod(x.shape[axis + 1 :])
    count, length = (outer, outputs) if inner == 1 else (outer * outputs, inner)
    x, rows = with_dense_rows(np.ascontiguousarray(x).reshape(-1)), max(TASK_ELEMENTS // length, 1)
    schedule = _Interpolating(jit.host_target(), FLOAT64, x.dtype, y.dtype, inner == 1)
    call = KernelCall(schedule, ceil_div(count, rows), {"shape": shape, "rows": rows, "taps": len(cells)})
    arrays = {"x": x.reshape(outer, -1, inner), "y": y.reshape(shape)}
    tables = {"cells": np.ascontiguousarray(cells, INT64), "weights": np.ascontiguousarray(weights, FLOAT64)}
    call_kernel(call, arrays | tables, len(cells) * y.size * (3 if inner == 1 else 1), threads)
    return y

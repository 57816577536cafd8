"""Kernels that summarise a volume's values and rescale them. Both compute in float64, whatever is stored."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxelith.backends.cpu import jit
from voxelith.backends.cpu.builder import Builder, Variable
from voxelith.backends.cpu.kernels.volumes.calling import TASK_ELEMENTS, call_kernel, with_dense_rows
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument
from voxelith.shapes.dtypes import FLOAT64, Array, DType
from voxelith.shapes.rounding import ceil_div


class Summaries(NamedTuple):
    """Figures for each of several runs of values. The ends are those of the finite values."""

    counts: Array
    lows: Array
    highs: Array
    not_finite: Array
    means: Array
    variances: Array


@dataclass(frozen=True)
class _Summarising(Schedule):
    """Each task sums its values less its first one, so that their squares do not cancel."""

    stored: DType

    def generate(self, k: Builder) -> None:
        with k.tasks() as task:
            x = k.pointer("x", self.stored, FLOAT64) + task * TASK_ELEMENTS
            first, factor = x.splat(), k.number("factor", FLOAT64)
            low, high = Variable(k.vector(math.inf)), Variable(k.vector(-math.inf))
            not_finite, total, squares = (Variable(k.vector(0)) for _ in range(3))
            for index, mask in k.vectors((k.argument("count") - task * TASK_ELEMENTS).min(TASK_ELEMENTS)):
                value = (x + index).load(mask).where(mask, first)
                is_finite = value.abs() < math.inf
                low.value = value.where(is_finite & (value < low.value), low.value)
                high.value = value.where(is_finite & (value > high.value), high.value)
                not_finite.value += k.vector(0).where(is_finite, k.vector(1).where(mask, 0))
                offset = (value - first) * factor
                total.value, squares.value = total.value + offset, offset.fma(offset, squares.value)
            for row, figure in enumerate((low, high, not_finite, total, squares)):
                TensorArgument.argument(k, "figures", 2).at(row, task).store(figure.value)


def summarise(piece: Array, threads: int, zero: float = 0, factor: float = 1) -> Summaries:
    """Summarise an array in runs of a fixed length. The means and variances are those of (x − zero) × factor."""
    x = with_dense_rows(piece.ravel("K"))
    schedule, tasks = _Summarising(jit.host_target(), FLOAT64, x.dtype), ceil_div(x.size, TASK_ELEMENTS)
    figures, call = np.empty((5, tasks, schedule.lanes)), KernelCall(schedule, tasks, {"count": x.size})
    call_kernel(call.bind({"factor": float(factor)}), {"x": x, "figures": figures}, x.size, threads)
    counts = np.minimum(x.size - TASK_ELEMENTS * np.arange(tasks), TASK_ELEMENTS)
    with np.errstate(all="ignore"):
        not_finite, total, squares = figures[2:].sum(2)
        means = (x[::TASK_ELEMENTS].astype(float) - zero) * factor + total / counts
        variances = squares / counts - (total / counts) ** 2
    return Summaries(counts, figures[0].min(1), figures[1].max(1), not_finite, means, variances)


@dataclass(frozen=True)
class IntensityMap:
    """Takes x to (clip(x × factor, low, high) − zero) / unit."""

    zero: float = 0
    unit: float = 1
    low: float = -math.inf
    high: float = math.inf
    factor: float = 1

    def __call__(self, x: float) -> float:
        return (min(max(x * self.factor, self.low), self.high) - self.zero) / self.unit

    def inverse(self) -> "IntensityMap":
        """Return the map back, which cannot undo the clipping."""
        return IntensityMap(-self.zero, self.factor, factor=self.unit)


@dataclass(frozen=True)
class _Rescaling(Schedule):
    stored: DType
    result: DType

    def generate(self, k: Builder) -> None:
        x, y = TensorArgument.argument(k, "x", 2, self.stored, FLOAT64), TensorArgument.argument(k, "y", 2, self.result)
        zero, unit, low, high, factor = (k.number(name, FLOAT64) for name in vars(IntensityMap()))
        (depth, height, width), rows = k.argument_list("shape", 3), k.argument("rows")
        with k.tasks() as task, k.loop(task * rows, ((task + 1) * rows).min(depth * height)) as row:
            at = row.digits(height)
            for index, mask in k.vectors(width):
                value = (x.at(*at) + index).load(mask) * factor
                value = low.where(value < low, high.where(value > high, value))
                (y.at(*at) + index).store((value - zero) / unit, mask)


def rescale(x: Array, mapping: IntensityMap, y: Array, threads: int) -> None:
    """Write the mapped values of a 3-D array into y."""
    order = sorted(range(3), key=lambda axis: -y.strides[axis] if y.shape[axis] > 1 else -math.inf)
    x, y = with_dense_rows(x.transpose(order)), y.transpose(order)
    if with_dense_rows(y) is not y:
        rescale(x, mapping, dense := np.empty(y.shape, y.dtype.newbyteorder("=")), threads)
        y[...] = dense
        return
    rows = max(TASK_ELEMENTS // y.shape[2], 1)
    arguments = {"shape": y.shape, "rows": rows, **{name: float(value) for name, value in vars(mapping).items()}}
    schedule = _Rescaling(jit.host_target(), FLOAT64, x.dtype, y.dtype)
    call = KernelCall(schedule, ceil_div(y.shape[0] * y.shape[1], rows), arguments)
    call_kernel(call, {"x": x, "y": y}, 1.5 * y.size, threads)

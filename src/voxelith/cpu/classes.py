"""Softmax and labels: a pass along the class axis, with a vector of voxels at a time."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxelith.cpu.builder import Builder, Index, Variable, Vector
from voxelith.cpu.elementwise import copy_cycles
from voxelith.cpu.functions import exp_of_negative
from voxelith.cpu.kernel import Arguments, Launch, Schedule
from voxelith.cpu.program import Program
from voxelith.cpu.tensor import Tensor
from voxelith.cpu.traversal import cut, each_block, merge_axes
from voxelith.ops import Labels, Softmax

_TASK_VOXELS = 1 << 12
_SUM_BLOCK = 256


def add_class_pass(program: Program, op: Softmax | Labels, x: Tensor, y: Tensor) -> None:
    axis = op.axis % len(x.shape) if isinstance(op, Softmax) else 1
    voxels = [1 if index == axis else size for index, size in enumerate(x.shape)]
    xs, ys = merge_axes(x.view(voxels, x.strides), y.view(voxels, y.strides))
    layout = (program.target, x.dtype, len(xs.shape), xs.strides[-1] != 1, ys.strides[-1] != 1)
    schedule: Schedule
    if isinstance(op, Softmax):
        schedule = SoftmaxPass(*layout)
    else:
        schedule = LabelPass(*layout, y.dtype, op.threshold if x.shape[1] == 1 else None)
    tasks, arguments = cut(xs, ys, _TASK_VOXELS)
    classes: Arguments = {"classes": x.shape[axis], "class strides": (x.strides[axis], y.strides[axis])}
    program.add(op.name, Launch(schedule, tasks, {**arguments, **classes}), copy_cycles(program.target, x))


@dataclass(frozen=True)
class _ClassPass(Schedule):
    rank: int
    x_strided: bool  # neighbouring voxels are not adjacent
    y_strided: bool

    def each_vector(self, k: Builder, y_integers: np.dtype[Any] | None = None) -> None:
        x_stride, y_stride = k.argument_list("class strides", 2)
        with (
            each_block(k, self.rank, y_integers) as block,
            k.loop(block.rows) as row,
            k.loop(0, block.columns, k.lanes) as column,
        ):
            x, y = block.x.at(row, column), block.y.at(row, column)
            x_step: Index = block.x.strides[1] if self.x_strided else 1
            y_step: Index = block.y.strides[1] if self.y_strided else 1
            for mask in k.masks(0, block.columns - column):
                self.one_vector(
                    k,
                    lambda c, mask=mask: (x + x_stride * c).load(mask, x_step),  # type: ignore[misc]
                    lambda c, value, mask=mask: (y + y_stride * c).store(value, mask, y_step),  # type: ignore[misc]
                )

    @abstractmethod
    def one_vector(self, k: Builder, load: Callable[[Index], Vector], store: Callable[[Index, Vector], None]) -> None:
        """Load and store take a class."""


@dataclass(frozen=True)
class SoftmaxPass(_ClassPass):
    def generate(self, k: Builder) -> None:
        self.each_vector(k)

    def one_vector(self, k: Builder, load: Callable[[Index], Vector], store: Callable[[Index, Vector], None]) -> None:
        classes = k.argument("classes")
        largest, total = Variable(k.vector(-np.inf)), Variable(k.vector(0))
        with k.loop(classes) as c:
            score = load(c)
            largest.value = (score > largest.value).select(score, largest.value)
        with k.loop(0, classes, _SUM_BLOCK) as start:
            partial = Variable(k.vector(0))
            with k.loop(start, classes.min(start + _SUM_BLOCK)) as c:
                partial.value += exp_of_negative(load(c) - largest.value)
            total.value += partial.value
        with k.loop(classes) as c:
            store(c, exp_of_negative(load(c) - largest.value) / total.value)


@dataclass(frozen=True)
class LabelPass(_ClassPass):
    label_dtype: np.dtype[Any]
    threshold: float | None  # for a single class

    def generate(self, k: Builder) -> None:
        self.each_vector(k, self.label_dtype)

    def one_vector(self, k: Builder, load: Callable[[Index], Vector], store: Callable[[Index, Vector], None]) -> None:
        if self.threshold is not None:
            return store(0, (load(0) > self.threshold).select(k.vector(1), k.vector(0)))
        best, label, candidate = Variable(load(0)), Variable(k.vector(0)), Variable(k.vector(0))
        with k.loop(1, k.argument("classes")) as c:
            score = load(c)
            candidate.value += 1
            wins = (score > best.value) | (score.is_nan() & ~best.value.is_nan())
            best.value, label.value = wins.select(score, best.value), wins.select(candidate.value, label.value)
        store(0, label.value)

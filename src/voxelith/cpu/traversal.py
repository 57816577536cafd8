"""Cuts a source and a destination of one shape, with any strides, into blocks for tasks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voxelith.cpu.builder import Builder, Int
from voxelith.cpu.kernel import Arguments, View
from voxelith.cpu.tensor import Tensor, ceil_div, round_up

_WIDEST_VECTOR = 16


def merge_axes(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the same elements with the fewest axes (but at least two), sorted so that the last is y's fastest."""
    axes: list[tuple[int, int, int]] = []
    for size, x_stride, y_stride in sorted(zip(x.shape, x.strides, y.strides, strict=True), key=lambda a: -a[2]):
        if size != 1:
            merges = axes and axes[-1][1:] == (x_stride * size, y_stride * size)
            axes.append((size * axes.pop()[0] if merges else size, x_stride, y_stride))
    shape, x_strides, y_strides = zip(*[(1, 1, 1)] * (2 - len(axes)), *axes, strict=True)
    return x.view(shape, x_strides), y.view(shape, y_strides)


def cut(x: Tensor, y: Tensor, elements: int, least_rows: int = 1) -> tuple[int, Arguments]:
    """The task count and arguments for blocks of the last two axes, of about `elements` each and as wide as can be."""
    # A block that does not reach the end of an axis holds whole vectors along it.
    columns = min(x.shape[-1], round_up(elements // max(min(x.shape[-2], least_rows), 1), _WIDEST_VECTOR)) or 1
    rows = ceil_div(elements, columns)
    rows = round_up(rows, _WIDEST_VECTOR) if least_rows > 1 else rows
    grid = [*x.shape[:-2], ceil_div(x.shape[-2], rows), ceil_div(x.shape[-1], columns)]
    return math.prod(grid), {"x": x, "y": y, "grid": grid, "size": x.shape[-2:], "block": (rows, columns)}


@dataclass(frozen=True)
class Block:
    """One task's share, inside a kernel."""

    x: View
    y: View
    rows: Int
    columns: Int


@contextmanager
def each_block(k: Builder, rank: int, y_integers: np.dtype[Any] | None = None) -> Iterator[Block]:
    x, y = View.argument(k, "x", rank), View.argument(k, "y", rank)
    if y_integers is not None:
        y = replace(y, pointer=y.pointer.to(y_integers))
    size, block = k.argument_list("size", 2), k.argument_list("block", 2)
    with k.tasks() as task:
        *outer, row, column = task.digits(*k.argument_list("grid", rank)[1:])
        row, column = row * block[0], column * block[1]
        yield Block(
            View(x.at(*outer, row, column), x.strides[-2:]),
            View(y.at(*outer, row, column), y.strides[-2:]),
            (size[0] - row).min(block[0]),
            (size[1] - column).min(block[1]),
        )

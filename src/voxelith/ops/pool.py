"""Pooling along one to three spatial axes, over sliding windows or adaptive bins."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from voxelith.ir import Node, Operands, Reach, Value, apply, register
from voxelith.ops.axis_maps import AxisMap, Bins, Sliding
from voxelith.ops.layout import Spatial
from voxelith.ops.lp_norm import LpNorm
from voxelith.ops.reduce import relate_total
from voxelith.ops.resample import MaxResample, Resample
from voxelith.ops.slicing import Assemble, Cut, take
from voxelith.ops.views import full
from voxelith.ops.window import Window, along
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import FLOAT64, INT64, Array, extremes, lowest_finite
from voxelith.shapes.rounding import ceil_div


@dataclass(frozen=True)
class Windows:
    kernel: int | tuple[int, ...]
    window: Window
    rounding: str = "floor"

    def arguments(self) -> dict[str, object]:
        return {"kernel_size": self.kernel, **vars(self.window)}

    def count(self, s: Solver, name: str, index: int, x: Operand, size: Dim) -> Dim:
        axis, kernel = self.window.axis(index, self.rounding), along(self.kernel, index)
        if not isinstance(axis.padding, str) and max(axis.padding) >= axis.span(kernel):
            s.fail(f"needs less padding than its window's {name} of {axis.span(kernel)}, but has {axis.padding}")
        return axis.windows(s, name, x, size, Dim(kernel))

    def map(self, index: int, size: int, average: bool = False, counts_padding: bool = False) -> AxisMap:
        axis, kernel = self.window.axis(index, self.rounding), along(self.kernel, index)
        before, after = axis.pads(size, kernel)
        counted = ((-before, size + after) if counts_padding else (0, size)) if average else None
        return Sliding(size, axis.output_size(size, kernel), kernel, axis.stride, axis.dilation, before, counted)

    def reach(self, index: int, size: int) -> Reach | None:
        return self.window.axis(index, self.rounding).reach(size, along(self.kernel, index))

    def members(self, index: int, size: int) -> list[tuple[list[int], int]]:
        """Return, for the references, each window's inputs and how many of its cells are inputs or padding."""
        axis, kernel = self.window.axis(index, self.rounding), along(self.kernel, index)
        before, after = axis.pads(size, kernel)
        starts = (o * axis.stride - before for o in range(axis.output_size(size, kernel)))
        cells = [range(start, start + axis.span(kernel), axis.dilation) for start in starts]
        return [([i for i in window if 0 <= i < size], sum(i < size + after for i in window)) for window in cells]

    def attributes(self) -> list[str]:
        rounding = [f"rounding={self.rounding}"] * (self.rounding != "floor")
        return [f"kernel_size={self.kernel}", *self.window.attributes(), *rounding]


@dataclass(frozen=True)
class Adaptive:
    """Pooling cells that are a given number of bins along each axis. None keeps an axis's size."""

    size: int | tuple[int | None, ...]

    def arguments(self) -> dict[str, object]:
        return {"output_size": self.size}

    def _bins(self, index: int) -> int | None:
        return self.size if isinstance(self.size, int) else self.size[index]

    def count(self, s: Solver, name: str, index: int, x: Operand, size: Dim) -> Dim:
        return Dim.of(self._bins(index) or size)

    def map(self, index: int, size: int, average: bool = False, counts_padding: bool = False) -> AxisMap:
        bins = self._bins(index) or size
        if size % bins:
            return Bins(size, bins, average)
        return Windows(size // bins, Window(size // bins)).map(index, size, average)

    def reach(self, index: int, size: int) -> Reach | None:
        return None if self._bins(index) else Reach(0)

    def members(self, index: int, size: int) -> list[tuple[list[int], int]]:
        bins = self._bins(index) or size
        cells = [range(o * size // bins, ceil_div((o + 1) * size, bins)) for o in range(bins)]
        return [(list(window), len(window)) for window in cells]

    def attributes(self) -> list[str]:
        return [f"output_size={self.size}"]


@dataclass(frozen=True)
class _Pool(Spatial):
    cells: Windows | Adaptive

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x,) = inputs
        self.relate_dtypes(s, x, outputs)
        if names := self.spatial_names(s, [x, *outputs], self.cells.arguments()):
            batch, channels, *sizes = self.sizes(x)
            for name, size in zip(names, sizes, strict=True):
                s.at_least(size, 1, partial(_nothing_to_pool, name, x))
            counts = [self.cells.count(s, name, i, x, sizes[i]) for i, name in enumerate(names)]
            for y in outputs:
                self.gives(s, y, [batch, channels, *counts])

    def relate_dtypes(self, s: Solver, x: Operand, outputs: Operands) -> None:
        s.gives_floats(outputs[0], x)

    def reach(self, node: Node, index: int, size: int) -> Reach | None:
        return self.cells.reach(index, size)

    def maps(self, node: Node, average: bool = False, counts_padding: bool = False) -> tuple[AxisMap | None, ...]:
        sizes = node.inputs[0].shape[2:]
        return None, None, *(self.cells.map(i, size, average, counts_padding) for i, size in enumerate(sizes))

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        (x,) = inputs
        members = [self.cells.members(index, size) for index, size in enumerate(x.shape[2:])]
        shape, results = [len(windows) for windows in members], []
        for at in np.ndindex(*shape):
            cells, padded = zip(*(windows[o] for windows, o in zip(members, at, strict=True)), strict=True)
            window = np.ix_(*cells)
            indices = np.ravel_multi_index(window, x.shape[2:]).ravel()
            results.append(
                self.pool(x[..., *window].reshape(*x.shape[:2], len(indices)), indices, int(np.prod(padded)))
            )
        return tuple(np.stack(ys, -1).reshape(*x.shape[:2], *shape) for ys in zip(*results, strict=True))

    @abstractmethod
    def pool(self, values: Array, indices: Array, padded: int) -> Sequence[Array]:
        """Return, for the reference, the outputs of one window, whose inputs lie along the last axis of `values`."""


def _nothing_to_pool(name: str, x: Operand, size: Dim, _: Dim) -> str:
    return f"needs something to pool, but the {name} of {x} is {size}"


@register
class MaxPool(_Pool):
    """The largest input in each window and, with `indices`, where it is.

    A window with no input gives the dtype's lowest value, at index -1. One that the rounding "full" adds gives the
    lowest finite value.
    """

    name = "max_pool"

    indices: bool = False

    @property
    def output_count(self) -> int:
        return 1 + self.indices

    def relate_dtypes(self, s: Solver, x: Operand, outputs: Operands) -> None:
        s.same_dtype(x, outputs[0])
        for indices in outputs[1:]:
            s.has_dtype(indices, INT64)

    def pool(self, values: Array, indices: Array, padded: int) -> Sequence[Array]:
        if indices.size:
            return (values.max(-1), indices[values.argmax(-1)])[: self.output_count]
        lowest = lowest_finite(values.dtype) if self._is_full else extremes(values.dtype)[0]
        return (np.full(values.shape[:2], lowest, values.dtype), np.full(values.shape[:2], -1))[: self.output_count]

    @property
    def _is_full(self) -> bool:
        return isinstance(self.cells, Windows) and self.cells.rounding == "full"

    def simplify(self, node: Node) -> list[Value]:
        maps = self.maps(node)
        y, indices = apply(MaxResample(maps), *node.inputs).outputs
        if self._is_full:
            windows = ((axis, m) for axis, m in enumerate(maps) if isinstance(m, Sliding))
            inside = tuple(Cut(axis, 0, (m.inputs + m.before - 1) // m.stride + 1) for axis, m in windows)
            if (kept := take(y, *inside)) is not y:
                y = Assemble((inside,))(full(y.shape, lowest_finite(y.dtype), y.dtype), kept)
        return [y, indices][: self.output_count]


@register
class AvgPool(_Pool):
    """The mean of each window, or 0 if it has nothing to count. Cells that overhang the padding never count."""

    name = "avg_pool"

    counts_padding: bool = True

    def pool(self, values: Array, indices: Array, padded: int) -> Sequence[Array]:
        return (values.sum(-1, float) / max(padded if self.counts_padding else len(indices), 1),)

    def simplify(self, node: Node) -> list[Value]:
        return [Resample(self.maps(node, True, self.counts_padding), node.outputs[0].dtype)(*node.inputs)]


@register
class SumPool(_Pool):
    name = "sum_pool"

    def relate_dtypes(self, s: Solver, x: Operand, outputs: Operands) -> None:
        relate_total(s, x, outputs[0])

    def pool(self, values: Array, indices: Array, padded: int) -> Sequence[Array]:
        return (values.sum(-1),)

    def simplify(self, node: Node) -> list[Value]:
        return [Resample(self.maps(node), node.outputs[0].dtype)(*node.inputs)]


@register
class LpPool(_Pool):
    """(Σ |x|^p)^(1/p) over each window, or without the absolute value if `signed`."""

    name = "lp_pool"

    p: float = 2.0
    signed: bool = False

    def pool(self, values: Array, indices: Array, padded: int) -> Sequence[Array]:
        return LpNorm((-1,), p=self.p, dtype=FLOAT64, signed=self.signed).reference(values)

    def simplify(self, node: Node) -> list[Value]:
        (x,), (y,), maps = node.inputs, node.outputs, self.maps(node)
        if all(isinstance(along, Sliding) and along.takes_all for along in maps[2:]):
            return [LpNorm(tuple(range(2, len(maps))), keep_axes=True, p=self.p, signed=self.signed)(x)]
        return [Resample(maps, y.dtype, self.p, self.signed)(x)]

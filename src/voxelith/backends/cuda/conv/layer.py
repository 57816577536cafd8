"""A convolution as its kernels see it.

Data has the axes (batch, group, channel, depth, height, width), and weights have the axes (group, filter, channel,
depth, height, width).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from voxelith.backends.common.chains import Formula
from voxelith.backends.cuda.boxes import Place
from voxelith.backends.cuda.kernel import KernelBuilder
from voxelith.backends.cuda.tiles import GpuTile, Index
from voxelith.plan.tensor import Tensor
from voxelith.shapes.rounding import ceil_div

BATCH, GROUP, CHANNEL, DEPTH, HEIGHT, WIDTH = range(6)
SPATIAL = (DEPTH, HEIGHT, WIDTH)
_LONGEST_RUN = 16


@dataclass(frozen=True)
class WindowAxis:
    """A window's geometry along one axis: output o and tap t meet input o × stride + t × dilation - before.

    A run is some outputs that lie a dilation apart. Its output j and tap t meet its input number j × stride + t, so
    one load serves several of them.
    """

    inputs: int = 1
    outputs: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @staticmethod
    def of(inputs: int, outputs: int, kernel: int, stride: int, dilation: int, before: int) -> WindowAxis:
        return WindowAxis(inputs, outputs, kernel, stride if outputs > 1 else 1, dilation if kernel > 1 else 1, before)

    def run_length(self, most: int) -> int:
        """Return the longest run, a power of two up to `most`, that shares inputs and wastes little."""
        if self.stride >= self.kernel or min(self.stride, self.dilation) > 1:
            return 1
        while most > 1 and self.runs(most) * most > 1.2 * self.outputs:
            most //= 2
        return most

    def runs(self, length: int) -> int:
        return self.outputs if length == 1 else self._blocks(length) * min(self.dilation, self.outputs)

    def _blocks(self, length: int) -> int:
        return ceil_div(self.outputs, length * self.dilation)

    def first(self, k: KernelBuilder, run: Index, length: int) -> Index:
        """Return a run's first output. Runs that share inputs are numbered consecutively."""
        if length == 1 or self.dilation == 1:
            return run * length
        residue, block = k.divmod(run, self._blocks(length))
        return k.index(residue).at_most(self._number(k, "dilation")) + self.shift(k, block * length)

    def shift(self, k: KernelBuilder, steps: Index) -> Index:
        return steps if self.dilation == 1 or steps == 0 else self._number(k, "dilation") * steps

    def origin(self, k: KernelBuilder, output: Index) -> Index:
        """Return the input that an output's first tap meets."""
        scaled = output if self.stride == 1 else self._number(k, "stride") * output
        return k.index(scaled) - self._number(k, "before") if self.before else scaled

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self._reach(self.outputs) - self.before > self.inputs

    def _reach(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def farthest(self) -> int:
        """A bound on all the indices that occur along this axis."""
        return self._reach(self.outputs + _LONGEST_RUN * self.dilation) + abs(self.before)

    def size(self, k: KernelBuilder) -> GpuTile:
        return self._number(k, "inputs")

    def _number(self, k: KernelBuilder, name: str) -> GpuTile:
        return k.once((id(self), name), lambda: k.number(getattr(self, name)))


@dataclass(frozen=True)
class Layer:
    """A convolution's tensors and geometry. For a weight gradient, `y` is the result's gradient and `w` is written."""

    x: Tensor
    w: Tensor
    y: Tensor
    windows: Mapping[int, WindowAxis]
    allows_tf32: bool = False

    @property
    def groups(self) -> int:
        return self.x.shape[GROUP]

    @property
    def channels(self) -> int:
        return self.x.shape[CHANNEL]

    @property
    def filters(self) -> int:
        return self.y.shape[CHANNEL]

    @property
    def taps(self) -> int:
        return math.prod(self.w.shape[DEPTH:])

    @property
    def voxels(self) -> int:
        return self.y.shape[BATCH] * math.prod(self.y.shape[DEPTH:])

    @property
    def multiply_adds(self) -> int:
        return self.voxels * self.w.size

    def kernel(self, name: str, *tensors: Tensor) -> KernelBuilder:
        reaches = [2 * self.voxels, *(window.farthest for window in self.windows.values())]
        return KernelBuilder(name, [self.x, self.w, self.y, *tensors], reaches)


@dataclass(frozen=True)
class Epilogue:
    """What happens to a sum on its way to memory. All tensors have the result's shape."""

    bias: Tensor | None = None
    formula: Formula | None = None
    data: str = ""  # the sum's name in the formula
    operands: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        return [*filter(None, [self.bias]), *self.operands.values()]

    def viewed(self, view: Callable[[Tensor], Tensor]) -> Epilogue:
        operands = {name: view(x) for name, x in self.operands.items()}
        return replace(self, bias=self.bias and view(self.bias), operands=operands)

    def store(self, at: Place, y: Tensor, total: GpuTile) -> None:
        if self.bias:
            total += at.load(self.bias).astype(total.dtype)
        if self.formula:
            total = self.formula.evaluate({name: at.load(x) for name, x in self.operands.items()} | {self.data: total})
        at.store(y, total)


def spatial_axes(rank: int) -> Sequence[int]:
    """Return the kernel axes for a tensor's spatial axes. Runs lie along the depth, so an image's rows go there."""
    return ((WIDTH,), (DEPTH, WIDTH), SPATIAL)[rank - 3]


def _lifted(x: Tensor) -> Tensor:
    """Return a view with unit axes for the spatial axes that x lacks."""
    present = spatial_axes(len(x.shape))
    for axis in (axis for axis in SPATIAL if axis not in present):
        x = x.with_unit_axes(axis - 1)  # x has no axis of groups yet.
    return x


def lifted_data(x: Tensor, groups: int) -> Tensor:
    return _lifted(x).grouped(1, groups)


def lifted_weights(w: Tensor, groups: int) -> Tensor:
    return _lifted(w).grouped(0, groups)

"""A convolution as its kernels see it: always three spatial axes, with tensors indexed (n, c, z, y, x)."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from voxelith.cpu.builder import Builder
from voxelith.cpu.kernel import Arguments, Launch, Schedule, View
from voxelith.cpu.tensor import Tensor, ceil_div
from voxelith.ir import Array
from voxelith.ops.activation import Activation
from voxelith.shapes.dtypes import DType

CHANNEL_AXIS, WIDTH_AXIS = 1, 4


@dataclass(frozen=True)
class Layer:
    """What kernels are specialised on. `channels` and `filters` are those of one group."""

    groups: int
    channels: int
    filters: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    activation: Activation | None = None
    # What x and y are stored as, if not as the floats of the arithmetic.
    source: DType | None = None
    result: DType | None = None

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)


@dataclass(frozen=True)
class Extent:
    """What changes from scan to scan."""

    batch: int
    input: tuple[int, ...]
    output: tuple[int, ...]
    before: tuple[int, ...]  # padding; that after the end follows from the sizes

    @property
    def voxels(self) -> int:
        return self.batch * math.prod(self.output)

    def arguments(self, x: Tensor, y: Tensor) -> Arguments:
        return {"x": x, "y": y, "input": self.input, "output": self.output, "before": self.before}


class Operands:
    """The arguments that every convolution kernel takes."""

    def __init__(self, k: Builder, layer: Layer) -> None:
        self.x, self.y = View.argument(k, "x", 5, layer.source, k.dtype), View.argument(k, "y", 5, layer.result)
        self.input, self.output, self.before = (k.argument_list(name, 3) for name in ("input", "output", "before"))
        self.weights, self.bias = k.pointer("weights"), k.pointer("bias")


@dataclass(frozen=True)
class Tile:
    """A micro-kernel's accumulators: `scalars` broadcast values, each times `vectors` vectors."""

    scalars: int
    vectors: int


@dataclass(frozen=True)
class ConvSchedule(Schedule):
    """One way to compute a layer. Schedules differ in speed and rounding only."""

    layer: Layer
    tile: Tile

    vector_axis: ClassVar[int]  # x and y must be contiguous along it

    @property
    def panel_width(self) -> int:
        """With vectors along the filters: how many the micro-kernel takes at once."""
        return self.tile.vectors * self.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.layer.filters, self.panel_width)

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def pack(self, weights: Array) -> Array:
        """(groups, filters, channels, *kernel) weights, in the form and order that the kernel reads them."""

    @abstractmethod
    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> Launch:
        """`threads` may change how the work is cut, but never a bit of the result."""

    @abstractmethod
    def cycles(self, extent: Extent) -> float:
        """The estimated time on one core, without reading x and writing y."""

    def multiply_adds(self, extent: Extent) -> float:
        """Those of its products that some output needs."""
        return extent.voxels * self.layer.groups * self.layer.channels * self.layer.filters * self.layer.taps

    @property
    @abstractmethod
    def packed_weights(self) -> int:
        """About how many elements `pack` returns."""

"""A convolution as its kernels see it: always three spatial axes, with tensors indexed (n, c, z, y, x)."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, TypeAlias

from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Vector
from voxelith.backends.cpu.kernels.conv.fused_chains import FusedChain
from voxelith.backends.cpu.schedule import Arguments, KernelCall, Schedule, TensorArgument
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import DType
from voxelith.shapes.rounding import ceil_div, even_share

CHANNEL_AXIS, WIDTH_AXIS = 1, 4

InputStage: TypeAlias = Callable[[Vector, Condition | None], Vector]

TASKS_PER_THREAD = 32


@dataclass(frozen=True)
class TransposedAxis:
    """One axis of a transposed convolution, as `stride` plain ones that share a window.

    Output p × stride + phase reads place j of window p, with tap phase + lead - j × stride if there is one.
    """

    stride: int
    taps: int
    lead: int

    @property
    def window(self) -> int:
        return self.places(self.stride - 1).stop

    def places(self, phase: int) -> range:
        return range(ceil_div(phase + self.lead - self.taps + 1, self.stride), (phase + self.lead) // self.stride + 1)

    def tap_place(self, tap: int) -> tuple[int, int]:
        """Return the phase that uses this tap, and the place in the window that it multiplies."""
        phase = (tap - self.lead) % self.stride
        return phase, (phase + self.lead - tap) // self.stride

    def uses(self, phase: Int, place: Index) -> Condition:
        return (phase + self.lead - place * self.stride).within(self.taps)


@dataclass(frozen=True)
class Layer:
    """The properties of a convolution that kernels are specialised on. `channels` and `filters` are per group."""

    groups: int
    channels: int
    filters: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    # What x and y are stored as, if not as the floats of the arithmetic.
    source: DType | None = None
    result: DType | None = None
    transposed: tuple[TransposedAxis, ...] = ()  # Empty for a plain layer. In a transposed one, `kernel` is the window.
    prologue: FusedChain | None = None  # The padding is zero after the prologue.
    epilogue: FusedChain | None = None
    moments: bool = False  # Each task writes each filter's sum and sum of squares to its row of "records".
    head: str | None = None  # "softmax" or "argmax"
    whole: tuple[DType, ...] = ()  # what the epilogue's whole operands are stored as

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def phases(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self.transposed) or (1, 1, 1)

    @property
    def products(self) -> int:
        """The number of products for each window, channel and filter."""
        return math.prod(axis.taps for axis in self.transposed) if self.transposed else self.taps

    @property
    def plain(self) -> "Layer":
        return replace(self, source=None, result=None, prologue=None, epilogue=None, moments=False, head=None, whole=())

    @property
    def is_repairable(self) -> bool:
        """Whether a NaN among the sums reaches y and nothing else, so that a direct kernel can find and repair it."""
        return not self.moments and not self.head and (self.epilogue is None or self.epilogue.formula.keeps_nan)

    def tap_places(self) -> list[tuple[int, int]]:
        """Return for each tap of the weights, in C order, the phase that uses it and its place in the window."""
        if not self.transposed:
            return [(0, place) for place in range(self.taps)]
        found = [(0, 0)]
        for axis in self.transposed:
            more = [axis.tap_place(tap) for tap in range(axis.taps)]
            found = [(p * axis.stride + q, i * axis.window + j) for (p, i), (q, j) in product(found, more)]
        return found


@dataclass(frozen=True)
class PackedLayout:
    """Where a kernel expects each weight.

    A group's filters are cut into tiles, and the weights of a tile's filters lie side by side, in rows. A slot is a tap
    of a direct kernel, or a product of Winograd's. In a tile of `size` filters from `first` on, filter f's weight is at

        group × by_group + first × by_filter + offset + (row + channel × by_channel + column) × size + f - first

    where (offset, row) are the slot's `starts`, and the column counts the taps that a Winograd kernel leaves direct.
    """

    elements: int
    tile_size: int
    pads_last_tile: bool  # If not, the tiles cover the filters exactly, and differ in size by one at most.
    by_group: int
    by_filter: int
    by_channel: int
    starts: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Extent:
    """The sizes of a convolution that change from one input to the next, and that kernels take as arguments."""

    batch: int
    input: tuple[int, ...]
    output: tuple[int, ...]  # in windows, each of which makes several outputs in a transposed layer
    pad_before: tuple[int, ...]  # The padding after the end follows from the sizes.

    @property
    def voxels(self) -> int:
        return self.batch * math.prod(self.output)

    def arguments(self, x: Tensor, y: Tensor) -> Arguments:
        sizes = {"input": self.input, "output": self.output, "result": y.shape[2:], "pad_before": self.pad_before}
        return {"x": x, "y": y, **sizes}


def is_pointwise(layer: Layer, extent: Extent) -> bool:
    """Tell whether each voxel of the result comes from the same voxel of the input, and from no other."""
    is_plain = layer.taps == 1 and layer.stride == layer.phases == (1, 1, 1)
    return is_plain and extent.input == extent.output and not any(extent.pad_before)


class Operands:
    """The arguments that every convolution kernel takes."""

    def __init__(self, k: Builder, layer: Layer) -> None:
        self._k, self._layer = k, layer
        self.x, self.y = (
            TensorArgument.argument(k, "x", 5, layer.source, k.dtype),
            TensorArgument.argument(k, "y", 5, layer.result),
        )
        self.input, self.output, self.pad_before = (
            k.argument_list(name, 3) for name in ("input", "output", "pad_before")
        )
        self.result = k.argument_list("result", 3) if layer.transposed else self.output
        self.weights, self.bias = k.pointer("weights"), k.pointer("bias")

    def input_stage(self, sample: Int, channel: Index, lanes_are_channels: bool) -> InputStage:
        """Return a function that applies any prologue to a vector from this channel, and keeps masked lanes zero."""
        if not self._layer.prologue:
            return lambda value, _: value
        function = self._layer.prologue.at(self._k, "prologue", sample, channel, lanes_are_channels)
        return lambda value, mask: function(value).where(mask, 0)


@dataclass(frozen=True)
class RegisterTile:
    """A micro-kernel's accumulators: `scalars` broadcast values, each times `vectors` vectors."""

    scalars: int
    vectors: int


@dataclass(frozen=True)
class ConvSchedule(Schedule):
    """One way to compute a layer. Schedules differ in speed and rounding only."""

    layer: Layer
    tile: RegisterTile

    vector_axis: ClassVar[int]

    @property
    def source_axis(self) -> int:
        """The axis along which x must be contiguous."""
        return self.vector_axis

    @property
    def result_axis(self) -> int:
        """The axis along which y must be contiguous."""
        return self.vector_axis

    @property
    def output_layer(self) -> Layer:
        """The layer as its tasks and its output stage see it. A kernel whose vectors run across groups has just one."""
        return self.layer

    @property
    def panel_width(self) -> int:
        """The number of filters that the micro-kernel takes at once, if its vectors run along the filters."""
        return self.tile.vectors * self.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.output_layer.filters, self.panel_width)

    @property
    def moment_cells(self) -> int:
        return self.panels * self.panel_width if self.vector_axis == CHANNEL_AXIS else self.layer.filters * self.lanes

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def packed_layout(self) -> PackedLayout | None:
        """Return where the kernel expects each weight, or None if it reads them in C order as they are."""

    @abstractmethod
    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> KernelCall:
        """Return the kernel's call, whose tasks go group by group. `threads` may change the cut, but no bit of y."""

    @abstractmethod
    def cycles(self, extent: Extent) -> float:
        """Estimate the time on one core, without that of reading x and writing y."""

    @abstractmethod
    def input_loads(self, extent: Extent) -> float:
        """Return how many vectors pass through the kernel's input stage."""

    def multiply_adds(self, extent: Extent) -> float:
        """Count the kernel's multiply-adds that some output needs."""
        return extent.voxels * self.layer.groups * self.layer.channels * self.layer.filters * self.layer.products

    @property
    @abstractmethod
    def packed_weights(self) -> int:
        """About how many packed weights the kernel reads."""

    def arguments(self, extent: Extent, x: Tensor, y: Tensor) -> Arguments:
        """Return the arguments of `Operands`, and whether stores bypass the caches, which needs aligned groups."""
        layer = self.output_layer
        is_aligned = self.result_axis == WIDTH_AXIS or layer.groups == 1 or layer.filters % self.lanes == 0
        return {**extent.arguments(x, y), "stream": int(is_aligned and y.can_stream(self.result_axis, self.lanes))}

    def new_launch(self, tasks: int, arguments: Arguments, sections: Mapping[str, int]) -> KernelCall:
        cells = 2 * self.moment_cells * 8 // self.dtype.itemsize if self.layer.moments else 0
        return KernelCall(self, tasks, arguments, {**sections, "moments": cells})

    def launch_blocks(
        self, grid: Sequence[int], threads: int, arguments: Arguments, sections: Mapping[str, int]
    ) -> KernelCall:
        """Return a call in which each group has this grid of blocks, and a task takes a run of them. See `each_run`."""
        blocks, groups = math.prod(grid), self.output_layer.groups
        run = even_share(blocks, groups * blocks // (2 * TASKS_PER_THREAD * threads))
        runs = ceil_div(blocks, run)
        return self.new_launch(groups * runs, {**arguments, "grid": grid, "runs": (runs, run, blocks)}, sections)


@contextmanager
def each_run(k: Builder) -> Iterator[tuple[Int, Int, Int, Int]]:
    """Emit the loop over tasks. Yield the task, its group, and the start and stop of its run of blocks."""
    runs, run, blocks = k.argument_list("runs", 3)
    with k.denormals_flushed(), k.tasks() as task:
        group, index = task.digits(runs)
        yield task, group, index * run, ((index + 1) * run).min(blocks)

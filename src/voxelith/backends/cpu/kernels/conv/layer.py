"""A convolution as its kernels see it: always three spatial axes, with tensors indexed (n, c, z, y, x)."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, TypeAlias

import numpy as np

from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Vector
from voxelith.backends.cpu.kernels.conv.fused_chains import FusedChain
from voxelith.backends.cpu.schedule import Arguments, KernelCall, Schedule, TensorArgument
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import Array, DType
from voxelith.shapes.rounding import ceil_div, even_share

CHANNEL_AXIS, WIDTH_AXIS = 1, 4

InputStage: TypeAlias = Callable[[Vector, Condition | None], Vector]

_TASKS_PER_THREAD = 32
_NOMINAL_THREADS = 16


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

    def uses(self, phase: Int, place: Index) -> Condition:
        return (phase + self.lead - place * self.stride).within(self.taps)


@dataclass(frozen=True)
class Layer:
    """What kernels are specialised on. `channels` and `filters` are those of one group."""

    groups: int
    channels: int
    filters: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    # What x and y are stored as, if not as the floats of the arithmetic.
    source: DType | None = None
    result: DType | None = None
    transposed: tuple[TransposedAxis, ...] = ()  # If it is transposed. Its kernel is then the window.
    prologue: FusedChain | None = None  # Padding is zero after it.
    epilogue: FusedChain | None = None
    moments: bool = False  # Each task writes each filter's sum and sum of squares to its row of "records".
    head: str | None = None  # "softmax" or "argmax"

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def phases(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self.transposed) or (1, 1, 1)

    @property
    def products(self) -> int:
        """For each window, channel and filter."""
        return math.prod(axis.taps for axis in self.transposed) if self.transposed else self.taps

    @property
    def plain(self) -> "Layer":
        return replace(self, result=None, prologue=None, epilogue=None, moments=False, head=None)

    @property
    def is_repairable(self) -> bool:
        """A NaN among its sums reaches y and nothing else."""
        return not self.moments and not self.head and (self.epilogue is None or self.epilogue.formula.keeps_nan)

    def by_phase(self, weights: Array) -> Array:
        """(groups, filters, channels, *taps) as (groups, phases, filters, channels, *kernel)."""
        if not self.transposed:
            return weights[:, None]
        result = np.zeros((self.groups, math.prod(self.phases), *weights.shape[1:3], *self.kernel), weights.dtype)
        for index, phases in enumerate(product(*map(range, self.phases))):
            pairs = list(zip(self.transposed, phases, strict=True))
            taps = (slice((phase + axis.lead) % axis.stride, None, axis.stride) for axis, phase in pairs)
            z, y, x = (slice(axis.places(phase).start, axis.places(phase).stop) for axis, phase in pairs)
            result[:, index, :, :, z, y, x] = weights[:, :, :, *taps][..., ::-1, ::-1, ::-1]
        return result


@dataclass(frozen=True)
class Extent:
    """What changes from scan to scan."""

    batch: int
    input: tuple[int, ...]
    output: tuple[int, ...]  # windows, of which a transposed layer makes several outputs each
    pad_before: tuple[int, ...]  # The padding after the end follows from the sizes

    @property
    def voxels(self) -> int:
        return self.batch * math.prod(self.output)

    def arguments(self, x: Tensor, y: Tensor) -> Arguments:
        sizes = {"input": self.input, "output": self.output, "result": y.shape[2:], "pad_before": self.pad_before}
        return {"x": x, "y": y, **sizes}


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

    def input_stage(self, sample: Int, channel: Index, across: bool) -> InputStage:
        """For what was loaded from this channel under a mask, which it applies again."""
        if not self._layer.prologue:
            return lambda value, _: value
        function = self._layer.prologue.at(self._k, "prologue", sample, channel, across)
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
        """x must be contiguous along it."""
        return self.vector_axis

    @property
    def result_axis(self) -> int:
        """y must be contiguous along it."""
        return self.vector_axis

    @property
    def panel_width(self) -> int:
        """With vectors along the filters: how many the micro-kernel takes at once."""
        return self.tile.vectors * self.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.layer.filters, self.panel_width)

    @property
    def moment_cells(self) -> int:
        return self.panels * self.panel_width if self.vector_axis == CHANNEL_AXIS else self.layer.filters * self.lanes

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def pack(self, weights: Array) -> Array:
        """(groups, filters, channels, *kernel) weights, in the form and order that the kernel reads them."""

    def packing(self, weights: Tensor) -> KernelCall | None:
        """A kernel that does as `pack`, into a tensor of its own, "packed"."""
        return None

    @abstractmethod
    def launch(self, extent: Extent, x: Tensor, y: Tensor, threads: int) -> KernelCall:
        """`threads` may change how the work is cut, but never a bit of the result. Tasks go group by group."""

    @abstractmethod
    def cycles(self, extent: Extent) -> float:
        """The estimated time on one core, without reading x and writing y."""

    @abstractmethod
    def input_loads(self, extent: Extent) -> float:
        """How many vectors pass through its input stage."""

    def multiply_adds(self, extent: Extent) -> float:
        """Those of its products that some output needs."""
        return extent.voxels * self.layer.groups * self.layer.channels * self.layer.filters * self.layer.products

    @property
    @abstractmethod
    def packed_weights(self) -> int:
        """About how many elements `pack` returns."""

    def enough_tasks(self, threads: int) -> int:
        """Moments are summed task by task, so their tasks cannot depend on the threads."""
        return _TASKS_PER_THREAD * (_NOMINAL_THREADS if self.layer.moments else threads)

    def arguments(self, extent: Extent, x: Tensor, y: Tensor) -> Arguments:
        """Those of `Operands`, and whether stores bypass the caches. For that each group must begin a vector."""
        is_aligned = self.result_axis == WIDTH_AXIS or self.layer.groups == 1 or self.layer.filters % self.lanes == 0
        return {**extent.arguments(x, y), "stream": int(is_aligned and y.can_stream(self.result_axis, self.lanes))}

    def new_launch(self, tasks: int, arguments: Arguments, sections: Mapping[str, int]) -> KernelCall:
        cells = 2 * self.moment_cells * 8 // self.dtype.itemsize if self.layer.moments else 0
        return KernelCall(self, tasks, arguments, {**sections, "moments": cells})

    def launch_blocks(
        self, grid: Sequence[int], threads: int, arguments: Arguments, sections: Mapping[str, int]
    ) -> KernelCall:
        """Each group has this grid of blocks, and a task takes a run of them. See `each_run`."""
        blocks, groups = math.prod(grid), self.layer.groups
        run = even_share(blocks, groups * blocks // self.enough_tasks(2 * threads))
        runs = ceil_div(blocks, run)
        return self.new_launch(groups * runs, {**arguments, "grid": grid, "runs": (runs, run, blocks)}, sections)


@contextmanager
def each_run(k: Builder) -> Iterator[tuple[Int, Int, Int, Int]]:
    """The task, its group, and its first and last blocks as for `range`."""
    runs, run, blocks = k.argument_list("runs", 3)
    with k.denormals_flushed(), k.tasks() as task:
        group, index = task.digits(runs)
        yield task, group, index * run, ((index + 1) * run).min(blocks)

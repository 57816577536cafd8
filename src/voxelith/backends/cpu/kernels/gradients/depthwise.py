"""The weight gradient of a depthwise convolution, which has one filter for each channel. Vectors run along the width.

It walks down a column of vectors. Each row of x meets the last few rows of dy, which stay in registers.
"""

from contextlib import nullcontext
from dataclasses import dataclass

from voxelith.backends.common.reducers import SUM
from voxelith.backends.cpu.builder import Builder, Condition, Int, Pointer, Variable
from voxelith.backends.cpu.kernels.blocks import cut, each_block
from voxelith.backends.cpu.kernels.conv.layer import Extent, Layer
from voxelith.backends.cpu.kernels.gradients.totals import LONGEST_SUM
from voxelith.backends.cpu.kernels.reducers import across_lanes
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument, section
from voxelith.backends.cpu.targets import Target
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, DType
from voxelith.shapes.rounding import ceil_div, even_share


def suits_depthwise(target: Target, layer: Layer) -> bool:
    is_plain = layer.stride[1:] == (1, 1) and layer.dilation[1] == 1
    return is_plain and layer.channels == layer.filters == 1 and 2 * layer.kernel[1] + 2 <= target.registers


@dataclass(frozen=True)
class DepthwiseGradient(Schedule):
    layer: Layer
    sums: DType

    may_use_winograd = False

    def describe(self) -> str:
        return "weight gradient, depthwise"

    @property
    def _together(self) -> int:
        """The number of taps along the width whose sums fit in registers together."""
        _, height, width = self.layer.kernel
        return even_share(width, (self.target.registers - 2) // height - 1)

    def multiply_adds(self, extent: Extent) -> int:
        return extent.voxels * self.layer.taps

    def cycles(self, extent: Extent) -> float:
        return self.multiply_adds(extent) / self.lanes

    def launch(self, extent: Extent, x: Tensor, dy: Tensor, sums: Tensor) -> KernelCall:
        planes, shares = extent.batch * extent.output[0], sums.shape[0]
        tasks, blocks = cut([shares * (share := ceil_div(planes, shares)), x.shape[1]], [share, 1])
        arguments = {**extent.arguments(x, dy), **blocks, "sums": sums, "planes": planes}
        return KernelCall(self, tasks, arguments, {"totals": self.layer.taps * self.lanes * 8 // self.dtype.itemsize})

    def generate(self, k: Builder) -> None:
        layer, totals = self.layer, section(k, "totals", FLOAT64)
        x = TensorArgument.argument(k, "x", 6, layer.source, self.dtype)
        dy = TensorArgument.argument(k, "y", 6, layer.result, self.dtype)
        inputs, outputs, before = (k.argument_list(name, 3) for name in ("input", "output", "pad_before"))
        depth, height, width = layer.kernel
        with k.denormals_flushed(), each_block(k, 2) as block:
            first, channel = block.starts
            with k.loop(layer.taps) as tap:
                (totals + tap * k.lanes).store(k.vector(0, FLOAT64))
            with k.loop(first, (first + block.counts[0]).min(k.argument("planes"))) as plane, k.loop(depth) as tap:
                n, z = plane.digits(outputs[0])
                source = z * layer.stride[0] + tap * layer.dilation[0] - before[0]
                with (
                    k.when(source.within(inputs[0])),
                    k.loop(0, outputs[1], LONGEST_SUM) as top,
                    k.loop(0, outputs[2], k.lanes) as column,
                ):
                    rows, left = (outputs[1] - top).min(LONGEST_SUM), column - before[2]
                    is_inside = (left > -1) & (left + ((width - 1) * layer.dilation[2] + k.lanes) <= inputs[2])
                    for is_whole in k.cases(is_inside & (column + k.lanes <= outputs[2])):
                        for start in range(0, width, self._together):
                            self._walk(
                                x.at(n, channel, 0, source) + left,
                                dy.at(n, channel, 0, z, top) + column,
                                (top - before[1], rows),
                                None if is_whole else (left, outputs[2] - column),
                                range(start, min(start + self._together, width)),
                                totals + tap * (height * width * k.lanes),
                            )
            sums = TensorArgument.argument(k, "sums", 4, self.sums).at(block.numbers[0], channel)
            with k.loop(layer.taps) as tap:
                (sums + tap).store(across_lanes(SUM, [(totals + tap * k.lanes).load()])[0], step=0)

    def _walk(
        self, x: Pointer, dy: Pointer, rows: tuple[Int, Int], edge: tuple[Int, Int] | None, taps: range, totals: Pointer
    ) -> None:
        """Walk down one column of vectors, and add the sums for these taps of the width to the totals.

        `rows` holds the first row of x and the number of rows of dy. At a border, `edge` holds the first column of x
        and the number of lanes of dy that exist.
        """
        k, (top, count), (_, height, width) = x.k, rows, self.layer.kernel
        inputs, (x_step, dy_step) = k.argument_list("input", 3), (k.argument_list(f"{n}.strides", 6) for n in "xy")
        shifts = [tap * self.layer.dilation[2] for tap in taps]
        masks: list[Condition | None] = [
            edge and k.mask(0 - edge[0] - shift, (inputs[2] - edge[0] - shift).min(edge[1])) for shift in shifts
        ]
        sums = [[Variable(k.vector(0)) for _ in taps] for _ in range(height)]
        recent = [Variable(k.vector(0)) for _ in range(height)]

        def step(row: Int, is_regular: bool) -> None:
            for older, newer in zip(recent[:0:-1], recent[-2::-1], strict=True):
                older.value = newer.value
            with nullcontext() if is_regular else k.when(row < count):
                (dy + (row * dy_step[4] + dy_step[3])).prefetch(2)
                recent[0].value = (dy + row * dy_step[4]).load(edge and k.mask(0, edge[1]))
            with nullcontext() if is_regular else k.when((top + row).within(inputs[1])):
                source = x + (top + row) * x_step[4]
                (source + x_step[3]).prefetch(2)
                for column, (shift, mask) in enumerate(zip(shifts, masks, strict=True)):
                    value = (source + shift).load(mask)
                    for back, (gradient, own) in enumerate(zip(recent, sums, strict=True)):
                        total = value.fma(gradient.value, own[column].value)
                        # A row of dy that does not exist is skipped, not taken as zero, because x may not be finite.
                        own[column].value = (
                            total if is_regular else (row - back).within(count).select(total, own[column].value)
                        )

        end = count + (height - 1)
        start = (0 - top).max(height - 1).min(end)
        stop = count.min(inputs[1] - top).max(start)
        for bounds, is_regular in (((k.index(0), start), False), ((start, stop), True), ((stop, end), False)):
            with k.loop(*bounds) as row:
                step(row, is_regular)
        for back, own in enumerate(sums):
            for tap, total in zip(taps, own, strict=True):
                place = totals + (back * width + tap) * k.lanes
                place.store(place.load() + total.value.astype(FLOAT64))

"""Lowers convolutions, their adjoints and matrix products to layers, and chooses a kernel for each."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from voxelith.backends.common.placement import fastest_axis
from voxelith.backends.cuda.conv import weight_gradient
from voxelith.backends.cuda.conv.direct import add_direct
from voxelith.backends.cuda.conv.layer import (
    DEPTH,
    SPATIAL,
    Epilogue,
    Layer,
    WindowAxis,
    lifted_data,
    lifted_weights,
    spatial_axes,
)
from voxelith.backends.cuda.conv.product import add_product
from voxelith.backends.cuda.elementwise import add_copy
from voxelith.backends.cuda.layouts import channels_last
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.ops.conv import Conv, ConvTranspose, WeightGradient
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, DType

_MOST_DIRECT_WEIGHTS = 4  # for each group and tap. With so few, the tensor cores would multiply little but zeros.


def is_direct(groups: int, channels: int, filters: int, dtype: DType) -> bool:
    """Tell whether a layer should use plain FMAs. `channels` and `filters` count those of all groups."""
    return dtype == FLOAT64 or channels == groups > 1 or channels * filters <= _MOST_DIRECT_WEIGHTS * groups**2


def result_tensor(op: Conv | ConvTranspose, x: Tensor, shape: tuple[int, ...], dtype: DType) -> Tensor:
    if is_direct(op.groups, x.shape[1], shape[1], dtype) and fastest_axis(x) != 1:
        return Tensor.dense(shape, dtype)
    return channels_last(shape, dtype, pitch=None if op.groups == 1 else shape[1])


def add_convolution(
    builder: PlanBuilder, op: Conv | ConvTranspose, x: Tensor, w: Tensor, y: Tensor, output: Epilogue
) -> None:
    layer = _layer(builder, op, x, w, y)
    output = output.viewed(lambda operand: lifted_data(operand.broadcast(y.shape), op.groups))
    if isinstance(op, Conv):
        return _add_layer(builder, layer, output)
    # This is the adjoint of a convolution from y to x.
    forward = _layer(builder, op, y, w, x)
    for phase in product(*(_phases(forward.windows[axis], op, axis, len(x.shape)) for axis in SPATIAL)):
        outputs, taps, windows = zip(*phase, strict=True)
        w = _spatial(taps, forward.w.transpose([0, 2, 1, *SPATIAL]))
        part = replace(layer, w=w, y=_spatial(outputs, layer.y), windows=dict(zip(SPATIAL, windows, strict=True)))
        _add_layer(builder, part, output.viewed(partial(_spatial, outputs)))


def add_weight_gradient(builder: PlanBuilder, op: WeightGradient, x: Tensor, dy: Tensor, dw: Tensor) -> None:
    _add_gradient(builder, _layer(builder, op, x, dw, dy))


def add_row_products(builder: PlanBuilder, left: Tensor, right: Tensor, y: Tensor) -> None:
    """Add a batch of matrix products, with a group for each matrix.

    Long sums are computed as a weight gradient, and others as a convolution with one tap.
    """

    def as_data(x: Tensor) -> Tensor:
        return x.with_unit_axes(2, 2).with_unit_axes(0)

    def layer(x: Tensor, w: Tensor, y: Tensor) -> Layer:
        windows = dict(zip(SPATIAL, (WindowAxis(), WindowAxis(), WindowAxis(x.shape[2], x.shape[2])), strict=True))
        return Layer(as_data(x), w.with_unit_axes(3, 3), as_data(y), windows, builder.algorithm == "tf32")

    if left.shape[2] > weight_gradient.LONGEST_SUM:
        _add_gradient(builder, layer(right, y, left))
    else:
        _add_layer(builder, layer(left.transpose([0, 2, 1]), right, y.transpose([0, 2, 1])), Epilogue())


def _is_direct(layer: Layer, dtype: DType) -> bool:
    return is_direct(layer.groups, layer.groups * layer.channels, layer.groups * layer.filters, dtype)


def _add_layer(builder: PlanBuilder, layer: Layer, output: Epilogue) -> None:
    (add_direct if _is_direct(layer, layer.y.dtype) or not layer.x.size else add_product)(builder, layer, output)


def _add_gradient(builder: PlanBuilder, layer: Layer) -> None:
    if not layer.x.size or not layer.y.size:
        add_copy(builder, Tensor.of(0, layer.w.dtype), layer.w)
    elif _is_direct(layer, layer.w.dtype):
        weight_gradient.add_direct_gradient(builder, layer)
    else:
        weight_gradient.add_product_gradient(builder, layer)


def _layer(builder: PlanBuilder, op: Conv | ConvTranspose | WeightGradient, x: Tensor, w: Tensor, y: Tensor) -> Layer:
    windows = {axis: WindowAxis() for axis in SPATIAL}
    for index, axis in enumerate(spatial_axes(len(x.shape))):
        along, (inputs, outputs, kernel) = op.window.axis(index), (t.shape[2 + index] for t in (x, y, w))
        windows[axis] = WindowAxis.of(
            inputs, outputs, kernel, along.stride, along.dilation, along.pads(inputs, kernel)[0]
        )
    asked = {builder.algorithm, op.algorithm}
    x, w, y = lifted_data(x, op.groups), lifted_weights(w, op.groups), lifted_data(y, op.groups)
    return Layer(x, w, y, windows, "tf32" in asked and "direct" not in asked)


def _phases(window: WindowAxis, op: ConvTranspose, axis: int, rank: int) -> Iterator[tuple[range, range, WindowAxis]]:
    """Yield the phases of an undilated window's adjoint: outputs a stride apart, their taps and their window."""
    axes = spatial_axes(rank)
    stride = op.window.axis(axes.index(axis)).stride if axis in axes else 1
    for first in range(min(stride, window.inputs)):
        outputs = range(first, window.inputs, stride)
        taps = range((first + window.before) % stride, window.kernel, stride)
        before = (taps[-1] - first - window.before) // stride
        yield outputs, taps[::-1], WindowAxis(window.outputs, len(outputs), len(taps), before=before)


def _spatial(ranges: tuple[range, ...], x: Tensor) -> Tensor:
    return x.slice([*map(range, x.shape[:DEPTH]), *ranges])

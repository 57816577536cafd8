"""Pooling, regions of interest, resizing and sampling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from voxelith.arguments import (
    each,
    finite_number,
    flag,
    is_channels_last,
    one_of,
    positive_number,
    size_or_name,
    whole_number,
    whole_numbers,
)
from voxelith.errors import ArgumentError
from voxelith.functional.calling import Operand, Out, operator
from voxelith.functional.values import build, elementwise
from voxelith.ops.arithmetic import Abs, Multiply
from voxelith.ops.axis_maps import COORDINATES, CUBIC_COEFFICIENT, ROUNDINGS
from voxelith.ops.grid_sample import MODES, PADDING_MODES, GridSample
from voxelith.ops.pool import Adaptive, AvgPool, LpPool, MaxPool, SumPool, Windows
from voxelith.ops.resize import Resize
from voxelith.ops.roi import RoiAlign, RoiPool
from voxelith.ops.window import PaddingArgument, PerAxis, Window
from voxelith.shapes import Dim

_DEFAULT_COORDINATES = {"nearest": "asymmetric", "nearest-exact": "tf_half_pixel_for_nn"} | dict.fromkeys(
    ("linear", "bilinear", "trilinear", "cubic", "bicubic"), "half_pixel"
)


@operator
def max_pool(
    x: Operand,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool | str = False,
    return_indices: bool = False,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Return the largest element of each window. NaN beats any number, and the first element wins a tie.

    `stride` is `kernel_size` by default. `padding` is as for `conv`, or "same_end" to put it all at the end.
    `ceil_mode=True` keeps a last window that overhangs, if it begins inside the input; "full" keeps it in any case.
    `return_indices` also returns where each maximum came from, as a row-major index along x's spatial axes.
    """
    cells = _windows("max_pool", kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool("max_pool", x, cells, return_indices, layout)


@operator
def avg_pool(
    x: Operand,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool | str = False,
    count_include_pad: bool = True,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Return the mean of each window. The windows are as for `max_pool`.

    With `count_include_pad`, the divisor counts the padding, but never the part of a window that overhangs the padding.
    """
    cells = _windows("avg_pool", kernel_size, stride, padding, dilation, ceil_mode)
    counts_padding = flag("avg_pool", "count_include_pad", count_include_pad)
    return build(AvgPool(cells, counts_padding, channels_last=is_channels_last("avg_pool", layout)), x=x)


@operator
def sum_pool(
    x: Operand,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool | str = False,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Return the sum of each window. The windows are as for `max_pool`."""
    cells = _windows("sum_pool", kernel_size, stride, padding, dilation, ceil_mode)
    return build(SumPool(cells, channels_last=is_channels_last("sum_pool", layout)), x=x)


@operator
def lp_pool(
    x: Operand,
    norm_type: float,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool | str = False,
    absolute: bool = True,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Return (Σ |x|^p)^(1/p) over each window, where p is `norm_type`. The windows are as for `max_pool`.

    `absolute=False` leaves out the absolute value, as MXNet, Paddle and PyTorch do. An odd root is then real.
    """
    cells = _windows("lp_pool", kernel_size, stride, padding, dilation, ceil_mode)
    return _lp_pool("lp_pool", x, cells, norm_type, absolute, layout)


@operator
def adaptive_max_pool(
    x: Operand,
    output_size: int | Sequence[int | None],
    *,
    return_indices: bool = False,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Cut the spatial axes into `output_size` bins, and return the largest element of each.

    Bins overlap where they do not divide an axis evenly. None in `output_size` keeps an axis's size.
    """
    return _max_pool("adaptive_max_pool", x, _bins("adaptive_max_pool", output_size), return_indices, layout)


@operator
def adaptive_avg_pool(
    x: Operand, output_size: int | Sequence[int | None], *, layout: str = "channels_first", out: Out = None
) -> Any:
    """Return the mean of each bin. The bins are as for `adaptive_max_pool`."""
    cells = _bins("adaptive_avg_pool", output_size)
    return build(AvgPool(cells, channels_last=is_channels_last("adaptive_avg_pool", layout)), x=x)


@operator
def global_max_pool(
    x: Operand, *, return_indices: bool = False, layout: str = "channels_first", out: Out = None
) -> Any:
    """Return the largest element of each channel. The spatial axes remain, with size 1."""
    return _max_pool("global_max_pool", x, Adaptive(1), return_indices, layout)


@operator
def global_avg_pool(x: Operand, *, layout: str = "channels_first", out: Out = None) -> Any:
    """Return the mean of each channel. The spatial axes remain, with size 1."""
    return build(AvgPool(Adaptive(1), channels_last=is_channels_last("global_avg_pool", layout)), x=x)


@operator
def global_sum_pool(x: Operand, *, layout: str = "channels_first", out: Out = None) -> Any:
    """Return the sum of each channel. The spatial axes remain, with size 1."""
    return build(SumPool(Adaptive(1), channels_last=is_channels_last("global_sum_pool", layout)), x=x)


@operator
def global_lp_pool(
    x: Operand, norm_type: float, *, absolute: bool = True, layout: str = "channels_first", out: Out = None
) -> Any:
    """Apply `lp_pool` to the whole of each channel. The spatial axes remain, with size 1."""
    return _lp_pool("global_lp_pool", x, Adaptive(1), norm_type, absolute, layout)


@operator
def roi_pool(
    x: Operand,
    boxes: Operand,
    output_size: PerAxis,
    *,
    spatial_scale: float = 1.0,
    bad_batch: str = "error",
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Return the largest element in each bin of each box, as (boxes, channels, *output_size). An empty bin gives 0.

    A box is [batch, x1, y1, x2, y2] or [batch, x1, y1, z1, x2, y2, z2], x being the last axis. Its corners are scaled
    and rounded, and both belong to it. A batch index that x lacks is an error, or with `bad_batch="zeros"` gives zeros.
    """
    return build(RoiPool(**_roi_options("roi_pool", output_size, spatial_scale, bad_batch, layout)), x=x, boxes=boxes)


@operator
def roi_align(
    x: Operand,
    boxes: Operand,
    output_size: PerAxis,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    mode: str = "avg",
    position_sensitive: bool = False,
    bad_batch: str = "error",
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Return the mean of linearly interpolated samples in each bin of each box. Boxes are given as for `roi_pool`.

    A bin has `sampling_ratio` samples along each axis, or by default enough to be at most a cell apart. `aligned`
    shifts the box by half a cell, so that cell i spans i to i + 1; without it, a side is at least one cell long.
    `mode="max"` takes the largest sample, and "max_corner" the largest weighted corner, as ONNX does.
    With `position_sensitive`, bin b of output channel c reads input channel c × bins + b.
    """
    op = RoiAlign(
        **_roi_options("roi_align", output_size, spatial_scale, bad_batch, layout),
        samples=max(whole_number("roi_align", "sampling_ratio", sampling_ratio, -1), 0),
        aligned=flag("roi_align", "aligned", aligned),
        mode=one_of("roi_align", "mode", mode, ("avg", "max", "max_corner")),
        position_sensitive=flag("roi_align", "position_sensitive", position_sensitive),
    )
    return build(op, x=x, boxes=boxes)


@operator
def resize(
    x: Operand,
    size: int | Sequence[int | Dim] | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    coordinates: str | None = None,
    nearest_mode: str = "floor",
    layout: str = "channels_first",
    out: Out = None,
    cubic_coeff_a: float = CUBIC_COEFFICIENT,
    exclude_outside: bool = False,
) -> Any:
    """Resize x to a spatial `size`, or to floor(its size × `scale_factor`), with no antialiasing.

    `mode` is "nearest", "nearest-exact", "linear" (or "bilinear" or "trilinear") or "cubic" (or "bicubic"), which by
    default place their samples as in PyTorch. `coordinates` and `nearest_mode` take ONNX's coordinate and rounding
    modes instead. The cubic mode has ONNX's options too: `cubic_coeff_a`, from -3 to 0, is the kernel's slope one cell
    from its centre, and `exclude_outside` leaves out the cells beyond a border, which otherwise repeat the last one.
    """
    if (size is None) == (scale_factor is None):
        raise ArgumentError(f"resize takes either size or scale_factor, but got {size} and {scale_factor}.")
    if flag("resize", "align_corners", align_corners) and coordinates not in (None, "align_corners"):
        raise ArgumentError(f"resize: align_corners contradicts coordinates={coordinates!r}.")
    default = _DEFAULT_COORDINATES[one_of("resize", "mode", mode, _DEFAULT_COORDINATES)]
    scale = partial(positive_number, "resize", "scale_factor")
    coefficient = finite_number("resize", "cubic_coeff_a", cubic_coeff_a, -3, 0)
    op = Resize(
        None
        if size is None
        else each(size, partial(size_or_name, "resize", 1)) or whole_number("resize", "size", size, 1),
        None if scale_factor is None else each(scale_factor, scale) or scale(scale_factor),
        "align_corners" if align_corners else one_of("resize", "coordinates", coordinates or default, COORDINATES),
        one_of("resize", "nearest_mode", nearest_mode, ROUNDINGS) if "nearest" in mode else None,
        coefficient if "cubic" in mode else None,
        flag("resize", "exclude_outside", exclude_outside) and "cubic" in mode,
        channels_last=is_channels_last("resize", layout),
    )
    return build(op, x=x)


@operator
def grid_sample(
    x: Operand,
    grid: Operand,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    *,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Sample an image or a volume at the positions in a grid, as PyTorch's function of this name does.

    The grid is (batch, *output sizes, 2 or 3), and the result is (batch, channels, *output sizes). A position is
    (x, y) or (x, y, z), x being the last axis. -1 and 1 are an axis's outer edges or, with `align_corners`, the centres
    of its first and last cells. `mode` is "bilinear" (in 3-D too), "nearest" or, in 2-D, "bicubic". `padding_mode` says
    what lies outside: "zeros", the "border" or a "reflection". A coordinate that is NaN gives NaN.
    """
    op = GridSample(
        one_of("grid_sample", "mode", mode, MODES),
        one_of("grid_sample", "padding_mode", padding_mode, PADDING_MODES),
        align_corners is not None and flag("grid_sample", "align_corners", align_corners),
        channels_last=is_channels_last("grid_sample", layout),
    )
    return build(op, x=x, grid=grid)


def _windows(
    where: str, kernel_size: object, stride: object, padding: object, dilation: object, ceil_mode: object
) -> Windows:
    kernel = whole_numbers(where, "kernel_size", kernel_size, 1)
    if isinstance(ceil_mode, str):
        rounding = one_of(where, "ceil_mode", ceil_mode, ("floor", "ceil", "full"))
    else:
        rounding = "ceil" if flag(where, "ceil_mode", ceil_mode) else "floor"
    return Windows(kernel, Window.parse(where, kernel if stride is None else stride, padding, dilation), rounding)


def _bins(where: str, output_size: object) -> Adaptive:
    def size(given: object) -> int:
        return whole_number(where, "output_size", given, 1)

    return Adaptive(each(output_size, lambda given: None if given is None else size(given)) or size(output_size))


def _max_pool(where: str, x: Operand, cells: Windows | Adaptive, return_indices: object, layout: object) -> Any:
    indices = flag(where, "return_indices", return_indices)
    return build(MaxPool(cells, indices, channels_last=is_channels_last(where, layout)), x=x)


def _lp_pool(where: str, x: Operand, cells: Windows | Adaptive, p: object, absolute: object, layout: object) -> Any:
    signed = not flag(where, "absolute", absolute)
    if p == math.inf:
        floats = elementwise(Multiply(), a=x, b=1.0)
        return _max_pool(where, floats if signed else elementwise(Abs(), x=floats), cells, False, layout)
    op = LpPool(cells, positive_number(where, "norm_type", p), signed, channels_last=is_channels_last(where, layout))
    return build(op, x=x)


def _roi_options(where: str, output_size: object, scale: object, bad_batch: object, layout: object) -> dict[str, Any]:
    return {
        "size": whole_numbers(where, "output_size", output_size, 1),
        "scale": positive_number(where, "spatial_scale", scale),
        "skips_bad_batch": one_of(where, "bad_batch", bad_batch, ("error", "zeros")) == "zeros",
        "channels_last": is_channels_last(where, layout),
    }

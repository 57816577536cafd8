"""Convolution and its transpose, unfolding windows into columns and back, and matrix products."""

from collections.abc import Sequence
from typing import Any

from voxelith.arguments import is_channels_last, whole_numbers
from voxelith.functional.calling import Operand, Out, operator
from voxelith.functional.values import build
from voxelith.ops.columns import Fold, Unfold
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.linear import Linear
from voxelith.ops.matmul import MatMul
from voxelith.ops.window import PaddingArgument, PerAxis, Window


@operator
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    algorithm: str = "auto",
    out: Out = None,
) -> Any:
    """Convolve x along 1, 2 or 3 spatial axes. As in PyTorch, the kernel is not flipped.

    x is (batch, channels, *spatial), or (batch, *spatial, channels) with `layout="channels_last"`. weight is
    (filters, channels / groups, *kernel) either way, and bias is (filters,).

    `padding` is a number, one number for each axis, a (before, after) pair for each axis, "valid", "same" or
    "same_lower". The last two give ceil(size / stride) outputs, and put an odd cell after or before. `padding_mode`
    is "zeros" or any mode of `pad`.

    `algorithm="direct"` rules out Winograd's convolution, which is faster but keeps neither whole numbers nor zeros
    exact. "auto" is direct anyway for at most four channels a group, for whole-number weights and for float64.
    """
    op = Conv.parse(stride, padding, dilation, groups, layout, algorithm, padding_mode)
    return build(op, x=x, weight=weight, bias=bias)


@operator
def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_size: Sequence[int] | None = None,
    layout: str = "channels_first",
    algorithm: str = "auto",
    out: Out = None,
) -> Any:
    """Apply a transposed convolution: the gradient of `conv` with respect to its input, plus a bias.

    weight is (channels, filters / groups, *kernel).

    `padding` is cut from the result, and "same" gives size × stride. `output_padding` makes the result longer at the
    end of each axis, with computed values; `output_size` gives its spatial size instead.
    """
    op = ConvTranspose.parse(stride, padding, dilation, groups, layout, algorithm, output_padding, output_size)
    return build(op, x=x, weight=weight, bias=bias)


@operator
def unfold(
    x: Operand,
    kernel_size: PerAxis,
    *,
    dilation: PerAxis = 1,
    padding: PaddingArgument = 0,
    stride: PerAxis = 1,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Return every window of x as a column (im2col, vol2col).

    The result is (batch, channels × taps, windows), with the channel varying slowest. With the channels last, it is
    (batch, windows, channels × taps).
    """
    kernel, window = (
        whole_numbers("unfold", "kernel_size", kernel_size, 1),
        Window.parse("unfold", stride, padding, dilation),
    )
    return build(Unfold(kernel, window, channels_last=is_channels_last("unfold", layout)), x=x)


@operator
def fold(
    x: Operand,
    output_size: PerAxis,
    kernel_size: PerAxis,
    *,
    dilation: PerAxis = 1,
    padding: PaddingArgument = 0,
    stride: PerAxis = 1,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Sum columns into an image of spatial size `output_size` (col2im, col2vol). This is the adjoint of `unfold`.

    One number for `output_size` stands for as many axes as `kernel_size` has, or else for two, as in PyTorch.
    """
    kernel, window = (
        whole_numbers("fold", "kernel_size", kernel_size, 1),
        Window.parse("fold", stride, padding, dilation),
    )
    size = whole_numbers("fold", "output_size", output_size, 0)
    size = size if isinstance(size, tuple) else (size,) * (len(kernel) if isinstance(kernel, tuple) else 2)
    return build(Fold(kernel, window, size, channels_last=is_channels_last("fold", layout)), x=x)


@operator
def matmul(a: Operand, b: Operand, *, out: Out = None) -> Any:
    """Return the matrix product, with NumPy's rules for vectors and for broadcasting batches."""
    return build(MatMul(), a=a, b=b)


@operator
def linear(x: Operand, weight: Operand, bias: Operand | None = None, *, out: Out = None) -> Any:
    """Return x @ weight.T + bias, where weight is (outputs, inputs)."""
    return build(Linear(), x=x, weight=weight, bias=bias)

"""The spatial size of an operator's result, found by building the op on placeholder inputs.

Each function returns one number for one number, and a tuple for a sequence.
"""

from collections.abc import Callable
from typing import Any

from voxelith.arguments import is_sequence, listed, whole_numbers
from voxelith.functional.convolution import conv, conv_transpose
from voxelith.functional.pooling import max_pool
from voxelith.functional.values import Value, input
from voxelith.ops.window import PaddingArgument, PerAxis


def conv_output_size(
    size: PerAxis, kernel_size: PerAxis, *, stride: PerAxis = 1, padding: PaddingArgument = 0, dilation: PerAxis = 1
) -> Any:
    """Return the spatial size of the result of `conv`.

    That is floor((size + padding - dilation × (kernel_size - 1) - 1) / stride) + 1, where padding counts both sides.
    """
    return _output_size(size, kernel_size, lambda x, w: conv(x, w, stride=stride, padding=padding, dilation=dilation))


def conv_transpose_output_size(
    size: PerAxis,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Any:
    """Return the spatial size of the result of `conv_transpose`.

    That is (size - 1) × stride + dilation × (kernel_size - 1) + 1 - padding + output_padding, where padding counts both
    sides.
    """
    options: dict[str, Any] = {"padding": padding, "output_padding": output_padding, "dilation": dilation}
    return _output_size(size, kernel_size, lambda x, w: conv_transpose(x, w, stride=stride, **options))


def pool_output_size(
    size: PerAxis,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool | str = False,
) -> Any:
    """Return the spatial size of the result of `max_pool`: that of a convolution, rounded as `ceil_mode` says."""
    options: dict[str, Any] = {"padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return _output_size(size, kernel_size, lambda x, _: max_pool(x, kernel_size, stride=stride, **options))


def _output_size(size: PerAxis, kernel_size: PerAxis, apply: Callable[[Value, Value], Value]) -> Any:
    sizes, kernel = listed(size), whole_numbers("output size", "kernel_size", kernel_size, 1)
    kernel = kernel if isinstance(kernel, tuple) else (kernel,) * len(sizes)
    found = (apply(input("size", (1, 1, *sizes)), input("kernel_size", (1, 1, *kernel))).shape or ())[2:]
    return found if is_sequence(size) else found[0]

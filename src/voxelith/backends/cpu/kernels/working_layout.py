"""Layouts for tensors between convolutions."""

from voxelith.plan.tensor import CACHE_LINE, Tensor, odd_lines
from voxelith.shapes.rounding import ceil_div, round_up


def working_tensor(like: Tensor, channels_last: bool) -> Tensor:
    """Return a new tensor in a layout that suits convolutions. Either layout keeps a row's channels together."""
    _, channels, *outer, width = like.shape
    line = CACHE_LINE // like.dtype.itemsize

    def spread(stride: int) -> int:
        return odd_lines(stride, like.dtype) if stride > 16 * line else stride

    if channels_last:
        channel_stride, strides = 1, [width * channels, channels]
    else:
        channel_stride = round_up(width, line) if width > 2 * line else width
        strides = [spread(channels * channel_stride), 1]
    for size in reversed(outer):
        if len(strides) == len(outer) + 1 and strides[0] > 16 * line:
            # Planes are pairs of lines apart, so that a tensor which lags by one plane is aligned in 16 bits too.
            strides[0] = 2 * odd_lines(ceil_div(strides[0], 2), like.dtype)
        strides.insert(0, spread(size * strides[0]))
    return Tensor(like.shape, (strides[0], channel_stride, *strides[1:]), like.dtype)

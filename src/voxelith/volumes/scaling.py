"""Bringing a scan's values into the range that a network was trained on."""

from functools import partial

import numpy as np

from voxelith.errors import VolumeError
from voxelith.ir import Array
from voxelith.storage.boxes import Box, slices
from voxelith.storage.pieces import Mapped, Sliceable, pieces

SCALES = ("none", "minmax")


def min_max(volume: Sliceable, channel_axes: int) -> Sliceable:
    """Each channel, scaled to run from 0 to 1 as it is read. The volume has one leading axis of channels, or none."""
    dtype, spatial = np.result_type(volume.dtype, np.float32), tuple(range(channel_axes, len(volume.shape)))
    shape = (*volume.shape[:channel_axes], *[1] * len(spatial))
    lows, highs = np.full(shape, np.inf, dtype), np.full(shape, -np.inf, dtype)
    for box, piece in pieces(volume):
        channels = slices(box[:channel_axes])
        lows[channels] = np.minimum(lows[channels], piece.min(spatial, keepdims=True))
        highs[channels] = np.maximum(highs[channels], piece.max(spatial, keepdims=True))
    for index, (low, high) in enumerate(zip(lows.flat, highs.flat, strict=True)):
        which = f"channel {index} of the volume" if lows.size > 1 else "the volume"
        if not float(high) - float(low) <= float(np.finfo(dtype).max):
            raise VolumeError(f"Min-max scaling needs a finite range, but {which} runs from {low} to {high}.")
        if low == high:
            raise VolumeError(f"Min-max scaling needs a range, but every voxel of {which} is {low}.")
    return Mapped(volume, partial(_scaled, lows, highs - lows, channel_axes), dtype)


def _scaled(lows: Array, widths: Array, channel_axes: int, piece: Array, box: Box) -> Array:
    channels = slices(box[:channel_axes])
    shifted = piece - lows[channels]
    return np.divide(shifted, widths[channels], out=shifted)

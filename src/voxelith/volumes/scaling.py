"""Bringing a scan's values into the range that a network was trained on."""

import numpy as np

from voxelith.errors import VolumeError
from voxelith.ir import Array

SCALES = ("none", "minmax")


def min_max(volume: Array) -> Array:
    """Each channel of a (channels, i, j, k) volume, scaled to run from 0 to 1."""
    scaled = volume.astype(np.result_type(volume.dtype, np.float32))
    for index, channel in enumerate(scaled):
        which = f"channel {index} of the volume" if len(scaled) > 1 else "the volume"
        low, high = channel.min(), channel.max()
        if not float(high) - float(low) <= float(np.finfo(scaled.dtype).max):
            raise VolumeError(f"Min-max scaling needs a finite range, but {which} runs from {low} to {high}.")
        if low == high:
            raise VolumeError(f"Min-max scaling needs a range, but every voxel of {which} is {low}.")
        channel -= low
        channel /= high - low
    return scaled

"""Puts the mask that a caller gives, as a file, a volume or an array, on the grid of a case."""

import os
from pathlib import Path
from typing import Any

from voxelith.errors import VolumeError
from voxelith.volumes.arrays.pieces import Sliceable
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.joining import on_grid_of
from voxelith.volumes.reading import read_case
from voxelith.volumes.stored import Reading
from voxelith.volumes.volume import Volume


def open_mask(mask: Any, room: MemoryOrScratch, reading: Reading) -> Volume | None:
    """Return the mask as a volume. Corrections to the spacing and orientation of a scan's file apply to it too."""
    if isinstance(mask, str | os.PathLike):
        own = Reading(input_spacing=reading.input_spacing, input_orient=reading.input_orient)
        return read_case([Path(mask)], own, room)
    return mask if mask is None or isinstance(mask, Volume) else Volume(mask)


def on_grid(mask: Volume | None, source: Volume) -> Sliceable | None:
    if mask is None:
        return None
    if mask.is_series or len(mask.channels) > 1:
        raise VolumeError(f"A mask is one volume of one channel, and this one has the shape {mask.data.shape}.")
    return on_grid_of(source, mask, "the scan", "the mask").channels[0]

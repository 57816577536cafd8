"""What a caller may pass as a volume."""

import sys
from typing import Any

import numpy as np

from voxelith.errors import DTypeError, ShapeError
from voxelith.runtime.arrays import view_of
from voxelith.shapes.dtypes import is_supported
from voxelith.volumes.arrays.pieces import Sliceable


def is_dask_array(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))


def is_stored(array: object) -> bool:
    """Anything else is in memory, or is no array."""
    is_sliceable = all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__"))
    return is_sliceable and not hasattr(array, "__dlpack__") and isinstance(getattr(array, "dtype", None), np.dtype)


def as_sliceable(volume: Any) -> Sliceable:
    if not is_stored(volume):
        return view_of(volume, "The volume")
    if not is_supported(volume.dtype):
        raise DTypeError(f"The volume must be an array of real numbers, not {type(volume).__name__} ({volume.dtype}).")
    if not all(isinstance(size, int) for size in volume.shape):
        raise ShapeError(f"The volume's shape must be known, not {volume.shape}.")
    return volume

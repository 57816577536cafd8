"""From what a caller passes to what a kernel can read."""

import numpy as np

from voxelith.errors import DTypeError
from voxelith.ir import Array


def as_array(value: object, name: str) -> Array:
    """Any strides will do. Only data in foreign byte order, or off its natural alignment, is copied."""
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(f"{name} is a masked array, whose mask would be ignored: pass its .filled() instead.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(f"{name} cannot be read as an array: {error}") from error
    if array.dtype.kind not in "buif":
        raise DTypeError(f"{name} must be an array of real numbers, not {type(value).__name__} ({array.dtype}).")
    if not (array.dtype.isnative and array.flags.aligned):
        return array.astype(array.dtype.newbyteorder("="))
    return array

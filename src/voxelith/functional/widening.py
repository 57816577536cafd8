"""Makes a formula of several operators round only once, as a single operator does."""

from collections.abc import Callable, Sequence
from typing import Any

from voxelith.functional.elementwise import cast
from voxelith.functional.values import Value
from voxelith.shapes.dtypes import FLOAT32, is_half, promote


def in_float32(formula: Callable[..., Any], operands: Sequence[Value | None]) -> Any:
    """Return `formula(*operands)`. If that would be float16 or bfloat16, it is computed in float32 and then rounded."""
    dtype = promote(x.dtype for x in operands if x is not None and x.dtype is not None)
    if not is_half(dtype):
        return formula(*operands)
    wide = (cast(x, FLOAT32) if x is not None and x.dtype is not None and is_half(x.dtype) else x for x in operands)
    return cast(formula(*wide), dtype)

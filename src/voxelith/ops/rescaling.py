"""Brings float64 data into a range where its squares neither overflow nor underflow.

The squares of narrower floats are summed in float64, which holds them all. float64 has nothing wider, so a norm first
multiplies each line by a power of two. That is exact, and the factor is 1 unless the line is extreme.
"""

from voxelith.ir import Value
from voxelith.ops.arithmetic import where
from voxelith.ops.views import full
from voxelith.shapes.dtypes import FLOAT64

_BOUNDS, _STEP = (2.0**400, 2.0**600, 2.0**800, 2.0**1000), 2.0**200


def rescaling_factor(magnitude: Value, eps: float) -> Value:
    """Return the factor for lines whose largest elements are of about this size. It has no gradient.

    The norm's `eps` needs no rescaling. A huge line stays above 2^200, where eps is lost in the rounding. A tiny line
    grows only if eps is 0, since otherwise its squares are the ones that are lost.
    """
    factor = full((), 1.0, FLOAT64)
    for steps, bound in enumerate(_BOUNDS, 1):
        factor = where(magnitude > bound, _STEP**-steps, factor)
        factor = factor if eps else where(magnitude < 1 / bound, _STEP**steps, factor)
    return factor

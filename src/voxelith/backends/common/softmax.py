"""The arithmetic of softmax, on each element's distance below the largest in its line.

Log-softmax sums the largest terms, which are 1, apart from the others, which would lose their digits beside a 1.
"""

from voxelith.backends.common.expressions import X
from voxelith.backends.common.functions import exp_of_negative, log, log1p_of_fraction
from voxelith.backends.common.reducers import SUM, Reducer
from voxelith.shapes.dtypes import DType

_LONGEST_NARROW_SUM = 256


def total_reducer(dtype: DType, terms: int) -> Reducer:
    return Reducer("sum", dtype) if terms <= _LONGEST_NARROW_SUM else SUM


def largest_term(below: X) -> X:
    return below.full(1).where(below.equals(0), 0)


def other_term(below: X) -> X:
    return exp_of_negative(below).where(~below.equals(0), 0)


def log_of_total(rest: X) -> X:
    """Return the logarithm of the total, given the total less 1."""
    return log1p_of_fraction(rest).where(rest < 1, log(rest + 1))

"""The arithmetic of softmax, on each element's distance below the largest in its line.

Log-softmax sums the largest terms, which are 1, apart from the others, which would lose their digits beside a 1.
"""

from voxelith.backends.common.expressions import X
from voxelith.backends.common.folds import SUM, Fold
from voxelith.backends.common.functions import exp_of_negative, log, log1p_of_fraction
from voxelith.shapes.dtypes import DType

_LONGEST_NARROW_SUM = 256


def total_fold(dtype: DType, terms: int) -> Fold:
    return Fold("sum", dtype) if terms <= _LONGEST_NARROW_SUM else SUM


def largest_term(below: X) -> X:
    return below.full(1).where(below.equals(0), 0)


def other_term(below: X) -> X:
    return exp_of_negative(below).where(~below.equals(0), 0)


def log_of_total(rest: X) -> X:
    """Return the logarithm of the total, given the total less 1."""
    return log1p_of_fraction(rest).where(rest < 1, log(rest + 1))

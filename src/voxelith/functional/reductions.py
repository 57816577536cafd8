"""Reductions and softmax. `dim` is an axis, several, or None for all; `keepdim` leaves them at size 1."""

from collections.abc import Sequence
from typing import Any

from voxelith.arguments import axis_number, axis_numbers, flag, whole_number
from voxelith.functional.calling import Operand, Out, operator
from voxelith.functional.values import build
from voxelith.ops import reduce
from voxelith.ops.classes import Softmax
from voxelith.ops.norm import Variance


@operator
def sum(x: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Out = None) -> Any:
    """Return the sum along `dim`. Floats are added in float64, and integers and bools give int64."""
    return build(reduce.Sum(*_axes("sum", dim, keepdim)), x=x)


@operator
def mean(x: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Out = None) -> Any:
    """Return the mean along `dim`. The sum is taken in float64."""
    return build(reduce.Mean(*_axes("mean", dim, keepdim)), x=x)


@operator
def prod(x: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Out = None) -> Any:
    """Return the product along `dim`. Integers and bools give int64."""
    return build(reduce.Product(*_axes("prod", dim, keepdim)), x=x)


@operator
def amax(x: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Out = None) -> Any:
    """Return the largest element along `dim`, or NaN if any element is NaN."""
    return build(reduce.Max(*_axes("amax", dim, keepdim)), x=x)


@operator
def amin(x: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Out = None) -> Any:
    """Return the smallest element along `dim`, or NaN if any element is NaN."""
    return build(reduce.Min(*_axes("amin", dim, keepdim)), x=x)


@operator
def argmax(x: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Out = None) -> Any:
    """Return the index of the largest element, counted in row-major order over the axes `dim`.

    NaN beats any number, and the first element wins a tie.
    """
    return build(reduce.ArgMax(*_axes("argmax", dim, keepdim)), x=x)


@operator
def argmin(x: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Out = None) -> Any:
    """Return the index of the smallest element, by the rules of `argmax`."""
    return build(reduce.ArgMin(*_axes("argmin", dim, keepdim)), x=x)


@operator
def var(
    x: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, correction: int = 1, out: Out = None
) -> Any:
    """Return the variance along `dim`: Σ (x - mean)² / (n - `correction`), where n is the number of elements."""
    op = Variance(*_axes("var", dim, keepdim), whole_number("var", "correction", correction, 0))
    return build(op, x=x)


@operator
def softmax(x: Operand, dim: int, *, out: Out = None) -> Any:
    """Return exp(x), scaled so that it sums to one along axis `dim`."""
    return build(Softmax(axis_number("softmax", "dim", dim)), x=x)


@operator
def log_softmax(x: Operand, dim: int, *, out: Out = None) -> Any:
    """Return the logarithm of `softmax`. It stays finite where the softmax would underflow."""
    return build(Softmax(axis_number("log_softmax", "dim", dim), log=True), x=x)


def _axes(where: str, dim: object, keepdim: object) -> tuple[tuple[int, ...] | None, bool]:
    return None if dim is None else axis_numbers(where, "dim", dim), flag(where, "keepdim", keepdim)

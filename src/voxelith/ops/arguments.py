"""Checks on arguments, worded alike everywhere."""

from collections.abc import Collection
from numbers import Integral, Real

from voxelith.errors import ArgumentError

FLOATS = ("float32", "float64")

# Far above any real size, and low enough that kernels' 64-bit index arithmetic cannot overflow.
LARGEST = 2**48


def whole_number(where: str, name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= LARGEST:
        raise ArgumentError(f"{where}: {name} must be a whole number from {least} to 2^48, not {value!r}.")
    return int(value)


def finite_number(where: str, name: str, value: object) -> float:
    if not isinstance(value, Real) or not abs(float(value)) < 3e38:
        raise ArgumentError(f"{where}: {name} must be a finite number, not {value!r}.")
    return float(value)


def one_of(where: str, name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{where}: {name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value

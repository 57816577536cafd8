"""Checks on arguments, worded alike everywhere."""

import os
from collections.abc import Callable, Collection, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from voxelith.errors import ArgumentError
from voxelith.shapes import Dim
from voxelith.shapes.dtypes import Number

_Item = TypeVar("_Item")

# Far above any real size, and low enough that kernels' 64-bit index arithmetic cannot overflow.
LARGEST = 2**48

AnyPath: TypeAlias = str | os.PathLike[str]

ALGORITHMS = ("auto", "direct", "tf32")
PRECISIONS = ("exact", "half")


def whole_number(where: str, name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= LARGEST:
        raise ArgumentError(f"{where}: {name} must be a whole number from {least} to 2^48, not {value!r}.")
    return int(value)


def whole_numbers(where: str, name: str, value: object, least: int) -> int | tuple[int, ...]:
    """Check and return one whole number, or one for each axis."""
    return each(value, lambda item: whole_number(where, name, item, least)) or whole_number(where, name, value, least)


def size_or_name(where: str, least: int, value: object) -> int | Dim:
    """Check and return a size, or an expression in named ones, as a graph value's shape holds them."""
    return value if isinstance(value, Dim) else whole_number(where, "a size", value, least)


def axis_number(where: str, name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ArgumentError(f"{where}: {name} must be the number of an axis, not {value!r}.")
    return int(value)


def axis_numbers(where: str, name: str, value: object) -> tuple[int, ...]:
    return tuple(axis_number(where, name, item) for item in listed(value))


def finite_number(where: str, name: str, value: object, least: float = -np.inf, most: float = np.inf) -> float:
    number = as_number(value)
    if number is None or not -3e38 < number < 3e38 or not least <= number <= most:
        limits = f" from {least} to {most}" if most < np.inf else f" of at least {least}" if least > -np.inf else ""
        raise ArgumentError(f"{where}: {name} must be a finite number{limits}, not {value!r}.")
    return float(number)


def positive_number(where: str, name: str, value: object) -> float:
    if finite_number(where, name, value) <= 0:
        raise ArgumentError(f"{where}: {name} must be above 0, not {value!r}.")
    return finite_number(where, name, value)


def as_number(value: object) -> Number | None:
    """Python's own number for one of Python's or NumPy's, and None for anything else."""
    number = value.item() if isinstance(value, np.generic) else value
    return number if isinstance(number, int | float) else None


def as_name(where: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"{where}: name must be a string that is not empty, not {name!r}.")
    return name


def flag(where: str, name: str, value: object) -> bool:
    if as_number(value) not in (False, True):
        raise ArgumentError(f"{where}: {name} must be True or False, not {value!r}.")
    return bool(value)


def is_channels_last(where: str, layout: object) -> bool:
    return one_of(where, "layout", layout, ("channels_first", "channels_last")) == "channels_last"


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def listed(value: Any) -> list[Any]:
    """Return the items of a sequence, or else the value alone."""
    return list(value) if is_sequence(value) else [value]


def each(value: object, convert: Callable[[object], _Item]) -> tuple[_Item, ...]:
    """Return the converted items of a sequence, and no items for anything else."""
    return tuple(map(convert, listed(value))) if is_sequence(value) else ()


def one_of(where: str, name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{where}: {name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value


def as_path(where: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{where} takes a file's path, not {type(path).__name__}.")
    return Path(path)

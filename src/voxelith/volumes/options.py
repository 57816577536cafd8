"""Parses numeric options, which arrive as Python values or as the text of a command line."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from voxelith.arguments import as_number, listed
from voxelith.errors import ArgumentError
from voxelith.volumes.geometry import millimetres


def numbers(name: str, value: object, kind: type, wanted: str, accepts: Callable[[Any], bool]) -> tuple[Any, ...]:
    """Parse one number, a sequence, or text with commas or an x between the numbers.

    `kind` is int or float. Each number must pass `accepts`, and `wanted` says in the error what would.
    """
    with suppress(ValueError, OverflowError):
        given = [kind(word) for word in re.split("[,x×]", value)] if isinstance(value, str) else listed(value)
        found = [as_number(item) for item in given]
        if found and all(type(n) in (int, float) and kind(n) == n and accepts(n) for n in found):
            return tuple(map(kind, found))
    raise ArgumentError(f"{name} takes {wanted}, not {value!r}.")


def number(name: str, value: object, kind: type, wanted: str, accepts: Callable[[Any], bool]) -> Any:
    first, *later = numbers(name, value, kind, wanted, accepts)
    if later:
        raise ArgumentError(f"{name} takes {wanted}, not {value!r}.")
    return first


def per_axis(
    name: str, value: object, kind: type, wanted: str, accepts: Callable[[Any], bool], may_be_flat: bool = False
) -> tuple[Any, ...]:
    """Parse a number for each of three axes, or one for all. If it `may_be_flat`, two are those of a slice."""
    if len(found := numbers(name, value, kind, wanted, accepts)) == 2 and may_be_flat:
        return found
    if len(found) not in (1, 3):
        raise ArgumentError(f"{name} takes one number, or one for each of three axes, not {value!r}.")
    return found * (3 // len(found))


def parse_spacing(name: str, value: object, may_be_flat: bool = False) -> tuple[float, ...]:
    """Return a spacing for three axes in millimetres. Text may end in another unit."""
    unit = 1.0
    if isinstance(value, str) and (end := re.search(r"[^\W\d]+$", value)) and (known := millimetres(end[0])):
        value, unit = value[: end.start()], known
    wanted = "millimetres above 0, as in 1 or 1,1,2.5, or a unit as in 2,0.5,0.5um"
    return tuple(
        unit * step for step in per_axis(name, value, float, wanted, lambda step: 1e-9 < step < 1e9, may_be_flat)
    )

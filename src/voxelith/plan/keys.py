"""Keys for the caches on disk, which must mean the same in every process."""

from dataclasses import fields, is_dataclass
from fractions import Fraction
from types import FunctionType
from typing import Any

import numpy as np


def spelled(value: Any) -> object:
    """Return nested tuples of text that tell a frozen value from any other. Its own repr may leave out fields."""
    if isinstance(value, int | float | str | Fraction | range | np.dtype | np.generic | None):
        return repr(value)
    if isinstance(value, tuple):
        return type(value).__qualname__, *map(spelled, value)
    if is_dataclass(value):
        parts = (spelled(getattr(value, field.name)) for field in fields(value) if field.compare)
        return type(value).__module__, type(value).__qualname__, *parts
    if isinstance(value, FunctionType) and "<" not in value.__qualname__:  # A lambda or a closure has no unique name.
        return value.__module__, value.__qualname__
    raise TypeError(f"a key for the cache cannot hold {type(value).__name__}, which has no spelling")

"""The table of translations, and what each of them is told about its call."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from voxelith.errors import ArgumentError
from voxelith.functional import elementwise
from voxelith.functional.values import Value
from voxelith.shapes.dtypes import DType

RANKS = (1, 2, 3)


@dataclass
class CallContext:
    """What a translation knows of the call: the `shape`, `dtype` and `needs_gradient` of PyTorch's result.

    `dropout_mask(dropout, shape, p)` adds an input to the region, which PyTorch fills with a new mask at every run.
    """

    shape: tuple[int, ...]
    dtype: DType
    needs_gradient: bool
    dropout_mask: Callable[[Callable[..., Any], Sequence[int], float], Value]
    updates: list[tuple[Value, Value]] = field(default_factory=list)  # inputs, and their new values

    def cast(self, x: Any) -> Any:
        return x if x is None or x.dtype == self.dtype else elementwise.cast(x, self.dtype)


@dataclass(frozen=True)
class Translation:
    """How to build one of PyTorch's calls, and how it may join a region."""

    build: Callable[..., Value]
    starts_region: bool = False  # whether it is worth a region by itself, and not only beside one that is
    is_view: bool = False  # whether PyTorch's result may share its operand's memory


# The keys are functions, and the names of tensor methods.
TRANSLATIONS: dict[object, Translation] = {}


def translates(names: str, **traits: bool) -> Callable[[Any], Any]:
    """Register a translation for these names, as functions and as methods. Each rank in turn replaces a {}."""

    def register(build: Any) -> Any:
        for name in (word.format(rank) for word in names.split() for rank in RANKS):
            functions = (getattr(home, name, None) for home in (torch, functional, torch._C._nn, operator))
            for target in (name, *filter(callable, functions)):
                TRANSLATIONS[target] = Translation(build, **traits)
        return build

    return register


def listed(values: tuple[Any, ...]) -> list[Any]:
    """Return the items of a call that takes them either one by one or in a list."""
    return list(values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values)


def require(holds: object, what: str) -> None:
    if not holds:
        raise ArgumentError(f"Voxelith lacks {what}")

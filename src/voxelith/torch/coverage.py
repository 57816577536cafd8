"""The record of which operations ran in Voxelith and which stayed in PyTorch, which `explain` returns."""

import warnings
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from voxelith.errors import FallbackWarning, printable

CONVOLUTIONS = frozenset(getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3))


class LeftOut(NamedTuple):
    """An operation that stays in PyTorch, the layer that it is in, and why."""

    operation: str
    layer: str
    reason: str

    def _warn(self) -> None:
        where = f" in {self.layer}" * bool(self.layer)
        warnings.warn(f"{self.operation}{where} stays in PyTorch: {self.reason}.", FallbackWarning, stacklevel=2)


@dataclass
class Coverage:
    """What ran where during one call.

    Voxelith ran `operations` operations, `convolutions` of them convolutions, in `regions` separate graphs. `left`
    lists those that stayed in PyTorch.
    """

    regions: int = 0
    operations: int = 0
    convolutions: int = 0
    left: list[LeftOut] = field(default_factory=list)

    def _add(self, other: "Coverage") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def __str__(self) -> str:
        counts = f"{self.operations} operation(s), with {self.convolutions} convolution(s)"
        lines = [f"Voxelith ran {counts}, in {self.regions} region(s)."]
        layers = {(each.operation, each.reason): each.layer for each in reversed(self.left)}
        for (operation, reason), count in Counter((each.operation, each.reason) for each in self.left).items():
            where = f", first in {layers[operation, reason]}" * bool(layers[operation, reason])
            lines.append(f"PyTorch ran {count} × {operation}{where}: {reason}.")
        return "\n".join(map(printable, lines))


# The record that `explain` is filling, if any.
OBSERVER: ContextVar[Coverage | None] = ContextVar("coverage", default=None)
# Whether a graph that Dynamo captured is running.
IN_CAPTURED_GRAPH: ContextVar[bool] = ContextVar("is inside", default=False)

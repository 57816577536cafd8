"""One piece of a lowered graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from voxelith.plan.tensor import Tensor


@dataclass(frozen=True)
class Step:
    description: str
    tensors: Sequence[Tensor]
    scratch_bytes: int  # for each thread
    cycles: float  # the cost model's estimate, on one core
    run: Callable[[Any], None]  # takes its back end's `Frame`
    multiply_adds: float = 0  # that it performs
    layer: str | None = None  # the name of the node that it comes from

    @property
    def moved_bytes(self) -> int:
        """If each tensor is read or written once."""
        return sum(min(x.size * x.dtype.itemsize, x.nbytes) for x in self.tensors)


@contextmanager
def of_layer(steps: list[Step], name: str | None) -> Iterator[None]:
    """Names the steps that are added meanwhile."""
    first = len(steps)
    yield
    steps[first:] = [replace(step, layer=name) for step in steps[first:]]

"""A producer is one layer's work before it has launches, which can still be cut into slabs or given other tensors.

Tensors are indexed (sample, channel, plane, ...): a plane is an index along the first spatial axis.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from voxelith.plan.building import PlanDraft
from voxelith.plan.tensor import Tensor

PLANE_AXIS = 2

_Builder = TypeVar("_Builder", bound=PlanDraft)


class Slab(NamedTuple):
    """Some planes of some samples. The planes have a step if they are a sub-grid of a dilated convolution."""

    samples: range
    planes: range

    def of(self, x: Tensor) -> Tensor:
        """Return this part of x. An axis that x broadcasts stays as it is."""
        for axis, indices in ((0, self.samples), (PLANE_AXIS, self.planes)):
            x = x.along(axis, indices) if x.shape[axis] > 1 else x
        return x


# Adds the launches for one slab of the result, or with None for all of it, from views of the sources and the result.
SlabAdder: TypeAlias = Callable[[Slab | None, Sequence[Tensor], Tensor], None]


@dataclass(frozen=True, eq=False)
class Producer(ABC, Generic[_Builder]):
    """Work that fills `result`. It accepts `sources` and a result that are stored in 16 bits, and views of slabs."""

    sources: tuple[Tensor, ...]
    result: Tensor

    is_elementwise: ClassVar[bool] = False  # It may write each element where it has read the same one of a source.
    is_convolution: ClassVar[bool] = False

    @property
    def operands(self) -> Sequence[Tensor]:
        """The other tensors that it uses, which must stay whole and as they are."""
        return ()

    @property
    def can_be_cut(self) -> bool:
        return len(self.result.shape) > PLANE_AXIS + 1 and all(x.size for x in (self.result, *self.sources))

    @property
    def alignment(self) -> int:
        """A slab should begin at a multiple of so many planes."""
        return 1

    @property
    def sub_grids(self) -> int:
        """The number of interleaved sets of planes, each of which reads only the same planes of the only source."""
        return 1

    @property
    def ties_strides(self) -> bool:
        """Whether it needs its tensors' strides to stay as they are, and not only their contiguous axes."""
        return False

    @property
    def spare_weight_bytes(self) -> int:
        """The memory that `with_weights_repacked` would save."""
        return 0

    def with_weights_repacked(self) -> Producer[_Builder]:
        """Return a producer that packs its weights on each run, and does not keep them."""
        return self

    def repeated(self) -> Producer[_Builder]:
        """Return a producer that gives only the result. It is this one, unless this also gives the result's moments."""
        return self

    def reads(self, planes: range) -> list[range]:
        """Return the planes of each source that these planes of the result read."""
        return [planes] * len(self.sources)

    @abstractmethod
    def cycles(self, builder: _Builder, planes: range | None = None) -> float:
        """Estimate the time for these planes of all samples, or for the whole producer."""

    @abstractmethod
    def launches(self, builder: _Builder, slabs: Sequence[Slab]) -> AbstractContextManager[SlabAdder]:
        """Add the launches that all slabs share, around a block that adds their own. With no slabs, it is whole."""

    def share(self, planes: range | None) -> float:
        return 1 if planes is None else len(planes) / self.result.shape[PLANE_AXIS]

"""A plan's work while its memory is being planned, and the changes that can be made to it.

Each tensor is written once and then only read, so a producer gives the same result however late it runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from voxelith.backends.cpu.kernels.simple_producers import CopyProducer
from voxelith.backends.cpu.kernels.working_layout import working_tensor
from voxelith.backends.cpu.plan_builder import CpuProducer, PendingProducer
from voxelith.backends.cpu.producers import PLANE_AXIS
from voxelith.plan.building import LaunchDraft
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32, STORED_HALF

Entry: TypeAlias = LaunchDraft | PendingProducer


def with_tensors(pending: PendingProducer, change: Callable[[Tensor], Tensor]) -> PendingProducer:
    """Return a producer on other sources and another result. It is the same object if none of them changes."""
    producer = pending.producer
    sources, result = tuple(map(change, producer.sources)), change(producer.result)
    is_same = sources == producer.sources and result is producer.result
    return pending if is_same else pending._replace(producer=replace(producer, sources=sources, result=result))


@dataclass(frozen=True)
class Work:
    """`turns` holds what runs, in order. A change keeps the number of turns, so one may have several entries or none.

    A tensor in `pipelined` is never stored whole. Its writers have left their turns, and run again for each reader.
    """

    turns: Sequence[tuple[Entry, ...]]
    callers: frozenset[Tensor]  # the arguments and the results
    pipelined: Mapping[Tensor, tuple[PendingProducer, ...]] = field(default_factory=dict)

    def is_temporary(self, owner: Tensor) -> bool:
        return not owner.is_constant and owner not in self.callers

    def changed(self, change: Callable[[PendingProducer], PendingProducer]) -> Work:
        turns = [
            tuple(change(each) if isinstance(each, PendingProducer) else each for each in turn) for turn in self.turns
        ]
        return replace(self, turns=turns, pipelined={x: tuple(map(change, each)) for x, each in self.pipelined.items()})

    @cached_property
    def producers(self) -> list[PendingProducer]:
        in_turn = (entry for turn in self.turns for entry in turn if isinstance(entry, PendingProducer))
        return [*in_turn, *(writer for writers in self.pipelined.values() for writer in writers)]

    @cached_property
    def pinned(self) -> set[Tensor]:
        """The tensors that must stay as they are, because a launch uses them, or a producer as an operand."""
        launches = (entry for turn in self.turns for entry in turn if isinstance(entry, LaunchDraft))
        operands = (x.owner for each in self.producers for x in each.producer.operands)
        return {*self.callers, *operands, *(x for launch in launches for x in launch.owners)}

    @cached_property
    def users(self) -> dict[Tensor, list[tuple[PendingProducer, Tensor]]]:
        """For each tensor, the producers that have a view of it as a source or as their result, each with that view."""
        users = defaultdict(list)
        for pending in self.producers:
            for x in (*pending.producer.sources, pending.producer.result):
                users[x.owner].append((pending, x))
        return users

    def with_pipelined(self, owner: Tensor) -> Work | None:
        """Return the work with this tensor never stored whole, or None if that cannot be.

        A part of a concatenation that has readers of its own, as a U-Net's skip has, gets a tensor of its own.
        """
        users = self.users[owner]
        if owner in self.pinned or not has_planes_outermost(owner):
            return None
        if not all(_is_channels_of(x, owner) and pending.producer.can_be_cut for pending, x in users):
            return None
        if owner.shape[PLANE_AXIS] == 1 or any(each.producer.result.shape[0] != owner.shape[0] for each, _ in users):
            return None  # A reader broadcasts it.
        writers = [pending for pending, x in users if x is pending.producer.result]
        if part := next((x for p, x in users if x is not p.producer.result and x.shape != owner.shape), None):
            apart = self._with_part_apart(part)
            return apart and apart.with_pipelined(owner)
        if len(writers) == len(users):
            return None
        # A writer that gives moments keeps its turn for them, since they come before any reader.
        again = tuple(writer._replace(producer=writer.producer.repeated()) for writer in writers)
        gone = {writer.producer for writer in again}
        turns = [
            tuple(x for x in turn if not (isinstance(x, PendingProducer) and x.producer in gone)) for turn in self.turns
        ]
        return replace(self, turns=turns, pipelined={**self.pipelined, owner: again})

    def _with_part_apart(self, part: Tensor) -> Work | None:
        users = [(pending.producer, x) for pending, x in self.users[part.owner]]
        own = [producer for producer, x in users if x.place == part.place]
        writers = [producer for producer, x in users if x is producer.result]
        if (
            any(producer.ties_strides for producer in own)
            or sum(producer.result.size for producer in writers) != part.owner.size
        ):
            return None
        if not any(producer.result.place == part.place for producer in writers):
            return None
        return self._through(_tensor_like(part), part)

    def with_detour(self, producer: CpuProducer) -> Work | None:
        """Return the work with a caller's result written to a temporary first, which can lie over an input."""
        y = producer.result
        if (
            self.is_temporary(y.owner)
            or not producer.can_be_cut
            or producer.ties_strides
            or not producer.is_convolution
        ):
            return None
        return self._through(_tensor_like(y), y) if len(self.users[y.owner]) == 1 else None

    def _through(self, temporary: Tensor, place: Tensor) -> Work:
        """Return the work with the users of a place on a temporary, which is copied there as soon as it is whole."""

        def entries(turn: Sequence[Entry]) -> Iterator[Entry]:
            for entry in turn:
                yield entry
                if isinstance(entry, PendingProducer) and entry.producer.result is temporary:
                    yield PendingProducer(CopyProducer((temporary,), place), entry.layer)

        moved = self.changed(lambda each: with_tensors(each, lambda x: temporary if _is_at(x, place) else x))
        return replace(moved, turns=[tuple(entries(turn)) for turn in moved.turns])


def has_planes_outermost(x: Tensor) -> bool:
    """Tell whether x lies in memory sample after sample, and within each plane after plane."""
    if len(x.shape) <= PLANE_AXIS + 1 or not x.size or min(x.strides) < 0:
        return False
    plane, sample = x.firsts([0, PLANE_AXIS]), x.firsts([0])
    return plane.nbytes <= x.byte_strides[PLANE_AXIS] and (x.shape[0] == 1 or sample.nbytes <= x.byte_strides[0])


def _is_at(x: Tensor, place: Tensor) -> bool:
    return x.owner is place.owner and x.place == place.place


def _is_channels_of(x: Tensor, owner: Tensor) -> bool:
    """Tell whether a view is a range of its owner's channels."""
    if len(x.shape) != len(owner.shape) or x.dtype != owner.dtype:
        return False
    first = x.offset // (owner.strides[1] or 1)
    return first + x.shape[1] <= owner.shape[1] and _is_at(x, owner.along(1, range(first, first + x.shape[1])))


def _tensor_like(x: Tensor) -> Tensor:
    """Return a new tensor that is contiguous along the same axis as x. Its strides are those of float32."""
    channels_last = not x.is_contiguous_along(-1) or (x.strides[1] == 1 and x.shape[1] > 1)
    usual = working_tensor(Tensor.dense(x.shape, FLOAT32 if x.dtype == STORED_HALF else x.dtype), channels_last)
    return replace(usual, dtype=x.dtype)

"""A plan's work while its memory is being planned, and the changes that can be made to it.

Each tensor is written once and then only read, so a step gives the same result however late it runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from voxelith.backends.cpu.kernels.simple_steps import CopyStep
from voxelith.backends.cpu.kernels.working_layout import working_tensor
from voxelith.backends.cpu.plan_builder import CpuStep, PendingStep
from voxelith.backends.cpu.steps import PLANE_AXIS
from voxelith.plan.building import LaunchDraft
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT32, STORED_HALF

Entry: TypeAlias = LaunchDraft | PendingStep


def with_tensors(pending: PendingStep, change: Callable[[Tensor], Tensor]) -> PendingStep:
    """Return a step on other sources and another result. It is the same object if none of them changes."""
    step = pending.step
    sources, result = tuple(map(change, step.sources)), change(step.result)
    is_same = sources == step.sources and result is step.result
    return pending if is_same else pending._replace(step=replace(step, sources=sources, result=result))


@dataclass(frozen=True)
class Work:
    """`turns` holds what runs, in order. A change keeps the number of turns, so one may have several entries or none.

    A tensor in `streamed` is never stored whole. Its writers have left their turns, and run again for each reader.
    """

    turns: Sequence[tuple[Entry, ...]]
    callers: frozenset[Tensor]  # the arguments and the results
    streamed: Mapping[Tensor, tuple[PendingStep, ...]] = field(default_factory=dict)

    def is_temporary(self, owner: Tensor) -> bool:
        return not owner.is_constant and owner not in self.callers

    def changed(self, change: Callable[[PendingStep], PendingStep]) -> Work:
        turns = [tuple(change(each) if isinstance(each, PendingStep) else each for each in turn) for turn in self.turns]
        return replace(self, turns=turns, streamed={x: tuple(map(change, each)) for x, each in self.streamed.items()})

    @cached_property
    def steps(self) -> list[PendingStep]:
        in_turn = (entry for turn in self.turns for entry in turn if isinstance(entry, PendingStep))
        return [*in_turn, *(writer for writers in self.streamed.values() for writer in writers)]

    @cached_property
    def pinned(self) -> set[Tensor]:
        """The tensors that must stay as they are, because something other than a step's source or result uses them."""
        launches = (entry for turn in self.turns for entry in turn if isinstance(entry, LaunchDraft))
        operands = (x.owner for each in self.steps for x in each.step.operands)
        return {*self.callers, *operands, *(x for launch in launches for x in launch.owners)}

    @cached_property
    def users(self) -> Mapping[Tensor, list[tuple[PendingStep, Tensor]]]:
        """For each tensor, the steps that have a view of it as a source or as their result, each with that view."""
        users = defaultdict(list)
        for pending in self.steps:
            for x in (*pending.step.sources, pending.step.result):
                users[x.owner].append((pending, x))
        return users

    def with_streamed(self, owner: Tensor) -> Work | None:
        """Return the work with this tensor never stored whole, or None if that cannot be.

        A part of a concatenation that has readers of its own, as a U-Net's skip has, gets a tensor of its own.
        """
        users = self.users[owner]
        if owner in self.pinned or not has_planes_outermost(owner):
            return None
        if not all(_is_channels_of(x, owner) and pending.step.can_be_cut for pending, x in users):
            return None
        if owner.shape[PLANE_AXIS] == 1 or any(each.step.result.shape[0] != owner.shape[0] for each, _ in users):
            return None  # A reader broadcasts it.
        writers = [pending for pending, x in users if x is pending.step.result]
        if part := next((x for p, x in users if x is not p.step.result and x.shape != owner.shape), None):
            apart = self._with_part_apart(part)
            return apart and apart.with_streamed(owner)
        if len(writers) == len(users):
            return None
        # A writer that gives moments keeps its turn for them, since they come before any reader.
        again = tuple(writer._replace(step=writer.step.repeated()) for writer in writers)
        gone = {writer.step for writer in again}
        turns = [tuple(x for x in turn if not (isinstance(x, PendingStep) and x.step in gone)) for turn in self.turns]
        return replace(self, turns=turns, streamed={**self.streamed, owner: again})

    def _with_part_apart(self, part: Tensor) -> Work | None:
        users = [(pending.step, x) for pending, x in self.users[part.owner]]
        own = [step for step, x in users if x.place == part.place]
        writers = [step for step, x in users if x is step.result]
        if any(step.ties_strides for step in own) or sum(step.result.size for step in writers) != part.owner.size:
            return None
        if not any(step.result.place == part.place for step in writers):
            return None
        return self._through(_tensor_like(part), part)

    def with_detour(self, step: CpuStep) -> Work | None:
        """Return the work with a caller's result written to a temporary first, which can lie over the step's input."""
        y = step.result
        if self.is_temporary(y.owner) or not step.can_be_cut or step.ties_strides or not step.is_convolution:
            return None
        return self._through(_tensor_like(y), y) if len(self.users[y.owner]) == 1 else None

    def _through(self, temporary: Tensor, place: Tensor) -> Work:
        """Return the work with the users of a place on a temporary, which is copied there as soon as it is whole."""

        def entries(turn: Sequence[Entry]) -> Iterator[Entry]:
            for entry in turn:
                yield entry
                if isinstance(entry, PendingStep) and entry.step.result is temporary:
                    yield PendingStep(CopyStep((temporary,), place), entry.layer)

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

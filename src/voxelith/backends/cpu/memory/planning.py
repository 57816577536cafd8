"""Chooses, by the cost model, which tensors are never stored, how each stream is cut, and which weights are kept.

Memory has a price in cycles, and the plan with the least sum of its time and its peak is taken. The peak is that of the
turn in which most is alive, so every other turn takes the quickest cut that stays under it.

Streaming one tensor may lower only one of several equal peaks. So the search goes on while the highest peak gains from
a change, and then returns to the best plan that it has seen. Nothing here depends on the number of threads.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from voxelith.backends.cpu.memory.cuts import Cut, cuts
from voxelith.backends.cpu.memory.streams import Stream
from voxelith.backends.cpu.memory.work import Entry, Work
from voxelith.backends.cpu.plan_builder import PendingStep, PlanBuilder
from voxelith.plan.building import LaunchDraft
from voxelith.plan.tensor import Tensor


class Prices(NamedTuple):
    share_of_time: float = 0.2  # A twentieth of the process's memory is worth a hundredth of its time.
    most_slowdown: float = 0.025  # for all savings together
    process_bytes: int = 128 << 20  # Python, NumPy and LLVM take about this much beside any plan.
    least_bytes: int = 4 << 20  # A smaller tensor is left whole.


PRICES = Prices()
_LEAN_FACTOR = 8  # Where a budget has no room for the usual plan, memory is worth so much more time.
_LEAST_SHARE = 1 / 32  # of the highest peak, for a tensor that is worth trying to stream


class Run(NamedTuple):
    """A stream in its turn, and how it is cut. A result that is not stored is computed only for its moments."""

    stream: Stream
    cut: Cut
    is_stored: bool = True


class _Item(NamedTuple):
    """A launch or a stream, with the bytes of the whole tensors that are alive in it."""

    turn: int
    work: LaunchDraft | Stream
    alive: int
    cuts: Sequence[Cut]

    @property
    def least_bytes(self) -> int:
        return self.alive + min(cut.extra_bytes for cut in self.cuts)

    def cut_within(self, peak: int) -> Cut:
        return min((cut for cut in self.cuts if self.alive + cut.extra_bytes <= peak), key=lambda cut: cut.extra_cycles)


@dataclass(frozen=True)
class _Account:
    """The memory and the time of some work."""

    work: Work
    items: Sequence[_Item]
    lifetimes: dict[Tensor, range]  # of the large tensors, counting items
    cycles: float  # of the launches, and of the streams' last steps if they were whole

    def cycles_within(self, peak: int) -> float:
        return self.cycles + sum(item.cut_within(peak).extra_cycles for item in self.items)

    def peaks(self) -> set[int]:
        """Return the peaks that are worth considering."""
        least = max(item.least_bytes for item in self.items)
        return {max(item.alive + cut.extra_bytes, least) for item in self.items for cut in item.cuts}

    def least_in(self, turns: range) -> int:
        return max((item.least_bytes for item in self.items if item.turn in turns), default=0)

    @property
    def least_cycles(self) -> float:
        """The cycles if each stream had its quickest cut."""
        return self.cycles + sum(min(cut.extra_cycles for cut in item.cuts) for item in self.items)


def plan_runs(
    builder: PlanBuilder, work: Work, results: Sequence[Tensor], may_stream: bool, is_lean: bool
) -> list[LaunchDraft | Run]:
    """Return the work's launches and streams in order, each stream with its cut."""
    steps = [pending.step for pending in work.steps]
    largest = max((max(step.result.owner.nbytes, step.spare_weight_bytes) for step in steps), default=0)
    if largest < PRICES.least_bytes:
        entries = (entry for turn in work.turns for entry in turn)
        return [Run(Stream.of(x, {}), Cut(0, 0)) if isinstance(x, PendingStep) else x for x in entries]
    planner = _Planner(builder, work, results, _LEAN_FACTOR if is_lean else 1)
    account, peak = planner.best(may_stream)
    account = planner.with_weights_repacked(account, peak)
    return [
        Run(item.work, item.cut_within(peak), item.work.step.result.owner not in account.work.streamed)
        if isinstance(item.work, Stream)
        else item.work
        for item in account.items
    ]


class _Planner:
    def __init__(self, builder: PlanBuilder, work: Work, results: Sequence[Tensor], factor: int) -> None:
        self._builder, self._results = builder, set(results)
        self._cuts: dict[Hashable, list[Cut]] = {}
        self._cycles: dict[Hashable, float] = {}
        self._first = first = self._account(work)
        self._spare_weights = sum(pending.step.spare_weight_bytes for pending in work.steps)
        all_bytes = max(first.peaks()) + self._spare_weights + PRICES.process_bytes
        self._price = factor * PRICES.share_of_time * first.cycles / all_bytes
        self._most_cycles = first.cycles * (1 + factor * PRICES.most_slowdown)

    def best(self, may_stream: bool) -> tuple[_Account, int]:
        """Return the best work that the search finds, and its peak."""
        accounts = [self._first]
        while better := self._best_change(accounts[-1], may_stream):
            accounts.append(better)
        options = [(each.cycles_within(peak), peak, each) for each in accounts for peak in sorted(each.peaks())]
        _, peak, account = min(options, key=lambda x: (x[0] > self._most_cycles, x[0] + self._price * x[1]))
        return account, peak

    def _best_change(self, account: _Account, may_stream: bool) -> _Account | None:
        best, most_gain = None, 0.0
        for work, turns in self._changes(account, may_stream):
            changed = self._account(work)
            saved = account.least_in(turns) - changed.least_in(turns)
            gain = self._price * saved - (changed.least_cycles - account.least_cycles)
            if saved > 0 and gain > most_gain and changed.least_cycles <= self._most_cycles:
                best, most_gain = changed, gain
        return best

    def _changes(self, account: _Account, may_stream: bool) -> Iterator[tuple[Work, range]]:
        """Yield the changes that could lower the highest peak, each with the turns that it should lower."""
        items, work = account.items, account.work
        top = max(range(len(items)), key=lambda index: items[index].least_bytes)
        if isinstance(stream := items[top].work, Stream) and (changed := work.with_detour(stream.step)):
            yield changed, range(items[top].turn, items[top].turn + 1)
        for owner, lifetime in account.lifetimes.items() if may_stream else ():
            if top in lifetime and _LEAST_SHARE * items[top].alive < owner.nbytes:
                turns = range(items[lifetime.start].turn, items[lifetime[-1]].turn + 1)
                yield from ((changed, turns) for changed in self._streaming(work, owner))

    def _streaming(self, work: Work, owner: Tensor) -> Iterator[Work]:
        """Yield the work with a tensor streamed. A chain's result may gain only if its input is streamed too."""
        users = [(pending.step, x) for pending, x in work.users.get(owner, ())]
        if len(writers := [step for step, x in users if x is step.result]) == 1:
            repeats = len(users) - 2 + (writers[0].repeated() is not writers[0])
            if repeats * writers[0].cycles(self._builder) > self._price * owner.nbytes:
                return
        if writers and (changed := work.with_streamed(owner)):
            yield changed
            for x in writers[0].sources if writers[0].is_elementwise else ():
                if x.size == owner.size and x.owner not in changed.streamed:
                    yield from self._streaming(changed, x.owner)

    def with_weights_repacked(self, account: _Account, peak: int) -> _Account:
        """Spend the time that is left on packing weights on each run, where that is cheap for the memory it saves."""
        left, options = self._most_cycles - account.cycles_within(peak), []
        for item in account.items:
            if isinstance(item.work, Stream) and (saved := item.work.step.spare_weight_bytes) > PRICES.least_bytes:
                step = item.work.step
                cycles = step.with_weights_repacked().cycles(self._builder) - step.cycles(self._builder)
                # The packed weights need room for a moment, so one layer alone saves nothing at the peak.
                room = peak - item.alive - item.cut_within(peak).extra_bytes
                options += [(cycles / saved, cycles, step)] * (room > saved or 4 * saved < self._spare_weights)
        chosen = set()
        for price, cycles, step in sorted(options, key=lambda option: option[0]):
            if price < self._price and cycles < left:
                left -= cycles
                chosen.add(step)
        work = account.work.changed(
            lambda x: x._replace(step=x.step.with_weights_repacked()) if x.step in chosen else x
        )
        return self._account(work) if chosen else account

    def _account(self, work: Work) -> _Account:
        entries = [(turn, self._as_stream(entry, work)) for turn, each in enumerate(work.turns) for entry in each]
        lifetimes: dict[Tensor, range] = {}
        for index, (_, entry) in enumerate(entries):
            for owner in _owners(entry):
                is_own = work.is_temporary(owner) or owner in self._results
                if 16 * owner.nbytes >= PRICES.least_bytes and is_own and owner not in work.streamed:
                    stop = len(entries) if owner in self._results else index + 1
                    lifetimes[owner] = range(lifetimes[owner].start if owner in lifetimes else index, stop)
        changes = [0] * (len(entries) + 1)
        for owner, lifetime in lifetimes.items():
            changes[lifetime.start] += owner.nbytes
            changes[lifetime.stop] -= owner.nbytes
        items = [
            _Item(turn, entry, alive, self._cuts_of(entry, index, work, lifetimes))
            for index, ((turn, entry), alive) in enumerate(zip(entries, accumulate(changes), strict=False))
        ]
        return _Account(work, items, lifetimes, sum(self._whole_cycles(entry) for _, entry in entries))

    def _as_stream(self, entry: Entry, work: Work) -> LaunchDraft | Stream:
        return Stream.of(entry, work.streamed) if isinstance(entry, PendingStep) else entry

    def _whole_cycles(self, entry: LaunchDraft | Stream) -> float:
        if isinstance(entry, LaunchDraft):
            return entry.launch.cycles
        if entry.step not in self._cycles:
            self._cycles[entry.step] = entry.step.cycles(self._builder)
        return self._cycles[entry.step]

    def _cuts_of(
        self, entry: LaunchDraft | Stream, index: int, work: Work, lifetimes: dict[Tensor, range]
    ) -> list[Cut]:
        if isinstance(entry, LaunchDraft):
            return [Cut(0, 0)]
        y = entry.step.result.owner
        operands = {x.owner for each in entry.members for x in each.step.operands}
        is_new = y in lifetimes and lifetimes[y].start == index and work.is_temporary(y)
        spent = tuple(
            x
            for x in dict.fromkeys(source.owner for source in entry.stored_sources if is_new)
            if x in lifetimes and lifetimes[x].stop == index + 1 and work.is_temporary(x) and x not in operands
            if x.nbytes >= PRICES.least_bytes
        )
        key = tuple(each.step for each in entry.members), spent, y in work.streamed
        if key not in self._cuts:
            self._cuts[key] = cuts(self._builder, entry, spent, y not in work.streamed)
        return self._cuts[key]


def _owners(entry: LaunchDraft | Stream) -> list[Tensor]:
    if isinstance(entry, LaunchDraft):
        return entry.owners
    operands = (x for each in entry.members for x in each.step.operands)
    return [x.owner for x in (*entry.stored_sources, *operands, entry.step.result)]

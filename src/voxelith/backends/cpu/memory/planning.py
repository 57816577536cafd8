"""Chooses, by the cost model, which tensors are never stored, how each pipeline is cut, and which weights are kept.

Memory has a price in cycles, and the plan with the least sum of its time and its peak is taken. The peak is that of the
turn in which most is alive, so every other turn takes the quickest cut that stays under it.

Pipelining one tensor may lower only one of several equal peaks. So the search goes on while the highest peak gains from
a change, and then returns to the best plan that it has seen. Nothing here depends on the number of threads.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from voxelith.backends.cpu.memory.cuts import Cut, cuts
from voxelith.backends.cpu.memory.pipelines import Pipeline
from voxelith.backends.cpu.memory.work import Entry, Work
from voxelith.backends.cpu.plan_builder import PendingProducer, PlanBuilder
from voxelith.plan.building import LaunchDraft
from voxelith.plan.tensor import Tensor


class Prices(NamedTuple):
    share_of_time: float = 0.2  # A twentieth of the process's memory is worth a hundredth of its time.
    most_slowdown: float = 0.02  # for all savings together, with vectors of up to 32 bytes
    process_bytes: int = 128 << 20  # Python, NumPy and LLVM take about this much beside any plan.
    least_bytes: int = 4 << 20  # A smaller tensor is left whole.


PRICES = Prices()
_LEAN_FACTOR = 8  # Where a budget has no room for the usual plan, memory is worth so much more time.
_HALF_ALLOWANCE = 3  # Half precision's larger tiles fill a slab less well, and have saved the time that this costs.
_SHARERS = 5  # So many layers must share the room for packed weights, if it raises the peak.
_GAP_SHARE = 1 / 32  # of the price of memory, for bytes that are under the peak
_LEAST_SHARE = 1 / 32  # of the highest peak, for a tensor that is worth trying to pipeline


class Run(NamedTuple):
    """A pipeline in its turn, and how it is cut. A result that is not stored is computed only for its moments."""

    pipeline: Pipeline
    cut: Cut
    is_stored: bool = True


class _Item(NamedTuple):
    """A launch or a pipeline, with the bytes of the whole tensors that are alive in it."""

    turn: int
    work: LaunchDraft | Pipeline
    alive: int
    cuts: Sequence[Cut]
    price: float  # of a byte under the peak, in cycles

    @property
    def least_bytes(self) -> int:
        return self.alive + min(cut.extra_bytes for cut in self.cuts)

    def cut_within(self, peak: int) -> Cut:
        """Return the quickest cut that fits. Few tensors fit in the gap that a lag leaves, so that counts too."""
        fitting = [cut for cut in self.cuts if self.alive + cut.extra_bytes <= peak]
        if whole := [cut for cut in fitting if not cut.slabs]:
            return whole[0]
        return min(fitting, key=lambda cut: cut.extra_cycles + self.price * cut.extra_bytes)


@dataclass(frozen=True)
class _Account:
    """The memory and the time of some work."""

    work: Work
    items: Sequence[_Item]
    lifetimes: dict[Tensor, range]  # of the large tensors, counting items
    cycles: float  # of the launches, and of the pipelines' last producers if they were whole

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
        """The cycles if each pipeline had its quickest cut."""
        return self.cycles + sum(min(cut.extra_cycles for cut in item.cuts) for item in self.items)


def plan_runs(
    builder: PlanBuilder, work: Work, results: Sequence[Tensor], may_pipeline: bool, is_lean: bool
) -> list[LaunchDraft | Run]:
    """Return the work's launches and pipelines in order, each pipeline with its cut."""
    producers = [pending.producer for pending in work.producers]
    largest = max((max(producer.result.owner.nbytes, producer.spare_weight_bytes) for producer in producers), default=0)
    if largest < PRICES.least_bytes:
        entries = (entry for turn in work.turns for entry in turn)
        return [Run(Pipeline.of(x, {}), Cut(0, 0)) if isinstance(x, PendingProducer) else x for x in entries]
    planner = _Planner(builder, work, results, _LEAN_FACTOR if is_lean else 1)
    account, peak = planner.best(may_pipeline)
    account = planner.with_weights_repacked(account, peak)
    return [
        Run(item.work, item.cut_within(peak), item.work.producer.result.owner not in account.work.pipelined)
        if isinstance(item.work, Pipeline)
        else item.work
        for item in account.items
    ]


class _Planner:
    def __init__(self, builder: PlanBuilder, work: Work, results: Sequence[Tensor], factor: int) -> None:
        self._builder, self._results = builder, set(results)
        self._cuts: dict[Hashable, list[Cut]] = {}
        self._cycles: dict[Hashable, float] = {}
        self._price = 0.0
        first = self._account(work)
        self._spare_weights = sum(pending.producer.spare_weight_bytes for pending in work.producers)
        all_bytes = max(first.peaks()) + self._spare_weights + PRICES.process_bytes
        self._price = factor * PRICES.share_of_time * first.cycles / all_bytes
        self._first = self._account(work)
        # Wider vectors shorten the arithmetic but no copy or launch, so the same saving takes more of the time.
        allowance = first.cycles * factor * PRICES.most_slowdown * max(builder.target.vector_bytes / 32, 1)
        self._most_cycles = first.cycles + allowance * (_HALF_ALLOWANCE if builder.is_half else 1)
        self._most_with_repacking = first.cycles + allowance

    def best(self, may_pipeline: bool) -> tuple[_Account, int]:
        """Return the best work that the search finds, and its peak."""
        accounts = [self._first]
        while better := self._best_change(accounts[-1], may_pipeline):
            accounts.append(better)
        options = [(each.cycles_within(peak), peak, each) for each in accounts for peak in sorted(each.peaks())]
        _, peak, account = min(options, key=lambda x: (x[0] > self._most_cycles, x[0] + self._price * x[1]))
        return account, peak

    def _best_change(self, account: _Account, may_pipeline: bool) -> _Account | None:
        best, most_gain = None, 0.0
        for work, turns in self._changes(account, may_pipeline):
            changed = self._account(work)
            saved = account.least_in(turns) - changed.least_in(turns)
            gain = self._price * saved - (changed.least_cycles - account.least_cycles)
            if saved > 0 and gain > most_gain and changed.least_cycles <= self._most_cycles:
                best, most_gain = changed, gain
        return best

    def _changes(self, account: _Account, may_pipeline: bool) -> Iterator[tuple[Work, range]]:
        """Yield the changes that could lower the highest peak, each with the turns that it should lower."""
        items, work = account.items, account.work
        top = max(range(len(items)), key=lambda index: items[index].least_bytes)
        if isinstance(pipeline := items[top].work, Pipeline) and (changed := work.with_detour(pipeline.producer)):
            yield changed, range(items[top].turn, items[top].turn + 1)
        for owner, lifetime in account.lifetimes.items() if may_pipeline else ():
            if top in lifetime and _LEAST_SHARE * items[top].alive < owner.nbytes:
                turns = range(items[lifetime.start].turn, items[lifetime[-1]].turn + 1)
                yield from ((changed, turns) for changed in self._pipelining(work, owner))

    def _pipelining(self, work: Work, owner: Tensor) -> Iterator[Work]:
        """Yield the work with a tensor pipelined. A chain's result may gain only if its input is pipelined too."""
        users = [(pending.producer, x) for pending, x in work.users.get(owner, ())]
        if len(writers := [producer for producer, x in users if x is producer.result]) == 1:
            repeats = len(users) - 2 + (writers[0].repeated() is not writers[0])
            if repeats * writers[0].cycles(self._builder) > self._price * owner.nbytes:
                return
        if writers and (changed := work.with_pipelined(owner)):
            yield changed
            for x in writers[0].sources if writers[0].is_elementwise else ():
                if x.size == owner.size and x.owner not in changed.pipelined:
                    yield from self._pipelining(changed, x.owner)

    def with_weights_repacked(self, account: _Account, peak: int) -> _Account:
        """Spend the time that is left on packing weights on each run, where that is cheap for the memory it saves."""
        left, options = self._most_with_repacking - account.cycles_within(peak), []
        for item in account.items:
            if (
                isinstance(item.work, Pipeline)
                and (saved := item.work.producer.spare_weight_bytes) > PRICES.least_bytes
            ):
                producer = item.work.producer
                cycles = producer.with_weights_repacked().cycles(self._builder) - producer.cycles(self._builder)
                # The packed weights need room for a moment, so one layer alone saves nothing at the peak.
                room = peak - item.alive - item.cut_within(peak).extra_bytes
                if room > saved or _SHARERS * saved < self._spare_weights:
                    options.append((cycles / min(saved, room + saved / 2), cycles, producer))
        chosen = set()
        for price, cycles, producer in sorted(options, key=lambda option: option[0]):
            if price < self._price and cycles < left:
                left -= cycles
                chosen.add(producer)
        work = account.work.changed(
            lambda x: x._replace(producer=x.producer.with_weights_repacked()) if x.producer in chosen else x
        )
        return self._account(work) if chosen else account

    def _account(self, work: Work) -> _Account:
        entries = [(turn, self._as_pipeline(entry, work)) for turn, each in enumerate(work.turns) for entry in each]
        lifetimes: dict[Tensor, range] = {}
        for index, (_, entry) in enumerate(entries):
            for owner in _owners(entry):
                is_own = work.is_temporary(owner) or owner in self._results
                if 16 * owner.nbytes >= PRICES.least_bytes and is_own and owner not in work.pipelined:
                    stop = len(entries) if owner in self._results else index + 1
                    lifetimes[owner] = range(lifetimes[owner].start if owner in lifetimes else index, stop)
        changes = [0] * (len(entries) + 1)
        for owner, lifetime in lifetimes.items():
            changes[lifetime.start] += owner.nbytes
            changes[lifetime.stop] -= owner.nbytes
        items = [
            _Item(turn, entry, alive, self._cuts_of(entry, index, work, lifetimes), _GAP_SHARE * self._price)
            for index, ((turn, entry), alive) in enumerate(zip(entries, accumulate(changes), strict=False))
        ]
        return _Account(work, items, lifetimes, sum(self._whole_cycles(entry) for _, entry in entries))

    def _as_pipeline(self, entry: Entry, work: Work) -> LaunchDraft | Pipeline:
        return Pipeline.of(entry, work.pipelined) if isinstance(entry, PendingProducer) else entry

    def _whole_cycles(self, entry: LaunchDraft | Pipeline) -> float:
        if isinstance(entry, LaunchDraft):
            return entry.launch.cycles
        if entry.producer not in self._cycles:
            self._cycles[entry.producer] = entry.producer.cycles(self._builder)
        return self._cycles[entry.producer]

    def _cuts_of(
        self, entry: LaunchDraft | Pipeline, index: int, work: Work, lifetimes: dict[Tensor, range]
    ) -> list[Cut]:
        if isinstance(entry, LaunchDraft):
            return [Cut(0, 0)]
        y = entry.producer.result.owner
        operands = {x.owner for each in entry.members for x in each.producer.operands}
        is_new = y in lifetimes and lifetimes[y].start == index and work.is_temporary(y)
        spent = tuple(
            x
            for x in dict.fromkeys(source.owner for source in entry.stored_sources if is_new)
            if x in lifetimes and lifetimes[x].stop == index + 1 and work.is_temporary(x) and x not in operands
            if x.nbytes >= PRICES.least_bytes
        )
        key = tuple(each.producer for each in entry.members), spent, y in work.pipelined
        if key not in self._cuts:
            self._cuts[key] = cuts(self._builder, entry, spent, y not in work.pipelined)
        return self._cuts[key]


def _owners(entry: LaunchDraft | Pipeline) -> list[Tensor]:
    if isinstance(entry, LaunchDraft):
        return entry.owners
    operands = (x for each in entry.members for x in each.producer.operands)
    return [x.owner for x in (*entry.stored_sources, *operands, entry.producer.result)]

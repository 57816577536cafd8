"""Loads a plan's kernels into this process, makes the driver's table for them, and runs it."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from voxelith.backends.cpu import jit
from voxelith.backends.cpu.driver.layout import ENDED, LINE, NOT_STARTED, Counter, Own, Record, State
from voxelith.backends.cpu.targets import Target
from voxelith.plan.data import Address, Launch, Plan, Role
from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import round_up
from voxelith.system import parking
from voxelith.system.addresses import address
from voxelith.system.cores import allowed_cpus, usable_cpus
from voxelith.system.thread_pool import in_parallel

Progress: TypeAlias = Callable[[float], None]  # It is told the share of the work that is done, from 0 to 1.
Timings: TypeAlias = list[tuple[Launch, float]]  # in seconds

JOINING_CYCLES = 20_000  # A thread that is awake pays for itself in a launch with so much work for it.
WAKING_CYCLES = 100_000  # One that has yet to be woken pays for itself in a run with so much.
_LONG_CYCLES = 200_000_000  # Beside so many for each thread, handing all the work to other threads costs nothing.
_SPINS = 4000  # These take about as long as it would to sleep and be woken.
_COMPILER_BYTES = 48 << 20  # what LLVM takes for a large kernel
_MOST_COMPILERS = 8  # More would wait for the GIL, under which their kernels are generated.
_PAST_ALL_TASKS = 1 << 62


def threads_that_pay(launch: Launch, threads: int) -> int:
    return max(min(threads, launch.tasks, int(launch.cycles / JOINING_CYCLES)), 1)


@cache
def _driver(target: Target) -> Any:
    def build() -> Any:
        from voxelith.backends.cpu.driver.generator import build_driver  # A warm cache spares this import.

        return build_driver(target)

    return jit.load(jit.cached_code("driver", target, build).code, target)


class LinkedPlan:
    """A plan that is ready to run. Making one compiles its kernels and packs its weights, but for those of repairs.

    If it `is_frugal`, that takes no more memory than a run does.
    A run supplies the base addresses: those of the arguments, and then those of the regions.
    """

    def __init__(self, plan: Plan, target: Target, is_frugal: bool = False) -> None:
        self.plan, self._target, self._driver = plan, target, _driver(target)
        useful = max((threads_that_pay(launch, plan.threads) for launch in plan.launches), default=1)
        # More threads than CPUs would only push each other's scratch memory out of the caches.
        self.threads = max(min(useful, int(plan.cycles / WAKING_CYCLES), len(allowed_cpus())), 1)
        self._functions: dict[int, Any] = {}  # They own their code.
        self._lay_out_state()
        self._make_table()
        usual = [index for index, launch in enumerate(plan.launches) if not launch.is_repair]
        missing = [plan.kernels[number].code for number in dict.fromkeys(plan.launches[i].kernel for i in usual)]
        compilers = min(plan.threads, usable_cpus(), _MOST_COMPILERS)
        if is_frugal:  # No tensor is resident yet, so the compilers may use the memory that the tensors will.
            compilers = min(compilers, 1 + sum(plan.region_bytes) // _COMPILER_BYTES)
        jit.compile_together([code.get for code in missing if not code.is_made], compilers)
        for index in usual:  # This compiles whatever is still missing.
            self._link(index)

    def _lay_out_state(self) -> None:
        plan = self.plan
        arguments, flags = plan.numbers(Role.ARGUMENT), plan.numbers(Role.FLAG)
        self._first_region = State.BASES + len(arguments)
        self._flag_base = self._first_region + len(plan.region_bytes)  # The state's own address goes here.
        self._positions = {number: State.BASES + index for index, number in enumerate(arguments)}
        self._positions |= {number: self._flag_base + 1 + index for index, number in enumerate(flags)}
        sleepers = round_up(self._flag_base + 1 + len(flags), LINE) + LINE
        self._counters = sleepers + round_up(self.threads, LINE) + LINE
        self._own = self._counters + LINE * (len(plan.launches) + 1)
        # The state need not begin on a cache line, so a spare line keeps the threads' areas apart.
        self._own_words = Own.ARGUMENTS + max((len(x.arguments) for x in plan.launches), default=0) + LINE

        self._state = state = (ctypes.c_int64 * (self._own + self.threads * self._own_words))()
        state[State.STOP], state[State.CURRENT], state[State.THREADS] = len(plan.launches), NOT_STARTED, self.threads
        state[State.ACQUIRE], state[State.RELEASE] = parking.ACQUIRE, parking.RELEASE
        state[State.SLEEPERS], state[State.COUNTERS] = sleepers, self._counters
        # Beyond a quota of CPUs, a spinning thread would take the place of one that has work.
        state[State.SPINS] = _SPINS if self.threads <= usable_cpus() else 0
        self._copy_state, self._ended = type(state).from_buffer_copy, ENDED + len(plan.launches)

    def _make_table(self) -> None:
        launches = self.plan.launches
        starts = list(accumulate((2 * len(x.arguments) for x in launches), initial=Record.SIZE * (len(launches) + 1)))
        self._table = np.zeros(starts[-1], np.int64)
        self._state[State.TABLE] = address(self._table)
        for index, (launch, start) in enumerate(zip(launches, starts, strict=False)):
            flag, is_raised = (self._positions[launch.guard.flag], launch.is_repair) if launch.guard else (0, False)
            fields = threads_that_pay(launch, self.threads) - 1, flag, is_raised, start
            self._record(index)[Record.HELPERS : Record.ARGUMENT_COUNT] = fields

    def _record(self, index: int) -> Array:
        return self._table[Record.SIZE * index : Record.SIZE * (index + 1)]

    def _link(self, index: int) -> None:
        launch, record = self.plan.launches[index], self._record(index)
        if (kernel := self.plan.kernels[launch.kernel]).is_python:
            return
        parameters, code = kernel.code.get()
        function = self._functions.setdefault(launch.kernel, jit.load(code, self._target))
        pairs = [word for name in parameters for word in self._relocation(launch.arguments[name])]
        self._table[record[Record.ARGUMENTS] :][: len(pairs)] = pairs
        record[Record.ARGUMENT_COUNT] = len(parameters)
        record[Record.FUNCTION] = ctypes.cast(function, ctypes.c_void_p).value  # Other runs may use it from now on.

    def _relocation(self, argument: int | Address) -> tuple[int, int]:
        """Return the position in the state of an argument's base, and what to add to that."""
        if isinstance(argument, int):
            return State.ZERO, argument
        buffer = self.plan.buffers[argument.buffer]
        match buffer.role:
            case Role.CONSTANT:
                return State.ZERO, address(buffer.tensor.within()) + argument.offset
            case Role.ARGUMENT:
                return self._positions[argument.buffer], argument.offset
            case Role.FLAG:
                return self._flag_base, 8 * self._positions[argument.buffer]
        return self._first_region + buffer.region, buffer.offset + argument.offset

    def run_alone(self, bases: Sequence[Array], scratch: Array) -> None:
        """Run all launches on this thread, with as little Python as can be. It is for plans that take microseconds."""
        state, position = self._copy_state(self._state), _BASES
        for array in bases:
            state[position] = address(array)
            position += 1
        state[position] = start = ctypes.addressof(state)
        self._driver(start, address(scratch), start + 8 * self._own)
        if state[_CURRENT] != self._ended:
            DriverRun(self, state).advance(bases, [scratch], state[_CURRENT] - ENDED, len(self.plan.launches))


_BASES, _CURRENT = State.BASES.value, State.CURRENT.value  # An enum's member is slow to look up.


class DriverRun:
    """The state of one run, which may pause between launches."""

    def __init__(self, linked: LinkedPlan, state: Any = None) -> None:
        self._linked, self._launches = linked, linked.plan.launches
        self._state = linked._copy_state(linked._state) if state is None else state

    def advance(
        self,
        bases: Sequence[Array | None],
        scratch: Sequence[Array],
        first: int,
        stop: int,
        progress: Progress | None = None,
        timings: Timings | None = None,
    ) -> None:
        """Run the launches from `first` up to `stop`. A base that none of them uses may be None.

        Each row of `scratch` is one thread's. With `timings`, the launches run one call at a time.
        """
        state = self._state
        addresses = [*(0 if array is None else address(array) for array in bases), ctypes.addressof(state)]
        state[State.BASES : State.BASES + len(addresses)] = addresses
        while first < stop:
            if timings is not None and not self._is_due(first):
                first += 1
                continue
            start = time.perf_counter()
            if not self._linked._record(first)[Record.FUNCTION] and self._is_due(first) and self._step_in(first):
                reached = first + 1
            else:
                reached = self._drive(first, stop if timings is None else first + 1, scratch, bases, progress)
            if timings is not None:
                timings.append((self._launches[first], time.perf_counter() - start))
            first = reached
        if progress:
            progress(self._share_done(stop))

    def _is_due(self, index: int) -> bool:
        record = self._linked._record(index)
        return bool(self._state[record[Record.FLAG]]) == bool(record[Record.IS_RAISED])

    def _step_in(self, index: int) -> bool:
        """Run a launch whose kernel is Python, and return True. Any other is a repair, which this links."""
        linked, launch = self._linked, self._launches[index]
        if not (kernel := linked.plan.kernels[launch.kernel]).is_python:
            linked._link(index)
            return False
        relocations = {name: linked._relocation(argument) for name, argument in launch.arguments.items()}
        kernel.code.get()({name: self._state[base] + number for name, (base, number) in relocations.items()})
        return True

    def _drive(self, first: int, stop: int, scratch: Sequence[Array], keep: object, progress: Progress | None) -> int:
        """Call the driver on every thread, and return the first launch that it left undone."""
        linked, state, start = self._linked, self._state, ctypes.addressof(self._state)
        state[State.FIRST], state[State.STOP], state[State.CURRENT] = first, stop, NOT_STARTED

        # An interrupt can leave a thread running, so the closure holds on to all that the kernels touch.
        def work(rank: int, _alive: object = keep) -> None:
            own = linked._own + rank * linked._own_words
            with parking.held_lock() as lock:
                state[own + Own.RANK], state[own + Own.LOCK] = rank, lock
                linked._driver(start, address(scratch[rank]), start + 8 * own)

        def cancel() -> None:
            for index in reversed(range(first, stop)):
                state[linked._counters + LINE * index + Counter.NEXT_TASK] = _PAST_ALL_TASKS

        def report() -> None:
            if progress and 0 <= (current := state[State.CURRENT]) < ENDED:
                progress(self._share_done(current))

        cycles = linked.plan.cycles if stop - first > 1 else self._launches[first].cycles
        is_long = cycles > _LONG_CYCLES * linked.threads
        in_parallel(work, min(linked.threads, len(scratch)), cancel if is_long else None, report if progress else None)
        return int(state[State.CURRENT] - ENDED)

    def _share_done(self, current: int) -> float:
        """Return the share of the plan's cycles that lie before the tasks of this launch that are still to take."""
        if current == len(self._launches):
            return 1
        done, launch = sum(x.cycles for x in self._launches[:current] if not x.is_repair), self._launches[current]
        taken = self._state[self._linked._counters + LINE * current + Counter.NEXT_TASK]
        done += 0 if launch.is_repair else launch.cycles * min(taken / launch.tasks, 1)
        return min(done / (self._linked.plan.cycles or 1), 1)

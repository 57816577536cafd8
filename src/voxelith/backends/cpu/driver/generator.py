"""Generates the driver: void driver(int64 *state, void *scratch, int64 *own). Every thread calls it once for a run.

One launch is open at a time. A thread that joins it calls its kernel, which returns when no task is left, and the last
thread to leave opens the next launch. So the barrier between launches waits for work, and never for a particular
thread: one that comes late, or that the system has set aside while it held no task, delays nobody.

A thread with nothing to do spins for a moment, and then sleeps. Each thread that joins a launch with room for more, or
that leaves for good, wakes two sleepers, so that all are awake after a logarithmic number of steps.
"""

from voxelith.backends.cpu.builder import Builder, Condition, Int, Pointer, Variable
from voxelith.backends.cpu.builder.emitter import Register
from voxelith.backends.cpu.builder.threading import (
    as_pointer,
    atomic_add,
    atomic_load,
    atomic_swap,
    call_address,
    compare_and_swap,
    pause,
)
from voxelith.backends.cpu.driver.layout import ENDED, LINE, NOT_STARTED, Counter, Own, Record, State
from voxelith.backends.cpu.targets import Target
from voxelith.shapes.dtypes import FLOAT32, INT64

_NONE = -1
_WOKEN_BY_EACH = 2


def build_driver(target: Target) -> Builder:
    k = Builder(target, FLOAT32)
    _Driver(k).generate()
    return k


class _Driver:
    def __init__(self, k: Builder) -> None:
        self._k = k
        # The driver has a kernel's signature, with other meanings for the first and the last parameter.
        self._state, self._own = (Pointer(k, "ptr", name, INT64, INT64) for name in ("%arguments", "%next_task"))
        self._table, self._current = as_pointer(self._field(State.TABLE)), self._state + State.CURRENT.value
        self._sleepers = self._state + self._field(State.SLEEPERS)

    def _field(self, field: State) -> Int:
        return self._state[field.value]

    def _record(self, launch: Int, field: Record) -> Int:
        return atomic_load(self._table + (launch * Record.SIZE.value + field.value))

    def _counter(self, launch: Int, counter: Counter) -> Pointer:
        return self._state + (self._field(State.COUNTERS) + launch * LINE + counter.value)

    def generate(self) -> None:
        k = self._k
        # `seen` is the latest launch that this thread knows to be open. If that is over, `candidate` is the next one.
        seen, candidate = Variable(k.index(NOT_STARTED)), Variable(self._field(State.FIRST))
        with k.loop_while(lambda: seen.value < ENDED):
            opened = Variable(k.index(_NONE))
            for is_over in k.cases(candidate.value > _NONE):
                if is_over:
                    following = self._next_due(candidate.value)
                    with k.when(compare_and_swap(self._current, seen.value, following)):
                        opened.value = following
                else:
                    self._wait_while_open(seen.value)
            seen.value, candidate.value = atomic_load(self._current), k.index(_NONE)
            with k.when(seen.value < ENDED):
                self._help(launch := seen.value, launch.equals(opened.value), candidate)
        self._wake_some()

    def _next_due(self, first: Int) -> Int:
        """Return the next launch whose guard lets it run, plus `ENDED` if this call must not or cannot run it."""
        k, launch, stop = self._k, Variable(first), self._field(State.STOP)

        def is_skipped() -> Condition:
            """Tell whether a launch's guard skips it.

            The table has a record after its last launch, so this reads nothing outside it.
            """
            flag = atomic_load(self._state + self._record(launch.value, Record.FLAG))
            is_lowered = flag.equals(0).as_int()
            return (launch.value < stop) & is_lowered.equals(self._record(launch.value, Record.IS_RAISED))

        with k.loop_while(is_skipped):
            launch.value += 1
        can_run = (launch.value < stop) & ~self._record(launch.value, Record.FUNCTION).equals(0)
        return can_run.select(launch.value, launch.value + ENDED)

    def _help(self, launch: Int, is_opener: Condition, candidate: Variable[Int]) -> None:
        """Take tasks of the launch if it has room for this thread, and note if it is over when this one leaves."""
        k, helpers, ticket = self._k, self._record(launch, Record.HELPERS), Variable(self._k.index(0))
        with k.when(~is_opener):
            ticket.value = k.index(1)
            with k.when(helpers > 0):
                ticket.value = atomic_add(self._counter(launch, Counter.TICKETS), 1) + 1
        with k.when(ticket.value <= helpers):
            with k.when(ticket.value < helpers):
                self._wake_some()
            atomic_add(inside := self._counter(launch, Counter.INSIDE), 1)
            arguments, next_task = self._bind_arguments(launch), self._counter(launch, Counter.NEXT_TASK)
            call_address(self._record(launch, Record.FUNCTION), arguments, k.scratch, next_task)
            with k.when(atomic_add(inside, -1).equals(1)):
                candidate.value = launch + 1

    def _bind_arguments(self, launch: Int) -> Pointer:
        pairs, arguments = self._table + self._record(launch, Record.ARGUMENTS), self._own + Own.ARGUMENTS.value
        with self._k.loop(self._record(launch, Record.ARGUMENT_COUNT)) as index:
            arguments[index] = self._state[pairs[2 * index]] + pairs[2 * index + 1]
        return arguments

    def _wait_while_open(self, launch: Int) -> None:
        k, spins = self._k, Variable(self._field(State.SPINS))

        def is_open() -> Condition:
            return atomic_load(self._current).equals(launch)

        with k.loop_while(is_open):
            spins.value -= 1
            for has_patience in k.cases(spins.value > 0):
                if has_patience:
                    pause(k)
                    continue
                # The lock is left for a waker before the last look, so no change is missed. If a waker has taken it,
                # it will release the lock, and this thread must acquire it again even if there is no more need to wait.
                place, lock = self._sleepers + self._own[Own.RANK.value], self._own[Own.LOCK.value]
                atomic_swap(place, lock)
                must_sleep = Variable(k.index(1))
                with k.when(~is_open()):
                    must_sleep.value = atomic_swap(place, 0).equals(0).as_int()
                with k.when(must_sleep.value > 0):
                    call_address(self._field(State.ACQUIRE), as_pointer(lock), Register(k, "i32", "1"))

    def _wake_some(self) -> None:
        k, rank, left = self._k, Variable(self._k.index(0)), Variable(self._k.index(_WOKEN_BY_EACH))
        with k.loop_while(lambda: (rank.value < self._field(State.THREADS)) & (left.value > 0)):
            with k.when(~atomic_load(place := self._sleepers + rank.value).equals(0)):
                lock = atomic_swap(place, 0)
                with k.when(~lock.equals(0)):
                    call_address(self._field(State.RELEASE), as_pointer(lock))
                    left.value -= 1
            rank.value += 1

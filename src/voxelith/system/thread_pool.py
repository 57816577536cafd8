"""Running work on other threads, such that a signal's exception may come between any two of the caller's steps."""

import atexit
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from queue import SimpleQueue
from threading import Lock, RLock, Thread, current_thread, main_thread
from typing import TypeVar

from voxelith.system.cores import MOST_THREADS
from voxelith.system.forking import after_fork

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_STOPPING_SECONDS = 1.5
_WAKING_SECONDS = 0.1  # A signal wakes a waiting thread only on POSIX, and only if it is delivered to that one.


def in_parallel(
    work: Callable[[int], None],
    threads: int,
    stop: Callable[[], None] | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> None:
    """Call work(0), and work(1), work(2)... on other threads if they are free in time.

    So any one call must be able to finish all the work. None is still running when this returns or raises.
    Long work comes with a way to `stop` it. Python handles signals in the main thread, but not while that is in a
    kernel, so it then only waits. Stopped work that does not end soon is left to end on its own.
    Any caller only waits if it has something to do `meanwhile`, which is called ten times a second.
    """
    waits = stop is not None and (meanwhile is not None or current_thread() is main_thread())
    turns, first_ended, errors = [RLock() for _ in range(threads)], Lock(), list[BaseException]()
    first_ended.acquire()
    deadline = None

    def take_turn(index: int) -> None:
        if turns[index].acquire(blocking=False):
            try:
                work(index)
            except BaseException as error:
                errors.append(error)
            finally:
                turns[index].release()
                if not index:
                    first_ended.release()

    try:
        try:
            for index in range(0 if waits else 1, threads):
                _pool().submit(partial(take_turn, index))
        except RuntimeError:  # No more threads to be had.
            waits = False
        if not waits and turns[0].acquire():
            work(0)
        while waits and not first_ended.acquire(timeout=_WAKING_SECONDS):
            if meanwhile:
                meanwhile()
    except BaseException:
        if stop:
            stop()
            deadline = time.monotonic() + _STOPPING_SECONDS
        raise
    finally:
        for turn in turns:  # They stay taken, so a thread that comes late does nothing.
            if not turn.acquire(timeout=-1 if deadline is None else max(deadline - time.monotonic(), 0)):
                _pool().left_running.append(turn.acquire)
    if errors:
        raise errors[0]


def run_uninterrupted(function: Callable[[], _Result]) -> _Result:
    """Call a function where no signal's exception reaches it. The caller still gets the exception, and soon."""
    results: list[_Result] = []
    in_parallel(lambda _: results.append(function()), 1, stop=lambda: None)
    return results[0]


def map_in_parallel(function: Callable[[_Item], _Result], items: Sequence[_Item], threads: int) -> list[_Result]:
    """Return the function's result for each item. It gains from the threads only where it releases the GIL."""
    results: dict[int, _Result] = {}
    todo = deque(enumerate(items))

    def work(_: int) -> None:
        while True:
            try:
                index, item = todo.popleft()
            except IndexError:
                return
            results[index] = function(item)

    if items:
        in_parallel(work, min(threads, len(items)), stop=todo.clear)
    return [results[index] for index in range(len(items))]


def beside(main: Callable[[], object], others: Sequence[Callable[[], object]]) -> None:
    """Call `main` on this thread, and meanwhile the others in turn on another. After an error, none begins."""
    todo, lock = deque(others), Lock()

    def work(index: int) -> None:
        try:
            if not index:
                main()
            with lock:
                while todo:
                    todo.popleft()()
        except BaseException:
            todo.clear()
            raise

    in_parallel(work, 1 + bool(others))


class _Pool:
    """Daemon threads that take tasks from a queue. A new one starts only when none is idle.

    `ThreadPoolExecutor.submit` takes a lock in Python code, which stays taken if Ctrl-C comes just then.
    """

    def __init__(self) -> None:
        self.left_running: list[Callable[[], object]] = []  # Each waits for some work to end.
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle: list[None] = []
        self._started = 0

    def submit(self, task: Callable[[], None]) -> None:
        if sys.is_finalizing():
            raise RuntimeError("no other thread runs any more")
        try:
            self._idle.pop()
        except IndexError:
            if self._started < MOST_THREADS:
                Thread(target=self._serve, name=f"voxelith_{self._started}", daemon=True).start()
                self._started += 1
        self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            self._tasks.get()()
            self._idle.append(None)


_pool = cache(_Pool)
after_fork(_pool.cache_clear)


@atexit.register
def _wait_for_work() -> None:
    """LLVM must not be at work while the process unloads it."""
    for wait in _pool().left_running:
        wait()

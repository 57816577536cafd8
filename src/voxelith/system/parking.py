"""Lets generated code put a thread to sleep and wake it, on any system and without the interpreter's lock.

Python's own low-level locks serve as semaphores. A thread's lock is normally held, so the thread sleeps by acquiring it
once more, and another wakes it by releasing it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))

# These are the addresses of acquire(lock, waits) and release(lock).
ACQUIRE, RELEASE = (
    ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (_acquire, ctypes.pythonapi.PyThread_release_lock)
)

_spare_locks: list[int] = []


@contextmanager
def held_lock() -> Iterator[int]:
    """Yield the address of a lock that is held, and that no other thread sleeps on."""
    try:
        lock = _spare_locks.pop()
    except IndexError:
        _acquire(lock := _allocate(), 0)
    yield lock
    _spare_locks.append(lock)

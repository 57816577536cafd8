"""Where the driver finds things. All positions count 64-bit words.

The **table** is made once for a plan. It has a record for each launch, and then each launch's arguments as pairs: the
position in the state of a base address, and a number to add to it. Plain numbers and constants use the base `ZERO`.

The **state** belongs to one run, and all threads share it. After the fields below come the base addresses, the flags,
a word for each thread that may sleep, a line of counters for each launch, and each thread's own area.
"""

from enum import IntEnum

from voxelith.system.caches import LONGEST_LINE

LINE = LONGEST_LINE // 8  # The words in a cache line.


class Record(IntEnum):
    """A launch in the table."""

    FUNCTION = 0  # This is 0 if Python has to step in, to compile the kernel or because it is Python itself.
    HELPERS = 1  # the most threads that it pays to add to the one that opens the launch
    FLAG = 2  # the position of its guard's flag in the state, or `State.ZERO`
    IS_RAISED = 3  # 1 if it runs only when that word is not zero, and 0 if only when it is
    ARGUMENTS = 4  # the position of its arguments in the table
    ARGUMENT_COUNT = 5
    SIZE = 6


class State(IntEnum):
    ZERO = 0
    TABLE = 1  # its address
    FIRST = 2  # This call runs the launches from `FIRST` up to `STOP`.
    STOP = 3
    THREADS = 4
    SPINS = 5  # how often a waiting thread looks for work before it sleeps
    ACQUIRE = 6  # the addresses of the functions that put a thread to sleep and wake it
    RELEASE = 7
    SLEEPERS = 8  # the position of the words in which sleeping threads leave their locks
    COUNTERS = 9  # the position of the launches' counters
    CURRENT = 3 * LINE  # the launch that is open, on a cache line of its own
    BASES = 5 * LINE


# `CURRENT` is `NOT_STARTED` at first. In the end it is `ENDED` plus the number of the first launch that is still to do.
NOT_STARTED, ENDED = -1, 1 << 40


class Counter(IntEnum):
    """A launch in the state."""

    NEXT_TASK = 0
    INSIDE = 1  # the threads that are in its kernel
    TICKETS = 2  # the threads that have offered to help


class Own(IntEnum):
    """A thread's own area in the state."""

    RANK = 0
    LOCK = 1
    ARGUMENTS = 2  # Those of its present launch go here.

"""Converts the time step of a series from a file's unit to seconds."""

import math
from typing import Any

_SECONDS = {
    name: length
    for length, names in {
        1e-12: "ps picosecond picoseconds",
        1e-9: "ns nsec nanosecond nanoseconds",
        1e-6: "us μs usec microsecond microseconds",
        1e-3: "ms msec millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "min mins minute minutes",
        3600.0: "h hr hour hours",
        86400.0: "d day days",
    }.items()
    for name in names.split()
}


def in_seconds(step: Any, unit: object) -> float | None:
    """Return a step in seconds, or None unless it is a number above 0 in a unit of time.

    A step with no unit is taken for seconds, but not one of exactly 1, which writers put where they know none.
    """
    try:
        length = _SECONDS.get(str(unit).strip().casefold(), 0) if unit else float(step) != 1
        seconds = float(step) * length
    except (TypeError, ValueError):
        return None
    return seconds if 0 < seconds < math.inf else None

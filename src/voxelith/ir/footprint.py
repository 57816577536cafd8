"""Which cells of an input an op reads for each cell of its output."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Reach:
    """Cell o along the output's `axis` reads from (step o + first) // divisor to (step o + last) // divisor.

    Borders play no part: what lies beyond them counts as read.
    """

    axis: int
    first: int = 0
    last: int = 0
    step: int = 1
    divisor: int = 1


# By the axis of the input. One that is not listed may be read from end to end.
Footprint: TypeAlias = Mapping[int, Reach]


def in_place(axes: Iterable[int]) -> dict[int, Reach]:
    return {axis: Reach(axis) for axis in axes}

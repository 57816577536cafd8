"""Which cells of an input an op reads for each cell of its output."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Reach:
    """The cells that an op reads along one axis of an input, for each cell of its output.

    Cell o along the output's `axis` reads from (step o + first) // divisor to (step o + last) // divisor. Borders play
    no part: what lies beyond them counts as read.
    """

    axis: int
    first: int = 0
    last: int = 0
    step: int = 1
    divisor: int = 1


# The reach along each axis of an input. An axis that is not listed may be read from end to end.
Footprint: TypeAlias = Mapping[int, Reach]


def in_place(axes: Iterable[int]) -> dict[int, Reach]:
    return {axis: Reach(axis) for axis in axes}

"""What a job must keep within, and the lengths that its tiles may have."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxelith.errors import OutOfMemoryError
from voxelith.runtime.budget import Budget
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import PlanCache
from voxelith.shapes.dtypes import DType
from voxelith.shapes.rounding import ceil_div, round_up

SHORTEST_TILE = 4
_GROWN_WORKERS = 128  # The size that a cluster which may grow is expected to reach.


@dataclass(frozen=True)
class TilingLimits:
    """Where and how a job will run."""

    budget: Budget
    threads: int
    options: CompileOptions
    input_order: tuple[int, ...]  # of its axes in storage
    scratch_free: float = math.inf
    input_is_at_hand: bool = False  # A run on all of it needs no copy.
    slow_input: DType | None = None  # The network's dtype, if the input is worth reading ahead.
    has_slow_result: bool = False
    result_bytes: int = 0  # if it is gathered in memory
    result_chunks: Mapping[int, int] = field(default_factory=dict)  # by axis: no two tiles may share one
    may_hold: bool = True  # arrays between stages, in memory
    workers: int = 1
    may_grow: bool = False  # More workers may join while it runs.
    host_bytes: int | None = None  # If the budget is a GPU's: the main memory for all that stays there.
    plans: PlanCache | None = None  # that several jobs of one stage share

    @property
    def is_frugal(self) -> bool:
        """Whether plans must take no memory beyond their own account. The default budget leaves room for more."""
        return self.budget.is_given

    def rounds(self, tiles: Any) -> Any:
        """Return how many tiles the busiest worker can expect to compute, for a number of tiles or an array of them."""
        rounds = np.ceil(tiles / self.workers)
        if not self.may_grow:
            return rounds
        # A cluster is taken to be as likely to grow as to stay. So a job that is cheap to cut has tiles for latecomers.
        return (rounds + np.ceil(tiles / max(self.workers, _GROWN_WORKERS))) / 2

    def refusal(self, working: int, advice: str = "") -> OutOfMemoryError:
        if 2 * self.result_bytes > working + self.budget.taken:
            advice = "Most of it is the result: pass one on disk as out."
        return self.budget.refusal(working, advice)


def tile_lengths(size: int, multiple: int = 1) -> list[int]:
    """List them from the whole axis down. Round lengths keep strides in phase, so the inner tiles share one plan."""
    lengths, count = {size}, 2
    while (even := ceil_div(size, count)) >= SHORTEST_TILE:
        step = multiple if multiple > 1 else min(1 << max(even.bit_length() - 3, 0), 32)
        lengths.add(min(round_up(even, step), size))
        count = max(count + 1, count * 5 // 4)
    return sorted(lengths, reverse=True)

"""The arguments of sliding windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from voxelith.errors import ArgumentError
from voxelith.ops.arguments import axis_numbers, each, finite_number, listed, one_of, whole_number
from voxelith.tiling.windows import BLENDS, Windows


@dataclass(frozen=True)
class WindowOptions:
    """As the caller gave them."""

    window: int | Sequence[int] | None = None
    overlap: float | Sequence[float] = 0.25
    blend: str = "constant"
    mirror: bool | int | Sequence[int] = False

    def parse(self, default_size: Sequence[int]) -> Windows:
        rank = len(default_size)

        def per_axis(name: str, given: Any, convert: Any) -> tuple[Any, ...]:
            values = each(given, convert) or (convert(given),) * rank
            if len(values) != rank:
                raise ArgumentError(f"predict: {name} needs one number, or one for each of {rank} axes, not {given}.")
            return values

        given = default_size if self.window is None else self.window
        size = per_axis("window", given, partial(whole_number, "predict", "window", least=1))
        overlap = per_axis("overlap", self.overlap, partial(finite_number, "predict", "overlap"))
        if not all(0 <= share < 1 for share in overlap):
            raise ArgumentError(f"predict: overlap is a share of the window, from 0 to below 1, not {self.overlap}.")
        is_flag = isinstance(self.mirror, bool | np.bool_)
        axes = range(rank * bool(self.mirror)) if is_flag else axis_numbers("predict", "mirror", listed(self.mirror))
        if not all(-rank <= axis < rank for axis in axes):
            raise ArgumentError(f"predict: mirror counts the spatial axes from 0 to {rank - 1}, not {self.mirror}.")
        mirror = tuple(sorted({axis % rank for axis in axes}))
        return Windows(size, overlap, one_of("predict", "blend", self.blend, BLENDS), mirror)

"""What a step of a recipe is given, and what it gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from voxelith.shapes.dtypes import FLOAT32, DType
from voxelith.volumes.arrays.pieces import Sliceable, piece_bytes, size_in_bytes
from voxelith.volumes.arrays.resampling import Line
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.statistics import Range
from voxelith.volumes.volume import Volume


@dataclass
class Needs:
    """The memory that some steps will take: what they leave `held`, and the most that one takes beside that."""

    held: int = 0
    working: int = 0


@dataclass(frozen=True)
class Context:
    """Where steps work. `dtype` is that of the network's input.

    A recipe is applied twice. The first time gives an outline, which has the right shapes but no meaningful values.
    Steps then note their `needs` instead of reading voxels, so that whatever is wrong is refused before the work.
    """

    room: MemoryOrScratch
    threads: int
    dtype: DType = FLOAT32
    is_spacing_given: bool = False  # whether the caller has stated the volume's spacing, in place of its file
    needs: Needs | None = None  # only for an outline
    found: dict[Step, Any] = field(default_factory=dict)  # what a step had to read even for the outline

    def note(self, working: int, held: int = 0) -> bool:
        """Tell whether this is an outline. If so, note a step's needs, of which `held` may go to a scratch file."""
        if self.needs:
            self.needs.working = max(self.needs.working, working)
            self.needs.held += held * self.room.holds(held)
        return self.needs is not None

    def computed(self, array: Sliceable, even_on_disk: bool = False) -> Sliceable:
        """Work a view out once, as `MemoryOrScratch.computed` does."""
        return array if self.note(piece_bytes(array), size_in_bytes(array)) else self.room.computed(array, even_on_disk)


@dataclass(frozen=True)
class Applied:
    """The volume after a step, and the way back for a result.

    A step that changes the grid gives `lines_back`, which place the old voxels among the new. Any other gives a
    function to `undo` it, unless there is nothing to undo.
    """

    volume: Volume
    undo: Callable[[Volume], Volume] | None = None
    lines_back: Sequence[Line] = ()
    ranges: list[Range] | None = None  # of each channel, if the step knows them


@dataclass(frozen=True)
class Step(ABC):
    """One thing that is done to a volume. It gives views, which compute voxels only as they are read."""

    @abstractmethod
    def apply(self, volume: Volume, context: Context) -> Applied: ...

"""What a caller is told of a job before it runs."""

from dataclasses import dataclass

from voxelith.runtime.budget import format_bytes
from voxelith.volumes.volume import format_sizes


@dataclass(frozen=True)
class TiledStage:
    layer: str  # the last that it computes
    tiles: int
    tile_shape: tuple[int, ...]  # channels first


@dataclass(frozen=True)
class Tiling:
    """How a prediction will run. Sizes are in bytes. `work` is 1 if no tile repeats any of another's work.

    Each window runs on so many `mirrors`, itself included, in so many `folds`, which are networks that are averaged.
    """

    stages: tuple[TiledStage, ...]
    windows: int
    work: float
    budget: int
    peak_bytes: int
    scratch_bytes: int
    mirrors: int = 1
    folds: int = 1

    @property
    def passes(self) -> int:
        """How often a network runs, apart from the work that tiles repeat."""
        return max(self.windows, 1) * self.mirrors * self.folds

    @property
    def is_whole(self) -> bool:
        return not self.windows and sum(stage.tiles for stage in self.stages) == 1

    def __str__(self) -> str:
        tiles, size = sum(stage.tiles for stage in self.stages), format_sizes(self.stages[0].tile_shape[1:])
        if len(self.stages) > 1:
            parts = [f"{tiles:,} exact tiles in {len(self.stages)} stages"]
        elif self.windows:
            windows = f"{self.windows:,} window{'s' * (self.windows > 1)}"
            windows += f" x {self.mirrors} mirrors" * (self.mirrors > 1) + f" x {self.folds} folds" * (self.folds > 1)
            parts = [
                windows
                + f" = {self.passes:,} passes" * (self.passes > self.windows)
                + f" in {tiles:,} tiles" * (tiles > 1)
            ]
        else:
            parts = [f"{tiles:,} exact tiles of {size}" if tiles > 1 else "the whole volume at once"]
        parts += [f"{self.work:.2f} times the work"] * (tiles > 1)
        parts += [f"{format_bytes(self.peak_bytes)} of memory out of {format_bytes(self.budget)}"]
        parts += [f"{format_bytes(self.scratch_bytes)} of scratch files"] * (self.scratch_bytes > 0)
        return f"Plan: {', '.join(parts)}."

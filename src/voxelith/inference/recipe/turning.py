"""The steps that reorder and flip a volume's axes. Every voxel keeps its place in the world."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import methodcaller

from voxelith.errors import VolumeError
from voxelith.inference.recipe.step import Applied, Context, Step
from voxelith.volumes.axis_names import USUAL_NAMES, named_axes
from voxelith.volumes.volume import Volume


@dataclass(frozen=True)
class Orient(Step):
    """Turns the axes to point as an orientation code such as "RAS" says."""

    orientation: str

    def apply(self, volume: Volume, context: Context) -> Applied:
        if not volume.geometry.is_anatomical:
            raise VolumeError(
                f"The volume does not say how it is oriented, so it cannot be turned to {self.orientation}. "
                "Give its orientation with --input-orient, or an affine in Python. --orient none skips this step."
            )
        return turned(volume, *volume.geometry.turn_to(self.orientation))


@dataclass(frozen=True)
class ChooseSlices(Step):
    """Decides along which axis a 2-D network's slices follow each other, for the later steps to look up.

    By default that is k of a scan and z of a stack, or the only axis of length 1, which a 2-D image has.
    """

    axis: str | None = None

    def apply(self, volume: Volume, context: Context) -> Applied:
        if self.axis is None and volume.grid.count(1) == 1:
            context.found[self] = volume.grid.index(1)
        else:
            context.found[self] = ("ijk" + spatial_letters(volume)).index(self.axis or "z") % 3
        return Applied(volume)


@dataclass(frozen=True)
class OrderAxes(Step):
    """Puts the axes in the order in which the network takes them. A 2-D network's slice axis comes first."""

    letters: str = "ijk"
    slices: ChooseSlices | None = None

    def apply(self, volume: Volume, context: Context) -> Applied:
        axes = ["ijk".index(letter) for letter in self.letters]
        if self.slices:
            axes.sort(key=context.found[self.slices].__ne__)
        return turned(volume, axes)


def spatial_letters(volume: Volume) -> str:
    """Return which axis is x, y and z. Unless the file says, a scan has them in that order and a stack reversed."""
    geometry, named = volume.geometry, named_axes(volume.geometry.axis_names)
    is_scan = geometry.is_scan or geometry.is_anatomical
    return named if named and set(named) == set(USUAL_NAMES) else "xyz" if is_scan else "zyx"


def turned(volume: Volume, axes: Sequence[int], flipped: Sequence[int] = ()) -> Applied:
    if list(axes) == [0, 1, 2] and not flipped:
        return Applied(volume)
    back = [list(axes).index(axis) for axis in range(3)], [axes[n] for n in flipped]
    return Applied(volume.turned(axes, flipped), methodcaller("turned", *back))

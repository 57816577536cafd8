"""Brings volumes onto one grid, and joins them as channels. In messages, each goes by a name such as its file's."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from voxelith.errors import VolumeError
from voxelith.volumes.arrays.resampling import Line, Resampled
from voxelith.volumes.arrays.views import Stacked, arranged
from voxelith.volumes.volume import Volume, describe, frames_and_channels, in_order_of

_GRID_TOLERANCE = 0.05  # in voxels: how far apart two grids may lie, and still count as one
_STEP_TOLERANCE = 1e-3  # the share by which two time steps may differ, and still count as one


def check_inputs(names: Sequence[str], volumes: Sequence[Volume], inputs: Sequence[int | None]) -> None:
    """Raise unless the volumes' channels fit a network's inputs, each of which takes so many or any number."""
    counts = [frames_and_channels(volume.data.shape)[1] for volume in volumes]
    if len(counts) == len(inputs):
        fits = all(wanted in (None, count) for wanted, count in zip(inputs, counts, strict=True))
    else:
        # Only one input of an open count can take the channels that are left over.
        spare = sum(counts) - sum(wanted or 1 for wanted in inputs)
        fits = (len(counts) == 1 or max(counts) == 1) and (spare == 0 or (spare > 0 and inputs.count(None) == 1))
    if not fits:
        takes = " and ".join(str(wanted or "any number of") for wanted in inputs)
        have = ", and ".join(f"{name} has {count}" for name, count in zip(names, counts, strict=True))
        raise VolumeError(
            f"The network takes {len(inputs)} inputs, with {takes} channel(s), but {have}. Name one file for each "
            "input in that order, one file for each channel, or one file with all the channels."
        )


def stacked(names: Sequence[str], volumes: Sequence[Volume]) -> Volume:
    """Join the volumes along the channels, on the grid of the first."""
    (first, *later), time_step = volumes, _common_time_step(names, volumes)
    aligned = [
        first,
        *(on_grid_of(first, other, names[0], name) for other, name in zip(later, names[1:], strict=True)),
    ]
    data = Stacked([channel for volume in aligned for channel in volume.channels])
    channel_names = [name for volume in volumes for name in volume.channel_names or [""] * len(volume.channels)]
    case = Volume(
        arranged(data, [1, 0, 2, 3, 4]) if first.is_series else data,
        first.geometry,
        time_step=time_step,
        channel_names=channel_names if any(channel_names) else None,
    )
    case.files = [file for volume in volumes for file in volume.files]
    return case


def _common_time_step(names: Sequence[str], volumes: Sequence[Volume]) -> float | None:
    """Return the time step of the files that state one. Raise unless all have the same time points."""
    counts = [frames_and_channels(volume.data.shape)[0] for volume in volumes]
    steps = [volume.time_step for volume in volumes if volume.time_step]
    if len(set(counts)) > 1 or not all(math.isclose(step, steps[0], rel_tol=_STEP_TOLERANCE) for step in steps):
        have = (
            f"{name} has {count}" + (f" that are {volume.time_step:.4g} s apart" if volume.time_step else "")
            for name, count, volume in zip(names, counts, volumes, strict=True)
        )
        raise VolumeError(f"The files of a case must have the same time points, but {', and '.join(have)}.")
    return steps[0] if steps else None


def on_grid_of(first: Volume, other: Volume, first_name: str, name: str) -> Volume:
    """Return `other` with its axes turned to match those of `first`. Raise if the two grids then differ."""
    if first.orientation and other.orientation:
        turned = other.turned(*other.geometry.turn_to(first.orientation))
    else:
        turned = in_order_of(other, first.geometry.axis_names)
    own, wanted = turned.geometry, first.geometry
    corners = np.array([[*corner, 1] for corner in product(*((0, size - 1) for size in first.grid))]).T
    if own.is_anatomical and wanted.is_anatomical:
        distance = abs(np.linalg.solve(wanted.affine, own.affine) @ corners - corners).max()
    else:
        distance = (abs(own.spacing / wanted.spacing - 1) * first.grid).max() * (own.has_spacing and wanted.has_spacing)
    if turned.grid != first.grid or distance > _GRID_TOLERANCE:
        grids = (f"{n} has {describe(v.grid, v.geometry)}" for n, v in ((first_name, first), (name, other)))
        apart = f" Their voxels lie up to {distance:.3g} voxels apart." * (turned.grid == first.grid)
        raise VolumeError(f"The files of a case must be on one grid, but {', and '.join(grids)}.{apart}")
    return turned


def sampled_on_grid_of(first: Volume, other: Volume, margin: float = np.inf) -> Volume:
    """Return the nearest voxels of `other` on the grid of `first`, whose axes have the same directions.

    What lies more than `margin` voxels beyond the outermost is 0.
    """
    change = np.linalg.solve(other.geometry.affine, first.geometry.affine)
    if other.grid == first.grid and np.allclose(change, np.eye(4)):
        return other
    lines = [Line(size, change[axis, 3], change[axis, axis], margin) for axis, size in enumerate(first.grid)]
    return Volume(Resampled(other.data, lines, "nearest", 0, other.data.dtype), first.geometry)

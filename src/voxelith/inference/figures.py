"""What a report says of a case that is done: its grids, and how much there is of each label."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from voxelith.inference.digests import digest_contents
from voxelith.inference.recipe.prepared import Prepared
from voxelith.inference.scores_table import ScoresTable
from voxelith.volumes.labels import count_labels
from voxelith.volumes.volume import Volume

Figures = dict[str, Any]


def figures(source: Volume, fed: Prepared, result: Volume | ScoresTable, axes: Sequence[str]) -> Figures:
    """Return the figures for a case's labels or a classifier's result. The case loops over these `axes`."""
    ranges = [[end if math.isfinite(end) else None for end in (each.low, each.high)] for each in fed.ranges]
    found = {"sha256": digest_contents(source.files), "input": _grid(source), "fed": _grid(fed) | {"ranges": ranges}}
    if isinstance(result, ScoresTable):
        return found | {"labels": [], "scores": list(result.entries())}
    size, labels = result.geometry.voxel_millilitres, []
    for place, counts in _counts(result, axes):
        for value, name in (result.label_names or {}).items():
            amounts = {"voxels": counts[value], "millilitres": size and counts[value] * size}
            labels.append(place | {"value": value, "name": name or None, **amounts})
    return found | {"labels": labels}


def _counts(labels: Volume, axes: Sequence[str]) -> Iterator[tuple[dict[str, int], Counter[int]]]:
    """Yield the place of each frame and channel along these axes, and the voxels of each label there."""
    for frame, volume in enumerate(labels.frames):
        for channel, data in enumerate(volume.channels):
            place = {"frame": frame, "channel": channel}
            yield {axis: place[axis] for axis in axes}, count_labels(data)


def _grid(volume: Volume) -> dict[str, Any]:
    return {"shape": volume.data.shape, "orientation": volume.orientation, "spacing": volume.spacing}


def recounted(found: Figures, labels: Volume) -> Figures:
    """Return a case's figures with the counts of these labels, which differ from its own in a few voxels at most."""
    largest = max(found["labels"], key=lambda label: label["voxels"])
    size = largest["millilitres"] and largest["millilitres"] / largest["voxels"]
    axes = [axis for axis in ("frame", "channel") if axis in largest]
    counts = {tuple(place.values()): own for place, own in _counts(labels, axes)}

    def recount(label: dict[str, Any]) -> dict[str, Any]:
        voxels = counts[tuple(label[axis] for axis in axes)][label["value"]]
        return label if voxels == label["voxels"] else label | {"voxels": voxels, "millilitres": size and voxels * size}

    return found | {"labels": list(map(recount, found["labels"]))}

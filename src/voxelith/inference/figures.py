"""What a report says of a model, and of a case that is done: its grids, and how much there is of each label."""

import math
import os
from pathlib import Path
from typing import Any

from voxelith.inference.digests import digest_contents
from voxelith.system.files import digest_file
from voxelith.volumes.labels import count_labels
from voxelith.volumes.preparation import Prepared
from voxelith.volumes.volume import Volume


def describe_model(model: object, digest: str) -> dict[str, Any]:
    """`digest` covers weights in other files too."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    return {"path": path and str(path), "sha256": path and digest_file(path).hexdigest(), "digest": digest}


def figures(source: Volume, fed: Prepared, labels: Volume) -> dict[str, Any]:
    counts, size = count_labels(labels.data), labels.geometry.voxel_millilitres
    ranges = [[end if math.isfinite(end) else None for end in (each.low, each.high)] for each in fed.ranges]
    return {
        "sha256": digest_contents(source.files),
        "input": _grid(source),
        "fed": _grid(fed) | {"ranges": ranges},
        "labels": [
            {
                "value": value,
                "name": name or None,
                "voxels": counts[value],
                "millilitres": size and counts[value] * size,
            }
            for value, name in (labels.label_names or {}).items()
        ],
    }


def _grid(volume: Volume) -> dict[str, Any]:
    return {"shape": volume.data.shape, "orientation": volume.orientation, "spacing": volume.spacing}


def recounted(found: dict[str, Any], labels: Volume) -> dict[str, Any]:
    """Return a case's figures with the counts of these labels, which differ from its own in a few voxels at most."""
    counts, largest = count_labels(labels.data), max(found["labels"], key=lambda label: label["voxels"])
    size = largest["millilitres"] and largest["millilitres"] / largest["voxels"]

    def recount(label: dict[str, Any]) -> dict[str, Any]:
        voxels = counts[label["value"]]
        return label if voxels == label["voxels"] else label | {"voxels": voxels, "millilitres": size and voxels * size}

    return found | {"labels": list(map(recount, found["labels"]))}

"""The record of a run, as JSON: what went in, how it was run, and how much there is of each label."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from voxelith.api.digests import digest_file, files_in
from voxelith.errors import OutputError, VolumeError
from voxelith.files import atomic_write
from voxelith.version import __version__
from voxelith.volumes.labels import count_labels
from voxelith.volumes.preparation import Prepared
from voxelith.volumes.volume import Volume

_FORMAT = 1
_DECIDING = ("models", "settings", "reading")  # what the results depend on


class Report:
    def __init__(self, path: Path, heading: Mapping[str, Any]) -> None:
        self._path, self._heading = path, json.loads(json.dumps(heading))
        self._cases: dict[str, Any] = {}  # by their output's name

    def continue_earlier(self) -> None:
        """Keep its cases, so that those which are skipped now do not lose their figures."""
        try:
            earlier = json.loads(self._path.read_bytes())
            self._cases = {Path(case["output"]).name: case for case in earlier["cases"]}
            changed = [key for key in _DECIDING if _deciding(earlier[key]) != _deciding(self._heading[key])]
            cause = f"the {' and '.join(changed)} changed" if changed else None
            cause = cause if earlier["format"] == _FORMAT else "a later version of Voxelith wrote it"
        except (OSError, ValueError, TypeError, KeyError):
            cause = "it is no report, or is damaged"
        if cause:
            raise OutputError(f"Cannot continue the report {str(self._path)!r}: {cause}. Name another file.")

    def add(self, sources: Sequence[Path], destination: Path, status: str, **more: Any) -> None:
        if status != "skipped" or self._cases.get(destination.name, {}).get("status") != "done":
            named = {"inputs": list(map(str, sources)), "output": str(destination), "status": status}
            self._cases[destination.name] = named | more

    def write(self) -> None:
        whole = {"format": _FORMAT, "version": __version__, **self._heading, "cases": list(self._cases.values())}
        with atomic_write(self._path) as temporary:
            temporary.write_text(json.dumps(whole, indent=2) + "\n")


def _deciding(entry: Any) -> Any:
    """A model may have moved."""
    return [model["digest"] for model in entry] if isinstance(entry, list) else entry


def describe_model(model: object, digest: str) -> dict[str, Any]:
    """`digest` covers weights in other files too."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    return {"path": path and str(path), "sha256": path and digest_file(path).hexdigest(), "digest": digest}


def figures(source: Volume, fed: Prepared, labels: Volume) -> dict[str, Any]:
    counts, size = count_labels(labels.data), labels.geometry.voxel_millilitres
    ranges = [[end if math.isfinite(end) else None for end in (each.low, each.high)] for each in fed.ranges]
    return {
        "sha256": _digest_contents(source.files),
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


def _digest_contents(paths: Sequence[Path]) -> str:
    """Of one file, or else of several files' digests."""
    try:
        digests = [digest_file(file).hexdigest() for path in paths for file in files_in(path)]
    except OSError as error:
        raise VolumeError(f"Cannot read {error.filename!r} of the volume: {error.strerror}.") from error
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

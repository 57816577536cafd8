"""Reads the names of labels from a JSON file, such as nnU-Net's dataset.json."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from voxelith.errors import ArgumentError


def read_label_names(path: Path) -> Any:
    """Return the names as a list, or as a dict whose keys are the values as text.

    The file holds a list, or an object from values to names or from names to values. Any of these may stand under the
    key "labels".
    """

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).most_common(1):
            if count > 1:
                raise ValueError(f"{key!r} appears twice")
        return dict(pairs)

    try:
        found = json.loads(path.read_bytes(), object_pairs_hook=unique)
        if isinstance(found, dict) and isinstance(found.get("labels"), dict | list):
            if "regions_class_order" in found:
                raise ArgumentError(
                    f"The label file {str(path)!r} names regions that overlap, and not labels. Use --activation "
                    "sigmoid, --label-values with 0 and then its regions_class_order, and --label-names."
                )
            found = found["labels"]
            if isinstance(found, dict):
                found.pop("ignore", None)  # nnU-Net's mark for voxels without annotation, which no network gives
        if isinstance(found, dict) and not all(map(str.isdecimal, found)):
            found = {key: int(x) if isinstance(x, str) and x.isdecimal() else x for key, x in found.items()}
        if isinstance(found, dict) and all(type(value) is int for value in found.values()):
            return unique([(str(value), name) for name, value in found.items()])
        if isinstance(found, dict | list) and all(
            isinstance(name, str) for name in (found.values() if isinstance(found, dict) else found)
        ):
            return found
        raise ValueError('it must be as ["background", "liver"], {"1": "liver"} or {"liver": 1}')
    except ArgumentError:
        raise
    except OSError as error:
        raise ArgumentError(f"Cannot read the label file {str(path)!r}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"The label file {str(path)!r} is not JSON with names: {error}.") from error

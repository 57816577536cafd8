"""The result of a classifier or a regressor, which has no grid, and its files."""

import csv
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxelith.inference.report_table import cell
from voxelith.shapes.dtypes import Array
from voxelith.system.files import atomic_write

EXTENSIONS = (".json", ".csv")
_FORMAT = 1


@dataclass(frozen=True)
class ScoresTable:
    """`data` has an axis for each of `axes`, such as "slice", and then one for the classes unless it holds labels."""

    data: Array
    output: str
    axes: tuple[str, ...]
    label_names: Mapping[int, str]
    class_names: Sequence[str]

    def entries(self) -> Iterator[dict[str, Any]]:
        """Yield each score or label, with its place."""
        for index in np.ndindex(self.data.shape):
            place, number = dict(zip(self.axes, index, strict=False)), self.data[index].item()
            if self.output == "labels":
                yield place | {"value": number, "name": self.label_names[number] or None, "score": None}
            else:
                yield place | {
                    "value": index[-1],
                    "name": self.class_names[index[-1]] or None,
                    "score": _plain(self.data[index]),
                }


def is_table(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS


def write_table(path: Path, table: ScoresTable, overwrite: bool) -> None:
    with atomic_write(path, overwrite=overwrite) as temporary:
        (_write_csv if path.suffix.lower() == ".csv" else _write_json)(temporary, table)


def _write_json(path: Path, table: ScoresTable) -> None:
    if table.output == "labels":
        names = np.vectorize(lambda label: table.label_names[label] or None, [object])(table.data)
        contents = {"axes": table.axes, "label": table.data.tolist(), "name": names.tolist()}
    else:
        scores = np.array([_plain(score) for score in table.data.flat], object).reshape(table.data.shape)
        names = [name or None for name in table.class_names]
        contents = {"axes": [*table.axes, "class"], "names": names, "scores": scores.tolist()}
    path.write_text(json.dumps({"format": _FORMAT, "output": table.output, **contents}, indent=2) + "\n")


def _write_csv(path: Path, table: ScoresTable) -> None:
    columns = ["label", "name"] if table.output == "labels" else ["class", "name", "score"]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*table.axes, *columns])
        for entry in table.entries():
            row = entry | {"name": cell(entry["name"])}
            writer.writerow(list(row.values())[: len(table.axes) + len(columns)])


def _plain(score: Any) -> float | None:
    """Return a score with no more digits than its dtype has. JSON has no NaN or infinity, so those become None."""
    return float(str(score) if score.dtype.kind == "f" else score) if math.isfinite(score) else None

"""The record of a run: what went in, how it was run, and an entry for each case.

A case is known by the whole paths of its inputs and its output. An entry has them as they were given, and under
`resolved` as they really are, with the report's own, so that they are found from any working folder and after a move.
"""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

from voxelith.errors import OutputError
from voxelith.inference.paths import folded, is_same_path
from voxelith.inference.report_file import FORMAT, CannotContinue, JsonFile
from voxelith.inference.report_table import TableFile
from voxelith.system.files import check_absent, exists, real_path
from voxelith.version import __version__
from voxelith.volumes.formats import extension_of


@dataclass(frozen=True)
class Entry:
    """A case's keys in the report, and where its files are now. That is a guess unless the entry `is_located`."""

    keys: dict[str, Any]
    inputs: tuple[Path, ...]
    output: Path
    is_located: bool

    @property
    def is_done(self) -> bool:
        return self.keys["status"] == "done"

    def has_inputs(self, paths: Sequence[Path]) -> bool:
        return len(paths) == len(self.inputs) and all(map(is_same_path, map(real_path, paths), self.inputs))

    def repeats(self, other: "Entry") -> bool:
        """Tell whether both entries were certainly written for one case."""
        return "resolved" in self.keys and self.keys["resolved"] == other.keys.get("resolved")

    def supersedes(self, earlier: "Entry") -> bool:
        """Tell whether an earlier entry with the same output can go. Figures that may be another scan's stay."""
        if self.repeats(earlier):
            return True
        if earlier.is_done:
            return self.is_located and self.is_done and self.keys["sha256"] == earlier.keys.get("sha256")
        return self.is_located and earlier.has_inputs(self.inputs)


class Report:
    """The caller holds the lock on the path. The file is first written with a case, and is tidied when the block ends.

    If it `continues`, a report that exists keeps its heading and its cases. A name that ends in .csv makes it a table.
    """

    def __init__(self, path: Path, heading: Mapping[str, Any], continues: bool, overwrite: bool) -> None:
        self.path, self._real_path, self._is_table = path, real_path(path), path.suffix.lower() == ".csv"
        self._own_heading = json.loads(json.dumps({"format": FORMAT, "version": __version__, **heading}))
        self._heading = self._own_heading
        self._file = (TableFile if self._is_table else JsonFile)(path, self._heading, overwrite)
        self._entries: dict[int, Entry] = {}  # by number, in the file's order
        self._numbers_by_output = defaultdict[str, list[int]](list)
        self._new_numbers = count()
        if continues and exists(path):
            self._read_earlier()
        elif overwrite:
            self._file.check_is_text()
        else:
            check_absent(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if self._file.is_running:
                self._file.write(self._heading, self._cases(), is_running=False)
        except OutputError:
            if kind is None:  # Otherwise the error that ended the run says more. The file has every case as it is.
                raise

    def entry_of_result(self, destination: Path) -> Entry | None:
        """Return the entry that has the figures of the result at this path, if any has."""
        entries = self._entries_with(real_path(destination)).values()
        writers = [entry for entry in entries if entry.keys["status"] in ("done", "started")]
        return writers[-1] if writers and writers[-1].is_done else None

    def has_figures(self, sources: Sequence[Path], destination: Path) -> bool:
        """Tell whether the result at this path is recorded as that of these inputs."""
        entry = self.entry_of_result(destination)
        return entry is not None and entry.has_inputs(sources)

    def withdraw_figures(self, sources: Sequence[Path], destination: Path) -> None:
        """Call this before a result is written, so that after a kill no older figures pass for the new result's."""
        if (entry := self.entry_of_result(destination)) or self._file.is_outdated:
            self.add(sources, destination, "started", name=entry.keys.get("name") if entry else None)

    def add(
        self, sources: Sequence[Path], destination: Path, status: str, *, name: str | None = None, **more: Any
    ) -> None:
        """Put a case on the disk. Only a new start or new figures take the place of those of a result that exists.

        A table calls the case by its `name`, which by default is the output's without its extension.
        """
        if status == "skipped" and self.entry_of_result(destination):
            return
        if status == "failed" and self.has_figures(sources, destination) and exists(destination):
            return
        inputs, output = tuple(map(real_path, sources)), real_path(destination)
        keys = {"inputs": list(map(str, sources)), "output": str(destination), "status": status, **more}
        keys["resolved"] = {"inputs": list(map(str, inputs)), "output": str(output), "report": str(self._real_path)}
        keys |= {key: own for key in ("version", "options") if (own := self._own_heading[key]) != self._heading[key]}
        if self._is_table:
            keys["name"] = name or _stem(destination)
        entry = Entry(keys, inputs, output, is_located=True)
        for earlier in filter(entry.repeats, self._entries_with(output).values()):
            if not entry.is_done and (figures := earlier.keys if earlier.is_done else earlier.keys.get("earlier")):
                keys["earlier"] = figures
        if self._file.can_append:
            self._file.append(keys)
        else:
            self._file.write(self._heading, [*self._cases(), keys], is_running=True)
        self._insert(entry)

    def _cases(self) -> list[dict[str, Any]]:
        return [entry.keys for entry in self._entries.values()]

    def _entries_with(self, output: Path) -> dict[int, Entry]:
        """Return the entries that have this output by their numbers, the latest last."""
        entries = {number: self._entries[number] for number in self._numbers_by_output[folded(output)]}
        return {number: entry for number, entry in entries.items() if is_same_path(entry.output, output)}

    def _insert(self, entry: Entry) -> None:
        """Give the entry the place of the one that it supersedes, unless it must come after another with its output."""
        rivals, numbers = self._entries_with(entry.output), self._numbers_by_output[folded(entry.output)]
        superseded = [number for number, earlier in rivals.items() if entry.supersedes(earlier)]
        own = superseded[0] if superseded and len(superseded) == len(rivals) else next(self._new_numbers)
        for number in superseded:
            numbers.remove(number)
            if number != own:
                del self._entries[number]
        numbers.append(own)
        self._entries[own] = entry

    def _read_earlier(self) -> None:
        try:
            earlier = self._file.read()
            for keys in earlier.pop("cases"):
                self._insert(_locate(keys, self._real_path))
        except CannotContinue as cause:
            raise self._refusal(str(cause)) from None
        except OSError as error:
            raise self._refusal(f"it cannot be read ({error.strerror})") from error
        except (ValueError, TypeError, LookupError) as error:
            raise self._refusal("it is not a report, or is damaged") from error
        self._heading = self._heading | earlier

    def _refusal(self, cause: str) -> OutputError:
        return OutputError(f"Cannot continue the report {str(self.path)!r}: {cause}. Name another file.")


def _stem(path: Path) -> str:
    return path.name[: -len(extension)] if (extension := extension_of(path)) else path.stem


def _locate(keys: dict[str, Any], report: Path) -> Entry:
    """Find the files of an entry that was read from the report at this path."""
    if keys["status"] not in ("started", "done", "skipped", "failed"):
        raise ValueError(keys["status"])
    if resolved := keys.get("resolved"):
        *inputs, output = map(Path, (*resolved["inputs"], resolved["output"]))
        if not (is_located := is_same_path(old := Path(resolved["report"]), report)):
            *inputs, output = (_moved(path, old.parent, report.parent) for path in (*inputs, output))
        return Entry(keys, tuple(inputs), output, is_located)
    # Version 0.1 gave paths from a working folder that it did not record. That usually holds the report.
    ends = (keys["inputs"][0], Path(keys["output"]).parent)
    folder = next((folder for folder in report.parents if all(exists(folder / end) for end in ends)), Path())
    *inputs, output = (real_path(folder / path) for path in (*keys["inputs"], keys["output"]))
    return Entry(keys, tuple(inputs), output, is_located=False)


def _moved(path: Path, old_folder: Path, new_folder: Path) -> Path:
    """Return where a file is if it has moved together with the report, and otherwise where it was."""
    with suppress(ValueError):  # On Windows, no path leads from one drive to another.
        if exists((moved := real_path(new_folder / os.path.relpath(path, old_folder))).parent):
            return moved
    return path

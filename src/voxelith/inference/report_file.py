"""A report's JSON file, which takes one more case at a cost that does not depend on how many it has.

The list of cases comes last, so a new case is written over the closing brackets and brings them again. The file is
thus valid JSON between cases, and after a kill. While it grows it has the key `running`, and at the end of the run it
is written once more without.
"""

import json
import os
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from voxelith.errors import OutputError
from voxelith.system.files import atomic_write, writing

_END_OF_CASE = b"\n    }"  # JSON's strings hold no line breaks, so indentation gives the depth.
_END_OF_FILE = b"\n  ]\n}\n"
_SAMPLE_BYTES = 4096


class ReportFile:
    """The caller holds the lock on `path`. A file that exists is replaced only after `read`, or under `overwrite`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self.is_running = False  # whether the file has that key
        self._size: int | None = None  # of the file as it was last read or written
        self._is_own = False  # whether this run has written it, and so knows how it ends

    def read(self) -> dict[str, Any]:
        """Return the report. If a power cut came in the middle of a case's entry, that entry is left out."""
        text = self.path.read_bytes()
        try:
            report = dict(json.loads(text))
        except ValueError:
            report = dict(json.loads(text[: text.rindex(_END_OF_CASE)] + _END_OF_CASE + _END_OF_FILE))
            if not report.get("running"):
                raise
        self.is_running, self._size = bool(report.pop("running", False)), len(text)
        return report

    def check_is_text(self) -> None:
        """Refuse to replace voxels or weights, which a header or a model may name without the caller's knowing."""
        with suppress(OSError), self.path.open("rb") as file:
            if b"\0" in file.read(_SAMPLE_BYTES):
                raise OutputError(f"The report would replace {str(self.path)!r}, which holds other data.")

    @property
    def is_outdated(self) -> bool:
        """Whether the file is still that of an earlier run, which this one is to replace."""
        return self._overwrite and not self._is_own and self.path.exists()

    @property
    def can_append(self) -> bool:
        return self._is_own and self.is_running and self.path.exists()

    def write(self, heading: Mapping[str, Any], cases: Sequence[Mapping[str, Any]], is_running: bool) -> None:
        """Write the whole file in one step."""
        report = {**heading, **({"running": True} if is_running else {}), "cases": cases}
        text = f"{json.dumps(report, indent=2)}\n".encode()
        with atomic_write(self.path, overwrite=self._overwrite or self._size is not None) as temporary:
            temporary.write_bytes(text)
            self._check_unchanged()
        self.is_running, self._size, self._is_own = is_running, len(text), True

    def append(self, case: Mapping[str, Any]) -> None:
        """Add a case after the others. If the disk is full, the file stays as it was."""
        text = b",\n" + textwrap.indent(json.dumps(case, indent=2), "    ").encode() + _END_OF_FILE
        with writing(self.path):
            self._check_unchanged()
            start = self.path.stat().st_size - len(_END_OF_FILE)
            try:
                self._replace_end(start, text)
            except OSError:
                self._replace_end(start, _END_OF_FILE)
                raise

    def _replace_end(self, start: int, text: bytes) -> None:
        with self.path.open("rb+") as file:
            file.seek(start)
            file.write(text)
            self._size = file.truncate()
            os.fsync(file.fileno())

    def _check_unchanged(self) -> None:
        """Refuse to go on if another program has changed the file.

        An editor takes no lock, and some network drives keep each machine's locks to itself.
        """
        if self._size is not None and self.path.exists() and self.path.stat().st_size != self._size:
            raise OutputError(f"Cannot write {str(self.path)!r}: another program changed it during the run.")

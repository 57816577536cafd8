"""A report's file, which takes one more case at a cost that does not depend on how many it has, and its JSON form."""

import json
import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from voxelith.errors import OutputError
from voxelith.system.files import atomic_write, writing

Keys: TypeAlias = Mapping[str, Any]

FORMAT = 1
_SAMPLE_BYTES = 4096


class CannotContinue(Exception):
    """A report cannot take this run's cases. The message is the cause, as the end of a sentence."""


def deciding(heading: Keys) -> dict[str, Any]:
    """Return the parts of a heading that the results depend on. A model may have moved."""
    models = [model["digest"] for model in heading["models"]]
    return {"models": models, "settings": heading["settings"], "reading": heading["reading"]}


def check_format(number: object) -> None:
    if number != FORMAT:
        raise CannotContinue("a later version of Voxelith wrote it")


def check_deciding(earlier: Keys, own: Keys) -> None:
    if changed := [key for key in own if earlier[key] != own[key]]:
        raise CannotContinue(f"the {' and '.join(changed)} changed")


class ReportFile(ABC):
    """The caller holds the lock on `path`. A file that exists is replaced only after `read`, or under `overwrite`.

    `heading` is that of this run.
    """

    _ENDING: ClassVar[bytes]  # what follows the last case

    def __init__(self, path: Path, heading: Keys, overwrite: bool) -> None:
        self.path, self._deciding, self._overwrite = path, deciding(heading), overwrite
        self.is_running = False  # whether the file has yet to be tidied at the end of a run
        self._size: int | None = None  # of the file as it was last read or written
        self._is_own = False  # whether this run has written it, and so knows how it ends

    @abstractmethod
    def _decode(self, text: bytes) -> dict[str, Any]:
        """Return the report in a file, with the key `running` if it needs tidying."""

    @abstractmethod
    def _encode(self, heading: Keys, cases: Sequence[Keys], is_running: bool) -> bytes:
        """Return a whole file."""

    @abstractmethod
    def _encode_case(self, case: Keys) -> bytes:
        """Return what a further case adds before the ending."""

    def read(self) -> dict[str, Any]:
        """Return the report. If a power cut came in the middle of a case's entry, that entry is left out."""
        report = self._decode(text := self.path.read_bytes())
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

    def write(self, heading: Keys, cases: Sequence[Keys], is_running: bool) -> None:
        """Write the whole file in one step."""
        text = self._encode(heading, cases, is_running)
        with atomic_write(self.path, overwrite=self._overwrite or self._size is not None) as temporary:
            temporary.write_bytes(text)
            self._check_unchanged()
        self.is_running, self._size, self._is_own = is_running, len(text), True

    def append(self, case: Keys) -> None:
        """Add a case after the others. If the disk is full, the file stays as it was."""
        text = self._encode_case(case) + self._ENDING
        with writing(self.path):
            self._check_unchanged()
            start = self.path.stat().st_size - len(self._ENDING)
            try:
                self._replace_end(start, text)
            except OSError:
                self._replace_end(start, self._ENDING)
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


class JsonFile(ReportFile):
    """The list of cases comes last, so a new case is written over the closing brackets and brings them again.

    The file is thus valid JSON between cases, and after a kill. While it grows it has the key `running`, and at the end
    of the run it is written once more without.
    """

    _ENDING = b"\n  ]\n}\n"
    _END_OF_CASE = b"\n    }"  # JSON's strings hold no line breaks, so indentation gives the depth.

    def _decode(self, text: bytes) -> dict[str, Any]:
        try:
            report = dict(json.loads(text))
        except ValueError:
            report = dict(json.loads(text[: text.rindex(self._END_OF_CASE)] + self._END_OF_CASE + self._ENDING))
            if not report.get("running"):
                raise
        check_format(report["format"])
        check_deciding(deciding(report), self._deciding)
        return report

    def _encode(self, heading: Keys, cases: Sequence[Keys], is_running: bool) -> bytes:
        report = {**heading, **({"running": True} if is_running else {}), "cases": cases}
        return f"{json.dumps(report, indent=2)}\n".encode()

    def _encode_case(self, case: Keys) -> bytes:
        return b",\n" + textwrap.indent(json.dumps(case, indent=2), "    ").encode()

"""A network as a caller gives it: a graph, or a file that is opened only if what is asked of it is not remembered."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from blake3 import blake3

from voxelith.arguments import AnyPath, flag
from voxelith.errors import ModelError
from voxelith.runtime.remembering import remembered

if TYPE_CHECKING:
    from voxelith.api.graph import Graph

_Value = TypeVar("_Value")


class Model:
    """`name` is a digest of an ONNX file's contents and of its external data, and None for any other model.

    No file's name, size or time enters it, so a changed model never meets what was remembered of an earlier one.
    """

    def __init__(self, where: str, source: object, params: AnyPath | None = None, any_size: bool = False) -> None:
        self.name: str | None = None
        self._graph: Graph | None = None
        if not isinstance(source, str | os.PathLike):
            from voxelith.api.graph import check_graph

            self._graph = check_graph(where, source)
            return
        self._path, self._params, self._any_size = Path(source), params, flag("load", "any_size", any_size)
        self._files = [self._path]
        if params is None and self._path.suffix.lower() not in (".json", ".params"):
            self.name = self._digest()
        if self.name and (data_files := self.remembered("data files", lambda graph: graph._data_files)):
            # Only weights that are read between two equal digests are sure to be those that the name stands for.
            self._files += [self._path.parent / name for name in data_files]
            self.name, self._graph = self._digest(), None

    def open(self) -> Graph:
        """Return the graph. A file is read on the first call."""
        if self._graph is None:
            from voxelith.api.graph import load  # It brings the whole compiler with it.

            graph = load(self._path, self._params, any_size=self._any_size)
            if self.name and self._digest() != self.name:
                raise ModelError(f"The model {str(self._path)!r} changed during the run.")
            self._graph = graph
        return self._graph

    def remembered(self, question: str, answer: Callable[[Graph], _Value]) -> _Value:
        """Return the answer to a question about the graph, from the disk if an earlier process has asked it."""
        return remembered(self.name and f"{self.name} {question}", lambda: answer(self.open()))

    def _digest(self) -> str | None:
        """A pipe can be read only once, and `load` explains whatever else cannot be read."""
        with suppress(OSError, ValueError):
            if all(file.is_file() for file in self._files):
                digests = [_digest_file(file) for file in self._files]
                return blake3(f"{digests} {self._any_size}".encode()).hexdigest()
        return None


def _digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]

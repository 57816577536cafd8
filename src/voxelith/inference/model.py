"""A network as a caller gives it: a graph, or a file that is opened only if what is asked of it is not remembered."""

from __future__ import annotations

import os
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from voxelith.arguments import AnyPath, flag
from voxelith.errors import ModelError
from voxelith.formats import is_checkpoint
from voxelith.formats.model_cache import model_name
from voxelith.inference.digests import digest_model
from voxelith.runtime.remembering import remembered
from voxelith.system.files import digest_file

if TYPE_CHECKING:
    from voxelith.api.graph import Graph

_Value = TypeVar("_Value")


class Model:
    """A network to run. `name` is an ONNX file's key in `formats.model_cache`, and None for any other model."""

    def __init__(self, where: str, source: object, params: AnyPath | None = None, any_size: bool = False) -> None:
        self.source = source
        self.name: str | None = None
        self._graph: Graph | None = None
        self._digests: tuple[str | None, str] | None = None
        if not isinstance(source, str | os.PathLike):
            from voxelith.api.graph import check_graph

            self._graph = check_graph(where, source)
            return
        self._path, self._params, self._any_size = Path(source), params, flag("load", "any_size", any_size)
        if not is_checkpoint(self._path, params):
            self.name = model_name(self._path, self._any_size) or self.open()._loaded_as

    def open(self) -> Graph:
        """Return the graph. A file is read on the first call."""
        if self._graph is None:
            from voxelith.api.graph import load  # It brings the whole compiler with it.

            graph = load(self._path, self._params, any_size=self._any_size)
            if self.name and graph._loaded_as != self.name:
                raise self._change_error()
            self._graph = graph
        return self._graph

    def take_snapshot(self) -> None:
        """Make the model independent of later changes to its file, or to the weights of the caller's graph."""
        if self.source is self._graph:
            self._graph = deepcopy(self._graph)
        else:
            self.open()
            self.description()

    def remembered(self, question: str, answer: Callable[[Graph], _Value]) -> _Value:
        """Return the answer to a question about the graph, from the disk if an earlier process has asked it."""
        return remembered(self.name and f"{self.name} {question}", lambda: answer(self.open()))

    def description(self) -> dict[str, Any]:
        """Return what users' records hold of the model. Its `digest` covers weights in other files too."""

        def digests(graph: Graph) -> tuple[str | None, str]:
            found = None if path is None else digest_file(path).hexdigest(), digest_model(self.source, graph)
            if self.name and model_name(self._path, self._any_size) != self.name:  # They read the file again.
                raise self._change_error()
            return found

        path = Path(self.source) if isinstance(self.source, str | os.PathLike) else None
        self._digests = self._digests or self.remembered("digests", digests)
        return {"path": path and str(path), "sha256": self._digests[0], "digest": self._digests[1]}

    def _change_error(self) -> ModelError:
        return ModelError(f"The model {str(self._path)!r} changed during the run.")

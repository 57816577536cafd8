"""A network as a caller gives it: a graph, or a file that is opened only if what is asked of it is not remembered."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from voxelith.errors import ModelError
from voxelith.formats import locate_model
from voxelith.formats.options import LoadOptions
from voxelith.inference.digests import digest_contents, digest_model
from voxelith.runtime.remembering import remembered

if TYPE_CHECKING:
    from voxelith.api.graph import Graph

_Value = TypeVar("_Value")


class Model:
    """A network to run. `name` is the key of its files in the caches, or None. A graph has no `files`."""

    def __init__(self, where: str, source: object, options: LoadOptions = LoadOptions()) -> None:  # noqa: B008
        self.source, self.files = source, list[Path]()
        self.name: str | None = None
        self._graph: Graph | None = None
        self._digests: tuple[str | None, str] | None = None
        if not isinstance(source, str | os.PathLike):
            from voxelith.api.graph import check_graph

            self._graph = check_graph(where, source)
            options.check_none_is_for_folders("a graph")
            return
        self._path, self._options = Path(source), options
        self.files, self.name = locate_model(self._path, options)
        self.name = self.name or self.open()._loaded_as

    def open(self) -> Graph:
        """Return the graph. A file is read on the first call."""
        if self._graph is None:
            from voxelith.api.graph import load  # It brings the whole compiler with it.

            graph = load(self._path, **self._options._asdict())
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

    def earlier_stage(self) -> Model | None:
        """Return the model whose labels this one takes, if it is the last stage of a cascade."""
        return _EarlierStage(self) if self.remembered("is a cascade", lambda graph: bool(graph._earlier)) else None

    def description(self) -> dict[str, Any]:
        """Return what users' records hold of the model. Its `digest` covers weights in other files too."""

        def digests(graph: Graph) -> tuple[str | None, str]:
            found = digest_contents(self.files) if self.files else None, digest_model(self.files, graph)
            if self.name and locate_model(self._path, self._options).name != self.name:  # They read the files again.
                raise self._change_error()
            return found

        self._digests = self._digests or self.remembered("digests", digests)
        return {"path": str(self._path) if self.files else None, "sha256": self._digests[0], "digest": self._digests[1]}

    def _change_error(self) -> ModelError:
        return ModelError(f"The model {str(self._path)!r} changed during the run.")


def open_models(where: str, sources: Sequence[object], options: LoadOptions) -> list[Model]:
    """Return the models of an ensemble. If some are results folders, the options for those apply to no other."""
    are_folders = [isinstance(source, str | os.PathLike) and os.path.isdir(source) for source in sources]  # noqa: PTH112
    for_files = LoadOptions(options.params, options.any_size) if any(are_folders) else options
    return [
        Model(where, x, options if is_folder else for_files) for x, is_folder in zip(sources, are_folders, strict=True)
    ]


class _EarlierStage(Model):
    def __init__(self, later: Model) -> None:
        self._later, self.name = later, later.name and f"the earlier stage of {later.name}"

    def open(self) -> Graph:
        graph = self._later.open()._earlier
        assert graph is not None
        return graph

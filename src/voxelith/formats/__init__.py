"""Model files. Nothing in one is ever evaluated or unpickled."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voxelith.errors import ArgumentError
from voxelith.formats.model_cache import read_through_cache

if TYPE_CHECKING:
    from voxelith import ir


def is_checkpoint(path: Path, params: object) -> bool:
    return params is not None or path.suffix.lower() in (".json", ".params")


def read_model(path: Path, params: Path | None, any_size: bool) -> tuple[ir.Graph, dict[str, str], str | None]:
    """Return a model's graph, its metadata, and its name in the caches if it has one."""
    # The onnx package takes longer to import than all of Voxelith, so each reader is imported when it is needed.
    if path.suffix.lower() == ".json":
        from voxelith.formats.mxnet.symbol import read_checkpoint

        return read_checkpoint(path, params, any_size), {}, None
    if is_checkpoint(path, params):
        raise ArgumentError(f"A .params file goes with an MXNet checkpoint's -symbol.json file, not {str(path)!r}.")
    (graph, metadata), name = read_through_cache(path, any_size, partial(_read_onnx, path, any_size))
    return graph, metadata, name


def _read_onnx(path: Path, any_size: bool) -> tuple[Any, list[str]]:
    from voxelith.formats.onnx.reading import read_onnx

    graph, metadata, data_files = read_onnx(path, any_size)
    return (graph, metadata), data_files


def write_model(graph: ir.Graph, path: Path, metadata: dict[str, str]) -> None:
    if is_checkpoint(path, None):
        raise ArgumentError(f"A graph is saved as ONNX, so the name should end in .onnx, unlike {str(path)!r}.")
    from voxelith.formats.onnx.writing import write_onnx

    write_onnx(graph, path, metadata)

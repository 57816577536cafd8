"""Model files. Nothing in one is ever evaluated or unpickled."""

from pathlib import Path

from voxelith import ir
from voxelith.errors import ArgumentError


def read_model(path: Path, params: Path | None, any_size: bool) -> tuple[ir.Graph, dict[str, str], list[str]]:
    """Return a model's graph, its metadata, and the names of the files that hold an ONNX model's external data."""
    # The onnx package takes longer to import than all of Voxelith, so each reader is imported when it is needed.
    if path.suffix.lower() == ".json":
        from voxelith.formats.mxnet.symbol import read_checkpoint

        return read_checkpoint(path, params, any_size), {}, []
    if params is not None or path.suffix.lower() == ".params":
        raise ArgumentError(f"A .params file goes with an MXNet checkpoint's -symbol.json file, not {str(path)!r}.")
    from voxelith.formats.onnx.reading import read_onnx

    return read_onnx(path, any_size)


def write_model(graph: ir.Graph, path: Path, metadata: dict[str, str]) -> None:
    if path.suffix.lower() in (".json", ".params"):
        raise ArgumentError(f"A graph is saved as ONNX, so the name should end in .onnx, unlike {str(path)!r}.")
    from voxelith.formats.onnx.writing import write_onnx

    write_onnx(graph, path, metadata)

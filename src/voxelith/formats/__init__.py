"""Model files.

Nothing in an ONNX file, an MXNet checkpoint or an nnU-Net results folder is ever evaluated. TorchScript and
`torch.export` files are programs, which PyTorch opens.

The onnx package alone takes longer to import than all of Voxelith, so each reader is imported when it is needed.
"""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from voxelith.errors import ArgumentError, ModelError, extra
from voxelith.formats import model_cache
from voxelith.formats.options import LoadOptions

if TYPE_CHECKING:
    from voxelith import ir
    from voxelith.formats.nnunet.folder import ResultsFolder


class Located(NamedTuple):
    """The files that a model is read from, but for its weights' own, and its name in the caches if that is known."""

    files: list[Path]
    name: str | None


def is_mxnet(path: Path, params: object) -> bool:
    return params is not None or path.suffix.lower() in (".json", ".params")


def locate_model(path: Path, options: LoadOptions) -> Located:
    """Find out what can be found out without building a graph."""
    if os.path.isdir(path):  # noqa: PTH112
        stages, name = _stages_of(path, options)
        return Located([file for stage in stages for file in stage.files], name)
    options.check_none_is_for_folders(repr(str(path)))
    return Located([path], None if is_mxnet(path, options.params) else model_cache.model_name(path, options.any_size))


def read_model(path: Path, options: LoadOptions) -> tuple[ir.Graph, dict[str, str], str | None]:
    """Return a model's graph, its metadata, and its name in the caches if it has one."""
    if os.path.isdir(path):  # noqa: PTH112
        from voxelith.formats.nnunet.reading import read_stages

        stages, name = _stages_of(path, options)
        graph, metadata = read_stages(stages)
        return graph, metadata, name if _stages_of(path, options)[1] == name else None  # It may have changed meanwhile.
    options.check_none_is_for_folders(repr(str(path)))
    if path.suffix.lower() == ".json":
        from voxelith.formats.advice import check_is_no_part_of
        from voxelith.formats.mxnet.symbol import read_checkpoint

        if path.name in ("plans.json", "dataset.json"):
            check_is_no_part_of(path.absolute().parent, path)
        return read_checkpoint(path, options.params, options.any_size), {}, None
    if is_mxnet(path, options.params):
        raise _params_error(path)
    read = partial(_read_file, path, options.any_size)
    (graph, metadata), name = model_cache.read_through_cache(path, options.any_size, read)
    return graph, metadata, name


def _params_error(path: Path) -> ArgumentError:
    return ArgumentError(f"A .params file goes with an MXNet checkpoint's -symbol.json file, not {str(path)!r}.")


def _stages_of(path: Path, options: LoadOptions) -> tuple[list[ResultsFolder], str | None]:
    from voxelith.formats import advice
    from voxelith.formats.nnunet.folder import is_results_folder, stages_of

    if options.params:
        raise _params_error(path)
    try:
        if not is_results_folder(path):
            raise advice.for_folder(path)
        return stages_of(path, options)
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename!r} of the model: {error.strerror}.") from error


def _read_file(path: Path, any_size: bool) -> tuple[Any, list[str]]:
    """Read a file as ONNX, whatever it is named, unless both its name and its first bytes are another library's."""
    from voxelith.formats import advice
    from voxelith.formats.onnx.reading import read_onnx
    from voxelith.formats.pytorch.archives import program_kind

    if kind := program_kind(path):
        with extra("torch"):
            from voxelith.formats.pytorch.programs import read_program
        return (read_program(path, kind, any_size), {}), []
    advice.check_is_no_other_format(path)
    graph, metadata, data_files = read_onnx(path, any_size)
    return (graph, metadata), data_files


def write_model(graph: ir.Graph, path: Path, metadata: dict[str, str]) -> None:
    if is_mxnet(path, None):
        raise ArgumentError(f"A graph is saved as ONNX, so the name should end in .onnx, unlike {str(path)!r}.")
    from voxelith.formats.onnx.writing import write_onnx

    write_onnx(graph, path, metadata)

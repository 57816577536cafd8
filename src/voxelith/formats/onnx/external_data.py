"""Loads the weights that an ONNX model keeps in other files.

The onnx package reads them, and refuses links, files outside the model's folder, and ranges outside a file. One kind
of link is followed here first: that into the folder where the model's own file really lies. In Hugging Face's cache,
a model and its weights are all links into one folder of blobs.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from voxelith.errors import ModelError
from voxelith.formats.onnx.subgraphs import all_nodes, subgraphs


def load_external_data(model: onnx.ModelProto, path: Path) -> list[str]:
    """Put all its tensors' data into the model that was read from `path`, and return the locations that it names."""
    locations = set()
    try:
        for tensor in filter(uses_external_data, _all_tensors(model.graph)):
            locations |= {entry.value for entry in tensor.external_data if entry.key == "location"}
            load_external_data_for_tensor(tensor, str(_follow_link(tensor, path)))
            tensor.data_location = onnx.TensorProto.DEFAULT
    except (onnx.checker.ValidationError, OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"its external data cannot be read: {error}") from error
    return sorted(locations)


def _follow_link(tensor: onnx.TensorProto, model: Path) -> Path:
    """Return the folder to load the tensor from. A location that is a permitted link is replaced by its target."""
    folder, real_folder = model.absolute().parent, model.resolve().parent
    entries = [entry for entry in tensor.external_data if entry.key == "location"]
    if not entries or (location := Path(entries[-1].value)).anchor or ".." in location.parts:
        return folder
    if (target := (folder / location).resolve()) == folder.resolve() / location:
        return folder
    if not target.is_relative_to(real_folder):
        raise ModelError(
            f"its external data {str(location)!r} is a link to {str(target)!r}, outside the folder where the model "
            f"really lies, {str(real_folder)!r}. Put a copy of that file in the link's place."
        )
    entries[-1].value = target.relative_to(real_folder).as_posix()
    return real_folder


def _all_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in all_nodes(graph):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for inner in subgraphs(node) for tensor in inner.initializer)

"""Tells a model's weights from its constants, such as the ones and zeros that an exporter gives a norm without weights.

ONNX stores both alike, so this goes by the traces that exporters leave. Voxelith's own files mark their constants.
"""

import math
import re

import onnx

FROZEN = "voxelith.frozen"  # a key in an initializer's metadata

# PyTorch's newer exporter says what each tensor was in the module, or which tensors it was computed from.
_KIND, _FOLDED_FROM = "pkg.torch.export.graph_signature.InputSpec.kind", "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_INT64 = onnx.TensorProto.INT64
_PARAMETER = re.compile(r"PARAMETER target='(.*)'")


def frozen_names(graph: onnx.GraphProto, is_own: bool) -> set[str]:
    """Return the names of the initializers and of the results of `Constant` nodes that training must not change."""
    frozen = {x.name for x in graph.initializer if any(entry.key == FROZEN for entry in x.metadata_props)}
    # Some converters store all weights as nodes. The others keep nodes for what the model's code spells out.
    nodes = [node for node in graph.node if node.op_type == "Constant"]
    in_nodes = sum(math.prod(each.t.dims) for node in nodes for each in node.attribute if each.t.data_type != _INT64)
    if is_own or in_nodes < sum(math.prod(x.dims) for x in graph.initializer):
        frozen |= {name for node in nodes for name in node.output}
    signature = next((entry.value for entry in graph.metadata_props if entry.key == _SIGNATURE), "")
    if weights := set(_PARAMETER.findall(signature)):
        for x in graph.value_info:
            notes = {entry.key: entry.value for entry in x.metadata_props}
            is_computed = _FOLDED_FROM in notes and weights.isdisjoint(re.findall(r"'([^']*)'", notes[_FOLDED_FROM]))
            if is_computed or notes.get(_KIND, "PARAMETER") != "PARAMETER":
                frozen.add(x.name)
    return frozen

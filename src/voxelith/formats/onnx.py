"""Reads ONNX models. Nothing in a file is ever evaluated."""

from collections import Counter
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from voxelith import ir
from voxelith.errors import ModelError, VoxelithError
from voxelith.ops.activation import Elu, LeakyRelu, Relu, Sigmoid
from voxelith.ops.arguments import finite_number, one_of, whole_number
from voxelith.ops.classes import Softmax
from voxelith.ops.conv import Conv
from voxelith.shapes import Dim, Size, TensorType

_STANDARD = ("", "ai.onnx")
_PADDINGS = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


class _Node:
    """What a converter sees of a node."""

    def __init__(self, node: onnx.NodeProto, inputs: list[ir.Value], opset: int) -> None:
        values = ((attribute.name, onnx.helper.get_attribute_value(attribute)) for attribute in node.attribute)
        self.attributes: dict[str, Any] = {name: v.decode() if isinstance(v, bytes) else v for name, v in values}
        self.inputs, self.opset = inputs, opset
        self.name, self.output_name = node.name or None, node.output[0]

    def apply(self, op: ir.Op, least: int = 1, most: int = 1) -> ir.Value:
        if not least <= len(self.inputs) <= most:
            raise ModelError(f"{op.name} {self.name or self.output_name!r} cannot take {len(self.inputs)} inputs.")
        return ir.apply(op, *self.inputs, name=self.name, output_names=(self.output_name,)).outputs[0]

    def number(self, name: str, default: float) -> float:
        return finite_number(repr(self.name or self.output_name), name, self.attributes.get(name, default))


def _conv(node: _Node) -> ir.Value:
    get = node.attributes.get
    auto_pad = one_of("conv", "auto_pad", get("auto_pad", "NOTSET"), ("NOTSET", *_PADDINGS))
    pads = list(get("pads", ()))  # every beginning, then every end
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    padding = _PADDINGS.get(auto_pad) or pairs or 0
    op = Conv.parse(get("strides", 1), padding, get("dilations", 1), get("group", 1), "channels_first", "auto")
    y = node.apply(op, least=2, most=3)
    declared, weight = get("kernel_shape"), node.inputs[1].data
    if declared and weight is not None and tuple(declared) != weight.shape[2:]:
        raise ModelError(f"{node.output_name!r} declares a kernel of {tuple(declared)}, and has {weight.shape[2:]}.")
    return y


def _softmax(node: _Node) -> ir.Value:
    axis = whole_number("softmax", "axis", node.attributes.get("axis", -1 if node.opset >= 13 else 1), -64)
    shape = node.inputs[0].type.shape
    if node.opset < 13 and axis != -1 and (shape is None or axis != len(shape) - 1):
        raise ModelError("Before opset 13, Softmax joins all the axes from its own on; only the last is supported.")
    return node.apply(Softmax(axis))


def _constant(node: _Node) -> ir.Value:
    ((kind, value),) = node.attributes.items()
    data = _array(value) if kind == "value" else np.array(value, np.float32 if "float" in kind else np.int64)
    return ir.constant(data, node.output_name)


_CONVERTERS: Mapping[str, Callable[[_Node], ir.Value]] = {
    "Constant": _constant,
    "Conv": _conv,
    "Elu": lambda node: node.apply(Elu(node.number("alpha", 1.0))),
    "Identity": lambda node: node.inputs[0],
    "LeakyRelu": lambda node: node.apply(LeakyRelu(node.number("alpha", 0.01))),
    "Relu": lambda node: node.apply(Relu()),
    "Sigmoid": lambda node: node.apply(Sigmoid()),
    "Softmax": _softmax,
}


def read_onnx(path: Path) -> ir.Graph:
    where = repr(str(path))
    try:
        proto = onnx.load_model(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(f"Cannot read the model {where}: {error.strerror}.") from error
    except Exception as error:  # Protobuf's decoders raise their own kinds.
        raise ModelError(f"{where} is not an ONNX model, or is truncated.") from error
    opsets = [entry.version for entry in proto.opset_import if entry.domain in _STANDARD]
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{where} is not an ONNX model, or is truncated.")
    _check_ops(where, proto.graph)
    try:
        # This refuses files outside the model's folder.
        onnx.load_external_data_for_model(proto, str(path.absolute().parent))
        return _convert(proto.graph, max(opsets, default=0))
    except VoxelithError as error:
        raise ModelError(f"Cannot use the model {where}: {error}") from error
    except Exception as error:  # A well-formed protobuf can hold anything: attributes of any type, tensors cut short.
        raise ModelError(f"The model {where} is damaged: {error.__cause__ or error}") from error


def _check_ops(where: str, graph: onnx.GraphProto) -> None:
    names = (node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}" for node in graph.node)
    if unsupported := Counter(str(name) for name in names if name not in _CONVERTERS):
        listing = ", ".join(name if name.isprintable() else repr(name) for name in sorted(unsupported))
        raise ModelError(
            f"The model {where} uses operators that Voxelith lacks: {listing}. It has {', '.join(_CONVERTERS)}."
        )


def _convert(graph: onnx.GraphProto, opset: int) -> ir.Graph:
    values = {tensor.name: ir.constant(_array(tensor), tensor.name) for tensor in graph.initializer}
    inputs = {x.name: ir.Value(x.name, _declared_type(x)) for x in graph.input if x.name not in values}
    values |= inputs
    producers = {}
    for node in graph.node:
        (output,) = node.output
        if output in values or output in producers:
            raise ModelError(f"{output!r} is defined twice.")
        producers[output] = node

    def look_up(name: str) -> ir.Value:
        if name not in values:
            raise ModelError(f"nothing computes {name!r}.")
        return values[name]

    try:
        order = list(TopologicalSorter({name: node.input for name, node in producers.items()}).static_order())
    except CycleError as error:
        raise ModelError(f"its nodes form a cycle, through {error.args[1][0]!r}.") from error
    for name in filter(producers.__contains__, order):
        node = producers[name]
        given = [x for x in node.input if x]
        if given != node.input[: len(given)]:  # Only optional inputs can be left out, and they come last.
            raise ModelError(f"the node that computes {name!r} leaves out an input.")
        values[name] = _CONVERTERS[node.op_type](_Node(node, list(map(look_up, given)), opset))
    outputs = [y.name for y in graph.output]
    for name in outputs:  # One that comes through Identity should be known by its own name.
        if look_up(name).node and values[name].name not in outputs:
            values[name].name = name
    return ir.Graph([values[name] for name in outputs], list(inputs.values()))


def _array(tensor: onnx.TensorProto) -> ir.Array:
    return np.array(onnx.numpy_helper.to_array(tensor))  # A copy, which can be written to.


def _declared_type(value: onnx.ValueInfoProto) -> TensorType:
    declared = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type) if declared.elem_type else None
    if not declared.HasField("shape"):
        return TensorType(None, dtype)
    # Exporters write one placeholder ("?", "None", "dynamic") for sizes that have nothing to do with each other.
    names = Counter(size.dim_param for size in declared.shape.dim)

    def convert(size: onnx.TensorShapeProto.Dimension) -> Size:
        if size.HasField("dim_value"):
            return size.dim_value if size.dim_value > 0 else None  # Nobody declares an empty input and means it.
        return Dim.symbol(size.dim_param) if size.dim_param.isidentifier() and names[size.dim_param] == 1 else None

    return TensorType(tuple(map(convert, declared.shape.dim)), dtype)

"""Saves a graph as an ONNX file.

Each op is written in standard operators where they can express it, and otherwise as a node of Voxelith's own domain.
Weights that a protobuf cannot hold go into a .data file beside the model.
"""

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from voxelith import ir
from voxelith.errors import ShapeError
from voxelith.formats.onnx import domain, write_elementwise, write_layers, write_moving
from voxelith.formats.onnx.emitter import WRITERS, NodeEmitter, NotStandard, OnnxTensor
from voxelith.formats.onnx.frozen import FROZEN
from voxelith.ops.layout import Spatial
from voxelith.ops.sizes import Sized
from voxelith.ops.views import inverse
from voxelith.ops.window import channel_order
from voxelith.shapes import Dim, TensorType
from voxelith.shapes.dtypes import FLOAT32
from voxelith.system.files import atomic_write
from voxelith.version import __version__

_WRITER_MODULES = (write_elementwise, write_layers, write_moving)  # Importing them registers their writers.

OPSET, IR_VERSION = 22, 10
_RUN_IN_OPSET_21 = {"GlobalLpPool", "MaxRoiPool", "RoiAlign"}  # ONNX Runtime 1.32 has no later kernels for them.
_MOST_INLINE_BYTES = 2**31 - 2**27  # A protobuf holds 2 GiB.
_SMALL_BYTES = 1024


def write_onnx(graph: ir.Graph, path: Path, metadata: dict[str, str]) -> None:
    model = _without_weights(graph)
    helper.set_model_props(model, metadata)
    arrays = {graph.names[x]: np.asarray(x.data) for x in graph.parameters}
    is_large = sum(array.nbytes for array in arrays.values()) > _MOST_INLINE_BYTES
    with ExitStack() as stack:
        destination = stack.enter_context(atomic_write(path))
        beside = path.with_name(f"{path.name}.data")
        data = stack.enter_context(stack.enter_context(atomic_write(beside)).open("wb")) if is_large else None
        for name, array in arrays.items():
            if data and array.nbytes > _SMALL_BYTES:
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in {"location": beside.name, "offset": data.tell(), "length": array.nbytes}.items():
                    tensor.external_data.add(key=key, value=str(value))
                array.tofile(data)
            else:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        for x, tensor in zip(graph.parameters, model.graph.initializer, strict=True):
            if x.is_frozen:
                tensor.metadata_props.add(key=FROZEN, value="true")
        destination.write_bytes(model.SerializeToString())


def _without_weights(graph: ir.Graph) -> onnx.ModelProto:
    found = ir.infer_types(graph, {})
    types = ir.infer_types(graph, {x: TensorType(None, FLOAT32) for x in graph.inputs if found[x].dtype is None})
    emit = NodeEmitter(graph, types)
    titles: set[str] = set()
    for node in graph.nodes:
        first = len(emit.nodes)
        _name_outputs(emit, first, _write(emit, graph, node))
        if node.name and node.name not in titles:
            titles.add(node.name)
            emit.nodes[-1].name = node.name
    declared = (replace(types[x], shape=types[x].shape if x.type.shape is None else x.type.shape) for x in graph.inputs)
    inputs = list(map(_value_info, map(graph.names.__getitem__, graph.inputs), declared))
    outputs = [_value_info(graph.names[y], types[y]) for y in graph.outputs]
    opset = 21 if any(node.op_type in _RUN_IN_OPSET_21 for node in emit.nodes) else OPSET
    opsets = {"": opset} | {node.domain: domain.VERSION for node in emit.nodes if node.domain}
    return helper.make_model(
        helper.make_graph(emit.nodes, "graph", inputs, outputs),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=IR_VERSION,
        producer_name=domain.NAME,
        producer_version=__version__,
    )


def _write(emit: NodeEmitter, graph: ir.Graph, node: ir.Node) -> Sequence[OnnxTensor]:
    op, inputs, first = node.op, [emit.tensors[x] for x in node.inputs], len(emit.nodes)
    emit.results, emit.slot_sources = [emit.tensors[y] for y in node.outputs], ()
    if isinstance(op, Sized):
        inputs, emit.slot_sources, op = inputs[: -op.sources], inputs[-op.sources :], op.op
    with suppress(NotStandard):
        return _write_standard(emit, op, inputs)
    del emit.nodes[first:]
    with suppress(TypeError):  # JSON holds no size that is still unknown.
        if call := domain.as_call(op):
            attributes = {"operands": " ".join(call.operands[: len(inputs)]), "options": json.dumps(call.options)}
            return emit.add_node(call.name, inputs, len(node.outputs), domain=domain.NAME, **attributes)
    raise ShapeError(f"{graph.describe(node)} cannot be saved while so little is known: give the inputs a rank.")


def _write_standard(emit: NodeEmitter, op: ir.Op, inputs: Sequence[OnnxTensor]) -> Sequence[OnnxTensor]:
    if type(op) not in WRITERS:
        raise NotStandard
    if isinstance(op, Spatial) and op.channels_last:
        x = emit.transposed(inputs[0], channel_order(inputs[0].rank, channels_last=True))
        results = _write_standard(emit, replace(op, channels_last=False), [x, *inputs[1:]])
        orders = (inverse(channel_order(y.rank, channels_last=True)) for y in emit.results)
        return list(map(emit.transposed, results, orders))
    written = WRITERS[type(op)](emit, op, *inputs)
    return [written] if isinstance(written, OnnxTensor) else written


def _name_outputs(emit: NodeEmitter, first: int, written: Sequence[OnnxTensor]) -> None:
    """Give the written tensors the names of the node's results. One that was only passed on gets an Identity."""
    fresh = {name for node in emit.nodes[first:] for name in node.output}
    new = {
        (y if y.name in fresh else emit("Identity", y)).name: to.name
        for y, to in zip(written, emit.results, strict=True)
    }
    for node in emit.nodes[first:]:
        node.input[:], node.output[:] = ([new.get(name, name) for name in side] for side in (node.input, node.output))


def _value_info(name: str, known: TensorType) -> onnx.ValueInfoProto:
    def declared(size: int | Dim | None) -> int | str | None:
        if not isinstance(size, Dim):
            return size
        return next((symbol for symbol in size.symbols() if size == Dim.symbol(symbol)), None)

    kind = onnx.TensorProto.UNDEFINED if known.dtype is None else helper.np_dtype_to_tensor_dtype(known.dtype)
    return helper.make_tensor_value_info(name, kind, None if known.shape is None else list(map(declared, known.shape)))

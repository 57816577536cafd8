"""From an ONNX file to a graph."""

from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from voxelith import ir
from voxelith.errors import ModelError
from voxelith.formats.common import check_operators, checked_graph, name_result
from voxelith.formats.files import blaming, read_bytes
from voxelith.formats.model_cache import MOST_ONNX_BYTES
from voxelith.formats.onnx import (
    domain,
    read_elementwise,
    read_indexing,
    read_layers,
    read_moving,
    read_norms,
    read_windows,
)
from voxelith.formats.onnx.external_data import load_external_data
from voxelith.formats.onnx.frozen import frozen_names
from voxelith.formats.onnx.functions import inline_functions
from voxelith.formats.onnx.node import CONVERTERS, OnnxNode, Source
from voxelith.formats.onnx.subgraphs import all_nodes, defined_names, drop_unused_nodes, in_order, used_names
from voxelith.formats.onnx.tensors import as_value, to_array
from voxelith.formats.values import as_sizes, fixed, op_of
from voxelith.functional.values import Value, build
from voxelith.ops.sizes import Slot, arithmetic_behind, is_small
from voxelith.ops.views import Constant, Expect
from voxelith.shapes import Dim, Size, TensorType
from voxelith.shapes.dtypes import Array, parse_dtype
from voxelith.shapes.limits import check_rank

# Importing them registers them.
_FAMILIES = (read_elementwise, read_indexing, read_layers, read_moving, read_norms, read_windows)
OPERATORS = tuple(sorted([*CONVERTERS, "If"]))

_STANDARD = ("", "ai.onnx")


def read_onnx(path: Path, any_size: bool) -> tuple[ir.Graph, dict[str, str], list[str]]:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(read_bytes(path, MOST_ONNX_BYTES))
    except DecodeError:
        model.Clear()
    if not model.graph.output or not model.opset_import:
        raise ModelError(f"{str(path)!r} is not an ONNX model, or is truncated.")
    with blaming(f"Cannot use the model {str(path)!r}"):
        check_model(model := inline_functions(model))
        data_files = load_external_data(model, path)
        return convert(model, any_size), {entry.key: entry.value for entry in model.metadata_props}, data_files


def read_exported(serialized: bytes, any_size: bool) -> ir.Graph:
    """Read what an exporter has just made, with its weights inside."""
    model = inline_functions(onnx.ModelProto.FromString(serialized))
    drop_unused_nodes(model.graph)  # TorchScript's checks of sizes leave loops behind.
    check_model(model)
    return convert(model, any_size)


def check_model(model: onnx.ModelProto) -> None:
    versions = _versions(model)
    if (opset := versions.get("", 0)) > (newest := onnx.defs.onnx_opset_version()):
        raise ModelError(f"it has opset {opset}, and the onnx package that is installed ends at {newest}.")
    if versions.get(domain.NAME, 0) > domain.VERSION:
        raise ModelError(f"a newer Voxelith saved it, in version {versions[domain.NAME]} of its own operators.")
    check_operators(
        list(map(_kind, all_nodes(model.graph))), [*OPERATORS, *(f"{domain.NAME}.{n}" for n in domain.FUNCTIONS)]
    )


def convert(model: onnx.ModelProto, any_size: bool = False, constants: Mapping[str, Array] = {}) -> ir.Graph:
    """`constants` take the place of inputs."""
    if "" not in (versions := _versions(model)) and any(node.domain in _STANDARD for node in model.graph.node):
        raise ModelError("it names no opset.")
    source = Source(versions.get("", 0), model.producer_name == domain.NAME)
    weights = {tensor.name for tensor in model.graph.initializer} | set(constants)
    types = {x.name: _declared_type(x, source) for x in model.graph.input if x.name not in weights}

    def read(source: Source) -> tuple[_Reader, list[Value]]:
        inputs = {name: Value(ir.Value(name, known)) for name, known in types.items()}
        reader = _Reader(model.graph, source, inputs | {n: as_value(x, n, True) for n, x in constants.items()})
        reader.read(model.graph)
        return reader, list(inputs.values())

    reader, inputs = read(source)
    if any_size:  # The weights then say which axis is the channels.
        types = {name: replace(x, shape=x.shape and (None,) * len(x.shape)) for name, x in types.items()}
        reader, inputs = read(Source(source.opset, source.is_own, {name: x.shape for name, x in reader.values.items()}))
    return checked_graph(reader.outputs([y.name for y in model.graph.output]), inputs)


class _Reader:
    """`values` are by their names in our graph. Those are the model's own, but for names that subgraphs reuse."""

    def __init__(self, graph: onnx.GraphProto, source: Source, values: dict[str, Value]) -> None:
        self._source, self.values = source, values
        # For the subgraph that is being read and then each graph around it: our name for each name of its own.
        self._scopes = ChainMap({name: name for name in defined_names(graph)})
        self._taken = set(self._scopes)

    def read(self, graph: onnx.GraphProto) -> None:
        if graph.sparse_initializer:
            raise ModelError("it has sparse weights, which Voxelith lacks.")
        for tensor in graph.initializer:
            data, name = to_array(tensor), self._scopes[tensor.name]
            self._define(tensor.name, Value(ir.constant(data, name)) if self._source.is_own else as_value(data, name))
        used = used_names(graph)
        for proto in in_order(graph.node):
            if wanted := max((index + 1 for index, name in enumerate(proto.output) if name in used), default=0):
                with blaming(f"{proto.op_type} {proto.name or proto.output[0]!r}"):
                    self._read_node(proto, wanted)
        for name in frozen_names(graph, self._source.is_own) & self._scopes.keys():
            if (x := self.values.get(self._scopes[name])) is not None:
                x._value.is_frozen = x._value.is_parameter

    def outputs(self, names: Sequence[str]) -> list[Value]:
        """Return each output under its own name, even one that was only passed on."""
        for name in names:
            if (y := self._look_up(name)).name != name:
                self.values[name] = (y if op_of(y) and y.name not in names else build(Expect(), x=y)).named(name)
        return [self.values[name] for name in names]

    def _read_node(self, proto: onnx.NodeProto, wanted: int) -> None:
        inputs = [self._look_up(name) if name else None for name in proto.input]
        arithmetic = [x is not None and bool(arithmetic_behind(x._value)) for x in inputs]
        if any(arithmetic) and all(
            a or x is None or _is_small_parameter(x) for a, x in zip(arithmetic, inputs, strict=True)
        ):
            inputs = self._as_arithmetic(inputs)
        outputs = [name and self._scopes[name] for name in proto.output]
        node = OnnxNode(proto, inputs, outputs, wanted, self._source)
        convert = domain.read if proto.domain == domain.NAME else CONVERTERS.get(proto.op_type, self._branch)
        results = convert(node)
        node.check_all_read()
        for name, y in zip(proto.output[:wanted], _at_least(wanted, results), strict=False):
            if name:
                name_result(y := _folded(y), self._scopes[name], proto.name or None)
                self._define(name, y)

    def _as_arithmetic(self, inputs: Sequence[Value | None]) -> list[Value | None]:
        """Make constants of the small arrays, such as scales, that meet sizes which are not known yet."""
        sizes = (size for x in inputs if x is not None and not isinstance(op_of(x), Constant) for size in as_sizes(x))
        if self._source.is_own or not any(isinstance(size, Slot) for size in sizes):
            return list(inputs)
        return [fixed(np.asarray(x._value.data)) if x is not None and _is_small_parameter(x) else x for x in inputs]

    def _branch(self, node: OnnxNode) -> list[Value]:
        """`If`, whose condition must be known. Exporters write one where an op depends on a size."""
        node.ignore("then_branch", "else_branch")
        branch = node["then_branch" if node.array(0) else "else_branch"]
        # A branch's weights may hide a name of the graphs around it, but the results of its nodes may not.
        for name in (name for inner in branch.node for name in inner.output if self._is_defined(name)):
            raise ModelError(f"{name!r} is defined twice.")
        self._scopes = self._scopes.new_child({name: self._unique(name) for name in defined_names(branch)})
        self.read(branch)
        results = [self._look_up(y.name) for y in branch.output]
        self._scopes = self._scopes.parents
        return results

    def _unique(self, name: str) -> str:
        """Take the name for a value of our graph or, if another has it, the name with a number."""
        numbered = (f"{name}_{number}" for number in count(len(self._taken)))
        self._taken.add(unique := next(option for option in chain([name], numbered) if option not in self._taken))
        return unique

    def _is_defined(self, name: str) -> bool:
        return self._scopes.get(name) in self.values

    def _define(self, name: str, value: Value) -> None:
        if self._is_defined(name):
            raise ModelError(f"{name!r} is defined twice.")
        self.values[self._scopes[name]] = value

    def _look_up(self, name: str) -> Value:
        if not self._is_defined(name):
            raise ModelError(f"nothing computes {name!r}.")
        return self.values[self._scopes[name]]


def _at_least(count: int, results: Value | Sequence[Value]) -> Sequence[Value]:
    listed = [results] if isinstance(results, Value) else results
    if len(listed) < count:
        raise ModelError(f"Voxelith gives only {len(listed)} of its outputs.")
    return listed


def _is_small_parameter(x: Value) -> bool:
    return x._value.data is not None and is_small(x._value)


def _folded(y: Value) -> Value:
    """Arithmetic whose result is known already is a constant."""
    if isinstance(op_of(y), Constant) or not arithmetic_behind(y._value):
        return y
    sizes = as_sizes(y)
    return y if any(isinstance(n, Slot) for n in sizes) else fixed(np.array(sizes, y.dtype).reshape(y._value.shape))


def _versions(model: onnx.ModelProto) -> dict[str, int]:
    return {"" if entry.domain in _STANDARD else entry.domain: entry.version for entry in model.opset_import}


def _kind(node: onnx.NodeProto) -> str:
    return str(node.op_type) if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def _declared_type(value: onnx.ValueInfoProto, source: Source) -> TensorType:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise ModelError(f"its input {value.name!r} is not a tensor.")
    declared, dtype = value.type.tensor_type, None
    if declared.elem_type:
        dtype = parse_dtype(f"input {value.name!r}", onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    if not declared.HasField("shape"):
        return TensorType(None, dtype)
    check_rank(f"its input {value.name!r}", len(declared.shape.dim))
    # Exporters write one placeholder ("?", "None", "dynamic") for sizes that have nothing to do with each other.
    names = Counter([*(size.dim_param for size in declared.shape.dim), "None"])

    def convert(size: onnx.TensorShapeProto.Dimension) -> Size:
        if size.HasField("dim_value"):  # No exporter declares an empty input and means it.
            return size.dim_value if size.dim_value > -source.is_own else None
        is_name = size.dim_param and (source.is_own or (size.dim_param.isidentifier() and names[size.dim_param] == 1))
        return Dim.symbol(size.dim_param) if is_name else None

    return TensorType(tuple(map(convert, declared.shape.dim)), dtype)

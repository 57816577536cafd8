"""Replaces the calls of a model's local functions by their bodies, with the onnx package's inliner."""

import copy
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

import onnx
import onnx.inliner

from voxelith.errors import ModelError
from voxelith.formats.onnx.subgraphs import all_nodes
from voxelith.ir.graph import check_node_count


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model without calls, or the same one if it has none."""
    bodies = {(f.domain, f.name, f.overload): list(all_nodes(f)) for f in model.functions}
    if not any(_callee_key(node) in bodies for node in all_nodes(model.graph)):
        return model
    _check_size(model, bodies)
    model = copy.deepcopy(model)
    _spell_out_defaults(model)
    _align_opsets(model)
    try:
        return onnx.inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise ModelError(f"its local functions cannot be inlined: {error}") from error


def _callee_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _spell_out_defaults(model: onnx.ModelProto) -> None:
    """Put a function's default attributes first in each call, since the inliner ignores them.

    It takes the last attribute of a name, so a default counts only where the caller gives or passes on no other.
    """
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in [*all_nodes(model.graph), *(node for f in model.functions for node in all_nodes(f))]:
        for default in defaults.get(_callee_key(node), ()):
            node.attribute.insert(0, default)


def _align_opsets(model: onnx.ModelProto) -> None:
    """Give each function the model's opset, as the inliner demands. ONNX allows another if the operators are equal."""
    opset = next((entry.version for entry in model.opset_import if not entry.domain), None)
    for function in model.functions:
        for entry in (entry for entry in function.opset_import if not entry.domain):
            opset = opset or entry.version
            for name in {node.op_type for node in all_nodes(function) if not node.domain}:
                if _revision(name, entry.version) != _revision(name, opset):
                    raise ModelError(
                        f"it has opset {opset} and its function {function.name!r} has {entry.version}, "
                        f"in which {name} is defined differently. Export it with one opset."
                    )
            entry.version = opset


def _revision(op_type: str, opset: int) -> int | None:
    """Return the opset in which the operator got the definition that it has in this one."""
    return onnx.defs.get_schema(op_type, opset).since_version if onnx.defs.has(op_type, opset) else None


def _check_size(model: onnx.ModelProto, bodies: dict[tuple[str, str, str], list[onnx.NodeProto]]) -> None:
    """Refuse a model that would grow past the limit on nodes, as a few functions that call each other can."""
    sizes: dict[tuple[str, str, str], int] = {}

    def size(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(1 + sizes.get(_callee_key(node), 0) for node in nodes)

    attributes = (attribute for body in bodies.values() for node in body for attribute in node.attribute)
    if any(attribute.ref_attr_name and attribute.type == attribute.GRAPH for attribute in attributes):
        raise ModelError("one of its functions takes a graph as an attribute, which Voxelith lacks.")
    calls = {name: bodies.keys() & map(_callee_key, body) for name, body in bodies.items()}
    try:
        for name in TopologicalSorter(calls).static_order():
            sizes[name] = size(bodies[name])
    except CycleError as error:
        raise ModelError(f"its function {error.args[1][0][1]!r} calls itself.") from error
    check_node_count(size(all_nodes(model.graph)))

"""Checks that a pass left a sound graph. It is slow, so it is on only if VOXELITH_VERIFY is set, as in the tests."""

import os
from collections import Counter
from collections.abc import Callable, Iterable

from voxelith.ir import Graph, Node
from voxelith.ir.node import infer_locally
from voxelith.passes.grouping import FusedGraph
from voxelith.shapes import TensorType

VARIABLE = "VOXELITH_VERIFY"


class UnsoundGraphError(AssertionError):
    """A pass has a fault. No input of a user's should be able to cause this."""


def run_passes(graph: Graph, passes: Iterable[Callable[[Graph], Graph]]) -> Graph:
    """Apply passes in turn to a graph whose types are all known. Each must keep its inputs and its outputs' types."""
    for apply_pass in passes:
        before, graph = graph, apply_pass(graph)
        if os.environ.get(VARIABLE):
            culprit = getattr(apply_pass, "func", apply_pass).__name__
            if graph.inputs != before.inputs or [y.type for y in graph.outputs] != [y.type for y in before.outputs]:
                raise UnsoundGraphError(f"{culprit} changed the graph's inputs, or the types of its outputs.")
            verified(graph, culprit)
    return graph


def verified(graph: Graph, culprit: str = "A pass") -> Graph:
    """Return the graph unchanged. If checks are on, every value's type must be known and be what its op infers."""
    for node in graph.nodes if os.environ.get(VARIABLE) else ():
        inferred = [y.type for y in infer_locally(Node.untyped(node.op, node.inputs, node.name)).outputs]
        for y, expected in zip(node.outputs, inferred, strict=True):
            if y.node is not node or not y.type.is_shape_known or not _fits(y.type, expected):
                raise UnsoundGraphError(f"{culprit} gave {graph.describe(node)} the type {y.type}, not {expected}.")
    return graph


def _fits(actual: TensorType, inferred: TensorType) -> bool:
    """Tell whether a type agrees with the inferred one, in which sizes that only the whole graph settles are open."""
    if actual.dtype is None or (inferred.dtype is not None and actual.dtype != inferred.dtype):
        return False
    if actual.shape is None or inferred.shape is None:
        return actual.shape is not None
    sizes = zip(actual.shape, inferred.shape, strict=False)
    return len(actual.shape) == len(inferred.shape) and all(a == b or not isinstance(b, int) for a, b in sizes)


def verified_groups(fused: FusedGraph) -> FusedGraph:
    """Return the fused graph unchanged, after checking its groups if checks are on.

    They must hold each node once, in a feasible order, and hide no value that another group reads.
    """
    if not os.environ.get(VARIABLE):
        return fused
    graph, readers = fused.graph, fused.graph.readers()
    if Counter(node for group in fused.groups for node in group.nodes) != Counter(graph.nodes):
        raise UnsoundGraphError("The groups do not hold each node exactly once.")
    known = {*graph.inputs, *graph.parameters}
    for group in fused.groups:
        for node in group.nodes:
            if not known.issuperset(node.inputs):
                raise UnsoundGraphError(f"{graph.describe(node)} would run before one of its inputs is computed.")
            known.update(node.outputs)
        hidden = [group.prologue, group.epilogue and group.main, group.head and (group.epilogue or group.main)]
        for node in filter(None, hidden):
            if any(reader not in group.nodes for reader in readers[node.outputs[0]]):
                raise UnsoundGraphError(f"The result of {graph.describe(node)} is read outside its group.")
    return fused

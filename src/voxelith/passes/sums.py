"""Joins large sums that read the same tensor, so that they take one pass over it. A norm's gradient has two."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import cast

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.fused import Chain, Sums
from voxelith.ops.reduce import Sum, collapsed
from voxelith.ops.views import reshape
from voxelith.passes.grouping import LEAST_TERMS
from voxelith.passes.rewriting import copy, name_parts
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import FLOAT32

_MOST_SUMS = 4


def join_sums(graph: Graph, leading: int) -> Graph:
    """Join the sums of a graph whose elementwise nodes are in chains. The `leading` outputs wait for no other's sum."""
    uses, families = graph.uses(), defaultdict[Hashable, list[Node]](list)
    sums = [node for node in graph.nodes if isinstance(node.op, Sum) and _is_large(node.inputs[0])]
    if len(sums) < 2:
        return graph
    # Sums with equally many others before them cannot depend on each other, even through further joined ones.
    levels, early = dict[Value, int](), set(Graph(graph.outputs[:leading]).nodes)
    for node in graph.nodes:
        level = max((levels.get(x, 0) for x in node.inputs), default=0) + isinstance(node.op, Sum)
        levels |= dict.fromkeys(node.outputs, level)
    for node in sorted(sums, key=lambda node: len(_terms(node, uses)[1])):
        kind = _axes(node), levels[node.outputs[0]], node in early
        if keys := [(x, kind) for x in _terms(node, uses)[1] if x.type == node.inputs[0].type]:
            families[next((key for key in keys if key in families), keys[0])].append(node)
    joined = {node: family for family in families.values() if 1 < len(family) <= _MOST_SUMS for node in family}
    return _rebuilt(graph, joined, uses) if joined else graph


def _is_large(x: Value) -> bool:
    return x.dtype == FLOAT32 and math.prod(x.shape) >= LEAST_TERMS


def _axes(node: Node) -> tuple[int, ...]:
    return tuple(cast(Sum, node.op).reduced(len(node.inputs[0].shape)))


def _terms(node: Node, uses: Counter[Value]) -> tuple[Chain | None, Values]:
    """Return the chain that only this sum reads, and its inputs; or else None and the sum's own input."""
    (x,) = node.inputs
    return (x.node.op, x.node.inputs) if x.node and isinstance(x.node.op, Chain) and uses[x] == 1 else (None, [x])


def _rebuilt(graph: Graph, families: dict[Node, list[Node]], uses: Counter[Value]) -> Graph:
    new: dict[Value, Value] = {x: x for x in (*graph.inputs, *graph.parameters)}
    # A family's first sum may come before what its others read, so a node waits on the stack until its inputs exist.
    stack = list(reversed(graph.nodes))
    while stack:
        node = stack.pop()
        if node.outputs[0] in new:
            continue
        terms = [_terms(member, uses) for member in families.get(node, ())]
        inputs = list(dict.fromkeys(x for _, own in terms for x in own)) if terms else node.inputs
        if missing := [x.node for x in inputs if x not in new and x.node]:
            stack += [node, *missing]
        elif not terms:
            new.update(zip(node.outputs, copy(node, [new[x] for x in inputs]), strict=True))
        else:
            sources = tuple(tuple(map(inputs.index, own)) for _, own in terms)
            op, operands = Sums(_axes(node), tuple(chain for chain, _ in terms), sources), [new[x] for x in inputs]
            kind = TensorType(tuple(collapsed(node.inputs[0].shape, op.axes)), FLOAT32)
            for member, y in zip(families[node], Node.typed(op, operands, [kind] * len(terms)).outputs, strict=True):
                (new[member.outputs[0]],) = name_parts([reshape(y, member.outputs[0].shape)], operands, member.name)
    return Graph([new[y] for y in graph.outputs], graph.inputs)
